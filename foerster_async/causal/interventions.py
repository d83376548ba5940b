"""`fa.do`, `fa.shift` and `fa.replace`, and how a world's interventions are read."""

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.causal.changes import DO, POLICY, REPLACE, SHIFT, Change, SiteType
from foerster_async.causal.groups import Groups
from foerster_async.data.values import as_array
from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.model.distributions import Distribution, as_distribution
from foerster_async.model.handlers import concrete
from foerster_async.model.names import Name, NameIndex, as_name
from foerster_async.model.supports import Array, Finite, Real, Shape
from foerster_async.parsing.containers import holds_containers, is_container, is_gap
from foerster_async.parsing.labels import by_site

At = Mapping[Name, object] | None


@dataclass(frozen=True, eq=False, repr=False)
class Intervention:
    """A change to one site, for `fa.worlds`. `fa.do`, `fa.shift` and `fa.replace` make one."""

    kind: str
    """One of `"do"`, `"policy"` (a `do` of a function), `"shift"` and `"replace"`."""
    value: Any
    """The value, function, amount or distribution that was given."""
    at: At = None
    """The groups or steps to which it is confined."""

    def __post_init__(self) -> None:
        if self.at is not None and not isinstance(self.at, Mapping):
            raise InvalidTypeError(
                "at= maps a repeat or a scan to some of its members, as in {'subject': ['Ann']} or "
                f"{{'day': slice(30, None)}}; got {self.at!r}."
            )

    def __repr__(self) -> str:
        at = f", at={self.at!r}" if self.at else ""
        return f"{DO if self.kind == POLICY else self.kind}({self.value!r}{at})"


def do(value: object, *, at: At = None) -> Intervention:
    """An intervention for `fa.worlds` that sets a site.

    Args:
        value: It broadcasts to the site's shape, and in an array `None` leaves that element to its
            mechanism. For a site in a `repeat`, a mapping or a series sets the groups that it
            names. A function is a policy: it is given one draw's earlier sites in this world, as a
            mapping, and gives the value.
        at: Confines it to some members of the site's `repeat` or `scan`: by label, as in
            `{"subject": ["Ann", "Bo"]}`, or by a slice of positions, as in
            `{"day": slice(30, None)}`.
    """
    if isinstance(value, Distribution) or hasattr(value, "rvs"):
        raise InvalidTypeError("do takes a value. For a distribution, write fa.replace(...).")
    if inspect.iscoroutinefunction(value) or inspect.isasyncgenfunction(value):
        raise InvalidTypeError("A policy is a plain function of the values so far, not async.")
    if value is None:
        raise InvalidTypeError("do(None) sets nothing. Give a value, or leave the site out.")
    return Intervention(POLICY if callable(value) else DO, value, at)


def shift(amount: object, *, at: At = None) -> Intervention:
    """An intervention for `fa.worlds` that adds to whatever a site's mechanism gives.

    Args:
        amount: A number, an array, or a mapping by the labels of groups.
        at: Confines it to some groups or steps, as for `do`.
    """
    if callable(amount) or amount is None:
        raise InvalidTypeError(f"shift takes a number or an array, not {amount!r}.")
    return Intervention(SHIFT, amount, at)


def replace(distribution: object, *, at: At = None) -> Intervention:
    """An intervention for `fa.worlds` that gives a site another distribution.

    Args:
        distribution: One of `fa.dist` or of SciPy, in the site's shape. The site's own noise drives
            it, so a single number keeps its quantile.
        at: Confines it to some groups or steps, as for `do`.
    """
    return Intervention(REPLACE, as_distribution(distribution), at)


