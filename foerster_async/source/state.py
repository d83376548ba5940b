"""The settings of an estimation, and all that one of its steps passes to the next."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from foerster_async.compiler.problem import Problem
from foerster_async.compiler.task import Task
from foerster_async.data.codec import Columns, Slots
from foerster_async.data.failures import Dropped, Failures
from foerster_async.data.tables import Table
from foerster_async.errors import UnsupportedError
from foerster_async.fitted.model import Fitted
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.networks.contract import Backend
from foerster_async.simulation.pieces import Piece
from foerster_async.training.budget import Budget

AVERAGING = ("pa", "pa-shared")
SINGLE_ROUND = ("neb", "sourcerer")
METHODS = (*AVERAGING, *SINGLE_ROUND, "neb-it", "sourcerer-it")

COSTLY_ROUNDS, MOST_ROUNDS = 8, 40
"""The default rounds of a simulator that is not traced, and the most for one that is."""
QUIET_ROUNDS = 5
"""A source has settled after this many rounds in a row that did not move it beyond chance."""
COSTLY_ROWS, TRACED_ROWS, TRACED_VALUES = 4000, 16_000, 2**23
"""The default simulations of a round, and the most numbers in those of a traced simulator."""
CHECK_ROWS = 1000
REAL_ROWS, REAL_VALUES = 2**14, 2**22
"""A round reads a sample of the observations, of at most so many rows and numbers."""
MOST_POOLED_VALUES = 2**25
MOVED = 0.2
"""A step of this size counts as a move, also for a method with no significance test."""
LEAST_PROGRESS = 0.25
"""A source has also settled if those rounds did not narrow its gap by this fraction."""


def traced_rows(problem: Problem, most: int = TRACED_ROWS) -> int:
    """How many rows to take from a traced simulator where the user set no number."""
    return min(most, max(TRACED_VALUES // Slots(problem).count, COSTLY_ROWS))


@dataclass(frozen=True)
class Settings:
    """What the user asked for."""

    method: str
    rounds: int
    """The last round, or with `until_settled` the cap."""
    until_settled: bool
    accelerate: bool
    simulations: int
    failures: Failures
    seed: int
    explore: bool = True
    backend: Backend | None = None
    """The posterior's. None stands for the default `Flow`."""
    budget: Budget | None = None
    """For each fit of a network."""
    draws: int | None = None
    """From each observation's posterior, in each round."""

    @property
    def check_rows(self) -> int:
        """The part of a round's simulations that is made last, from its new source."""
        return min(self.simulations // 4, CHECK_ROWS)

    def most_observations(self, width: int) -> int:
        """A round works on a fresh sample of them, whose noise is below the simulations'."""
        return max(min(max(REAL_ROWS, 2 * self.simulations), REAL_VALUES // width), 256)


@dataclass(frozen=True)
class Round:
    """One entry of `source.history`."""

    round: int
    """Its number, from 1."""
    c2st: float | None
    """A classifier's accuracy at telling the observations from simulations of this round's source.
    None in a checkpoint written before those were made, or for a handful of observations."""
    moving: bool
    """Whether the round moved the source by more than chance would."""
    step: float
    """The largest change that it made to a centre, in sds, or to a log variance."""
    gap: float | None
    """Between the observations and the round's simulations, in squared standard errors."""
    revealed: float | None
    """The fraction of the targets' variance that an observation explains, along a typical axis."""
    explored: bool
    """Whether it simulated well beyond the source, which had stalled."""
    mean: Mapping[Name, Array]
    """The mean of each numeric target under this round's source."""
    sd: Mapping[Name, Array]
    """The sd of each numeric target under this round's source."""
    simulations: int
    """The number of simulations in all rounds so far."""
    seconds: float
    """The time taken by all rounds so far."""


@dataclass(frozen=True)
class SourceState:
    """An estimation between two steps. The next step depends on this and the simulator alone."""

    settings: Settings
    problem: Problem
    task: Task | None
    observations: Table | None
    """None after loading a file that they were too large for."""
    digest: str
    """Of the observations."""
    start: Columns = field(default_factory=dict)
    """Draws from `initial`, until the first round has used them."""
    margins: Mapping[Name, Array] = field(default_factory=dict)
    """For each bounded target, the distance that counts as close to a bound."""
    initial_moments: Array = field(default_factory=lambda: np.zeros((2, 0)))
    """(2, target slots): the medians and robust sds of the initial distribution."""
    flow: Fitted | None = None
    """The source, with nothing observed."""
    posterior: Fitted | None = None
    """The last E-step's, for the next to start from."""
    reusable_rows: Columns = field(default_factory=dict)
    """The last round's costly rows, resampled to follow the new source."""
    pieces: tuple[Piece, ...] = ()
    """The costly rows simulated from the current source so far."""
    dropped: Dropped = field(default_factory=Dropped)
    history: tuple[Round, ...] = ()
    checked: int = 0
    """The number of rounds whose source has been compared with the observations."""
    notes: tuple[str, ...] = ()
    """From that comparison."""
    fitted: Fitted | None = None
    """The posterior under the final source."""
    finished: bool = False

    def require_task(self, action: str) -> Task:
        if self.task is None:
            raise UnsupportedError(
                f"{action} needs the simulator, which a saved source does not hold. Compile it, "
                "and load the source with fa.load(path, task=task)."
            )
        return self.task

    @property
    def quiet_rounds(self) -> int:
        """How many rounds ago the source last moved."""
        moved = [entry.round for entry in self.history if entry.moving]
        return len(self.history) - max(moved, default=0)

    @property
    def settled(self) -> bool:
        return self.settings.until_settled and (
            self.quiet_rounds >= QUIET_ROUNDS or self._plateaued
        )

    @property
    def _plateaued(self) -> bool:
        """With many targets, the networks' own errors leave a gap that no round closes."""
        earlier, recent = self.history[:-QUIET_ROUNDS], self.history[-QUIET_ROUNDS:]
        if not earlier or any(entry.gap is None or entry.step > MOVED for entry in recent):
            return False
        best, latest = (min(entry.gap or 0 for entry in part) for part in (earlier, recent))
        return latest > (1 - LEAST_PROGRESS) * best

    @property
    def wants_round(self) -> bool:
        return len(self.history) < self.settings.rounds and not self.settled
