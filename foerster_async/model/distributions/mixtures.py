"""Distributions that first choose one of several others, and then draw from it."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from foerster_async.errors import InvalidTypeError
from foerster_async.model.distributions.base import Distribution, plain, whole_or_nan
from foerster_async.model.distributions.composite import (
    Composite,
    Held,
    Measure,
    inner_names,
    limits_in,
    log_prob_in,
    measure_of,
    pick,
    valid_in,
)
from foerster_async.model.distributions.finite import Bernoulli, Categorical
from foerster_async.model.distributions.from_scipy import as_component
from foerster_async.model.distributions.integers import DiscreteUniform
from foerster_async.model.distributions.namespaces import Namespace, Numeric, arrays
from foerster_async.model.distributions.scores import log_sum
from foerster_async.model.distributions.univariate import require_one
from foerster_async.model.supports import Array, Count, Finite, Shape, Support, ZeroOr, union


class _Mixed(Composite):
    """The first number of noise chooses a component. They all share the rest."""

    coupling = "inverse CDF of the choice of component, and the components' own on shared noise"

    @abstractmethod
    def _choice(self, xp: Namespace) -> Categorical: ...

    @abstractmethod
    def _alternatives(self, xp: Namespace) -> list[Held]:
        """One for each weight."""

    @property
    def event_shape(self) -> Shape:
        return self.components[0].event_shape

    @property
    def noise_shape(self) -> Shape:
        return (1 + max(math.prod(part.noise_shape) for part in self.components),)

    def limits(self, xp: Namespace) -> tuple[Numeric, Numeric]:
        lows, highs = zip(*(limits_in(xp, part) for _, part in self._alternatives(xp)), strict=True)
        return functools.reduce(xp.minimum, lows), functools.reduce(xp.maximum, highs)

    def push(self, noise: Any) -> Any:
        return self._draw(self._choice(arrays), noise, lambda part, own: part.push(own))

    def _log_prob(self, xp: Namespace, value: Any) -> Array | None:
        terms = self._log_joint(xp, value)
        return None if terms is None else log_sum(xp, terms)

    def abduct(self, value: Any, rng: np.random.Generator) -> Any:
        return self._recover(self._choice(arrays), value, lambda part: part.abduct(value, rng), rng)

    @np.errstate(all="ignore")
    def log_mass(self, xp: Namespace, low: Numeric, high: Numeric) -> Array | None:
        terms = self._log_masses(xp, low, high)
        return None if terms is None else log_sum(xp, terms)

    @np.errstate(all="ignore")
    def push_between(self, noise: Numeric, low: Numeric, high: Numeric) -> Any:
        choice = Categorical(logits=self._log_masses(arrays, low, high))
        return self._draw(choice, noise, lambda part, own: part.push_between(own, low, high))

    @np.errstate(all="ignore")
    def abduct_between(
        self, value: Numeric, low: Numeric, high: Numeric, rng: np.random.Generator
    ) -> Array | None:
        choice = Categorical(logits=self._log_masses(arrays, low, high))
        return self._recover(choice, value, lambda d: d.abduct_between(value, low, high, rng), rng)

    def _weighted(self, xp: Namespace, terms: list[Array | None]) -> Array | None:
        """Each component's log weight plus its term, along a last axis."""
        if any(term is None for term in terms):
            return None
        return xp.stack(xp.broadcast_arrays(*terms), -1) + self._choice(xp).log_chances(xp)

    def _log_joint(self, xp: Namespace, value: Any) -> Array | None:
        return self._weighted(xp, [log_prob_in(xp, d, value) for _, d in self._alternatives(xp)])

    def _log_masses(self, xp: Namespace, low: Numeric, high: Numeric) -> Array | None:
        return self._weighted(xp, [d.log_mass(xp, low, high) for _, d in self._alternatives(xp)])

    @np.errstate(all="ignore")
    def _draw(
        self, choice: Categorical, noise: ArrayLike, push: Callable[[Distribution, Array], Any]
    ) -> Any:
        noise = np.asarray(noise, float)
        chosen = np.asarray(choice.push(noise[..., 0]))[(..., *[None] * len(self.event_shape))]
        value = None
        for place, (_, part) in enumerate(self._alternatives(arrays)):
            own = noise[..., 1 : 1 + math.prod(part.noise_shape)]
            drawn = push(part, own.reshape(noise.shape[:-1] + part.noise_shape))
            value = np.where(chosen == place, drawn, drawn if value is None else value)
        return plain(self._typed(np.asarray(value)))

    def _typed(self, value: Array) -> Array:
        return value

    @np.errstate(all="ignore")
    def _recover(
        self,
        choice: Categorical,
        value: Any,
        abduct: Callable[[Distribution], Array | None],
        rng: np.random.Generator,
    ) -> Array | None:
        """Draws the component given the value. Noise that it does not use is drawn afresh."""
        if (terms := self._log_joint(arrays, np.asarray(value))) is None:
            return None
        chosen = pick(terms, rng)
        noise = rng.standard_normal(chosen.shape + self.noise_shape)
        noise[..., 0] = np.where(terms.max(-1) > -np.inf, choice.abduct(chosen, rng), np.nan)
        for place, (_, part) in enumerate(self._alternatives(arrays)):
            if (own := abduct(part)) is None:
                return None
            size = math.prod(part.noise_shape)
            flat = np.broadcast_to(own, chosen.shape + part.noise_shape).reshape(
                *chosen.shape, size
            )
            np.copyto(noise[..., 1 : 1 + size], flat, where=(chosen == place)[..., None])
        return whole_or_nan(noise, 1)


