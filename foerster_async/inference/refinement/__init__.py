"""From the learned posterior to the exact one, by the simulator's own densities.

`joint` is the density of the unknowns and the data, which `runs` evaluates, over the coordinates
that `unknowns` picks. `proposals` draws from the network, the prior and the fits of `mixture`.
`pareto` judges importance weights, `tempering` is SMC, `strategy` chooses between the two and says
when both failed, and `refine` is the public call.
"""
