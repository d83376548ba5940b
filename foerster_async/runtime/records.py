"""Dataclasses as versioned, checksummed msgpack that holds data only.

Reading follows the type annotations, so a file can only ever become the types that were asked for.
A record of version 1 or 2 first passes through its class's `from_older`, if it has one, which
changes the plain data in place.
"""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import io
import itertools
import math
import re
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import msgpack
import numpy as np

from foerster_async.errors import FoersterError, StorageError

T = TypeVar("T")
Variants = Mapping[str, tuple[type, Callable[..., object]]]
"""For each stored subclass of an abstract class, by name: the class, and what builds it."""

FORMAT, VERSION = "foerster_async", 4
"""One version for all kinds of file. A changed field of any stored record raises it."""
FORMERLY = "formerly"
"""A field that an older file lacks takes its default, or what its metadata hold under this key."""
MAX_BYTES = 2**30
MAX_FILE_BYTES = MAX_BYTES + 1024
MAX_DEPTH = 100
MAX_CONTAINERS = 2**24
"""An empty list is one byte in a file, and some sixty in memory."""
PIECE = 2**22  # msgpack holds the interpreter lock while it copies one piece
_SCALARS = (bool, int, float, str, bytes, types.NoneType)
_DTYPES = "|b1 |i1 <i2 <i4 <i8 |u1 <u2 <u4 <u8 <f2 <f4 <f8 <c8 <c16".split()  # noqa: SIM905
_COLLECTIONS = {"list": list, "set": set, "frozenset": frozenset}
_ADDRESS = re.compile(" at 0x[0-9a-fA-F]+")
_CAUSED_BY_DATA = FoersterError, ValueError, TypeError, IndexError, AttributeError, ArithmeticError
_UNICODE = "surrogatepass"


def seal(kind: str, version: int, record: object) -> bytes:
    payload = msgpack.packb(_plain(record, 0), default=_piece, unicode_errors=_UNICODE)
    if len(payload) > MAX_BYTES:
        raise StorageError(f"This {kind} is over the limit of {MAX_BYTES // 2**20:,} MiB.")
    return b"".join([_header(kind, version, payload), payload])  # which releases the lock


def holds(data: bytes, kind: str) -> bool:
    """Whether the header names this kind. `unseal` checks all the rest."""
    return msgpack.packb("kind") + msgpack.packb(kind) in data[:64]


def unseal(data: bytes, kind: str, version: int, source: str) -> tuple[int, Any]:
    """The file's version, and its payload as plain data. `source` names it in errors."""
    if len(data) > MAX_FILE_BYTES:
        raise StorageError(f"{source} is over the limit of {MAX_BYTES // 2**20:,} MiB.")
    try:
        envelope = msgpack.unpackb(data, max_array_len=0, max_map_len=15, object_hook=_counter(1))
        written = envelope["format"], envelope["kind"], envelope["version"], envelope["payload"]
    except (ValueError, TypeError, KeyError, IndexError) as error:
        raise StorageError(
            f"{source} is truncated, damaged or not a {kind} of foerster_async. Restore it from a "
            "copy."
        ) from error
    if written[:2] == (FORMAT, kind) and type(written[2]) is int and written[2] > version:
        raise StorageError(
            f"{source} has format version {written[2]}, newer than the {version} that this release "
            "reads. Upgrade foerster_async."
        )
    if [type(part) for part in written] != [str, str, int, bytes] or written[2] < 1:
        raise malformed(source, "its header is not that of foerster_async")
    header = _header(*written[1:])
    if not data.startswith(header) or len(data) != len(header) + len(written[3]):
        raise malformed(source, "its checksum differs")
    if written[1] != kind:
        raise StorageError(f"{source} holds a {written[1][:40]!r}, not a {kind}.")
    try:
        return written[2], _unpacked(written[3])
    except (ValueError, msgpack.UnpackException) as error:
        raise malformed(source, str(error) or "it is not msgpack") from error


def read(
    unsealed: tuple[int, Any], kind: type[T], source: str, variants: Variants | None = None
) -> T:
    """What `unseal` gave, as a `kind`."""
    version, plain = unsealed
    with checking(source):
        return _Reader(variants or {}, version).read(plain, kind, 0)


@contextlib.contextmanager
def checking(source: str) -> Iterator[None]:
    """Whatever error the stored data cause inside is reported as damage to `source`."""
    try:
        yield
    except KeyError as error:
        raise malformed(source, f"it lacks {error}") from error
    except _CAUSED_BY_DATA as error:
        raise malformed(source, error) from error