class Mixture(_Mixed):
    """The distribution of a draw from one of several components, which is chosen at random.

    The choice is no site: it is summed out of the density.

    Args:
        weights: A vector with the probability of each component. It is scaled to sum to one.
        components: A list of distributions, all continuous or all discrete, with draws of one
            shape. Or one distribution whose parameters list the components along their last axis,
            such as `Normal(means, 1.0)`.
        logits: The logs of the weights, up to a constant, in place of `weights`.
    """

    _own_requirement = (
        "one finite weight for each component, none negative and not all zero, and components of "
        "one shape that are all continuous or all discrete"
    )

    weights: ArrayLike | None = None
    logits: ArrayLike | None = None

    def __init__(
        self,
        weights: ArrayLike | None = None,
        components: Iterable[object] | object = (),
        *,
        logits: ArrayLike | None = None,
    ) -> None:
        require_one(self, "weights", weights, logits)
        name, chances = ("weights", weights) if logits is None else ("logits", logits)
        setattr(self, name, chances)
        usage = "Mixture(weights, components)"
        if issubclass(type(components), Iterable) and not hasattr(type(components), "ndim"):
            listed: Any = components
            parts = {str(place): as_component(part, usage) for place, part in enumerate(listed)}
            if not parts:
                raise InvalidTypeError(f"Mixture has no components. Write {usage}.")
            self._hold(parts, False, **{name: 1})
        else:
            self._hold({"each": as_component(components, usage)}, True, **{name: 1})

    @property
    def is_stacked(self) -> bool:
        """Whether one distribution holds all the components."""
        return self._blueprints[0][0] == "each"

    def widest_support(self, shape: Shape, moving: Collection[str]) -> Support:
        parts = self._alternatives(arrays)
        return union([d.widest_support(shape, inner_names(key, moving)) for key, d in parts])

    def valid(self, xp: Namespace = arrays) -> Any:
        count, parts = self.count, self.components
        fits = self._stack_lengths() <= {count} if self.is_stacked else len(parts) == count
        if not (count and fits) or len({(d.event_shape, measure_of(d)) for d in parts}) > 1:
            return False
        valid = self._choice(xp).valid(xp)
        for _, part in self._alternatives(xp):
            valid = valid & valid_in(xp, part)
        return valid

    def __repr__(self) -> str:
        name = next(iter(self.parameters))
        parts = self.components[0] if self.is_stacked else self.components
        return f"Mixture({name}={getattr(self, name)!r}, components={parts!r})"

    @property
    def count(self) -> int:
        """The number of weights."""
        return sum(np.shape(getattr(self, next(iter(self.parameters))))[-1:])

    def _choice(self, xp: Namespace) -> Categorical:
        return Categorical(self.weights, logits=self.logits)

    def _alternatives(self, xp: Namespace) -> list[Held]:
        if not self.is_stacked:
            return self.held
        stack = self._stack(xp)

        def parameters(place: int) -> Mapping[str, Array]:
            given = {name: (getattr(stack, name), axes) for name, axes in stack.parameters.items()}
            return {
                name: array[(..., place % array.shape[-1 - axes], *[slice(None)] * axes)]
                for name, (array, axes) in given.items()
            }

        return [Held("each", stack.with_parameters(parameters(k))) for k in range(self.count)]


