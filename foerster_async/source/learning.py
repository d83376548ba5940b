"""Short runs of `fit`, which start from the last round's weights. Imports JAX."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from foerster_async.backends import Flow
from foerster_async.compiler.problem import Problem
from foerster_async.data.codec import Codec, Columns, Slots
from foerster_async.data.layout import Layout
from foerster_async.data.masks import MaskSampler
from foerster_async.data.tables import Table
from foerster_async.errors import UnsupportedError
from foerster_async.fitted.model import FAILURE, Fitted, Provenance
from foerster_async.fitted.novelty.detector import NoveltyDetector
from foerster_async.fitted.state import State
from foerster_async.model.supports import Array
from foerster_async.networks.contract import Backend, Batch, Hyperparameters, MaskedRows
from foerster_async.runtime.jobs import Job
from foerster_async.source import flows, population
from foerster_async.source.randomness import new_seed
from foerster_async.source.state import Settings
from foerster_async.training.budget import Budget
from foerster_async.training.feed import Cases, Encoded, Feed, Supply
from foerster_async.training.fit import Trained, fit
from foerster_async.training.schedule import Schedule
from foerster_async.training.session import untrained
from foerster_async.training.updates import Trainable, rows_per_batch

SOURCE_FLOW = Flow(width=32, depth=1, decoder_width=16, components=8)
SOURCE_UPDATES, SOURCE_BATCH = 150, 512
UPDATES_BY_ROOT, FEWEST_UPDATES = 5, 100
"""A posterior's updates are this times the square root of its rows, but no fewer than that."""
FRESH_FACTOR = 1.5
"""A network that starts from nothing gets this many times the updates."""
HOLDOUT_FRACTION, HOLDOUT_CASES, CHECKS = 0.1, 1024, 5
RESCALED_AT, RECENTRED_AT = 2.5, 3.0
"""A network starts afresh once a slot's spread has changed by this factor, or its centre by this
many spreads. In its old units it could not resolve a source that has shrunk so far."""


class Batcher(Protocol):
    """What makes a network's batches."""

    @property
    def layout(self) -> Layout: ...

    def batches(self, mix: Sequence[MaskedRows], rng: np.random.Generator) -> Batch: ...


class Pairs:
    """Batches of rows that each come with their own mask."""

    def __init__(
        self, network: Batcher, values: Array, observed: Array, seed: int, batch: int
    ) -> None:
        self.rows, self.batch = len(values), batch
        self._network, self._seed = network, seed
        self._values, self._observed = values, observed
        self._order = np.random.default_rng(seed).permutation(self.rows)

    def refills(self, number: int, count: int) -> bool:
        return False

    def block(self, number: int, count: int) -> Batch:
        size = count * self.batch
        rows = self._order.take(number * size + np.arange(size), mode="wrap")
        values, observed = (a[rows.reshape(count, -1)] for a in (self._values, self._observed))
        masked = MaskedRows(self._network.layout, values, observed, np.ones_like(observed))
        return self._network.batches([masked], np.random.default_rng([self._seed, number]))


def run(
    network: Trainable,
    usual: Hyperparameters,
    state: State,
    feed: Feed | Pairs,
    cases: Cases | None,
    budget: Budget | None,
    rng: np.random.Generator,
    job: Job,
) -> Trained:
    """Train for `usual.updates`, unless the user's `budget` sets a length."""
    budget = budget or Budget()
    if not (budget.updates or budget.stages or budget.seconds):
        budget = dataclasses.replace(budget, updates=usual.updates)
    span = min(usual.updates, budget.updates or usual.updates)
    every, seed = math.ceil(span / CHECKS) if cases else span, new_seed(rng)

    def trained_within(limits: Budget) -> Trained:
        schedule = Schedule(limits, usual, feed.rows, every=every)
        start = Trained(state)
        return fit(network, feed, None, start, schedule=schedule, cases=cases, seed=seed, job=job)

    if budget.seconds:  # compiling would use up the time, and an untrained round ruins the source
        trained_within(Budget(updates=1))
    if (trained := trained_within(budget)).outcome == FAILURE:
        advice = (
            "Lower the rates of the budget's stages, or leave them out."
            if budget.stages
            else "The simulations are probably far from the observations: check their units, or "
            "give an initial= that covers them."
        )
        raise UnsupportedError(f"A network's loss diverged. {advice}")
    return trained


def masks_of(problem: Problem, real: Table, count: int) -> Array:
    """`count` patterns of gaps, as the observations have them."""
    rows = population.take(real, np.arange(count) % real.rows)
    return Slots(problem).mask(rows.present, count)


class _OwnCounts(MaskSampler):
    """Its masks come from the observations, and so have their counts of members already."""

    def members(self, rng: np.random.Generator, rows: int, evenly: bool = True) -> Array:
        return np.ones((rows, self._layout.slots), bool)


def masked_feed(
    network: Batcher,
    rows: Encoded,
    masks: Array,
    batch: int,
    rng: np.random.Generator,
    any_counts: bool = False,
) -> tuple[Feed, Cases]:
    """The rows under masks drawn from `masks`. The last few are held out to notice overfitting.

    With `any_counts`, plates are also cut to random counts, for observations still to come.
    """
    sampler = (MaskSampler if any_counts else _OwnCounts)(network.layout, masks)
    seed = new_seed(rng)
    cut = len(rows.seen) - max(min(int(HOLDOUT_FRACTION * len(rows.seen)), HOLDOUT_CASES), 1)
    kept, held = (Encoded(rows.seen[s], rows.drawn[s]) for s in (slice(cut), slice(cut, None)))

    def feed(pool: Encoded) -> Feed:
        supply = Supply(network.layout, lambda _: pool, None, sampler, batch, seed)
        return Feed([supply], network.batches, seed)

    cases = feed(held).cases(min(2 * len(held.seen), HOLDOUT_CASES))
    return feed(kept), Cases(cases.batches, 0 * cases.kind, ("as in the observations",))


