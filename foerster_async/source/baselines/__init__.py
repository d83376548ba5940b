"""The baselines: gradient descent on a generator of targets, through a learned likelihood.

Each round trains the likelihood (`surrogate`) on its own simulations, and a `generator` under the
objective of `neb` or `sourcerer`. A flow is then fitted to the generator's draws, as it is to the
pooled draws of posterior averaging, which gives these sources a density too. Imports JAX.
"""

import numpy as np

from foerster_async.data.codec import Codec, Columns
from foerster_async.data.tables import Table
from foerster_async.fitted.state import averaged, initial_state
from foerster_async.model.supports import Array
from foerster_async.networks.contract import FIXED, Parameters
from foerster_async.runtime.jobs import Job
from foerster_async.source import flows, learning, population
from foerster_async.source.averaging import MASKS, POOL_ROWS, RoundResult
from foerster_async.source.baselines.neb import MarginalLikelihood
from foerster_async.source.baselines.objective import Objective
from foerster_async.source.baselines.sourcerer import Sourcerer
from foerster_async.source.baselines.surrogate import Surrogate
from foerster_async.source.randomness import new_seed
from foerster_async.source.state import SINGLE_ROUND, Settings, SourceState
from foerster_async.training.feed import Cases, Encoded, Feed

SURROGATE_PASSES, SURROGATE_UPDATES = 40, (200, 2000)
"""The likelihood trains for so many passes over its rows, within this range of updates."""
UPDATES_A_ROUND, UPDATES_IN_ALL = 250, 2000
"""Of the generator: for an iterated method, and for one with a single round."""


def descend(
    state: SourceState, rows: Columns, real: Table, rng: np.random.Generator, job: Job
) -> RoundResult:
    problem, settings, method = (
        flows.under_any_source(state.problem),
        state.settings,
        state.settings.method,
    )
    count, filled = population.length(rows), population.completed(real, rows)
    codec = Codec.fit(problem, population.join(rows, population.pick(filled, slice(count))), rng)
    layout, targets = codec.layout, flows.target_slots(codec)
    generator = (MarginalLikelihood if method.startswith("neb") else Sourcerer)(layout)

    surrogate, simulated = Surrogate(layout), _continuous(codec, rows, rng)
    masks = learning.masks_of(problem, real, MASKS) if generator.reads_gaps else ~targets[None]
    feed, cases = learning.masked_feed(
        surrogate, Encoded(simulated, simulated), masks, surrogate.batch, rng
    )
    updates = int(np.clip(SURROGATE_PASSES * count // surrogate.batch, *SURROGATE_UPDATES))
    likelihood = _minimised(surrogate, {}, feed, cases, updates, count, settings, rng, job)

    # Each row pairs an observation with a draw of the current source, for the generator to move.
    size = min(POOL_ROWS, flows.CHUNK_VALUES * 4 // layout.slots)
    current = population.pick(rows, np.arange(size) % count)
    if state.flow is not None:
        current = flows.sample(state.flow, size, rng, job)
    order = rng.integers(real.rows, size=size)
    drawn = {name: current[name] for name in problem.targets}
    values = _continuous(codec, population.pick(filled, order) | drawn, rng)
    observed = codec.slots.mask(real.present, real.rows)[order]
    fixed = {FIXED + name: value for name, value in likelihood.items()}
    updates = UPDATES_IN_ALL if method in SINGLE_ROUND else UPDATES_A_ROUND
    pairs = learning.Pairs(generator, values, observed, new_seed(rng), generator.batch)
    weights = _minimised(generator, fixed, pairs, None, updates, size, settings, rng, job)

    old = values[:, targets]
    new = generator.move(weights, old, rng.standard_normal(old.shape, np.float32))
    values[:, targets] = new
    pooled = flows.decode(codec, layout.as_uniform(values)[:, targets])
    return RoundResult(learning.fit_source(problem, state.flow, pooled, settings, rng, job))


def _continuous(codec: Codec, columns: Columns, rng: np.random.Generator) -> Array:
    """Unbounded slots with a density: counts fill their cells, and so do the codes of labels."""
    values = codec.layout.as_normal(codec.encode_as_drawn(columns, population.length(columns), rng))
    labels = codec.layout.classes > 0
    values[:, labels] += rng.uniform(-0.5, 0.5, (len(values), np.count_nonzero(labels)))
    return values.astype(np.float32)


def _minimised(
    objective: Objective,
    fixed: Parameters,
    feed: Feed | learning.Pairs,
    cases: Cases | None,
    updates: int,
    rows: int,
    settings: Settings,
    rng: np.random.Generator,
    job: Job,
) -> Parameters:
    usual = objective.hyperparameters(updates, rows)
    state = initial_state(objective.initialize(rng) | fixed, objective.backend.dtype)
    trained = learning.run(objective, usual, state, feed, cases, settings.budget, rng, job)
    return averaged(trained.state)
