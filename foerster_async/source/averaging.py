"""One round of posterior averaging (Hoang and Koch, arXiv 2609.02622). Imports JAX."""

from dataclasses import dataclass

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.simulation.tables import Table
from foerster_async.source import flows, learning, population
from foerster_async.source.acceleration import Features, Score, tilt
from foerster_async.source.randomness import resample
from foerster_async.source.state import State
from foerster_async.training.codec import Columns
from foerster_async.training.fitted import Fitted

POOL_ROWS, POOL_VALUES = 2**16, 2**22
DRAWS, MOST_DRAWS = 12, 300
"""For each observation. The paper's 300 would be far more than the M-step reads."""
ACCELERATED_DRAWS = 32
MASKS = 2048
CONTEXT_DROPOUT = 0.15


@dataclass(frozen=True)
class Step:
    """What a method makes of one round's simulations."""

    flow: Fitted
    moving: bool
    posterior: Fitted | None = None


def average(state: State, rows: Columns, real: Table, rng: np.random.Generator, job: Job) -> Step:
    shared = state.plan.method == "pa-shared"
    problem = flows.under_any_source(state.problem)
    filled = population.completed(real, rows)
    seen = learning.masks_of(problem, real, MASKS)
    masks = np.concatenate([seen, seen[: int(CONTEXT_DROPOUT * MASKS) * shared] & False])
    # The rows came from the source as it was before this E-step, and stay fixed during it.
    before = state.flow if shared else state.posterior
    posterior = learning.fit_posterior(problem, before, rows, filled, masks, rng, job)

    drawn, owners, moving = _pool(state, posterior, rows, real, seen, rng, job)
    pooled = flows.decode(posterior.codec, drawn)
    if (inside := flows.within_bounds(problem, pooled)).any():
        pooled, owners = population.pick(pooled, inside), owners[inside]
    if not shared:
        return Step(learning.fit_source(problem, state.flow, pooled, rng, job), moving, posterior)
    most = slice(POOL_VALUES // posterior.codec.slots.count)
    whole = population.pick(filled, owners[most]) | population.pick(pooled, most)
    return Step(learning.fit_null_branch(posterior, whole, rows, seen, rng, job), moving)


def _pool(
    state: State,
    posterior: Fitted,
    rows: Columns,
    real: Table,
    masks: Array,
    rng: np.random.Generator,
    job: Job,
) -> tuple[Array, Array, bool]:
    """Posterior draws over the observations, whose each is, and whether they move the source."""
    codec, count = posterior.codec, population.length(rows)
    targets = flows.target_slots(codec)
    size = min(POOL_ROWS, POOL_VALUES // np.count_nonzero(targets))
    draws = ACCELERATED_DRAWS if state.plan.accelerate else DRAWS
    each = int(np.clip(size // real.rows, draws, MOST_DRAWS))
    for_real = flows.draw(posterior, *population.encoded(codec, real), each, rng, job)
    simulated = codec.encode_as_drawn(rows, count, rng)[:, targets]
    seen = masks[np.arange(count) % len(masks)]
    for_rows = flows.draw(posterior, codec.encode(rows, count), seen, draws, rng, job)

    reference = simulated
    if state.flow is not None and state.plan.accelerate:
        reference = _reference(state.flow, posterior, size, rng, job)
    features = Features(reference, codec.layout.classes[targets], count)
    score = Score(features, for_real, for_rows, simulated, job)

    # Draw by draw, so that each observation has the same share of the pool.
    drawn = for_real.swapaxes(0, 1)[: max(size // real.rows, 1)].reshape(-1, simulated.shape[1])
    chosen = np.arange(len(drawn))
    if state.plan.accelerate:
        # Near the fixed point the step is mostly noise, which shrinking steps average away.
        gain = 1 if score.significant else 1 / (1 + state.quiet_rounds)
        chosen = resample(tilt(features(drawn), gain * score.step, job), len(drawn), rng)
    chosen = rng.permutation(chosen)
    return drawn[chosen], chosen % real.rows, score.significant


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
