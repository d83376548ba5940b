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
"""One call of the compiled code is kept this short, so that cancellation is prompt."""
SHORT_STEP_CHANCE, SHORT_STEP = 0.08, 0.3
"""Some transitions take short steps, which lets a chain out of a place too stiff for the usual."""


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
        """On average. A quarter of a period makes a standard normal's draws independent."""
        self._rng = rng
        self._width = self._traced.width
        self._capacity = int(np.clip(CALL_VALUES / CHAINS / self._width, 1, CALL_TRANSITIONS))

    @property
    def leapfrogs(self) -> float:
        """In a trajectory of average length."""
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
        """At points by step, chain and whitened coordinate. An impossible one has no slope."""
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
        at_once = int(np.clip(CALL_SECONDS / (seconds + 1e-9), 1, self._capacity))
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
            own = state, averaging, moves[-3:]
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
        count, room, size, rng = len(leapfrogs), self._capacity, self.target.size, self._rng
        momenta = np.zeros((room, self._width, CHAINS))
        momenta[: len(starts), :size] = starts.swapaxes(1, 2)
        shape = count - len(starts), size, CHAINS
        momenta[len(starts) : count, :size] = rng.standard_normal(shape, np.float32)
        short = rng.random((room, CHAINS)) < (0.0 if adapting else SHORT_STEP_CHANCE)
        return Moves(
            np.asarray(count),
            np.concatenate([leapfrogs, np.zeros(room - count, int)]),
            np.concatenate([powers, np.ones(room - count)]),
            np.where(short, SHORT_STEP, 1.0),
            momenta,
            rng.standard_exponential((room, CHAINS)),
        )


def _side_by_side(*parts: Array) -> Array:
    return np.concatenate(parts, -1)
