"""Site names, and stems that stand for many of them."""

import difflib
import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any

from foerster_async.errors import InvalidTypeError, UnknownNameError

Name = str | tuple[str | int, ...]
Names = Name | Iterable[Name]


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


def parts(name: Name) -> tuple[str | int, ...]:
    return name if isinstance(name, tuple) else (name,)


def label(name: Name) -> str:
    """A name as a column heading: `state[3]` for `("state", 3)`."""
    head, *rest = parts(name)
    return f"{head}[{','.join(map(str, rest))}]" if rest else str(head)


class NameIndex:
    """Finds the sites that a name or stem stands for. A stem is any leading part of a name."""

    def __init__(self, names: Iterable[Name]) -> None:
        self._names = dict.fromkeys(names)
        self._stems: dict[Name, list[Name]] = {}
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

    def members(self, name: Name, where: str) -> list[Name]:
        """The site `name`, or a stem's sites by index. `where` names the argument for errors."""
        name = as_name(name)
        if name in self._names:
            return [name]
        if name in self._stems:
            return list(self._stems[name])
        raise UnknownNameError(
            f"{where} has the unknown name {name!r}. {suggest(name, [*self._stems, *self._names])}"
        )

    def stacked_shape(self, stem: Name) -> tuple[int, ...]:
        """The leading shape of a stem's stacked sites: a grid where their indices fill one."""
        tails = [parts(member)[len(parts(stem)) :] for member in self._stems[stem]]
        if len({len(tail) for tail in tails}) == 1:
            sizes = tuple(len(set(axis)) for axis in zip(*tails, strict=True))
            indexed = all(isinstance(part, int) for tail in tails for part in tail)
            if indexed and math.prod(sizes) == len(tails):
                return sizes
        return (len(tails),)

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


def suggest(name: Name, known: Collection[Name]) -> str:
    """A sentence that offers the nearest known name, or lists a few."""
    by_text = {label(candidate).casefold(): candidate for candidate in known}
    nearest = difflib.get_close_matches(label(name).casefold().strip(), list(by_text)[:2000], n=1)
    if nearest:
        return f"Did you mean {by_text[nearest[0]]!r}?"
    shown = ", ".join(repr(candidate) for candidate in list(known)[:8])
    return f"The names are {shown}{', ...' if len(known) > 8 else ''}."
