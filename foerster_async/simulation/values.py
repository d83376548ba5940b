"""From values as people give them to typed arrays inside a support."""

import contextlib
import inspect
import numbers
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from foerster_async.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Embedding, Finite, Support
from foerster_async.runtime.jobs import Job


def is_gap(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return value is None or value is np.ma.masked or (pandas is not None and value is pandas.NA)


def as_array(name: Name, given: Any, support: Support) -> tuple[Array, Array]:
    """`given` as an array of numbers or labels, and where it has gaps. NaN stays NaN."""
    if np.ma.isMaskedArray(given):
        array, gaps = as_array(name, given.data, support)
        return array, gaps | np.ma.getmaskarray(given)
    if hasattr(given, "to_numpy"):  # nullable columns would turn their gaps into NaN
        dtypes = given.dtypes if given.ndim > 1 else [given.dtype]
        given = given.to_numpy(None if all(isinstance(d, np.dtype) for d in dtypes) else object)
    array = _rectangular(name, given, support)
    if array.dtype.kind in "biuf":
        return array, np.zeros(array.shape, bool)
    items = array.ravel().tolist()
    gaps = np.array([is_gap(item) for item in items], bool).reshape(array.shape)
    if isinstance(support, Finite) and support.dtype.kind not in "biuf":
        return np.where(gaps, np.array(None), array.astype(object)), gaps
    for item in items:
        if not isinstance(item, numbers.Number | np.bool_) and not is_gap(item):
            hint = (
                " Convert text to numbers first; for a decimal comma, read with decimal=','."
                if isinstance(item, str)
                else ""
            )
            raise InvalidTypeError(f"{name!r}: expected {support.describe()}, got {item!r}.{hint}")
    try:
        numeric = [0.0 if is_gap(item) else float(item) for item in items]
    except OverflowError as error:
        raise InvalidValueError(f"{name!r}: expected {support.describe()}; {error}.") from None
    return np.array(numeric).reshape(array.shape), gaps


def _rectangular(name: Name, given: Any, support: Support) -> Array:
    if isinstance(support, Finite) and isinstance(given, tuple) and given in support.values:
        return np.fromiter([given], object, 1).reshape(())
    listed = isinstance(given, list | tuple)
    if listed or (isinstance(given, np.ndarray) and given.ndim == 1 and given.dtype.kind == "O"):
        kinds = set(map(type, given))
        if listed and len(kinds) == 1 and kinds <= {list, tuple, np.ndarray}:
            with contextlib.suppress(ValueError):
                whole = np.asarray(given)
                if whole.dtype.kind in "biuf" and np.isfinite(whole).all():
                    return whole
        if any(hasattr(kind, "__len__") and not issubclass(kind, str | bytes) for kind in kinds):
            return _stacked(name, given, support)
    array = np.asarray(given)
    # NumPy turns [1, "a"] into two texts.
    return np.array(given, object) if array.dtype.kind == "U" else array


def _stacked(name: Name, items: Any, support: Support) -> Array:
    """Items of any kind, each with its own gaps. One that is a gap stands for a whole row."""
    parts = [as_array(name, item, support) for item in items]
    shapes = {values.shape for values, gaps in parts if values.shape or not gaps}
    if len(shapes) > 1:
        raise InvalidValueError(
            f"{name!r}: its rows have different shapes, {sorted(shapes)}. Write None for each "
            "missing value."
        )
    shape = shapes.pop() if shapes else ()
    values, gaps = (
        np.stack([part if part.shape == shape else np.full(shape, part) for part in side])
        for side in zip(*parts, strict=True)
    )
    return np.where(gaps, np.array(None), values) if gaps.any() else values


def typed(values: Array, support: Support) -> Array:
    """Values that the support contains, in its own type."""
    if isinstance(support, Finite):
        return support.labels[support.codes(values)]
    return values.astype(support.dtype, copy=False)


def outside(name: Name, values: Array, support: Support, bad: Array) -> str:
    """Words for the first element of one value where `bad` is set."""
    position = tuple(np.argwhere(bad)[0].tolist())
    value = values[position]
    where = f" at index {position[0] if len(position) == 1 else position}" if position else ""
    shown = value.item() if isinstance(value, np.generic) else value
    return f"{name!r}{where}: expected {support.describe()}, got {shown!r}."


def embed(name: Name, raws: Sequence[Any], support: Embedding, job: Job | None) -> Array:
    """(len(raws), size) features. Equal texts are encoded once."""
    encoder = support.encoder
    assert encoder is not None
    if encoder.encode is None:
        raise UnsupportedError(
            f"{name!r} needs the encoder {encoder.id!r}, version {encoder.version!r}. Load the "
            "model "
            f"with task=, or give the {support.size} features themselves."
        )
    known: dict[Any, Array] = {}
    features = np.empty((len(raws), support.size))
    for row, raw in enumerate(raws):
        key = raw if isinstance(raw, str | bytes) else row
        if key not in known:
            known[key] = _encode(name, encoder.encode(raw), support, job)
        features[row] = known[key]
    return features


def _encode(name: Name, encoded: Any, support: Embedding, job: Job | None) -> Array:
    if inspect.isawaitable(encoded):
        if job is None:
            getattr(encoded, "close", int)()
            raise UnsupportedError(
                f"The encoder of {name!r} is async, and this call cannot await. Encode the column "
                f"first, and give its {support.size} features a row."
            )
        encoded = job.on_loop(lambda: encoded)
    if job is not None:
        job.check()
    vector = np.asarray(encoded, float)
    if vector.shape != support.shape or not np.isfinite(vector).all():
        raise InvalidValueError(
            f"The encoder of {name!r} must give {support.size} finite numbers; it gave shape "
            f"{vector.shape}{'' if np.isfinite(vector).all() else ' with some not finite'}."
        )
    return vector
