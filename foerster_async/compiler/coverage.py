"""Searches for noise that takes each branch of a program, so that plain runs can be sent there.

The batched program does the searching: first on widened noise, then near the rows that came
closest to a branch that none has taken.
"""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from foerster_async.compiler.expressions import Node
from foerster_async.compiler.interpreter import Interpreter, Site
from foerster_async.compiler.program import Branch, Program
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream, generator

EACH = 8
"""The rows to find for each branch. With one, unseeded randomness there could agree by chance."""
ROUNDS, ROWS, SEARCH_SECONDS = 12, 1024, 1.0
WIDEST_NOISE = 8.0
_COMPARISONS = frozenset({"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"})


class Coverage(NamedTuple):
    noise: Array
    """Rows that take each branch or trip each guard."""
    first: dict[Branch, float]
    """The first of them for each branch; infinity if there is none."""
    needed: int
    """How many rows it takes to cover all the branches that were reached."""


def cover_branches(program: Program, sites: Sequence[Site], job: Job) -> Coverage:
    branches, width = program.branches, sites[-1].noise_stop
    targets = [*program.guards, *(branch.taken for branch in branches)]
    found: dict[Node, list[Array]] = {target: [] for target in targets}
    needed = [n for branch in branches for n in (branch.reached, *_compared(branch.condition))]
    plan = program.plan_with((), frozenset(), [*targets, *needed])
    rng, began = generator(0, Stream.PROBE, 2), time.monotonic()
    rows = min(plan.rows(width), ROWS) if plan and targets and width else 0
    noise = rng.standard_normal((rows, width)) * np.linspace(1, 3, rows)[:, None]
    for _ in range(ROUNDS if plan and rows else 0):
        job.check()
        interpreter = Interpreter(slice(None))
        try:
            plan.run(sites, interpreter, noise)  # type: ignore[union-attr]
        except Exception:  # one singular matrix fails its whole batch
            noise = rng.standard_normal((rows, width))
            continue
        seen = {n: np.broadcast_to(v, (rows, v.shape[1])) for n, v in interpreter.watched.items()}
        sound = ~np.broadcast_to(interpreter.doubtful, rows)
        for target, kept in found.items():
            # A row that fails earlier never comes to the branch, so the sound ones go first.
            hits = np.flatnonzero(seen[target].any(1))
            kept += list(noise[hits[np.argsort(~sound[hits], kind="stable")][: EACH - len(kept)]])
        lacking = [branch for branch in branches if len(found[branch.taken]) < EACH]
        nearest = [row for branch in lacking for row in _nearest(branch, seen)]
        if not nearest or time.monotonic() - began > SEARCH_SECONDS:
            break
        noise = _near(noise[nearest], rows, rng)
    # The first row of each target comes before the second of any.
    places: dict[bytes, int] = {}
    for turn in range(EACH):
        for kept in found.values():
            for row in kept[turn : turn + 1]:
                places.setdefault(row.tobytes(), len(places))
    first = {t: places[kept[0].tobytes()] if kept else math.inf for t, kept in found.items()}
    return Coverage(
        np.frombuffer(bytearray().join(places)).reshape(len(places), width),
        {branch: first[branch.taken] for branch in branches},
        len(set(first.values()) - {math.inf}),
    )


def _compared(condition: Node) -> Sequence[Node]:
    numbers = all(not node.shape and node.dtype.kind in "biuf" for node in condition.inputs)
    return condition.inputs if condition.operation.key in _COMPARISONS and numbers else ()


def _nearest(branch: Branch, seen: dict[Node, Array]) -> list[int]:
    """The few rows that come to the `if`, and are closest to going the other way."""
    found = [seen[node] for node in (branch.reached, *_compared(branch.condition))]
    members = max(each.shape[1] for each in found)
    reached, *sides = (np.repeat(each, members // each.shape[1], 1).astype(float) for each in found)
    with np.errstate(all="ignore"):
        gap = np.nan_to_num(np.abs(sides[0] - sides[1]), nan=np.inf) if sides else 0.0
    distance = np.where(reached, gap, np.inf).min(1)
    return [row for row in np.argsort(distance, kind="stable")[:2] if distance[row] < np.inf]


def _near(parents: Array, rows: int, rng: np.random.Generator) -> Array:
    """The parents, and children that move some of their elements, by steps of every size."""
    noise = parents[np.arange(rows) % len(parents)]
    width = noise.shape[1]
    sizes = 3 * 10 ** -rng.exponential(1.5, (rows, 1))
    moved = rng.random((rows, width)) < width ** -rng.random((rows, 1))
    moved[: min(len(parents), rows // 2)] = False
    steps = moved * sizes * rng.standard_normal(noise.shape)
    return np.clip(noise + steps, -WIDEST_NOISE, WIDEST_NOISE)
