"""Short runs of the one training loop, which start from the last round's weights. Imports JAX."""

import dataclasses
import math
from typing import Any

import numpy as np

from foerster_async.backends import Flow
from foerster_async.compiler.problem import Problem
from foerster_async.data.codec import Codec, Columns, Slots
from foerster_async.data.failures import Dropped, Failures
from foerster_async.data.masks import MaskSampler
from foerster_async.data.tables import Table
from foerster_async.errors import UnsupportedError
from foerster_async.fitted.model import (
    EXHAUSTED,
    FAILURE,
    FROM_SOURCE,
    Fitted,
    Provenance,
    Receipt,
)
from foerster_async.fitted.novelty import Familiar
from foerster_async.model.supports import Array
from foerster_async.networks.contract import Backend, Network, Recipe
from foerster_async.runtime.jobs import Job
from foerster_async.source import flows, population
from foerster_async.source.randomness import new_seed
from foerster_async.source.state import Plan
from foerster_async.training.budget import Budget
from foerster_async.training.feed import Cases, Encoded, Feed
from foerster_async.training.loop import Loop
from foerster_async.training.packing import State
from foerster_async.training.updates import Updater

SOURCE_FLOW = Flow(width=32, depth=1, decoder_width=16, components=8)
SOURCE_UPDATES, SOURCE_BATCH = 150, 512
UPDATES_BY_ROOT, FEWEST_UPDATES = 5, 100
"""A posterior trains for the first times the square root of its rows."""
FRESH_START = 1.5
"""A network that starts from nothing gets this many times the updates."""
HOLDOUT_SHARE, HOLDOUT_CASES, CHECKS = 0.1, 1024, 5
RESCALED_AT, RECENTRED_AT = 2.5, 3.0
"""A network starts afresh once a slot's spread has changed by this factor, or its centre by this
many spreads. It could not resolve a source that has shrunk to a speck in its old units."""


class Pairs:
    """A feed of rows that each come with their own mask."""

    finite = True

    def __init__(self, values: Array, observed: Array, seed: int) -> None:
        self.rows = len(values)
        self._values, self._observed = values, observed
        self._order = np.random.default_rng(seed).permutation(self.rows)

    def refills(self, number: int, size: int) -> bool:
        return False

    def block(self, number: int, size: int) -> tuple[Array, Array]:
        rows = self._order.take(number * size + np.arange(size), mode="wrap")
        return self._values[rows], self._observed[rows]


def run(
    network: Network,
    recipe: Recipe,
    state: State,
    feed: Feed | Pairs,
    cases: Cases | None,
    budget: Budget | None,
    rng: np.random.Generator,
    job: Job,
) -> tuple[State, Receipt, str]:
    """The state, receipt and outcome. Unless `budget` sets a length, it is `recipe.updates`."""
    updater, budget = Updater(network, recipe), budget or Budget()
    if not (budget.updates or budget.stages or budget.seconds):
        budget = dataclasses.replace(budget, updates=recipe.updates)
    span = min(recipe.updates, budget.updates or recipe.updates)
    every = math.ceil(span / CHECKS) if cases else span
    rows: Any = feed
    seed = new_seed(rng)

    def loop_for(limits: Budget) -> Loop:
        began = job.seconds
        return Loop(updater, dict(state), Receipt(), rows, cases, limits, every, seed, job, began)

    if budget.seconds:  # compiling would use up the time, and an untrained round ruins the source
        loop_for(Budget(updates=1)).run(job.check, phase=None)
    loop = loop_for(budget)
    if (outcome := loop.run(job.check, phase=None)) == FAILURE:
        advice = (
            "Lower the rates of the budget's stages, or leave them out."
            if budget.stages
            else "The simulations are probably far from the observations: check their units, or "
            "give an initial= that covers them."
        )
        raise UnsupportedError(f"A network's loss diverged. {advice}")
    selected = loop.selected()
    return selected.state, loop.receipt(selected), outcome


def masks_of(problem: Problem, real: Table, count: int) -> Array:
    """`count` patterns of gaps, as the observations have them."""
    rows = population.take(real, np.arange(count) % real.rows)
    return Slots(problem).mask(rows.present, count)


def masked_feed(
    codec: Codec, rows: Encoded, masks: Array, rng: np.random.Generator
) -> tuple[Feed, Cases]:
    """The rows under masks drawn from `masks`. The last few are held out to notice overfitting."""
    sampler, seed = MaskSampler(codec.layout, masks), new_seed(rng)
    cut = len(rows.seen) - max(min(int(HOLDOUT_SHARE * len(rows.seen)), HOLDOUT_CASES), 1)
    kept, held = (Encoded(rows.seen[s], rows.drawn[s]) for s in (slice(cut), slice(cut, None)))
    cases = Cases.of(held, min(2 * len(held.seen), HOLDOUT_CASES), sampler, seed)
    one_kind = Cases(cases.values, cases.observed, 0 * cases.kind, ("as in the observations",))
    return Feed(lambda _: kept, None, sampler, seed), one_kind


