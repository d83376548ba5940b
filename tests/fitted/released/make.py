"""How the samples were made: `python -m tests.fitted.released.make`, under release 0.1.0.

They stand for files that users have saved, and are never written again.
"""

import gzip
import json
import sys

import anyio
import numpy as np

import foerster_async as fa
from tests.fitted.released import kept

DRAWS, POINTS = 8000, 4
TINY = {"width": 8, "depth": 2, "decoder_width": 6, "components": 3}
BACKENDS = {
    "ensemble": fa.backends.Flow(**TINY, members=3),
    "no-targets": fa.backends.Flow(**TINY, dtype="float64"),
    "gsdm": fa.backends.GSDM(width=8, layers=2),
    "gsdm-masked": fa.backends.GSDM(width=8, layers=1, attention="masked"),
}
# Few rows make a network overconfident, so that its file holds a widening. None is a stream.
ROWS = {"uniform": None, "group-targets": None, "ensemble": 40, "image": 60, "series": 200}


def only(values, kept_at):
    """The list with None wherever `kept_at(position)` is false."""
    return [value if kept_at(i) else None for i, value in enumerate(values)]


def questions(name, row):
    """Pairs of an observation and the values to score, from a simulated row."""

    def of(*names):
        return {name: row[name] for name in names}

    def split(name, seen_at, asked_at):
        return {name: only(row[name], seen_at)}, {name: only(row[name], asked_at)}

    def trials(count, *names):
        return {"trial": {name: row["trial"][name][:count] for name in names}}

    if name == "labels":
        targets, data = of("kind", "wet", "rate", "shares"), of("events", "alarm", "x")
        return [
            (data, targets),
            (data, of("kind")),
            (of("x"), of("rate", "wet")),
            (of("alarm"), of("shares", "events", "x")),
            ({}, targets | data),
        ]
    if name == "uniform":
        return [
            (of("dose", "x", "y", "free"), of("a", "b")),
            (of("dose", "x", "y"), of("b")),
            (of("dose", "y"), of("a", "b", "free", "x")),
            (of("dose"), of("free", "y")),
        ]
    if name == "groups":
        seen, asked = split("x", lambda i: i in (0, 3), lambda i: i in (1, 4))
        first, last = split("many", lambda i: i < 110, lambda i: i >= 110)
        return [
            (of("x", "high", "many"), of("mean", "spread")),
            (of("high"), of("spread")),
            (seen, of("mean", "spread", "high") | asked),
            (first | of("x"), of("mean") | last),
            ({}, of("x")),
        ]
    if name in ("group-targets", "gsdm-masked"):
        seen, asked = split("y", lambda i: i % 2, lambda i: i == 2)
        return [
            (of("y"), of("mean", "effect")),
            (of("y"), {"effect": only(row["effect"], lambda i: i in (1, 4))}),
            (seen, of("mean", "effect") | asked),
            ({}, of("mean")),
        ]
    if name == "trials":
        seen, asked = trials(20, "dose", "x", "hit"), trials(20, "x")
        seen["trial"]["x"] = only(seen["trial"]["x"], lambda i: i == 1)
        asked["trial"]["x"] = only(asked["trial"]["x"], lambda i: i != 1)
        return [
            (trials(24, "dose", "x", "hit") | of("pilot"), of("slope")),
            (trials(2, "dose", "x", "hit"), of("slope", "pilot")),
            (seen, of("slope") | asked),
            (trials(5, "dose", "x"), trials(5, "hit")),
        ]
    if name == "series":
        early, late = split("y", lambda i: i < 560, lambda i: i >= 560)
        sparse, between = split("y", lambda i: i % 7 == 0, lambda i: i % 70 == 3)
        return [
            (of("y"), of("level", "swing")),
            (of("y"), of("swing")),
            (early, of("level", "swing") | late),
            (sparse, between),
        ]
    if name == "chain":
        seen, asked = split("sensor", lambda i: i % 3 == 0, lambda i: i % 3 == 1)
        return [
            (of("sensor"), of("state")),
            (of("sensor"), {"state": only(row["state"], lambda i: i > 20)}),
            (seen, of("state") | asked),
        ]
    if name == "image":
        seen = [only(line, lambda j, i=i: i < 9 or j < 9) for i, line in enumerate(row["pixels"])]
        hole = [only(line, lambda j, i=i: i > 8 and j > 8) for i, line in enumerate(row["pixels"])]
        return [
            (of("pixels"), of("centre")),
            ({"pixels": seen}, of("centre") | {"pixels": hole}),
            ({}, {"centre": [None, row["centre"][1]]}),
        ]
    if name == "wide":
        blank = np.full((10, 3), None).tolist()
        seen, rest = [*row["block"][:9], blank], [*[blank] * 9, row["block"][9]]
        return [(of("block"), of("z")), ({"block": seen}, of("z") | {"block": rest})]
    if name == "embedding":
        return [(of("text", "x"), of("z")), (of("text"), of("z", "x")), (of("x"), of("z"))]
    if name == "source":
        return [(of("x", "y"), of("size", "shift")), (of("y"), of("size"))]
    if name == "no-targets":
        return [
            (of("x", "y"), of("a", "b", "flag")),
            (of("b", "flag"), of("x", "a")),
            ({}, of("y")),
        ]
    return [(of("x", "y"), of("a", "b", "flag")), (of("x", "y"), of("b")), (of("y"), of("a", "x"))]


