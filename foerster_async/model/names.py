"""Site names, and stems that stand for many of them."""

import difflib
import functools
import math
import numbers
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from foerster_async.errors import InvalidTypeError, InvalidValueError, UnknownNameError

Name = str | tuple[str | int, ...]
Names = Name | Iterable[Name]
MOST_AXES = 32
_SPACED = re.compile(r" ?([\[\],]) ?")


def as_name(name: Any) -> Name:
    """`name`, checked, with NumPy strings and integers made plain."""
    if isinstance(name, str):
        return str(name)
    if isinstance(name, tuple) and name:
        plain = tuple(
            str(part) if isinstance(part, str) else int(part)
            for part in name
            if isinstance(part, str | numbers.Integral)
        )
        if len(plain) == len(name):
            return plain if len(plain) > 1 or not isinstance(plain[0], str) else plain[0]
    raise InvalidTypeError(
        f"A name is a string or a tuple of strings and integers, such as ('state', 3); "
        f"got {name!r}."
    )


def as_key(key: Any) -> Name:
    """Any key or label as a name, in which 3.0 is 3."""
    if type(key) is str:
        return key
    plain = type(key) is tuple and len(key) > 1 and set(map(type, key)) <= {str, int}
    return key if plain else as_name(tuple(map(_as_part, parts(key))))


def _as_part(part: Any) -> str | int:
    whole = isinstance(part, numbers.Real) and math.isfinite(part) and part == math.floor(part)
    return int(part) if whole else str(part)


def parts(name: Name) -> tuple[str | int, ...]:
    return name if isinstance(name, tuple) else (name,)


def starts_with(name: Name, stem: Name) -> bool:
    """Whether `stem` is `name`, or a leading part of it."""
    return parts(name)[: len(parts(stem))] == parts(stem)


def label(name: Name) -> str:
    """A name as a column heading: `state[3]` for `("state", 3)`."""
    head, *rest = parts(name)
    return f"{head}[{','.join(map(str, rest))}]" if rest else str(head)


def from_heading(heading: str) -> Name:
    """`("y", 3)` for `y[3]`."""
    head, bracket, inside = heading.partition("[")
    if not (head and bracket and inside.endswith("]")):
        return heading
    return head, *(int(p) if re.fullmatch(r"-?\d{1,18}", p) else p for p in inside[:-1].split(","))


