"""Draws for many questions, from the model or from a sampler of the user's own."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from foerster_async.checks.tested_model import DRAWS, TestedModel
from foerster_async.data.bank import lookup
from foerster_async.data.codec import Columns
from foerster_async.data.members import with_lists
from foerster_async.data.table_reader import TableReader
from foerster_async.data.tables import Table
from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.inference.drawing import draw, flat
from foerster_async.model.names import Name, as_name, parts
from foerster_async.model.supports import Array
from foerster_async.parsing.containers import is_container, opened
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream, generator

Sampler = Callable[[dict[Name, Any], int, np.random.Generator], Any]
"""`(observed, draws, rng)` to a mapping of names to draws, or a `Posterior`. It may be async."""

CHUNK_VALUES = 2**19


def checked_sampler(sampler: Sampler | None) -> Sampler | None:
    if sampler is not None and not callable(sampler):
        raise InvalidTypeError(
            f"sampler must be a function of (observed, draws, rng), not {sampler!r}."
        )
    return sampler


def answers(
    tested: TestedModel,
    sampler: Sampler | None,
    columns: Columns,
    observed: Array,
    draws: int,
    seeds: tuple[int, int],
    job: Job,
) -> Iterator[tuple[slice, dict[Name, Array]]]:
    """Chunks of rows, each with its (rows, draws, ...) values. `seeds` is (seed, counter)."""
    size = max(CHUNK_VALUES // (draws * tested.slots.count), 1)
    names = None
    for start in range(0, len(observed), size):
        rows = slice(start, min(start + size, len(observed)))
        table = tested.table({name: c[rows] for name, c in columns.items()}, observed[rows], rows)
        path = seeds[0], Stream.CHECKS, DRAWS, seeds[1]
        rngs = [generator(*path, row) for row in range(rows.start, rows.stop)]
        if sampler is None:
            assert tested.fitted is not None
            yield rows, draw(tested.fitted, table, draws, rngs, (), job).values
            continue
        given = [
            _ask(tested, sampler, seen, table.part(slice(row, row + 1)), draws, rngs[row], job)
            for row, seen in enumerate(_observations(tested, table))
        ]
        names = names or set(given[0])
        if any(set(one) != names for one in given):
            raise InvalidValueError("The sampler must give the same names for every row.")
        yield rows, _stacked(tested, table, given, draws, job)


def reals(tested: TestedModel, values: Columns) -> Array:
    """(rows, draws, slots) on the real line, from (rows, draws, ...) columns."""
    rows, draws = next(iter(values.values())).shape[:2]
    return tested.reals(flat(values), rows * draws).reshape(rows, draws, -1)


def _ask(
    tested: TestedModel,
    sampler: Sampler,
    observed: dict[Name, Any],
    observation: Table,
    draws: int,
    rng: np.random.Generator,
    job: Job,
) -> dict[Name, Any]:
    """The sampler's draws for one row, which it gets as `observed`."""
    with job.interruptible():
        given = sampler(observed, draws, rng)
    if inspect.isawaitable(pending := given):
        try:
            given = job.on_loop(lambda: pending)
        except BaseException:
            getattr(pending, "close", int)()  # cancellation may have come before it began
            raise
    given = opened(given)
    if not hasattr(given, "items") or not (columns := dict(given.items())):
        raise InvalidTypeError(
            f"The sampler must give a mapping of names to draws, not {repr(given)[:60]}."
        )
    labelled = any(is_container(type(c)) or np.ma.is_masked(c) for c in columns.values())
    if labelled or tested.problem.plates:  # joining the rows would lose labels, gaps and counts
        columns = _read(tested, columns, observation, job)
    for name, column in columns.items():
        if not getattr(column, "ndim", isinstance(column, list | tuple)) or len(column) != draws:
            raise InvalidValueError(
                f"The sampler must give {draws} draws of {name!r}, draws first."
            )
    # Plain arrays are read later, all rows at once. The sampler may reuse them meanwhile.
    return {n: np.array(c) if hasattr(c, "ndim") else list(c) for n, c in columns.items()}


def _stacked(
    tested: TestedModel, table: Table, given: list[dict[Name, Any]], draws: int, job: Job
) -> dict[Name, Array]:
    """(rows, draws, ...) from the draws of each row of `table`."""
    columns = {}
    for name in given[0]:
        each = [one[name] for one in given]
        alike = all(getattr(c, "shape", None) == getattr(each[0], "shape", ()) for c in each)
        columns[name] = np.concatenate(each) if alike else [value for c in each for value in c]
    values = columns if tested.problem.plates else _read(tested, columns, table, job)
    return {n: np.reshape(c, (len(given), draws, *np.shape(c)[1:])) for n, c in values.items()}


def _read(tested: TestedModel, columns: object, observation: Table, job: Job) -> dict[Name, Array]:
    """Draws under the checks that observations get, padded to the model's lengths."""
    problem = tested.problem
    reader = TableReader(problem, "missing", job, "The sampler's result", True, any_counts=True)
    table = reader.many(columns).padded(problem)
    if not table.values:
        raise InvalidValueError(
            "The sampler must give draws of a variable, not only derived values."
        )
    for name, present in table.present.items():
        if (observation.exists(problem, name)[:1] > present).any():
            raise InvalidValueError(f"The sampler's draws of {name!r} have gaps or NaN.")
    return table.values


def _observations(tested: TestedModel, table: Table) -> list[dict[Name, Any]]:
    """As `infer` takes them: `(stem, i)` sites stacked under their stem, and gaps masked."""
    problem, names = tested.problem, tested.problem.names
    heads = {parts(name)[0] for name in table.values}
    stems = {h for h in heads if isinstance(h, str) and _stacks(names.members(h, ""), table)}
    keys = dict.fromkeys(as_name(parts(n)[0]) if parts(n)[0] in stems else n for n in table.values)
    observations: list[dict[Name, Any]] = [{} for _ in range(table.rows)]
    for key in keys:
        values, present = (lookup(part, names, key, "") for part in (table.values, table.present))
        values = with_lists(problem, key, values)
        present = present.reshape(*values.shape, -1)[..., 0]
        counts = [table.counts[plate.name] for plate in problem.plates_of[key]]
        for row, observation in enumerate(observations):
            if counts or present[row].any():  # a plate's gaps still say how long it is
                observation[key] = _members(values, present, counts, (row,))
    return observations


def _members(values: Array, present: Array, counts: list[Array], at: tuple[int, ...]) -> Any:
    """The part of a column `at` one row or group, with a list for each level of groups in it."""
    if len(counts) > 1:
        return [_members(values, present, counts[1:], (*at, i)) for i in range(counts[0][at])]
    place: tuple[int | slice, ...] = (*at, *(slice(count[at]) for count in counts))
    seen = present[place]
    return values[place] if seen.all() else np.ma.masked_array(values[place], ~seen)


def _stacks(members: list[Name], table: Table) -> bool:
    indexed = all(isinstance(part, int) for member in members for part in parts(member)[1:])
    given = all(member in table.values for member in members)
    return indexed and given and len({table.values[member].shape for member in members}) == 1