async def simulated(name, task):
    """A few rows, with indexed sites as lists and trials as a mapping of lists."""
    if name == "embedding":
        return [kept.models.reports(np.random.default_rng(seed)) for seed in range(POINTS)]
    bank, rows = await fa.simulate(task, POINTS, seed=7), [{} for _ in range(POINTS)]
    for site in task.schema:
        for row, value in zip(rows, bank[site].tolist(), strict=True):
            if isinstance(site, str):
                row[site] = value
            elif isinstance(site[1], int):
                row.setdefault(site[0], []).append(value)
            else:
                row.setdefault(site[0], {})[site[1]] = value
    return rows


def moments(draws, names):
    matrix = kept.columns(draws, names)
    low, centre, high = np.quantile(matrix, [0.25, 0.5, 0.75], 0)
    scale = np.where(high > low, high - low, 1)
    found = kept.statistics((matrix - centre) / scale)
    arrays = {"centre": centre, "scale": scale, "mean": found.mean(0), "sd": found.std(0)}
    return {"names": names, "draws": DRAWS} | {key: a.tolist() for key, a in arrays.items()}


async def answers(name, task, fitted):
    asked = [questions(name, row) for row in await simulated(name, task)]
    densities, posteriors = [], []
    for number, (observed, values) in enumerate(asked[0]):
        if not name.startswith("gsdm"):
            points = [each[number][1] for each in asked]
            found = [await fa.log_prob(fitted, point, observed) for point in points]
            densities.append({"observed": observed, "values": points, "log_prob": found})
        names = [n for key, v in values.items() for n in sites(key, v)]
        posterior = await fa.infer(fitted, observed, draws=DRAWS, seed=number)
        posteriors.append({"observed": observed} | moments(posterior, names))
    return {"densities": densities, "posteriors": posteriors}


def sites(key, value):
    return [[key, inner] for inner in value] if isinstance(value, dict) else [key]


async def main(names):
    for name in names:
        path = kept.FOLDER / f"{name}.msgpack.gz"
        if path.exists():
            continue
        task = await kept.task_of(name)
        if name == "source":
            shift = np.random.default_rng(0).normal(0.5, 0.4, (3, 150))
            observations = {"x": shift[0] + 2 * shift[1], "y": (shift[0] + shift[2]) / 2}
            result = await fa.estimate_source(task, observations, rounds=2, simulations=300)
            found = await answers(name, task, result.fitted)
            points = [{"size": 1.0, "shift": 0.2}, {"size": 0.4, "shift": -1.5}, {"shift": 1.0}]
            found["source"] = {
                "values": points,
                "log_prob": [await result.log_prob(point) for point in points],
            } | moments(await result.sample(DRAWS, seed=0), ["size", "shift"])
        else:
            backend = BACKENDS.get(name, fa.backends.Flow(**TINY))
            rows, budget = ROWS.get(name, 600), fa.Budget(updates=100)
            result = await fa.train(task, backend, simulations=rows, budget=budget)
            found = await answers(name, task, result)
        (kept.FOLDER / f"{name}.json").write_text(json.dumps(found) + "\n")
        path.write_bytes(gzip.compress(fa.freeze(result), mtime=0))
        print(name, flush=True)


if __name__ == "__main__":
    anyio.run(main, sys.argv[1:] or kept.NAMES)
