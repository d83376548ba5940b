"""SciPy's families of one number, drawn through their quantiles."""

import functools
import math
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from foerster_async.model.distributions import scipy_quantiles as quantiles
from foerster_async.model.distributions.base import Distribution
from foerster_async.model.distributions.finite import Categorical
from foerster_async.model.distributions.namespaces import Function, Numeric, arrays
from foerster_async.model.distributions.scores import (
    FARTHEST_NOISE,
    noise_between,
    score_of_log_tails,
    search,
)
from foerster_async.model.supports import (
    Array,
    Circular,
    Count,
    Interval,
    Shape,
    Support,
    continuous_support,
)

FEW_DRAWS, MANY_DRAWS = 8, 128
"""SciPy's own search is quicker below the first, and a table pays from the second."""
TURN = 2 * math.pi


class ScipyFamily(Distribution):
    """A SciPy `family` whose arguments are our parameters, under their own names."""

    requirement = "arguments that SciPy accepts for it"

    def __init__(self, family: Any, given: Mapping[str, Any], axes: Function = lambda _: 0) -> None:
        self.family = family
        vars(self).update(given, parameters={name: axes(name) for name in given})

    def __repr__(self) -> str:
        return name_of(self.family) + super().__repr__().removeprefix(type(self).__name__)

    def _arrays(self) -> list[Array]:
        return [np.asarray(getattr(self, name)) for name in self.parameters]


def name_of(family: Any) -> str:
    name = getattr(family, "name", None) or getattr(family, "__name__", type(family).__name__)
    return name.removesuffix("_gen").removesuffix("_frozen")


def defines(family: Any, *methods: str) -> bool:
    """Whether it has one of these of its own, and not just SciPy's generic version."""
    generic = ("rv_continuous", "rv_discrete", "rv_generic")
    own = [kind for kind in type(family).__mro__ if kind.__name__ not in generic]
    return any(method in vars(kind) for kind in own for method in methods)


class ScipyUnivariate(ScipyFamily):
    def valid(self) -> Any:
        low, high = self._call("support")
        finite = np.isfinite(getattr(self, "loc", 0.0)) & np.isfinite(getattr(self, "scale", 1.0))
        return (low <= high) & finite

    def support(self, shape: Shape) -> Support:
        return self.widest_support(shape, ())

    @np.errstate(all="ignore")
    def push(self, noise: Any) -> Any:
        values = self._quantile(np.asarray(noise, float))
        return values if values.ndim else values.item()

    def _noise_range(self, low: Numeric, high: Numeric) -> tuple[Array, Array] | None:
        parameters = self._arrays()
        start, end = (self._score(x, *parameters) for x in self._around(low, high))
        return start, np.maximum(start, end)

    def _around(self, low: Numeric, high: Numeric) -> tuple[Numeric, Numeric]:
        """The two values whose CDFs differ by the probability from `low` to `high`."""
        return low, high

    def _quantile(self, noise: Array) -> Array:
        noise, *parameters = np.broadcast_arrays(noise, *self._arrays())
        if noise.size < FEW_DRAWS or defines(self.family, "_ppf"):
            return np.asarray(self._own_quantile(noise, *parameters))
        standard = self._searched(noise)
        values = getattr(self, "loc", 0) + getattr(self, "scale", 1) * standard
        return arrays.unless(~np.isnan(values), values, self._own_quantile, noise, *parameters)

    def _own_quantile(self, noise: Array, *parameters: Array) -> Array:
        def inverse(method: str) -> Function:
            return lambda tail, *rest: self._apply(method, rest, tail)

        tail = np.maximum(arrays.ndtr(-np.abs(noise)), sys.float_info.min)
        return arrays.either(noise > 0, inverse("isf"), inverse("ppf"), tail, *parameters)

    def _searched(self, noise: Array) -> Array:
        """Quantiles before `loc` and `scale`, found together. NaN leaves one to SciPy."""
        family, flat = _with_cdf(self.family), noise.ravel()
        names = (family.shapes or "").replace(",", " ").split()
        shapes = [np.asarray(getattr(self, name), float) for name in names]
        found, left = np.full(flat.shape, np.nan), np.abs(flat) <= quantiles.REACH
        if flat.size >= MANY_DRAWS and all(shape.size == 1 for shape in shapes):
            found[left] = _table(family, *(shape.item() for shape in shapes))(flat[left])
            left &= np.isnan(found)
        rest = [np.broadcast_to(shape, noise.shape).ravel()[left] for shape in shapes]
        found[left] = _search_of(family)(family, rest, flat[left]) if left.any() else ()
        return found.reshape(noise.shape)

    def _fixed_limits(self, moving: Collection[str]) -> list[Array]:
        """The limits of the support, made infinite where the `moving` parameters can move them."""
        by_shapes = defines(self.family, "_get_support")
        shifted = "loc" in moving or (by_shapes and bool(set(moving) - {"loc", "scale"}))
        limits = []
        for limit, end in zip(self._call("support"), (-np.inf, np.inf), strict=True):
            stretched = ("scale" in moving) & (limit != getattr(self, "loc", 0))
            limits.append(np.where(shifted | stretched, end, limit))
        return limits

    def _apply(self, method: str, parameters: Sequence[Any], *values: Any) -> Any:
        named = dict(zip(self.parameters, parameters, strict=True))
        return getattr(_with_cdf(self.family), method)(*values, **named)

    def _call(self, method: str, *values: Any) -> Any:
        return self._apply(method, self._arrays(), *values)

    def _score(self, value: Numeric, *parameters: Array) -> Array:
        lower, upper = (self._apply(method, parameters, value) for method in ("logcdf", "logsf"))
        return score_of_log_tails(lower, upper)


