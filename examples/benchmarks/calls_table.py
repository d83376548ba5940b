"""The calls that `calls` times: for each model, its calls in order, by name.

A call is a function of `m`, which holds the results of the earlier ones.
"""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import foerster_async as fa
from examples.benchmarks import calls_models as models
from foerster_async import checks, dist, plots

BUDGET = fa.Budget(updates=20)
NEED_A_DENSITY = ("log_prob", "estimate_source", "Source.", "plots.source")
"""The calls that `GSDM` is spared."""


class Setting(NamedTuple):
    size: int
    """Multiplies the data of one observation."""
    job: int
    """Multiplies the rows, draws and observations."""
    folder: Path
    backend: fa.backends.Backend


def drawn(figure):
    """Matplotlib leaves most of its work until a figure is shown."""
    figure.draw_without_rendering()


async def follow(model, readings, **options):
    async for _ in fa.track(model, readings, seed=0, **options):
        pass


def answers(data, job, prior, change):
    """What can be asked of any model that has densities."""
    ask = {"draws": 1000 * job, "seed": 0}
    return {
        "infer": lambda m: fa.infer(m["compile"], data(m), **ask),
        "infer, new prior": lambda m: fa.infer(m["compile"], data(m), priors=prior, **ask),
        "summary": lambda m: m["infer"].summary(),
        "summary, hdi and mode": lambda m: m["infer"].summary(hdi=0.9, mode=True),
        "to_pandas": lambda m: m["infer"].to_pandas(),
        "to_dict": lambda m: m["infer"].to_dict(),
        "from_columns": lambda m: fa.Posterior.from_columns(m["compile"], m["to_pandas"], data(m)),
        "to_arviz": lambda m: fa.to_arviz(m["infer"], seed=0),
        "predictive": lambda m: fa.predictive(m["infer"], seed=0),
        "abduct": lambda m: fa.abduct(m["compile"], m["infer"], seed=0),
        "worlds": lambda m: fa.worlds(m["compile"], m["infer"], {"changed": change}, seed=0),
        "plots.pairs": lambda m: drawn(plots.pairs(m["infer"], m["compile"].targets[:2])),
        "plots.predictive": lambda m: drawn(plots.predictive(m["predictive"], m["infer"])),
        "plots.worlds": lambda m: drawn(plots.worlds(m["worlds"], m["compile"].targets[:2])),
        "plots.graph": lambda m: drawn(plots.graph(m["compile"])),
    }


def kettle(setting):
    size, job, folder, backend = setting
    options = {"targets": ["start", "room", "rate"], "causal": True}
    ask, prior = {"draws": 1000 * job, "seed": 0}, {"room": dist.Normal(18, 2)}

    def rows(m, which=0):
        return {"reading": m["simulate"]["reading"][which]}

    def check(make):
        return lambda m: fa.validate(m["train"], make(m))

    cases = {"simulations": 100 * job}
    calls = {
        "compile": lambda m: fa.compile(models.kettle, args=(size,), **options),
        "simulate": lambda m: fa.simulate(m["compile"], 10_000 * job, seed=0),
        "Bank.to_pandas": lambda m: m["simulate"].to_pandas(),
        "Bank.from_columns": lambda m: fa.Bank.from_columns(m["compile"], m["Bank.to_pandas"]),
        **answers(rows, job, prior, {"room": fa.shift(5)}),
        "worlds, policy": lambda m: fa.worlds(
            m["compile"], m["infer"], {"changed": {"rate": fa.do(lambda draw: 1 / draw["room"])}}
        ),
        "infer_many": lambda m: fa.infer_many(m["compile"], rows(m, slice(10 * job)), seed=0),
        "predictive, another simulator": lambda m: fa.predictive(m["infer"], models.later),
        "compile, a rival": lambda m: fa.compile(
            models.kettle, args=(size, dist.Normal), **options
        ),
        "compare": lambda m: fa.compare(
            {"logistic": m["compile"], "normal": m["compile, a rival"]}, rows(m), seed=0
        ),
        "train": lambda m: fa.train(
            m["compile"], backend, simulations=m["simulate"], budget=BUDGET
        ),
        "resume": lambda m: fa.resume(m["train"], simulations=m["simulate"], budget=BUDGET),
        "prepare": lambda m: fa.prepare(m["train"], draws=1000 * job),
        "infer, learned": lambda m: fa.infer(m["train"], rows(m), exact=False, **ask),
        "infer, learned, new prior": lambda m: fa.infer(
            m["train"], rows(m), priors=prior, exact=False, **ask
        ),
        "infer_many, learned": lambda m: fa.infer_many(
            m["train"], rows(m, slice(100 * job)), draws=10, exact=False
        ),
        "log_prob": lambda m: fa.log_prob(m["train"], m["infer"], rows(m)),
        "refine": lambda m: fa.refine(m["train"], m["infer, learned"], seed=0),
        "checks.calibration": check(lambda m: checks.calibration(**cases)),
        "checks.local": check(lambda m: checks.local(rows(m), **cases)),
        "checks.predictive": check(lambda m: checks.predictive(**cases)),
        "checks.reference": check(lambda m: checks.reference(rows(m), samples=m["infer"])),
        "checks.c2st": lambda m: checks.c2st(m["infer"], m["infer, learned"]),
        "save": lambda m: fa.save(m["train"], folder / "model"),
        "load": lambda m: fa.load(folder / "model", m["compile"]),
        "freeze": lambda m: fa.freeze(m["train"]),
        "thaw": lambda m: fa.thaw(m["freeze"]),
        "estimate_source": lambda m: fa.estimate_source(
            m["compile"],
            rows(m, slice(1000 * job)),
            rounds=1,
            simulations=2000 * job,
            budget=BUDGET,
        ),
        "Source.sample": lambda m: m["estimate_source"].sample(1000 * job),
        "Source.log_prob": lambda m: m["estimate_source"].log_prob(m["Source.sample"]),
        "Source.simulate": lambda m: m["estimate_source"].simulate(1000 * job),
        "plots.band": lambda m: drawn(plots.band(m["predictive"], "reading")),
        "plots.calibration": lambda m: drawn(plots.calibration(m["checks.calibration"])),
        "plots.recovery": lambda m: drawn(plots.recovery(m["checks.calibration"])),
        "plots.comparison": lambda m: drawn(plots.comparison(m["compare"])),
        "plots.training": lambda m: drawn(plots.training(m["train"])),
        "plots.source": lambda m: drawn(plots.source(m["estimate_source"])),
    }
    spared = NEED_A_DENSITY if isinstance(backend, fa.backends.GSDM) else ()
    return {name: call for name, call in calls.items() if not name.startswith(spared)}


