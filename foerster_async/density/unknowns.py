"""Which unknowns an observation bears on, and what a run therefore does at each site.

Whatever has no observed descendant is no unknown at all: it is drawn afterwards, by the simulator.
"""

import dataclasses
import math
from collections.abc import Callable, Collection

import numpy as np

from foerster_async.compiler.expressions import Choice, Law, ancestry
from foerster_async.compiler.interpreter import Site
from foerster_async.compiler.task import Task
from foerster_async.data.tables import Table
from foerster_async.density.censoring import IN_THE_SIMULATOR, Censoring
from foerster_async.density.centring import LOCATION_AND_SCALE
from foerster_async.density.factorization import Factorization
from foerster_async.density.roles import Role, Unknowns, existing_members, numbered, with_axes_to
from foerster_async.density.transforms import Transform, transform_for
from foerster_async.errors import UnsupportedError
from foerster_async.model.distributions.base import has_mass, has_mass_formula
from foerster_async.model.distributions.composite import limit_parameters
from foerster_async.model.names import Name, parts
from foerster_async.model.supports import Array, Embedding, Simplex
from foerster_async.samplers.ladder import LARGEST_FOR_MODES

INSTEAD = "Use the learned posterior, with exact=False, and check it with fa.validate."


class NoDensity(UnsupportedError):
    """The observation has no joint density with the unknowns."""


def no_density(site: Site) -> NoDensity:
    return NoDensity(
        f"Site {site.name!r} at {site.location} is implicit: its distribution can draw but has no "
        "density, which an exact answer needs. Give it a distribution with a log_prob. Otherwise: "
        + INSTEAD
    )


def find_unknowns(
    task: Task,
    terms: Factorization,
    observation: Table,
    find_examples: Callable[[Collection[int]], None],
) -> Unknowns:
    """`find_examples(indices)` runs the simulator, for distributions that the program lacks."""
    seen = {task.sites[n].index: m[0] for n, m in observation.present.items() if m.any()}
    censored = {task.sites[n].index: m[0] for n, m in censored_elements(observation).items()}
    data = seen.keys() | censored.keys()
    for index in sorted(data):
        _require_random(task, terms.sites[index], index in censored)
    ancestors = terms.ancestors(data)
    relevant = [i for i in sorted(ancestors | data) if terms.sites[i].random]
    if missing := [index for index in relevant if index not in terms.examples]:
        find_examples(missing)
    members = {p.name: observation.members(task.problem, p)[0] for p in task.problem.plates}
    members = {name: mask for name, mask in members.items() if not mask.all()}

    def existing(site: Site) -> Array:
        exists = with_axes_to(existing_members(members, site), len(site.shape))
        return np.broadcast_to(exists, site.shape)

    size = sum(math.prod(terms.sites[index].shape) for index in relevant if index not in data)
    roles = {}
    for index in relevant:
        site, has_children = terms.sites[index], index in ancestors
        how = _censoring(task, terms, site, has_children, size) if index in censored else None
        masks = existing(site), seen.get(index), censored.get(index)
        roles[index] = _role(terms, index, *masks, has_children, how)
    unknown = {index for index, role in roles.items() if role.free.any()}
    moving = unknown | terms.descendants(unknown, terms.computed)
    inputs = frozenset(index for index in roles if not terms.has_density(index))
    if inputs & moving:
        raise no_density(terms.sites[min(inputs & moving)])

    labels = frozenset(index for index in unknown if terms.law(index) and terms.labels(index))
    labels -= censored.keys()
    by_labels = terms.descendants(labels, terms.computed)
    spreading = unknown | (moving & terms.computed)
    for index in unknown - by_labels:
        if not roles[index].direct and _gains_by_recentring(terms, roles[index], spreading):
            roles[index] = dataclasses.replace(roles[index], transform=Transform.RECENTRED)

    outside = [s.index for s in terms.sites if s.random and s.index not in roles]
    beyond = terms.descendants(outside, terms.computed)
    # A gap that no datum depends on is drawn afterwards too, and its guards are checked then.
    gappy = [i for i, role in roles.items() if (role.exists > role.seen | role.free).any()]
    later = beyond | terms.descendants(gappy, terms.computed)
    guards = {s.index: existing(s) for s in terms.sites[terms.own :] if s.index not in later}
    roles = _with_one_term_a_loop(
        terms, roles, [index for index in outside if index not in beyond], existing
    )
    roles, size = numbered(roles, ())
    return Unknowns(roles, inputs, guards, size, labels, members)


def censored_elements(observation: Table) -> dict[Name, Array]:
    """For each site that has any, (rows, *shape). An interval with no finite end is only a gap."""
    masks = {
        name: np.isfinite(low) | np.isfinite(high)
        for name, (low, high) in observation.bounds.items()
    }
    return {name: mask for name, mask in masks.items() if mask.any()}


