"""What the joint density does with each site of a simulator, for one pattern of observations."""

import dataclasses
import functools
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from foerster_async.compiler.interpreter import Site
from foerster_async.density.censoring import Censoring
from foerster_async.density.transforms import Transform, coordinate_shape
from foerster_async.model.names import Name
from foerster_async.model.supports import Array


@dataclass(frozen=True, eq=False)
class Role:
    """One site's part in the density. Each mask has the site's shape."""

    site: Site
    exists: Array
    """The elements that are not padding for the absent members of a plate."""
    seen: Array
    """The elements whose values were observed."""
    free: Array
    """The elements that are unknowns."""
    censored: Array
    """The elements of which only an interval was observed."""
    event_axes: int
    has_children: bool
    """Some observed value depends on it."""
    observed: bool
    """It has a term for data. So has an unobserved site in a loop whose other sites are seen."""
    whole: bool
    """Every element is seen, or else every one is free."""
    transform: Transform | None = None
    """None if that depends on the row's distribution."""
    direct: bool = False
    """Its unknowns are scored like data, and its distribution plays no part in their coordinates.
    That is so for the gaps in a vector, and for censored elements that are sampled."""
    censoring: Censoring | None = None
    columns: Array | None = None
    """For each number that the transform takes, its coordinate, or 0 if it has none."""

    @functools.cached_property
    def placed(self) -> Array:
        """In the shape of `columns`, which numbers have a coordinate."""
        axes = len(self.site.shape) - self.event_axes
        own = coordinate_shape(self.transform, self.site.shape[axes:])
        shape = (self.site.noise_shape or ()) if own is None else self.site.shape[:axes] + own
        if self.direct or shape == self.site.shape:
            return self.free
        return np.broadcast_to(with_axes_to(self.events(self.free), len(shape)), shape)

    @functools.cached_property
    def all_seen(self) -> bool:
        """Whether every element that exists was observed."""
        return bool((self.seen == self.exists).all())

    @functools.cached_property
    def all_free(self) -> bool:
        """Whether every element that exists is an unknown."""
        return bool((self.free == self.exists).all())

    def events(self, mask: Array) -> Array:
        """For each draw of the distribution, whether `mask` holds for any of its elements."""
        return np.asarray(mask.any(tuple(range(-self.event_axes, 0)))) if self.event_axes else mask

    def of_part(self, site: Site, part: tuple[slice, ...]) -> "Role":
        """The role of one step of a scan, which an interpreter is given as `site`."""
        return dataclasses.replace(
            self,
            site=site,
            exists=self.exists[part],
            seen=self.seen[part],
            free=self.free[part],
            censored=self.censored[part],
            columns=None if self.columns is None else self.columns[part],
        )


@dataclass(frozen=True, eq=False)
class Unknowns:
    """The roles of all the sites that an observation bears on."""

    roles: Mapping[int, Role]
    """By site index, in program order."""
    inputs: frozenset[int]
    """Observed sites with no density and no unknown parent. All is conditional on them."""
    guards: Mapping[int, Array]
    """The guards that only these sites bear on, each with the members in which it counts."""
    size: int
    """The number of coordinates."""
    labels: frozenset[int]
    """The sites whose unknowns are a few labels."""
    members: Mapping[Name, Array]
    """For each plate that has absent members, which ones exist."""

    def exists(self, site: Site) -> Array:
        return existing_members(self.members, site)

    @functools.cached_property
    def recentred(self) -> Array:
        """For each coordinate, whether it has a centring."""
        found = np.zeros(self.size, bool)
        for role in self.roles.values():
            if role.transform is Transform.RECENTRED and role.columns is not None:
                found[role.columns[role.placed]] = True
        return found

    @functools.cached_property
    def structure(self) -> Hashable:
        """Equal for observations that differ only in their data, and in gaps that need no draws."""
        roles = tuple(
            (
                (index, role.site.shape, role.observed, role.whole, role.direct),
                (role.transform, role.censoring, role.free.any() and role.free.tobytes()),
            )
            for index, role in self.roles.items()
        )
        return roles, self.inputs, tuple(self.guards)

    def without_labels(self) -> "Unknowns":
        """With no coordinates for labels, which are summed out."""
        roles, size = numbered(self.roles, self.labels)
        return dataclasses.replace(self, roles=roles, size=size)


def numbered(roles: Mapping[int, Role], skipped: Collection[int]) -> tuple[dict[int, Role], int]:
    """The roles with a coordinate for each unknown outside the `skipped` sites; and how many."""
    found, size = dict(roles), 0
    for index, role in roles.items():
        if role.free.any():
            columns = None
            if index not in skipped:
                columns = np.zeros(role.placed.shape, int)
                columns[role.placed] = np.arange(size, size := size + int(role.placed.sum()))
            found[index] = dataclasses.replace(role, columns=columns)
    return found, size


def existing_members(members: Mapping[Name, Array], site: Site) -> Array:
    """Which of a site's members exist, with the axes of its plates; or just True."""
    for axis in reversed(site.plates):
        if axis.name in members:
            found = with_axes_to(members[axis.name], len(site.plates))
            return np.broadcast_to(found, site.lengths)
    return np.asarray(True)


def with_axes_to(array: Array, count: int) -> Array:
    """With trailing axes of length one, so that it has `count` axes."""
    return array.reshape(array.shape + (1,) * (count - array.ndim))
