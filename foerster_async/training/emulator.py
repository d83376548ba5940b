"""Two flows that imitate the simulator: one draws the targets, and one the data given those."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from foerster_async.data.codec import Codec
from foerster_async.data.layout import FREE, KNOWN, TARGET
from foerster_async.data.masks import MaskSampler
from foerster_async.fitted.model import Fitted
from foerster_async.fitted.state import State, averaged, initial_state
from foerster_async.model.supports import Array
from foerster_async.networks.contract import Network, Parameters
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
"""Of the flow of the data. Its inputs have no gaps, so it can be deeper than a posterior's."""
PRIOR_UPDATES, PRIOR_SHARE = 400, 0.2
"""The prior gets so many updates, within this share of the seconds."""
INPUTS, DRAWS = 256, 128
"""A pool has the known inputs of so many rows of the bank, and so many targets for each."""


class _Factor(NamedTuple):
    """The distribution of a network's targets, given the slots that it always observes."""

    network: Network
    parameters: Parameters

    def completed(
        self, codec: Codec, values: Array, draws: int, rng: np.random.Generator, job: Job
    ) -> Encoded:
        """So many rows for each of `values`, with the targets drawn afresh."""
        role = np.broadcast_to(self.network.layout.role, values.shape)
        question = values, role == KNOWN, role == TARGET, draws, [rng] * len(values), job.check
        drawn = self.network.draw(self.parameters, *question)
        rows = np.where(role[:, None] == TARGET, drawn, values[:, None]).reshape(-1, role.shape[1])
        # By way of the user's units, so that a count is rounded as the simulator's would be.
        columns = {name: codec.decode(rows, name) for name in codec.slots.of}
        return Encoded.of(codec, columns, self.network.backend.dtype, rng, job)


@dataclass(frozen=True)
class Emulator:
    model: Fitted
    """The posterior that was trained on `bank`."""
    bank: Encoded
    prior: _Factor
    likelihood: _Factor

    @classmethod
    def trained(
        cls, model: Fitted, bank: Encoded, holdout: Encoded, seconds: float, job: Job
    ) -> Self:
        seed, rows, began = model.provenance.seed, len(bank.seen), job.seconds

        def factor(network: Network, state: State, budget: Budget) -> _Factor:
            layout, usual = network.layout, network.hyperparameters(rows)
            masks = MaskSampler(layout, layout.role[None] == KNOWN)

            def feed_of(pool: Encoded) -> Feed:
                size = rows_per_batch(network, usual)
                supply = Supply(layout, lambda _: pool, None, masks, size, seed)
                return Feed([supply], network.batches, seed)

            trained = fit(
                network,
                feed_of(bank),
                None,
                Trained(state),
                schedule=Schedule(budget, usual, rows),
                cases=feed_of(holdout).cases(len(holdout.seen)),
                seed=seed,
                job=job,
                began=began,
                widen=True,
                on_chunk=lambda run, _: job.report("emulate", run.updates, None),
            )
            return _Factor(network, averaged(trained.state))

        # The posterior given no data is the prior, and its updates are compiled already.
        prior = factor(model.network, model.state, Budget(PRIOR_UPDATES, PRIOR_SHARE * seconds))
        layout = model.codec.layout
        layout = dataclasses.replace(layout, role=np.where(layout.role == FREE, TARGET, KNOWN))
        backend = Flow(depth=DEPTH, dtype=model.backend.dtype, device=model.backend.device)
        network = backend.sized(layout, rows).build(layout)
        first = network.initialize(generator(seed, Stream.NETWORK, feed.EMULATED), bank.drawn)
        likelihood = factor(network, initial_state(first, backend.dtype), Budget(seconds=seconds))
        return cls(model, bank, prior, likelihood)

    def pool(self, number: int, job: Job) -> Encoded:
        """Fresh rows, with no run of the simulator."""
        codec = self.model.codec
        rng = generator(self.model.provenance.seed, Stream.NETWORK, feed.EMULATED, number)
        inputs = self.bank.seen[rng.integers(len(self.bank.seen), size=INPUTS)]
        causes = self.prior.completed(codec, inputs, DRAWS, rng, job)
        return self.likelihood.completed(codec, causes.seen, 1, rng, job)
