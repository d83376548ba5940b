"""Draws for a chunk of observations: from the network, inside all bounds, with derived values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.compiler.interpreter import Interpreter
from foerster_async.compiler.problem import Problem
from foerster_async.compiler.task import Task
from foerster_async.data.tables import Table
from foerster_async.errors import UnsupportedError
from foerster_async.fitted.model import Fitted
from foerster_async.inference import focused
from foerster_async.inference.query import Query
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.simulation.replay import Replay, replay

REDRAWS, FEWEST_REDRAWN = 8, 256
OUT_OF_BOUNDS = (
    "Few or no draws respect the bounds that sites set for each other, so this observation is all "
    "but impossible under the simulator."
)
Possible = Callable[[Mapping[Name, Array]], Any]
"""For columns of draws, which of them the simulator could have made."""


@dataclass(frozen=True)
class Drawn:
    table: Table
    values: dict[Name, Array]
    """(rows, draws, ...) for each variable, observed ones included, and each derived value."""
    warnings: dict[int, list[str]]


def draw(
    fitted: Fitted,
    table: Table,
    draws: int,
    rngs: Sequence[np.random.Generator],
    derived: Sequence[Name],
    job: Job,
) -> Drawn:
    query = Query.of(fitted, table)
    values = _from_network(fitted, table, query, draws, rngs, job)
    warnings = unusual(fitted, query, "the learned posterior is an extrapolation")
    for row, sentences in unlike_designs(fitted, table):
        warnings.setdefault(row, []).extend(sentences)

    def redrawn(possible: Possible) -> dict[Name, Array]:
        inside = _each_draw(possible, values)
        own = {name: c if c.flags.writeable else c.copy() for name, c in values.items()}
        for row in np.flatnonzero(~inside.all(1)).tolist():
            one, columns = table.part(slice(row, row + 1)), {n: c[row] for n, c in own.items()}
            if not _redraw(fitted, one, columns, inside[row], possible, rngs[row], job):
                warnings.setdefault(row, []).append(OUT_OF_BOUNDS)
        return own

    if fitted.problem.has_bounds:
        values = redrawn(fitted.problem.within_bounds)
    try:
        return Drawn(table, with_derived(fitted.runnable, values, derived, job), warnings)
    except Exception:
        # A network also draws a little where the simulator raises, and so has no mass.
        task = fitted.runnable
        if task is None or task.plan() is None:
            raise
    values = redrawn(
        lambda each: _runs(task, each, derived, job) & fitted.problem.within_bounds(each)
    )
    return Drawn(table, with_derived(fitted.runnable, values, derived, job), warnings)


def _runs(task: Task, values: Mapping[Name, Array], derived: Sequence[Name], job: Job) -> Array:
    """For each draw, whether the batched program is sure of its derived values."""
    run = Replay(task, _no_noise(task, values), job, derived)
    return ~run.batches(task.plan(derived, list(values)), lambda rows: Interpreter(rows, values))[1]


def _no_noise(task: Task, values: Mapping[Name, Array]) -> Array:
    return np.broadcast_to(0.0, (len(next(iter(values.values()))), task.noise_width))


def flat(columns: Mapping[Name, Array]) -> dict[Name, Array]:
    """Columns of (rows, draws, ...), with the rows and the draws on one axis."""
    return {name: column.reshape(-1, *column.shape[2:]) for name, column in columns.items()}


def with_derived(
    task: Task | None, values: dict[Name, Array], names: Sequence[Name], job: Job
) -> dict[Name, Array]:
    """Columns of (rows, draws, ...), and those derived from them if there is a program to run."""
    if not names or task is None:
        return values
    leading = next(iter(values.values())).shape[:2]
    found = derive(task, flat(values), names, job)
    return values | {name: c.reshape(*leading, *c.shape[1:]) for name, c in found.items()}


def derive(
    task: Task, values: dict[Name, Array], names: Sequence[Name], job: Job
) -> dict[Name, Array]:
    """Derived values for draws of the variables. No noise reaches them, so none is drawn."""
    noise = _no_noise(task, values)
    return replay(task, noise, lambda rows: Interpreter(rows, values), job, names, list(values))


def _from_network(
    fitted: Fitted,
    table: Table,
    query: Query,
    draws: int,
    rngs: Sequence[np.random.Generator],
    job: Job,
) -> dict[Name, Array]:
    if fitted.focus is not None:
        found = focused.draws(fitted, table, draws, rngs, job)
        names = [name for name, each in fitted.problem.schema.items() if each.support.drawable]
        return {n: joined(fitted.problem, table, n, found.get(n), draws) for n in names}
    if fitted.likelihood is not None:
        from foerster_async.inference.trials import draws_for  # whose samplers import this module

        return draws_for(fitted, table, draws, rngs, job)
    codec, unknown = fitted.codec, np.asarray(query.wanted.any(0))
    if unknown.any():
        slots = fitted.network.draw(
            fitted.parameters, query.values, query.observed, query.wanted, draws, rngs, job.check
        )
    values = {}
    for name, variable in fitted.problem.schema.items():
        if not variable.support.drawable:
            continue
        place = codec.slots.of[name]
        drawn = None
        if unknown[place].any():
            if not query.wanted[:, place].all():
                slots[..., place] = np.where(query.wanted[:, None, place], slots[..., place], 0)
            if not np.isfinite(slots[..., place]).all():
                raise UnsupportedError(
                    f"The network's draws of {name!r} are not finite. Train it again."
                )
            drawn = np.ascontiguousarray(codec.decode(slots, name))
        values[name] = joined(fitted.problem, table, name, drawn, draws)
    return values


def joined(problem: Problem, table: Table, name: Name, drawn: Array | None, draws: int) -> Array:
    """(rows, draws, ...): a variable's observed elements, and `drawn` for the others."""
    column = table.values[name][:, None] if name in table.values else None
    if drawn is not None:
        column = drawn if column is None else np.where(table.present[name][:, None], column, drawn)
    assert column is not None
    if (plates := problem.plates_of[name]) and not (exists := table.exists(problem, name)).all():
        # An absent member copies the first, so that the whole row can always be replayed.
        column = np.where(exists[:, None], column, column[:, :, *[slice(1)] * len(plates)])
    shape = (table.rows, draws, *problem.schema[name].shape)
    return column if column.shape == shape else np.broadcast_to(column, shape)


