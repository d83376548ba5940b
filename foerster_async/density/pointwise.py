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
    runner: Runner,
    sites: Collection[Site],
    columns: Mapping[Name, Array],
    bounds: Mapping[Name, tuple[Array, Array]] | None = None,
) -> dict[Name, Array]:
    """(rows, *events) log densities of `scorable` sites. What is impossible has -inf.

    An element with an interval in `bounds`, which are those of a table of one row, gets the log of
    that interval's mass, if its distribution has a CDF.
    """
    wanted = {site.index for site in sites}
    given = {site.index for name in columns if (site := runner.task.sites[name]).random} - wanted
    rows = len(next(iter(columns.values())))
    found = {}
    for site in sites:
        axes = len(runner.terms.examples[site.index].event_shape)
        found[site.name] = np.full((rows, *site.shape[: len(site.shape) - axes]), -np.inf)
    runner.run(
        lambda part: _Terms(part, columns, bounds or {}, found), np.zeros(rows), wanted, given
    )
    return found


class _Terms(Interpreter):
    def __init__(
        self,
        rows: Rows,
        given: Mapping[Name, Array],
        bounds: Mapping[Name, tuple[Array, Array]],
        found: dict[Name, Array],
    ) -> None:
        super().__init__(rows, given)
        self._bounds = bounds
        self._found = found

    def deterministic(self, site: Site, value: Array) -> Array:
        return value

    def sample(self, site: Site, distribution: Distribution, noise: Array) -> Array:
        axes, value = len(distribution.event_shape), self.select(self.given[site.name])
        form = Form(None, True, True, axes)
        _, term, possible = value_and_term(arrays, form, distribution, Inputs(known=value))
        if site.name in self._bounds and not axes:
            low, high = (bound[0][self.part] for bound in self._bounds[site.name])
            if (mass := distribution.log_mass(arrays, low, high)) is not None:
                term = np.where(np.isfinite(low) | np.isfinite(high), mass, term)
        self._found[site.name][self.index] = np.where(possible & ~np.isnan(term), term, -np.inf)
        return value
