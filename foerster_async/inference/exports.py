"""Draws in ArviZ's container.

ArviZ computes on whole arrays of numbers. So labels become codes, and an array with places that
hold nothing is flattened to the places that do.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from foerster_async.data.bank import by_stem, stems_of
from foerster_async.data.members import Members
from foerster_async.errors import InvalidValueError
from foerster_async.model.names import Name, NameIndex, as_name, label, parts, suggest
from foerster_async.model.supports import Array, Finite
from foerster_async.runtime.extras import require

if TYPE_CHECKING:
    from foerster_async.inference.posterior import Posterior

Columns = Mapping[Name, Array]
Dims = Mapping[Name, Sequence[str]]
POINTWISE = ("observed_data", "constant_data", "posterior_predictive", "log_likelihood")
"""The groups in which even a single value has an axis, which ArviZ expects of data."""
Container = Any
"""`arviz.InferenceData` before ArviZ 1.0, and `xarray.DataTree` since."""


@dataclass(frozen=True)
class _Axis:
    name: str
    ticks: Array
    """The labels along it. Those of an inner plate have the outer plates' axes first."""


@dataclass(frozen=True)
class _Variable:
    values: Array
    """(draws, ...)"""
    axes: Sequence[_Axis]
    labels: Sequence[object] = ()
    """What its codes stand for."""