def _search_of(family: Any) -> Function:
    if hasattr(family, "pdf"):
        return quantiles.by_newton
    quick = defines(family, "_cdf") and not defines(family, "_get_support")
    return quantiles.by_bisection if quick else quantiles.by_summing


@functools.lru_cache(maxsize=256)
def _table(family: Any, *shapes: float) -> quantiles.Quantile:
    if not hasattr(family, "pdf"):
        return quantiles.by_table(family, shapes)
    return quantiles.by_spline(
        lambda noise: quantiles.by_newton(family, [np.full(len(noise), s) for s in shapes], noise)
    )


def _with_cdf(family: Any) -> Any:
    return _zipf() if type(family) is type(sys.modules["scipy.stats"].zipf) else family


@functools.cache
def _zipf() -> Any:
    """SciPy's sums every mass for a CDF, and a heavy tail then fills the memory."""

    class Zipf(type(sys.modules["scipy.stats"].zipf)):  # type: ignore[misc]
        def _sf(self, k: Any, a: Any) -> Any:
            return arrays.zeta(a, np.floor(k) + 1) / arrays.zeta(a, 1)

        def _cdf(self, k: Any, a: Any) -> Any:
            return 1 - self._sf(k, a)

        def _ppf(self, q: Any, a: Any) -> Any:
            q, a = np.broadcast_arrays(q, a)
            found = quantiles.by_bisection(self, [a.ravel()], arrays.ndtri(q.ravel()))
            return np.nan_to_num(found, nan=np.inf).reshape(q.shape)

    return Zipf(a=1, name="zipf")


