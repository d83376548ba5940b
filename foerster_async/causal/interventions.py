"""`fa.do`, `fa.shift` and `fa.replace`, and what each means at one site."""

import inspect
import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.data.values import as_array
from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.model.distributions import Distribution, as_distribution
from foerster_async.model.handlers import concrete
from foerster_async.model.names import Name, NameIndex, as_name
from foerster_async.model.supports import Array, Finite, Real, Shape
from foerster_async.parsing.containers import holds_containers, is_container, is_gap
from foerster_async.parsing.labels import by_site
from foerster_async.simulation.replay import as_column

DO, POLICY, SHIFT, REPLACE = "do", "policy", "shift", "replace"


@dataclass(frozen=True, eq=False, repr=False)
class Intervention:
    """A change to one site, for `fa.worlds`. `fa.do`, `fa.shift` and `fa.replace` make one."""

    kind: str
    """One of `"do"`, `"policy"` (a `do` of a function), `"shift"` and `"replace"`."""
    value: Any
    """The value, function, amount or distribution that was given."""

    def __repr__(self) -> str:
        return f"{DO if self.kind == POLICY else self.kind}({self.value!r})"


def do(value: Any) -> Intervention:
    """An intervention for `fa.worlds` that sets a site to a value.

    The value broadcasts to the site's shape, and in an array `None` leaves that element to its
    mechanism. A function is a policy: it is given one draw's earlier sites in this world, as a
    mapping, and gives the value.
    """
    if isinstance(value, Distribution) or hasattr(value, "rvs"):
        raise InvalidTypeError("do takes a value. For a distribution, write fa.replace(...).")
    if inspect.iscoroutinefunction(value) or inspect.isasyncgenfunction(value):
        raise InvalidTypeError("A policy is a plain function of the values so far, not async.")
    if value is None:
        raise InvalidTypeError("do(None) sets nothing. Give a value, or leave the site out.")
    return Intervention(POLICY if callable(value) else DO, value)


def shift(amount: Any) -> Intervention:
    """An intervention for `fa.worlds` that adds `amount` to whatever a site's mechanism gives."""
    if callable(amount) or amount is None:
        raise InvalidTypeError(f"shift takes a number or an array, not {amount!r}.")
    return Intervention(SHIFT, amount)


def replace(distribution: Any) -> Intervention:
    """An intervention for `fa.worlds` that gives a site another distribution.

    The site's own noise drives it, so a single number keeps its quantile. The shapes must match.
    """
    return Intervention(REPLACE, as_distribution(distribution))


@dataclass(frozen=True)
class Kind:
    """The shape and the type of a site's factual values."""

    name: Name
    shape: Shape
    dtype: np.dtype[Any]
    room: int | None = None
    """In a `repeat`, the trials that a run has. `shape` counts those that the facts have."""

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
        if self.numeric:
            array = self._numbers(array, value)
        own = array.shape[len(rows) :]
        if not _fits(own, self.shape):
            raise self.misfit(own)
        array = array.reshape(rows + (1,) * (len(self.shape) - len(own)) + own)
        array = np.broadcast_to(array, rows + self.shape)
        return array if array.ndim else array.item()

    def trimmed(self, value: Any, rows: Shape) -> Any:
        return value if self.room is None else value[*[slice(None)] * len(rows), : self.shape[0]]

    def padded(self, value: Any, rows: Shape) -> Any:
        """Absent trials copy the first, as they do in a posterior."""
        if self.room is None:
            return value
        trials = np.arange(self.room)
        return np.take(value, np.where(trials < self.shape[0], trials, 0), len(rows))

    def misfit(self, shape: Shape) -> InvalidValueError:
        return InvalidValueError(
            f"The intervention on {self.name!r} has the shape {shape}, and the site has "
            f"{self.shape}. For a value that differs by draw, give fa.do a function."
        )

    def _numbers(self, array: Array, value: Any) -> Array:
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
    """An intervention on one site. `gaps` are the elements that a `do` leaves alone."""

    site: Kind
    kind: str
    value: Any
    gaps: Array | None = None

    @property
    def needs_mechanism(self) -> bool:
        return self.kind == SHIFT or self.gaps is not None

    def apply(self, made: Any, rows: Shape = ()) -> Any:
        """The site's new value. `made` is that of its mechanism, policy or new distribution."""
        site = self.site
        if self.kind == DO and self.gaps is None:
            return site.padded(self._constant(rows) if rows else self.value, rows)
        if self.kind != POLICY:
            made = site.trimmed(made, rows)
        if self.kind == SHIFT:
            made = made + self.value
        elif self.gaps is not None:
            made = np.where(self.gaps, made, self.value)
        return site.padded(site.conform(made, rows), rows)

    def push(self, noise: Any, rows: Shape = ()) -> Any:
        """What the new distribution makes of the site's noise."""
        return self.site.padded(self.value.push(self.site.trimmed(noise, rows)), rows)

    def _constant(self, rows: Shape) -> Array:
        one = as_column([self.value], not self.site.shape)
        return np.broadcast_to(one, rows + self.site.shape)

    def require_noise(self, noise_shape: Shape | None) -> None:
        """Refuse a new distribution that the site's noise cannot drive."""
        name, shape, new = self.site.name, self.site.shape, self.value
        if noise_shape is None:
            raise InvalidValueError(
                f"{name!r} is deterministic, so it has no noise to drive {new!r}. Use fa.do or "
                "fa.shift, or make it a random site."
            )
        if self.site.room is not None:
            noise_shape = (shape[0], *noise_shape[1:])
        batch = shape[: len(shape) - len(new.event_shape)]
        fitting = batch + new.event_shape == shape and batch + new.noise_shape == noise_shape
        if not fitting or not _fits(new.batch_shape, batch):
            raise InvalidValueError(
                f"{new!r} cannot replace the mechanism of {name!r}, which has the shape {shape} "
                f"and noise of shape {noise_shape}. Give a distribution that matches both."
            )


