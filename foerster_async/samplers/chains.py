"""Markov chains that move in step under HMC, with the settings that they share."""

import math
import operator

import jax
import numpy as np
from blackjax.optimizers.dual_averaging import DualAveragingState

from foerster_async.model.supports import Array
from foerster_async.runtime.jax_settings import double_jax
from foerster_async.samplers.hamiltonian import Moves, State, averaging_from, transitions
from foerster_async.samplers.metric import Metric, SparseFactor
from foerster_async.samplers.starts import spread_of
from foerster_async.samplers.target import Target, Traced

CHAINS = 16
MOST_LEAPFROGS = 512
CALL_SECONDS, CALL_VALUES, CALL_TRANSITIONS = 0.05, 2**17, 25
"""Limits on one call of the compiled code, which keep cancellation prompt and memory small."""
SHORT_STEP_CHANCE, SHORT_STEP = 0.08, 0.3
"""With this chance a transition's step size is multiplied by this factor, which lets a chain leave
a region whose curvature is too high for the adapted step size."""


class Chains:
    """`CHAINS` chains on one target that has a gradient."""

    def __init__(self, target: Target, points: Array, rng: np.random.Generator) -> None:
        """The first half of `points` should be the likelier."""
        likeliest = points[: CHAINS // 2]
        self.target = target
        self.points = points
        self.metric = Metric.of_scales(target, np.median(likeliest, 0), spread_of(likeliest))
        self.log_steps = np.full(CHAINS, -math.log(target.size) / 4)
        self.trajectory_length = math.pi / 2
        """The mean integration time. A quarter period gives independent draws of a normal."""
        self._rng = rng
        self._width = self._traced.width
        self._transitions_per_call = int(
            np.clip(CALL_VALUES / CHAINS / self._width, 1, CALL_TRANSITIONS)
        )

    @property
    def leapfrogs(self) -> float:
        """The number of leapfrog steps in a trajectory of average length."""
        return min(self.trajectory_length / math.exp(np.median(self.log_steps)), MOST_LEAPFROGS)

    def run(
        self,
        count: int,
        acceptance: float = 0.0,
        most_leapfrogs: int = MOST_LEAPFROGS,
        powers: Array | None = None,
    ) -> State:
        """The states after each of `count` transitions, by step, chain and whitened coordinate.

        Args:
            count: How many transitions each chain makes.
            acceptance: If positive, each chain's step size adapts to this acceptance rate.
            most_leapfrogs: Bounds the average trajectory.
            powers: For annealing, each transition's `Moves.powers`.
        """
        mean = min(self.leapfrogs, most_leapfrogs)
        leapfrogs = np.ceil(mean * self._rng.uniform(0.4, 1.4, count)).astype(int)
        powers = np.ones(count) if powers is None else powers
        start = self.metric.whiten(self.points)[None]
        record, averaging = self._record(start, leapfrogs, powers, acceptance)
        self.points, self.log_steps = (
            self.metric.unwhiten(record.positions[-1]),
            averaging.log_x_avg,
        )
        return State(*(part[1:] for part in record))

    def evaluate(self, white: Array) -> State:
        """The states at (steps, chains, size) points. An impossible point gets a zero gradient."""
        return self._record(white, np.zeros(0, int), np.zeros(0), 0.0)[0]

    @property
    def _traced(self) -> Traced:
        traced = self.target.traced()
        assert traced
        return traced

    def _record(
        self, starts: Array, leapfrogs: Array, powers: Array, acceptance: float
    ) -> tuple[State, DualAveragingState]:
        """The states at each of `starts`, and then after each transition from the last of them."""
        size, width = self.target.size, self._width
        metric = np.r_[self.metric.centre, np.zeros(width - size)], self.metric.padded_factor(width)
        seconds = self.target.cost * CHAINS * leapfrogs.mean() if len(leapfrogs) else 0
        at_once = int(np.clip(CALL_SECONDS / (seconds + 1e-9), 1, self._transitions_per_call))
        leapfrogs = np.concatenate([np.zeros(len(starts), int), leapfrogs])
        powers = np.concatenate([np.ones(len(starts)), powers])
        zeros = np.zeros((self._width, CHAINS))
        state = State(zeros, zeros[0], zeros, np.zeros(CHAINS, bool))
        averaging, records = averaging_from(self.log_steps), []
        for first in range(0, len(leapfrogs), at_once):
            own = slice(first, first + at_once)
            moves = self._moves(starts[own], leapfrogs[own], powers[own], acceptance > 0)
            record, averaging = self._call(metric, state, averaging, acceptance, moves)
            records.append(record)
            state = State(*(part[-1] for part in record))
        positions, log_densities, gradients, divergent = map(
            np.concatenate, zip(*records, strict=True)
        )
        positions, gradients = (each[:, :size].swapaxes(1, 2) for each in (positions, gradients))
        return State(positions, log_densities, gradients, divergent), averaging

    def _call(
        self,
        metric: tuple[Array, Array | SparseFactor],
        state: State,
        averaging: DualAveragingState,
        acceptance: float,
        moves: Moves,
    ) -> tuple[State, DualAveragingState]:
        """One call of the compiled code; or several, if it takes fewer chains at once."""
        density, data, _ = self._traced
        together, parts = min(density.rows, CHAINS), []
        for first in range(0, CHAINS, together):
            own = state, averaging, moves[-3:]  # only these fields of `Moves` have a chain axis
            if together < CHAINS:
                own = jax.tree.map(operator.itemgetter((..., slice(first, first + together))), own)
            self.target.check("sample", together * int(moves.leapfrogs.sum()))
            with double_jax():
                arguments = *own[:2], acceptance, Moves(*moves[:-3], *own[2])
                found = transitions(density)(data, *metric, *arguments)
                parts.append(jax.tree.map(np.asarray, found))
        record, averaging = parts[0] if len(parts) == 1 else jax.tree.map(_side_by_side, *parts)
        return State(*(part[: moves.used] for part in record)), averaging

    def _moves(self, starts: Array, leapfrogs: Array, powers: Array, adapting: bool) -> Moves:
        """The random numbers of one call, padded to a fixed size so that it compiles once."""
        count, capacity = len(leapfrogs), self._transitions_per_call
        size, rng = self.target.size, self._rng
        momenta = np.zeros((capacity, self._width, CHAINS))
        momenta[: len(starts), :size] = starts.swapaxes(1, 2)
        shape = count - len(starts), size, CHAINS
        momenta[len(starts) : count, :size] = rng.standard_normal(shape, np.float32)
        short = rng.random((capacity, CHAINS)) < (0.0 if adapting else SHORT_STEP_CHANCE)
        return Moves(
            np.asarray(count),
            np.concatenate([leapfrogs, np.zeros(capacity - count, int)]),
            np.concatenate([powers, np.ones(capacity - count)]),
            np.where(short, SHORT_STEP, 1.0),
            momenta,
            rng.standard_exponential((capacity, CHAINS)),
        )


def _side_by_side(*parts: Array) -> Array:
    return np.concatenate(parts, -1)
