"""A site's value and its term of the density, as JAX computes them.

Operands have the rows on their last axis. A distribution wants the axes of one event after them.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from foerster_async.compiler.expressions import Choice, Law, Node, outline
from foerster_async.compiler.interpreter import Site
from foerster_async.density.censoring import confined
from foerster_async.density.centring import LOCATION_AND_SCALE, Centring, line
from foerster_async.density.factorization import fails, parameter_axes
from foerster_async.density.gradients import widened, with_finite_gradient
from foerster_async.density.jax_namespace import tracers
from foerster_async.density.terms import Form, Inputs, value_and_term
from foerster_async.density.transforms import Transform
from foerster_async.model.distributions import LogNormal
from foerster_async.model.distributions.base import Differentiable
from foerster_async.model.distributions.composite import limit_parameters
from foerster_async.model.distributions.namespaces import Namespace
from foerster_async.model.supports import Shape


@dataclass(frozen=True)
class SiteFunctions:
    """They take the values of some parameters, and then the `Inputs` that are `present`."""

    site: Site
    rule: Law | Choice
    form: Form
    present: tuple[bool, ...]
    guarded: bool
    """Its term may be infinite or NaN where the density is not, which a gradient must survive."""

    @functools.cached_property
    def parameters(self) -> list[Node]:
        """Those of `term`."""
        return outline(self.rule)[1]

    @property
    def key(self) -> Hashable:
        """Equal for sites whose functions do the same."""
        depths = len(self.site.plates), tuple(len(node.plates) for node in self.parameters)
        return outline(self.rule)[0], self.form, self.present, depths, self.guarded

    @property
    def events(self) -> Shape:
        return self.site.shape[: len(self.site.shape) - self.form.event_axes]

    @functools.cached_property
    def value_parameters(self) -> dict[str, Node]:
        """Those of `value`. They are as few as can be, so that no false recurrence arises."""
        rule = self.rule
        assert isinstance(rule, Law) and rule.template
        recentred = self.form.transform is Transform.RECENTRED
        names = rule.parameters if recentred else limit_parameters(rule.template)
        return {name: rule.parameters[name] for name in names}

    def value(self, *operands: Array) -> list[Array]:
        assert isinstance(self.rule, Law) and self.rule.template
        template = self.rule.template
        nodes, own_axes = self.value_parameters, template.parameters
        parameters = {}
        for name, axes in own_axes.items():  # those that are not read must still broadcast
            example = np.asarray(getattr(template, name))
            parameters[name] = example[(0,) * (example.ndim - axes)]
        for (name, node), operand in zip(nodes.items(), operands, strict=False):
            parameters[name] = self._parameter(node, own_axes[name], operand)
        given = self._inputs(self._rows_before_event(operands[len(nodes) :]))
        value = value_and_term(tracers, self.form, template.with_parameters(parameters), given)[0]
        return [jnp.moveaxis(value, -1 - self.form.event_axes, -1)]

    def line(self, scale: Any, point: Any, *centring: Any) -> list[Any]:
        """For a recentred number: `centring.line`, which needs no location.

        In a series only the location lies on the cycle, so this leaves little for the loop to do.
        """
        scale = self._parameter(self.location_and_scale[1], 0, scale)
        return list(line(tracers, scale, point, Centring(*centring)))

    def on_line(self, location: Array, slope: Array, intercept: Array, *data: Array) -> list[Array]:
        """The value from its `line`. Any `data` are the known values, and where they count."""
        assert isinstance(self.rule, Law)
        value = slope * self._parameter(self.location_and_scale[0], 0, location) + intercept
        value = tracers.exp(value) if isinstance(self.rule.template, LogNormal) else value
        return [jnp.where(data[1], data[0], value) if data else value]

    @property
    def location_and_scale(self) -> list[Node]:
        assert isinstance(self.rule, Law)
        return [self.rule.parameters[n] for n in LOCATION_AND_SCALE[type(self.rule.template)]]

    def term(self, *operands: Array) -> tuple[Array, Array | bool]:
        """For each event its log density, and whether it is possible."""
        nodes, own_axes = self.parameters, parameter_axes(self.rule)
        parameters = list(map(self._parameter, nodes, own_axes, operands))
        others = self._rows_before_event(operands[len(nodes) :])

        def compute(*arrays: Array) -> tuple[Array, Array]:
            distribution = _instance(self.rule, iter(arrays))
            given = self._inputs(arrays[len(nodes) :])
            return value_and_term(tracers, self.form, distribution, given)[1:]

        if not self.guarded:
            return compute(*parameters, *others)
        if len(nodes) > 1:  # or a zero in one would cost another its whole derivative
            shape = (*self.events, max(operand.shape[-1] for operand in operands))
            pairs = zip(parameters, own_axes, strict=True)
            parameters = [array if axes else widened(array, shape) for array, axes in pairs]

        def masked(*arrays: Array) -> Array:
            term, possible = compute(*arrays)
            return jnp.where(possible, term, -jnp.inf)

        return with_finite_gradient(masked, [*parameters, *others]), True

    def _parameter(self, node: Node, own_axes: int, array: Array) -> Array:
        lengths = array.shape[: len(node.plates)]
        if own_axes:
            array = jnp.broadcast_to(array, (*lengths, *node.shape, array.shape[-1]))
            array = jnp.moveaxis(array, -1, -1 - own_axes)
        if lengths:
            padding = (1,) * (len(self.events) + 1 + own_axes - array.ndim)
            array = array.reshape(*lengths, *padding, *array.shape[len(lengths) :])
        return array

    def _rows_before_event(self, operands: Sequence[Array]) -> list[Array]:
        return [jnp.moveaxis(operand, -1, len(self.events)) for operand in operands]

    def _inputs(self, arrays: Sequence[Array]) -> Inputs:
        feed = iter(arrays)
        return Inputs(*(next(feed) if there else None for there in self.present))


def _instance(rule: Law | Choice, parameters: Iterator[Array]) -> Any:
    if isinstance(rule, Choice):
        condition = next(parameters)
        true = _instance(rule.true, parameters)
        return _Either(condition, true, _instance(rule.false, parameters))
    assert rule.template
    return rule.template.with_parameters({name: next(parameters) for name in rule.parameters})


class _Either:
    """For each event, the density of one of two distributions."""

    def __init__(self, condition: Array, true: Differentiable, false: Differentiable) -> None:
        self._condition, self._sides = condition, (true, false)

    def valid(self, xp: Namespace) -> Array:
        return xp.where(self._condition, *(side.valid(xp) for side in self._sides))

    def log_density(self, xp: Namespace, value: Any) -> Iterator[Array]:
        both = zip(*(side.log_density(xp, value) for side in self._sides), strict=True)
        return (xp.where(self._condition, *pair) for pair in both)


def confine(point: Any, low: Any, high: Any, free: Any) -> list[Any]:
    """The values of censored unknowns, and each row's sum of the logs of their derivatives."""
    value, log_slopes = confined(tracers, point, low, high)
    return [value, jnp.where(free, log_slopes, 0.0).reshape(-1, point.shape[-1]).sum(0)]


def guard_term(guard: Array, counted: Array) -> tuple[Array, Array]:
    return jnp.zeros(1), ~(fails(tracers, guard) & counted)


def summed(term_of: Callable[..., Any], events: Shape, *operands: Array) -> list[Array]:
    """A term's total in each row."""
    term, possible = map(jnp.atleast_1d, term_of(*operands))
    total = jnp.broadcast_to(term, (*events, term.shape[-1])).sum(tuple(range(len(events))))
    # As a sum, so that the gradient needs neither the test nor the total.
    return [total + jnp.where(possible.all(tuple(range(possible.ndim - 1))), 0.0, -jnp.inf)]


def by_event(term_of: Callable[..., Any], events: Shape, *operands: Array) -> list[Array]:
    """A term for each event and row."""
    term, possible = term_of(*operands)
    table = jnp.atleast_1d(jnp.where(possible, term, -jnp.inf))
    return [table.reshape((1,) * (len(events) + 1 - table.ndim) + table.shape)]
