"""Finds what to draw in a posterior, a bank, a world, a mapping of columns or a DataFrame."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from foerster_async.data.bank import Bank
from foerster_async.data.frames import by_element
from foerster_async.errors import InvalidTypeError, InvalidValueError, UnknownNameError
from foerster_async.inference.posterior import Posterior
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
from foerster_async.parsing.containers import Frame, Series, columns_of, opened, without_labels
from foerster_async.parsing.labels import Orders, by_heading, by_site, is_default


def elements(
    draws: Any, what: str = "draws", single: bool = False, beside: Iterable[str] = ()
) -> dict[str, Array]:
    """A column for each element, by its label. With `single`, values have no axis of draws.

    The value of a stem is shared out among the elements `beside` which it is to be drawn.
    """
    columns = draws.columns if isinstance(draws, Bank) else columns_of(draws)
    if isinstance(draws, Posterior):  # with the sites that were observed, or a stem would lack them
        columns = {name: draws.without_absent(name, c) for name, c in draws.columns.items()}
    if not hasattr(columns, "items"):
        raise InvalidTypeError(
            f"{what} must be a posterior, a bank, a mapping by name or a DataFrame, not "
            f"{type(draws).__name__}."
        )
    names, arrays = NameIndex(map(from_heading, beside)), {}
    for key, value in columns.items():
        name = names.find(key) or as_key(key)
        for site, part in _shared_out(names, name, value, single).items():
            arrays[site] = np.asanyarray(without_labels(part))[None if single else ...]
            if not arrays[site].ndim or not len(arrays[site]):
                raise InvalidValueError(f"{what} of {name!r} must have a row for each draw.")
    return by_element(arrays)


def _shared_out(names: NameIndex, name: Name, value: Any, single: bool) -> dict[Name, Any]:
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


def in_order(found: Mapping[str, Array], name: Name, value: Any) -> list[Any]:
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
        if not (members := _members(found, as_name(name))):
            raise UnknownNameError(f"There are no draws of {name!r}. {suggest(name, found)}")
        picked |= members
    if not picked:
        raise InvalidValueError("There is nothing to draw. Name at least one site.")
    return picked


def unknowns(draws: Any) -> dict[str, Array]:
    """What is shown when nothing is named: a posterior's targets, or all that varies."""
    found = elements(draws)
    if isinstance(draws, Posterior) and (targets := draws.targets or draws.problem.targets):
        return chosen(found, list(targets))
    return {name: c for name, c in found.items() if (c != c[:1]).any()} or found


def numbers(column: Array) -> Array:
    """Floats, with NaN for gaps."""
    return np.ma.filled(np.ma.asarray(column).astype(float), np.nan)


def is_numeric(column: Array) -> bool:
    return column.dtype.kind in "iuf"


def _members(found: Mapping[str, Array], name: Name) -> dict[str, Array]:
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
    return all(isinstance(name, str | tuple) and _members(found, name) for name in names)
