"""Two namespaces with the same functions, so that one formula serves numbers and arrays.

A NumPy call on a single number costs about a microsecond, ten times its `math` twin. `scalars`
may raise where `arrays` would give NaN or infinity; callers then repeat the work with `arrays`.
"""

import importlib
import math
import operator
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

Function = Callable[..., Any]
State = tuple[Any, ...]
Numeric = NDArray[Any] | float
"""What a formula computes with. In JAX's namespace, JAX's arrays take the place of NumPy's."""

PLAIN_NUMBERS = frozenset({float, int, bool})


class Namespace:
    """The given functions and those of some modules, whose slow import waits for the first use.

    `few_steps` is how many cheap steps are worth taking to save evaluating a CDF.
    """

    def __init__(self, *modules: str, few_steps: float = 0.0, **functions: Function) -> None:
        self._modules = modules
        self.few_steps = few_steps
        for name, function in functions.items():
            setattr(self, name, function)

    def __getattr__(self, name: str) -> Any:
        modules = () if name.startswith("_") else map(importlib.import_module, self._modules)
        function = next((getattr(m, name) for m in modules if hasattr(m, name)), None)
        if function is None:
            raise AttributeError(name)
        with suppress(TypeError, KeyError):
            function = function["double"]  # spares a Cython function its dispatch on types
        setattr(self, name, function)
        return function


def _unless(keep: Any, values: Any, function: Function, *arguments: Any) -> Any:
    """`values` where `keep` holds, and `function(*arguments)`, computed only there, elsewhere."""
    keep = np.asarray(keep)
    kept = np.count_nonzero(keep)
    if not kept:
        return function(*arguments)
    if kept == keep.size:
        return values
    shape = np.broadcast(keep, values, *_leaves(arguments)).shape
    index = np.flatnonzero(~_broadcast(keep, shape))
    merged = np.empty(shape)
    merged[...] = values
    merged.reshape(-1)[index] = function(*(_pick(part, shape, index) for part in arguments))
    return merged


def _either(condition: Any, if_true: Function, if_false: Function, *arguments: Any) -> Any:
    """Like `where`, but each function is computed only on its own elements."""
    partial = _unless(np.logical_not(condition), np.nan, if_true, *arguments)
    return _unless(condition, partial, if_false, *arguments)


def _iterate(test: Function, step: Function, limit: int, state: State, *fixed: Any) -> State:
    """Applies `step` to each element of `state` while `test` holds, `limit` times at most."""
    shape = np.broadcast(*state, *_leaves(fixed)).shape
    final = [np.array(_broadcast(part, shape)).reshape(-1) for part in state]
    index = chosen = np.flatnonzero(test(*final))
    state, within = tuple(final), shape
    for _ in range(limit):
        if not index.size:
            break
        fixed = _pick(fixed, within, chosen)
        state = step(*[part[chosen] for part in state], *fixed)
        for whole, part in zip(final, state, strict=True):
            whole[index] = part
        within, chosen = index.shape, np.flatnonzero(test(*state))
        index = index[chosen]
    return tuple(part.reshape(shape) for part in final)


def _iterate_one(test: Function, step: Function, limit: int, state: State, *fixed: Any) -> State:
    while test(*state) and limit:
        state = step(*state, *fixed)
        limit -= 1
    return state


def _leaves(parts: State) -> list[Any]:
    nested = [leaf for part in parts if type(part) is tuple for leaf in _leaves(part)]
    return nested + [part for part in parts if isinstance(part, np.ndarray)]


def _broadcast(values: Any, shape: tuple[int, ...]) -> Any:
    return values if np.shape(values) == shape else np.broadcast_to(values, shape)


def _pick(values: Any, shape: tuple[int, ...], index: Any) -> Any:
    if type(values) is tuple:
        return tuple(_pick(part, shape, index) for part in values)
    if isinstance(values, np.ndarray) and values.ndim:
        return _broadcast(values, shape).take(index)
    return values


def _weighted_quantile(weights: Any, share: Any) -> Any:
    """The first position at which the running sum of `weights` reaches `share` of their total."""
    sums = np.cumsum(weights, -1)
    goal = np.maximum(share * sums[..., -1], math.ulp(0))
    if sums.ndim == 1:
        return np.searchsorted(sums[:-1], goal)
    return (sums[..., :-1] < goal[..., None]).sum(-1)


def _weighted_quantile_one(weights: list[float], share: float) -> int:
    sums = list(accumulate(weights))
    return bisect_left(sums, share * sums[-1] or math.ulp(0), 0, len(sums) - 1)


def _logaddexp_one(a: float, b: float) -> float:
    return a + math.log1p(math.exp(b - a)) if a > b else b + math.log1p(math.exp(a - b))


_SHARED = ("copysign", "exp", "log", "log1p", "sqrt", "tan")

arrays = Namespace(
    "numpy",
    "numpy.linalg",
    "scipy.special",
    few_steps=12.0,
    some=np.count_nonzero,
    clip=lambda x, low, high: np.minimum(np.maximum(x, low), high),
    either=_either,
    flip=lambda weights: weights[..., ::-1],
    iterate=_iterate,
    weighted_quantile=_weighted_quantile,
    unless=_unless,
)

scalars = Namespace(
    "scipy.special.cython_special",
    few_steps=40.0,
    **{name: getattr(math, name) for name in _SHARED},
    some=operator.truth,
    clip=lambda x, low, high: low if x < low else high if x > high else x,
    either=lambda condition, if_true, if_false, *rest: (if_true if condition else if_false)(*rest),
    flip=reversed,
    floor=lambda x: x // 1.0,
    iterate=_iterate_one,
    logaddexp=_logaddexp_one,
    weighted_quantile=_weighted_quantile_one,
    unless=lambda keep, value, function, *rest: value if keep else function(*rest),
    where=lambda condition, if_true, if_false: if_true if condition else if_false,
)
