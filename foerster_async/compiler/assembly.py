"""Puts a `Task` together from what was learned of a simulator and what the user asked for."""

import dataclasses
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from foerster_async.compiler import graph, symmetry
from foerster_async.compiler.identity import format_1
from foerster_async.compiler.identity.making import Observer, option_digests
from foerster_async.compiler.interpreter import Site
from foerster_async.compiler.problem import Plate, Problem, Structure, Variable
from foerster_async.compiler.roles import Roles, resolve_roles
from foerster_async.compiler.schema import SchemaReader
from foerster_async.compiler.task import Task
from foerster_async.errors import SimulatorError
from foerster_async.model.axes import Axis
from foerster_async.model.names import Name, NameIndex
from foerster_async.model.supports import Embedding, Real, Support

if TYPE_CHECKING:
    from foerster_async.compiler.analysis import Analysis


@dataclass(frozen=True)
class Request:
    """The arguments of `compile`."""

    simulator: Any
    args: tuple[Any, ...]
    targets: Any
    known_inputs: Any
    hidden: Any
    conditionings: Any
    overrides: Mapping[Any, Support]
    causal: bool
    version: Hashable
    structure: str
    ignored: frozenset[str]


def assemble(request: Request, found: "Analysis", observer: Observer) -> Task:
    sites = _named_sites(found, request.causal)
    names, index = list(sites), NameIndex(sites)
    hidden = index.expand(request.hidden, "hidden")
    unseen = {sites[name].index for name in hidden}
    declared = {
        sites[name].index: support
        for stem, support in request.overrides.items()
        for name in index.members(stem, "schema")
    }
    embedded = {i for i, support in declared.items() if isinstance(support, Embedding)}
    rules, random = found.program.rules, [site.random for site in found.sites]
    needs = graph.dependencies(rules, random, unseen | embedded, declared, found.unseen_from)
    variables = [i for i in range(len(names)) if i not in unseen and i not in needs.derived]
    reader = SchemaReader(found.sites, rules, found.probes, variables, names)
    schema = {names[i]: reader.variable(i, declared.get(i)) for i in variables}
    roles = resolve_roles(
        schema, index, hidden, request.targets, request.known_inputs, request.conditionings
    )
    inferred = {i: names[i] for i in variables if i not in declared}
    found.require_learnable(inferred, roles)

    dense = request.structure == "dense"
    direct = [range(i) for i in range(len(names))] if dense else needs.direct
    visible = graph.visible_graph(direct, variables, unseen)
    plates = _plates(sites.values(), schema, set(hidden))
    structure = Structure(visible.cliques, None, tuple(range(len(variables))))
    if not dense:
        ordered, kinds = list(sites.values()), _kinds(roles, schema)
        by_index = {i: kinds.get(names[i]) for i in (*variables, *unseen)}
        in_trials = any(site.trials for site in ordered)
        structure = Structure(
            visible.cliques,
            tuple(tuple(sorted(p)) for p in visible.parents) if visible.factorizes else None,
            symmetry.mechanisms(found.program, ordered, variables),
            () if in_trials else symmetry.exchangeable(found.program, ordered, variables, by_index),
        )
    derived = tuple(names[i] for i in sorted(needs.derived))
    options = {
        "the derived values": derived,
        "a repeat or a scan": tuple(tuple(plate.axis) for plate in plates),
        "hidden=": set(hidden),
        "causal=": request.causal,
        "structure=": request.structure,
        "version=": request.version,
    }
    once_real = {name for i, name in inferred.items() if found.was_real_in_format_1(i)}
    identity = observer.identity(
        option_digests(schema, roles, options),
        _former_fingerprints(request, schema, once_real, roles, hidden),
        found,
        request.ignored,
    )
    problem = Problem(
        schema,
        structure,
        identity.fingerprint(),
        roles.targets,
        roles.known_inputs,
        roles.conditionings,
        derived,
        hidden,
        plates,
        identity,
    )
    return Task(
        problem,
        graph.Parents(list(schema), visible.parents),
        dataclasses.replace(found.compilation, dense=dense or found.compilation.dense),
        request.simulator,
        sites,
        request.args,
        found.probes[0].observed,
        request.causal,
        found.program,
        found.renames,
        found.needs_loop and not found.compilation.vectorized,
        unseen_from=found.unseen_from,
    )


def _former_fingerprints(
    request: Request,
    schema: Mapping[Name, Variable],
    once_real: Collection[Name],
    roles: Roles,
    hidden: Iterable[Name],
) -> tuple[str, ...]:
    supports = [(name, variable.support) for name, variable in schema.items()]
    former = [(name, Real(s.shape) if name in once_real else s) for name, s in supports]
    policy = set(roles.targets), set(roles.known_inputs), roles.conditionings, set(hidden)
    options = request.causal, request.structure, request.version
    return tuple(
        fingerprint
        # Both, since `vonmises_line` had its bounds already, and is now one family with `vonmises`.
        for each in ([supports, former] if once_real else [supports])
        for fingerprint in format_1.fingerprints(
            request.simulator, request.args, each, policy, *options
        )
    )


def _named_sites(found: "Analysis", causal: bool) -> dict[Name, Site]:
    sites = {}
    for site in found.sites:
        name = found.renames.get(site.name, site.name)
        if causal and name in found.probes[0].unnamed_sites:
            raise SimulatorError(
                f"The site at {site.location} has no name, and causal=True needs one to intervene "
                "on. Write sample('name', distribution)."
            )
        sites[name] = site if name == site.name else dataclasses.replace(site, name=name)
    return sites


def _plates(
    sites: Iterable[Site], schema: Mapping[Name, Variable], hidden: Collection[Name]
) -> tuple[Plate, ...]:
    members: dict[Axis, list[Name]] = {}
    for site in sites:
        if site.plates and site.name not in hidden:
            members.setdefault(site.plates[0], []).append(site.name)
    return tuple(
        Plate(axis.name, tuple(names), axis.fewest, axis.most, independent=not hidden)
        for axis, names in members.items()
        if not schema.keys().isdisjoint(names)
    )


def _kinds(roles: Roles, schema: Mapping[Name, Variable]) -> dict[Name, Hashable]:
    """Equal for variables that the policy treats alike."""
    sets: Sequence[Collection[Name]] = [
        set(roles.targets),
        set(roles.known_inputs),
        *(roles.conditionings or ()),
    ]
    return {name: (v.support, *(name in names for names in sets)) for name, v in schema.items()}