def fit_posterior(
    problem: Problem,
    before: Fitted | None,
    rows: Columns,
    real: Columns,
    masks: Array,
    settings: Settings,
    rng: np.random.Generator,
    job: Job,
    last: bool = False,
) -> Fitted:
    """Train on simulated `rows`. The scaling also covers `real`, the observations as whole rows.

    Averaging forgives the errors of single posteriors. The `last` is used alone, so it gets longer.
    """
    count = population.length(rows)
    both = population.join(rows, population.pick(real, slice(count)))
    backend = (settings.backend or Flow()) if before is None else before.backend
    flow, encoded, factor = _ready(problem, backend, before, both, rows, settings.seed, rng, job)
    usual = flow.network.hyperparameters(count)
    longest = flow.network.hyperparameters(None).updates // (1 if last else 4)
    updates = max(min(UPDATES_BY_ROOT * math.sqrt(count), longest), FEWEST_UPDATES)
    feed, cases = masked_feed(
        flow.network, encoded, masks, rows_per_batch(flow.network, usual), rng, any_counts=last
    )
    usual = dataclasses.replace(usual, updates=int(factor * updates))
    return _trained(flow, usual, feed, cases, settings, rng, job)


def fit_source(
    problem: Problem,
    before: Fitted | None,
    draws: Columns,
    settings: Settings,
    rng: np.random.Generator,
    job: Job,
    like: Backend = SOURCE_FLOW,
) -> Fitted:
    """A flow of the targets alone, by maximum likelihood, in the precision and place of `like`."""
    backend = dataclasses.replace(SOURCE_FLOW, dtype=like.dtype, device=like.device)
    problem = flows.of_targets(problem)
    flow, encoded, factor = _ready(problem, backend, before, draws, draws, settings.seed, rng, job)
    usual = dataclasses.replace(
        flow.network.hyperparameters(len(encoded.drawn)),
        batch=SOURCE_BATCH,
        updates=int(factor * SOURCE_UPDATES),
    )
    nothing = np.zeros(encoded.drawn.shape, bool)
    return _trained_on_pool(flow, usual, encoded.drawn, nothing, settings, rng, job)


def fit_null_branch(
    flow: Fitted,
    pooled: Columns,
    rows: Columns,
    masks: Array,
    settings: Settings,
    rng: np.random.Generator,
    job: Job,
) -> Fitted:
    """Fit what `flow` draws given nothing to `pooled`, while `rows` keep its posterior in place."""
    codec, dtype, count = flow.codec, flow.backend.dtype, population.length(pooled)
    null = Encoded.of(codec, pooled, dtype, rng, job).drawn
    simulated = Encoded.of(codec, rows, dtype, rng, job)
    seen = masks[rng.integers(len(masks), size=count // 4)]
    replayed = simulated.masked(rng.integers(len(simulated.seen), size=len(seen)), seen)
    observed = np.concatenate([np.zeros(null.shape, bool), seen])
    usual = flow.network.hyperparameters(len(observed))
    usual = dataclasses.replace(usual, updates=2 * SOURCE_UPDATES, rate=usual.rate / 2)
    return _trained_on_pool(
        flow, usual, np.concatenate([null, replayed]), observed, settings, rng, job
    )


def _trained_on_pool(
    flow: Fitted,
    usual: Hyperparameters,
    values: Array,
    observed: Array,
    settings: Settings,
    rng: np.random.Generator,
    job: Job,
) -> Fitted:
    feed = Pairs(flow.network, values, observed, new_seed(rng), rows_per_batch(flow.network, usual))
    if settings.draws:  # every draw that was asked for is read
        updates = max(usual.updates, math.ceil(feed.rows / usual.batch))
        usual = dataclasses.replace(usual, updates=updates)
    return _trained(flow, usual, feed, None, settings, rng, job)


def _trained(
    flow: Fitted,
    usual: Hyperparameters,
    feed: Feed | Pairs,
    cases: Cases | None,
    settings: Settings,
    rng: np.random.Generator,
    job: Job,
) -> Fitted:
    trained = run(flow.network, usual, flow.state, feed, cases, settings.budget, rng, job)
    return dataclasses.replace(flow, **trained._asdict())


def _ready(
    problem: Problem,
    backend: Backend,
    before: Fitted | None,
    scaled_to: Columns,
    rows: Columns,
    seed: int,
    rng: np.random.Generator,
    job: Job,
) -> tuple[Fitted, Encoded, float]:
    """The flow to train, `rows` encoded for it, and how many times the usual updates it needs."""
    codec, count = Codec.fit(problem, scaled_to, rng), population.length(rows)
    if before is not None and _similar(before.codec, codec):
        encoded = Encoded.of(before.codec, rows, backend.dtype, rng, job)
        detector = NoveltyDetector.fit(before.codec, encoded.seen)
        return dataclasses.replace(before, detector=detector), encoded, 1
    encoded = Encoded.of(codec, rows, backend.dtype, rng, job)
    provenance = Provenance(seed, count, from_source=True)
    flow = untrained(codec, backend.sized(codec.layout, count), encoded, provenance, rng)
    return flow, encoded, FRESH_FACTOR


def _similar(old: Codec, new: Codec) -> bool:
    was, now = old.scaling, new.scaling
    alike = (was.scale <= RESCALED_AT * now.scale) & (now.scale <= RESCALED_AT * was.scale)
    return bool((alike & (np.abs(was.centre - now.centre) <= RECENTRED_AT * now.scale)).all())
