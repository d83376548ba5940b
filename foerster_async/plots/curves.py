"""The series in a site that lies in plates, with one curve for each group."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.data.members import Members
from foerster_async.density.roles import with_axes_to
from foerster_async.errors import InvalidValueError, UnknownNameError
from foerster_async.model.names import Name, label, parts, suggest
from foerster_async.model.supports import Array
from foerster_async.parsing.containers import without_labels
from foerster_async.plots.columns import WithMembers, has_members, numbers


@dataclass(frozen=True)
class Curve:
    """One panel: draws of (draws, points) at `x`, and the points that were observed."""

    title: str
    x: Array
    draws: Array
    observed_x: Array
    observed: Array


def is_name(given: object) -> bool:
    return isinstance(given, str) or (isinstance(given, tuple) and isinstance(given[0], str))


def site_named(members: Members, name: Any) -> Name:
    """A site by its name or its heading, or by the last part of its name if that is enough."""
    problem = members.problem
    if (whole := problem.names.find(name)) is not None:
        return whole
    found = [site for site in problem.plates_of if parts(site)[-1] == name]
    if len(found) != 1:
        raise UnknownNameError(f"There is no site {name!r}. {suggest(name, problem.schema)}")
    return found[0]


class Curves:
    """Splits the site `name` of a result into series.

    A series runs along the site's innermost plate. For an array in a single `repeat`, such as each
    subject's curve on a grid, it runs along the array's last axis.
    """

    def __init__(self, result: WithMembers, name: Name) -> None:
        self._result, self._members, self._name = result, result.members, name
        self._plates = self._members.plates_of(name)
        self._draws = self._members.cut(name, result.columns[name])
        self._shape = self._draws.shape[1:]
        along_plate = len(self._plates) > 1 or self._plates[0].ordered
        self._axis = len(self._plates) - 1 if along_plate else len(self._shape) - 1

    @property
    def single(self) -> bool:
        return len(self._shape) == 1

    def each(self, x: object, observed: object, groups: Sequence[Any] | None) -> Iterator[Curve]:
        """The curves of the outermost members with the labels `groups`, or of all."""
        xs, points = self._positions(x), self._observed(observed)
        others = None
        if has_members(observed):  # its groups may have other points than these
            others = {c.title: c for c in Curves(observed, self._name).each(x, None, None)}
        for title, at in self._series(groups):
            draws, seen = numbers(self._draws[(slice(None), *at)]), (xs[at], points[at])
            if others is not None:
                other = others.get(title)
                seen = (other.observed_x, other.observed) if other else (xs[at][:0], points[at][:0])
            yield Curve(title, _typed(xs[at]), draws, _typed(seen[0]), seen[1])

    def _series(self, groups: Sequence[Any] | None) -> Iterator[tuple[str, tuple[Any, ...]]]:
        """Each series' title, and its index in one draw."""
        members, axis = self._members, self._axis
        exists = _widened(members.exists(self._name), self._shape)
        labels = [members.label_array(plate) for plate in self._plates]
        wanted = self._chosen(groups)
        for rest in np.ndindex(self._shape[:axis] + self._shape[axis + 1 :]):
            count = int(exists[(*rest[:axis], slice(None), *rest[axis:])].sum())
            if count and (wanted is None or rest[0] in wanted):
                outer = self._plates[:axis]
                words = [
                    f"{parts(plate.name)[-1]} {labels[depth][rest[: depth + 1]]}"
                    for depth, plate in enumerate(outer)
                ]
                element = rest[len(outer) :]
                words += [label((parts(self._name)[-1], *element))] * bool(element)
                yield ", ".join(words), (*rest[:axis], slice(count), *rest[axis:])

    def _chosen(self, groups: Sequence[Any] | None) -> set[int] | None:
        if groups is None:
            return None
        known = list(map(str, self._members.labels[self._plates[0].name])) if self._axis else []
        listed = [groups] if isinstance(groups, str) or not np.iterable(groups) else groups
        if unknown := [each for each in listed if str(each) not in known]:
            raise UnknownNameError(
                f"{self._name!r} has no group {unknown[0]!r}. Its groups are {known[:12]}."
            )
        return {known.index(str(each)) for each in listed}

    def _positions(self, x: object) -> Array:
        if x is None and self._axis < len(self._plates):
            return _widened(self._members.label_array(self._plates[self._axis]), self._shape)
        if x is None:
            return np.broadcast_to(np.arange(self._shape[-1]), self._shape)
        if not is_name(x):
            return self._of_array(x, "x")
        site = site_named(self._members, x)
        column = self._result.columns.get(site, self._members.table.values.get(site))
        if column is None:
            raise InvalidValueError(
                f"There are no values of {site!r} to use as x. Name it in targets=."
            )
        column = self._members.without_absent(site, column)
        if np.ma.any(column != column[:1]):
            raise InvalidValueError(f"{site!r} varies between draws, so it cannot be x.")
        return self._of_site(np.ma.getdata(column)[0], site, "x")

    def _observed(self, observed: object) -> Array:
        if observed is not None and not is_name(observed) and not has_members(observed):
            return numbers(self._of_array(observed, "observed"))
        site = site_named(self._members, observed) if is_name(observed) else self._name
        table = self._members.table
        if site not in table.values:
            return np.full(self._shape, np.nan)
        values = np.where(table.present[site], table.values[site], np.nan)[0]
        return self._of_site(values, site, "observed")

    def _of_site(self, values: Array, site: Name, what: str) -> Array:
        if self._members.plates_of(site) == self._plates and values.ndim > self._axis:
            if values.shape == self._shape[: values.ndim]:
                return _widened(values, self._shape)
        elif values.shape == (self._shape[self._axis],):
            return self._of_array(values, what)
        raise InvalidValueError(
            f"{site!r} has no value for each point of {self._name!r}, so it cannot be {what}."
        )

    def _of_array(self, given: object, what: str) -> Array:
        """One value for each point, the same in all groups, or an array of the site's shape."""
        length = self._shape[self._axis]
        values = np.asanyarray(without_labels(given))
        if values.shape == (length,):
            trailing = (1,) * (len(self._shape) - self._axis - 1)
            return np.broadcast_to(values.reshape(length, *trailing), self._shape)
        if values.shape != self._shape:
            raise InvalidValueError(
                f"{self._name!r} has {length} elements along its series, and {what} has the shape "
                f"{values.shape}. Give one value for each, or the name of a site."
            )
        return values


def _widened(values: Array, shape: tuple[int, ...]) -> Array:
    """With trailing axes added, in `shape`."""
    return np.broadcast_to(with_axes_to(values, len(shape)), shape)


def _typed(values: Array) -> Array:
    """Labels as numbers, dates or texts, which matplotlib can place."""
    if values.dtype != object:
        return values
    items = values.tolist()
    dates = items and all(
        hasattr(item, "year") and not getattr(item, "tzinfo", 0) for item in items
    )
    return np.array(items, "datetime64[s]" if dates else None)
