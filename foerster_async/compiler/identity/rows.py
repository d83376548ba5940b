"""A few rows that a simulator must make again. They show what no description can, such as a file.

They are the runs that `compile` makes anyway, on fixed noise. The simulator is run again only
where they differ, to tell a change from hidden randomness or from rounding that chaos magnifies.
"""

import contextlib
import itertools
import math
import time
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from foerster_async.compiler.identity.digests import CHUNK, weights
from foerster_async.compiler.identity.record import KeptRows
from foerster_async.compiler.interpreter import Enough, Site
from foerster_async.compiler.probe import Probe, Setup, Visit
from foerster_async.model.driver import drive, start, without_loop
from foerster_async.model.effects import Sample
from foerster_async.model.handlers import NeedsLoop
from foerster_async.model.names import Name, parts
from foerster_async.model.supports import Array

MAX_ROWS = MAX_SITES = 32
TOLERANCE = 1e-5
NUDGE = 1e-6
"""Large enough to show in single precision."""
FEWEST_RUNS, MOST_RUNS, SECONDS = 4, 4096, 1.0
SURE, LIKELY = 1e-4, 1e-2
"""Chances that hidden randomness explains the differences: to stop running, and to refuse."""

Rerun = Callable[[int, bool], Array]
"""From a row's position and whether to nudge its draws, to its summaries."""


def kept_rows(probes: Sequence[Probe], ignored: Collection[str]) -> KeptRows:
    """Up to the first real `await`, since a service need not answer alike twice."""
    names = list(probes[0].visits)
    names = names[: min((p.suspended[0] for p in probes if p.suspended), default=len(names))]
    names = list(itertools.takewhile(lambda n: parts(n)[0] not in ignored, names))
    names = names[::-1][:: math.ceil(len(names) / MAX_SITES) or 1][::-1]
    probes = probes[:MAX_ROWS]
    return KeptRows(
        tuple(names),
        {probe.number: tuple(_summaries(probe.visits, names)) for probe in probes if names},
    )


def difference(
    stored: KeptRows,
    own: KeptRows,
    simulator: Any,
    args: tuple[Any, ...],
    sites: Mapping[Name, Site],
) -> str | None:
    """A sentence on the first site that the simulator, which made `own`, now makes otherwise."""
    setup = Setup.of(sites.values())
    names = [name for name in own.sites if name in stored.sites]
    numbers = [number for number in own.summaries if number in stored.summaries]
    if not names or not numbers:
        return None

    def table(rows: KeptRows) -> Array:
        whole = np.array([rows.summaries[number] for number in numbers])
        return whole.reshape(len(numbers), -1, 2)[:, [rows.sites.index(name) for name in names]]

    def rerun(row: int, nudged: bool) -> Array:
        probe = _Rerun(numbers[row], names[-1], nudged, setup)
        with contextlib.suppress(Enough), np.errstate(all="ignore"):
            probe.generator = start(simulator, args)
            without_loop(drive(probe.generator, probe))
        return np.reshape(_summaries(probe.visits, names), (-1, 2))

    place = first_changed(table(stored), table(own), rerun)
    return None if place is None else changed(names[place])


def changed(name: Name) -> str:
    return (
        f"On the same noise, site {name!r} takes other values, so something that the simulator "
        f"reads has changed. If the rows still follow the same law, compile with "
        f"ignore=[{parts(name)[0]!r}]."
    )


def first_changed(stored: Array, own: Array, rerun: Rerun, fewest: int = 1) -> int | None:
    """Of summaries by row and site: the first site that differs by more than `rerun` explains.

    At least `fewest` rows must differ.
    """
    gaps = np.abs(stored - own) - TOLERANCE * (np.abs(own) + own.std(0))
    slack = np.zeros(own.shape[1:])
    order = np.argsort(-(gaps > 0).any((1, 2)).astype(int), kind="stable")
    began = time.monotonic()
    for runs in range(MOST_RUNS + 1):
        differs = (gaps > slack).any(2)
        count = int(differs.any(1).sum())
        # With hidden randomness, any of the runs would be as likely to be the odd ones.
        chance = math.comb(len(own), count) / math.comb(len(own) + runs, count)
        spent = runs == MOST_RUNS or time.monotonic() > began + SECONDS
        if count < fewest or (runs >= FEWEST_RUNS and (chance < SURE or spent)):
            break
        row, nudged = int(order[runs // 2 % len(own)]), bool(runs % 2)
        try:
            slack = np.fmax(slack, 100 * np.abs(rerun(row, nudged) - own[row]))
        except (Exception, NeedsLoop):
            if not nudged:  # the same run worked before
                return None
    sure = count == len(own) or chance < LIKELY
    return int(differs.any(0).argmax()) if count >= fewest and sure else None


def summary(value: Any) -> float:
    """One finite number that changes with the value."""
    if type(value) is float and abs(value) < 1e100:
        return value
    array = np.asarray(value if hasattr(value, "__array__") else _as_array(value)).ravel()
    if array.dtype.kind not in "biuf":
        array = np.array([_code(item) for item in array[:CHUNK].tolist()], float)
    finite = np.nan_to_num(array.astype(float), nan=-1.0).clip(-1e100, 1e100)
    return float(finite @ np.resize(np.abs(weights(0) / weights(0)[0]), len(finite)))


def nudge(value: Any) -> Any:
    return value * (1 - NUDGE) if np.asarray(value).dtype.kind == "f" else value


def _as_array(value: Any) -> Array:
    try:
        return np.array(value)
    except (ValueError, TypeError):  # an encoder's input may be anything
        return np.zeros(0)


def _code(item: Any) -> float:
    if isinstance(item, str):
        return zlib.crc32(ascii(item).encode())
    return item if type(item) in (bool, float) or (type(item) is int and abs(item) < 2**99) else 0


def _summaries(visits: Mapping[Name, Visit], names: Sequence[Name]) -> list[float]:
    """Each site's value and parameters. A discrete value alone often hides a change."""
    found = []
    for visit in map(visits.__getitem__, names):
        given = visit.distribution
        values = [getattr(given, name) for name in sorted(given.parameters)] if given else []
        mixed = sum(summary(value) * (1 + place) ** 0.5 for place, value in enumerate(values))
        found += [summary(visit.value), float(mixed)]
    return found


class _Rerun(Probe):
    """Runs no further than its last site, so it never reaches a service."""

    def __init__(self, number: int, last: Name, nudged: bool, setup: Setup) -> None:
        super().__init__(number, 1.0, {}, setup)
        self.has_loop = True
        self._last = last
        self._nudged = nudged

    def sample(self, name: Name, effect: Sample) -> Any:
        value = self._go_on(name, super().sample(name, effect))
        return nudge(value) if self._nudged else value

    def deterministic(self, name: Name, value: Any) -> Any:
        return self._go_on(name, super().deterministic(name, value))

    def given(self, name: Name) -> Any:
        return self._go_on(name, super().given(name))

    def _go_on(self, name: Name, value: Any) -> Any:
        if name == self._last and self.is_finished(name):
            raise Enough
        return value
