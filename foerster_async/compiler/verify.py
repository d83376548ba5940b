"""Checks a traced program against plain runs. A wrong program would bias answers silently."""

import functools
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from foerster_async.compiler.expressions import Node
from foerster_async.compiler.interpreter import Interpreter, Site
from foerster_async.compiler.plan import Observer, Plan
from foerster_async.compiler.probe import Probe, Visit
from foerster_async.compiler.prober import PROBE_SECONDS, Prober
from foerster_async.compiler.program import Program
from foerster_async.errors import SimulatorError
from foerster_async.model.axes import encloses
from foerster_async.model.distributions import Distribution
from foerster_async.model.names import Name
from foerster_async.model.plates import Parts
from foerster_async.model.supports import Array

MOVED_SITES = 8
ROUNDED_COUNTS = 0.2
"""The fraction of draws of a large count that single precision may round to the next integer."""
NUDGES = 8
"""Runs with their last bits perturbed, which show how much the simulator magnifies rounding."""
_ROUNDED_ALIKE = frozenset({
    "add", "subtract", "multiply", "divide", "sqrt", "negative", "absolute", "maximum", "minimum",
    "where", "select", "assemble", "take", "cast",
})  # fmt: skip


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
    """Records the program's value at each site, and then goes on with that of the plain runs."""

    def __init__(self, columns: Mapping[Name, Array], nudge: float) -> None:
        super().__init__(slice(None))
        self.made: dict[Name, dict[str | None, Any]] = {}
        self.states: dict[Node, Array] = {}
        """The values of the states that were run in a loop."""
        self._columns = columns
        self._nudge = nudge
        self._steps: dict[Name, Parts] = {}

    def sample(self, site: Site, distribution: Distribution, noise: Any) -> Any:
        names = () if site.plates else distribution.parameters
        self.made[site.name] = {name: getattr(distribution, name) for name in names}
        return self.deterministic(site, distribution.push(noise))

    def deterministic(self, site: Site, value: Any) -> Any:
        column = self._columns[site.name]
        if site.plates:
            value = np.broadcast_to(value, (len(column), *site.shape))
        if self.part:
            parts = self._steps.setdefault(site.name, Parts(column.shape[1:], column.shape[:1]))
            value = parts.add(self.part, value)
        self.made.setdefault(site.name, {})[None] = value
        column = self.select(column)
        if column.dtype.kind != "f" or not self._nudge:
            return column
        # The nudge is capped by the column's spread, or it would excuse a program that loses a
        # small signal on a large offset to rounding.
        return column + self._nudge * np.fmin(np.abs(column), 10 * np.ptp(column, 0))


class Verifier:
    """A program beside some plain runs. The sites in `given` were set in those runs."""

    def __init__(self, program: Program, sites: Sequence[Site], given: Iterable[int] = ()) -> None:
        self.needed_nudges = False
        """Some difference was put down to rounding that the simulator magnifies."""
        self._program = program
        self._sites = sites
        untraced = range(len(program.rules), len(sites))
        self._given = frozenset([*given, *program.opaque_sites(), *untraced])
        self._wanted = frozenset(range(len(sites))) - self._given

    def first_mismatch(self, probes: Sequence[Probe]) -> Site | None:
        """The first site where the program differs from the runs, beyond rounding."""
        failed = [probe for probe in probes if probe.error is not None]
        done = [probe for probe in probes if probe.error is None]
        return (self._first_wrong_value(done) if done else None) or self._first_invented(failed)

    def _first_wrong_value(self, probes: Sequence[Probe]) -> Site | None:
        # No guards: a run that succeeds where one holds has caught an error, and must still agree.
        program, wanted, given = self._program, self._wanted, self._given
        bare = not program.guards and not program.unverified
        plan = program.plan(wanted, given) if bare else program.plan_with(wanted, given, ())
        assert plan is not None
        sites, coarse = self._sites, self._program.expressions.rounds_coarsely
        columns = {s.name: _column([p.visits[s.name].value for p in probes], s) for s in sites}
        follow = functools.partial(_follow, plan, sites, columns, self._noise(probes))
        exact = follow(0.0, None)
        rows = ~np.broadcast_to(exact.doubtful, len(probes))

        @functools.cache
        def nudged(number: int) -> _Following:
            nudge = (3e-7 if coarse else 1e-15) * (-1) ** number
            return follow(nudge, None if coarse else _jitter(number))

        for site in sites:
            for key, made in exact.made.get(site.name, {}).items():
                plain = columns[site.name] if key is None else _parameter(probes, site, key)
                discrete = key is None and site.random and plain.dtype.kind in "biu"
                if discrete and coarse and np.mean(made != plain) < ROUNDED_COUNTS:
                    continue
                close = _close(made, plain, made, coarse, key is None)
                # Chaos and unstable solvers magnify rounding. A nudge shows how much, unless it
                # happens to end near where it began, so there are several.
                for number in range(2 if coarse else NUDGES):
                    if close[rows].all():
                        break
                    self.needed_nudges = True
                    moved = nudged(number).made[site.name][key]
                    close = close | _close(made, plain, moved, coarse, key is None)
                    if site.plates:
                        close = close | _past_chaos(site, exact, nudged(number), coarse)
                if not close[rows].all():
                    return site
        return None

    def _first_invented(self, failed: Sequence[Probe]) -> Site | None:
        """Where a run raised, and the program would hand out its row all the same."""
        program, sites = self._program, self._sites
        if not failed or len(program.rules) < len(sites) or program.opaque_sites():
            return None
        interpreter = Interpreter(slice(None))
        interpreter.given = {
            site.name: _column([probe.fixed[site.name] for probe in failed], site)
            for site in map(sites.__getitem__, self._given)
        }
        plan = program.plan(self._wanted, self._given)
        assert plan is not None
        try:
            plan.run(sites, interpreter, self._noise(failed))
        except Exception:  # all of such a batch is left to the generator
            return None
        for row in np.flatnonzero(~np.broadcast_to(interpreter.doubtful, len(failed))).tolist():
            return sites[min(len(failed[row].visits), len(sites) - 1)]
        return None

    def _noise(self, probes: Sequence[Probe]) -> Array:
        return np.array([probe.noise_row(self._sites[-1].noise_stop) for probe in probes])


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
    plan: Plan,
    sites: Sequence[Site],
    columns: dict[Name, Array],
    noise: Array,
    nudge: float,
    observer: Observer | None,
) -> _Following:
    following = _Following(columns, nudge)
    following.given = columns

    def keeping_states(node: Node, values: Array) -> Array:
        if node.carry:
            following.states[node] = values
        return observer(node, values) if observer else values

    plan.run(sites, following, noise, keeping_states)
    return following