def _each_draw(possible: Possible, values: Mapping[Name, Array]) -> Array:
    """(rows, draws) from columns of (rows, draws, ...)."""
    return np.reshape(possible(flat(values)), next(iter(values.values())).shape[:2])


def _redraw(
    fitted: Fitted,
    one: Table,
    values: dict[Name, Array],
    inside: Array,
    possible: Possible,
    rng: np.random.Generator,
    job: Job,
) -> bool:
    """Replace the impossible draws. Rejection only removes what the network got wrong."""
    query, bad = Query.of(fitted, one), np.flatnonzero(~inside)
    count = max(len(inside), FEWEST_REDRAWN)
    for _ in range(REDRAWS):
        fresh = _from_network(fitted, one, query, count, [rng], job)
        good = np.flatnonzero(_each_draw(possible, fresh))[: len(bad)]
        for name, column in values.items():
            column[bad[: len(good)]] = fresh[name][0, good]
        bad = bad[len(good) :]
        if not len(bad):
            return True
    good = np.setdiff1d(np.arange(len(inside)), bad)
    if len(good):
        copies = rng.choice(good, len(bad))
        for column in values.values():
            column[bad] = column[copies]
    return False


def unlike_designs(fitted: Fitted, table: Table) -> Iterator[tuple[int, list[str]]]:
    """The rows whose `given` inputs are unlike the examples that training varied."""
    problem = fitted.problem
    if problem.design is None or fitted.focus is not None:
        return
    exists = {name: table.exists(problem, name) for name in problem.given}
    for row in range(table.rows):
        own = ({name: columns[name][row] for name in exists} for columns in (table.values, exists))
        if sentences := problem.design.warnings(*own):
            yield row, sentences


def unusual(fitted: Fitted, query: Query, consequence: str) -> dict[int, list[str]]:
    if fitted.focus is not None or fitted.likelihood:  # each judges observations by itself
        return {}
    layout, sampled = fitted.codec.layout, fitted.sample.codec.layout
    found = fitted.detector.outliers(layout, sampled, query.reals, query.values, query.observed)
    names, warnings = list(fitted.problem.schema) if found else [], {}
    for row, (slots, jointly) in found.items():
        variables = sorted(set(layout.variable[slots].tolist()))
        listed = ", ".join(repr(names[variable]) for variable in variables[:8])
        what = f"combination of values in {listed}" if jointly else listed
        warnings[row] = [
            f"The observed {what} is unlike anything simulated, so {consequence}. "
            "Check the values and their units, or widen the simulator's priors."
        ]
    return warnings
