"""Which site, stem or element a key of an observation stands for."""

import re
from typing import Any

from foerster_async.compiler.problem import Problem
from foerster_async.errors import InvalidValueError, UnknownNameError
from foerster_async.model.names import Name, as_key, label, parts, suggest, without_indices

Place = tuple[Name, tuple[int, ...] | None]
"""A site or a stem, and the element of the site if only one is meant."""


class Headings:
    def __init__(self, problem: Problem, where: str) -> None:
        self._problem = problem
        self._where = where
        self._found: dict[Any, Place | None] = {}

    def find(self, key: Any) -> Place | None:
        """A trial's site may go without the name of its `repeat`, unless two repeats have it."""
        if key not in self._found:
            name = as_key(key)
            place = self._place(name)
            if place is None and len(inside := self._in_repeats(name)) == 1:
                place = inside[0]
            if place is None and isinstance(name, tuple) and name[-1] == "":
                place = self.find(name[:-1])  # pandas pads the keys of a MultiIndex so
            self._found[key] = place
        return self._found[key]

    def resolve(self, key: Any, otherwise: str = "If it is not data, leave it out.") -> Place:
        if (place := self.find(key)) is not None:
            return place
        name, problem = as_key(key), self._problem
        if found := [site for site, _ in self._in_repeats(name)]:
            raise InvalidValueError(f"{name!r} may be any of {found}. Give its whole name.")
        for head, element in [(label(name), ()), *without_indices(label(name))]:
            site = problem.names.find(head)
            if site is not None and site in problem.schema and element:
                shape = problem.schema[site].shape
                raise UnknownNameError(
                    f"{self._where} has {name!r}, and {site!r} has the shape {shape}. "
                    + (_elements(site, shape) if shape else f"Its heading is {label(site)!r}.")
                )
            if any(head in (label(h), label(parts(h)[:1])) for h in problem.hidden):
                raise InvalidValueError(
                    f"{name!r} is hidden, so the model knows nothing of it. Leave it out, or take "
                    "it out of hidden= and train again."
                )
        offer = suggest(name, problem.names.everything())
        raise UnknownNameError(
            f"{self._where} has the unknown name {name!r}. {_repair_for(key, offer, otherwise)}"
        )

    def require_any(self, headings: list[Any]) -> None:
        """A table with no known heading was probably read from the wrong line."""
        if headings and not any(map(self.find, headings)):
            self.resolve(
                headings[0],
                "None of the headings is known. If the file has lines above its headings, read it "
                "with skiprows=. If it has no headings, name its columns.",
            )

    def _in_repeats(self, name: Name) -> list[Place]:
        names = self._problem.names
        found = (names.under(trials.name, name) for trials in self._problem.plates)
        return [(site, None) for site in found if site is not None]

    def _place(self, name: Name) -> Place | None:
        problem = self._problem
        if (whole := problem.names.find(name)) is not None:
            return whole, None
        for head, element in without_indices(label(name)):
            if (site := problem.names.find(head)) is None:
                continue
            if site in problem.schema:
                shape = problem.schema[site].shape
                if len(element) == len(shape) and all(map(int.__lt__, element, shape)):
                    return site, element
            elif not problem.names.is_stem(site):
                return site, None  # derived, and so of no known shape
        return None


def _elements(site: Name, shape: tuple[int, ...]) -> str:
    first, last = (label((*parts(site), *e)) for e in ([0] * len(shape), [n - 1 for n in shape]))
    return f"Its elements are counted from zero, {first!r} to {last!r}."


def _repair_for(heading: Any, offer: str, otherwise: str) -> str:
    """What an unknown heading says of how its table was read."""
    text = re.sub(r"\[[^\[]*\]", "", str(parts(heading)[-1]))
    if separator := re.search(r"[;,|\t]", text):
        return f"If that is several headings, read the file with sep={separator[0]!r}. {offer}"
    if not text.strip() or text.startswith("Unnamed: "):
        return "A column with no heading is an index or is empty: drop it, or skip any title rows."
    return f"{offer} {otherwise}"
