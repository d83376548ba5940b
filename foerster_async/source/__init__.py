"""Source distribution estimation: the parameters behind a population of observations.

`estimate` checks the request, `rounds` runs it, and `state` is all that one round passes to the
next, which makes it the checkpoint too. A round simulates (`simulations`), finds draws of a better
source (`averaging` and `acceleration`, or `baselines`), and fits a flow to them (`learning`).
"""
