"""Estimators for few simulations: pure functions of arrays, in NumPy, with nothing to compile."""
