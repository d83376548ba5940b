"""`fa.boundary`: the way in for simulators that the compiler cannot, or should not, look into."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from foerster_async.compiler import graph
from foerster_async.compiler.bytecode import waits
from foerster_async.compiler.identity import format_1
from foerster_async.compiler.identity.making import option_digests
from foerster_async.compiler.identity.record import Identity
from foerster_async.compiler.interpreter import Site
from foerster_async.compiler.problem import Problem, Structure, Variable
from foerster_async.compiler.report import Compilation, Note
from foerster_async.compiler.roles import resolve_roles
from foerster_async.compiler.schema import checked_supports
from foerster_async.compiler.task import Boundary, Task
from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.model.distributions import Distribution
from foerster_async.model.effects import Location
from foerster_async.model.handlers import concrete
from foerster_async.model.names import Name, NameIndex, Names, as_name
from foerster_async.model.supports import Sequence, Support


def boundary(
    simulator: Callable[..., Any] | None,
    *,
    id: str,
    schema: Mapping[Any, Support],
    targets: Names | None = None,
    known_inputs: Names = (),
    conditionings: str | Iterable[Iterable[Name]] = "any",
    project: Callable[[Any], Any] | None = None,
    simulate_observed: bool = False,
    edges: Iterable[tuple[Name, Name]] | None = None,
    batched: bool = False,
    version: Hashable = None,
    causal: bool = False,
    model: Callable[..., Any] | None = None,
    abduct: Callable[..., Any] | None = None,
    reconstruct: Callable[..., Any] | None = None,
    priors: Mapping[Any, Any] | None = None,
) -> Task:
    """A task for anything with outputs of fixed shape. Nothing is run until rows are needed.

    Args:
        simulator: A plain or async function `(rng) -> mapping`, or `(rng, count) -> columns` if
            `batched`; a generator of effects, whose sites may vary; or None where there is only a
            bank.
        id: A name that stands for the simulator's code in stores and saved models.
        schema: The support of each output.
        targets: The variables that are never observed.
        known_inputs: The variables that are always observed.
        conditionings: "any", or a list of the only sets of names that will be observed.
        project: Turns what the simulator returns into the mapping of outputs.
        simulate_observed: Draw each `observe` inside afresh. Without it, one is refused.
        edges: The (parent, child) pairs of the graph. Without them the graph is dense.
        batched: The function makes many rows in one call.
        version: Change it, or `id`, when the simulator changes.
        causal: Allow `fa.worlds`, which replays `model`.
        model: The generator of effects that `fa.worlds` replays. By default it is the simulator.
        abduct: `abduct(draw)` gives standard normal noise for the sites of `model` that a posterior
            draw lacks. It may be async, and may also take `rng`.
        reconstruct: The same, but it gives their values.
        priors: The distribution that the simulator draws each parameter from. With these, and the
            keyword `parameters=` in the function, `fa.train(task, observed=...)` can choose where
            to run it.
    """
    if simulator is not None and not callable(simulator):
        raise InvalidTypeError(f"boundary takes a function or None, not {simulator!r}.")
    if not isinstance(id, str) or not id:
        raise InvalidValueError(f"id must be a text that names this simulator, not {id!r}.")
    if model is None and inspect.isasyncgenfunction(simulator):
        model = simulator
    _check_adapters(causal, model, abduct=abduct, reconstruct=reconstruct)
    table = {as_name(name): Variable(s) for name, s in checked_supports(schema).items()}
    names, index = list(table), NameIndex(table)
    roles = resolve_roles(table, index, (), targets, known_inputs, conditionings)
    parents = _parents(names, index, edges)
    distributions = _checked_priors({} if priors is None else priors, table, index)
    everything = range(len(names))
    cliques = graph.visible_graph(parents, everything, ()).cliques
    supports = [(name, variable.support) for name, variable in table.items()]
    policy = set(roles.targets), set(roles.known_inputs), roles.conditionings
    given_edges = None if edges is None else parents
    options: dict[str, Any] = {
        "id=": id,
        "version=": version,
        "edges=": given_edges,
        "simulate_observed=": bool(simulate_observed),
        "batched=": bool(batched),
    }
    if distributions:
        options["priors="] = {n: (type(d).__name__, vars(d)) for n, d in distributions.items()}
    facts = id, version, supports, policy, given_edges, simulate_observed, batched
    identity = Identity(option_digests(table, roles, options), format_1.fingerprints(None, *facts))
    problem = Problem(
        table,
        Structure(cliques, None, tuple(everything)),
        identity.fingerprint(),
        roles.targets,
        roles.known_inputs,
        roles.conditionings,
        identity=identity,
    )
    code = getattr(simulator, "__code__", None)
    where = Location(code.co_filename, code.co_firstlineno) if code else Location(id, 0)
    sites = {
        name: Site(name, i, s.shape, where, None, _is_raw(s))
        for i, (name, s) in enumerate(supports)
    }
    note = Note(
        "A boundary is not looked into.", *where, "Give edges=, and batched=True if it can."
    )
    awaits = waits(simulator)
    notes = () if batched and edges is not None else (note,)
    return Task(
        problem,
        graph.Parents(names, parents),
        Compilation(bool(batched), edges is None, awaits, notes=notes),
        simulator,
        sites,
        causal=bool(causal),
        needs_loop=awaits,
        boundary=Boundary(
            project,
            bool(simulate_observed),
            bool(batched),
            model,
            abduct,
            reconstruct,
            distributions,
        ),
    )


def _is_raw(support: Support) -> bool:
    return isinstance(support, Sequence) or bool(getattr(support, "encoder", None))


def _check_adapters(causal: bool, model: Any, **adapters: Any) -> None:
    if model is None and causal:
        raise InvalidValueError(
            "causal=True needs sites to replay, and this simulator has none. Give model=, an async "
            "generator function that yields them."
        )
    if model is not None and not inspect.isasyncgenfunction(model):
        raise InvalidTypeError(
            f"model must be an async generator function that yields effects, not {model!r}."
        )
    for name, adapter in adapters.items():
        if adapter is not None and not callable(adapter):
            raise InvalidTypeError(f"{name} must be a function of a draw, not {adapter!r}.")


def _checked_priors(
    priors: Any, schema: Mapping[Name, Variable], index: NameIndex
) -> dict[Name, Distribution]:
    """In the order of the schema. A stem gives its distribution to each of its sites."""
    if not isinstance(priors, Mapping):
        raise InvalidTypeError(
            f"priors must map names to distributions, such as {{'rate': dist.Exponential(1)}}; got "
            f"{type(priors).__name__}."
        )
    found = {
        name: concrete(name, given)
        for stem, given in priors.items()
        for name in index.members(stem, "priors")
    }
    for name, prior in found.items():
        if not np.all(prior.valid()):
            raise InvalidValueError(
                f"priors gives {name!r} {prior!r}, which needs {prior.requirement}."
            )
        own, shape = prior.batch_shape + prior.event_shape, schema[name].shape
        pairs = zip(own[::-1], shape[::-1], strict=False)
        if len(own) > len(shape) or any(size not in (1, needed) for size, needed in pairs):
            raise InvalidValueError(
                f"priors gives {name!r} a distribution of shape {own}, and the schema gives it the "
                f"shape {shape}. Give a distribution of that shape, or one for all its elements."
            )
    return {name: found[name] for name in schema if name in found}


def _parents(names: list[Name], index: NameIndex, edges: Any) -> list[graph.Indices]:
    if edges is None:
        return [range(position) for position in range(len(names))]
    place = {name: position for position, name in enumerate(names)}
    found: list[set[int]] = [set() for _ in names]
    for edge in edges:
        if isinstance(edge, str) or len(edge) != 2:
            raise InvalidValueError(f"Each edge is a (parent, child) pair of names; got {edge!r}.")
        for child in index.members(edge[1], "edges"):
            found[place[child]].update(
                place[p] for p in index.members(edge[0], "edges") if p != child
            )
    return [frozenset(parents) for parents in found]
