"""The posterior of a slow solver from 200 runs, on processes, in a job that may be killed.

    python examples/slow_solver.py runs     # kill it at any time, and give the same command again
    python examples/slow_solver.py runs --kill-after 60

A rod is heated at one end, and two thermometers are read at six times. The questions are how well
it conducts, how fast it loses heat, and how good the thermometers are. The solver sits behind
`call`, so it is all that has to be approximated.
"""

import argparse
import os
import signal
import time

import anyio
import numpy as np
from scipy.integrate import solve_ivp

import foerster_async as fa
from foerster_async import call, dist, sample

CELLS, THERMOMETERS, TIMES = 40, [7, 19], np.linspace(0.5, 3, 6)
# Made up, from a diffusivity of 0.06, a loss of 0.4 and an error of 1.
READINGS = [[38.2, 49.9, 53.9, 54.6, 58.1, 58.5], [3.0, 12.1, 17.4, 20.9, 22.9, 25.1]]


def temperatures(diffusivity, loss, seconds):
    """The heat equation, by the method of lines. The pause stands for a finer grid."""
    time.sleep(seconds)

    def slope(_, rod):
        padded = np.concatenate([[100.0], rod, rod[-1:]])
        return diffusivity * CELLS**2 * np.diff(padded, 2) - loss * rod

    solved = solve_ivp(slope, (0, TIMES[-1]), np.zeros(CELLS), "LSODA", TIMES, rtol=1e-6)
    return solved.y[THERMOMETERS]


async def rod(seconds):
    diffusivity = yield sample("diffusivity", dist.LogNormal(-2, 1))
    loss = yield sample("loss", dist.LogNormal(-1, 1))
    error = yield sample("error", dist.LogNormal(0, 0.7))
    true = yield call(temperatures, diffusivity, loss, seconds)
    yield sample("readings", dist.Normal(true, error))


async def main(store, simulations=200, seconds=0.2, kill_after=None):
    task = await fa.compile(rod, args=(seconds,), targets=["diffusivity", "loss", "error"])

    def tell(progress):
        if progress.phase == "focus" and not progress.final:
            print(f"{progress.done} of {progress.total} runs are done", flush=True)
            if kill_after is not None and progress.done >= kill_after:
                os.kill(os.getpid(), signal.SIGKILL)

    observed = {"readings": READINGS}
    fitted = await fa.train(
        task,
        observed=observed,
        simulations=simulations,
        executor="processes",
        concurrency=2,
        store=store,
        on_progress=tell,
    )
    posterior = await fa.infer(fitted, observed, draws=4000, seed=0)
    print(posterior.summary())
    return posterior


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("store", help="the folder that keeps the finished runs")
    parser.add_argument("--simulations", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=0.2, help="how long each solution takes")
    parser.add_argument("--kill-after", type=int, help="kill this process after so many runs")
    given = parser.parse_args()
    anyio.run(main, given.store, given.simulations, given.seconds, given.kill_after)
