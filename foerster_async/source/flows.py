"""Draws and densities of the targets under a flow. None of this needs JAX."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from foerster_async.compiler.problem import Formula, Problem, Structure, Variable
from foerster_async.data.codec import Codec, Columns, Slots
from foerster_async.data.layout import TARGET
from foerster_async.data.tables import Table
from foerster_async.errors import UnsupportedError
from foerster_async.fitted.model import Fitted
from foerster_async.inference import density
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.source import population

CHUNK_VALUES, CHUNK_ROWS = 2**20, 512
REDRAWS = 64
Noise = Callable[[int], list[np.random.Generator]]
"""Gives a generator for each of so many rows."""


def under_any_source(problem: Problem) -> Problem:
    """The problem without the symmetries of its priors, which a source need not share."""
    targets = {i for i, name in enumerate(problem.schema) if name in problem.targets}
    problem = problem.without_groups_of(problem.targets)
    mechanisms = tuple(
        i if targets & {i, shared} else shared
        for i, shared in enumerate(problem.structure.mechanisms)
    )
    structure = dataclasses.replace(problem.structure, parents=None, mechanisms=mechanisms)
    return dataclasses.replace(problem, structure=structure)


def of_targets(problem: Problem) -> Problem:
    """The targets alone, with the bounds that they set for each other."""

    def own(formula: Formula | None) -> Formula | None:
        return formula if set(_sites(formula)) <= set(problem.targets) else None

    schema = {
        name: Variable(variable.support, own(variable.low), own(variable.high))
        for name, variable in problem.schema.items()
        if name in problem.targets
    }
    everyone = tuple(range(len(schema)))
    structure = Structure((everyone,), None, everyone)
    return Problem(schema, structure, problem.fingerprint, problem.targets)


def _sites(formula: Formula | None) -> Iterator[Name]:
    match formula:
        case ("site", name):
            yield name
        case ("take", source, _):
            yield from _sites(source)
        case (function, *arguments) if function != "constant":
            for argument in arguments:
                yield from _sites(argument)


def target_slots(codec: Codec) -> Array:
    return codec.layout.role == TARGET


def fresh(rng: np.random.Generator) -> Noise:
    return lambda rows: [rng] * rows


def repeating(seed: int) -> Noise:
    """Every row draws the same numbers. Rewinding a generator is cheaper than making one."""
    start = np.random.default_rng(seed).bit_generator.state
    rngs: list[np.random.Generator] = []

    def rewound(rows: int) -> list[np.random.Generator]:
        rngs.extend(np.random.default_rng(seed) for _ in range(rows - len(rngs)))
        for rng in rngs:
            rng.bit_generator.state = start
        return rngs[:rows]

    return rewound


def draw(flow: Fitted, values: Array, observed: Array, draws: int, noise: Noise, job: Job) -> Array:
    """(rows, draws, target slots), standardised, for encoded rows."""
    targets = target_slots(flow.codec)
    drawn = np.empty((len(values), draws, np.count_nonzero(targets)), flow.backend.dtype)
    size = int(np.clip(CHUNK_VALUES // (draws * len(targets)), 1, CHUNK_ROWS))
    for start in range(0, len(values), size):
        rows = slice(start, start + size)
        seen = observed[rows]
        wanted, rngs = np.broadcast_to(targets, seen.shape), noise(len(seen))
        drawn[rows] = flow.network.draw(
            flow.parameters, values[rows], seen, wanted, draws, rngs, job.check
        )[..., targets]
    return drawn


def decode(codec: Codec, drawn: Array) -> dict[Name, Array]:
    """(rows, target slots) in the user's units."""
    problem, targets, columns = codec.slots.problem, target_slots(codec), []
    size = max(CHUNK_VALUES // len(targets), 1)
    for start in range(0, len(drawn), size):
        part = drawn[start : start + size]
        slots = np.zeros((len(part), len(targets)))
        slots[:, targets] = part
        columns.append({n: codec.decode(slots, n) for n in problem.schema if n in problem.targets})
    return population.join(*columns)


def within_bounds(problem: Problem, columns: Columns) -> Array:
    inside = of_targets(problem).within_bounds(columns)
    return np.broadcast_to(inside, population.length(columns))


def sample(flow: Fitted, count: int, rng: np.random.Generator, job: Job) -> dict[Name, Array]:
    """Draws of the targets with nothing observed. Those that break a bound are drawn again."""
    slots = flow.codec.slots.count
    nothing, size = np.zeros((1, slots)), max(min(CHUNK_VALUES // slots, count), 256)
    parts, found = [], 0
    for _ in range(REDRAWS * (1 + count // size)):
        part = decode(flow.codec, draw(flow, nothing, nothing > 0, size, fresh(rng), job)[0])
        parts.append(population.pick(part, within_bounds(flow.problem, part)))
        found += population.length(parts[-1])
        if found >= count:
            return population.pick(population.join(*parts), slice(count))
    raise UnsupportedError(
        "Almost no draw of the source respects the bounds that the targets set for each other. "
        "Give an initial= that does."
    )


def log_density(flow: Fitted, values: Table, job: Job) -> Array:
    """Of the targets with nothing observed, which the task's own conditionings may not allow."""
    problem = flow.problem
    schema = {name: Variable(variable.support) for name, variable in problem.schema.items()}
    free = dataclasses.replace(
        problem, schema=schema | dict(of_targets(problem).schema), conditionings=None
    )
    codec = Codec(Slots(free), flow.codec.scaling)
    view = dataclasses.replace(flow, codec=codec)
    return density.log_density(view, values, Table(1, {}, {}), job)


def as_table(columns: Columns) -> Table:
    present = {name: np.ones(column.shape, bool) for name, column in columns.items()}
    return Table(population.length(columns), dict(columns), present)