def without_indices(heading: str) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each way to read a heading as that of an array, and an element: `y[3]` and 1 for `y[3,1]`."""
    rest: str = heading.rstrip()
    element: tuple[int, ...] = ()
    while match := re.fullmatch(r"(.*)([\[,])\s*(\d{1,18})\s*\]", rest, re.DOTALL):
        element = (int(match[3]), *element)
        rest = match[1] + "]"
        yield (rest if match[2] == "," else match[1]), element
        if match[2] == "[" or len(element) == MOST_AXES:
            return


def require_distinct_headings(shapes: Mapping[Name, tuple[int, ...]]) -> None:
    """Refuse sites that tables, summaries and JSON could not tell apart."""
    by_heading: dict[str, Name] = {}

    def refuse(one: Name, other: Name, heading: str) -> InvalidValueError:
        return InvalidValueError(
            f"{one!r} and {other!r} would both have the heading {heading!r} in tables and "
            "summaries. Rename one of them."
        )

    for name in NameIndex(shapes).everything():
        if by_heading.setdefault(label(name), name) != name:
            raise refuse(by_heading[label(name)], name, label(name))
    arrays = {label(name): name for name, shape in shapes.items() if shape}
    for name, own in shapes.items() if arrays else ():
        first = label((*parts(name), *[0] * len(own)))
        for head, element in without_indices(first):
            other = arrays.get(head, name)
            shape = shapes[other]
            inside = len(element) == len(shape) and all(map(int.__lt__, element, shape))
            if other != name and inside and label((*parts(other), *element)) == first:
                raise refuse(other, name, first)


class NameIndex:
    """Finds the sites that a name or stem stands for. A stem is any leading part of a name."""

    def __init__(self, names: Iterable[Name]) -> None:
        self._names = dict.fromkeys(names)
        self._stems: dict[Name, list[Name]] = {}
        self._shapes: dict[Name, tuple[int, ...]] = {}
        for name in self._names:
            for length in range(1, len(parts(name))):
                self._stems.setdefault(as_name(parts(name)[:length]), []).append(name)
        for stem, members in self._stems.items():
            tails = [parts(member)[len(parts(stem)) :] for member in members]
            if all(isinstance(part, int) for tail in tails for part in tail):
                members.sort(key=parts)

    def __contains__(self, name: object) -> bool:
        return name in self._names or name in self._stems

    def is_stem(self, name: Name) -> bool:
        return name in self._stems and name not in self._names

    def everything(self) -> list[Name]:
        return list(dict.fromkeys([*self._stems, *self._names]))

    def find(self, key: Any) -> Name | None:
        """The site or stem that a key names, as itself or by its heading."""
        if (name := as_key(key)) in self:
            return name
        if found := self._by_heading.get(label(name)):
            return found
        *path, last = parts(name)  # as ("trial", "y[0]") has, a part may be a heading itself
        tidy = _SPACED.sub(r"\1", str(last).strip().removeprefix("\ufeff"))
        return self._by_heading.get(label((*path, *parts(from_heading(tidy)))))

    def under(self, stem: Name, key: Any) -> Name | None:
        """The site or stem that a label names below `stem`: by its next parts, or in full."""
        path = parts(stem)
        found = self.find((*path, *parts(as_key(key)))) or self.find(key)
        below = found is not None and found != stem and parts(found)[: len(path)] == path
        return found if below else None

    def children(self, stem: Name) -> list[Name]:
        """What each item of a list stands for, when the list is given for `stem`."""
        members = self._stems[stem]
        if len(self.stacked_shape(stem)) == 1:
            return members
        return list(dict.fromkeys(parts(member)[: len(parts(stem)) + 1] for member in members))

    @functools.cached_property
    def _by_heading(self) -> dict[str, Name]:
        return {label(name): name for name in self.everything()}

    def members(self, name: Name, where: str) -> list[Name]:
        """The site `name`, or a stem's sites by index. `where` names the argument for errors."""
        name = as_name(name)
        if name in self._names:
            return [name]
        if name in self._stems:
            return list(self._stems[name])
        raise UnknownNameError(
            f"{where} has the unknown name {name!r}. {suggest(name, self.everything())}"
        )

    def stacked_shape(self, stem: Name) -> tuple[int, ...]:
        """The leading shape of a stem's stacked sites: a grid where their indices fill one."""
        if stem not in self._shapes:
            self._shapes[stem] = _grid([parts(m)[len(parts(stem)) :] for m in self._stems[stem]])
        return self._shapes[stem]

    def expand(self, names: Name | Iterable[Name], where: str) -> tuple[Name, ...]:
        """Every site that one name or a collection of names stands for, without repeats."""
        if isinstance(names, str) or (isinstance(names, tuple) and self._is_one_name(names)):
            return tuple(self.members(names, where))
        if not isinstance(names, Iterable):
            raise InvalidTypeError(f"{where} must be a list of names, not {names!r}.")
        listed: Iterable[Any] = names
        return tuple(dict.fromkeys(site for name in listed for site in self.members(name, where)))

    def _is_one_name(self, names: tuple[Any, ...]) -> bool:
        return any(isinstance(part, numbers.Integral) for part in names) or names in self


def _grid(tails: list[tuple[str | int, ...]]) -> tuple[int, ...]:
    if len({len(tail) for tail in tails}) == 1:
        sizes = tuple(len(set(axis)) for axis in zip(*tails, strict=True))
        indexed = all(isinstance(part, int) for tail in tails for part in tail)
        if indexed and math.prod(sizes) == len(tails):
            return sizes
    return (len(tails),)


def suggest(name: Name, known: Collection[Name]) -> str:
    """A sentence that offers the nearest known name, or lists a few."""
    by_text = {label(candidate).casefold(): candidate for candidate in known}
    nearest = difflib.get_close_matches(label(name).casefold().strip(), list(by_text)[:2000], n=1)
    if nearest:
        return f"Did you mean {by_text[nearest[0]]!r}?"
    shown = ", ".join(repr(candidate) for candidate in list(known)[:8])
    return f"The names are {shown}{', ...' if len(known) > 8 else ''}."
