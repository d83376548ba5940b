"""One round of posterior averaging (Hoang and Koch, arXiv 2609.02622). Imports JAX."""

import math
from dataclasses import dataclass

import numpy as np

from foerster_async.data.codec import Columns
from foerster_async.data.tables import Table
from foerster_async.fitted.model import Fitted
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.samplers.weights import systematic
from foerster_async.source import flows, learning, population
from foerster_async.source.acceleration import Features, MomentGap, tilt
from foerster_async.source.randomness import new_seed
from foerster_async.source.state import SourceState

POOL_ROWS, POOL_VALUES = 2**16, 2**22
"""The most posterior draws, and numbers in them, that a round pools by default."""
MOST_DRAWS = 300
"""For each observation. With many observations, more than the pool holds would never be read."""
TESTING_DRAWS, ACCELERATING_DRAWS = 6, 16
"""For each row, to estimate its posterior moments."""
MASKS = 2048
"""The number of observations whose patterns of gaps the posterior is trained on."""
CONTEXT_DROPOUT = 0.15
"""With one shared flow, rows that show nothing are added in this ratio, to train the source."""


@dataclass(frozen=True)
class RoundResult:
    """What a method makes of one round's simulations."""

    flow: Fitted
    moving: bool | None = None
    """Whether a test found that the source moved. None where the method has no test."""
    gap: float | None = None
    revealed: float | None = None
    posterior: Fitted | None = None


def average(
    state: SourceState, rows: Columns, real: Table, rng: np.random.Generator, job: Job
) -> RoundResult:
    settings = state.settings
    shared = settings.method == "pa-shared"
    problem = flows.under_any_source(state.problem)
    filled = population.completed(real, rows)
    seen = learning.masks_of(problem, real, MASKS)
    masks = np.concatenate([seen, seen[: int(CONTEXT_DROPOUT * MASKS) * shared] & False])
    # The rows came from the source as it was before this E-step, and stay fixed during it.
    before = state.flow if shared else state.posterior
    posterior = learning.fit_posterior(problem, before, rows, filled, masks, settings, rng, job)

    drawn, owners, score = _pool(state, posterior, rows, real, seen, rng, job)
    pooled = flows.decode(posterior.codec, drawn)
    if (inside := flows.within_bounds(problem, pooled)).any():
        pooled, owners = population.pick(pooled, inside), owners[inside]
    found = score.significant, score.gap, score.revealed(drawn.shape[1])
    if not shared:
        flow = learning.fit_source(
            problem, state.flow, pooled, settings, rng, job, posterior.backend
        )
        return RoundResult(flow, *found, posterior)
    most = slice(None if settings.draws else POOL_VALUES // posterior.codec.slots.count)
    whole = population.pick(filled, owners[most]) | population.pick(pooled, most)
    return RoundResult(
        learning.fit_null_branch(posterior, whole, rows, seen, settings, rng, job), *found
    )


def _pool(
    state: SourceState,
    posterior: Fitted,
    rows: Columns,
    real: Table,
    masks: Array,
    rng: np.random.Generator,
    job: Job,
) -> tuple[Array, Array, MomentGap]:
    """The pooled posterior draws, the observation that each belongs to, and the moment test."""
    codec, count = posterior.codec, population.length(rows)
    targets = flows.target_slots(codec)
    size = min(POOL_ROWS, POOL_VALUES // int(targets.sum()))
    values, observed = population.encoded(codec, real)
    usual = int(np.clip(size // real.rows, 1, MOST_DRAWS))
    each = state.settings.draws or usual
    drawn = flows.draw(posterior, values, observed, each, flows.fresh(rng), job).reshape(
        real.rows * each, -1
    )

    truth = reference = codec.encode_as_drawn(rows, count, rng)[:, targets]
    if state.flow is not None and state.settings.accelerate:
        reference = _reference(state.flow, posterior, size, rng, job)
    features = Features(reference, codec.layout.classes[targets], count)
    draws, seed = ACCELERATING_DRAWS if state.settings.accelerate else TESTING_DRAWS, new_seed(rng)

    def statistics(values: Array, observed: Array) -> Array:
        """Every row gets the same noise, so that these are functions of the row alone."""
        _, first, which = np.unique(np.hstack([values * observed, observed]), True, True, axis=0)
        same = flows.repeating(seed)
        found = flows.draw(posterior, values[first], observed[first], draws, same, job)
        return features.means(found, job)[which.ravel()]

    simulated = statistics(codec.encode(rows, count), masks[np.arange(count) % len(masks)])
    some = slice(None if state.settings.accelerate else count)
    score = MomentGap(statistics(values[some], observed[some]), simulated, features(truth))
    chosen = np.arange(len(drawn))
    if state.settings.accelerate:
        quiet = sum(not entry.moving for entry in state.history)
        # A draw has up to 256 features, so a large pool is reweighted in parts of the usual size.
        weights, parts = np.empty(len(drawn)), math.ceil(each / usual)
        for part in range(parts):
            weights[part::parts] = tilt(features(drawn[part::parts]), score, quiet, job)
        chosen = systematic(weights, len(drawn), rng)
    chosen = rng.permutation(chosen)
    return drawn[chosen], chosen // each, score


def _reference(
    flow: Fitted, posterior: Fitted, count: int, rng: np.random.Generator, job: Job
) -> Array:
    """Draws of the current source, in the posterior's units."""
    codec, parts = posterior.codec, []
    size = max(flows.CHUNK_VALUES // codec.slots.count, 1)
    columns = flows.sample(flow, count, rng, job)
    for start in range(0, count, size):
        part = population.pick(columns, slice(start, start + size))
        encoded = codec.encode_as_drawn(part, population.length(part), rng)
        parts.append(encoded[:, flows.target_slots(codec)])
    return np.concatenate(parts)