class ZeroInflated(_Mixed):
    """The distribution of a number that is zero with probability `p`, and else is from `base`.

    Args:
        base: A distribution of one number. A count may give further zeros of its own. With a
            continuous one, this is a hurdle model.
        p: The probability of the extra zero.
        logits: The log odds of the extra zero, in place of `p`.
    """

    _own_requirement = "p to be from 0 to 1, and a base distribution of one number"
    coupling = "inverse CDF of whether it is an extra zero, and the base distribution's own"

    p: ArrayLike | None = None
    logits: ArrayLike | None = None

    def __init__(
        self, base: object, p: ArrayLike | None = None, *, logits: ArrayLike | None = None
    ) -> None:
        part = as_component(base, "ZeroInflated(base, p)")
        require_one(self, "p", p, logits)
        name, chance = ("p", p) if logits is None else ("logits", logits)
        setattr(self, name, chance)
        self._hold({"base": part}, False, **{name: 0})
        if part.bounds == (None, "n"):  # any other bound may leave zero out
            vars(self)["bounds"] = None, "base.n"

    @property
    def base(self) -> Distribution:
        return self.components[0]

    @property
    def measure(self) -> Measure:
        return Measure.MASS if measure_of(self.base) is Measure.MASS else Measure.MASS_AT_ZERO

    def widest_support(self, shape: Shape, moving: Collection[str]) -> Support:
        support = self.base.widest_support(shape, inner_names("base", moving))
        if not isinstance(support, Count | Finite | ZeroOr):
            return ZeroOr(support)
        return support if support.contains(np.zeros(shape)).all() else union([Finite([0]), support])

    def valid(self, xp: Namespace = arrays) -> Any:
        return not self.event_shape and self._extra_zero().valid(xp) & valid_in(xp, self.base)

    def __repr__(self) -> str:
        name = next(iter(self.parameters))
        return f"ZeroInflated({self.base!r}, {name}={getattr(self, name)!r})"

    def _extra_zero(self) -> Bernoulli:
        return Bernoulli(self.p, logits=self.logits)

    @np.errstate(all="ignore")
    def _choice(self, xp: Namespace) -> Categorical:
        if self.logits is None:
            p = xp.asarray(self.p, float)
            return Categorical(xp.stack([p, 1 - p], -1))
        logits = xp.asarray(self.logits, float)
        return Categorical(logits=xp.log_expit(xp.stack([logits, -logits], -1)))

    def _alternatives(self, xp: Namespace) -> list[Held]:
        return [Held("", DiscreteUniform(0, 0)), *self.held]

    def _log_joint(self, xp: Namespace, value: Any) -> Array | None:
        zero, base = value == 0, self.base
        # Beside a mass at zero, a density there counts for nothing.
        inner = xp.where(zero, np.nan, value) if measure_of(base) is Measure.DENSITY else value
        return self._weighted(xp, [xp.where(zero, 0.0, -np.inf), log_prob_in(xp, base, inner)])

    def _typed(self, value: Array) -> Array:
        return value.astype(bool) if getattr(self.base, "_kind", None) is bool else value