def require(fits: object, part: str) -> None:
    """For use inside `checking`."""
    if not fits:
        raise ValueError(f"its {part} does not fit the rest")


def require_storable(value: object, depth: int) -> None:
    """Fail now if `seal` would on `value`, when it lies `depth` levels inside a record."""
    _plain(value, depth)


def malformed(source: str, cause: object) -> StorageError:
    reason = str(cause)[:200].rstrip(".")
    return StorageError(f"{source} is damaged: {reason}. Restore it from a copy.")


def _header(kind: str, version: int, payload: bytes) -> bytes:
    """The envelope, up to the payload's first byte."""
    checksum = hashlib.sha256(payload).digest()
    fields = {"format": FORMAT, "kind": kind, "version": version, "checksum": checksum}
    if len(payload) < 2**16:
        return msgpack.packb(fields | {"payload": payload}).removesuffix(payload)
    empty_bin, bin32 = msgpack.packb(b""), b"\xc6" + len(payload).to_bytes(4, "big")
    return msgpack.packb(fields | {"payload": b""}).removesuffix(empty_bin) + bin32


def _piece(piece: np.ndarray) -> bytes:
    """Being Python, it lets other threads run between two pieces of an array."""
    return piece.tobytes()


def _counter(limit: int) -> Callable[[object], object]:
    seen = itertools.count(1)

    def count(container: object) -> object:
        if next(seen) > limit:
            raise ValueError("it has too many parts")
        return container

    return count


def _unpacked(payload: bytes) -> Any:
    # Unpacking allocates a list as long as the file claims, so first see that each is all there.
    skimmer = msgpack.Unpacker(io.BytesIO(payload), max_buffer_size=MAX_BYTES)
    skimmer.skip()
    count = _counter(MAX_CONTAINERS)
    return msgpack.unpackb(payload, list_hook=count, object_hook=count, unicode_errors=_UNICODE)


def _plain(value: Any, depth: int) -> Any:
    def each(items: Any) -> list[Any]:
        return [_plain(item, depth + 1) for item in items]

    if depth > MAX_DEPTH:
        raise StorageError(
            f"Data that contains itself, or is over {MAX_DEPTH} levels deep, cannot be saved."
        )
    if isinstance(value, np.generic):
        value = value.item()
    elif isinstance(value, enum.Enum) and isinstance(value, int | float | str):
        value = value.value
    if type(value) is int and not -(2**63) <= value < 2**64:
        return {"integer": hex(value)}
    if type(value) in _SCALARS:
        return value
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if isinstance(value, type):
        return value.__name__
    if dataclasses.is_dataclass(value):
        stored = _stored(type(value))
        fields = zip(stored, each(getattr(value, name) for name in stored), strict=True)
        return {"type": type(value).__name__, **dict(fields)}
    if hasattr(value, "items") and (isinstance(value, Mapping) or hasattr(value, "index")):
        return {"pairs": [each(pair) for pair in value.items()]}  # pandas keeps its labels
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        array = array.astype(array.dtype.newbyteorder("<"), copy=False)
        if array.dtype.str not in _DTYPES:
            text = array.dtype.kind == "U"
            return {
                "dtype": "str" if text else "object",
                "shape": array.shape,
                "data": each(array.flat),
            }
        raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        pieces = [raw[start : start + PIECE] for start in range(0, len(raw), PIECE)]
        return {"dtype": array.dtype.str, "shape": array.shape, "data": pieces}
    for tag, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return {tag: each(value) if kind is list else sorted(each(value), key=repr)}
    if isinstance(value, tuple | range):
        return each(value)
    shown = str(value)
    if callable(value) or _ADDRESS.search(shown):
        raise StorageError(
            f"{shown[:80]} cannot be saved, because a file holds data only. Give numbers, texts, "
            "arrays, or containers of them."
        )
    return shown


_hints = functools.cache(typing.get_type_hints)


def _stored(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.compare]


