"""A user's program, which must pass `mypy --strict`."""

from collections.abc import AsyncGenerator
from typing import Any

import foerster_async as fa
from foerster_async import dist, sample


async def simulator() -> AsyncGenerator[fa.Effect, Any]:
    z = yield sample("z", dist.Normal(0, 1))
    yield sample(("x", 0), dist.Gamma(2, rate=abs(z) + 1), shape=3)


def watch(now: fa.Progress) -> None:
    print(now.phase, now.done)


async def main() -> float:
    task = await fa.compile(simulator, targets=["z"], causal=True)
    bank = await fa.simulate(task, 100, executor="processes")
    fitted = await fa.train(task, fa.backends.Flow(), simulations=bank, on_progress=watch)
    fitted = await fa.resume(fitted, budget=fa.Budget(seconds=1), simulations=bank)
    fitted = await fa.validate(fitted, fa.checks.calibration())
    await fa.save(fitted, "model.fa")
    posterior = await fa.infer(await fa.load("model.fa", task), {"x": [[1, None, 2]]})
    many = await fa.infer_many(fitted, [{}, {}], draws=5)
    worlds = await fa.worlds(fitted, await fa.refine(fitted, many[0]), {"w": {"z": fa.do(0)}})
    source = await fa.resume(await fa.estimate_source(task, {"x": bank["x"]}), rounds=1)
    fa.plots.pairs(posterior, reference=await source.sample(10)).savefig("pairs.png")
    await fa.infer(fitted, {}, draws="many")  # type: ignore[arg-type]
    return float(worlds["w"]["z"].mean()) + (posterior.summary()["z"].sd or 0)
