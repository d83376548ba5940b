"""Which unknowns the data bear on, and in which coordinates each is handled.

A variable lives in the network's slots, where its density is known. A hidden site lives in its
standard normal noise, and so does a variable with atoms that a density cannot describe. Whatever
has no observed descendant is no unknown at all: it is drawn afterwards, from the simulator.

Where an unknown sets the spread of others, they form a funnel in slots and none in noise. So there
is a second, non-centred choice, in which every number with an unknown parent lives in its noise.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from foerster_async.compiler import graph
from foerster_async.compiler.interpreter import Site
from foerster_async.compiler.task import Task
from foerster_async.errors import UnsupportedError
from foerster_async.inference.refinement.runs import (
    DATA,
    INSTEAD,
    PRIOR,
    Runner,
    Setting,
    no_density,
)
from foerster_async.model.distributions import Distribution
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Count, Embedding, Finite, limits
from foerster_async.simulation.tables import Table
from foerster_async.training.fitted import Fitted

SURVEY_ROWS = 64


@dataclass
class Unknowns:
    """Each mask has the shape of its site."""

    seen: dict[Name, Array]
    leaves: set[Name]
    """The observed sites on which no other observed site depends."""
    slots: dict[Name, Array] = field(default_factory=dict)
    """The elements that live in slots."""
    loose: dict[Name, Array] = field(default_factory=dict)
    """Those of them in a vector that is partly observed, which the simulator cannot draw alone."""
    noise: list[Array] = field(default_factory=list)
    """Positions in a row's noise."""
    terms: dict[Name, list[tuple[int, Array | None]]] = field(default_factory=dict)


def require_densities(task: Task, observation: Table) -> None:
    if task.boundary is not None:
        raise UnsupportedError(
            "A boundary is an implicit simulator: it has no densities, which refine needs. Write "
            f"its sites with sample(), and use fa.compile. Otherwise: {INSTEAD}"
        )
    for name, present in observation.present.items():
        site = task.sites[name]
        if present.any() and (not site.random or isinstance(task.schema[name].support, Embedding)):
            kind = "an embedding" if site.random else "a deterministic value"
            raise UnsupportedError(
                f"The observed {name!r} at {site.location} is {kind}, so it is implicit: it has no "
                "density, which refine needs. Observe the sites that it is computed from, or "
                "sample it from a distribution with a density, your own if it is censored."
                f" Otherwise: {INSTEAD}"
            )


def find_unknowns(
    fitted: Fitted, observation: Table, runner: Runner, rng: np.random.Generator
) -> list[Unknowns]:
    """The usual coordinates, and then the non-centred ones if they differ."""
    task = runner.task
    observed = {name: seen[0] for name, seen in observation.present.items() if seen.any()}
    if not observed:
        return [Unknowns({}, set())]
    assert task.program is not None
    sites = task.ordered_sites
    random = [site.random for site in sites]
    parents = graph.dependencies(task.program.rules, random, (), range(len(sites)), 0).direct
    ancestors = _ancestors(parents, {task.sites[name].index for name in observed})
    leaves = {name for name in observed if task.sites[name].index not in ancestors}
    relevant = [s for s in sites if s.random and (s.index in ancestors or s.name in observed)]
    survey = _Survey([site.name for site in relevant], runner, rng)

    usual, non_centred = Unknowns(observed, leaves), Unknowns(observed, leaves)
    moving: set[int] = set()
    for site in sites[: relevant[-1].index + 1]:
        name = site.name
        seen = observed.get(name, np.zeros(site.shape, bool))
        unseen = _existing(fitted, observation, site) & ~seen
        follows = not moving.isdisjoint(parents[site.index])
        if follows or (site.random and unseen.any()):
            moving.add(site.index)
        if name in survey.implicit and site.index in moving:
            raise no_density(site)
        # Any other implicit site is an input, on which everything is conditional.
        if name in survey.event_axes and name not in survey.implicit:
            axes, in_slots = survey.event_axes[name], _has_density(fitted, name, survey)
            _place(usual, site, seen, unseen, axes, in_slots)
            stays = in_slots and (not follows or isinstance(task.schema[name].support, Finite))
            _place(non_centred, site, seen, unseen, axes, stays)
    return [usual] if usual.slots.keys() == non_centred.slots.keys() else [usual, non_centred]


def _place(
    found: Unknowns, site: Site, seen: Array, unseen: Array, event_axes: int, in_slots: bool
) -> None:
    name, event = site.name, tuple(range(-event_axes, 0))
    data = seen.any(event)
    loose = unseen & np.expand_dims(data, event)
    needed = np.asarray(loose if name in found.leaves else unseen)
    terms: list[tuple[int, Any]] = [(DATA, data)]
    if loose.any() or (needed.any() and in_slots):
        found.slots[name] = needed
        terms.append((PRIOR, needed.any(event) & ~data))
    elif needed.any():
        drawn = needed.any(event)
        positions = np.arange(site.noise_start, site.noise_stop).reshape(*drawn.shape, -1)
        found.noise.append(positions[drawn].ravel())
    if loose.any():
        found.loose[name] = loose
    if counted := [(total, None if m.all() else m) for total, m in terms if m.any()]:
        found.terms[name] = counted


def _ancestors(parents: Any, of: set[int]) -> set[int]:
    ancestors: set[int] = set()
    for index in range(max(of), -1, -1):
        if index in of or index in ancestors:
            ancestors.update(parents[index])
            if isinstance(parents[index], range) and len(parents[index]) == index:
                break
    return ancestors


def _existing(fitted: Fitted, observation: Table, site: Site) -> Array:
    """The elements of a site, less the trials that the observation does not have."""
    exists = np.ones(site.shape, bool)
    for trials in fitted.problem.repeats:
        if site.trials and site.trials[0] == trials.name:
            exists[observation.trial_counts(trials)[0] :] = False
    return exists


def _has_density(fitted: Fitted, name: Name, survey: "_Survey") -> bool:
    """Whether the site's `log_prob` is a density over the slots that the network gives it."""
    variable, codec = fitted.problem.schema.get(name), fitted.codec
    if variable is None or isinstance(variable.support, Embedding):
        return False
    if isinstance(variable.support, Finite | Count):
        return True
    draws = survey.draws[name]
    repeats = (np.diff(np.sort(draws, 0), axis=0) == 0).any()  # whole numbers declared as real
    rounds = any(np.isclose(draws, end, 1e-8, 1e-100).any() for end in limits(variable.support))
    return not (repeats or rounds) and bool(codec.scaling.scale[codec.slots.of[name]].all())


class _Survey:
    """What a few ordinary simulations show of the sites' distributions."""

    def __init__(self, names: list[Name], runner: Runner, rng: np.random.Generator) -> None:
        self.event_axes: dict[Name, int] = {}
        self.implicit: set[Name] = set()
        self._names = set(names)
        noise = rng.standard_normal((SURVEY_ROWS, runner.task.noise_width))
        totals, columns = runner.run(noise, Setting(watch=self._see), names, names)
        self.draws = {name: column[totals[DATA] > -np.inf] for name, column in columns.items()}
        if not self.draws:
            raise UnsupportedError(
                f"All of {SURVEY_ROWS} runs of the simulator failed, so refine has nothing to go "
                "on. Narrow the priors to where it works."
            )

    def _see(self, site: Site, distribution: Distribution, value: Any) -> None:
        if site.name not in self._names:
            return
        self.event_axes[site.name] = len(distribution.event_shape)
        if distribution.log_prob(value) is None:
            self.implicit.add(site.name)
