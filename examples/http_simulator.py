"""Collect rows from a slow, unreliable simulator behind HTTP, keep them in a store, and train.

A stand-in for the remote service runs on this machine's loopback address. Interrupt the script
and start it again: it asks only for the rows that the store lacks.
"""

import argparse
import contextlib
import random
import socket

import anyio
import httpx
import numpy as np
import uvicorn
from fastapi import FastAPI, HTTPException

import foerster_async as fa
from foerster_async import deterministic, dist, rng, sample

remote = FastAPI()


@remote.get("/range")
async def throw(speed: float, seed: int):
    """How far a ball flies, in gusts. One call in twenty fails."""
    await anyio.sleep(0.05)
    if random.random() < 0.05:
        raise HTTPException(503, "Busy")
    return {"metres": speed**2 / 9.81 * np.random.default_rng(seed).lognormal(0, 0.1)}


async def experiment(client):
    speed = yield sample("speed", dist.Uniform(5, 25))
    # With the row's own seed, a retry or a rerun gets the same answer.
    seed = int((yield rng()).integers(2**63))
    reply = await client.get("/range", params={"speed": speed, "seed": seed})
    yield deterministic("metres", reply.raise_for_status().json()["metres"])


class QuietServer(uvicorn.Server):
    def capture_signals(self):
        """Leave Ctrl-C to the script."""
        return contextlib.nullcontext()


@contextlib.asynccontextmanager
async def serving(app):
    server = QuietServer(uvicorn.Config(app, log_config=None, log_level="warning", lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with anyio.create_task_group() as group:
            group.start_soon(server.serve, [listener])
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            server.should_exit = True


async def main(rows, store, updates):
    async with serving(remote) as url, httpx.AsyncClient(base_url=url, trust_env=False) as client:
        schema = {"metres": fa.support.Positive()}
        task = await fa.compile(experiment, args=(client,), targets=["speed"], schema=schema)
        bank = await fa.simulate(
            task,
            rows,
            seed=0,
            concurrency=20,
            store=store,
            failures=fa.Failures(retries=8, timeout=10),
            on_progress=lambda now: print(f"\r{now.done:,} of {now.total:,} rows", end=""),
        )
    print(f"\nThe bank {bank.fingerprint[:12]} is in {store}")
    holdout, budget = fa.Holdout(fraction=0.1), fa.Budget(updates=updates)
    fitted = await fa.train(task, simulations=bank, holdout=holdout, budget=budget)
    print(f"Given a throw of 30 m\n{(await fa.infer(fitted, {'metres': 30.0})).summary()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--store", default="throws")
    parser.add_argument("--updates", type=int, help="train for fewer updates than the default")
    options = parser.parse_args()
    anyio.run(main, options.rows, options.store, options.updates)
