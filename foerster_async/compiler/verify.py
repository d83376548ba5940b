"""Holds what was traced to the plain generator. A wrong program is the worst fault possible."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from foerster_async.compiler.interpreter import Interpreter, Site
from foerster_async.compiler.probe import PROBE_SECONDS, Probe, Prober, Visit
from foerster_async.compiler.program import Plan, Program
from foerster_async.errors import SimulatorError
from foerster_async.model.distributions import Distribution
from foerster_async.model.names import Name
from foerster_async.model.supports import Array

MOVED_SITES = 8
TIPPED_SHARE = 0.2
"""Single precision may tip so many draws of a large count to the next whole number."""


def same(one: Visit, other: Visit) -> bool:
    """Whether two visits had the same parameters and gave the same value."""

    def facts(visit: Visit) -> list[Any]:
        names = visit.distribution.parameters if visit.distribution else ()
        return [visit.value, *(getattr(visit.distribution, name) for name in names)]

    try:
        np.testing.assert_equal(facts(one), facts(other))
    except (AssertionError, ValueError):
        return False
    return True


def first_difference(prober: Prober, probe: Probe) -> Site | None:
    """The first site that changes when a run is repeated on the same noise."""
    try:
        again = prober.run(probe.number)
    except SimulatorError:
        raise
    except Exception:
        if probe.suspended:  # services fail now and then
            return None
        return next(iter(probe.visits.values())).site
    for name, visit in probe.visits.items():
        twin = again.visits.get(name)
        if twin is None or not (_plainly_same(visit, twin) or same(visit, twin)):
            return visit.site
    return None


def _plainly_same(one: Visit, other: Visit) -> bool:
    """Equal floats drawn from equal noise had equal parameters, and this is far quicker."""
    return type(one.value) is float and type(other.value) is float and one.value == other.value


class _Following(Interpreter):
    """Notes what the program makes of each site, then goes on from the plain runs' values."""

    def __init__(self, columns: Mapping[Name, Array], nudge: float) -> None:
        super().__init__(slice(None))
        self.made: dict[Name, dict[str | None, Any]] = {}
        self._columns = columns
        self._nudge = nudge

    def sample(self, site: Site, distribution: Distribution, noise: Any) -> Any:
        names = () if site.trials else distribution.parameters
        made: dict[str | None, Any] = {name: getattr(distribution, name) for name in names}
        self.made[site.name] = made | {None: distribution.push(noise)}
        return self._plain(site)

    def deterministic(self, site: Site, value: Any) -> Any:
        self.made[site.name] = {None: value}
        return self._plain(site)

    def _plain(self, site: Site) -> Array:
        column = self._columns[site.name]
        if column.dtype.kind != "f" or not self._nudge:
            return column
        # No more than the spread warrants: losing that to rounding is a fault, not chaos.
        return column + self._nudge * np.fmin(np.abs(column), 10 * np.ptp(column, 0))


def first_mismatch(program: Program, sites: Sequence[Site], probes: Sequence[Probe]) -> Site | None:
    """The first site where the program differs from the plain runs, beyond rounding."""
    given = frozenset([*program.opaque_sites(), *range(len(program.rules), len(sites))])
    plan = program.plan(frozenset(range(len(sites))) - given, given)
    assert plan is not None
    columns = {s.name: _column([p.visits[s.name].value for p in probes], s) for s in sites}
    noise = np.array([_noise_row(probe, sites) for probe in probes])
    coarse = program.expressions.rounds_coarsely
    exact = _follow(plan, sites, columns, noise, 0.0)
    nudged = None
    rows = ~np.broadcast_to(exact.doubtful, len(probes))
    for site in sites:
        for key, made in exact.made.get(site.name, {}).items():
            plain = columns[site.name] if key is None else _parameter(probes, site, key)
            discrete = key is None and site.random and plain.dtype.kind in "biu"
            if discrete and coarse and np.mean(made != plain) < TIPPED_SHARE:
                continue
            if _close(made, plain, made, rows, coarse, key is None):
                continue
            # Chaos and unstable solvers magnify rounding. A nudge to the inputs shows how much.
            nudged = nudged or _follow(plan, sites, columns, noise, 3e-7 if coarse else 1e-15)
            if not _close(made, plain, nudged.made[site.name][key], rows, coarse, key is None):
                return site
    return None


def first_moved(
    prober: Prober, probes: Sequence[Probe], parents: Mapping[Name, Iterable[Name]]
) -> Site | None:
    """The first of these sites that moves when all but its parents take another run's values."""
    base, other = probes[0], probes[-1]
    names = list(parents)
    began = time.monotonic()
    for name in names[:: -(-len(names) // MOVED_SITES)] if names else ():
        kept = {name, *parents[name]}
        fixed = {
            key: (base if key in kept else other).visits[key].value
            for key, visit in base.visits.items()
            if key != name and visit.site.random
        }
        try:
            moved = prober.run(base.number, fixed=fixed)
        except Exception:  # these values need not be possible together
            continue
        if not same(base.visits[name], moved.visits[name]):
            return base.visits[name].site
        if time.monotonic() - began > PROBE_SECONDS:
            break
    return None


def _follow(
    plan: Plan, sites: Sequence[Site], columns: dict[Name, Array], noise: Array, nudge: float
) -> _Following:
    following = _Following(columns, nudge)
    following.given = columns
    plan.run(sites, following, noise)
    return following


def _noise_row(probe: Probe, sites: Sequence[Site]) -> Array:
    parts = [np.ravel(probe.visits[site.name].noise) for site in sites if site.random]
    return np.concatenate([np.empty(0), *parts])


def _column(values: list[Any], site: Site) -> Array:
    plain = site.shape or all(
        isinstance(value, int | float | np.number | np.bool_) for value in values
    )
    column = np.array(values) if plain or hasattr(values[0], "__array__") else None
    return np.fromiter(values, object, len(values)) if column is None else column


def _parameter(probes: Sequence[Probe], site: Site, key: str) -> Array:
    return np.array([getattr(probe.visits[site.name].distribution, key) for probe in probes])


def _close(made: Any, plain: Array, nudged: Any, rows: Array, coarse: bool, is_value: bool) -> bool:
    def like_plain(value: Any) -> Array:
        array = np.asarray(value)
        return array.reshape(plain.shape) if array.size == plain.size > 0 else array

    made, nudged = like_plain(made), like_plain(nudged)
    equal = np.broadcast_to(made == plain, plain.shape)
    if equal[rows].all() or plain.dtype.kind not in "biuf":
        return bool(equal[rows].all())
    with np.errstate(all="ignore"):
        made, plain = made.astype(float), plain.astype(float)
        away = np.abs(plain - np.nanmedian(np.nan_to_num(plain), 0))
        # Relative to the spread, or N(1e9, 1) in single precision would pass.
        allowed = (1e-2 if coarse else 1e-7) * (away + np.nanmedian(np.nan_to_num(away), 0))
        allowed += (1e-5 if coarse and not is_value else 1e-12) * np.abs(plain)
        allowed += np.nan_to_num(100 * np.abs(nudged - made), nan=np.inf)
        close = (
            equal | (np.abs(made - plain) <= allowed) | ~(np.isfinite(made) | np.isfinite(plain))
        )
    return bool(close[rows].all())
