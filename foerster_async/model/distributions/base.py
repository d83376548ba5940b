"""The protocol that every distribution follows, the user's own included."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from foerster_async.model.distributions import intervals
from foerster_async.model.distributions.namespaces import Namespace, Numeric, arrays
from foerster_async.model.supports import Array, Real, Shape, Support

_PACKAGE = __name__.removesuffix("base")


class Distribution(ABC):
    """The base of all distributions: standard normal noise, pushed forward to a value.

    To write your own, define `push` and list the `parameters`. Add `log_prob` for exact answers,
    and `abduct` for counterfactuals.

    A constructor only stores its arguments, because while compiling they are stand-ins. The methods
    get Python numbers or NumPy arrays, and broadcast over any leading axes that the parameters, the
    noise or the value bring. Where a parameter is invalid they give any value, without raising or
    hanging.
    """

    parameters: ClassVar[Mapping[str, int]] = {}
    """The attributes that may depend on other sites, each with the number of trailing axes that
    one draw uses up: 0 for a scale, 1 for a vector of weights, 2 for a covariance."""

    bounds: ClassVar[tuple[str | None, str | None]] = (None, None)
    """The parameters, if any, that are the lowest and the highest possible value."""

    requirement: ClassVar[str] = "valid parameters"
    """What `valid` asks for, in words that follow "needs"."""

    coupling: ClassVar[str | None] = None
    """How noise becomes a value, in a few words, if that is not by the inverse CDF."""

    @property
    def event_shape(self) -> Shape:
        """The shape of one draw, which has one density."""
        return ()

    @property
    def noise_shape(self) -> Shape:
        """The shape of the noise behind one draw."""
        return self.event_shape

    @property
    def batch_shape(self) -> Shape:
        """The shape of the independent draws that the parameters broadcast to."""
        shapes = set()
        for name, axes in self.parameters.items():
            value = getattr(self, name)
            if type(value) is not float:
                shape = value.shape if type(value) is np.ndarray else np.shape(value)
                shapes.add(shape[: len(shape) - axes])
        shapes.discard(())
        return np.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())

    def support(self, shape: Shape) -> Support:
        """The possible values of a site whose whole shape is `shape`."""
        return Real(shape)

    def widest_support(self, shape: Shape, moving: Collection[str]) -> Support:
        """A support that holds whatever values the parameters named in `moving` take."""
        ends = zip(self.bounds, (-np.inf, np.inf), strict=True)
        unbounded = {name: end for name, end in ends if name is not None and name in moving}
        return self.with_parameters(unbounded).support(shape)

    def valid(self) -> Any:
        """Whether the parameters are valid: a bool, or an array that broadcasts to the batch."""
        return True

    @abstractmethod
    def push(self, noise: Any) -> Any:
        """The value that standard normal `noise` gives."""

    def log_prob(self, value: Any) -> Any:
        """The log density or mass of each draw, -inf outside the support; None if there is none."""
        return None

    def abduct(self, value: Any, rng: np.random.Generator) -> Any:
        """Noise that `push` turns into `value`; None if there is no such coupling.

        Where many noises would, one is drawn from their conditional law. An impossible value
        gives NaN.
        """
        return None

    @np.errstate(all="ignore")
    def log_mass(self, xp: Namespace, low: Numeric, high: Numeric) -> Array | None:
        """The log of the probability of a value from `low` to `high`, both included.

        It is None unless a draw is one number that rises, or falls, with one number of noise.
        `xp` is NumPy's namespace, except for the built-in distributions, which also take JAX's.
        """
        ends = self._noise_range(low, high)
        return None if ends is None else intervals.log_mass_of_noise(*ends)

    @np.errstate(all="ignore")
    def push_between(self, noise: Numeric, low: Numeric, high: Numeric) -> Any:
        """`push` for the distribution given a value from `low` to `high`. It needs `log_mass`."""
        ends = self._noise_range(low, high)
        assert ends is not None
        return intervals.clipped(self.push(intervals.confined(noise, *ends)), low, high)

    @np.errstate(all="ignore")
    def abduct_between(
        self, value: Numeric, low: Numeric, high: Numeric, rng: np.random.Generator
    ) -> Array | None:
        """The inverse of `push_between`, for a value that lies in the interval."""
        noise, ends = self.abduct(value, rng), self._noise_range(low, high)
        return None if noise is None or ends is None else intervals.released(noise, *ends)

    def _noise_range(self, low: Numeric, high: Numeric) -> tuple[Array, Array] | None:
        """The ends of the noise that gives a value from `low` to `high`."""
        if self.noise_shape or self.event_shape:
            return None
        return intervals.search_noise_range(self.push, self.batch_shape, low, high)

    def with_parameters(self, values: Mapping[str, Any]) -> Self:
        """A copy with these attributes replaced, made without calling the constructor."""
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **values)
        return changed

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.parameters)
        return f"{type(self).__name__}({shown})"


class Differentiable(Distribution):
    """A built-in distribution, whose density is one formula for NumPy's arrays and for JAX's."""

    @abstractmethod
    def valid(self, xp: Namespace = arrays) -> Any: ...

    @abstractmethod
    def log_density(self, xp: Namespace, value: Array) -> tuple[Array, Array]:
        """The formula at each draw, and whether the draw is possible, without which it is void."""

    def masked_log_density(self, xp: Namespace, value: Array) -> Array:
        """The formula where the draw is possible, and -inf elsewhere."""
        density, possible = self.log_density(xp, value)
        return xp.where(possible, density, -np.inf)

    @np.errstate(all="ignore")
    def log_prob(self, value: Any) -> Any:
        density, possible = self.log_density(arrays, np.asarray(value, float))
        return np.where(possible, density, -np.inf)[()]

    def limits(self, xp: Namespace) -> tuple[Numeric, Numeric]:
        """The lowest and the highest value of each draw."""
        return -math.inf, math.inf

    @property
    def components(self) -> list[Distribution]:
        """The distributions that this one is built from."""
        return []

    @property
    def options(self) -> Mapping[str, Any]:
        """The constructor's arguments that are neither parameters nor other distributions."""
        return {}