def survey(setting):
    size, job, *_ = setting
    table = models.catches(size, np.random.default_rng(0))
    options = {"targets": ["usual", "spread", "slope", "level"], "design": table, "causal": True}
    plan = table.assign(warmth=1.0, trap=table["trap"].replace("T0", "new"))
    return {
        "compile": lambda m: fa.compile(models.survey, args=(size,), **options),
        "simulate": lambda m: fa.simulate(m["compile"], 1000 * job, seed=0),
        **answers(lambda m: table, job, {"slope": dist.Normal(0, 1)}, {"warmth": fa.shift(1)}),
        "predictive, given": lambda m: fa.predictive(m["infer"], given=plan, seed=0),
        "compare": lambda m: fa.compare(dict.fromkeys("ab", m["compile"]), table, seed=0),
        "plots.band": lambda m: drawn(
            plots.band(m["predictive"], ("trap", "visit", "moths"), x="warmth", groups=["T1", "T2"])
        ),
    }


def shop(setting):
    size, job, *_ = setting
    table = models.sales(size, np.random.default_rng(0))
    options = {"targets": ["keep", "jolt", "demand"], "causal": True}
    return {
        "compile": lambda m: fa.compile(models.shop, args=(size,), **options),
        "simulate": lambda m: fa.simulate(m["compile"], 1000 * job, seed=0),
        **answers(lambda m: table, job, {"keep": dist.Beta(2, 2)}, {"keep": fa.do(0.5)}),
        "predictive, ahead": lambda m: fa.predictive(m["infer"], ahead=10 * size, seed=0),
        "track": lambda m: follow(m["compile"], table[: 20 * size], draws=1000 * job),
        "plots.band": lambda m: drawn(plots.band(m["predictive"], ("week", "sold"))),
    }


def queue(setting):
    size, job, folder, _ = setting
    data = {"waits": models.waits(size, 2, 1, np.random.default_rng(0))}

    async def store(m, path):
        await fa.simulate(m["compile"], 1000 * job, seed=0, store=path)
        return path

    async def compare(m):
        steady = await fa.compile(models.queue, args=(size, True), targets=["gap", "service"])
        candidates = {"random": m["compile"], "steady": steady}
        return await fa.compare(candidates, data, simulations=4000 * job, seed=0)

    return {
        "compile": lambda m: fa.compile(models.queue, args=(size,), targets=["gap", "service"]),
        "simulate": lambda m: fa.simulate(m["compile"], 1000 * job, seed=0),
        "simulate, into a store": lambda m: store(m, tempfile.mkdtemp(dir=folder)),
        "simulate, from a store": lambda m: store(m, m["simulate, into a store"]),
        "train, observed": lambda m: fa.train(m["compile"], observed=data, simulations=200 * job),
        "infer": lambda m: fa.infer(m["train, observed"], data, draws=1000 * job, seed=0),
        "log_prob": lambda m: fa.log_prob(m["train, observed"], m["infer"], data),
        "predictive": lambda m: fa.predictive(m["infer"], seed=0),
        "compare": compare,
        "plots.rounds": lambda m: drawn(plots.rounds(m["train, observed"])),
    }


def courier(setting):
    size, job, *_ = setting
    data = {"errand": {"minutes": 20 * np.random.default_rng(0).weibull(2.5, 100 * size)}}
    return {
        "compile": lambda m: fa.compile(models.courier, args=(size,), targets=["usual", "haste"]),
        "train": lambda m: fa.train(m["compile"], simulations=100 * job, budget=BUDGET),
        "infer": lambda m: fa.infer(m["train"], data, draws=1000 * job, seed=0),
    }


TABLES = {table.__name__: table for table in (kettle, survey, shop, queue, courier)}
