"""Versions of `math`, NumPy, SciPy and the builtins that also take stand-ins.

C code cannot be taught about stand-ins: `math.exp(x)` and `np.array([x, y])` demand plain numbers.
A trace therefore runs on a copy of the user's functions that sees these instead.
"""

import builtins
import functools
import math
import random
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Protocol

import numpy as np
from scipy import special

from foerster_async.compiler.tracing.escape import Escape, Unseeded
from foerster_async.model import distributions
from foerster_async.model.distributions.scipy_variables import (
    from_variable_class,
    is_made_of_numbers,
    is_variable_class,
)
from foerster_async.model.nests import leaves, map_leaves

RANDOM_MODULES = frozenset({"random", "secrets", "uuid", "numpy.random"})
NUMERIC_MODULES = frozenset({
    "math", "numpy", "numpy.linalg", "scipy", "scipy.special", "scipy.stats"
})  # fmt: skip
_SEEDABLE = (np.random.default_rng, np.random.RandomState, np.random.SeedSequence, random.Random)
_IN_NUMPY = (
    "exp expm1 exp2 log2 log10 log1p sqrt cbrt sin cos tan sinh cosh tanh asin acos atan atan2 "
    "asinh acosh atanh fabs fmod copysign degrees radians isnan isinf isfinite"
)
_MATH = {
    **{getattr(math, name): getattr(np, name) for name in _IN_NUMPY.split()},
    math.pow: np.float_power,
    math.erf: special.erf,
    math.erfc: special.erfc,
    math.gamma: special.gamma,
    math.lgamma: special.gammaln,
}