class Export:
    """Collects ArviZ's groups. A site has the same axes and codes in all of them."""

    def __init__(
        self,
        names: NameIndex,
        members: Members | None,
        dims: Dims | None = None,
        coords: Mapping[str, Any] | None = None,
    ) -> None:
        """`dims` names the axes of some sites, and `coords` labels the entries of some axes."""
        self._arviz = require("arviz", "arviz")
        self._names, self._members, self._coords = names, members, dict(coords or {})
        self._dims = {names.find(name) or name: given for name, given in (dims or {}).items()}
        self._groups: dict[str, dict[str, _Variable]] = {}
        self._labels: dict[Name, list[object]] = {}
        self._shapes: dict[Name, tuple[int, ...]] = {}

    def stacked(self, columns: Columns, shown: Iterable[Name] | None = None) -> dict[Name, Array]:
        """Stems stacked, and masked at absent members and at the sites that a stem lacks."""
        whole = dict(columns)
        if self._members:
            whole = {name: self._members.without_absent(name, c) for name, c in columns.items()}
        for stem, sites in stems_of(columns).items() if shown is None else ():
            like, all_sites = whole[sites[0]], self._names.members(stem, "")
            if len({self._shape(site) for site in all_sites}) == 1:
                gap = np.ma.masked_array(np.ma.getdata(like), True)
                whole |= {site: gap for site in all_sites if site not in columns}
        return by_stem(whole, columns if shown is None else shown, self._names)

    def add(
        self, group: str, columns: Columns, kept: Columns | None = None, suffix: str = ""
    ) -> None:
        """`columns` are `stacked`, with draws first. A group of data has one draw.

        A site is flattened to the places that are `kept`, a mask of its leading axes, or else to
        the members that exist. Other masked places become NaN. `suffix` is added to each name.
        """
        for name, column in columns.items():
            shape = self._shapes.setdefault(name, column.shape[1:])
            values, labels = self._numbers(name, column)
            variable = _Variable(values, self._axes(name, shape)[: column.ndim - 1], labels)
            if not shape and group in POINTWISE:
                only = _Axis(f"{label(name)}_dim_0".replace("/", "_"), np.arange(1))
                variable = _Variable(values[:, None], [only], labels)
            variable = _flattened(variable, (kept or {}).get(name, self._existing(name)))
            # A tree of groups would take a slash for a path.
            self._groups.setdefault(group, {})[label(name).replace("/", "_") + suffix] = variable

    def container(self, leading: tuple[str, Sequence[object]] | None = None) -> Container:
        """With one chain. `leading` names and labels an axis that the draws are split along."""
        for name in self._dims.keys() - self._shapes.keys():
            offer = suggest(as_name(name), self._shapes)
            raise InvalidValueError(f"dims has the unknown name {name!r}. {offer}")
        xarray = require("xarray", "arviz")
        groups = {}
        for group, variables in self._groups.items():
            groups[group] = xarray.Dataset(*_dataset(variables, "data" not in group, leading))
        # pip gives Python 3.11 the releases before 1.0.
        if self._arviz.__version__.startswith("0."):
            return self._arviz.InferenceData(**groups)
        return xarray.DataTree.from_dict(groups)

    def _shape(self, site: Name) -> tuple[int, ...] | None:
        variable = self._members.problem.schema.get(site) if self._members else None
        return None if variable is None else variable.shape

    def _existing(self, name: Name) -> Array:
        if self._members is None:
            return np.array(True)
        stem = self._names.stacked_shape(name) if self._names.is_stem(name) else ()
        exists = self._members.exists(self._names.members(name, "")[0])
        return np.broadcast_to(exists, (*stem, *exists.shape))

    def _numbers(self, name: Name, column: Array) -> tuple[Array, Sequence[object]]:
        values, gaps = np.ma.getdata(column), np.ma.getmaskarray(column)
        if values.dtype.kind in "biuf":
            numbers = values.astype(np.int8) if values.dtype == bool else values
            return (np.ma.masked_array(numbers, gaps) if gaps.any() else numbers), ()
        schema = self._members.problem.schema if self._members else {}
        supports = [
            schema[site].support for site in self._names.members(name, "") if site in schema
        ]
        declared = [value for each in supports if isinstance(each, Finite) for value in each.values]
        met = sorted(set(values[~gaps].tolist()), key=str)
        labels = list(dict.fromkeys([*declared, *self._labels.get(name, ()), *met]))
        self._labels[name] = labels
        code_of = {value: code for code, value in enumerate(labels)}
        codes = np.reshape([code_of.get(item, 0) for item in values.ravel().tolist()], values.shape)
        return np.ma.masked_array(codes, gaps), labels

    def _axes(self, name: Name, shape: tuple[int, ...]) -> list[_Axis]:
        """Those of a stem have its sites' indices, and those of a plate its name and labels."""
        axes = [_Axis(f"{label(name)}_dim_{i}", np.arange(size)) for i, size in enumerate(shape)]
        indices = _indices(self._names, name)
        for i, along in enumerate(indices):
            axes[i] = _Axis(axes[i].name, np.array(along))
        if self._members:
            plates = self._members.plates_of(self._names.members(name, "")[0])
            for i, plate in enumerate(plates, len(indices)):
                axes[i] = _Axis(label(plate.name), self._members.label_array(plate))
        given = self._dims.get(name, [axis.name for axis in axes])
        if isinstance(given, str) or len(given) != len(shape):
            raise InvalidValueError(
                f"dims of {name!r} must be a list with a name for each axis of {shape}, not "
                f"{given!r}."
            )
        for i, (axis, size) in enumerate(zip(given, shape, strict=True)):
            ticks = np.asarray(self._coords[axis]) if axis in self._coords else axes[i].ticks
            if ticks.shape[-1:] != (size,):
                raise InvalidValueError(f"coords of {axis!r} must be a list of {size} labels.")
            axes[i] = _Axis(axis.replace("/", "_"), ticks)
        return axes


def of_posterior(
    posterior: "Posterior", dims: Dims | None, coords: Mapping[str, Any] | None, filled_apart: bool
) -> Export:
    """With the draws. `filled_apart` puts data whose gaps were filled in into `predictions`."""
    problem = posterior.problem
    export = Export(
        NameIndex([*problem.schema, *problem.derived, *problem.hidden]),
        posterior.members,
        dims,
        coords,
    )
    drawn, data = export.stacked(posterior.columns, posterior), observed(posterior, export)
    filled = {name: drawn[name] for name in drawn.keys() & data.keys() if filled_apart}
    filled = filled if len(filled) < len(drawn) else {}
    export.add("posterior", {name: c for name, c in drawn.items() if name not in filled})
    export.add("predictions", {name: c for name, c in drawn.items() if name in filled})
    return export


def observed(posterior: "Posterior", export: Export) -> dict[Name, Array]:
    """The observed values as one draw, stacked, and masked where there are none."""
    table = posterior.observation
    return export.stacked(
        {
            name: np.ma.masked_array(values, ~table.present[name])
            for name, values in table.values.items()
            if table.present[name].any() or name in table.bounds
        }
    )


