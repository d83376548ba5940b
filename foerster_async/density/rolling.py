"""Turns an unrolled program back into a few batched steps and loops, so that it compiles quickly.

Steps near the program's inputs or outputs are batched with their equals at the same depth. What
lies between is a recurrence, such as an ODE's steps, and is rolled up wherever it repeats.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from foerster_async.density.steps import Step

SHALLOW, WIDE = 16, 8
FEWEST_REPEATS, FEWEST_STEPS, LONGEST_LAG = 4, 24, 8
PERIODS_TRIED, MATCHED = 64, 4
LONG, PERIODS_FIRST = 300, (32, 256)
"""If the steps are still this many, loops up to these periods are rolled up before any others."""


class Lagged(NamedTuple):
    """An input that is an output of the body, so many repeats ago. Zero is the same repeat."""

    step: int
    output: int
    lag: int


@dataclass(frozen=True, eq=False, kw_only=True)
class RolledLoop(Step):
    """Its `inputs` are those of `outer`, and its `outputs` those of `kept`, each by repeat."""

    body: Sequence[Step]
    repeats: int
    carries: dict[tuple[int, int], Lagged]
    """By step and input."""
    outer: dict[tuple[int, int], int]
    """By step and input: how many of the loop's inputs feed it. One for each repeat, or one for
    all, or for a carry one for each repeat before the body has made its value."""
    kept: Sequence[tuple[int, int]]
    """The outputs, by step, that are used after the loop."""


def schedule(steps: Sequence[Step], results: Iterable[int]) -> list[list[Step]]:
    """Groups of equal steps, in an order to run them in. `steps` must be in program order."""
    early, rest = _shallow(steps, lambda step: (step.inputs, step.outputs))
    late, rest = _shallow(rest[::-1], lambda step: (step.outputs, step.inputs))
    needed = {*results, *(value for group in late for step in group for value in step.inputs)}
    middle = _nested(rest[::-1], needed, ())
    if (unrolled := length([step] for step in middle)) > LONG:  # an outer loop may hide inner ones
        other = _nested(rest[::-1], needed, PERIODS_FIRST)
        middle = other if 2 * length([step] for step in other) < unrolled else middle
    return [*early, *([step] for step in middle), *(group[::-1] for group in reversed(late))]


def _shallow(
    steps: Sequence[Step], ends: Callable[[Step], tuple[Sequence[int], Sequence[int]]]
) -> tuple[list[list[Step]], list[Step]]:
    """The wide groups near the start of `steps`, with all that comes before them; and the rest.

    `ends` gives the values that tie a step to those before it, and to those after it.
    """
    depths: dict[int, int] = defaultdict(int)
    groups, place = defaultdict(list), {}
    for step in steps:
        before, after = ends(step)
        depth = 1 + max((depths[value] for value in before), default=0)
        depths.update({value: max(depths[value], depth) for value in after})
        place[step] = depth, None if step.moves else step.key  # moves differ, but cost nothing
        groups[place[step]].append(step)
    chosen, needed = set(), set[int]()
    for step in reversed(steps):
        before, after = ends(step)
        wide = place[step][0] <= SHALLOW and len(groups[place[step]]) >= WIDE
        if wide or not needed.isdisjoint(after):
            chosen.add(step)
            needed.update(before)
    ordered = (
        [s for s in groups[key] if s in chosen] for key in sorted(groups, key=lambda k: k[0])
    )
    return list(filter(None, ordered)), [step for step in steps if step not in chosen]


def length(groups: Iterable[Sequence[Step]]) -> int:
    """How many steps JAX has to compile."""
    steps = (s for group in groups for s in (group if len(group) < FEWEST_REPEATS else group[:1]))
    return sum(
        length([inner] for inner in step.body)
        if isinstance(step, RolledLoop)
        else step.length * (step.moves is None)
        for step in steps
    )


def _nested(steps: list[Step], needed: set[int], periods_first: Sequence[int]) -> list[Step]:
    for longest in (*periods_first, len(steps)):
        while len(rolled := _rolled(steps, needed, longest)) < len(steps):
            steps = rolled
    return steps


def _rolled(steps: list[Step], needed: set[int], longest: int) -> list[Step]:
    """Each run of steps that repeats, with a period of at most `longest`, becomes one loop."""
    numbers: dict[Hashable, int] = {}
    keys = np.array([numbers.setdefault(step.key, len(numbers)) for step in steps], int)
    made = {v: (i, k) for i, step in enumerate(steps) for k, v in enumerate(step.outputs)}
    last_use = {value: i for i, step in enumerate(steps) for value in step.inputs}
    last_use |= dict.fromkeys(needed, len(steps))
    windows = [keys[i : i + MATCHED].tobytes() for i in range(len(steps))]
    following, latest = [len(steps)] * len(steps), dict[bytes, int]()
    for i in reversed(range(len(steps))):
        following[i], latest[windows[i]] = latest.get(windows[i], len(steps)), i

    rolled, start = [], 0
    while start < len(steps):
        best: tuple[int, int, dict[tuple[int, int], Lagged]] = 1, 1, {}
        twin = start
        for _ in range(PERIODS_TRIED):
            twin = following[twin]
            period = twin - start
            if period > longest or start + FEWEST_REPEATS * period > len(steps):
                break
            if best[0] > 1 and period % best[1] == 0:
                continue
            repeats, carries = _repeats(steps, keys, made, start, period)
            covered = max(best[0] * best[1], FEWEST_STEPS)
            if repeats >= FEWEST_REPEATS and repeats * period > covered:
                best = repeats, period, carries
        repeats, period, carries = best
        stop = start + repeats * period
        run = steps[start:stop]
        rolled.append(run[0] if repeats == 1 else _loop(run, period, carries, last_use, stop))
        start = stop
    return rolled


def _repeats(
    steps: list[Step], keys: Any, made: dict[int, tuple[int, int]], start: int, period: int
) -> tuple[int, dict[tuple[int, int], Lagged]]:
    """How often the steps from `start` on repeat with the same wiring, and that wiring."""
    body, carries = keys[start : start + period], dict[tuple[int, int], Lagged]()
    if not (keys[start : start + FEWEST_REPEATS * period].reshape(-1, period) == body).all():
        return 1, carries
    for repeat, first in enumerate(range(start, len(steps) - period + 1, period)):
        if not (keys[first : first + period] == body).all():
            return repeat, carries
        found = {}
        for j, step in enumerate(steps[first : first + period]):
            for slot, value in enumerate(step.inputs):
                source, output = made.get(value, (-1, 0))
                if source >= start:
                    earlier, position = divmod(source - start, period)
                    found[j, slot] = Lagged(position, output, repeat - earlier)
        fresh = found.keys() - carries.keys()
        steady = carries.items() <= found.items()
        if not steady or any(found[place].lag != repeat or repeat > LONGEST_LAG for place in fresh):
            return repeat, carries
        carries = found
    return repeat + 1, carries


def _loop(
    run: list[Step],
    period: int,
    carries: dict[tuple[int, int], Lagged],
    last_use: dict[int, int],
    stop: int,
) -> RolledLoop:
    body, inputs, outer, kept = run[:period], [], {}, []
    for j, step in enumerate(body):
        for slot in range(len(step.inputs)):
            values = [each.inputs[slot] for each in run[j::period]]
            if (j, slot) in carries:
                values = values[: carries[j, slot].lag]
            elif len(set(values)) == 1:
                values = values[:1]
            inputs += values
            outer[j, slot] = len(values)
        for k in range(len(step.outputs)):
            if any(last_use.get(each.outputs[k], -1) >= stop for each in run[j::period]):
                kept.append((j, k))
    outputs = [each.outputs[k] for j, k in kept for each in run[j::period]]
    repeats = len(run) // period
    wiring = tuple(sorted(carries.items())), tuple(outer.values()), tuple(kept)
    key = tuple(step.key for step in body), repeats, wiring
    return RolledLoop(
        key, inputs, outputs, body=body, repeats=repeats, carries=carries, outer=outer, kept=kept
    )