def _former_values(kind: Any) -> dict[str, Any]:
    values = {}
    for field in dataclasses.fields(kind):
        if FORMERLY in field.metadata:
            values[field.name] = field.metadata[FORMERLY]
        elif field.default is not dataclasses.MISSING:
            values[field.name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            values[field.name] = field.default_factory()
    return values


class _Reader:
    def __init__(self, variants: Variants, version: int) -> None:
        self._variants = variants
        self._version = version

    def read(self, plain: Any, kind: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError("it is nested too deeply")
        if type(plain) is dict and plain.keys() == {"integer"}:
            plain = int(plain["integer"], 16)
        if kind is Any:
            return self._anything(plain, depth)
        if kind in _SCALARS:
            return float(plain) if kind is float and type(plain) is int else _expect(plain, kind)
        kind = getattr(kind, "__value__", kind)
        origin, inner = typing.get_origin(kind) or kind, typing.get_args(kind)
        origin = typing.get_origin(getattr(origin, "__value__", None)) or origin
        if origin in (types.UnionType, typing.Union):
            if plain is None or type(plain) in inner:
                return _expect(plain, *inner)
            return self.read(plain, next((k for k in inner if k not in _SCALARS), inner[0]), depth)
        if origin is Sequence:
            origin, inner = tuple, (inner[0], ...)
        if origin is np.ndarray:
            return self._array(_expect(plain, dict), depth)
        if origin in (dict, Mapping):
            pairs = _expect(_expect(plain, dict)["pairs"], list)
            return dict(self._items(pair, inner, depth) for pair in pairs)
        if origin in (tuple, *_COLLECTIONS.values()):
            if type(plain) is dict:
                (plain,) = (plain[tag] for tag in plain.keys() & _COLLECTIONS)
            uniform = origin is not tuple or inner[-1] is ...
            return origin(self._items(plain, inner[:1] * len(plain) if uniform else inner, depth))
        return self._record(_expect(plain, dict), kind, depth)

    def _items(self, plain: Any, kinds: Any, depth: int) -> list[Any]:
        pairs = zip(_expect(plain, list), kinds, strict=True)
        return [self.read(item, kind, depth + 1) for item, kind in pairs]

    def _record(self, plain: dict[str, Any], kind: Any, depth: int) -> Any:
        found, build = self._variants.get(_expect(plain["type"], str), (kind, kind))
        if not issubclass(found, kind) or found.__name__ != plain["type"]:
            raise ValueError(f"it has {plain['type']!r} in place of a {kind.__name__}")
        if self._version <= 2 and hasattr(found, "from_older"):
            found.from_older(plain)
        hints, names = _hints(found), _stored(found)
        lacks = self._version < VERSION and names - plain.keys()
        former = _former_values(found) if lacks else {}
        fields = {n: self.read(plain[n], hints[n], depth + 1) for n in names if n in plain}
        return build(**fields, **{name: former[name] for name in names if name not in plain})

    def _anything(self, plain: Any, depth: int) -> Any:
        if type(plain) is list:
            return tuple(self._items(plain, [Any] * len(plain), depth))
        if type(plain) is not dict:
            return _expect(plain, *_SCALARS)
        if "type" in plain:  # a record of the user's own comes back as a dictionary
            return {key: self.read(item, Any, depth + 1) for key, item in plain.items()}
        if "dtype" in plain:
            return self._array(plain, depth)
        if "complex" in plain:
            return complex(*self._items(plain["complex"], (float, float), depth))
        for tag in plain.keys() & _COLLECTIONS:
            return _COLLECTIONS[tag](self._items(plain[tag], [Any] * len(plain[tag]), depth))
        return self.read(plain, dict[Any, Any], depth)

    def _array(self, plain: dict[str, Any], depth: int) -> Any:
        dtype, shape, data = plain["dtype"], _expect(plain["shape"], list), plain["data"]
        if not all(type(size) is int and size >= 0 for size in shape):
            raise ValueError("an array has an unknown shape")
        if dtype in _DTYPES:
            array = np.frombuffer(b"".join(_expect(data, list)), dtype)
        elif dtype in ("str", "object"):
            items = self._items(data, [str if dtype == "str" else Any] * len(data), depth)
            array = np.fromiter(items, object, len(items))
            if dtype == "str":
                lengths = list(map(len, items))
                # Texts are padded to the longest, which one long text would make quadratic.
                if len(items) * max(lengths, default=0) <= max(8 * sum(lengths), 2**20):
                    array = array.astype(str)
        else:
            raise ValueError("an array has an unknown type")
        if array.size != math.prod(shape):
            raise ValueError("an array has the wrong size")
        return array.reshape(shape)


def _expect(plain: Any, *kinds: Any) -> Any:
    if type(plain) not in kinds:
        raise ValueError(f"it has a {type(plain).__name__} in the wrong place")
    return plain
