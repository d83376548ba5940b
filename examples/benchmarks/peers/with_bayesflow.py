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
    """Its default encoders and coupling flows, at a rate that falls to zero over `seconds`."""
    from bayesflow.experimental.multilevel_estimator import MultilevelEstimator
    from bayesflow.experimental.multilevel_simulator import MultilevelSimulator, NodeSamples

    began, (_, groups, readings) = time.perf_counter(), job["x"].shape
    model = MultilevelSimulator()  # only its graph is used, since the rows are given
    model.add_node("shared", sample_fn=lambda: {"theta": np.zeros(job["theta"].shape[1])})
    model.add_node("group", sample_fn=lambda theta: {"levels": 0.0}, reps=groups)
    model.add_node("reading", sample_fn=lambda theta, levels: {"x": 0.0}, reps=readings)
    for edge in ("shared", "group"), ("shared", "reading"), ("group", "reading"):
        model.add_edge(*edge)
    graph = model.graph.expand().invert()
    flows = [bf.networks.CouplingFlow() for _ in graph.networks()]
    estimator = MultilevelEstimator(graph, inference_networks=flows, standardize="all")

    def long_format(theta, levels, x):
        counts = {"dataset": 1, "shared": 1, "group": groups, "reading": groups * readings}
        nodes = {"shared": ("theta", theta), "group": ("levels", levels), "reading": ("x", x)}
        samples = {}
        for depth, (node, (name, values)) in enumerate(nodes.items()):
            row = np.arange(len(x) * counts[node])
            indices = {n: row * counts[n] // counts[node] for n in list(counts)[: depth + 2]}
            samples[node] = NodeSamples(indices, {name: values.reshape(len(row), -1).astype("f4")})
        return samples

    def adjust(*_):
        spent = (time.perf_counter() - began) / job["seconds"]
        estimator.stop_training = spent > 1
        return float(1e-3 * (1 + np.cos(np.pi * min(spent, 1))) / 2)

    estimator.compile(optimizer=keras.optimizers.Adam(1e-3, clipnorm=1.5))
    estimator.fit(
        dataset=long_format(job["theta"], job["levels"], job["x"]),
        batch_size=32,
        epochs=10**6,
        steps_per_epoch=50,
        callbacks=[keras.callbacks.LearningRateScheduler(adjust)],
        verbose=0,
    )

    def draw(observation, count):
        given = long_format(job["theta"][:1], job["levels"][:1], observation[None])
        found = estimator.sample(num_samples=count, conditions=given, format="tensor")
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
