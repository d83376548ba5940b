"""A distribution held between two bounds."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from foerster_async.model.distributions.base import Distribution
from foerster_async.model.distributions.composite import (
    Composite,
    inner_names,
    limits_in,
    log_prob_in,
    valid_in,
)
from foerster_async.model.distributions.from_scipy import as_component
from foerster_async.model.distributions.namespaces import Namespace, Numeric, arrays
from foerster_async.model.supports import Array, Shape, Support, narrowed


class Truncated(Composite):
    """The distribution of a draw from `base`, given that it lies from `low` to `high`.

    Values outside the bounds never occur. For data that occur but are known only to lie beyond a
    limit, observe `fa.between` instead.

    Args:
        base: A distribution of one number, continuous or discrete.
        low: The lowest value, which is included. By default there is no lower bound.
        high: The highest value, which is included. By default there is no upper bound.
    """

    _own_requirement = (
        "a base distribution of one number that has a CDF, and some probability from low to high"
    )

    def __init__(
        self, base: object, low: ArrayLike | None = None, high: ArrayLike | None = None
    ) -> None:
        part = as_component(base, "Truncated(base, low=..., high=...)")
        self.low = -math.inf if low is None else low
        self.high = math.inf if high is None else high
        self._hold({"base": part}, False, low=0, high=0)
        inherited = [name and f"base.{name}" for name in part.bounds]
        vars(self)["bounds"] = (
            inherited[0] if low is None else "low",
            inherited[1] if high is None else "high",
        )

    @property
    def base(self) -> Distribution:
        return self.components[0]

    @property
    def noise_shape(self) -> Shape:
        return self.base.noise_shape

    def widest_support(self, shape: Shape, moving: Collection[str]) -> Support:
        low = -math.inf if "low" in moving else self.low
        high = math.inf if "high" in moving else self.high
        return narrowed(self.base.widest_support(shape, inner_names("base", moving)), low, high)

    def limits(self, xp: Namespace) -> tuple[Numeric, Numeric]:
        return self._within(xp, *limits_in(xp, self.base))

    def valid(self, xp: Namespace = arrays) -> Any:
        if (total := self._log_total(xp)) is None:
            return False
        numbers = ~xp.isnan(xp.add(xp.sign(self.low), xp.sign(self.high)))
        return valid_in(xp, self.base) & numbers & (total > -np.inf)

    def push(self, noise: Any) -> Any:
        return self.push_between(noise, -math.inf, math.inf)

    def _log_prob(self, xp: Namespace, value: Any) -> Array | None:
        density, total = log_prob_in(xp, self.base, value), self._log_total(xp)
        if density is None or total is None:
            return None
        low, high = self._within(xp, -math.inf, math.inf)
        return xp.where((value >= low) & (value <= high), density - total, -np.inf)

    def abduct(self, value: Any, rng: np.random.Generator) -> Any:
        return self.abduct_between(value, -math.inf, math.inf, rng)

    @np.errstate(all="ignore")
    def log_mass(self, xp: Namespace, low: Numeric, high: Numeric) -> Array | None:
        mass, total = self.base.log_mass(xp, *self._overlap(xp, low, high)), self._log_total(xp)
        return None if mass is None or total is None else mass - total

    def push_between(self, noise: Numeric, low: Numeric, high: Numeric) -> Any:
        return self.base.push_between(noise, *self._overlap(arrays, low, high))

    def abduct_between(
        self, value: Numeric, low: Numeric, high: Numeric, rng: np.random.Generator
    ) -> Array | None:
        noise = self.base.abduct_between(value, *self._overlap(arrays, low, high), rng)
        if noise is None:
            return None
        low, high = self._within(arrays, low, high)
        inside = np.asarray((value >= low) & (value <= high))
        return np.where(inside[(..., *[None] * len(self.noise_shape))], noise, np.nan)[()]

    def __repr__(self) -> str:
        return f"Truncated({self.base!r}, low={self.low!r}, high={self.high!r})"

    def _within(self, xp: Namespace, low: Numeric, high: Numeric) -> tuple[Array, Array]:
        """The part of an interval that lies within the bounds."""
        own_low, own_high = xp.asarray(self.low, float), xp.asarray(self.high, float)
        return xp.maximum(low, own_low), xp.minimum(high, own_high)

    def _overlap(self, xp: Namespace, low: Numeric, high: Numeric) -> tuple[Array, Array]:
        """The part that also lies within the base's limits."""
        lowest, highest = self.limits(xp)
        return xp.maximum(low, lowest), xp.minimum(high, highest)

    @np.errstate(all="ignore")
    def _log_total(self, xp: Namespace) -> Array | None:
        return self.base.log_mass(xp, *self.limits(xp))
