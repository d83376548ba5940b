"""Training for particular observations: rounds of simulations, each aimed by the one before."""
