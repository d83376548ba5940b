"""Which unknowns an observation bears on, and what a run therefore does at each site.

Whatever has no observed descendant is no unknown at all: it is drawn afterwards, by the simulator.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from foerster_async.compiler.expressions import Choice, Law, ancestry
from foerster_async.compiler.interpreter import Site
from foerster_async.compiler.task import Task
from foerster_async.data.tables import Table
from foerster_async.density.centring import LOCATION_AND_SCALE
from foerster_async.density.factorization import Factorization
from foerster_async.density.transforms import Transform, transform_for
from foerster_async.errors import UnsupportedError
from foerster_async.model.names import Name, parts
from foerster_async.model.supports import Array, Embedding, Simplex

INSTEAD = "Use the learned posterior, with exact=False, and check it with fa.validate."


class NoDensity(UnsupportedError):
    """The observation has no joint density with the unknowns."""


def no_density(site: Site) -> NoDensity:
    return NoDensity(
        f"Site {site.name!r} at {site.location} is implicit: its distribution can draw but has no "
        "density, which an exact answer needs. Give it a distribution with a log_prob. Otherwise: "
        + INSTEAD
    )


@dataclass(frozen=True, eq=False)
class Role:
    """One site's part in the density. Each mask has the site's shape."""

    site: Site
    seen: Array
    free: Array
    """The elements that are unknowns."""
    event_axes: int
    has_children: bool
    observed: bool
    """It has a term for data. That may be so with nothing seen, if it is like its neighbours."""
    whole: bool
    """Every element is seen, or else every one is free."""
    transform: Transform | None = None
    """None if that depends on the row's distribution."""
    partial: bool = False
    """Some vector is only partly observed, so its coordinates are its values."""
    columns: Array | None = None
    """In the shape of the noise, each number's coordinate, or 0 if it has none."""

    @functools.cached_property
    def placed(self) -> Array:
        """In the shape of the noise, which numbers have a coordinate."""
        if self.site.noise_shape == self.site.shape:
            return self.free
        events = self.events(self.free)
        shape = self.site.noise_shape or ()
        return np.broadcast_to(
            events.reshape(events.shape + (1,) * (len(shape) - events.ndim)), shape
        )

    def events(self, mask: Array) -> Array:
        return np.asarray(mask.any(tuple(range(-self.event_axes, 0)))) if self.event_axes else mask


@dataclass(frozen=True, eq=False)
class Unknowns:
    roles: Mapping[int, Role]
    """By site index, in program order."""
    inputs: frozenset[int]
    """Observed sites with no density and no unknown parent. All is conditional on them."""
    guards: Mapping[int, Array]
    """Those that only these sites bear on, each with the trials in which it counts."""
    size: int
    labels: frozenset[int]
    """The sites whose unknowns are a few labels."""

    @functools.cached_property
    def recentred(self) -> Array:
        """For each coordinate, whether it has a centring."""
        found = np.zeros(self.size, bool)
        for role in self.roles.values():
            if role.transform is Transform.RECENTRED and role.columns is not None:
                found[role.columns[role.placed]] = True
        return found

    @functools.cached_property
    def structure(self) -> Hashable:
        """Equal for observations that differ only in their data, and in gaps that need no draws."""
        roles = tuple(
            (index, r.observed, r.whole, r.partial, r.free.any() and r.free.tobytes())
            for index, r in self.roles.items()
        )
        return roles, self.inputs, tuple(self.guards)

    def without_labels(self) -> "Unknowns":
        """With no coordinates for labels, which are summed out."""
        roles, size = _numbered(self.roles, self.labels)
        return dataclasses.replace(self, roles=roles, size=size)


def find_unknowns(
    task: Task, terms: Factorization, observation: Table, survey: Callable[[Collection[int]], None]
) -> Unknowns:
    """`survey(indices)` is called to find examples of distributions that the program lacks."""
    seen = {task.sites[n].index: m[0] for n, m in observation.present.items() if m.any()}
    for index in seen:
        _require_random(task, terms.sites[index])
    ancestors = terms.ancestors(seen)
    relevant = [i for i in sorted(ancestors | seen.keys()) if terms.sites[i].random]
    if missing := [index for index in relevant if index not in terms.examples]:
        survey(missing)
    counts = {t.name: observation.counts_of(task.problem, t)[0] for t in task.problem.plates}

    def existing(site: Site) -> Array:
        exists = np.ones(site.shape, bool)
        if site.trials and site.trials[0] in counts:
            exists[counts[site.trials[0]] :] = False
        return exists

    roles = {
        index: _role(
            terms, index, seen.get(index), existing(terms.sites[index]), index in ancestors
        )
        for index in relevant
    }
    unknown = {index for index, role in roles.items() if role.free.any()}
    moving = unknown | terms.descendants(unknown, terms.computed)
    inputs = frozenset(index for index in roles if not terms.has_density(index))
    if inputs & moving:
        raise no_density(terms.sites[min(inputs & moving)])

    labels = frozenset(index for index in unknown if terms.law(index) and terms.labels(index))
    by_labels = terms.descendants(labels, terms.computed)
    spreading = unknown | (moving & terms.computed)
    for index in unknown - by_labels:
        if not roles[index].partial and _has_unknown_scale(terms, index, spreading):
            roles[index] = dataclasses.replace(roles[index], transform=Transform.RECENTRED)

    outside = [s.index for s in terms.sites if s.random and s.index not in roles]
    beyond = terms.descendants(outside, terms.computed)
    # A gap that no datum depends on is drawn afterwards too, and its guards are checked then.
    gappy = [i for i, role in roles.items() if (existing(role.site) > role.seen | role.free).any()]
    later = beyond | terms.descendants(gappy, terms.computed)
    guards = {s.index: existing(s) for s in terms.sites[terms.own :] if s.index not in later}
    roles = _alike(terms, roles, [index for index in outside if index not in beyond])
    roles, size = _numbered(roles, ())
    return Unknowns(roles, inputs, guards, size, labels)