class Dialect(Protocol):
    """One kind of stand-in: the compiler's own, or JAX's tracers."""

    def owns(self, value: Any) -> bool: ...
    def numpy(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...
    def cast(self, value: Any, kind: type) -> Any: ...
    def lift(self, value: Any) -> Any: ...
    def as_builtin(self, value: Any) -> Any: ...
    def math(self, function: Any, ufunc: np.ufunc, operands: Sequence[Any]) -> Any: ...
    def extreme(self, ufunc: np.ufunc, first: Any, second: Any) -> Any: ...


class Shims:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._casts = {kind: self._cast(kind) for kind in (float, int, bool, np.float64, np.int64)}

    def builtins(self, casts: bool) -> dict[str, Any]:
        """Without `casts`, `float` and its kin stay themselves, for code that compares types."""
        shimmed = {
            **vars(builtins),
            "max": self._extreme(max, np.maximum),
            "min": self._extreme(min, np.minimum),
            "print": lambda *_, **__: None,
        }
        if casts:
            return shimmed | {kind.__name__: self._casts[kind] for kind in (float, int, bool)}
        return shimmed | {"type": self._type}

    def replace(self, value: Any) -> Any:
        """The shim for a library's function or object; anything else as it is."""
        if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            return _Poisoned("A generator made outside the simulator")
        if any(kind.__name__ in ("rv_generic", "multi_rv_generic") for kind in type(value).__mro__):
            return _Family(value, self._dialect)
        if not callable(value):
            return value
        if any(value is seedable for seedable in _SEEDABLE):
            return _only_seeded(value)
        if is_variable_class(value) and is_made_of_numbers(value):
            return functools.partial(self._variable, value)
        if isinstance(value, type):
            return self._casts[value] if value in (np.float64, np.int64) else value
        module = getattr(value, "__module__", None) or ""
        owner = getattr(value, "__self__", None)
        if module in RANDOM_MODULES or isinstance(owner, np.random.RandomState | random.Random):
            return _Poisoned(f"{value.__name__}()")
        if module == "math":
            return _Function(value, self._math, self._dialect)
        if isinstance(value, np.ufunc) or module.startswith(("numpy", "scipy.special")):
            return _Function(value, self._dialect.numpy, self._dialect)
        return value

    def table(self, items: Any) -> Any:
        """A list or tuple of numbers that a stand-in can index without a fork for each entry."""
        dialect = self._dialect

        class Table(type(items)):  # type: ignore[misc]
            def __getitem__(self, key: Any) -> Any:
                if dialect.owns(key) and key.dtype.kind in "iu":
                    return dialect.as_builtin(dialect.numpy(np.take, (np.array(self), key, 0), {}))
                return super().__getitem__(key)

        return Table(items)

    def _variable(self, kind: type, *args: Any, **given: Any) -> Any:
        """One of SciPy's newer distributions. Making it computes with its arguments."""
        sampled = any(map(self._dialect.owns, leaves(given)))
        return from_variable_class(kind, given) if sampled and not args else kind(*args, **given)

    def _math(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        dialect = self._dialect
        if function is math.log:
            logs = [
                dialect.math(function, np.log, [arg]) if dialect.owns(arg) else function(arg)
                for arg in args
            ]
            return functools.reduce(lambda a, b: a / b, logs)
        if function is math.hypot:
            return dialect.math(math.sqrt, np.sqrt, [sum(arg * arg for arg in args)])
        if function is math.fsum:
            return dialect.cast(sum(args[0], 0.0), float)
        if function not in _MATH:
            return function(*args, **kwargs)
        return dialect.math(function, _MATH[function], args)

    def _extreme(self, builtin: Callable[..., Any], ufunc: np.ufunc) -> Callable[..., Any]:
        def extreme(*args: Any, **kwargs: Any) -> Any:
            items = list(args[0]) if len(args) == 1 else args
            if kwargs or not any(map(self._dialect.owns, items)):
                return builtin(items, **kwargs)
            return functools.reduce(functools.partial(self._dialect.extreme, ufunc), items)

        return extreme

    def _type(self, *args: Any) -> Any:
        if self._dialect.owns(args[0]):
            raise Escape("type() of a sampled value is not traced.", "Use isinstance().")
        return type(*args)

    def _cast(self, kind: type) -> type:
        """Acts as `kind` when called, in `isinstance` and as a dtype."""
        dialect = self._dialect

        class Cast(type):
            dtype = np.dtype(kind)

            def __call__(cls, *args: Any) -> Any:
                owned = len(args) == 1 and dialect.owns(args[0])
                return dialect.cast(args[0], kind) if owned else kind(*args)

            def __instancecheck__(cls, value: Any) -> bool:
                return isinstance(value, kind)

            def __getattr__(cls, name: str) -> Any:
                return getattr(kind, name)

        return Cast(kind.__name__, (), {})


class ModuleShim:
    """A module whose attributes pass through `replace`."""

    def __init__(self, module: ModuleType, replace: Callable[[Any], Any]) -> None:
        self.__module = module
        self.__replace = replace

    def __getattr__(self, name: str) -> Any:
        value = self.__dict__[name] = self.__replace(getattr(self.__module, name))
        return value


class _Function:
    def __init__(self, function: Any, record: Callable[..., Any], dialect: Dialect) -> None:
        self.__function = function
        self.__record = record
        self.__dialect = dialect

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(map(self.__dialect.owns, leaves((args, kwargs)))):
            return self.__record(self.__function, args, kwargs)
        return map_leaves(self.__dialect.lift, self.__function(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__function, name)


class _Family:
    """A `scipy.stats` family. Freezing one computes with its arguments, so that is put off."""

    def __init__(self, family: Any, dialect: Dialect) -> None:
        self.__family = family
        self.__dialect = dialect

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return distributions.scipy_distribution(self.__family, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        method = getattr(self.__family, name)
        if name == "rvs":
            return _Poisoned("rvs()")
        return _Function(method, self.__dialect.numpy, self.__dialect)


class _Poisoned:
    def __init__(self, source: str) -> None:
        self.__source = source

    def __call__(self, *_: Any, **__: Any) -> Any:
        raise Unseeded(self.__source)

    __getattr__ = __call__


def _only_seeded(make: Any) -> Callable[..., Any]:
    def seeded(*args: Any, **kwargs: Any) -> Any:
        if all(seed is None for seed in (*args, *kwargs.values())):
            raise Unseeded(f"{make.__name__}() with no seed")
        return make(*args, **kwargs)

    return seeded
