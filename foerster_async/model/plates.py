"""Plain runs of `repeat` and `scan`.

The members of a `repeat` run in lockstep, so that handlers see each site once, as an array. The
steps of a `scan` cannot, so handlers see each of its sites once for each step, as a part of that
array.
"""

import contextlib
import math
import types
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import numpy as np

from foerster_async.errors import SimulatorError
from foerster_async.model import effects, supports
from foerster_async.model.axes import Axis, Part
from foerster_async.model.distributions import Distribution
from foerster_async.model.handlers import Handler, Pause, concrete, draw_shape
from foerster_async.model.names import Name
from foerster_async.model.nests import copied
from foerster_async.model.relay import relay
from foerster_async.model.supports import Array, Shape

Run = Coroutine[Any, Any, Any]
_SAME_SITES = "must yield the same sites, in the same order and shapes: branch only on parameters."


class Stacked(Distribution):
    """One distribution for each position along the first axis of one row."""

    def __init__(self, parts: Sequence[Distribution], inner: Shape) -> None:
        self.parts = parts
        self._inner = inner

    @property
    def event_shape(self) -> Shape:
        return self.parts[0].event_shape

    @property
    def noise_shape(self) -> Shape:
        return self.parts[0].noise_shape

    @property
    def batch_shape(self) -> Shape:
        return (len(self.parts), *self._inner)

    def members(self) -> Array:
        """The members' own distributions, as an array of objects with an axis for each plate."""
        if isinstance(self.parts[0], Stacked):
            return np.stack([part.members() for part in self.parts])  # type: ignore[attr-defined]
        return np.fromiter(self.parts, object, len(self.parts))

    def _each(self, method: str, values: Any, *args: Any) -> Any:
        items = zip(self.parts, split(values), strict=True)
        results = [getattr(part, method)(value, *args) for part, value in items]
        return None if results[0] is None else join(results)

    def valid(self) -> Any:
        invalid = (p for p in self.parts if (valid := p.valid()) is not True and not np.all(valid))
        self._shown = next(invalid, None)
        return self._shown is None

    @property
    def requirement(self) -> str:  # type: ignore[override]
        return (getattr(self, "_shown", None) or self.parts[0]).requirement

    def push(self, noise: Any) -> Any:
        return self._each("push", noise)

    def log_prob(self, value: Any) -> Any:
        return self._each("log_prob", value)

    def abduct(self, value: Any, rng: np.random.Generator) -> Any:
        return self._each("abduct", value, rng)

    def __repr__(self) -> str:
        shown = getattr(self, "_shown", None) or self.parts[0]
        return repr(shown) if isinstance(shown, Stacked) else f"{shown!r} in a trial"


def split(values: Any) -> list[Any]:
    array = np.asarray(values)
    return array.tolist() if array.ndim == 1 else list(array)


def join(values: list[Any]) -> Array:
    numeric = all(isinstance(v, int | float | np.number | np.bool_ | np.ndarray) for v in values)
    return np.array(values) if numeric else np.fromiter(values, object, len(values))


class Parts:
    """Collects the parts in which a scan's site comes. `rows` is the shape of any axis before."""

    def __init__(self, shape: Shape, rows: Shape = ()) -> None:
        self._shape = rows + shape
        self._before = (slice(None),) * len(rows)
        self._parts: list[tuple[Part, Array]] = []
        self._missing = math.prod(self._shape)

    def repeats(self, part: Part) -> bool:
        return bool(self._parts) and self._parts[-1][0] == part

    def add(self, part: Part, value: Array) -> Array | None:
        """Gives the whole array, if this was its last part."""
        self._parts.append((part, value))
        self._missing -= value.size
        if self._missing:
            return None
        dtypes = {each.dtype for _, each in self._parts}
        alike = len({dtype.kind in "biuf" for dtype in dtypes}) == 1
        whole = np.empty(self._shape, np.result_type(*dtypes) if alike else object)
        for index, each in self._parts:
            whole[self._before + index] = each
        return whole


