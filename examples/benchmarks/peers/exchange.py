"""A peer's side of the exchange: read the job, time the peer, and write its answer."""

import resource
import time

import numpy as np


def serve(train, version):
    """`train(job)` gives a function from an observation and a count to draws."""
    job = dict(np.load("job.npz"))
    began = time.perf_counter()
    draw = train(job)
    seconds = time.perf_counter() - began
    draws = [draw(observation, int(job["draws"])) for observation in job["observations"]]
    latencies = []
    for observation in [*job["observations"][:10]] * 3:
        began = time.perf_counter()
        draw(observation, 1000)
        latencies.append(time.perf_counter() - began)
    np.savez(
        "answer.npz",
        draws=draws,
        seconds=seconds,
        ms=1000 * np.median(latencies),
        megabytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        version=version,
    )
