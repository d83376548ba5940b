"""Random generators of the user's own, whose draws a copy or a restart would repeat.

A worker gets a copy in the same state as every other worker's. A script that seeds a generator
starts it in the same state each time that it resumes a store.
"""

import contextlib
import hashlib
import random
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from foerster_async.compiler.bytecode import UserCode
from foerster_async.compiler.generators import generators_among, random_states
from foerster_async.compiler.reach import Reach
from foerster_async.compiler.task import Task
from foerster_async.errors import SimulatorError
from foerster_async.model.supports import Array
from foerster_async.simulation.pieces import Piece


class Generators:
    """Those that a task could draw from in this process, given the ones that were sent with it."""

    def __init__(self, task: Task, shipped: Iterable[object]) -> None:
        self._found = [*shipped, *generators_among(_module_level(UserCode(task.simulator)))]

    def states(self) -> list[bytes]:
        return random_states(self._found)


def reseed(task: Task, key: bytes) -> None:
    """Move each generator that the simulator reaches to a stream set by `key` and its state."""
    root = task.simulator, task.args, task.boundary and task.boundary.project
    reached = generators_among(Reach(root, UserCode(task.simulator)).objects)
    numpy_bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    for generator in [*reached, numpy_bits, np.random, random]:
        _reseed(generator, key)


@contextlib.contextmanager
def reseeded(task: Task, key: bytes) -> Iterator[None]:
    """`reseed`, after which the global generators get their states back if nothing used them."""
    numpy_state, python_state = np.random.get_state(legacy=False), random.getstate()
    reseed(task, key)
    fresh = random_states([])
    try:
        yield
    finally:
        numpy_now, python_now = random_states([])
        if numpy_now == fresh[0]:
            np.random.set_state(numpy_state)
        if python_now == fresh[1]:
            random.setstate(python_state)


def _reseed(generator: Any, key: bytes) -> None:
    """A NumPy generator's state is in its bit generator, which `Reach` finds inside it."""
    if isinstance(generator, np.random.BitGenerator):
        digest = hashlib.sha256(key + generator.random_raw(4).tobytes()).digest()
        fresh = type(generator)(int.from_bytes(digest))
        # Unlike `.state`, this also replaces the seed from which it spawns.
        generator.__setstate__(fresh.__getstate__())  # type: ignore[attr-defined]
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        # It makes normal draws in pairs, and may still hold one from the old stream.
        generator.set_state({**generator.get_state(legacy=False), "has_gauss": 0})
    elif generator is random or isinstance(generator, random.Random):
        generator.seed(key + generator.randbytes(32))


def require_same(first: Sequence[Piece], second: Sequence[Piece]) -> None:
    """Compare two runs of the same rows. A generator that only times retries passes."""
    for one, other in zip(first, second, strict=False):
        _, here, there = np.intersect1d(one.indices, other.indices, return_indices=True)
        for name, column in one.columns.items() if len(here) else ():
            if _contents(column[here]) != _contents(other.columns[name][there]):
                raise SimulatorError(
                    f"Site {name!r} depends on a random generator that the simulator closes over "
                    "or keeps in a global. Each worker has a copy in the same state, so rows would "
                    "repeat each other's draws. Use the row's own: `generator = yield rng()`, or "
                    "the `rng` that a boundary's function is given."
                )


def _module_level(user_code: UserCode) -> Iterator[object]:
    """The globals of the user's modules, which each worker makes anew, and what those hold."""
    for module in list(sys.modules.values()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        for value in list(vars(module).values()) if file and user_code.owns(file) else ():
            yield value
            if type(value) is FunctionType:
                yield from value.__defaults__ or ()
            elif type(value) is not ModuleType and type(value).__dictoffset__:
                yield from list(vars(value).values())


def _contents(column: Array) -> str | bytes:
    return repr(column.tolist()) if column.dtype.hasobject else column.tobytes()