class _Member(Handler):
    """Pauses one member of a plate at each of its sites."""

    def __init__(self, outer: Handler) -> None:
        self._outer = outer
        self.renames, self.unnamed = outer.renames, outer.unnamed

    def sample(self, name: Name, effect: effects.Sample) -> Pause:
        return Pause(name, effect)

    def deterministic(self, name: Name, value: Any) -> Pause:
        return Pause(name, effects.Deterministic(name, value))

    def given(self, name: Name) -> Pause:
        return Pause(name, effects.Given(name))

    def site_in_plates(self, site: Pause) -> Pause:
        return site

    def rng(self) -> np.random.Generator:
        return self._on_this_line().rng()

    def axis(self, declared: Axis) -> Axis:
        return self._on_this_line().axis(declared)

    def sequence_at(self, name: Name) -> supports.Sequence | None:
        return self._outer.sequence_at(name)

    def note_state(self, axis: Axis, steps: int, state: Any) -> None:
        self._outer.note_state(axis, steps, state)

    def entering(self, code: types.CodeType | None) -> None:
        self._outer.entering(code)

    def call(self, effect: effects.Call) -> Any:
        return self._outer.call(effect)

    def _on_this_line(self) -> Handler:
        """The outer handler, whose errors now name this member's line."""
        self._outer.generator = self.generator
        return self._outer


async def run_repeat(axis: Axis, handler: Handler, begin: Callable[[Handler], Run]) -> None:
    """Run `axis.most` members. `begin(handler)` starts one."""
    members = [_Member(handler) for _ in range(axis.most)]
    await _in_lockstep(axis, None, handler, members, begin)
    handler.unnamed = members[0].unnamed


async def run_scan(
    axis: Axis, handler: Handler, begin: Callable[[Handler, Any], Run], start: Any
) -> None:
    """Run `axis.most` steps. `begin(handler, state)` starts one, which gives the next state."""
    # A step may write into its state, and other runs begin from the same start.
    state = copied(start)

    async def advance(member: Handler) -> None:
        nonlocal state
        state = await begin(member, state)

    handler.note_state(axis, 0, state)
    expected: list[Name] = []
    for step in range(axis.most):
        member = _Member(handler)
        names = await _in_lockstep(axis, step, handler, [member], advance)
        expected = expected if step else names
        if names != expected:
            raise SimulatorError(
                f"Step {step} of scan({axis.name!r}) at {handler.location} has other sites than "
                f"the first. Each step {_SAME_SITES}"
            )
        if state is None and start is not None:
            raise SimulatorError(
                f"A step of scan({axis.name!r}) at {handler.location} gave no next state. End it "
                "with `yield result(next_state)`, or start from None if it has no state."
            )
        handler.note_state(axis, step + 1, state)
    handler.unnamed = member.unnamed


async def _in_lockstep(
    axis: Axis,
    step: int | None,
    handler: Handler,
    members: Sequence[_Member],
    begin: Callable[[Handler], Run],
) -> list[Name]:
    """Run all members of a repeat, or the one `step` of a scan. Gives the sites that they met."""
    runs = [begin(member) for member in members]
    values: list[Any] = [None] * len(runs)
    own = slice(None) if step is None else slice(step, step + 1)
    names: list[Name] = []
    try:
        while True:
            pauses = [
                await relay(run, _is_pause, value) for run, value in zip(runs, values, strict=True)
            ]
            if not any(pauses):
                return names
            member, first = next(pair for pair in zip(members, pauses, strict=True) if pair[1])
            handler.generator, handler.last_name = member.generator, first.name
            names.append(first.name)
            effect = _joined(first, pauses, handler)
            part = () if step is None and not first.part else (own, *first.part)
            value = handler.site_in_plates(Pause(first.name, effect, (axis, *first.plates), part))
            values = split(await value if type(value) is Pause else value)
    finally:
        for run in runs:
            if run.cr_frame is not None:  # type: ignore[attr-defined]
                with contextlib.suppress(_Abandoned):
                    await relay(run, _is_pause, error=_Abandoned())


class _Abandoned(BaseException):
    """Unwinds the members that were paused when something went wrong."""


def _joined(first: Pause, pauses: Sequence[Any], handler: Handler) -> effects.Effect:
    """One effect for the site at which all members have paused, with a first axis of members."""
    name, kind = first.name, type(first.effect)
    if all(p and p.name == name and type(p.effect) is kind for p in pauses):
        if kind is effects.Given:
            return first.effect
        if kind is effects.Deterministic:
            values = [np.array(pause.effect.value)[()] for pause in pauses]
            if len(set(map(np.shape, values))) == 1:
                return effects.Deterministic(name, join(values))
        else:
            parts = [concrete(name, pause.effect.distribution) for pause in pauses]
            pairs = zip(pauses, parts, strict=True)
            if len(shapes := {draw_shape(name, p.effect, part) for p, part in pairs}) == 1:
                return effects.Sample(name, Stacked(parts, shapes.pop()), ())
    raise SimulatorError(
        f"Site {name!r} at {handler.location} is not the same in all trials. Each {_SAME_SITES}"
    )


def _is_pause(signal: Any) -> bool:
    return type(signal) is Pause
