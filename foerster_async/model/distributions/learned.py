"""The distribution that stands in for a site with no density, once it has been learned."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from foerster_async.model.distributions.base import Differentiable, plain
from foerster_async.model.distributions.conditional import Coded, Conditional, Weights
from foerster_async.model.distributions.namespaces import Namespace, arrays
from foerster_async.model.supports import Array, Count, Finite, Real, Shape, Support

MANY_TRIALS = 1000
"""JAX scores more trials than this in single precision if they lie in groups, which is several
times as quick. Such a model is sampled by its gradient, so it needs no finite differences."""


class Learned(Differentiable):
    """Each element of a draw has a network, which reads the inputs and the elements before it.

    Args:
        conditionals: For each element, a `Conditional` as plain data.
        weights: For each element, its network's.
        shape: That of one draw.
        values: The labels, if a draw is one. The networks know each by its position.
        whole: Whether a draw is of whole numbers.
        input_shapes: The shape of each input, for one draw.
        inputs: By the names that `input_name` gives.
    """

    def __init__(
        self,
        conditionals: Sequence[Sequence[Any]],
        weights: Sequence[Weights],
        shape: Shape,
        values: Sequence[Any] | None,
        whole: bool,
        input_shapes: Sequence[Shape],
        **inputs: Any,
    ) -> None:
        self.conditionals = tuple(map(Conditional.from_plain, conditionals))
        self.weights, self.shape, self.whole = tuple(weights), tuple(shape), whole
        self.values = None if values is None else tuple(values)
        self.input_shapes = tuple(map(tuple, input_shapes))
        axes = {input_name(i): len(each) for i, each in enumerate(self.input_shapes)}
        vars(self).update({name: inputs[name] for name in axes}, parameters=axes)

    @property
    def options(self) -> Mapping[str, Any]:
        own = {name: vars(self)[name] for name in ("weights", "shape", "values", "whole")}
        conditionals = tuple(each.plain() for each in self.conditionals)
        return own | {"conditionals": conditionals, "input_shapes": self.input_shapes}

    @property
    def event_shape(self) -> Shape:
        return self.shape

    @property
    def noise_shape(self) -> Shape:
        return (*self.shape, 3)

    def support(self, shape: Shape) -> Support:
        if self.values is not None:
            return Finite(self.values, shape)
        return Count(shape, signed=True) if self.whole else Real(shape)

    def valid(self, xp: Namespace = arrays) -> Any:
        return True

    @np.errstate(all="ignore")
    def log_prob(self, value: Any) -> Any:
        if self.values is not None:
            value = Finite(self.values).codes(np.asarray(value))
        return super().log_prob(value)

    def log_density(self, xp: Namespace, value: Array) -> tuple[Array, Array]:
        numbers = list(_numbers(xp, value, self.shape))
        columns = _with_equal_axes([*self._columns(xp), *numbers])
        *trials, _ = np.broadcast_shapes((1,), *(column.shape for column in columns))
        single = xp is not arrays and len(trials) > 1 and math.prod(trials) > MANY_TRIALS
        dtype = np.float32 if single else np.float64
        total: Any = 0.0
        for conditional, weights in zip(self.conditionals, self.weights, strict=True):
            read, own = columns[: len(conditional.inputs)], columns[len(conditional.inputs)]
            parameters = conditional.parameters_for(xp, weights, read, dtype)
            coded = Coded(*(xp.asarray(part, dtype) for part in conditional.coded(xp, own, read)))
            # The usual namespace of JAX works in double precision.
            scorer = coded.low.__array_namespace__() if single else xp
            total += conditional.log_density(scorer, parameters, coded).astype(float)
        return total, np.array(True)

    @np.errstate(all="ignore")
    def push(self, noise: Any) -> Any:
        noise = np.asarray(noise)
        batch = noise.shape[: noise.ndim - len(self.noise_shape)]
        *columns, _ = _with_equal_axes([*self._columns(arrays), np.empty(batch, bool)])
        first, noise = len(columns), np.moveaxis(noise.reshape(*batch, -1, 3), (-2, -1), (0, 1))
        for conditional, weights, own in zip(self.conditionals, self.weights, noise, strict=True):
            parameters = conditional.parameters_for(arrays, weights, columns)
            columns.append(conditional.draw(parameters, columns, own))
        drawn = np.stack(columns[first:], -1).reshape(columns[-1].shape + self.shape)
        if self.values is not None:
            return plain(Finite(self.values).labels[drawn.astype(int)])
        return plain(drawn.astype(np.int64) if self.whole else drawn)

    def _columns(self, xp: Namespace) -> Iterator[Array]:
        """An input from a branch that was not taken may be anything, and then counts as zero."""
        for name, shape in zip(self.parameters, self.input_shapes, strict=True):
            for number in _numbers(xp, getattr(self, name), shape):
                yield xp.where(xp.isfinite(number), number, 0.0)

    def __repr__(self) -> str:
        return "a learned distribution"


def input_name(position: int) -> str:
    return f"input_{position}"


def _numbers(xp: Namespace, value: Any, shape: Shape) -> Iterator[Array]:
    """Each element of the last axes, which have this shape."""
    value = xp.asarray(value, float)
    flat = value.reshape(*value.shape[: value.ndim - len(shape)], math.prod(shape))
    return (flat[..., i] for i in range(flat.shape[-1]))


def _with_equal_axes(columns: Sequence[Array]) -> list[Array]:
    axes = max(column.ndim for column in columns)
    return [column.reshape((1,) * (axes - column.ndim) + column.shape) for column in columns]
