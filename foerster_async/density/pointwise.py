"""Each site's term of the joint density, for many rows whose values are all known."""

from collections.abc import Collection, Mapping

import numpy as np

from foerster_async.compiler.interpreter import Interpreter, Rows, Site
from foerster_async.density.factorization import Factorization
from foerster_async.density.runs import Runner
from foerster_async.density.terms import Form, Inputs, value_and_term
from foerster_async.model.distributions import Distribution
from foerster_async.model.distributions.namespaces import arrays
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
    runner: Runner, sites: Collection[Site], columns: Mapping[Name, Array]
) -> dict[Name, Array]:
    """(rows, events) log densities of `scorable` sites. What is impossible has -inf."""
    wanted = {site.index for site in sites}
    given = {site.index for name in columns if (site := runner.task.sites[name]).random} - wanted
    rows = len(next(iter(columns.values())))
    found: dict[Name, Array] = {}
    runner.run(lambda part: _Terms(part, columns, rows, found), np.zeros(rows), wanted, given)
    return found


class _Terms(Interpreter):
    def __init__(
        self, rows: Rows, given: Mapping[Name, Array], count: int, found: dict[Name, Array]
    ) -> None:
        super().__init__(rows, given)
        self._count = count
        self._found = found

    def deterministic(self, site: Site, value: Array) -> Array:
        return value

    def sample(self, site: Site, distribution: Distribution, noise: Array) -> Array:
        axes, value = len(distribution.event_shape), self.select(self.given[site.name])
        _, term, possible = value_and_term(
            arrays,
            Form(None, True, True, axes),
            distribution,
            Inputs(None, None, None, None, None, value, None),
        )
        if site.name not in self._found:
            events = site.shape[: len(site.shape) - axes]
            self._found[site.name] = np.full((self._count, *events), -np.inf)
        self._found[site.name][self.rows] = np.where(possible & ~np.isnan(term), term, -np.inf)
        return value
