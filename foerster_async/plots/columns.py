"""Finds what to draw in a posterior, a bank, a world, a mapping of columns or a DataFrame."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from foerster_async.errors import InvalidTypeError, InvalidValueError, UnknownNameError
from foerster_async.inference.posterior import Posterior
from foerster_async.model.names import Name, Names, as_name, label, suggest
from foerster_async.model.supports import Array
from foerster_async.simulation.bank import Bank
from foerster_async.simulation.frames import by_element


def elements(draws: Any, what: str = "draws", single: bool = False) -> dict[str, Array]:
    """A column for each element, by its label. With `single`, values have no axis of draws."""
    columns = draws.columns if isinstance(draws, Bank) else draws
    if isinstance(draws, Posterior):  # with the sites that were observed, or a stem would lack them
        columns = {name: draws.without_absent(name, c) for name, c in draws.columns.items()}
    if not hasattr(columns, "items"):
        raise InvalidTypeError(
            f"{what} must be a posterior, a bank, a mapping by name or a DataFrame, not "
            f"{type(draws).__name__}."
        )
    arrays = {_name(name): np.asanyarray(column) for name, column in columns.items()}
    if single:
        arrays = {name: value[None] for name, value in arrays.items()}
    for name, column in arrays.items():
        if not column.ndim or not len(column):
            raise InvalidValueError(f"{what} of {name!r} must have a row for each draw.")
    return by_element(arrays)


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
    if isinstance(draws, Posterior) and (targets := draws.targets or draws.fitted.problem.targets):
        return chosen(found, list(targets))
    return {name: c for name, c in found.items() if (c != c[:1]).any()} or found


def numbers(column: Array) -> Array:
    """Floats, with NaN for gaps."""
    return np.ma.filled(np.ma.asarray(column).astype(float), np.nan)


def is_numeric(column: Array) -> bool:
    return column.dtype.kind in "iuf"


def _name(key: Any) -> Name:
    return as_name(key if isinstance(key, str | tuple) else str(key))


def _members(found: Mapping[str, Array], name: Name) -> dict[str, Array]:
    whole = label(name)
    stem = whole[:-1] + "," if whole.endswith("]") else whole + "["
    return {n: c for n, c in found.items() if n == whole or n.startswith((stem, whole + "["))}


def _all_names(names: tuple[Any, ...], found: Mapping[str, Array]) -> bool:
    return all(isinstance(name, str | tuple) and _members(found, name) for name in names)
