"""What an intervention does to one site."""

import dataclasses
import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.density.roles import with_axes_to
from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Shape
from foerster_async.simulation.replay import as_column

DO, POLICY, SHIFT, REPLACE = "do", "policy", "shift", "replace"


@dataclass(frozen=True)
class SiteType:
    """The shape and the type of a site's factual values."""

    name: Name
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def numeric(self) -> bool:
        return self.dtype.kind in "biuf"

    def conform(self, value: Any, rows: Shape = ()) -> Any:
        """A new value, or `rows` of them, in the site's shape, and in its type where it fits."""
        if not self.shape and not rows:
            if self.dtype.kind == "f" and type(value) is float and math.isfinite(value):
                return value
            if not self.numeric and value is not None:
                return value.item() if getattr(value, "shape", None) == () else value
        array = np.asarray(value)
        array = self.broadcast(self._numbers(array, value) if self.numeric else array, rows)
        return array if array.ndim else array.item()

    def broadcast(self, array: Array, rows: Shape = ()) -> Array:
        own = array.shape[len(rows) :]
        if not broadcasts(own, self.shape):
            raise InvalidValueError(
                f"The intervention on {self.name!r} has the shape {own}, and the site has "
                f"{self.shape}. For a value that differs by draw, give fa.do a function."
            )
        array = array.reshape(array.shape[: len(rows)] + (1,) * (len(self.shape) - len(own)) + own)
        return np.broadcast_to(array, rows + self.shape)

    def _numbers(self, array: Array, value: object) -> Array:
        if array.dtype.kind == "O" and all(isinstance(v, numbers.Real) for v in array.flat):
            array = array.astype(float)
        if array.dtype.kind not in "biuf":
            raise InvalidTypeError(f"{self.name!r} holds numbers, and cannot be set to {value!r}.")
        if not np.isfinite(array).all():
            raise InvalidValueError(f"{self.name!r} must be set to finite numbers, not {value!r}.")
        with np.errstate(all="ignore"):
            cast = array.astype(np.float64 if self.dtype.kind == "f" else self.dtype, copy=False)
        return cast if self.dtype.kind == "f" or np.array_equal(cast, array) else array


@dataclass(frozen=True)
class Change:
    """An intervention on one site."""

    site: SiteType
    kind: str
    value: Any
    """A value or an amount in the site's shape, or a policy, or a distribution."""
    where: Array | None = None
    """The elements that it changes, if it leaves some to the site's mechanism."""

    @property
    def needs_mechanism(self) -> bool:
        return self.kind == SHIFT or self.where is not None

    def confined(self, members: Array | None) -> "Change":
        """The change to only some members of the site's plates."""
        if members is None:
            return self
        where = self.site.broadcast(with_axes_to(members, len(self.site.shape)))
        return dataclasses.replace(self, where=where if self.where is None else where & self.where)

    def in_part(self, part: tuple[slice, ...], shape: Shape) -> "Change":
        """The change to one step of a scan, which has this shape."""
        return Change(
            dataclasses.replace(self.site, shape=shape),
            self.kind,
            self.value[part] if self.kind in (DO, SHIFT) else self.value,
            None if self.where is None else self.where[part],
        )

    def apply(self, usual: Any, new: Any, rows: Shape = ()) -> Any:
        """The site's value, from its mechanism's and that of a policy or a new distribution."""
        site = self.site
        if self.kind == DO and self.where is None:
            if not rows:
                return self.value
            return np.broadcast_to(as_column([self.value], not site.shape), rows + site.shape)
        if self.kind == SHIFT:
            new = usual + self.value
        elif self.kind == DO:
            new = self.value
        elif self.where is not None:
            new = site.broadcast(np.asarray(new), rows)
        return site.conform(new if self.where is None else np.where(self.where, new, usual), rows)

    def require_noise(self, noise_shape: Shape | None) -> None:
        """Refuse a new distribution that the site's noise cannot drive."""
        name, shape, new = self.site.name, self.site.shape, self.value
        if noise_shape is None:
            raise InvalidValueError(
                f"{name!r} is deterministic or given, so it has no noise to drive {new!r}. Use "
                "fa.do or fa.shift, or make it a random site."
            )
        batch = shape[: len(shape) - len(new.event_shape)]
        fitting = batch + new.event_shape == shape and batch + new.noise_shape == noise_shape
        if not fitting or not broadcasts(new.batch_shape, batch):
            raise InvalidValueError(
                f"{new!r} cannot replace the mechanism of {name!r}, which has the shape {shape} "
                f"and noise of shape {noise_shape}. Give a distribution that matches both."
            )


def broadcasts(shape: Shape, target: Shape) -> bool:
    sizes = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, goal) for size, goal in sizes)
