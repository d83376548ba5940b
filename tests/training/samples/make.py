"""Writes the kept artifacts and their seeded draws: `python -m tests.training.samples.make`.

They stand for files that users have saved, so later releases must open them as they are. Add new
ones for a new format version, and keep the old.
"""

import json
from pathlib import Path

import anyio

import foerster_async as fa
from foerster_async import deterministic, dist, sample
from foerster_async.runtime.records import VERSION

FOLDER = Path(__file__).parent
BACKENDS = {
    "flow": fa.backends.Flow(width=8, depth=1, decoder_width=4, components=2, members=2),
    "gsdm": fa.backends.GSDM(width=8, layers=1, denoiser_width=4),
}
KEPT = sorted(path.stem for path in FOLDER.glob("*.msgpack"))
QUESTIONS = [{}, {"events": 3, "sensor": [0.4, None]}]


async def plant():
    kind = yield sample("kind", dist.Categorical([0.3, 0.7], values=["old", "new"]))
    rate = yield sample("rate", dist.Gamma(3, rate=1))
    yield deterministic("wait", 1 / rate)
    yield sample("load", dist.Uniform(0, 5))
    yield sample("events", dist.Poisson(rate))
    for i in range(2):
        state = yield sample(("state", i), dist.Uniform(-1, 2 if kind == "new" else 1))
        yield sample(("sensor", i), dist.Normal(state, 0.5))


async def compiled():
    return await fa.compile(plant, targets=["kind", "rate", "state"], version="samples")


async def draws(fitted):
    posteriors = [
        await fa.infer(fitted, question, draws=5, seed=1, exact=False) for question in QUESTIONS
    ]
    return [posterior.to_dict()["draws"] for posterior in posteriors]


async def main():
    task = await compiled()
    for name, backend in BACKENDS.items():
        fitted = await fa.train(
            task,
            backend,
            simulations=1000,
            budget=fa.Budget(updates=200),
            validator=lambda _: fa.Assessment(True, {"note": ["kept", 1.5]}),
        )
        await fa.save(fitted, path := FOLDER / f"{name}-{VERSION}.msgpack")
        path.with_suffix(".json").write_text(json.dumps(await draws(fitted), indent=1) + "\n")


if __name__ == "__main__":
    anyio.run(main)
