"""Probes, traces and verifies a simulator, and falls back as far as soundness demands."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.special.cython_special  # noqa: F401  (so that no draw on the loop has to import it)

from foerster_async.compiler import verify
from foerster_async.compiler.bytecode import UserCode
from foerster_async.compiler.coverage import cover_branches
from foerster_async.compiler.design.building import FoundDesign, find_design
from foerster_async.compiler.expressions import Expressions, ancestry, outline
from foerster_async.compiler.generators import generators_among, random_states
from foerster_async.compiler.independence import require_independent_trials
from foerster_async.compiler.interpreter import Site, laid_out
from foerster_async.compiler.origin import Origin
from foerster_async.compiler.probe import Probe, Setup, fields_of, shortened, sites_of
from foerster_async.compiler.prober import Prober
from foerster_async.compiler.problem import Variable
from foerster_async.compiler.program import Program
from foerster_async.compiler.reach import Reach, Snapshot
from foerster_async.compiler.report import Compilation, Note
from foerster_async.compiler.roles import Roles
from foerster_async.compiler.tracing.branches import MAX_PATHS
from foerster_async.compiler.tracing.escape import USE_CALL, USE_RNG, ChangedSites, Escape, Unseeded
from foerster_async.compiler.tracing.handler import TraceContext
from foerster_async.compiler.tracing.paths import Trace
from foerster_async.compiler.tracing.replay import describe
from foerster_async.compiler.tracing.states import StateForms
from foerster_async.errors import SimulatorError
from foerster_async.model.distributions import Distribution
from foerster_async.model.distributions.scipy_constraints import constraint_of, was_real_in_format_1
from foerster_async.model.effects import Location
from foerster_async.model.names import Name, as_name
from foerster_async.model.nests import map_leaves
from foerster_async.model.supports import Embedding, Support
from foerster_async.model.supports import Sequence as SequenceSupport
from foerster_async.runtime.jobs import Job

OUTLIERS = 64
LONGEST_SEARCHED = 10_000  # steps of a scan
QUICK_TRACE = 1000  # operations
TRACED_SITES = 200_000  # over all paths
_OPAQUE_REPAIR = (
    "This step adds no edges. For a batched program, write it in operations that are traced."
)


@dataclass(frozen=True)
class Analysis:
    sites: Sequence[Site]
    probes: Sequence[Probe]
    program: Program
    compilation: Compilation
    unseen_from: int
    """The first site that randomness from outside the sites may reach."""
    renames: dict[Name, Name]
    needs_loop: bool
    design: FoundDesign | None = None

    def require_learnable(
        self, variables: Mapping[int, Name], schema: Mapping[Name, Variable], roles: Roles
    ) -> None:
        """Refuse an unknown whose distribution has a constraint that no network keeps to."""
        for index, name in variables.items():
            site = self.sites[index]
            found = constraint_of(_distribution_at(site, self.probes[0]), schema[name].support)
            if not found or name in roles.known_inputs:
                continue
            family, constraint = found
            if name in roles.targets or constraint.of_matrix:
                raise SimulatorError(
                    f"Site {name!r} at {site.location} has {family}, whose values are "
                    f"{constraint.words}, and a network's draws would not be. To infer it, "
                    f"{constraint.repair}. If it is always observed, list it in known_inputs=."
                )

    def was_real_in_format_1(self, index: int) -> bool:
        site = self.sites[index]
        return all(was_real_in_format_1(_distribution_at(site, probe)) for probe in self.probes)


def _distribution_at(site: Site, probe: Probe) -> Distribution | None:
    return probe.visits[site.name].by_member()[0].distribution


def analyse(
    simulator: Callable[..., Any],
    args: tuple[Any, ...],
    declared: Mapping[Name, Support] | Iterable[tuple[Name, Support]],
    job: Job,
    examples: Any = None,
) -> Analysis:
    """`declared` is what was passed as `schema=`, and `examples` as `design=`.

    The simulator is run and traced with only a few members in each plate. The results are then
    resized to the counts that it declares.
    """
    supports = dict(declared)
    raw = {name for name, s in supports.items() if isinstance(s, Embedding) and s.encoder}
    lists = {name: s for name, s in supports.items() if isinstance(s, SequenceSupport)}
    prober = Prober(simulator, args, Setup(raw, lists), job)
    with job.settings.applied():
        design = None if examples is None else find_design(prober, examples, supports)
        prober.setup = dataclasses.replace(prober.setup, design=design and design.design)
        found = _analyse(prober)
    if axes := found.probes[0].declared:
        sites, program = laid_out(found.sites, axes), found.program.resized(axes)
        found = dataclasses.replace(found, sites=sites, program=program)
    return dataclasses.replace(found, design=design)


def _analyse(prober: Prober) -> Analysis:
    simulator, args, job = prober.simulator, prober.args, prober.job
    user_code = UserCode(simulator)
    reach = Reach((simulator, args), user_code)
    untouched, states = Snapshot(reach), [_outside_states(reach)]
    probes = prober.survey()
    states.append(_outside_states(Reach((simulator, args), user_code)))
    began = time.thread_time()
    changed = verify.first_difference(prober, probes[0])
    row_seconds = time.thread_time() - began
    states.append(_outside_states(Reach((simulator, args), user_code)))
    sites = sites_of(probes[0])
    waits = min((probe.suspended for probe in probes if probe.suspended), default=None)

    context = TraceContext(
        simulator, args, probes[0], _steady_calls(probes), user_code, StateForms(probes)
    )
    paths = 1 if waits else max(min(MAX_PATHS, TRACED_SITES // len(sites)), 2)
    origin = Origin(simulator, args, sites, context, waits[0] if waits else len(sites), paths)
    origin.row_seconds = row_seconds
    traced = origin.trace(job)
    if isinstance(traced.escape, ChangedSites) and not waits:
        prober.outliers(probes[0], OUTLIERS)  # refuses if it finds a real run with other sites
    if waits and traced.escape is None:
        reason = "The simulator awaits here, and the reply may depend on anything before."
        repair = "Nothing, if it needs the reply. Sample independent causes before the await."
        traced = _cut(traced, waits[0], Escape(reason, repair, random=True), waits[1])

    unseeded = isinstance(traced.escape, Unseeded) or _drew(states) or bool(changed and not waits)
    if not unseeded:
        require_independent_trials(prober, probes[0])
    located = traced.escape is not None and traced.escape.random
    if (changed and changed.index < len(traced.program.rules)) or (unseeded and not located):
        traced = _cut(traced, 0, _hidden_state(), (changed or sites[0]).location)
    if traced.program.rules:
        wrong = _first_fault(traced, origin, prober, probes, bool(waits))
        start = None if wrong else untouched
        if not waits and (stateful := _first_frozen(traced, origin, start, states[-1], job)):
            traced, unseeded = _cut(traced, 0, _hidden_state(), stateful.location), True
        elif wrong:
            traced = _cut(traced, 0, wrong[1], wrong[0].location)
        else:
            traced.program.origin = origin

    escape, exact = traced.escape, len(traced.program.rules)
    opaque = origin.context.opaque if traced.program.opaque_sites() else {}
    notes = [Note(reason, *where, _OPAQUE_REPAIR) for where, reason in opaque.items()]
    unseen = [probe.drew[0] for probe in probes if probe.drew] + [len(sites)]
    if escape:
        where = escape.location or sites[min(exact, len(sites) - 1)].location
        notes.append(Note(escape.reason, *where, escape.repair))
        unseen += [exact] if escape.random or prober.needs_loop else []
    if unseeded and not any(note.repair == USE_RNG for note in notes):
        reason = "The simulator has randomness or state that seed= does not control."
        notes.append(Note(reason, *(changed or sites[-1]).location, USE_RNG))
        unseen.append(exact)
    compilation = Compilation(not notes, exact < len(sites), bool(waits), unseeded, tuple(notes))
    renames = _names_from_result(traced, probes, sites)
    return Analysis(
        sites, probes, traced.program, compilation, min(unseen), renames, prober.needs_loop
    )


def _cut(traced: Trace, keep: int, escape: Escape, where: Location) -> Trace:
    escape.location = where
    expressions = traced.program.expressions if keep else Expressions()
    return Trace(Program(expressions, traced.program.rules[:keep]), escape)


def _hidden_state() -> Escape:
    reason = "Two runs on the same noise differ: there is hidden randomness or state."
    return Escape(reason, USE_RNG, random=True)


def _outside_states(reach: Reach) -> list[bytes]:
    return random_states(generators_among(reach.objects))


def _drew(states: Sequence[list[bytes]]) -> bool:
    """Another thread may use the global generators, but hardly in step with two sets of runs."""
    return any(a != b != c for a, b, c in zip(*states, strict=False))


def _first_frozen(
    traced: Trace, origin: Origin, untouched: Snapshot | None, before: list[bytes], job: Job
) -> Site | None:
    """Where a value from outside the sites, such as a draw or a count, went into the program.

    Only a trace is sure to run every branch, so the simulator is traced again. That is skipped
    where it is slow and there is no sign of state.
    """
    program, reach = traced.program, origin.reach()
    origin.snapshot, states = Snapshot(reach), [before, _outside_states(reach)]
    slow = len(program.expressions.nodes) > QUICK_TRACE or program.expressions.rounds_coarsely
    if slow and states[0] == states[1] and untouched and origin.snapshot.same_as(untouched):
        return None
    site = origin.first_change(program, job)
    drew = traced.escape is None and _drew([*states, _outside_states(origin.reach())])
    return site or (origin.sites[0] if drew else None)


def _first_fault(
    traced: Trace, origin: Origin, prober: Prober, probes: list[Probe], waits: bool
) -> tuple[Site, Escape] | None:
    """Where the program differs from plain runs, which are sent down each of its branches."""
    program, sites, runs = traced.program, origin.sites, probes
    if traced.escape is None and not origin.context.opaque:
        coverage = cover_branches(program, sites, prober.job)
        sent = prober.on_noise(probes[0], coverage.noise, coverage.needed)
        runs = [*probes, *prober.failed, *prober.outliers(probes[0], OUTLIERS), *sent]
        program.unverified = [b for b, row in coverage.first.items() if row >= len(sent)]
    verifier, reason = verify.Verifier(program, sites), None
    try:
        wrong = verifier.first_mismatch(runs)
    except Exception as error:
        wrong, reason = sites[0], f"The traced program failed. {describe(error)}"
    origin.magnifies_rounding = verifier.needed_nudges
    wrong = wrong or _first_late_fault(program, origin, prober.job)
    if wrong is None and not waits:
        parents = {
            sites[i].name: _random_parents(program, sites, i) for i in program.opaque_sites()
        }
        wrong = verify.first_moved(prober, probes, parents)
    if wrong is None:
        return None
    differs = f"The traced program differs from the plain generator at site {wrong.name!r}."
    repair = "Look before it for `is`, type() or state that outlives a run. " + USE_CALL
    return wrong, Escape(reason or differs, repair)


def _first_late_fault(program: Program, origin: Origin, job: Job) -> Site | None:
    """The same for branches that a scan may take only after more steps than the probes have."""
    late = [b for b in program.unverified if any(axis.ordered for axis in b.taken.plates)]
    scans = [axis for axis in origin.probe.declared.values() if axis.ordered]
    if not late or all(axis == shortened(axis) for axis in scans):
        return None
    axes = {axis.name: axis.resized(min(axis.most, LONGEST_SEARCHED)) for axis in scans}
    long, longer = program.resized(axes), origin.resized(axes)
    twins = dict(zip(program.branches, long.branches, strict=True))
    searched = Program(long.expressions, long.rules, (), long.checks, [twins[b] for b in late])
    coverage = cover_branches(searched, longer.sites, job)
    sent = longer.prober(job).on_noise(origin.probe, coverage.noise, coverage.needed)
    verified = {branch for branch in late if coverage.first[twins[branch]] < len(sent)}
    program.unverified = [branch for branch in program.unverified if branch not in verified]
    verifier = verify.Verifier(long, longer.sites)
    wrong = verifier.first_mismatch(sent)
    origin.magnifies_rounding |= verifier.needed_nudges
    return wrong


def _random_parents(program: Program, sites: Sequence[Site], index: int) -> Iterator[Name]:
    """Lazily, since only a few sites are checked."""
    seen, stack = {index}, [index]
    while stack:
        for node in ancestry(outline(program.rules[stack.pop()])[1]) or ():
            if node.site is not None and node.site not in seen:
                seen.add(node.site)
                stack += [] if sites[node.site].random else [node.site]
                yield sites[node.site].name


def _steady_calls(probes: Sequence[Probe]) -> bool:
    def shapes(probe: Probe) -> Any:
        return map_leaves(lambda leaf: (leaf is None, getattr(leaf, "shape", ())), probe.returned)

    return all(shapes(probe) == shapes(probes[0]) for probe in probes)


def _names_from_result(
    traced: Trace, probes: Sequence[Probe], sites: list[Site]
) -> dict[Name, Name]:
    """An unnamed site takes the name of the result's field that holds it directly."""
    unnamed = [site for site in sites if site.name in probes[0].unnamed_sites]
    renames: dict[Name, Name] = {}
    for field in fields_of(probes[0].result) if unnamed else ():
        if field in traced.held:
            holders = [site for site in unnamed if site.index == traced.held[field]]
        else:
            holders = [site for site in unnamed if all(_holds(p, field, site) for p in probes)]
        if len(holders) == 1 and isinstance(field, str | tuple) and field not in probes[0].visits:
            renames.setdefault(holders[0].name, as_name(field))
    return renames


def _holds(probe: Probe, field: str, site: Site) -> bool:
    held, value = fields_of(probe.result).get(field), probe.visits[site.name].value
    return held is value or (bool(site.shape) and np.array_equal(np.asarray(held), value))
