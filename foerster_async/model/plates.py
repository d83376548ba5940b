"""The trials of a `repeat`, run in lockstep so that handlers see each site once, as an array."""

import contextlib
import types
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import numpy as np

from foerster_async.errors import SimulatorError
from foerster_async.model import effects
from foerster_async.model.axes import Axis
from foerster_async.model.distributions import Distribution
from foerster_async.model.handlers import Handler, Pause, concrete, draw_shape
from foerster_async.model.names import Name
from foerster_async.model.relay import relay
from foerster_async.model.supports import Array, Shape

Run = Coroutine[Any, Any, Any]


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
        return f"{getattr(self, '_shown', None) or self.parts[0]!r} in a trial"


def split(values: Any) -> list[Any]:
    array = np.asarray(values)
    return array.tolist() if array.ndim == 1 else list(array)


def join(values: list[Any]) -> Array:
    numeric = all(isinstance(v, int | float | np.number | np.bool_ | np.ndarray) for v in values)
    return np.array(values) if numeric else np.fromiter(values, object, len(values))


class _Trial(Handler):
    """Pauses one trial at each of its sites."""

    def __init__(self, outer: Handler) -> None:
        self._outer = outer
        self.renames, self.unnamed = outer.renames, outer.unnamed

    def sample(self, name: Name, effect: effects.Sample) -> Any:
        return Pause(name, effect)

    def deterministic(self, name: Name, value: Any) -> Any:
        return Pause(name, effects.Deterministic(name, value))

    def rng(self) -> np.random.Generator:
        self._outer.generator = self.generator
        return self._outer.rng()

    def entering(self, code: types.CodeType | None) -> None:
        self._outer.entering(code)

    def call(self, effect: effects.Call) -> Any:
        return self._outer.call(effect)


async def run_trials(axis: Axis, handler: Handler, begin: Callable[[Handler], Run]) -> None:
    """Run the most trials that `counts` allows. `begin(handler)` starts one."""
    if isinstance(handler, _Trial):
        raise SimulatorError(
            f"repeat({axis.name!r}) at {handler.location} is inside another. Use shape= for the "
            "inner one."
        )
    trials = [_Trial(handler) for _ in range(axis.most)]
    runs = [begin(trial) for trial in trials]
    values: list[Any] = [None] * len(runs)
    handler.plates = (axis,)
    try:
        while True:
            pauses = [
                await relay(run, _is_pause, value) for run, value in zip(runs, values, strict=True)
            ]
            if not any(pauses):
                break
            handler.generator = next(t for t, p in zip(trials, pauses, strict=True) if p).generator
            values = split(_together(handler, pauses))
        handler.unnamed = trials[0].unnamed
    finally:
        handler.plates = ()
        for run in runs:
            if run.cr_frame is not None:  # type: ignore[attr-defined]
                with contextlib.suppress(_Abandoned):
                    await relay(run, _is_pause, error=_Abandoned())


class _Abandoned(BaseException):
    """Unwinds the trials that were paused when something went wrong."""


def _together(handler: Handler, pauses: list[Any]) -> Any:
    first = next(pause for pause in pauses if pause)
    handler.last_name = name = first.name
    if all(p and p.name == name and type(p.effect) is type(first.effect) for p in pauses):
        if isinstance(first.effect, effects.Deterministic):
            return handler.deterministic(name, join([np.array(p.effect.value)[()] for p in pauses]))
        parts = [concrete(name, pause.effect.distribution) for pause in pauses]
        shapes = {draw_shape(name, p.effect, part) for p, part in zip(pauses, parts, strict=True)}
        if len(shapes) == 1:
            return handler.sample(name, effects.Sample(name, Stacked(parts, shapes.pop()), ()))
    raise SimulatorError(
        f"Site {name!r} at {handler.location} is not the same in all trials. Each trial must yield "
        "the same sites, in the same order and shapes: branch only on their parameters."
    )


def _is_pause(signal: Any) -> bool:
    return type(signal) is Pause
