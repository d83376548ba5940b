"""Follows a `scan` one reading at a time.

`tracker` is the loop that users iterate, and `readings` turns each reading into a table. Where the
step has densities, `filter` moves weighted `particles` through the `step`, with the help of
`proposals`, `neighbours`, `tilts`, and a `kernel` in each of their `regions`, and keeps account of
their `accuracy`. Otherwise `learned` asks the network.
"""
