"""Which site, stem, plate or element a key of an observation stands for."""

import functools
import re
from collections.abc import Collection, Mapping
from typing import Any

from foerster_async.errors import InvalidValueError, UnknownNameError
from foerster_async.model.names import (
    Name,
    NameIndex,
    as_key,
    as_name,
    from_heading,
    label,
    parts,
    suggest,
    without_indices,
)
from foerster_async.model.supports import Shape
from foerster_async.parsing.sites import Place, Sites


class Headings:
    """Resolves the keys of one input. `where` names that input in errors.

    Keys that name one of the `ignored` sites are skipped. `aliases` are further headings.
    """

    def __init__(
        self,
        sites: Sites,
        where: str,
        ignored: Collection[Name] = (),
        aliases: Mapping[str, Place] | None = None,
    ) -> None:
        self.where = where
        self.unused: dict[Name, None] = {}
        """The keys that name nothing, and were taken for columns that are not data."""
        self._sites = sites
        self._ignored = ignored
        self._found: dict[Any, Place | None] = dict((aliases or {}).items())

    def find(self, key: object) -> Place | None:
        """A site in a plate may go by the end of its name, unless another ends in the same way."""
        if key not in self._found:
            name = as_key(key)
            places = self._places(name)
            place = places[0] if len(places) == 1 else None
            if place is None and isinstance(name, tuple) and name[-1] == "":
                place = self.find(name[:-1])  # pandas pads the keys of a MultiIndex so
            self._found[key] = place
        return self._found[key]

    def resolve(
        self,
        key: object,
        optional: bool = False,
        otherwise: str = "If it is not data, leave it out.",
    ) -> Place | None:
        """As `find`, but an unknown key is an error, unless it is to be skipped or `optional`."""
        if (place := self.find(key)) is not None or self._sites.partial:
            return place
        name, sites = as_key(key), self._sites
        if found := [site for site, _ in self._places(name)]:
            raise InvalidValueError(f"{name!r} may be any of {found}. Give its whole name.")
        for head, element in [(name, ()), *without_indices(label(name))]:
            if self._ignored and _is_among(head, self._ignored):
                return None
            for site in self._names(head) if element else ():
                if support := sites.support_of(site):
                    whole = sites.names.find(head) == site
                    shape = support.shape if whole else sites.shape((site, None))
                    raise self._no_such_element(name, head, site, shape or ())
            if any(label(head) in (label(h), label(parts(h)[:1])) for h in sites.hidden):
                raise InvalidValueError(
                    f"{name!r} is hidden, so the model knows nothing of it. Leave it out, or take "
                    "it out of hidden= and train again."
                )
        if optional:
            self.unused[name] = None
            return None
        offer = suggest(name, [*sites.names.everything(), *self._endings])
        raise UnknownNameError(
            f"{self.where} has the unknown name {name!r}. {_repair_for(key, offer, otherwise)}"
        )

    def require_any(self, headings: list[Any]) -> None:
        """A table with no known heading was probably read from the wrong line."""
        if headings and not any(map(self.find, headings)):
            self.resolve(
                headings[0],
                otherwise="None of the headings is known. If the file has lines above its "
                "headings, read it with skiprows=. If it has no headings, name its columns.",
            )

    def _no_such_element(self, key: Name, head: Name, site: Name, shape: Shape) -> Exception:
        first, last = (label((*parts(site), *e)) for e in _corners(shape))
        if self._sites.names.find(head) != site:
            first, last = (label((*parts(head), *e)) for e in _corners(shape))
        repair = f"Its elements are counted from zero, {first!r} to {last!r}."
        return UnknownNameError(
            f"{self.where} has {key!r}, and {site!r} has the shape {shape}. "
            + (repair if shape else f"Its heading is {first!r}.")
        )

    def _places(self, key: Name) -> list[Place]:
        """Everything that a key may stand for."""
        sites = self._sites
        if names := self._names(key):
            return [(name, None) for name in names]
        plate, rest = self._within_plate(key)
        for head, element in without_indices(label(rest)):
            places: list[Place] = []
            for site in self._names((*parts(plate), head) if plate else head):
                if support := sites.support_of(site):
                    shapes = support.shape, sites.shape((site, None)) or ()
                    places += [(site, element)] * any(_holds(s, element) for s in shapes)
                elif not sites.names.is_stem(site):
                    places.append((site, element))  # it is derived, and so of no known shape
            if places:
                return places
        if plate and (whole := self._places(label(key))):  # such as ("trial", "x", 3)
            return whole
        return []

    def _names(self, key: Name) -> list[Name]:
        """The sites, stems or plates that a key may name. What lies in its own plate is nearest."""
        names = self._sites.names
        if (whole := names.find(key)) is not None:
            return [whole]
        if not self._sites.site_axes:
            return []
        plate, rest = self._within_plate(key)
        ending = self._ending_index.find(rest)
        found = [] if ending is None else self._endings.get(ending, [])
        if plate is None:
            return found
        if (direct := names.find((*parts(plate), *parts(rest)))) is not None:
            return [direct]
        inside = [name for name in found if parts(name)[: len(parts(plate))] == parts(plate)]
        return inside or self._names(rest)

    def _within_plate(self, key: Name) -> tuple[Name | None, Name]:
        """The innermost plate that a key's first parts name, and its other parts."""
        path = parts(key)
        for length in range(len(path) - 1, 0, -1) if self._sites.site_axes else ():
            found = self._names(as_name(path[:length]))
            if len(found) == 1 and found[0] in self._sites.plates:
                return found[0], as_name(path[length:])
        return None, key

    @functools.cached_property
    def _endings(self) -> dict[Name, list[Name]]:
        """For each way to end a name inside a plate, the names that end so."""
        found: dict[Name, list[Name]] = {}
        for name, axes in self._sites.axes_of.items():
            for start in range(len(parts(axes[0].name)), len(parts(name))):
                if isinstance(parts(name)[start], str):
                    found.setdefault(as_name(parts(name)[start:]), []).append(name)
        return found

    @functools.cached_property
    def _ending_index(self) -> NameIndex:
        return NameIndex(self._endings)


def _is_among(key: Name, sites: Collection[Name]) -> bool:
    """Whether a key names one of these sites or its elements, or is a part of such a name."""
    last = str(parts(key)[-1]).strip()
    path = parts(from_heading(label(key)))
    return any(path[: len(parts(site))] == parts(site) or last in parts(site) for site in sites)


def _holds(shape: Shape, element: tuple[int, ...]) -> bool:
    return len(element) == len(shape) and all(map(int.__lt__, element, shape))


def _corners(shape: Shape) -> tuple[list[int], list[int]]:
    return [0] * len(shape), [size - 1 for size in shape]


def _repair_for(heading: Any, offer: str, otherwise: str) -> str:
    """What an unknown heading says of how its table was read."""
    text = re.sub(r"\[[^\[]*\]", "", str(parts(heading)[-1]))
    if separator := re.search(r"[;,|\t]", text):
        return f"If that is several headings, read the file with sep={separator[0]!r}. {offer}"
    if not text.strip() or text.startswith("Unnamed: "):
        return "A column with no heading is an index or is empty: drop it, or skip any title rows."
    return f"{offer} {otherwise}"
