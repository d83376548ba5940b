"""Notices random generators that workers copied, and that would give each the same draws."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from foerster_async.compiler.bytecode import UserCode
from foerster_async.compiler.generators import generators_among, random_states
from foerster_async.compiler.task import Task
from foerster_async.errors import SimulatorError
from foerster_async.simulation.pieces import Piece


class Generators:
    """Those that a task could draw from behind the library's back, in this process."""

    def __init__(self, task: Task, shipped: Iterable[Any]) -> None:
        self._found = [*shipped, *generators_among(_module_level(UserCode(task.simulator)))]

    def states(self) -> list[bytes]:
        return random_states(self._found)


def _module_level(user_code: UserCode) -> Iterator[Any]:
    """The globals of the user's modules, which each worker makes anew, and what those hold."""
    for module in list(sys.modules.values()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        for value in list(vars(module).values()) if file and user_code.owns(file) else ():
            yield value
            if type(value) is FunctionType:
                yield from value.__defaults__ or ()
            elif type(value) is not ModuleType and type(value).__dictoffset__:
                yield from list(vars(value).values())


def require_same(first: Sequence[Piece], second: Sequence[Piece]) -> None:
    """Two runs of the same rows. A generator that only times retries, or is reseeded, passes."""
    for one, other in zip(first, second, strict=False):
        _, here, there = np.intersect1d(one.indices, other.indices, return_indices=True)
        for name, column in one.columns.items() if len(here) else ():
            if _flat_column(column[here]) != _flat_column(other.columns[name][there]):
                raise SimulatorError(
                    f"Site {name!r} depends on a random generator that the simulator closes over "
                    "or keeps in a global. Each worker has a copy in the same state, so rows would "
                    "repeat each other's draws. Use the row's own: `generator = yield rng()`, or "
                    "the `rng` that a boundary's function is given."
                )


def _flat_column(column: Any) -> Any:
    return repr(column.tolist()) if column.dtype.hasobject else column.tobytes()
