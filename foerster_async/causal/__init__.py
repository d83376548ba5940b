"""Counterfactuals and predictions from a posterior.

`abduction` recovers the noise behind each draw as `Facts`, and `worlds` runs the simulator on that
noise under interventions. `predictive` runs it, or another simulator, on fresh noise.
"""