def read_world(
    world: Any, given: Any, names: NameIndex, kind_of: Callable[[Name], Kind]
) -> dict[Name, Change]:
    """One world's interventions, site by site."""
    if not isinstance(given, Mapping):
        raise InvalidTypeError(
            f"The world {world!r} must map sites to interventions, not be {given!r}. Name each "
            "world: {'my world': {'z': fa.do(0.0)}}."
        )
    changes: dict[Name, Change] = {}
    for key, intervention in _by_label(given, names):
        members = [kind_of(name) for name in names.members(key, f"The world {world!r}")]
        if not isinstance(intervention, Intervention):
            raise InvalidTypeError(
                f"The world {world!r} has {intervention!r} for {key!r}. Wrap it in fa.do, fa.shift "
                "or fa.replace."
            )
        grid = names.stacked_shape(as_name(key)) if names.is_stem(as_name(key)) else ()
        for change in _spread(as_name(key), intervention, members, grid):
            if changes.setdefault(change.site.name, change) is not change:
                raise InvalidValueError(
                    f"The world {world!r} intervenes twice on {change.site.name!r}, through a stem."
                )
    return changes


def _by_label(given: Mapping[Any, Any], names: NameIndex) -> Iterator[tuple[Any, Any]]:
    """A value with labels, given for a stem, is an intervention on each site that it names."""
    for key, intervention in given.items():
        value = intervention.value if isinstance(intervention, Intervention) else None
        if names.is_stem(key) and (is_container(type(value)) or holds_containers(value)):
            for site, part in by_site(names, key, value).items():
                if not is_gap(part):
                    yield site, Intervention(intervention.kind, part)
        else:
            yield key, intervention


def _spread(key: Name, given: Intervention, sites: list[Kind], grid: Shape) -> list[Change]:
    """An array for a stem broadcasts to the stem's stacked sites."""
    kind, value = given.kind, given.value
    if kind == REPLACE:
        value = concrete(key, value)
        if not np.all(value.valid()):
            raise InvalidValueError(
                f"{key!r} is replaced by {value!r}, which needs {value.requirement}."
            )
    if kind == SHIFT and any(site.dtype.kind not in "iuf" for site in sites):
        raise InvalidTypeError(f"{key!r} holds labels or bools, which have no shift. Use fa.do.")
    if kind in (REPLACE, POLICY):
        return [Change(site, kind, value) for site in sites]
    single = not sites[0].numeric and not sites[0].shape
    if single and not (grid and np.ndim(np.array(value, object)) and not isinstance(value, tuple)):
        return [Change(site, kind, site.conform(value)) for site in sites]
    array, gaps = as_array(key, value, Real() if sites[0].numeric else Finite([""]))
    shares = [(array, gaps)] * len(sites)
    if grid and array.ndim > len(sites[0].shape):
        whole = Kind(key, grid + sites[0].shape, array.dtype)
        if not _fits(array.shape, whole.shape):
            raise whole.misfit(array.shape)
        flat = (np.broadcast_to(a, whole.shape).reshape(-1, *sites[0].shape) for a in (array, gaps))
        shares = list(zip(*flat, strict=True))
    changes = []
    for site, (share, left) in zip(sites, shares, strict=True):
        share = site.conform(np.where(left, 0, share) if site.numeric else share)
        if not left.all():
            changes.append(Change(site, kind, share, left if kind == DO and left.any() else None))
    return changes


def _fits(shape: Shape, target: Shape) -> bool:
    sizes = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, goal) for size, goal in sizes)
