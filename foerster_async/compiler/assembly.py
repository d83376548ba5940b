"""Puts a `Task` together from what was learned of a simulator and what the user asked for."""

import dataclasses
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from foerster_async.compiler import graph, symmetry
from foerster_async.compiler.expressions import laws
from foerster_async.compiler.identity import format_1
from foerster_async.compiler.identity.making import IdentityMaker, option_digests
from foerster_async.compiler.interpreter import Site
from foerster_async.compiler.problem import Plate, Problem, Structure, Variable
from foerster_async.compiler.roles import Roles, resolve_roles
from foerster_async.compiler.schema import SchemaReader
from foerster_async.compiler.task import Task
from foerster_async.errors import InvalidValueError, SimulatorError
from foerster_async.model.axes import Axes
from foerster_async.model.names import Name, NameIndex, as_name, parts
from foerster_async.model.supports import Embedding, Real, Support

if TYPE_CHECKING:
    from foerster_async.compiler.analysis import Analysis


@dataclass(frozen=True)
class CompileOptions:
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
    design: Any


class _SiteNames(NameIndex):
    """A site in a plate also goes by its last parts, such as "level", if no other ends so."""

    def __init__(self, sites: Mapping[Name, Site]) -> None:
        super().__init__(sites)
        self._in_plates = [name for name, site in sites.items() if site.plates]

    def members(self, name: Name, where: str) -> list[Name]:
        if (name := as_name(name)) not in self:
            found = [n for n in self._in_plates if parts(n)[-len(parts(name)) :] == parts(name)]
            if len(found) > 1:
                raise InvalidValueError(f"{where} has {name!r}, which may be any of {found}.")
            name = found[0] if found else name
        return super().members(name, where)


def assemble(request: CompileOptions, found: "Analysis", maker: IdentityMaker) -> Task:
    sites = _named_sites(found, request.causal)
    names, ordered, index = list(sites), list(sites.values()), _SiteNames(sites)
    hidden = index.expand(request.hidden, "hidden")
    unseen = {sites[name].index for name in hidden}
    declared = {
        sites[name].index: support
        for stem, support in request.overrides.items()
        for name in NameIndex.members(index, stem, "schema")
    }
    embedded = {i for i, support in declared.items() if isinstance(support, Embedding)}
    rules, random = found.program.rules, [site.random for site in found.sites]
    needs = graph.dependencies(
        rules, random, unseen | embedded, declared, found.unseen_from, graph.scans_of(ordered)
    )
    variables = [i for i in range(len(names)) if i not in unseen and i not in needs.derived]
    reader = SchemaReader(found.sites, rules, found.probes, variables, names)
    schema = {names[i]: reader.variable(i, declared.get(i)) for i in variables}
    given = tuple(site.name for site in ordered if site.given)
    roles = resolve_roles(
        schema, index, hidden, request.targets, request.known_inputs, request.conditionings, given
    )
    inferred = {i: names[i] for i in variables if i not in declared}
    found.require_learnable(inferred, schema, roles)

    dense = request.structure == "dense"
    direct = [range(i) for i in range(len(names))] if dense else needs.direct
    visible = graph.visible_graph(direct, variables, unseen, needs.lagged)
    plates = _plates(ordered, schema, unseen, needs, found)
    structure = Structure(visible.cliques, None, tuple(range(len(variables))))
    if not dense:
        kinds = _kinds(roles, schema)
        by_index = {i: kinds.get(names[i]) for i in (*variables, *unseen)}
        in_plates = any(site.plates for site in ordered)
        structure = Structure(
            visible.cliques,
            tuple(tuple(sorted(p)) for p in visible.parents) if visible.factorizes else None,
            symmetry.mechanisms(found.program, ordered, variables),
            () if in_plates else symmetry.exchangeable(found.program, ordered, variables, by_index),
            _elementwise(variables, unseen, needs, found),
        )
    derived = tuple(names[i] for i in sorted(needs.derived))
    options: dict[str, Any] = {
        "the derived values": derived,
        "a repeat or a scan": tuple(tuple(plate.axis) for plate in plates),
        "hidden=": set(hidden),
        "causal=": request.causal,
        "structure=": request.structure,
        "version=": request.version,
    }
    if found.design:
        options["design="] = found.design.data
    once_real = {name for i, name in inferred.items() if found.was_real_in_format_1(i)}
    identity = maker.identity(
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
        given,
        found.design and found.design.summary,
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
    request: CompileOptions,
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
    sites: Sequence[Site],
    schema: Mapping[Name, Variable],
    hidden: Set[int],
    needs: graph.Dependencies,
    found: "Analysis",
) -> tuple[Plate, ...]:
    inside: dict[Axes, list[Site]] = {}
    for site in sites:
        for depth in range(len(site.plates)):
            inside.setdefault(site.plates[: depth + 1], []).append(site)
    kept = [axes for axes, own in inside.items() if any(site.name in schema for site in own)]

    def plate(axes: Axes) -> Plate:
        (name, fewest, most, ordered), own = axes[-1], inside[axes]
        outer_causes = hidden - {site.index for site in own}
        joined = (
            any(cause in needs.direct[site.index] for site in own for cause in outer_causes)
            or any(name in probe.after_unseen for probe in found.probes)
            or found.compilation.unseeded
        )
        names = tuple(site.name for site in own if site.index not in hidden)
        parent = kept.index(axes[:-1]) if len(axes) > 1 else None
        return Plate(name, names, fewest, most, ordered, parent, not (ordered or joined))

    return tuple(map(plate, kept))


def _elementwise(
    variables: Sequence[int], hidden: Set[int], needs: graph.Dependencies, found: "Analysis"
) -> tuple[int, ...]:
    """The positions of the variables whose elements are independent, given their parents."""
    rules, fed_back = found.program.rules, set().union(*needs.lagged.values())
    first_hidden = min(hidden, default=len(found.sites))

    def is_elementwise(index: int) -> bool:
        site = found.sites[index]
        if index >= min(len(rules), found.unseen_from) or not site.random or site.given:
            return False
        scalar = all(law.template and not law.template.event_shape for law in laws(rules[index]))
        in_series = index in fed_back or index in needs.lagged
        read = needs.direct[index]
        seen = len(read) <= first_hidden if isinstance(read, range) else hidden.isdisjoint(read)
        return scalar and seen and not in_series

    return tuple(position for position, index in enumerate(variables) if is_elementwise(index))


def _kinds(roles: Roles, schema: Mapping[Name, Variable]) -> dict[Name, Hashable]:
    """Equal for variables that the policy treats alike."""
    sets: Sequence[Collection[Name]] = [
        set(roles.targets),
        set(roles.known_inputs),
        *(roles.conditionings or ()),
    ]
    return {name: (v.support, *(name in names for names in sets)) for name, v in schema.items()}
