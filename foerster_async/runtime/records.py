"""Dataclasses as versioned, checksummed msgpack that holds data only.

Reading follows the type annotations, so a file can only ever become the types that were asked for.
"""

import dataclasses
import functools
import hashlib
import math
import types
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

import msgpack
import numpy as np

from foerster_async.errors import FoersterError, StorageError

T = TypeVar("T")

FORMAT = "foerster_async"
MAX_BYTES = 2**30
MAX_DEPTH = 64
PIECE = 2**22  # msgpack holds the interpreter lock while it copies one piece
_SCALARS = (bool, int, float, str, bytes, types.NoneType)
_DTYPES = ("|b1", "<i8", "<f4", "<f8")


def seal(kind: str, version: int, record: Any) -> bytes:
    payload = msgpack.packb(_plain(record))
    if len(payload) > MAX_BYTES:
        raise StorageError(f"This {kind} is over the limit of {MAX_BYTES // 2**20:,} MiB.")
    return _envelope(kind, version, payload)


def unseal(data: bytes, kind: str, version: int, source: str) -> tuple[int, Any]:
    """The file's version, and its payload as plain data. `source` names it in errors."""
    if len(data) > MAX_BYTES + 1024:
        raise StorageError(f"{source} is over the limit of {MAX_BYTES // 2**20:,} MiB.")
    try:
        envelope = msgpack.unpackb(data)
        written = envelope["format"], envelope["kind"], envelope["version"], envelope["payload"]
    except (ValueError, TypeError, KeyError, IndexError) as error:
        raise StorageError(
            f"{source} is truncated, damaged or not a {kind} of foerster_async. Restore it from a "
            "copy."
        ) from error
    if written[0] == FORMAT and type(written[2]) is int and written[2] > version:
        raise StorageError(
            f"{source} has format version {written[2]}, newer than the {version} that this release "
            "reads. Upgrade foerster_async."
        )
    sound = [type(part) for part in written] == [str, str, int, bytes] and written[2] > 0
    if not sound or data != _envelope(*written[1:]):
        raise StorageError(f"{source} is damaged: its checksum differs. Restore it from a copy.")
    if written[1] != kind:
        raise StorageError(f"{source} holds a {written[1]!r}, not a {kind}.")
    try:
        return written[2], msgpack.unpackb(written[3])
    except ValueError as error:
        raise malformed(source, error) from error


def read(plain: Any, kind: type[T], source: str, variants: Mapping[str, Any] | None = None) -> T:
    """Plain data as a `kind`. `variants` builds the subclasses of abstract classes, by name."""
    try:
        return _Reader(variants or {}).read(plain, kind, 0)
    except (FoersterError, ValueError, TypeError, KeyError, OverflowError) as error:
        raise malformed(source, error) from error


def malformed(source: str, cause: object) -> StorageError:
    return StorageError(f"{source} is damaged: {str(cause)[:200]}. Restore it from a copy.")


def _envelope(kind: str, version: int, payload: bytes) -> bytes:
    checksum = hashlib.sha256(payload).digest()
    fields = {"format": FORMAT, "kind": kind, "version": version, "checksum": checksum}
    return msgpack.packb(fields | {"payload": payload})


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in _SCALARS:
        return value
    if isinstance(value, np.ndarray):
        array = value.astype(
            np.int64 if value.dtype.kind in "iu" else value.dtype.newbyteorder("<")
        )
        if array.dtype.str not in _DTYPES:
            return _plain(value.tolist())
        raw = array.tobytes()
        pieces = [raw[start : start + PIECE] for start in range(0, len(raw), PIECE)]
        return {"dtype": array.dtype.str, "shape": array.shape, "data": pieces}
    if dataclasses.is_dataclass(value):
        stored = [field.name for field in dataclasses.fields(value) if field.compare]
        return {
            "type": type(value).__name__,
            **{name: _plain(getattr(value, name)) for name in stored},
        }
    if isinstance(value, Mapping):
        return {"pairs": [[_plain(key), _plain(item)] for key, item in value.items()]}
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=repr)
    return list(map(_plain, value)) if isinstance(value, list | tuple) else str(value)


_hints = functools.cache(typing.get_type_hints)


class _Reader:
    def __init__(self, variants: Mapping[str, Any]) -> None:
        self._variants = variants

    def read(self, plain: Any, kind: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError("it is nested too deeply")
        kind = getattr(kind, "__value__", kind)
        origin, inner = typing.get_origin(kind) or kind, typing.get_args(kind)
        origin = typing.get_origin(getattr(origin, "__value__", None)) or origin
        if kind is Any:
            return self._anything(plain, depth)
        if origin in (types.UnionType, typing.Union):
            if plain is None or type(plain) in inner:
                return _expect(plain, *inner)
            return self.read(plain, next((k for k in inner if k not in _SCALARS), inner[0]), depth)
        if kind in _SCALARS:
            return float(plain) if kind is float and type(plain) is int else _expect(plain, kind)
        if origin is np.ndarray:
            return _array(plain)
        if origin in (dict, Mapping):
            pairs = self.read(_expect(plain, dict)["pairs"], tuple[tuple[inner], ...], depth + 1)  # type: ignore[valid-type]
            return dict(pairs)
        if origin in (tuple, frozenset):
            items = _expect(plain, list)
            kinds = inner[:1] * len(items) if origin is frozenset or inner[-1] is ... else inner
            return origin(self.read(*pair, depth + 1) for pair in zip(items, kinds, strict=True))
        return self._record(_expect(plain, dict), kind, depth)

    def _record(self, plain: dict[str, Any], kind: Any, depth: int) -> Any:
        found, build = self._variants.get(_expect(plain["type"], str), (kind, kind))
        if not issubclass(found, kind) or found.__name__ != plain["type"]:
            raise ValueError(f"it has {plain['type']!r} in place of a {kind.__name__}")
        stored = [field.name for field in dataclasses.fields(found) if field.compare]
        hints = _hints(found)
        return build(**{name: self.read(plain[name], hints[name], depth + 1) for name in stored})

    def _anything(self, plain: Any, depth: int) -> Any:
        if type(plain) is list:
            return self.read(plain, tuple[Any, ...], depth)
        if type(plain) is not dict:
            return _expect(plain, *_SCALARS)
        if "type" in plain:  # a record of the user's own comes back as a dictionary
            return {key: self.read(item, Any, depth + 1) for key, item in plain.items()}
        return _array(plain) if "dtype" in plain else self.read(plain, dict[Any, Any], depth)


def _expect(plain: Any, *kinds: Any) -> Any:
    if type(plain) not in kinds:
        raise ValueError(f"it has a {type(plain).__name__} in the wrong place")
    return plain


def _array(plain: Any) -> Any:
    dtype, shape = _expect(plain, dict)["dtype"], _expect(plain["shape"], list)
    if dtype not in _DTYPES or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError("an array has an unknown type or shape")
    array = np.frombuffer(b"".join(plain["data"]), dtype)
    if array.size != math.prod(shape):
        raise ValueError("an array has the wrong size")
    return array.reshape(shape)
