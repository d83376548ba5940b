"""The labels of a plate's members: which are the same, and in what order they come."""

import datetime
import numbers
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.model.names import Name, label
from foerster_async.model.supports import Array
from foerster_async.parsing.containers import is_gap, objects

_MINUS = re.compile(r"(?<!\w)-$")
_DIGITS = re.compile(r"(\d{1,18})")
_NUMBER = re.compile(r"[-+]?(\d{1,18}(\.\d*)?|\.\d+)([eE][-+]?\d{1,2})?")


def ranked(labels: Any) -> tuple[Array, Array]:
    """The distinct labels in ascending order, and the place of each label among them.

    A missing label has the place -1. Labels that are written alike, as 7, 7.0 and "7" are, are one.
    The numbers in texts count by their size, so that "S2" comes before "S10".
    """
    if isinstance(labels, np.ndarray) and labels.dtype.kind in "biufMm":
        given = np.asarray(labels)
        known = ~np.ma.getmaskarray(labels) & (given == given)
        distinct, found = np.unique(given[known], return_inverse=True)
        places = np.full(len(given), -1)
        places[known] = found
        if distinct.dtype.kind in "Mm":  # nanoseconds would become plain integers
            distinct = distinct.astype(f"{distinct.dtype.kind}8[us]")
        plain = distinct.tolist()
        return objects(plain if distinct.dtype.kind in "biu" else list(map(tidy, plain))), places
    seen: dict[Any, int] = {}
    items = labels.tolist() if isinstance(labels, np.ndarray) else labels
    try:
        firsts = [seen.setdefault(None if i is np.ma.masked else i, len(seen)) for i in items]
    except TypeError as error:
        raise InvalidTypeError(
            f"A column of group labels holds an {error}. Give numbers, texts or dates."
        ) from None
    tidied = list(map(tidy, seen))
    by_text = {str(each): each for each in tidied if each is not None}
    order = sorted(by_text.values(), key=_sort_key)
    place_of = {str(each): place for place, each in enumerate(order)}
    places = np.array([-1 if each is None else place_of[str(each)] for each in tidied], int)
    return objects(order), places[firsts]


def tidy(item: object) -> Any:
    """A label as a plain Python value, or None if it is missing."""
    if isinstance(item, np.datetime64 | np.timedelta64):
        item = item.astype(f"{item.dtype.kind}8[us]")
    item = item.item() if isinstance(item, np.generic) else item
    if is_gap(item) or item != item:
        return None
    if isinstance(item, str):
        return unicodedata.normalize("NFC", item).strip() or None
    if isinstance(item, datetime.datetime) and item.time() == datetime.time() and not item.tzinfo:
        return item.date()
    return int(item) if isinstance(item, float) and item.is_integer() else item


def _sort_key(item: object) -> tuple[int, Any, str]:
    text = str(item)
    if isinstance(item, numbers.Real):
        return 0, item, text
    if _NUMBER.fullmatch(text):
        return 0, int(text) if text.isdecimal() else float(text), text
    if isinstance(item, datetime.timedelta):
        return 0, item.total_seconds(), text
    if isinstance(item, datetime.datetime) and item.tzinfo:
        return 0, item.timestamp(), text
    pieces = _DIGITS.split(text)
    return 1, [int(p) if odd % 2 else p.casefold() for odd, p in enumerate(pieces)], text


def require_order(plate: Name, distinct: Sequence[Any]) -> None:
    """Refuse labels of a scan's steps whose ascending order may not be the order in time."""
    texts = [each for each in distinct if isinstance(each, str) and not _NUMBER.fullmatch(each)]
    if not texts or len(distinct) == 1:
        return
    pieces = [_DIGITS.split(text) for text in texts]
    alike = len(texts) == len(distinct) and len({tuple(p[::2]) for p in pieces}) == 1
    alike &= not _MINUS.search(pieces[0][0])  # "day -3" would be read as day 3
    # One number, as in "day 3", or a date that starts with its year.
    if not (alike and all(len(p) == 3 or (len(p) > 3 and len(p[1]) == 4) for p in pieces)):
        raise InvalidValueError(
            f"The column {label(plate)!r} orders the steps of a scan, and texts such as "
            f"{texts[0]!r} have no clear order. Convert them to numbers or dates. To take the rows "
            "in the order that they have, drop the column."
        )


def positions_within(parents: Array) -> Array:
    """For each item, how many earlier items have the same parent."""
    order = np.argsort(parents, kind="stable")
    counts = np.bincount(parents)
    positions = np.empty(len(parents), int)
    positions[order] = np.arange(len(parents)) - np.repeat(np.cumsum(counts) - counts, counts)
    return positions


def children_of(parents: Array, places: Array, distinct: int) -> tuple[Array, Array, Array]:
    """The distinct (parent, label's place) pairs, in order.

    It gives the first item of each pair, each item's pair, and each pair's parent.
    """
    base = max(distinct, 1)
    pairs, firsts, found = np.unique(parents * base + places, True, True)
    return firsts, found, pairs // base