def _require_random(task: Task, site: Site, censored: bool) -> None:
    if site.random and not isinstance(task.schema[site.name].support, Embedding):
        return
    kind = "an embedding" if site.random else "a deterministic value"
    if censored:
        raise _cannot_censor(site, f"is {kind}")
    raise NoDensity(
        f"The observed {site.name!r} at {site.location} is {kind}, so it is implicit: it has no "
        "density, which an exact answer needs. Observe the sites that it is computed from, with "
        "fa.between if it rounds or censors them, or sample it from a distribution with a density. "
        f"Otherwise: {INSTEAD}"
    )


def _cannot_censor(site: Site, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"fa.between needs a site's density, and {site.name!r} at {site.location} {cause}, which "
        f"has none. {IN_THE_SIMULATOR}"
    )


def _censoring(
    task: Task, terms: Factorization, site: Site, has_children: bool, unknowns: int
) -> Censoring:
    """By their mass where possible. With many other `unknowns`, that must have a gradient."""
    if not terms.has_density(site.index):
        raise _cannot_censor(site, "is implicit")
    kinds = terms.distributions(site.index)
    counts = task.schema[site.name].support.dtype.kind != "f"
    if not has_children and not kinds[0].event_shape and all(map(has_mass, kinds)):
        differentiable = len(kinds) == 1 and has_mass_formula(kinds[0])
        if differentiable or counts or unknowns <= LARGEST_FOR_MODES:
            return Censoring.INTEGRATED
    return Censoring.SAMPLED_COUNT if counts else Censoring.SAMPLED


def _role(
    terms: Factorization,
    index: int,
    exists: Array,
    seen: Array | None = None,
    censored: Array | None = None,
    has_children: bool = False,
    censoring: Censoring | None = None,
) -> Role:
    site = terms.sites[index]
    axes = len(terms.examples[index].event_shape)
    seen, censored = (np.asarray(exists & (False if m is None else m)) for m in (seen, censored))
    sampled = np.asarray(censored & (censoring is not Censoring.INTEGRATED))
    unseen = np.asarray(exists & ~seen)
    beside_data = np.asarray(unseen & (seen | sampled).any(tuple(range(-axes, 0)), keepdims=True))
    free, direct = unseen if has_children else beside_data, bool(beside_data.any())
    if direct and axes and site.noise_shape != site.shape:
        raise no_density(site)
    if direct and any(isinstance(support, Simplex) for support in terms.supports(index)):
        raise NoDensity(
            f"The shares {site.name!r} at {site.location} are only partly observed, and an exact "
            f"answer needs all of them or none. Give the rest too. Otherwise: {INSTEAD}"
        )
    transform = _transform(terms, index) if free.any() and not direct else None
    observed = bool(seen.any() or censoring)
    whole = bool(seen.all() or free.all()) and not censoring
    flags = axes, has_children, observed, whole
    return Role(site, exists, seen, free, censored, *flags, transform, direct, censoring)


def _transform(terms: Factorization, index: int) -> Transform | None:
    """None leaves the choice to each row, which is safe only for a site that no batch can run."""
    law = terms.law(index)
    if law and law.template:
        if _may_lose_a_bound(law):
            return Transform.NOISE
        return transform_for(law.template, law.moving)
    is_choice = index < len(terms.rules) and isinstance(terms.rules[index], Choice)
    return Transform.NOISE if is_choice else None


def _may_lose_a_bound(law: Law) -> bool:
    """Whether a bound may be finite in some runs and infinite in others."""
    assert law.template
    bounds = [law.parameters[name] for name in limit_parameters(law.template)]
    nodes = ancestry([bound for bound in bounds if not bound.constant], 1000) or ()
    return any(node.dtype.kind == "f" and np.isinf(node.shadow).any() for node in nodes)


def _gains_by_recentring(terms: Factorization, role: Role, unknown: Collection[int]) -> bool:
    """If its scale is unknown; or its location, in a plate so large that HMC is needed anyway."""
    law = terms.law(role.site.index)
    if law is None or type(law.template) not in LOCATION_AND_SCALE:
        return False
    large = role.site.plates and role.free.sum() > LARGEST_FOR_MODES
    names = LOCATION_AND_SCALE[type(law.template)][0 if large else 1 :]
    # An expression that is made of more nodes than these has surely something unknown.
    nodes = ancestry([law.parameters[name] for name in names], 1000)
    return nodes is None or any(node.site in unknown for node in nodes)


def _with_one_term_a_loop(
    terms: Factorization,
    roles: dict[int, Role],
    spare: list[int],
    existing: Callable[[Site], Array],
) -> dict[int, Role]:
    """Give the sites of one loop the same term, so that its gaps are data and not structure.

    The `spare` sites are unobserved, and need no further unknowns.
    """

    def loop(index: int) -> tuple[Name | int, ...]:
        return tuple(part for part in parts(terms.sites[index].name) if isinstance(part, str))

    observed = {loop(index) for index, role in roles.items() if role.observed}
    for index in spare:
        if loop(index) in observed and terms.law(index) and terms.has_density(index):
            roles[index] = _role(terms, index, existing(terms.sites[index]))
    gappy = {loop(index) for index, role in roles.items() if not role.seen.all()} & observed
    return {
        index: dataclasses.replace(role, observed=True, whole=False)
        if loop(index) in gappy
        else role
        for index, role in sorted(roles.items())
    }
