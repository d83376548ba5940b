"""The one driver: it runs a simulator, and passes each effect to a handler."""

import inspect
from collections.abc import Callable, Coroutine
from types import AsyncGeneratorType
from typing import Any, TypeVar

import numpy as np

from foerster_async.errors import FoersterError, SimulatorError
from foerster_async.model import effects
from foerster_async.model.axes import Axis
from foerster_async.model.effects import Effect, Location, Sample
from foerster_async.model.handlers import Handler, NeedsLoop, Pause
from foerster_async.model.names import Name, as_name, parts
from foerster_async.model.plates import run_repeat, run_scan
from foerster_async.model.supports import Sequence

T = TypeVar("T")

MAX_EFFECTS = 200_000
MAX_DEPTH = 100
UNNAMED = "site"
_NO_LOOP = ("event loop", "async context")  # asyncio and trio raise a plain RuntimeError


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
                if support := handler.sequence_at(name):
                    value = await _sequence(name, effect.value, support, handler)
                else:
                    value = handler.deterministic(name, effect.value)
            elif isinstance(effect, effects.Given):
                handler.last_name = name = _full_name(effect.name, scope, handler)
                value = handler.given(name)
            elif isinstance(effect, effects.Repeat | effects.Scan):
                await _plate(effect, handler, scope, depth)
                value = None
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
            if type(value) is Pause:
                value = await value
    except RuntimeError as error:
        if any(words in str(error) for words in _NO_LOOP):  # a helper asked for the loop
            handler.entering(None)
        raise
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


async def _sequence(name: Name, given: Any, support: Sequence, handler: Handler) -> Any:
    """Handlers see a list as an array of fixed shape, padded with NaN."""
    is_padded = getattr(given, "shape", None) == support.event_shape
    padded = given if is_padded else support.padded(given, name)
    value = handler.deterministic(name, padded)
    value = await value if type(value) is Pause else value
    if is_padded or type(value) is not np.ndarray:
        return value if is_padded else given
    if np.array_equal(value, padded, equal_nan=True):
        return given
    return value[~np.isnan(value).reshape(len(value), -1).all(1)].tolist()


async def _plate(
    effect: effects.Repeat | effects.Scan, handler: Handler, scope: tuple[Any, ...], depth: int
) -> None:
    name = _full_name(effect.scope, scope, handler)
    is_scan, start = isinstance(effect, effects.Scan), getattr(effect, "start", None)
    axis = handler.axis(Axis(name, effect.counts[0], effect.counts[-1], is_scan))

    def begin(member: Handler, state: Any = None) -> Coroutine[Any, Any, Any]:
        if not is_scan:
            return _call(effect, member, scope, depth)
        step = effects.Call(effect.function, (state, *effect.args), {}, effect.scope)
        return _call(step, member, scope, depth)

    if handler.one_member_stands_for_all:
        handler.leave_plate(axis, await begin(handler, handler.enter_plate(axis, start)))
    elif is_scan:
        await run_scan(axis, handler, begin, start)
    else:
        await run_repeat(axis, handler, begin)


def _full_name(name: Any, scope: tuple[Any, ...], handler: Handler) -> Name:
    if name is None:
        generated = (UNNAMED, handler.unnamed)
        handler.unnamed += 1
        return handler.renames.get(generated, generated)
    usual = type(name) is tuple and len(name) == 2 and type(name[0]) is str and type(name[1]) is int
    if not usual:
        name = as_name(name)
    return (*scope, *parts(name)) if scope else name


def _endless(handler: Handler) -> SimulatorError:
    return SimulatorError(
        f"The simulator has not ended after site {handler.last_name!r} at {handler.location}: the "
        f"limits are {MAX_EFFECTS:,} effects and {MAX_DEPTH} nested calls. Bound the loop, draw "
        "many values at once with shape=, or use fa.boundary."
    )