class ScipyContinuous(ScipyUnivariate):
    def widest_support(self, shape: Shape, moving: Collection[str]) -> Support:
        low, high = self._fixed_limits(moving)
        return continuous_support(low, high, shape)

    @np.errstate(all="ignore")
    def log_prob(self, value: Any) -> Any:
        value = np.asarray(value, float)
        return np.where(self._inside(value), self._call("logpdf", value), -np.inf)[()]

    @np.errstate(all="ignore")
    def abduct(self, value: Any, rng: np.random.Generator) -> Any:
        value, parameters = np.asarray(value, float), self._arrays()
        noise = np.where(self._inside(value), self._score(value, *parameters), np.nan)
        if np.isinf(noise).any():  # on a bound: draw from all the noise that rounds onto it
            edge = self._score(np.nextafter(value, -noise), *parameters)
            edge = np.where(edge == noise, np.copysign(FARTHEST_NOISE, noise), edge)
            drawn = noise_between(np.minimum(edge, noise), np.maximum(edge, noise), rng)
            noise = np.where(np.isinf(noise), drawn, noise)
        return noise[()]

    def _inside(self, value: Array) -> Array:
        low, high = self._call("support")
        return np.isfinite(value) & (value >= low) & (value <= high)


class ScipyDiscrete(ScipyUnivariate):
    def widest_support(self, shape: Shape, moving: Collection[str]) -> Support:
        low, high = self._fixed_limits(moving)
        return Count(shape, high=high, signed=bool(np.any(low < 0)))

    def valid(self) -> Any:
        return super().valid() & (np.mod(getattr(self, "loc", 0), 1) == 0)

    @np.errstate(all="ignore")
    def log_prob(self, value: Any) -> Any:
        return np.where(np.isfinite(value), self._call("logpmf", value), -np.inf)[()]

    @np.errstate(all="ignore")
    def abduct(self, value: Any, rng: np.random.Generator) -> Any:
        value, parameters = np.asarray(value, float), self._arrays()
        low, high = self._score(value - 1, *parameters), self._score(value, *parameters)
        noise = noise_between(low, high, rng)
        return np.where(self.push(noise) == value, noise, np.nan)[()]

    def _around(self, low: Numeric, high: Numeric) -> tuple[Numeric, Numeric]:
        return np.ceil(low) - 1, np.floor(high)

    def _quantile(self, noise: Array) -> Array:
        near = super()._quantile(noise.clip(-6, 6))
        trusted = (np.abs(noise) <= 6) | ~(near < 2.0**53)
        values = arrays.unless(trusted, near, self._far, noise, near, *self._arrays())
        return np.minimum(values, np.nextafter(2.0**63, 0)).astype(np.int64)

    def _far(self, noise: Any, near: Any, *parameters: Any) -> Any:
        """Searches outward from `near`: most discrete `isf` just round `1 - q` for `ppf`."""

        def score(offset: Any, start: Any, *rest: Any) -> Any:
            return self._score(start + offset, *rest)

        reach = 2**16  # some CDFs sum every mass, so the search must stay close
        return near - reach + search(score, noise, reach, 1, 2 * reach, near - reach, *parameters)


class ScipyAngle(ScipyContinuous):
    """A family whose `rvs` wraps its values onto one turn, after `loc` and `scale` have acted."""

    _noise_range = Distribution._noise_range

    def widest_support(self, shape: Shape, moving: Collection[str]) -> Support:
        return Interval(self._start, self._start + TURN, shape)

    @property
    def _start(self) -> float:
        return self.family.a

    def _quantile(self, noise: Array) -> Array:
        return np.asarray(np.mod(super()._quantile(noise) - self._start, TURN) + self._start)

    @np.errstate(all="ignore")
    def log_prob(self, value: Any) -> Any:
        return arrays.logsumexp(self._unwrapped(value)[1], axis=0)

    @np.errstate(all="ignore")
    def abduct(self, value: Any, rng: np.random.Generator) -> Any:
        values, densities = self._unwrapped(value)
        chosen = np.argmax(densities + rng.gumbel(size=densities.shape), 0)[None]
        noise = super().abduct(np.take_along_axis(values, chosen, 0)[0], rng)
        return np.where(densities.max(0) > -np.inf, noise, np.nan)[()]

    def _unwrapped(self, value: Any) -> tuple[Array, Array]:
        """Along a new first axis, each value that wraps onto `value`, and its log density."""
        value, (low, high) = np.asarray(value, float), self._call("support")
        first = np.broadcast_arrays(low + np.mod(value - low, TURN), *self._arrays())[0]
        turns = max(math.ceil(np.max(np.nan_to_num(high - low, posinf=0)) / TURN - 1e-9), 1)
        values = np.add.outer(TURN * np.arange(turns), first)
        on_the_turn = (value >= self._start) & (value <= self._start + TURN)
        return values, np.where(on_the_turn, super().log_prob(values), -np.inf)


