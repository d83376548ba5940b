"""Amortized Bayesian inference for simulators, inside a running event loop."""
