"""The one driver: it runs a simulator, and passes each effect to a handler."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Mapping
from types import AsyncGeneratorType, CodeType
from typing import Any, TypeVar

import numpy as np

from foerster_async.errors import FoersterError, InvalidTypeError, SimulatorError
from foerster_async.model import effects
from foerster_async.model.distributions import Distribution, as_distribution
from foerster_async.model.effects import Effect, Location, Sample
from foerster_async.model.names import Name, as_name, parts
from foerster_async.model.supports import Shape

T = TypeVar("T")

MAX_EFFECTS = 200_000
MAX_DEPTH = 100
UNNAMED = "site"
PLAIN_NUMBERS = frozenset({float, int, bool})


class NeedsLoop(BaseException):
    """The simulator awaits something, and this thread has no event loop."""


class Handler(ABC):
    """Gives each effect of one run its meaning."""

    renames: Mapping[Name, Name] = {}
    """The final names of unnamed sites."""
    last_name: Name | None = None
    unnamed = 0
    effect_count = 0
    generator: Any = None

    @abstractmethod
    def sample(self, name: Name, effect: Sample) -> Any: ...

    @abstractmethod
    def deterministic(self, name: Name, value: Any) -> Any: ...

    @abstractmethod
    def rng(self) -> np.random.Generator: ...

    def call(self, effect: effects.Call) -> Any:
        """Begin a call. The driver runs a generator that comes back, and awaits an awaitable."""
        return effect.function(*effect.args, **effect.kwargs)

    def entering(self, code: CodeType | None) -> None:  # noqa: B027
        """A generator with this code is about to start; None for any other awaitable."""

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


async def drive(
    generator: Any, handler: Handler, scope: tuple[Any, ...] = (), depth: int = 0
) -> Any:
    """Run a simulator's generator to its end or its `result`, and close it whatever happens.

    Nothing is awaited between effects but the user's own calls, whose exceptions go back into the
    generator. A timeout block round a `yield` therefore acts as it would round an `await`.
    """
    pending = effects.unyielded.get()
    send, value = generator.asend, None
    try:
        handler.entering(generator.ag_code)
        while True:
            try:
                effect = await send(value)
            except StopAsyncIteration:
                return None
            send = generator.asend
            handler.generator = generator
            handler.effect_count += 1
            if handler.effect_count > MAX_EFFECTS or depth > MAX_DEPTH:
                raise _endless(handler)
            if pending and isinstance(effect, Effect):
                pending.pop(effect, None)
            if isinstance(effect, Sample):
                name = effect.name
                if scope or type(name) is not str:
                    name = _full_name(name, scope, handler)
                handler.last_name = name
                value = handler.sample(name, effect)
            elif isinstance(effect, effects.Deterministic):
                handler.last_name = name = _full_name(effect.name, scope, handler)
                value = handler.deterministic(name, effect.value)
            elif isinstance(effect, effects.Call):
                try:
                    value = await _call(effect, handler, scope, depth)
                except (FoersterError, GeneratorExit):
                    raise
                except BaseException as error:
                    send, value = generator.athrow, error
            elif isinstance(effect, effects.Rng):
                value = handler.rng()
            elif isinstance(effect, effects.Result):
                return effect.value
            else:
                raise SimulatorError(
                    f"The simulator yielded {type(effect).__name__} at {handler.location}, which "
                    "is no effect. Yield sample(name, distribution), call(sub_simulator, *args) "
                    "or result(value)."
                )
    finally:
        await generator.aclose()


def without_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends. One that does is unwound by `NeedsLoop`."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    for _ in range(MAX_DEPTH):  # its `finally` blocks may await as well
        try:
            coroutine.throw(NeedsLoop())
        except StopIteration:
            break
    raise NeedsLoop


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


def start(simulator: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """The simulator's generator."""
    generator = simulator(*args)
    if isinstance(generator, AsyncGeneratorType):
        return generator
    if inspect.iscoroutine(generator) or inspect.isgenerator(generator):
        generator.close()
    code = getattr(simulator, "__code__", None)
    where = f" at {Location(code.co_filename, code.co_firstlineno)}" if code else ""
    raise SimulatorError(
        f"The simulator{where} is not an async generator. Define it with `async def`, and write "
        "`yield` before each effect: `x = yield sample('x', ...)`. For a function that returns "
        "its outputs, use fa.boundary."
    )


async def _call(effect: effects.Call, handler: Handler, scope: tuple[Any, ...], depth: int) -> Any:
    called = handler.call(effect)
    if type(called) is AsyncGeneratorType:
        inner = scope if effect.scope is None else (*scope, *parts(as_name(effect.scope)))
        return await drive(called, handler, inner, depth + 1)
    if hasattr(type(called), "__await__"):
        try:
            handler.entering(None)
        except BaseException:
            getattr(called, "close", int)()
            raise
        return await called
    if inspect.isgenerator(called):
        raise SimulatorError(
            f"call() at {handler.location} was given a plain generator. Define it with `async def`."
        )
    return called


def _full_name(name: Any, scope: tuple[Any, ...], handler: Handler) -> Name:
    if name is None:
        generated = (UNNAMED, handler.unnamed)
        handler.unnamed += 1
        return handler.renames.get(generated, generated)
    usual = type(name) is tuple and len(name) == 2 and type(name[0]) is str and type(name[1]) is int
    if not usual:
        name = as_name(name)
    return (*scope, *parts(name)) if scope else name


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


def _endless(handler: Handler) -> SimulatorError:
    return SimulatorError(
        f"The simulator has not ended after site {handler.last_name!r} at {handler.location}: the "
        f"limits are {MAX_EFFECTS:,} effects and {MAX_DEPTH} nested calls. Bound the loop, draw "
        "many values at once with shape=, or use fa.boundary."
    )