def of_draws(
    worlds: Mapping[object, Columns],
    members: Members | None,
    dims: Dims | None,
    coords: Mapping[str, Any] | None,
    axis: str | None = None,
) -> Container:
    """Simulated draws as the group `posterior`, which all of ArviZ's tools read.

    Several `worlds` lie along a first `axis`, with the sites that all of them have.
    """
    first, *others = worlds.values()
    names = [name for name in first if all(name in other for other in others)]
    export = Export(NameIndex(names), members, dims, coords)
    joined = {name: np.ma.concatenate([each[name] for each in worlds.values()]) for name in names}
    export.add("posterior", export.stacked(joined, names))
    return export.container(None if axis is None else (axis, list(map(str, worlds))))


def _flattened(variable: _Variable, kept: Array) -> _Variable:
    """One axis in place of those of `kept`. Its labels are theirs, joined by commas."""
    if kept.all() or not kept.ndim:
        return variable
    at, merged = np.nonzero(kept), variable.axes[: kept.ndim]
    ticks = [axis.ticks[at[i + 1 - axis.ticks.ndim : i + 1]] for i, axis in enumerate(merged)]
    joined = [",".join(map(str, each)) for each in zip(*ticks, strict=True)]
    axis = _Axis(merged[-1].name, ticks[0] if len(ticks) == 1 else np.array(joined))
    axes = [axis, *variable.axes[kept.ndim :]]
    return dataclasses.replace(variable, values=variable.values[:, kept], axes=axes)


def _dataset(
    variables: Mapping[str, _Variable], drawn: bool, leading: tuple[str, Sequence[object]] | None
) -> tuple[dict[str, Any], dict[str, Array]]:
    """The variables and the coordinates of one group."""
    arrays, coords = {}, dict[str, Array]()
    for name, variable in variables.items():
        values = np.array(variable.values)  # a copy, without any mask
        if np.ma.is_masked(variable.values):
            values = np.where(np.ma.getmaskarray(variable.values), np.nan, values)
        axes = list(variable.axes)
        if leading:
            values = values.reshape(len(leading[1]), -1, *values.shape[1:]).swapaxes(0, 1)
            axes.insert(0, _Axis(leading[0], np.array(leading[1])))
        if drawn:
            axes[:0] = _Axis("chain", np.arange(1)), _Axis("draw", np.arange(len(values)))
        attributes = {"labels": list(map(str, variable.labels))} if variable.labels else {}
        names = list(_claimed(name, axes, coords))
        arrays[name] = names, values[None] if drawn else values[0], attributes
    for name in arrays.keys() & coords.keys():
        raise InvalidValueError(
            f"ArviZ would take the site {name!r} for the axis of that name. Rename the site, or "
            "leave it out with fa.infer(targets=)."
        )
    return arrays, coords


def _claimed(site: str, axes: Iterable[_Axis], coords: dict[str, Array]) -> Iterator[str]:
    """The axes' names. One that another site uses with other labels gets this site's name too."""
    for axis in axes:
        rows = axis.ticks.reshape(-1, axis.ticks.shape[-1])
        ticks = rows[0] if (rows == rows[0]).all() else np.arange(rows.shape[1])
        if ticks.dtype == object:
            plain = set(map(type, ticks)) in ({int}, {float})
            ticks = np.array(ticks.tolist() if plain else list(map(str, ticks)))
        same = np.array_equal(coords.setdefault(axis.name, ticks), ticks)
        name = axis.name if same else f"{site}_{axis.name}"
        coords[name] = ticks
        yield name


def _indices(names: NameIndex, name: Name) -> list[list[Any]]:
    """Along each axis of a stacked stem, the indices in its sites' names."""
    if not names.is_stem(name):
        return []
    tails = [parts(member)[len(parts(name)) :] for member in names.members(name, "")]
    if {len(tail) for tail in tails} != {len(names.stacked_shape(name))}:
        return [[",".join(map(str, tail)) for tail in tails]]
    return [list(dict.fromkeys(axis)) for axis in zip(*tails, strict=True)]
