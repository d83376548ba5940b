"""Records what a simulator's costly calls give, or answers them in their place."""

import dataclasses
import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.compiler.interpreter import Site
from foerster_async.compiler.task import Task
from foerster_async.errors import StorageError
from foerster_async.model import effects
from foerster_async.model.driver import without_loop
from foerster_async.model.effects import Location
from foerster_async.model.handlers import may_await
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime import records

REPLIES = "replies of the costly calls"
"""The name of the site that records them."""
MOST_NUMBERS = 4096
Effects = AsyncGenerator[Any, Any]


class NotEmulable(Exception):
    """The rest of the simulator does not run on the emulator's replies."""


@dataclass(frozen=True)
class Intercepted:
    """A simulator whose calls at `places` are recorded, or else answered from `replies`.

    Its generators have no `await`, since one would send every run to the event loop. They can
    therefore step through a simulator only if it has no `await` either.
    """

    func: Callable[..., Any]
    """The user's simulator, under the name by which executors find its module."""
    places: frozenset[Location]
    replies: list[Any] | None = None

    async def __call__(self, *args: Any) -> Effects:
        recorded: list[tuple[Location, Any]] = []
        answers = None if self.replies is None else iter(self.replies)
        yield effects.call(self._pass_on, self.func, recorded, answers, *args)
        if answers is None:
            yield effects.deterministic(REPLIES, _sealed(recorded))

    async def _pass_on(
        self,
        simulator: Callable[..., Any],
        recorded: list[tuple[Location, Any]],
        answers: Iterator[Any] | None,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Effects:
        generator = simulator(*args, **kwargs)
        send, value = generator.asend, None
        try:
            while True:
                effect, send = without_loop(send(value)), generator.asend
                line = Location(generator.ag_code.co_filename, generator.ag_frame.f_lineno)
                costly = type(effect) is effects.Call and line in self.places
                if isinstance(effect, effects.Rng) and answers is not None:
                    raise NotEmulable  # what it draws may be the costly part
                if isinstance(effect, effects.Call) and _never_awaits(effect.function):
                    inner, costly = (effect.function, recorded, answers), False
                    effect.function = functools.partial(self._pass_on, *inner)
                try:
                    value = next(answers) if costly and answers is not None else (yield effect)
                except GeneratorExit:
                    raise
                except BaseException as error:
                    send, value = generator.athrow, error
                else:
                    recorded += [(line, _copied(value))] if costly and answers is None else []
        except StopAsyncIteration:
            return
        finally:
            without_loop(generator.aclose())


def _never_awaits(function: Any) -> bool:
    """Whether it is a simulator that only yields."""
    code = getattr(function, "__code__", None)
    return inspect.isasyncgenfunction(function) and code is not None and not may_await(code)


def costly_places(task: Task) -> frozenset[Location]:
    """The lines that the compiler could not follow."""
    return frozenset(Location(note.file, note.line) for note in task.compilation.notes)


def recording(task: Task, observed: list[Name]) -> Task | None:
    """The task with one more derived site, for the replies. None if no call can be the cost."""
    places = costly_places(task)
    noisy = all(task.sites[name].random for name in observed)
    if task.boundary or not (places and noisy and _never_awaits(task.simulator)):
        return None
    assert task.simulator is not None
    last = task.ordered_sites[-1]
    site = Site(REPLIES, last.index + 1, (), last.location, None, True, noise_start=last.noise_stop)
    return dataclasses.replace(
        task,
        problem=dataclasses.replace(task.problem, derived=(*task.problem.derived, REPLIES)),
        simulator=Intercepted(task.simulator, places),
        sites={**task.sites, REPLIES: site},
    )


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each leaf of plain containers."""
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, item) for item in value)
    if type(value) is dict:
        return {key: _mapped(function, item) for key, item in value.items()}
    return function(value)


def _copied(reply: Any) -> Any:
    """As plain data, with None for what is not numbers. The simulator may write into its own."""

    def copy(leaf: Any) -> Any:
        if type(leaf) in (bool, int, float):
            return leaf
        array = np.array(leaf) if hasattr(leaf, "__array__") else None
        return array if array is not None and array.dtype.kind in "biuf" else None

    return _mapped(copy, reply)


def arrays_in(replies: Any) -> list[Array]:
    """In the order in which the calls gave them."""
    leaves: list[Any] = []
    _mapped(leaves.append, replies)
    return [np.asarray(leaf) for leaf in leaves if leaf is not None]


def flattened(replies: Any) -> Array:
    return np.concatenate([(), *(array.ravel() for array in arrays_in(replies))], dtype=float)


def cast_like(values: Array, like: Array) -> Array:
    return (values if like.dtype.kind == "f" else np.rint(values)).astype(like.dtype)


def filled(example: Any, numbers: Iterator[float]) -> Any:
    """Replies of the same form as `example`, with these numbers."""

    def fill(leaf: Any) -> Any:
        if leaf is None:
            return None
        like = np.asarray(leaf)
        values = cast_like(np.fromiter(numbers, float, like.size).reshape(like.shape), like)
        return values[()] if isinstance(leaf, np.ndarray) else values.item()

    return _mapped(fill, example)


def _sealed(recorded: list[tuple[Location, Any]]) -> bytes | None:
    """The replies, and the number of lines that they came from. None if they cannot be kept."""
    lines, replies = len({line for line, _ in recorded}), [reply for _, reply in recorded]
    try:
        small = flattened(replies).size <= MOST_NUMBERS
        return records.seal("replies", 1, (lines, replies)) if recorded and small else None
    except StorageError:
        return None


def unsealed_replies(data: bytes) -> tuple[int, list[Any]]:
    source = "A recorded reply"
    unsealed = records.unseal(data, "replies", 1, source)
    return records.read(unsealed, tuple[int, list[Any]], source)