def read_world(
    world: Hashable,
    interventions: object,
    names: NameIndex,
    type_of: Callable[[Name], SiteType],
    groups: Groups,
) -> dict[Name, Change]:
    """One world's interventions, site by site."""
    if not isinstance(interventions, Mapping):
        raise InvalidTypeError(
            f"The world {world!r} must map sites to interventions, not be {interventions!r}. Name "
            "each world: {'my world': {'z': fa.do(0.0)}}."
        )
    changes: dict[Name, Change] = {}
    for key, intervention in _by_site(interventions, names):
        key = key if key in names else groups.full_name(key)
        sites = [type_of(name) for name in names.members(key, f"The world {world!r}")]
        if not isinstance(intervention, Intervention):
            raise InvalidTypeError(
                f"The world {world!r} has {intervention!r} for {key!r}. Wrap it in fa.do, fa.shift "
                "or fa.replace."
            )
        grid = names.stacked_shape(as_name(key)) if names.is_stem(as_name(key)) else ()
        for change in _changes(as_name(key), intervention, sites, grid, groups):
            name = change.site.name
            if name in changes:
                raise InvalidValueError(f"The world {world!r} intervenes twice on {name!r}.")
            changes[name] = change.confined(groups.chosen(name, intervention.at or {}))
    return changes


def _by_site(interventions: Mapping[Any, Any], names: NameIndex) -> Iterator[tuple[Name, object]]:
    """A value with labels, given for a stem, is an intervention on each site that it names."""
    for key, intervention in interventions.items():
        value = intervention.value if isinstance(intervention, Intervention) else None
        if names.is_stem(key) and (is_container(type(value)) or holds_containers(value)):
            for site, part in by_site(names, key, value).items():
                if not is_gap(part):
                    yield site, dataclasses.replace(intervention, value=part)
        else:
            yield key, intervention


def _changes(
    key: Name, intervention: Intervention, sites: list[SiteType], grid: Shape, groups: Groups
) -> Iterator[Change]:
    """The change to each site that `key` stands for. `grid` is a stem's stacked shape."""
    kind, value, first = intervention.kind, intervention.value, sites[0]
    if kind == REPLACE:
        value = concrete(key, value)
        if not np.all(value.valid()):
            raise InvalidValueError(
                f"{key!r} is replaced by {value!r}, which needs {value.requirement}."
            )
    if kind == SHIFT and any(site.dtype.kind not in "iuf" for site in sites):
        raise InvalidTypeError(f"{key!r} holds labels or bools, which have no shift. Use fa.do.")
    if kind in (REPLACE, POLICY):
        yield from (Change(site, kind, value) for site in sites)
        return
    one_each = grid and np.ndim(np.array(value, object)) and not isinstance(value, tuple)
    if not first.numeric and not first.shape and not one_each:  # a label, perhaps a tuple
        yield from (Change(site, kind, site.conform(value)) for site in sites)
        return
    array, gaps = _read(key, value, first, groups)
    parts = [(array, gaps)] * len(sites)
    if grid and array.ndim > len(first.shape):
        stem = SiteType(key, grid + first.shape, array.dtype)
        flat = (stem.broadcast(each).reshape(-1, *first.shape) for each in (array, gaps))
        parts = list(zip(*flat, strict=True))
    for site, (part, left) in zip(sites, parts, strict=True):
        part = site.conform(np.where(left, 0, part) if site.numeric else part)
        if not left.all():
            where = site.broadcast(~left) if kind == DO and left.any() else None
            yield Change(site, kind, part, where)


def _read(key: Name, value: object, site: SiteType, groups: Groups) -> tuple[Array, Array]:
    """A value as an array, and where it has gaps. Groups that it does not name are gaps."""
    support = Real() if site.numeric else Finite([""])
    parts = list(groups.split(key, value))
    if parts and parts[0][0] == ():
        return as_array(key, value, support)
    array = np.zeros(site.shape, float if site.numeric else object)
    gaps = np.ones(site.shape, bool)
    for index, part in parts:
        member = dataclasses.replace(site, shape=gaps[index].shape)
        array[index], gaps[index] = (
            member.broadcast(each)[()] for each in as_array(key, part, support)
        )
    return array, gaps