def has_formula(distribution: object) -> bool:
    """Whether JAX can evaluate its density. A user's subclass may have changed that."""
    own = type(distribution).__module__.startswith(_PACKAGE)
    if not (own and isinstance(distribution, Differentiable)):
        return False
    # JAX sees a label as its position, which only the outermost distribution can give it.
    return all(
        has_formula(part) and getattr(part, "values", None) is None
        for part in distribution.components
    )


def has_mass(distribution: Distribution) -> bool:
    """Whether it gives the probability of an interval."""
    with np.errstate(all="ignore"):
        return distribution.log_mass(arrays, -math.inf, math.inf) is not None


def has_mass_formula(distribution: Distribution) -> bool:
    """Whether JAX can evaluate and differentiate the probability of an interval."""
    return has_formula(distribution) and has_mass(distribution)


def axes_of(value: object) -> int:
    """Like `np.ndim`, but converts nothing, so that a constructor may ask it of a stand-in."""
    if type(value) in (list, tuple, range):
        items: Any = value
        return 1 + (axes_of(items[0]) if items else 0)
    return getattr(value, "ndim", 0)


def plain(values: ArrayLike) -> Any:
    """One number as Python's own, which is what a simulator gets from a site without a shape."""
    array = np.asarray(values)
    return array if array.ndim else array.item()


def whole_or_nan(noise: Array, axes: int) -> Array:
    """The noise of each draw, in its last `axes` axes, or all NaN if any of it is not finite."""
    return np.where(np.isfinite(noise).all(tuple(range(-axes, 0)), keepdims=True), noise, np.nan)