def _require_random(task: Task, site: Site) -> None:
    if not site.random or isinstance(task.schema[site.name].support, Embedding):
        kind = "an embedding" if site.random else "a deterministic value"
        raise NoDensity(
            f"The observed {site.name!r} at {site.location} is {kind}, so it is implicit: it has "
            "no density, which an exact answer needs. Observe the sites that it is computed from, "
            "or sample it from a distribution with a density, your own if it is censored. "
            f"Otherwise: {INSTEAD}"
        )


def _role(
    terms: Factorization, index: int, seen: Array | None, exists: Array, has_children: bool
) -> Role:
    site = terms.sites[index]
    axes = len(terms.examples[index].event_shape)
    seen = np.zeros(site.shape, bool) if seen is None else np.asarray(seen & exists)
    unseen = np.asarray(exists & ~seen)
    beside_data = np.asarray(unseen & seen.any(tuple(range(-axes, 0)), keepdims=True))
    free, partial = unseen if has_children else beside_data, bool(beside_data.any())
    if partial and site.noise_shape != site.shape:
        raise no_density(site)
    if partial and any(isinstance(support, Simplex) for support in terms.supports(index)):
        raise NoDensity(
            f"The shares {site.name!r} at {site.location} are only partly observed, and an exact "
            f"answer needs all of them or none. Give the rest too. Otherwise: {INSTEAD}"
        )
    transform = _transform(terms, index) if free.any() else None
    whole = bool(seen.all() or free.all())
    return Role(site, seen, free, axes, has_children, bool(seen.any()), whole, transform, partial)


def _transform(terms: Factorization, index: int) -> Transform | None:
    """A batch and a plain run must agree on it, so it is open only if there can be no batch."""
    law = terms.law(index)
    if law and law.template:
        return Transform.NOISE if _may_lose_a_bound(law) else transform_for(law.template)
    is_choice = index < len(terms.rules) and isinstance(terms.rules[index], Choice)
    return Transform.NOISE if is_choice else None


def _may_lose_a_bound(law: Law) -> bool:
    """Whether a bound may be finite in some runs and infinite in others."""
    assert law.template
    bounds = [law.parameters[name] for name in law.template.bounds if name]
    nodes = ancestry([bound for bound in bounds if not bound.constant], 1000) or ()
    return any(node.dtype.kind == "f" and np.isinf(node.shadow).any() for node in nodes)


def _has_unknown_scale(terms: Factorization, index: int, unknown: Collection[int]) -> bool:
    law = terms.law(index)
    if law is None or type(law.template) not in LOCATION_AND_SCALE:
        return False
    scale = law.parameters[LOCATION_AND_SCALE[type(law.template)][1]]
    nodes = ancestry([scale], 1000)  # one that is made of more has surely something unknown
    return nodes is None or any(node.site in unknown for node in nodes)


def _alike(terms: Factorization, roles: dict[int, Role], spare: list[int]) -> dict[int, Role]:
    """Give the sites of one loop the same term, so that its gaps are data and not structure.

    The `spare` sites are unobserved, and need no further unknowns.
    """

    def loop(index: int) -> tuple[Name | int, ...]:
        return tuple(part for part in parts(terms.sites[index].name) if isinstance(part, str))

    observed = {loop(index) for index, role in roles.items() if role.observed}
    for index in spare:
        if loop(index) in observed and terms.law(index) and terms.has_density(index):
            exists = np.zeros(terms.sites[index].shape, bool)
            roles[index] = _role(terms, index, None, exists, False)
    gappy = {loop(index) for index, role in roles.items() if not role.seen.all()} & observed
    return {
        index: dataclasses.replace(role, observed=True, whole=False)
        if loop(index) in gappy
        else role
        for index, role in sorted(roles.items())
    }


def _numbered(roles: Mapping[int, Role], skipped: Collection[int]) -> tuple[dict[int, Role], int]:
    numbered, size = dict(roles), 0
    for index, role in roles.items():
        if role.free.any():
            columns = None
            if index not in skipped:
                columns = np.zeros(role.placed.shape, int)
                columns[role.placed] = np.arange(size, size := size + int(role.placed.sum()))
            numbered[index] = dataclasses.replace(role, columns=columns)
    return numbered, size
