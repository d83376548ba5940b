"""Draws in ArviZ's container."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from foerster_async.compiler.problem import Problem
from foerster_async.data.bank import by_stem, stems_of
from foerster_async.errors import InvalidValueError
from foerster_async.model.names import Name, label, parts, suggest
from foerster_async.model.supports import Array, Finite
from foerster_async.runtime.extras import require


def to_arviz(
    problem: Problem,
    groups_of_draws: Mapping[str, Mapping[Name, Array]],
    observed: Mapping[Name, Array],
    dims: Mapping[Name, Sequence[str]],
    coords: Mapping[str, Any],
) -> Any:
    """One chain. Each group of draws has them as its first axis, and `observed` has none."""
    arviz = require("arviz", "arviz")
    labels_of: dict[Name, list[Any]] = {}
    groups_of_draws = {
        group: {name: _numbers(problem, name, c, labels_of) for name, c in draws.items()}
        for group, draws in groups_of_draws.items()
    }
    observed = {name: _numbers(problem, name, v, labels_of) for name, v in observed.items()}
    shapes = {name: value.shape for name, value in observed.items()}
    for draws in groups_of_draws.values():
        shapes |= {name: column.shape[1:] for name, column in draws.items()}
    for name, given in dims.items():
        if name not in shapes:
            raise InvalidValueError(f"dims has the unknown name {name!r}. {suggest(name, shapes)}")
        if isinstance(given, str) or len(given) != len(shapes[name]):
            raise InvalidValueError(
                f"dims of {name!r} must be a list with a name for each axis of {shapes[name]}, not "
                f"{given!r}."
            )
    named: dict[str, list[str]] = {}
    ticks: dict[str, Any] = {}
    for name, shape in shapes.items():
        axes = named[label(name)] = list(dims.get(name) or _axes(problem, name, len(shape)))
        ticks |= dict(zip(axes, _indices(problem, name), strict=False))
    all_axes = {"chain", "draw"}.union(*named.values())
    for name in shapes:
        if label(name) in all_axes:
            raise InvalidValueError(
                f"ArviZ would take the site {name!r} for the axis of that name. Rename the site, "
                "or leave it out with fa.infer(targets=)."
            )
    groups = {
        group: {label(name): column[None] for name, column in draws.items()}
        for group, draws in groups_of_draws.items()
    }
    groups["observed_data"] = {label(name): value for name, value in observed.items()}
    groups = {name: group for name, group in groups.items() if group}
    labels = {
        "dims": {n: axes for n, axes in named.items() if axes},
        "coords": ticks | dict(coords),
    }
    labels |= {f"pred_{kind}": given for kind, given in labels.items()}
    # pip gives Python 3.11 the releases before 1.0, which take the groups as keywords.
    if arviz.__version__[0] == "0":
        data = arviz.from_dict(**groups, **labels)
    else:
        data = arviz.from_dict(groups, **labels)
    for name, values in labels_of.items():
        for group in (group for group in groups if label(name) in groups[group]):
            data[group][label(name)].attrs["labels"] = list(map(str, values))
    return data


def observed_data(problem: Problem, seen: Mapping[Name, Array]) -> dict[Name, Array]:
    """Columns of one row as values, stems stacked. A site that a stem lacks is a gap in it."""
    whole = dict(seen)
    for stem, sites in stems_of(seen).items():
        like = seen[sites[0]]
        gap = np.full(like.shape, np.nan if like.dtype.kind in "biuf" else None)
        lacking = [site for site in problem.names.members(stem, "") if site not in seen]
        shapes = {getattr(problem.schema.get(site), "shape", None) for site in lacking}
        if stem not in seen and shapes == {problem.schema[sites[0]].shape}:
            whole |= dict.fromkeys(lacking, gap)
    return {name: column[0] for name, column in by_stem(whole, seen, problem.names).items()}


def _numbers(problem: Problem, name: Name, values: Array, labels_of: dict[Name, Any]) -> Array:
    """ArviZ computes only with numbers. A label becomes its position in `labels_of[name]`."""
    if values.dtype.kind in "biuf":
        return values.astype(np.int8) if values.dtype == bool else values
    items = values.ravel().tolist()
    if name not in labels_of:
        sites = problem.names.members(name, "") if name in problem.names else []
        supports = [problem.schema[site].support for site in sites if site in problem.schema]
        declared = [value for s in supports if isinstance(s, Finite) for value in s.values]
        met = sorted({item for item in items if item is not None and item == item}, key=str)
        labels_of[name] = list(dict.fromkeys([*declared, *met]))
    codes = {value: code for code, value in enumerate(labels_of[name])}
    return np.array([codes.get(item, np.nan) for item in items]).reshape(values.shape)


def _axes(problem: Problem, name: Name, count: int) -> list[str]:
    """The sites of a `repeat` share an axis with its name. Others are named for their site."""
    axes = [f"{label(name)}_dim_{axis}" for axis in range(count)]
    if (trials := next(iter(problem.plates_of[name]), None)) is not None:
        axes[0] = label(trials.name)
    return axes


def _indices(problem: Problem, name: Name) -> list[list[Any]]:
    """Along each axis of a stacked stem, the indices in its sites' names."""
    if not problem.names.is_stem(name):
        return []
    tails = [parts(member)[len(parts(name)) :] for member in problem.names.members(name, "")]
    if {len(tail) for tail in tails} != {len(problem.names.stacked_shape(name))}:
        return [[",".join(map(str, tail)) for tail in tails]]
    return [list(dict.fromkeys(axis)) for axis in zip(*tails, strict=True)]
