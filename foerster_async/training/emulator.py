"""A flow that imitates the simulator: it draws the data, given the targets and the known inputs."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Self

import numpy as np

from foerster_async.data.layout import FREE, KNOWN, TARGET, Layout
from foerster_async.data.masks import MaskSampler
from foerster_async.fitted.model import Fitted
from foerster_async.fitted.state import averaged, initial_state
from foerster_async.model.supports import Array
from foerster_async.networks.contract import WIDENING, Network, Parameters
from foerster_async.networks.flow import Flow
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream, generator
from foerster_async.training import feed
from foerster_async.training.budget import Budget
from foerster_async.training.feed import Encoded, Feed, Supply
from foerster_async.training.fit import Trained, fit
from foerster_async.training.schedule import Schedule
from foerster_async.training.updates import rows_per_batch

DEPTH = 3
"""Its inputs are never missing, so it can be deeper than a posterior on the same rows."""
INPUTS, DRAWS = 256, 128
"""A pool has the known inputs of so many rows of the bank, and so many targets for each."""


@dataclass(frozen=True)
class Emulator:
    """`model` was trained on `bank`. Its answer to no data stands for the prior."""

    model: Fitted
    bank: Encoded
    network: Network
    parameters: Parameters

    @classmethod
    def trained(
        cls, model: Fitted, bank: Encoded, holdout: Encoded, seconds: float, job: Job
    ) -> Self:
        layout, seed, rows = _reversed(model.codec.layout), model.provenance.seed, len(bank.seen)
        backend = Flow(depth=DEPTH, dtype=model.backend.dtype, device=model.backend.device)
        network = backend.sized(layout, rows).build(layout)
        usual, masks = network.hyperparameters(rows), MaskSampler(layout, None)

        def feed_of(pool: Encoded) -> Feed:
            size = rows_per_batch(network, usual)
            supply = Supply(layout, lambda _: pool, None, masks, size, seed)
            return Feed([supply], network.batches, seed)

        first = network.initialize(generator(seed, Stream.NETWORK, feed.EMULATED), bank.drawn)
        trained = fit(
            network,
            feed_of(bank),
            None,
            Trained(initial_state(first, backend.dtype)),
            schedule=Schedule(Budget(updates=usual.updates, seconds=seconds), usual, rows),
            cases=feed_of(holdout).cases(len(holdout.seen)),
            seed=seed,
            job=job,
            widen=True,
            on_chunk=lambda run, _: job.report("emulate", run.updates, usual.updates),
        )
        return cls(model, bank, network, averaged(trained.state))

    def pool(self, number: int, job: Job) -> Encoded:
        """Fresh rows, with no run of the simulator."""
        model, role = self.model, self.model.codec.layout.role
        rng = generator(model.provenance.seed, Stream.NETWORK, feed.EMULATED, number)
        complete = functools.partial(self._completed, rng=rng, job=job)
        prior = model.parameters | {WIDENING: np.zeros_like(model.parameters[WIDENING])}
        inputs = self.bank.seen[rng.integers(len(self.bank.seen), size=INPUTS)]
        causes = complete(model.network, prior, inputs, role == KNOWN, role == TARGET, DRAWS)
        return complete(self.network, self.parameters, causes.seen, role != FREE, role == FREE, 1)

    def _completed(
        self,
        network: Network,
        parameters: Parameters,
        values: Array,
        observed: Array,
        wanted: Array,
        draws: int,
        rng: np.random.Generator,
        job: Job,
    ) -> Encoded:
        codec, masks = self.model.codec, np.broadcast_arrays(observed, wanted, values)[:2]
        drawn = network.draw(parameters, values, *masks, draws, [rng] * len(values), job.check)
        rows = np.where(wanted, drawn, values[:, None]).reshape(-1, len(wanted))
        # By way of the user's units, so that a count is rounded as the simulator's would be.
        columns = {name: codec.decode(rows, name) for name in self.model.problem.schema}
        return Encoded.of(codec, columns, self.model.backend.dtype, rng, job)


def _reversed(layout: Layout) -> Layout:
    return dataclasses.replace(layout, role=np.where(layout.role == FREE, TARGET, KNOWN))
