"""Counterfactual worlds and prediction."""
