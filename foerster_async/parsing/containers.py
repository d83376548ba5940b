"""Series and frames of pandas, polars and pyarrow, as NumPy columns that keep their labels."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.errors import InvalidValueError
from foerster_async.model.names import MOST_AXES
from foerster_async.model.supports import Array

Index = Any
"""A `pandas.Index`, or None where the rows have no labels."""


@dataclass(frozen=True)
class Series:
    """`values` are an array, masked where they are null, or a list of cells."""

    values: Any
    index: Index = None
    name: Any = None

    def __len__(self) -> int:
        return len(self.values)


@dataclass(frozen=True)
class Frame:
    columns: list[Series]
    rows: int
    index: Index = None

    def __len__(self) -> int:
        return self.rows

    def items(self) -> list[tuple[Any, Series]]:
        return [(column.name, column) for column in self.columns]


def _is_container(kind: type) -> bool:
    signs = "to_numpy", "columns"
    return issubclass(kind, Series | Frame | Mapping) or any(hasattr(kind, s) for s in signs)


is_container: Callable[[type], bool] = functools.lru_cache(256)(_is_container)
"""Whether values of this type may hold labels or nulls that `np.asarray` would lose."""


def is_gap(value: object) -> bool:
    """Whether this marks a missing value. NaN does not, since it may be a failed computation."""
    pandas = sys.modules.get("pandas")
    return value is None or value is np.ma.masked or (pandas is not None and value is pandas.NA)


def is_nan(value: object) -> bool:
    return isinstance(value, float | np.floating) and value != value


def objects(items: Sequence[Any]) -> Array:
    """A flat array of these objects. `np.array` would take tuples apart, and make numbers texts."""
    return np.fromiter(items, object, len(items))


def length_of(value: Any) -> int | None:
    """The length of a list, an array, a series or a frame, and None for anything else."""
    listed = isinstance(value, list | tuple | range | Series | Frame)
    return len(value) if listed or getattr(value, "ndim", 0) > 0 else None


def count_axes(value: object) -> int:
    """How deep lists, arrays, series and frames lie in a value, judged by its first items."""
    axes = 0
    while axes < MOST_AXES:
        value = opened(value)
        if isinstance(value, Frame):
            return axes + 2
        value = value.values if isinstance(value, Series) else value
        of_objects = isinstance(value, np.ndarray) and value.dtype == object and value.ndim
        if not (of_objects or isinstance(value, list | tuple)):
            return axes + getattr(value, "ndim", isinstance(value, range))
        filled = (item for item in value if not (is_gap(item) or is_nan(item)))
        axes, value = axes + 1, next(filled, None)
    return axes


def index_level(index: Index, level: object) -> Series:
    """One level of an index, as a column beside the others."""
    return Series(opened(index.get_level_values(level).to_series()).values, index)


def is_listed(value: object) -> bool:
    """Whether this holds a known number of items, and is no text."""
    return isinstance(value, Sized) and np.iterable(value) and not isinstance(value, str | bytes)


def holds_containers(value: object, depth: int = MOST_AXES) -> bool:
    """Whether any item of a list is a container, looking `depth` lists deep."""
    if not isinstance(value, list | tuple) and getattr(value, "dtype", None) != np.dtype(object):
        return False
    level = value if np.iterable(value) else ()
    for remaining in reversed(range(depth)):
        kinds = set(map(type, level))
        if any(map(is_container, kinds)):
            return True
        if not remaining or kinds.isdisjoint((list, tuple)):
            break
        level = [item for part in level if type(part) in (list, tuple) for item in part]
    return False


def opened(value: Any) -> Any:
    """A library's series or frame as a `Series` or a `Frame`. Anything else is left as it is."""
    if not is_container(type(value)) or isinstance(value, Series | Frame | Mapping):
        return value
    import narwhals.stable.v2 as nw  # it takes longer than a hundred posteriors
    from narwhals.exceptions import DuplicateError

    if (xarray := sys.modules.get("xarray")) and isinstance(value, xarray.DataArray):
        if value.ndim > 2:
            return Series(list(value), value.get_index(value.dims[0]).rename(None))
        value = value.to_pandas() if value.ndim else value.to_numpy()
    try:
        wrapped: Any = nw.from_native(value, pass_through=True, allow_series=True)
    except DuplicateError as error:
        raise InvalidValueError(f"{error}\nKeep one column of each name.") from None
    if isinstance(wrapped, nw.LazyFrame):
        wrapped = wrapped.collect()
    if isinstance(wrapped, nw.Series):
        return Series(_values(wrapped), nw.maybe_get_index(wrapped), _heading(value, wrapped))
    if isinstance(wrapped, nw.DataFrame):
        index = nw.maybe_get_index(wrapped)
        columns = [Series(_values(c), index, c.name) for c in wrapped.iter_columns()]
        return Frame(columns, len(wrapped), index)
    if isinstance(getattr(value, "dtype", None), np.dtype):
        return np.asarray(value) if np.ndim(value) else value
    # The other bare arrays of those libraries, such as `pandas.array`, give their nulls this way.
    return value.tolist() if hasattr(value, "tolist") else value


def _heading(native: Any, series: Any) -> Any:
    return series.name if getattr(native, "name", None) is not None else None


def _values(series: Any) -> Any:
    native = series.to_native()
    if isinstance(getattr(native, "dtype", None), np.dtype):
        return native.to_numpy()  # it has no nulls, though narwhals calls its NaN so
    if series.dtype.is_nested():
        return series.to_list()
    if not series.null_count():
        return series.to_numpy()
    nulls = series.is_null()
    given, gaps = series.filter(~nulls).to_numpy(), nulls.to_numpy()
    values = np.zeros(len(gaps), given.dtype)
    values[~gaps] = given
    return np.ma.masked_array(values, gaps)


def columns_of(table: object) -> Any:
    """A frame as a dict of columns, and a series as a dict by label. Anything else is as it was."""
    found = opened(table)
    if isinstance(found, Series) and found.index is not None:
        return dict(zip(found.index.tolist(), cells(found.values), strict=True))
    if isinstance(found, Frame):
        return {heading: without_labels(column) for heading, column in found.items()}
    return table


def without_labels(value: object) -> Any:
    """A series or a frame in the order that it has, with NaN or None for each null."""
    found = opened(value)
    if isinstance(found, Frame):
        if not found.columns:
            return np.zeros((found.rows, 0))
        return np.stack([without_labels(column) for column in found.columns], 1)
    values = found.values if isinstance(found, Series) else found
    if not np.ma.isMaskedArray(values):
        return values
    gap: Any = np.nan if values.dtype.kind in "biuf" else None
    return np.where(values.mask, gap, values.data)


def cells(values: Any) -> list[Any]:
    """The items along the first axis, with None for each that is masked."""
    return values.tolist() if np.ma.isMaskedArray(values) and values.ndim == 1 else list(values)