@np.errstate(all="ignore")
def _past_chaos(site: Site, exact: _Following, nudged: _Following, coarse: bool) -> Array:
    """For each element of a site, whether a nudge has by then changed the state of its scan.

    From there on rounding decides the values, and a discrete one can differ by any amount.
    """
    lost = np.zeros((1,) * (1 + len(site.shape)), bool)
    for state, values in exact.states.items():
        if state.dtype.kind == "f" and encloses(state.plates, site.plates):
            size = np.abs(np.nan_to_num(values))
            allowed = (1e-3 if coarse else 1e-7) * (size + np.median(size, -1, keepdims=True))
            apart = np.abs(nudged.states[state] - values) > allowed
            by_step = apart.reshape(-1, apart.shape[-1]).any(0).reshape(-1, *state.lengths)
            since = np.logical_or.accumulate(by_step, -1)
            lost = lost | since.reshape(since.shape + (1,) * (lost.ndim - since.ndim))
    return lost


def _jitter(seed: int) -> Observer:
    """Moves the last bit of each step that libraries and processors may round differently."""
    rng = np.random.default_rng(seed)

    def observer(node: Node, values: Array) -> Array:
        if node.dtype != np.float64 or node.operation.name in _ROUNDED_ALIKE:
            return values
        moved = np.nextafter(values, rng.choice([-np.inf, np.inf], values.shape))
        return np.where(values == np.floor(values), values, moved)

    return observer


def _column(values: list[Any], site: Site) -> Array:
    plain = site.shape or all(
        isinstance(value, int | float | np.number | np.bool_) for value in values
    )
    column = np.array(values) if plain or hasattr(values[0], "__array__") else None
    return np.fromiter(values, object, len(values)) if column is None else column


def _parameter(probes: Sequence[Probe], site: Site, key: str) -> Array:
    return np.array([getattr(probe.visits[site.name].distribution, key) for probe in probes])


def _close(made: Any, plain: Array, nudged: Any, coarse: bool, is_value: bool) -> Array:
    def like_plain(value: Any) -> Array:
        array = np.asarray(value)
        return array.reshape(plain.shape) if array.size == plain.size > 0 else array

    made, nudged = like_plain(made), like_plain(nudged)
    equal = np.broadcast_to(made == plain, plain.shape)
    if equal.all() or plain.dtype.kind not in "biuf":
        return equal
    with np.errstate(all="ignore"):
        made, plain = made.astype(float), plain.astype(float)
        away = np.abs(plain - np.nanmedian(np.nan_to_num(plain), 0))
        # Relative to the spread, or N(1e9, 1) in single precision would pass.
        allowed = (1e-2 if coarse else 1e-7) * (away + np.nanmedian(np.nan_to_num(away), 0))
        allowed += (1e-5 if coarse and not is_value else 1e-12) * np.abs(plain)
        allowed += np.nan_to_num(100 * np.abs(nudged - made), nan=np.inf)
        return equal | (np.abs(made - plain) <= allowed) | ~(np.isfinite(made) | np.isfinite(plain))
