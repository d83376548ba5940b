"""Finds what to draw in a posterior, a bank, a world, a mapping of columns or a DataFrame."""

from collections.abc import Mapping
from typing import Any, Protocol, TypeGuard

import numpy as np

from foerster_async.data.frames import by_element
from foerster_async.data.members import Members
from foerster_async.errors import InvalidTypeError, InvalidValueError, UnknownNameError
from foerster_async.inference.posterior import Posterior
from foerster_async.model import supports
from foerster_async.model.names import (
    Name,
    NameIndex,
    Names,
    as_key,
    as_name,
    from_heading,
    label,
    parts,
    suggest,
)
from foerster_async.model.supports import Array
from foerster_async.parsing.containers import (
    Frame,
    Series,
    columns_of,
    is_container,
    opened,
    without_labels,
)
from foerster_async.parsing.labels import Orders, by_heading, by_site, is_default


class WithMembers(Protocol):
    """A result whose columns follow the groups and labels of an observation."""

    @property
    def columns(self) -> Mapping[Name, Array]: ...
    @property
    def members(self) -> Members: ...


def members_of(draws: object) -> Members | None:
    members = getattr(draws, "members", None)
    return members if isinstance(members, Members) else None


def has_members(draws: object) -> TypeGuard[WithMembers]:
    return members_of(draws) is not None


def elements(draws: Any, what: str = "draws", beside: object = None) -> dict[str, Array]:
    """A column for each element, by its heading. A list stands for its length.

    Plain arrays take the names and labels of the draws `beside` which they are to be shown. Where
    `what` is the "truth", they have no axis of draws.
    """
    if (members := members_of(draws)) is not None:  # observed sites too, or a stem would lack them
        return by_element({n: _lengths(members, n, c) for n, c in draws.columns.items()}, members)
    columns, single = columns_of(draws), what == "truth"
    if not hasattr(columns, "items"):
        raise InvalidTypeError(
            f"{what} must be a posterior, a bank, a mapping by name or a DataFrame, not "
            f"{type(draws).__name__}."
        )
    members = members_of(beside)
    names = NameIndex(() if beside is None else map(from_heading, elements(beside)))
    arrays: dict[Name, Array] = {}
    labelled: dict[Name, Array] = {}
    for key, value in columns.items():
        name = names.find(key) or as_key(key)
        by_position = members and members.plates_of(name) and not is_container(type(value))
        parts_of = {name: value} if by_position else _shared_out(names, name, value, single)
        for site, part in parts_of.items():
            array = np.asanyarray(without_labels(part))[None if single else ...]
            if not array.ndim or not len(array):
                raise InvalidValueError(f"{what} of {name!r} must have a row for each draw.")
            (labelled if by_position else arrays)[site] = array
    for name, array in labelled.items():
        lengths = members.exists(name).shape if members else ()
        if array.ndim <= len(lengths) or any(map(int.__lt__, array.shape[1:], lengths)):
            raise InvalidValueError(f"{what} of {name!r} needs a value for each of its members.")
    return by_element(arrays) | by_element(labelled, members)


def _lengths(members: Members, name: Name, column: Array) -> Array:
    variable = members.problem.schema.get(name)
    if variable and isinstance(variable.support, supports.Sequence):
        return variable.support.lengths(np.ma.getdata(column))
    return column


def angles(draws: object) -> list[str]:
    """The headings of the sites that are angles."""
    members = members_of(draws)
    schema = members.problem.schema if members else {}
    return [label(n) for n, v in schema.items() if isinstance(v.support, supports.Circular)]


def _shared_out(names: NameIndex, name: Name, value: object, single: bool) -> dict[Name, Any]:
    if not names.is_stem(name):
        return {name: value}
    if single:
        return by_site(names, name, value)
    if isinstance(frame := opened(value), Frame):
        return dict(by_heading(names, name, frame))
    array = np.asanyarray(without_labels(value))
    members = names.members(name, "")
    if array[:1].size != len(members):
        return {name: array}
    return dict(zip(members, array.reshape(len(array), -1).T, strict=True))


def in_order(found: Mapping[str, Array], name: Name, value: object) -> list[Any]:
    """One value for each element of a series, from a list or by the labels of a pandas series."""
    sites = [from_heading(heading) for heading in found]
    names, stem = NameIndex(sites), from_heading(label(name))
    series = opened(value)
    if isinstance(series, Series) and names.is_stem(stem) and not is_default(series.index):
        labels = series.index.tolist()
        # An array is numbered from zero, and takes a series of any labels in their order.
        if any(names.under(stem, each) is None for each in labels) and _is_array(stem, sites):
            return list(without_labels(Orders().values(name, series)))
        given = by_site(names, stem, series)
        return [given.get(site) for site in sites]
    return list(without_labels(series))


def _is_array(stem: Name, sites: list[Name]) -> bool:
    return sites == [(*parts(stem), place) for place in range(len(sites))]


def chosen(found: Mapping[str, Array], names: Names) -> dict[str, Array]:
    """The elements of some sites, stems or elements, in the order of the names."""
    one = isinstance(names, str) or (isinstance(names, tuple) and not _all_names(names, found))
    listed: Any = [names] if one else names
    picked: dict[str, Array] = {}
    for name in listed:
        if not (members := elements_under(found, as_name(name))):
            raise UnknownNameError(f"There are no draws of {name!r}. {suggest(name, found)}")
        picked |= members
    if not picked:
        raise InvalidValueError("There is nothing to draw. Name at least one site.")
    return picked


def unknowns(draws: object) -> dict[str, Array]:
    """What is shown when nothing is named: a posterior's targets, or all that varies."""
    found = elements(draws)
    if isinstance(draws, Posterior) and (targets := draws.targets or draws.problem.targets):
        return chosen(found, list(targets))
    return {name: c for name, c in found.items() if np.ma.any(c != c[:1])} or found


def numbers(column: Array) -> Array:
    """Floats, with NaN for gaps."""
    return np.ma.filled(np.ma.asarray(column).astype(float), np.nan)


def is_numeric(column: Array) -> bool:
    return column.dtype.kind in "iuf"


def elements_under(found: Mapping[str, Array], name: Name) -> dict[str, Array]:
    """The elements of one site, stem or element, which may be none."""
    whole = label(name)
    stem = whole[:-1] + "," if whole.endswith("]") else whole + "["
    members = [n for n in found if n == whole or n.startswith((stem, whole + "["))]
    # A table's columns, like a simulator's sites, may come in any order.
    names, head = NameIndex(map(from_heading, members)), from_heading(whole)
    if names.is_stem(head):
        place = {site: position for position, site in enumerate(names.members(head, ""))}
        members.sort(key=lambda member: place.get(from_heading(member), 0))
    return {member: found[member] for member in members}


def _all_names(names: tuple[Any, ...], found: Mapping[str, Array]) -> bool:
    return all(isinstance(name, str | tuple) and elements_under(found, name) for name in names)
