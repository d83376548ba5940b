"""Checks a few rows of each batch against the plain generator."""

import time
import weakref
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from foerster_async.compiler.interpreter import Interpreter, Site
from foerster_async.compiler.probe import require_same_sites
from foerster_async.compiler.reach import Snapshot
from foerster_async.compiler.task import Task
from foerster_async.compiler.verify import Verifier
from foerster_async.errors import SimulatorError
from foerster_async.model.driver import without_loop
from foerster_async.model.handlers import NeedsLoop
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.simulation.rows import Row
from foerster_async.simulation.seeding import Seeding

TIME_FRACTION = 0.02
"""The fraction of the program's running time that checks may add."""
QUICK_ROW_SECONDS = 0.02
"""If a plain run is quicker than this, every call checks at least one row."""
EXTRA_ROWS = 8
"""How many more rows are run when one differs, to tell rounding from a fault."""

_by_job: weakref.WeakKeyDictionary[Job, dict[Task, "SpotCheck"]] = weakref.WeakKeyDictionary()


class Block(NamedTuple):
    """One run of the program."""

    interpreter: Interpreter
    noise: Array
    drawn: Mapping[int, Array]
    sure: Array
    """The rows that are about to be handed out."""


def spot_check(task: Task, job: Job) -> "SpotCheck":
    """The job's one checker of this task's program. A changed simulator is refused here."""
    checks = _by_job.setdefault(job, {})
    if task not in checks:
        checks[task] = SpotCheck(task, job)
    return checks[task]


class SpotCheck:
    def __init__(self, task: Task, job: Job) -> None:
        assert task.program is not None and task.program.origin is not None
        self._task = task
        self._program = program = task.program
        self._origin = origin = task.program.origin
        self._must_check_one = origin.row_seconds < QUICK_ROW_SECONDS
        self._checked = np.zeros(len(program.branches) + 1, np.int64)
        """How many rows were run from each branch, and from anywhere."""
        program.require_runnable()
        now = Snapshot(origin.reach())
        if not (origin.snapshot and now.same_as(origin.snapshot)):
            if site := origin.first_change(program, job):
                raise _changed(site)
            origin.snapshot = now

    def check(self, block: Block, seconds: float, job: Job) -> None:
        """Run a few of its rows, from the branches least checked. The block took `seconds`."""
        origin, left = self._origin, block.sure.copy()
        origin.spare_seconds += TIME_FRACTION * seconds
        while (self._must_check_one or origin.spare_seconds > origin.row_seconds) and left.any():
            began = time.thread_time()
            sides = [block.interpreter.watched[b.taken].any(1) for b in self._program.branches]
            taken = np.array([*sides, left]) & left
            row = int(np.argmax(taken[np.argmin(np.where(taken.any(1), self._checked, np.inf))]))
            left[row] = False
            self._checked += taken[:, row]
            if not self._agrees(block, row, job):
                self._refuse_unless_rounding(
                    block, [row, *np.flatnonzero(left)[:EXTRA_ROWS].tolist()], job
                )
            origin.spare_seconds -= 0 if self._must_check_one else time.thread_time() - began
            self._must_check_one = False

    def _agrees(self, block: Block, place: int, job: Job) -> bool:
        row = Row(self._task, Seeding(0), place, block.noise[place])
        try:
            with job.interruptible(), np.errstate(all="ignore"):
                without_loop(row.run(True, Interpreter(place, block.interpreter.given)))
        except (Exception, NeedsLoop):
            return False
        tolerance = 1e-4 if self._program.expressions.rounds_coarsely else 1e-10
        for name, site in self._task.sites.items():
            column, plain = block.drawn[site.index], row.values[name]
            if column.dtype.kind != "f":
                same = np.array_equal(column[place], plain)
            else:
                close = abs(column[place] - plain) <= tolerance * abs(plain)
                same = close.all() if site.shape else close
            if not same:
                return False
        return True

    def _refuse_unless_rounding(self, block: Block, places: list[int], job: Job) -> None:
        """Refuse the first of these rows, unless rounding explains it as it would in `compile`."""
        origin, sites = self._origin, self._task.sites
        given = {sites[name].index: column for name, column in block.interpreter.given.items()}
        prober = origin.prober(job)
        probes = []
        for place in places:
            fixed = {origin.sites[i].name: Interpreter(place).select(c) for i, c in given.items()}
            probes.append(prober.attempt(0, fixed=fixed, row=block.noise[place]))
            if probes[-1].error is None:
                require_same_sites(origin.probe, probes[-1])
        comparison = Verifier(self._program, origin.sites, given)
        site = comparison.first_mismatch(probes)
        # Rounding alone can change one row of such a program, so two more groups must differ.
        if site and (origin.magnifies_rounding or self._program.expressions.rounds_coarsely):
            halves = probes[1::2], probes[2::2]
            site = site if all(map(comparison.first_mismatch, halves)) else None
        if site:
            raise _changed(site) from next((p.error for p in probes if p.error), None)


def _changed(site: Site) -> SimulatorError:
    return SimulatorError(
        f"The simulator no longer gives what was compiled, at site {site.name!r} at "
        f"{site.location}. If a global, an argument or a setting that it reads has changed, call "
        "fa.compile again. If it keeps state or draws on its own, make that a site, or draw from "
        "`generator = yield rng()`."
    )
