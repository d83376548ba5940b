"""Checks a store of format 1, which hardly identifies its simulator, by rerunning some rows."""

import contextlib

import numpy as np

from foerster_async.compiler.identity import rows
from foerster_async.compiler.interpreter import Interpreter, Site
from foerster_async.compiler.task import Task
from foerster_async.errors import UnsupportedError
from foerster_async.model.distributions import Distribution, Implicit
from foerster_async.model.driver import without_loop
from foerster_async.model.handlers import NeedsLoop
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime.seeds import Stream
from foerster_async.simulation.pieces import Piece
from foerster_async.simulation.rows import Row
from foerster_async.simulation.seeding import Seeding

ROWS = 8


def difference(task: Task, seed: int, piece: Piece) -> str | None:
    """A sentence on the first site that most of the piece's first rows no longer have."""
    kept = task.problem.identity.rows if task.problem.identity else None
    if kept is None or len(kept.summaries) < ROWS:  # compile found its runs costly
        return None
    names = [name for name in kept.sites if name in piece.columns and not task.sites[name].raw]
    # Rows that cannot be made again tell nothing.
    with contextlib.suppress(Exception, NeedsLoop), np.errstate(all="ignore"):
        # A store knows its seed but not its stream.
        name = _changed_site(task, Seeding(seed), piece, names)
        if name and _changed_site(task, Seeding(seed, Stream.TRAIN_ROWS), piece, names):
            return rows.changed(name)
    return None


def _changed_site(task: Task, seeding: Seeding, piece: Piece, names: list[Name]) -> Name | None:
    def run(place: int, nudged: bool) -> dict[Name, Array]:
        index = int(piece.indices[place])
        row = Row(task, seeding, index, seeding.noise(task.noise_width, index, index + 1)[0])
        without_loop(row.run(True, _Replaying(nudged)))
        return row.values

    def summaries(values: dict[Name, Array]) -> Array:
        return np.array([[rows.summary(values[name])] for name in names])

    places = range(min(ROWS, len(piece.indices)))
    made = [run(place, False) for place in places]
    stored = [{name: piece.columns[name][place] for name in names} for place in places]
    found = rows.first_changed(
        np.array(list(map(summaries, stored))),
        np.array(list(map(summaries, made))),
        lambda place, nudged: summaries(run(place, nudged)),
        fewest=len(places) // 2 + 1,
    )
    return None if found is None else names[found]


class _Replaying(Interpreter):
    def __init__(self, nudged: bool) -> None:
        super().__init__()
        self._nudged = nudged

    def sample(self, site: Site, distribution: Distribution, noise: Array) -> Array:
        if "scipy" in type(distribution).__module__ or isinstance(distribution, Implicit):
            raise UnsupportedError("Format 1 may have drawn this site from its noise differently.")
        value = super().sample(site, distribution, noise)
        return rows.nudge(value) if self._nudged else value
