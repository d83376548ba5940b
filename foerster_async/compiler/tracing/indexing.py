"""Reading and writing the elements of a stand-in, also at sampled positions."""

from typing import TYPE_CHECKING, Any

import numpy as np

from foerster_async.compiler.operations import Operation
from foerster_async.compiler.tracing.escape import Escape
from foerster_async.compiler.tracing.proxy import Proxy

if TYPE_CHECKING:
    from foerster_async.compiler.tracing.recorder import Recorder

_MASK = "A sampled mask gives an array of changing length.", "Use np.where to keep the shape."


def read(recorder: "Recorder", proxy: Any, key: Any) -> Any:
    held, dtype = recorder.cells(proxy)
    if recorder.is_constant(key):
        return recorder.view(held[recorder.plain(key)], dtype)
    if not isinstance(key, tuple):
        return take(recorder, proxy, key)
    sampled = [axis for axis, part in enumerate(key) if not recorder.is_constant(part)]
    simple = all(isinstance(part, slice) or recorder.node(part).shape == () for part in key)
    if not simple or any(part is None or part is Ellipsis for part in key):
        raise Escape("This mix of sampled and other indices is not traced.", "Index step by step.")
    axis = sampled[0]
    chosen = take(recorder, np.moveaxis(proxy, axis, 0), key[axis])
    return chosen[key[:axis] + key[axis + 1 :]] if len(key) > 1 else chosen


def take(recorder: "Recorder", table: Any, index: Any) -> Any:
    """`table[index]` along the first axis."""
    source, position = recorder.node(table), recorder.node(index)
    if position.dtype.kind not in "iu":
        raise Escape(*_MASK)
    length = source.shape[0]
    outside = np.any((recorder.wrap(position) >= length) | (recorder.wrap(position) < -length))
    recorder.guard(recorder.node(outside))
    shadow = source.shadow[np.asarray(position.shadow) % length]
    return recorder.record(Operation.named("take"), (source, position), shadow)


def write(recorder: "Recorder", proxy: Proxy, key: Any, value: Any) -> None:
    if not recorder.is_constant(key):
        if isinstance(key, tuple):
            raise Escape("Writing at several sampled indices is not traced.", "Use np.where.")
        index = recorder.node(key)
        if (
            index.dtype.kind == "b"
            and index.shape == proxy.shape
            and not recorder.node(value).shape
        ):
            chosen = key
        elif index.dtype.kind in "iu" and not index.shape:
            places = take(recorder, np.arange(len(proxy)), key) == np.arange(len(proxy))
            chosen = np.reshape(places, (-1,) + (1,) * (proxy.ndim - 1))
        else:
            raise Escape(*_MASK)
        key, value = ..., np.where(chosen, value, proxy)
    held, dtype = recorder.cells(value)
    if not np.can_cast(dtype, proxy.dtype):
        held, _ = recorder.cells(recorder.cast(value, proxy.dtype.type))
    proxy.cells[recorder.plain(key)] = held
