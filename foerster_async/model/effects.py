"""What a simulator yields."""

import inspect
import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

from foerster_async.errors import InvalidTypeError, InvalidValueError, SimulatorError
from foerster_async.model.names import Name, as_name
from foerster_async.model.supports import Shape, as_shape
from foerster_async.runtime.arguments import whole_number

MAX_COUNT = 1_000_000


class Location(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


unyielded: ContextVar[dict["Effect", Location] | None] = ContextVar("unyielded", default=None)
"""While compiling, the effects made and not yet yielded, with where each was made."""


class Effect:
    """A request to whoever runs the simulator. It does nothing until it is yielded."""

    __slots__ = ()

    def refuse_use(self, *_: object) -> NoReturn:
        where = (unyielded.get() or {}).get(self)
        raise SimulatorError(
            f"{self}{f' at {where}' if where else ''} was never yielded, so it has no value. "
            f"Write `value = yield {self}`."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = refuse_use
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __matmul__ = __rmatmul__ = refuse_use
    __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __float__ = __index__ = refuse_use
    __getitem__ = __iter__ = __await__ = __array__ = refuse_use

    def __repr__(self) -> str:
        name = getattr(self, "name", None)
        return f"{type(self).__name__.lower()}({'' if name is None else f'{name!r}, '}...)"


class Sample(Effect):
    __slots__ = ("distribution", "name", "shape")

    def __init__(self, name: Name | None, distribution: Any, shape: Shape) -> None:
        self.name = name
        self.distribution = distribution
        self.shape = shape


class Observe(Sample):
    __slots__ = ("value",)
    value: Any


class Deterministic(Effect):
    __slots__ = ("name", "value")

    def __init__(self, name: Name, value: Any) -> None:
        self.name = name
        self.value = value


class Call(Effect):
    __slots__ = ("args", "function", "kwargs", "scope")

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        scope: Name | None,
    ) -> None:
        self.function = function
        self.args = args
        self.kwargs = kwargs
        self.scope = scope


class Given(Effect):
    __slots__ = ("name",)

    def __init__(self, name: Name) -> None:
        self.name = name


class Repeat(Call):
    __slots__ = ("counts",)
    counts: range


class Scan(Call):
    __slots__ = ("counts", "start")
    counts: range
    start: Any


class Rng(Effect):
    __slots__ = ()


class Result(Effect):
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


def sample(name: Any, distribution: Any = None, shape: int | Iterable[int] = ()) -> Effect:
    """The effect that draws a random variable: `x = yield sample("x", dist.Normal(0, 1))`.

    `sample(distribution)` is unnamed: it takes the name of the `result` field that holds it
    directly, else `("site", i)`.

    Args:
        name: A string, or a tuple of strings and integers such as `("state", 3)`.
        distribution: One of `fa.dist`, or a frozen `scipy.stats` distribution.
        shape: The leading axes of an array of independent draws.
    """
    if distribution is None:
        if isinstance(name, str | tuple):
            raise InvalidTypeError(
                f"sample({name!r}) has no distribution. Write sample({name!r}, dist.Normal(0, 1))."
            )
        name, distribution = None, name
    plain = type(shape) is tuple and not shape
    return _made(Sample(name, distribution, () if plain else as_shape(shape)))


def observe(name: Name, distribution: Any, value: Any) -> Effect:
    """The effect that draws a random variable whose observed `value` is written into the simulator.

    Simulation draws it afresh, in the shape of `value`, and the `yield` gives back that draw.
    `task.observed` keeps the written values, ready for `infer`.

    Args:
        name: The site's name.
        distribution: As for `sample`.
        value: The data.
    """
    effect = Observe(name, distribution, ())
    effect.value = value
    return _made(effect)


def deterministic(name: Name, value: Any) -> Effect:
    """The effect that names a derived value, which is recomputed for each posterior draw.

    If it depends on a hidden site, an `await` or `rng()`, it is a variable in its own right and
    can be observed. Use the value that the `yield` gives back, so that interventions take effect.

    Args:
        name: The site's name.
        value: A number, an array or a label, of the same shape in every run.
    """
    return _made(Deterministic(name, value))


def call(
    function: Callable[..., Any], *args: Any, scope: Name | None = None, **kwargs: Any
) -> Effect:
    """The effect that runs `function(*args, **kwargs)` and gives back its result.

    Args:
        function: A sub-simulator, whose sites become this simulator's. Or a plain, async or JAX
            function, which is one step: even if it cannot be traced, the graph stays exact.
        args: Its arguments.
        scope: A name to put before the names of a sub-simulator's sites.
        kwargs: Its keyword arguments.
    """
    if not callable(function):
        raise InvalidTypeError(
            f"call() takes a function and its arguments, not {function!r}. "
            "Write call(f, x), not call(f(x))."
        )
    return _made(Call(function, args, kwargs, scope))


def given(name: Name) -> Effect:
    """The effect that reads a known input with no distribution: `dose = yield given("dose")`.

    It is a number, a vector or a label, and every observation must have it. Simulation varies the
    examples in `compile(design=...)`.

    Args:
        name: The site's name. Its last part is the column in a table.
    """
    return _made(Given(as_name(name)))


def repeat(name: Name, trial: Callable[..., Any], *args: Any, count: int | range) -> Effect:
    """The effect that runs `trial(*args)` for each of some exchangeable trials or groups.

    The trial's site `"rt"` becomes the array `(name, "rt")`. The trials must not share state.
    Nothing is given back, since nothing later may depend on how many there were.

    Args:
        name: The name of the axis that the trials add to their sites.
        trial: A sub-simulator, which may itself yield a `repeat` or a `scan`.
        args: The arguments of every trial.
        count: The number of trials, or a `range` to have one model for every number in it.
    """
    effect = Repeat(trial, args, {}, name)
    effect.counts = _checked_counts(effect, count)
    return _made(effect)


def scan(
    name: Name, step: Callable[..., Any], start: Any, *args: Any, count: int | range
) -> Effect:
    """The effect that runs `step(state, *args)` for each step of a series.

    The step's site `"y"` becomes the array `(name, "y")`, with time as an axis. Nothing is given
    back, since nothing later may depend on how many steps there were.

    Args:
        name: The name of the axis that the steps add to their sites.
        step: A sub-simulator, which ends with `yield result(next_state)`.
        start: The first step's state: a number, an array, a label, or a tuple or dict of those.
        args: The further arguments of every step.
        count: The number of steps, or a `range` to have one model for every number in it.
    """
    effect = Scan(step, args, {}, name)
    effect.counts, effect.start = _checked_counts(effect, count), start
    return _made(effect)


def _checked_counts(effect: Repeat | Scan, count: int | range) -> range:
    called = f"{type(effect).__name__.lower()}({effect.scope!r})"
    counts = count if isinstance(count, range) else range(n := whole_number("count", count), n + 1)
    if not inspect.isasyncgenfunction(effect.function):
        raise InvalidTypeError(
            f"{called} takes an async generator function, not {effect.function!r}."
        )
    if not counts or counts.step != 1 or counts[0] < 1 or counts[-1] > MAX_COUNT:
        raise InvalidValueError(
            f"{called} needs a count, or a range of counts in steps of one, from 1 to "
            f"{MAX_COUNT:,}; got {count!r}."
        )
    return counts


def rng() -> Effect:
    """The effect that gives a NumPy generator seeded for this row: `generator = yield rng()`.

    It is for code that draws on its own. The simulator then runs row by row.
    """
    return _made(Rng())


def result(value: Any) -> Effect:
    """The effect that ends a simulator with `value`, as `return` would in a plain function.

    Args:
        value: What `call` gives back for this simulator, or the next state of a `scan`.
    """
    return _made(Result(value))


def _made(effect: Effect) -> Effect:
    pending = unyielded.get()
    if pending is not None:
        frame = sys._getframe(2)
        pending[effect] = Location(frame.f_code.co_filename, frame.f_lineno)
    return effect
