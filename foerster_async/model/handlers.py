"""Handlers, which give effects their meaning, and what all of them need."""

import dis
import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from types import CodeType
from typing import Any

import numpy as np

from foerster_async.errors import FoersterError, InvalidTypeError, SimulatorError
from foerster_async.model import effects, supports
from foerster_async.model.axes import Axes, Axis, Part
from foerster_async.model.distributions import Distribution, as_distribution
from foerster_async.model.distributions.namespaces import PLAIN_NUMBERS
from foerster_async.model.effects import Location, Sample
from foerster_async.model.names import Name, parts
from foerster_async.model.supports import Shape

_NEED_A_LOOP = frozenset({"CancelScope", "fail_after", "fail_at", "move_on_after", "move_on_at"})


class NeedsLoop(BaseException):
    """The simulator awaits something, and this thread has no event loop."""


@functools.lru_cache(maxsize=1024)
def may_await(code: CodeType) -> bool:
    """Whether it has an `await`, or opens a timeout block, which takes a loop without one."""
    steps = {step.opname for step in dis.get_instructions(code)}
    is_async = code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
    limits_time = bool(is_async and _NEED_A_LOOP.intersection(code.co_names))
    return limits_time or not steps.isdisjoint(("GET_AWAITABLE", "GET_ANEXT"))


async def resolved(value: Any, has_loop: bool) -> Any:
    """What a plain or async function gave. Raises `NeedsLoop` before starting what may wait."""
    if not inspect.isawaitable(value):
        return value
    if not has_loop and (not inspect.iscoroutine(value) or may_await(value.cr_code)):
        getattr(value, "close", int)()
        raise NeedsLoop
    return await value


class Handler(ABC):
    """Gives each effect of one run its meaning."""

    renames: Mapping[Name, Name] = {}
    """The final names of unnamed sites."""
    last_name: Name | None = None
    unnamed = 0
    effect_count = 0
    generator: Any = None
    plates: Axes = ()
    """The plates of the site being handled."""
    part: Part = ()
    """Which of its members are being handled. The sites of a scan come one step at a time."""
    one_member_stands_for_all = False
    """Run each plate's body once, between `enter_plate` and `leave_plate`."""
    has_loop = False
    """Whether the run is on an event loop, where it may really wait."""

    @abstractmethod
    def sample(self, name: Name, effect: Sample) -> Any: ...

    @abstractmethod
    def deterministic(self, name: Name, value: Any) -> Any: ...

    @abstractmethod
    def rng(self) -> np.random.Generator: ...

    def call(self, effect: effects.Call) -> Any:
        """Begin a call. The driver runs a generator that comes back, and awaits an awaitable."""
        return effect.function(*effect.args, **effect.kwargs)

    def given(self, name: Name) -> Any:
        raise SimulatorError(
            f"given({name!r}) at {self.location} needs fa.compile(..., design=). In a boundary, "
            "draw the input, and list it in known_inputs=."
        )

    def sequence_at(self, name: Name) -> supports.Sequence | None:
        """The support of a deterministic site, if its value is a list of any length."""
        return None

    def axis(self, declared: Axis) -> Axis:
        """A plate is about to start. Gives the counts to run it with."""
        if declared.ordered:
            raise SimulatorError(
                f"scan({declared.name!r}) at {self.location} needs fa.compile. In a boundary, "
                "write a loop with names such as ('y', step)."
            )
        return declared

    def site_in_plates(self, site: "Pause") -> Any:
        """Handle a site for many members at once. Its effect has an axis for each plate."""
        name, effect, self.plates, self.part = site.name, site.effect, site.plates, site.part
        try:
            if isinstance(effect, Sample):
                return self.sample(name, effect)
            if isinstance(effect, effects.Deterministic):
                return self.deterministic(name, effect.value)
            return self.given(name)
        finally:
            self.plates, self.part = (), ()

    def note_state(self, axis: Axis, steps: int, state: Any) -> None:  # noqa: B027
        """A scan has this state after so many steps."""

    def enter_plate(self, axis: Axis, start: Any) -> Any:
        """Gives the state for the one step that stands for all. A `repeat` has None."""
        return start

    def leave_plate(self, axis: Axis, state: Any) -> None:  # noqa: B027
        """That step has ended, with this next state."""

    def entering(self, code: CodeType | None) -> None:
        """A generator with this code is about to start; None for any other awaitable."""
        if not self.has_loop and (code is None or may_await(code)):
            raise NeedsLoop

    @property
    def location(self) -> Location:
        """The line of the effect being handled."""
        frame = self.generator.ag_frame
        code = self.generator.ag_code
        return Location(code.co_filename, frame.f_lineno if frame else code.co_firstlineno)

    def repeated(self, name: Name) -> SimulatorError:
        return SimulatorError(
            f"The name {name!r} is used twice, the second time at {self.location}. Give each site "
            f"its own name, such as {(*parts(name), 0)!r} in a loop, or pass scope= to call()."
        )


class Pause:
    """A handler's answer that makes the driver wait, until whoever runs it sends the value."""

    __slots__ = ("effect", "name", "part", "plates")

    def __init__(
        self, name: Name, effect: effects.Effect, plates: Axes = (), part: Part = ()
    ) -> None:
        self.name = name
        self.effect = effect
        self.plates = plates
        """The plates that the site lies in, below whoever runs the driver."""
        self.part = part

    def __await__(self) -> Generator["Pause", Any, Any]:
        return (yield self)


def concrete(name: Name, given: Any) -> Distribution:
    """What the user gave as a distribution, with Python numbers or NumPy arrays as parameters."""
    if Distribution not in type(given).__mro__:  # `isinstance` is slow for an abstract class
        try:
            given = as_distribution(given)
        except InvalidTypeError as error:
            raise InvalidTypeError(f"Site {name!r}: {error}") from None
    changed = None
    for key in given.parameters:
        value = getattr(given, key)
        if type(value) not in PLAIN_NUMBERS:
            changed = changed or {}
            changed[key] = _as_numbers(name, key, value)
    return given.with_parameters(changed) if changed else given


def draw_shape(name: Name, effect: Sample, distribution: Distribution) -> Shape:
    """The shape of a site's independent draws, without the axes of one draw."""
    try:
        batch = distribution.batch_shape
        if isinstance(effect, effects.Observe):
            written = np.shape(effect.value)
            return np.broadcast_shapes(
                batch, written[: len(written) - len(distribution.event_shape)]
            )
    except ValueError as error:
        shapes = {key: np.shape(getattr(distribution, key)) for key in distribution.parameters}
        raise SimulatorError(
            f"Site {name!r}: the shapes of its parameters, {shapes}, do not broadcast with each "
            "other or with its value. Give them the same shape."
        ) from error
    return effect.shape + batch


def _as_numbers(name: Name, key: str, value: Any) -> Any:
    if isinstance(value, float):
        return float(value)
    try:
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            if value is None or array.dtype.kind != "O":
                raise TypeError
            array = array.astype(np.float64)
    except FoersterError:
        raise
    except (TypeError, ValueError):
        hint = " A sub-simulator needs `yield call(sub, ...)`." if value is None else ""
        raise InvalidTypeError(
            f"Site {name!r}: {key} must be a number or an array of numbers, not {value!r}.{hint}"
        ) from None
    if not array.ndim:
        return array.item()
    return array.astype({"b": np.bool_, "f": np.float64}.get(array.dtype.kind, np.int64))
