"""Each site's term of the joint density, for many rows whose values are all known."""

from collections.abc import Collection, Mapping

import numpy as np

from foerster_async.compiler.interpreter import Interpreter, Rows, Site
from foerster_async.data.tables import Table
from foerster_async.density.factorization import Factorization
from foerster_async.density.runs import Runner
from foerster_async.density.terms import Form, Inputs, value_and_term
from foerster_async.model.distributions import Distribution, MultivariateNormal
from foerster_async.model.distributions.namespaces import arrays
from foerster_async.model.distributions.scores import LOG_ROOT_2PI
from foerster_async.model.names import Name
from foerster_async.model.supports import Array


def scorable(terms: Factorization, known: Collection[Name]) -> list[Site]:
    """The known sites whose terms the batched program can compute from known values alone."""
    sites = terms.sites[: min(terms.own, len(terms.rules))]
    unknown = {site.index for site in sites if site.random and site.name not in known}
    lacking = terms.descendants(unknown, terms.computed) | unknown
    opaque = set(terms.program.opaque_sites())
    lacking |= terms.descendants(opaque & terms.computed, terms.computed) | opaque
    return [s for s in sites if s.random and s.index not in lacking and terms.has_density(s.index)]


def site_terms(
    runner: Runner,
    sites: Collection[Site],
    columns: Mapping[Name, Array],
    observation: Table | None = None,
) -> dict[Name, Array]:
    """(rows, *events) log densities of `scorable` sites. What is impossible has -inf.

    Given an `observation` of one row, a term of the data is of what was seen alone: the mass of an
    interval, or the marginal density of a vector with gaps. It is NaN where that has no formula.
    """
    wanted = {site.index for site in sites}
    given = {site.index for name in columns if (site := runner.task.sites[name]).random} - wanted
    rows = len(next(iter(columns.values())))
    found = {}
    for site in sites:
        axes = len(runner.terms.examples[site.index].event_shape)
        found[site.name] = np.full((rows, *site.shape[: len(site.shape) - axes]), -np.inf)
    runner.run(
        lambda part: _Terms(part, columns, observation, found), np.zeros(rows), wanted, given
    )
    return found


class _Terms(Interpreter):
    def __init__(
        self,
        rows: Rows,
        given: Mapping[Name, Array],
        observation: Table | None,
        found: dict[Name, Array],
    ) -> None:
        super().__init__(rows, given)
        self._observation = observation
        self._found = found

    def deterministic(self, site: Site, value: Array) -> Array:
        return value

    def sample(self, site: Site, distribution: Distribution, noise: Array) -> Array:
        axes, value = len(distribution.event_shape), self.select(self.given[site.name])
        form = Form(None, True, True, axes)
        _, term, possible = value_and_term(arrays, form, distribution, Inputs(known=value))
        term = np.where(np.isnan(term), -np.inf, term)
        if self._observation is not None and site.name in self._observation.present:
            term = self._of_what_was_seen(self._observation, site.name, distribution, value, term)
        self._found[site.name][self.index] = np.where(possible, term, -np.inf)
        return value

    def _of_what_was_seen(
        self, observation: Table, name: Name, distribution: Distribution, value: Array, term: Array
    ) -> Array:
        event = tuple(range(-len(distribution.event_shape), 0))
        seen = observation.present[name][0][self.part]
        if (in_part := seen.any(event) & ~seen.all(event)).any():
            term = np.where(in_part, _log_marginal(distribution, value, seen), term)
        if name in observation.bounds:
            low, high = (bound[0][self.part] for bound in observation.bounds[name])
            mass = None if event else distribution.log_mass(arrays, low, high)
            censored = (np.isfinite(low) | np.isfinite(high)).any(event)
            own = np.nan if mass is None else np.where(np.isnan(mass), -np.inf, mass)
            term = np.where(censored, own, term)
        return term


def _log_marginal(distribution: Distribution, value: Array, seen: Array) -> Array | float:
    """Of the elements of each vector that were `seen`."""
    if not isinstance(distribution, MultivariateNormal):
        return np.nan
    # Each of the others becomes an independent standard normal at zero, whose density is known.
    cov = np.where(seen[..., None] & seen[..., None, :], distribution.cov, np.eye(seen.shape[-1]))
    filled = MultivariateNormal(np.where(seen, distribution.mean, 0.0), cov)
    return (
        filled.log_density(arrays, np.where(seen, value, 0.0))[0] + (~seen).sum(-1) * LOG_ROOT_2PI
    )
