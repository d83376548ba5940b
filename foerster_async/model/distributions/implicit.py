"""Distributions that can draw but not score."""

from collections.abc import Callable
from typing import Any

import numpy as np

from foerster_async.errors import InvalidTypeError, SimulatorError
from foerster_async.model.distributions.base import Distribution
from foerster_async.model.supports import Finite, Real, Sequence, Shape, Support

_REAL = Real()


def generator_from(noise: Any) -> np.random.Generator:
    """A generator seeded by the bits of `noise`, so that equal noise gives equal draws."""
    return np.random.default_rng(np.ascontiguousarray(noise, "<f8").view("<u4"))


class Implicit(Distribution):
    """The distribution of whatever a function of your own draws.

    It has no density for exact answers, and no coupling for counterfactuals.

    Args:
        draw: A function that takes a NumPy generator and returns one value.
        support: The values that it can return, with their shape.
    """

    def __init__(
        self, draw: Callable[[np.random.Generator], Any], support: Support = _REAL
    ) -> None:
        if not callable(draw):
            raise InvalidTypeError(
                f"Implicit needs a function that draws, not {type(draw).__name__}. "
                "Write Implicit(lambda rng: ...)."
            )
        if not isinstance(support, Support):
            raise InvalidTypeError(
                f"Implicit needs a support such as fa.support.Positive(), not {support!r}."
            )
        self.draw = draw
        self._support = support

    @property
    def event_shape(self) -> Shape:
        return self._support.shape

    @property
    def noise_shape(self) -> Shape:
        return (2,)

    def support(self, shape: Shape) -> Support:
        return self._support.with_shape(shape)

    def push(self, noise: Any) -> Any:
        noise = np.asarray(noise, float)
        if noise.ndim == 1:
            return self._one(noise)
        draws = [self._one(row) for row in noise.reshape(-1, 2)]
        # Draws keep their own type, so that one outside the support is seen and not rounded.
        single_objects = self._support.dtype == object and not self.event_shape
        stacked = np.fromiter(draws, object, len(draws)) if single_objects else np.array(draws)
        return stacked.reshape(noise.shape[:-1] + self.event_shape)

    def __repr__(self) -> str:
        return f"Implicit({self.draw!r}, support={self._support!r})"

    def _one(self, noise: Any) -> Any:
        value = self.draw(generator_from(noise))
        if hasattr(value, "__await__"):
            getattr(value, "close", bool)()
            raise SimulatorError(
                "The draw of an Implicit cannot be async. Await it in the simulator, and name "
                "its result with `yield deterministic(name, value)`."
            )
        if isinstance(self._support, Sequence):
            value = self._support.padded(value, "the draw of an Implicit")
        if isinstance(self._support, Finite) and not self.event_shape:
            return value.item() if isinstance(value, np.generic) else value
        array = np.asarray(value, object if self._support.dtype == object else None)
        if array.shape != self.event_shape:
            raise SimulatorError(
                f"The draw of an Implicit has the shape {array.shape}, and its support has "
                f"{self.event_shape}. Give a support of that shape, such as "
                f"support=fa.support.Real({array.shape})."
            )
        return array if array.ndim else array.item()
