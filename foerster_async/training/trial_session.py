"""One run of training for a trial's likelihood, from rows to a `Fitted`. This imports JAX."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from foerster_async.compiler.problem import Problem
from foerster_async.data.codec import Codec, Columns
from foerster_async.density.trials import Trials
from foerster_async.fitted.likelihood import LearnedLikelihood
from foerster_async.fitted.model import TIME_LIMIT, Fitted, Provenance, Receipt
from foerster_async.fitted.novelty.detector import NoveltyDetector
from foerster_async.fitted.state import averaged, initial_state
from foerster_async.model.supports import Array, Finite
from foerster_async.networks.contract import Batch
from foerster_async.networks.trials import BATCH, Example, TrialLikelihood, TrialNetwork
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream, generator
from foerster_async.training import feed, session
from foerster_async.training.budget import Budget
from foerster_async.training.data import Data
from foerster_async.training.schedule import Schedule
from foerster_async.training.trial_scaling import conditional_for

CODEC_ROWS, MOST_HELD_OUT = 512, 16 * BATCH


def begin(
    trials: Trials, simulated: Problem, backend: TrialLikelihood, data: Data, provenance: Provenance
) -> Fitted:
    """An untrained model for these rows, which have the lengths of `simulated`."""
    numbers = trials.numbers(data.training)
    supports = [output.support for output in trials.outputs for _ in range(output.size)]
    conditionals = [conditional_for(*n, s) for n, s in zip(numbers, supports, strict=True)]
    ranges = [
        (0.0, 0.0) if isinstance(output.support, Finite) else (column.min(), column.max())
        for output in trials.outputs
        for column in [data.training[output.site.name]]
    ]
    likelihood = LearnedLikelihood(
        trials.plate.name,
        len(numbers[0][1]),
        tuple(output.site.name for output in trials.outputs),
        tuple((float(low), float(high)) for low, high in ranges),
        tuple(
            output.site.name
            for output in trials.outputs
            if not output.site.random and output.support.dtype.kind == "f"
        ),
        tuple(each.plain() for each in conditionals),
    )
    # The codec only lays out the variables of an observation, so a few rows are enough for it.
    problem, rng = trials.task.problem, generator(provenance.seed, Stream.NETWORK, feed.WEIGHTS)
    few = {name: column[:CODEC_ROWS] for name, column in data.training.items()}
    codec = Codec.fit(simulated, few, rng)
    detector = NoveltyDetector.fit(codec, codec.encode(few, len(next(iter(few.values())))))
    state = initial_state(likelihood.network(backend).initialize(rng), backend.dtype)
    parts = codec.for_problem(problem), backend, state, detector, TIME_LIMIT, Receipt(), provenance
    lengths = tuple(plate.most for plate in simulated.plates)
    return Fitted(*parts, task=trials.task, sample_lengths=lengths, likelihood=likelihood)


def carry_on(
    start: Fitted,
    trials: Trials,
    data: Data,
    budget: Budget,
    path: Path | None,
    job: Job,
    began: float,
) -> Fitted:
    """Train `start` further. However this ends, the checkpoint at `path` has the work so far."""
    likelihood, provenance = start.likelihood, start.provenance
    assert likelihood and isinstance(start.backend, TrialLikelihood)
    network, cases = likelihood.network(start.backend), None
    usual = network.hyperparameters()
    batches = _Batches(_examples(network, trials, data.training), usual.batch, provenance.seed)
    if data.holdout is not None:
        held = _examples(network, trials, data.holdout)
        count = min(len(held[0][0]), provenance.cases or MOST_HELD_OUT)
        rows = np.arange(count + -count % BATCH).reshape(-1, BATCH) % count
        cases = feed.Cases(_taken(held, rows), np.zeros(count, int), ("one trial",))
    # As for a stream, the rate anneals to the end: the penalties are what prevents overfitting.
    schedule = Schedule(budget, usual, None, start.receipt.selected_step, provenance.every)

    def completed(fitted: Fitted) -> Fitted:
        learned = likelihood.with_weights(trials, averaged(fitted.state))
        updated = dataclasses.replace(provenance, dropped=data.dropped)
        return dataclasses.replace(fitted, likelihood=learned, provenance=updated)

    return session.run_training(
        start, network, batches, cases, schedule, completed, path, job, began
    )


def _examples(network: TrialNetwork, trials: Trials, columns: Columns) -> list[Example]:
    pairs = zip(network.conditionals, trials.numbers(columns), strict=True)
    examples = [
        (each.features(np, inputs).T, each.coded(np, values, inputs))
        for each, (inputs, values) in pairs
    ]
    return jax.tree.map(lambda leaf: np.ascontiguousarray(leaf, network.backend.dtype), examples)


def _taken(examples: Sequence[Example], rows: Array) -> Batch:
    return jax.tree.map(lambda leaf: leaf[rows], examples)


@dataclass(frozen=True)
class _Batches:
    """Passes over all trials, each in an order of its own."""

    examples: Sequence[Example]
    size: int
    seed: int

    def block(self, number: int, count: int) -> Batch:
        places = np.arange(number * count * self.size, (number + 1) * count * self.size)
        passes, rows = np.divmod(places, len(self.examples[0][0]))
        for each in range(passes[0], passes[-1] + 1):
            order = generator(self.seed, Stream.NETWORK, feed.ORDER, each)
            rows[passes == each] = order.permutation(len(self.examples[0][0]))[rows[passes == each]]
        return _taken(self.examples, rows.reshape(count, self.size))

    def refills(self, number: int, count: int) -> bool:
        return False
