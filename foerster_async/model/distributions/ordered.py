"""Independent draws, sorted."""

import functools
import itertools
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from foerster_async.errors import InvalidTypeError
from foerster_async.model import supports
from foerster_async.model.distributions.base import whole_or_nan
from foerster_async.model.distributions.composite import (
    Composite,
    Measure,
    inner_names,
    limits_in,
    log_prob_in,
    pick,
    valid_in,
)
from foerster_async.model.distributions.from_scipy import as_component
from foerster_async.model.distributions.namespaces import Namespace, Numeric, arrays
from foerster_async.model.distributions.scores import log_sum
from foerster_async.model.supports import Array, Shape, Support
from foerster_async.runtime.arguments import whole_number

MOST_UNLIKE = 10
"""The density of so many draws with different parameters is a sum over 2**10 subsets."""


class Ordered(Composite):
    """The distribution of independent draws from `base`, sorted into rising order.

    It suits the cut points of an ordinal model, and the means of a mixture's components.

    Args:
        base: A distribution of one number. If a parameter is an array, its last axis gives each
            draw a value of its own, as in `Normal([-2, 0, 2], 1)`, for at most 10 draws.
        size: The number of draws. It can be left out if such a parameter gives it.
    """

    _own_requirement = (
        "a continuous or discrete base distribution of one number, whose parameters are single "
        f"numbers or have one value for each of at most {MOST_UNLIKE} draws along their last axis"
    )
    coupling = "the base distribution's own for each draw, before they are sorted"

    def __init__(self, base: object, size: int | None = None) -> None:
        part = as_component(base, "Ordered(base, size)")
        self.size = None if size is None else whole_number("The size of Ordered", size, low=1)
        self._hold({"base": part}, stacked=True)
        shared = {name for name, axes in part.parameters.items() if self._is_shared(name, axes)}
        if size is None and shared == part.parameters.keys():
            raise InvalidTypeError(
                "Ordered needs the number of values. Write Ordered(base, size), such as "
                "Ordered(dist.Normal(0, 1), 3)."
            )
        vars(self)["bounds"] = tuple(f"base.{n}" if n in shared else None for n in part.bounds)

    def _is_shared(self, name: str, axes: int) -> bool:
        return self.parameters[f"base.{name}"] == axes

    @property
    def event_shape(self) -> Shape:
        return (self.size or max(self._stack_lengths(), default=1),)

    @property
    def noise_shape(self) -> Shape:
        return self.event_shape + self.components[0].noise_shape

    @property
    def options(self) -> Mapping[str, Any]:
        return {"size": self.size}

    def widest_support(self, shape: Shape, moving: Collection[str]) -> Support:
        unsorted = self._stack(arrays).widest_support(shape, inner_names("base", moving))
        low, high = self._widest(arrays, *supports.limits(unsorted))
        whole = unsorted.dtype.kind in "bi"
        make = supports.integer_support if whole else supports.continuous_support
        return supports.Ordered(make(low[..., None], high[..., None], shape), shape[-1])

    def limits(self, xp: Namespace) -> tuple[Numeric, Numeric]:
        return self._widest(xp, *limits_in(xp, self._stack(xp)))

    @staticmethod
    def _widest(xp: Namespace, low: Numeric, high: Numeric) -> tuple[Array, Array]:
        lows, highs = (xp.atleast_1d(xp.asarray(limit, float)) for limit in (low, high))
        return lows.min(-1), highs.max(-1)

    def valid(self, xp: Namespace = arrays) -> Any:
        lengths, base = self._stack_lengths(), self._stack(xp)
        fits = lengths <= set(self.event_shape) and max(lengths, default=1) <= MOST_UNLIKE
        if not fits or base.event_shape or self.measure is Measure.MASS_AT_ZERO:
            return False
        return xp.atleast_1d(valid_in(xp, base)).all(-1)

    def push(self, noise: Any) -> Any:
        values = np.sort(self._stack(arrays).push(np.asarray(noise, float)))
        return values.astype(np.int64) if values.dtype == bool else values

    def _log_prob(self, xp: Namespace, value: Any) -> Array | None:
        if self._stack_lengths():
            table = self._log_table(xp, value)
            total = None if table is None else _log_permanents(xp, table)[-1][..., 0]
        else:
            each = log_prob_in(xp, self._stack(xp), value)
            total = None if each is None else each.sum(-1) + math.lgamma(value.shape[-1] + 1)
        if total is None:
            return None
        if self.measure is Measure.MASS:  # swapping equal values gives no new order
            ties = xp.tril(value[..., :, None] == value[..., None, :]).sum(-1)
            total = total - xp.log(xp.maximum(ties, 1.0)).sum(-1)
        return xp.where((value[..., 1:] >= value[..., :-1]).all(-1), total, -np.inf)

    @np.errstate(all="ignore")
    def abduct(self, value: Any, rng: np.random.Generator) -> Any:
        value = np.asarray(value)
        value = np.broadcast_to(value, np.broadcast_shapes(value.shape, (*self.batch_shape, 1)))
        if not self._stack_lengths():
            places = np.argsort(rng.random(value.shape))
        elif (table := self._log_table(arrays, value)) is None:
            return None
        else:
            places = _draw_places(table, rng)
        noise = self._stack(arrays).abduct(np.take_along_axis(value, places, -1), rng)
        if noise is None:
            return None
        rising = (value[..., 1:] >= value[..., :-1]).all(-1)
        axes = len(self.noise_shape)
        return whole_or_nan(np.where(rising[(..., *[None] * axes)], noise, np.nan), axes)

    def __repr__(self) -> str:
        return f"Ordered({self.components[0]!r}, size={self.size})"

    def _log_table(self, xp: Namespace, value: Array) -> Array | None:
        """(..., values, draws): the log density of each value under each draw's distribution."""
        base, size = self._stack(xp), value.shape[-1]
        rows = [log_prob_in(xp, base, value[..., place, None]) for place in range(size)]
        if rows[0] is None:
            return None
        return xp.stack(rows, -2) + np.zeros(size)


