"""`fa.compile`."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from foerster_async.compiler import graph, symmetry
from foerster_async.compiler.fingerprint import fingerprint
from foerster_async.compiler.problem import Problem, Structure
from foerster_async.compiler.roles import Roles, resolve_roles
from foerster_async.compiler.schema import SchemaReader, checked_supports
from foerster_async.compiler.task import Task
from foerster_async.errors import InvalidTypeError, InvalidValueError, SimulatorError
from foerster_async.model.names import Name, NameIndex
from foerster_async.model.supports import Embedding, Support
from foerster_async.runtime import jobs

Names = Name | Iterable[Name]


async def compile(
    simulator: Callable[..., Any],
    *,
    args: Iterable[Any] = (),
    targets: Names | None = None,
    known_inputs: Names = (),
    hidden: Names = (),
    conditionings: str | Iterable[Iterable[Name]] = "any",
    schema: Mapping[Any, Support] | None = None,
    causal: bool = False,
    version: Hashable = None,
    structure: str = "derived",
) -> Task:
    """Derive an inference task from a simulator, an async generator function.

    `targets` are never observed, `known_inputs` always are, and `hidden` sites are simulated but
    not learned. `conditionings` may list the only sets of names that will be observed. `schema`
    overrides supports. `causal` declares that each site is a mechanism with its own noise. Change
    `version` when globals or outside services change. `structure="dense"` gives the networks no
    graph and no symmetries.

    A simulator that awaits is started four times, plus once for each run that fails.
    Cancellation stops the simulator and propagates.
    """
    if not callable(simulator):
        raise InvalidTypeError(
            f"compile takes the simulator function, not {type(simulator).__name__}. Write "
            "compile(simulator, args=(...)), without calling it."
        )
    if not isinstance(args, tuple | list):
        raise InvalidTypeError(f"args must be a tuple, such as args=(value,); got {args!r}.")
    if structure not in ("derived", "dense"):
        raise InvalidValueError(f"structure must be 'derived' or 'dense', not {structure!r}.")
    overrides = checked_supports(schema or {})
    raw = {name for name, s in overrides.items() if isinstance(s, Embedding) and s.encoder}
    arguments = tuple(args)

    def work(job: jobs.Job) -> Task:
        from foerster_async.compiler.analysis import analyse

        found = analyse(simulator, arguments, raw, job)
        names = [found.renames.get(site.name, site.name) for site in found.sites]
        sites = {n: dataclasses.replace(s, name=n) for n, s in zip(names, found.sites, strict=True)}
        index = NameIndex(names)
        unnamed = [name for name in found.probes[0].unnamed_sites if name not in found.renames]
        if causal and unnamed:
            raise SimulatorError(
                f"The site at {sites[unnamed[0]].location} has no name, and causal=True needs one "
                "to intervene on. Write sample('name', distribution)."
            )
        hidden_names = index.expand(hidden, "hidden")
        unseen = {sites[name].index for name in hidden_names}
        declared = {
            sites[name].index: support
            for stem, support in overrides.items()
            for name in index.members(stem, "schema")
        }
        embedded = {i for i, support in declared.items() if isinstance(support, Embedding)}
        rules, random = found.program.rules, [site.random for site in found.sites]
        needs = graph.dependencies(rules, random, unseen | embedded, declared, found.unseen_from)
        variables = [i for i in range(len(names)) if i not in unseen and i not in needs.derived]
        reader = SchemaReader(found.sites, rules, found.probes, variables, names)
        table = {names[i]: reader.variable(i, declared.get(i)) for i in variables}
        roles = resolve_roles(table, index, hidden_names, targets, known_inputs, conditionings)
        job.check()

        dense = structure == "dense"
        direct = [range(i) for i in range(len(names))] if dense else needs.direct
        visible = graph.visible_graph(direct, variables, unseen)
        shape = Structure(visible.cliques, None, tuple(range(len(variables))))
        if not dense:
            ordered = list(sites.values())
            kinds = _kinds(roles, {names[i]: table[names[i]].support for i in variables})
            by_index = {i: kinds.get(names[i]) for i in (*variables, *unseen)}
            shape = Structure(
                visible.cliques,
                tuple(tuple(sorted(p)) for p in visible.parents) if visible.factorizes else None,
                symmetry.mechanisms(found.program, ordered, variables),
                symmetry.exchangeable(found.program, ordered, variables, by_index),
            )
        supports = [(name, variable.support) for name, variable in table.items()]
        policy = set(roles.targets), set(roles.known_inputs), roles.conditionings, set(hidden_names)
        problem = Problem(
            table,
            shape,
            fingerprint(simulator, arguments, supports, policy, causal, structure, version),
            roles.targets,
            roles.known_inputs,
            roles.conditionings,
            tuple(names[i] for i in sorted(needs.derived)),
            hidden_names,
        )
        return Task(
            problem,
            graph.Parents(list(table), visible.parents),
            dataclasses.replace(found.compilation, dense=dense or found.compilation.dense),
            simulator,
            sites,
            arguments,
            found.probes[0].observed,
            bool(causal),
            found.program,
            found.renames,
            found.needs_loop and not found.compilation.vectorized,
        )

    return await jobs.run(work)


def _kinds(roles: Roles, supports: Mapping[Name, Support]) -> dict[Name, Hashable]:
    """Equal for variables that the policy treats alike."""
    sets = [set(roles.targets), set(roles.known_inputs), *(roles.conditionings or ())]
    return {name: (s, *(name in names for names in sets)) for name, s in supports.items()}