class ScipyVonMises(ScipyAngle):
    """`vonmises` with a `scale`, which stretches its draws before they are wrapped."""

    def widest_support(self, shape: Shape, moving: Collection[str]) -> Support:
        return Circular(shape)


class ScipyStable(ScipyContinuous):
    """`levy_stable`, by the formula of Chambers, Mallows and Stuck: its CDF is far too slow."""

    _noise_range = Distribution._noise_range

    @property
    def noise_shape(self) -> Shape:
        return (2,)

    def abduct(self, value: Any, rng: np.random.Generator) -> Any:
        return None

    def _quantile(self, noise: Array) -> Array:
        alpha, beta, loc, scale = (
            np.asarray(getattr(self, name, default), float)
            for name, default in [("alpha", 0), ("beta", 0), ("loc", 0), ("scale", 1)]
        )
        angle = np.pi / 2 * arrays.erf(noise[..., 0] / math.sqrt(2))
        wait, cosine = -arrays.log_ndtr(noise[..., 1]), np.cos(angle)
        tilt = beta * np.tan(np.pi * alpha / 2)
        turned = alpha * angle + np.arctan(tilt)
        usual = np.sin(turned) * (np.hypot(1, tilt) / cosine) ** (1 / alpha)
        usual = usual * (np.abs(np.cos(angle - turned)) / wait) ** (1 / alpha - 1)
        arm = np.pi / 2 + beta * angle
        at_one = (arm * np.tan(angle) - beta * np.log(np.pi / 2 * wait * cosine / arm)) * 2 / np.pi
        if self.family.parameterization == "S0":
            usual = usual - tilt
        else:
            at_one = at_one + 2 / np.pi * beta * np.log(scale)
        return np.asarray(loc + scale * np.where(alpha == 1, at_one, usual))


class ScipyPoissonBinomial(ScipyFamily):
    """`poisson_binom`, whose one argument is a vector."""

    requirement = "a vector of probabilities"

    def valid(self) -> Any:
        chances = np.asarray(vars(self)["p"])
        whole = np.mod(getattr(self, "loc", 0), 1) == 0
        return chances.ndim > 0 and ((chances >= 0) & (chances <= 1)).all(-1) & whole

    def support(self, shape: Shape) -> Support:
        return self.widest_support(shape, ())

    def widest_support(self, shape: Shape, moving: Collection[str]) -> Support:
        if "loc" in moving:
            return Count(shape, signed=True)
        loc = np.asarray(getattr(self, "loc", 0))
        return Count(shape, high=loc + np.shape(vars(self)["p"])[-1], signed=bool(np.any(loc < 0)))

    def push(self, noise: Any) -> Any:
        values = np.asarray(self._successes().push(noise) + getattr(self, "loc", 0), np.int64)
        return values if values.ndim else values.item()

    def log_prob(self, value: Any) -> Any:
        return self._successes().log_prob(value - getattr(self, "loc", 0))

    def abduct(self, value: Any, rng: np.random.Generator) -> Any:
        return self._successes().abduct(value - getattr(self, "loc", 0), rng)

    def _successes(self) -> Categorical:
        chances = np.asarray(vars(self)["p"], float)
        masses = np.zeros((*chances.shape[:-1], chances.shape[-1] + 1))
        masses[..., 0] = 1
        for chance in np.moveaxis(chances, -1, 0)[..., None]:
            masses = masses * (1 - chance) + np.roll(masses, 1, -1) * chance
        return Categorical(masses)