def fit_posterior(
    problem: Problem,
    before: Fitted | None,
    rows: Columns,
    real: Columns,
    masks: Array,
    plan: Plan,
    rng: np.random.Generator,
    job: Job,
    last: bool = False,
) -> Fitted:
    """Train on simulated `rows`. The scaling also covers `real`, the observations as whole rows.

    Averaging forgives the errors of single posteriors. The `last` is used alone, so it gets longer.
    """
    count = population.length(rows)
    both = population.join(rows, population.pick(real, slice(count)))
    backend = (plan.backend or Flow()) if before is None else before.backend
    flow, encoded, share = _ready(problem, backend, before, both, rows, rng, job)
    recipe = flow.network.recipe(count)
    longest = flow.network.recipe(None).updates // (1 if last else 4)
    updates = max(min(UPDATES_BY_ROOT * math.sqrt(count), longest), FEWEST_UPDATES)
    feed, cases = masked_feed(flow.codec, encoded, masks, rng)
    recipe = dataclasses.replace(recipe, updates=int(share * updates))
    return _trained(flow, recipe, feed, cases, plan, rng, job)


def fit_source(
    problem: Problem,
    before: Fitted | None,
    draws: Columns,
    plan: Plan,
    rng: np.random.Generator,
    job: Job,
    like: Backend = SOURCE_FLOW,
) -> Fitted:
    """A flow of the targets alone, by maximum likelihood, in the precision and place of `like`."""
    backend = dataclasses.replace(SOURCE_FLOW, dtype=like.dtype, device=like.device)
    problem = flows.of_targets(problem)
    flow, encoded, share = _ready(problem, backend, before, draws, draws, rng, job)
    feed = Pairs(encoded.drawn, np.zeros(encoded.drawn.shape, bool), new_seed(rng))
    recipe = dataclasses.replace(
        flow.network.recipe(feed.rows), batch=SOURCE_BATCH, updates=int(share * SOURCE_UPDATES)
    )
    return _trained_on_pool(flow, recipe, feed, plan, rng, job)


def fit_null_branch(
    flow: Fitted,
    pooled: Columns,
    rows: Columns,
    masks: Array,
    plan: Plan,
    rng: np.random.Generator,
    job: Job,
) -> Fitted:
    """Fit what `flow` draws given nothing to `pooled`, while `rows` keep its posterior in place."""
    codec, dtype, count = flow.codec, flow.backend.dtype, population.length(pooled)
    null = Encoded.of(codec, pooled, dtype, rng, job).drawn
    simulated = Encoded.of(codec, rows, dtype, rng, job)
    seen = masks[rng.integers(len(masks), size=count // 4)]
    reminders = simulated.masked(rng.integers(len(simulated.seen), size=len(seen)), seen)
    observed = np.concatenate([np.zeros(null.shape, bool), seen])
    feed = Pairs(np.concatenate([null, reminders]), observed, new_seed(rng))
    recipe = flow.network.recipe(feed.rows)
    recipe = dataclasses.replace(recipe, updates=2 * SOURCE_UPDATES, rate=recipe.rate / 2)
    return _trained_on_pool(flow, recipe, feed, plan, rng, job)


def _trained_on_pool(
    flow: Fitted, recipe: Recipe, feed: Pairs, plan: Plan, rng: np.random.Generator, job: Job
) -> Fitted:
    if plan.draws:  # every draw that was asked for is read
        updates = max(recipe.updates, math.ceil(feed.rows / recipe.batch))
        recipe = dataclasses.replace(recipe, updates=updates)
    return _trained(flow, recipe, feed, None, plan, rng, job)


def _trained(
    flow: Fitted,
    recipe: Recipe,
    feed: Feed | Pairs,
    cases: Cases | None,
    plan: Plan,
    rng: np.random.Generator,
    job: Job,
) -> Fitted:
    network, start = flow.network, dict(flow.state)
    state, receipt, outcome = run(network, recipe, start, feed, cases, plan.budget, rng, job)
    return dataclasses.replace(flow, state=state, receipt=receipt, outcome=outcome)


def _ready(
    problem: Problem,
    backend: Backend,
    before: Fitted | None,
    scaled_to: Columns,
    rows: Columns,
    rng: np.random.Generator,
    job: Job,
) -> tuple[Fitted, Encoded, float]:
    """The flow to train, `rows` encoded for it, and how many times the usual updates it needs."""
    codec, count = Codec.fit(problem, scaled_to, rng), population.length(rows)
    if before is not None and _similar(before.codec, codec):
        encoded = Encoded.of(before.codec, rows, backend.dtype, rng, job)
        familiar = Familiar.fit(before.codec, encoded.seen)
        return dataclasses.replace(before, familiar=familiar), encoded, 1
    backend = backend.sized(codec.layout, count)
    network = backend.build(codec.layout)
    encoded = Encoded.of(codec, rows, backend.dtype, rng, job)
    parameters = network.initialize(rng, encoded.drawn[: 2**22 // codec.slots.count])
    state = Updater(network, network.recipe(count)).start(parameters)
    origin = Provenance(0, count, FROM_SOURCE, 0, 0, None, None, None, Failures(), Dropped())
    familiar = Familiar.fit(codec, encoded.seen)
    flow = Fitted(codec, backend, state, familiar, EXHAUSTED, Receipt(), origin)
    return flow, encoded, FRESH_START


def _similar(old: Codec, new: Codec) -> bool:
    was, now = old.scaling, new.scaling
    alike = (was.scale <= RESCALED_AT * now.scale) & (now.scale <= RESCALED_AT * was.scale)
    return bool((alike & (np.abs(was.centre - now.centre) <= RECENTRED_AT * now.scale)).all())
