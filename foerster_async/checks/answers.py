"""Draws for many questions, from the model or from a sampler of the user's own."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from foerster_async.checks.questions import Examinee
from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.inference.drawing import draw
from foerster_async.model.names import Name, as_name, parts
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream, generator
from foerster_async.simulation.bank import lookup
from foerster_async.simulation.tables import Table, TableReader
from foerster_async.training.codec import Columns

Sampler = Callable[[dict[Name, Any], int, np.random.Generator], Any]
"""`(observed, draws, rng)` to a mapping of names to draws, or a `Posterior`. It may be async."""

MASKS, DRAWS, TIES, REPLICATES = range(4)
"""Paths within the checks' random stream."""
CHUNK_VALUES = 2**19
MAX_DRAWS = 100_000


def checked_sampler(sampler: Sampler | None) -> Sampler | None:
    if sampler is not None and not callable(sampler):
        raise InvalidTypeError(
            f"sampler must be a function of (observed, draws, rng), not {sampler!r}."
        )
    return sampler


def answers(
    examinee: Examinee,
    sampler: Sampler | None,
    columns: Columns,
    observed: Array,
    draws: int,
    seeds: tuple[int, int],
    job: Job,
) -> Iterator[tuple[slice, dict[Name, Array]]]:
    """Chunks of rows, each with its (rows, draws, ...) values. `seeds` is (seed, counter)."""
    size = max(CHUNK_VALUES // (draws * examinee.slots.count), 1)
    names = None
    for start in range(0, len(observed), size):
        rows = slice(start, min(start + size, len(observed)))
        table = examinee.table({name: c[rows] for name, c in columns.items()}, observed[rows])
        path = seeds[0], Stream.CHECKS, DRAWS, seeds[1]
        rngs = [generator(*path, row) for row in range(rows.start, rows.stop)]
        if sampler is None:
            assert examinee.fitted is not None
            yield rows, draw(examinee.fitted, table, draws, rngs, (), job).values
            continue
        each = []
        for row, rng in enumerate(rngs):
            each.append(_ask(examinee, sampler, table.part(slice(row, row + 1)), draws, rng, job))
            names = names or set(each[-1])
            if set(each[-1]) != names:
                raise InvalidValueError("The sampler must give the same names for every row.")
        yield rows, {name: np.stack([one[name] for one in each]) for name in each[0]}


def reals(examinee: Examinee, values: Columns) -> Array:
    """(rows, draws, slots) on the real line, from (rows, draws, ...) columns."""
    rows, draws = next(iter(values.values())).shape[:2]
    flat = {
        name: column.reshape(rows * draws, *column.shape[2:]) for name, column in values.items()
    }
    return examinee.slots.reals(flat, rows * draws).reshape(rows, draws, -1)


def _ask(
    examinee: Examinee, sampler: Sampler, one: Table, draws: int, rng: np.random.Generator, job: Job
) -> dict[Name, Array]:
    with job.interruptible():
        told = sampler(_observation(examinee, one), draws, rng)
    if inspect.isawaitable(told):
        try:
            told = job.on_loop(functools.partial(_same, told))
        except BaseException:
            getattr(told, "close", int)()  # cancellation may have come before it began
            raise
    if not hasattr(told, "items"):
        raise InvalidTypeError(
            f"The sampler must give a mapping of names to draws, not {type(told).__name__}."
        )
    reader = TableReader(examinee.problem, "missing", job, "The sampler's result")
    table = reader.many(dict(told.items()))
    if table.rows != draws or not table.values:
        raise InvalidValueError(
            f"The sampler must give {draws} draws of one variable or more, draws first; it gave "
            f"{table.rows} of {len(table.values)}."
        )
    for name, present in table.present.items():
        if not present.all():
            raise InvalidValueError(f"The sampler's draws of {name!r} have gaps or NaN.")
    return table.values


def _same(value: Any) -> Any:
    return value


def _observation(examinee: Examinee, one: Table) -> dict[Name, Any]:
    """As `infer` takes it: `(stem, i)` sites stacked under their stem, and gaps masked."""
    names, observation = examinee.problem.names, {}
    for name in one.values:
        stem, *index = parts(name)
        stacks = all(isinstance(part, int) for part in index) and isinstance(stem, str)
        key = as_name(stem) if stacks and names.is_stem(as_name(stem)) else name
        if key in observation:
            continue
        shapes = {one.values[m].shape if m in one.values else None for m in names.members(key, "")}
        key = key if len(shapes) == 1 else name
        value, seen = (lookup(part, names, key, "")[0] for part in (one.values, one.present))
        observation[key] = value if np.all(seen) else np.ma.masked_array(value, ~seen)
    return observation
