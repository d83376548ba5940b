"""BayesFlow's spline coupling flow, and its multilevel estimator. Runs in its environment."""

import time
from importlib.metadata import version

import bayesflow as bf
import keras
import numpy as np
from exchange import serve


def train(job):
    keras.utils.set_random_seed(int(job["seed"]))
    return multilevel(job) if "levels" in job else flat(job)


def multilevel(job):
    """The networks of its own two-level example, at a rate that falls over `seconds`."""
    from bayesflow.experimental.graphical_approximator import GraphicalApproximator
    from bayesflow.experimental.graphical_simulator import GraphicalSimulator

    began, (_, groups, readings) = time.perf_counter(), job["x"].shape
    graph = GraphicalSimulator()  # only its shapes are used, since the rows are given
    graph.add_node("shared", sample_fn=lambda: {"theta": np.zeros(job["theta"].shape[1])})
    graph.add_node("group", sample_fn=lambda theta: {"levels": 0.0}, reps=groups)
    graph.add_node("reading", sample_fn=lambda theta, levels: {"x": 0.0}, reps=readings)
    for edge in ("shared", "group"), ("shared", "reading"), ("group", "reading"):
        graph.add_edge(*edge)
    approximator = GraphicalApproximator(
        graph.graph.invert(),
        summary_networks=[bf.networks.DeepSet(summary_dim=size) for size in (10, 20)],
        inference_networks=[bf.networks.CouplingFlow(), bf.networks.CouplingFlow()],
    )

    def rate(*_):
        spent = (time.perf_counter() - began) / job["seconds"]
        approximator.stop_training = spent > 1
        return float(5e-4 * (1 + np.cos(np.pi * min(spent, 1))) / 2)

    approximator.compile(optimizer=keras.optimizers.Adam(5e-4, clipnorm=1.5))
    rows = {"theta": job["theta"], "levels": job["levels"][..., None], "x": job["x"][..., None]}
    approximator.fit(
        dataset=bf.OfflineDataset(rows, 64, approximator.adapter),
        epochs=10**6,
        steps_per_epoch=20,
        callbacks=[keras.callbacks.LearningRateScheduler(rate)],
        verbose=0,
    )

    def draw(observation, count):
        given = {"x": observation[None, ..., None].astype(np.float32)}
        found = approximator.sample(num_samples=count, conditions=given)
        return np.hstack([found["theta"][0], found["levels"][0, ..., 0]])

    return draw


def flat(job):
    """100 epochs, in batches of 128."""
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