@functools.cache
def _subsets(size: int) -> list[tuple[Array, Array]]:
    """For each count of members, two arrays of shape (subsets, count).

    The first lists each subset's members. The second has, for each member, the position in the
    level below of the subset without it.
    """
    levels, numbers = [], dict[tuple[int, ...], int]({(): 0})
    for count in range(1, size + 1):
        subsets = list(itertools.combinations(range(size), count))
        smaller = [[numbers[s[:k] + s[k + 1 :]] for k in range(count)] for s in subsets]
        levels.append((np.array(subsets), np.array(smaller)))
        numbers = {subset: number for number, subset in enumerate(subsets)}
    return levels


def _log_permanents(xp: Namespace, table: Array) -> list[Array]:
    """For each subset of m draws, the log density of the first m values in any order."""
    found = [xp.zeros((*table.shape[:-2], 1))]
    for place, (members, smaller) in enumerate(_subsets(table.shape[-1])):
        found.append(log_sum(xp, found[-1][..., smaller] + table[..., place, :][..., members]))
    return found


def _draw_places(table: Array, rng: np.random.Generator) -> Array:
    """For each draw, which of the sorted values it gave: chosen from the last value backwards."""
    permanents, levels = _log_permanents(arrays, table), _subsets(table.shape[-1])
    places, subset = np.zeros(table.shape[:-1], int), np.zeros(table.shape[:-2], int)
    for place in reversed(range(len(levels))):
        members, smaller = (array[subset] for array in levels[place])
        rest = np.take_along_axis(permanents[place], smaller, -1)
        chosen = pick(rest + np.take_along_axis(table[..., place, :], members, -1), rng)[..., None]
        np.put_along_axis(places, np.take_along_axis(members, chosen, -1), place, -1)
        subset = np.take_along_axis(smaller, chosen, -1)[..., 0]
    return places
