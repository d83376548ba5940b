"""BayesFlow's spline coupling flow: 100 epochs, in batches of 128. Runs in its environment."""

from importlib.metadata import version

import bayesflow as bf
import keras
import numpy as np
from exchange import serve


def train(job):
    keras.utils.set_random_seed(int(job["seed"]))
    bounds = {
        side: job[name] for side, name in (("lower", "low"), ("upper", "high"))
        if np.isfinite(job[name]).all()
    }  # fmt: skip
    adapter = bf.Adapter().to_array()
    if bounds:
        adapter = adapter.constrain("theta", **bounds)
    adapter = adapter.convert_dtype("float64", "float32")
    adapter = adapter.rename("theta", "inference_variables").rename("x", "inference_conditions")
    workflow = bf.BasicWorkflow(
        adapter=adapter,
        inference_network=bf.networks.CouplingFlow(transform="spline"),
        standardize="all",
    )
    rows = {"theta": job["theta"], "x": job["x"]}
    workflow.fit_offline(rows, epochs=100, batch_size=128, verbose=0)

    def draw(observation, count):
        return workflow.sample(conditions={"x": observation[None]}, num_samples=count)["theta"][0]

    return draw


serve(train, f"BayesFlow {version('bayesflow')}")
