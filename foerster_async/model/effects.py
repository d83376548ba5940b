"""What a simulator yields."""

import inspect
import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

from foerster_async.errors import InvalidTypeError, InvalidValueError, SimulatorError
from foerster_async.model.names import Name
from foerster_async.model.supports import Shape, as_shape
from foerster_async.runtime.arguments import whole_number

MAX_TRIALS = 10_000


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


class Repeat(Call):
    __slots__ = ("counts",)
    counts: range


class Rng(Effect):
    __slots__ = ()


class Result(Effect):
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


def sample(name: Any, distribution: Any = None, shape: int | Iterable[int] = ()) -> Effect:
    """The effect that draws a random variable: `x = yield sample("x", dist.Normal(0, 1))`.

    `name` is a string, or a tuple of strings and integers such as `("state", 3)`. `distribution` is
    one of `fa.dist` or a frozen `scipy.stats` distribution. `shape` adds independent leading draws.

    `sample(distribution)` is unnamed: it takes the name of the `result` field that holds it
    directly, else `("site", i)`.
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
    """
    effect = Observe(name, distribution, ())
    effect.value = value
    return _made(effect)


def deterministic(name: Name, value: Any) -> Effect:
    """The effect that names a derived value, which is recomputed for each posterior draw.

    If it depends on a hidden site, an `await` or `rng()`, it is a variable in its own right and
    can be observed. Use the value that the `yield` gives back, so that interventions take effect.
    """
    return _made(Deterministic(name, value))


def call(
    function: Callable[..., Any], *args: Any, scope: Name | None = None, **kwargs: Any
) -> Effect:
    """The effect that runs `function(*args, **kwargs)` and gives back its result.

    A sub-simulator's sites become this simulator's, their names prefixed by `scope`. A plain, async
    or JAX function is one step: even if it cannot be traced, the graph stays exact.
    """
    if not callable(function):
        raise InvalidTypeError(
            f"call() takes a function and its arguments, not {function!r}. "
            "Write call(f, x), not call(f(x))."
        )
    return _made(Call(function, args, kwargs, scope))


def repeat(name: Name, trial: Callable[..., Any], *args: Any, count: int | range) -> Effect:
    """The effect that runs `trial(*args)`, a sub-simulator, for exchangeable trials.

    `count` is their number, or a `range` to train one model for every number in it. The trial's
    site `"rt"` becomes the array `(name, "rt")`. The trials must not share state. Nothing is given
    back, since nothing later may depend on how many trials there were.
    """
    counts = count if isinstance(count, range) else range(n := whole_number("count", count), n + 1)
    if not inspect.isasyncgenfunction(trial):
        raise InvalidTypeError(
            f"repeat({name!r}) takes an async generator function, not {trial!r}."
        )
    if not counts or counts.step != 1 or counts[0] < 1 or counts[-1] > MAX_TRIALS:
        raise InvalidValueError(
            f"repeat({name!r}) needs a count, or a range of counts in steps of one, from 1 to "
            f"{MAX_TRIALS:,}; got {count!r}."
        )
    effect = Repeat(trial, args, {}, name)
    effect.counts = counts
    return _made(effect)


def rng() -> Effect:
    """The effect that gives a NumPy generator seeded for this row: `generator = yield rng()`.

    It is for code that draws on its own. The simulator then runs row by row.
    """
    return _made(Rng())


def result(value: Any) -> Effect:
    """The effect that ends a simulator with `value`, as `return` would in a plain function."""
    return _made(Result(value))


def _made(effect: Effect) -> Effect:
    pending = unyielded.get()
    if pending is not None:
        frame = sys._getframe(2)
        pending[effect] = Location(frame.f_code.co_filename, frame.f_lineno)
    return effect
