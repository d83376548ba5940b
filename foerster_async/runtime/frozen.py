"""Containers that cannot be changed."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NoReturn, TypeVar

from numpy.typing import NDArray

from foerster_async.errors import InvalidTypeError

K = TypeVar("K")
V = TypeVar("V")


class FrozenDict(dict[K, V]):
    """Unlike a mapping proxy, it can be pickled, copied and written as JSON."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise InvalidTypeError("This mapping cannot be changed. Change a copy: dict(mapping).")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (dict(self),)


def make_read_only(arrays: Iterable[NDArray[Any]]) -> None:
    for array in arrays:
        array.flags.writeable = False


def fields_of(instance: Any) -> dict[str, Any]:
    """A dataclass's fields, without what it has cached."""
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}
