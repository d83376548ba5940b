"""What the distributions that are built from others share.

The compiler traces a flat set of named parameters. So a composite holds those of each component as
its own, under names such as "base.mean", and makes the components anew from them when asked.
"""

import contextlib
import enum
from abc import abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from foerster_async.errors import InvalidValueError
from foerster_async.model import distributions
from foerster_async.model.distributions.base import Differentiable, Distribution, axes_of
from foerster_async.model.distributions.namespaces import Namespace, Numeric, arrays
from foerster_async.model.distributions.univariate import Continuous, Discrete
from foerster_async.model.supports import Array, Count, Finite, Shape, Support, ZeroOr


class Measure(enum.Enum):
    """What a distribution's `log_prob` is. Densities and masses cannot be added together."""

    DENSITY = enum.auto()
    MASS = enum.auto()
    MASS_AT_ZERO = enum.auto()
    """A mass at zero, and a density elsewhere."""


class Held(NamedTuple):
    """One distribution inside a composite."""

    prefix: str
    distribution: Distribution


class Composite(Differentiable):
    _blueprints: tuple[tuple[str, str | type[Distribution], dict[str, Any]], ...]
    """For each distribution inside: its prefix, its class, and its other attributes. A built-in
    class goes by its name, so that the task's fingerprint does not take it for the user's code."""

    def _hold(self, inner: Mapping[str, Distribution], stacked: bool = False, **own: int) -> None:
        """Take over the parameters of `inner`, beside those of its `own`, given with their axes.

        If `stacked`, the last axis of a batch runs over the components, so one draw uses it up.
        """
        parameters, blueprints = dict(own), []
        for prefix, part in inner.items():
            for name, axes in part.parameters.items():
                value = vars(self)[f"{prefix}.{name}"] = getattr(part, name)
                parameters[f"{prefix}.{name}"] = axes + (stacked and axes_of(value) > axes)
            rest = {key: item for key, item in vars(part).items() if key not in part.parameters}
            kind = type(part)
            built_in = getattr(distributions, kind.__name__, None) is kind
            blueprints.append((prefix, kind.__name__ if built_in else kind, rest))
        vars(self).update(parameters=parameters, _blueprints=tuple(blueprints))

    @property
    def held(self) -> list[Held]:
        """The distributions that the constructor was given, with the present parameters."""
        found = []
        for prefix, kind, rest in self._blueprints:
            part = object.__new__(getattr(distributions, kind) if isinstance(kind, str) else kind)
            vars(part).update(rest)
            vars(part).update({name: vars(self)[f"{prefix}.{name}"] for name in part.parameters})
            found.append(Held(prefix, part))
        return found

    @property
    def components(self) -> list[Distribution]:
        return [part for _, part in self.held]

    def _stack(self, xp: Namespace) -> Distribution:
        """The one stacked distribution, with each parameter given the axis of the components."""
        ((prefix, part),) = self.held
        changed = {}
        for name, axes in part.parameters.items():
            value = xp.asarray(getattr(part, name))
            lacks_axis = self.parameters[f"{prefix}.{name}"] == axes
            changed[name] = xp.expand_dims(value, value.ndim - axes) if lacks_axis else value
        return part.with_parameters(changed)

    def _stack_lengths(self) -> set[int]:
        """The lengths, other than one, that its parameters have along that axis."""
        ((prefix, part),) = self.held
        return {
            np.shape(getattr(part, name))[-1 - axes]
            for name, axes in part.parameters.items()
            if self.parameters[f"{prefix}.{name}"] > axes
        } - {1}

    @property
    def requirement(self) -> str:  # type: ignore[override]
        inner = {type(part).__name__: part.requirement for part in self.components}
        needs = "".join(f"; for the {name}, {words}" for name, words in inner.items())
        return self._own_requirement + needs

    _own_requirement: str

    @property
    def measure(self) -> Measure:
        return measure_of(self.components[0])

    def support(self, shape: Shape) -> Support:
        return self.widest_support(shape, ())

    @abstractmethod
    def _log_prob(self, xp: Namespace, value: Any) -> Array | None:
        """-inf where the value is impossible, and None if a component has no density."""

    @np.errstate(all="ignore")
    def log_prob(self, value: Any) -> Any:
        found = self._log_prob(arrays, np.asarray(value))
        return None if found is None else found[()]

    def log_density(self, xp: Namespace, value: Array) -> tuple[Array, Array]:
        density = self._log_prob(xp, value)
        assert density is not None
        return density, density > -np.inf

    def log_density_inside(self, xp: Namespace, value: Array, *_: Array) -> Array:
        """As for a `Continuous`. A value that has rounded onto a pole does not count."""
        density = self.log_density(xp, value)[0]
        return xp.where(density < np.inf, density, -np.inf)


def measure_of(distribution: Distribution) -> Measure:
    if isinstance(distribution, Composite):
        return distribution.measure
    if isinstance(distribution, Continuous | Discrete):
        return Measure.MASS if isinstance(distribution, Discrete) else Measure.DENSITY
    with contextlib.suppress(InvalidValueError):  # from the bounds of an invalid row
        # With every parameter free to move, no value is read, so this works while JAX traces.
        shape, moving = distribution.event_shape, distribution.parameters
        support = distribution.widest_support(shape, moving)
        if isinstance(support, Count | Finite | ZeroOr):
            return Measure.MASS_AT_ZERO if isinstance(support, ZeroOr) else Measure.MASS
    return Measure.DENSITY


def limit_parameters(distribution: Distribution) -> list[str]:
    """The parameters that a distribution's `limits` read."""
    names = [name for name in distribution.bounds if name]
    for prefix, part in distribution.held if isinstance(distribution, Composite) else ():
        names += [f"{prefix}.{name}" for name in limit_parameters(part)]
    return list(dict.fromkeys(names))


def inner_names(prefix: str, names: Collection[str]) -> list[str]:
    """Those of a composite's parameters that are one component's, as that calls them."""
    return [name.removeprefix(f"{prefix}.") for name in names if name.startswith(f"{prefix}.")]


def valid_in(xp: Namespace, distribution: Distribution) -> Any:
    if xp is arrays or not isinstance(distribution, Differentiable):
        return distribution.valid()
    return distribution.valid(xp)


def log_prob_in(xp: Namespace, distribution: Distribution, value: Any) -> Array | None:
    if xp is arrays or not isinstance(distribution, Differentiable):
        return distribution.log_prob(value)
    return distribution.masked_log_density(xp, value)


def limits_in(xp: Namespace, distribution: Distribution) -> tuple[Numeric, Numeric]:
    if isinstance(distribution, Differentiable):
        return distribution.limits(xp)
    return -np.inf, np.inf


def pick(log_weights: Array, rng: np.random.Generator) -> Array:
    """A position along the last axis, drawn in proportion to the weights."""
    return np.argmax(log_weights + rng.gumbel(size=log_weights.shape), -1)
