"""Learned draws under other priors.

The data do not depend on which prior a parameter came from. So the network's draws, weighted by the
new prior over the old, are draws of the new posterior, with no density for the data.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from foerster_async.data.tables import Table
from foerster_async.density.factorization import Factorization
from foerster_async.density.pointwise import scorable, site_terms
from foerster_async.density.runs import Runner
from foerster_async.errors import InvalidValueError, UnsupportedError
from foerster_async.fitted.model import Fitted
from foerster_async.inference.density import log_density
from foerster_async.inference.drawing import Drawn, draw, with_derived
from foerster_async.model.distributions import Distribution
from foerster_async.model.names import Name, label
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream
from foerster_async.samplers.weights import Weights, smooth, systematic
from foerster_async.simulation.seeding import Seeding

Columns = Mapping[Name, Array]

FEWEST_EFFECTIVE, OVERSAMPLING = 1000, 2
"""The weighted sample has so many effective draws, and so many times as many as were asked for."""
LEAST_EFFICIENCY = 0.02
"""Below this the answer rests on the far tail of the learned posterior, which no check covers."""
MOST_VALUES, PROBES, STRAY_SHARE = 2**25, 1000, 0.01
REPAIR = "Put the new prior in the simulator and train again, or train once under a wider prior."


def reweighted(
    fitted: Fitted,
    table: Table,
    priors: Mapping[Name, Distribution],
    draws: int,
    rngs: Sequence[np.random.Generator],
    derived: Sequence[Name],
    job: Job,
) -> Drawn:
    """As `drawing.draw`, with `priors` in place of those that `fitted` was trained under."""
    rows, warnings = [], {}
    for row, rng in enumerate(rngs):
        ratio = _PriorRatio(fitted, table.part(slice(row, row + 1)), priors, job)
        columns, weights, notes = _weighted_draws(ratio, draws, rng)
        if not weights.ess:
            raise InvalidValueError(
                f"The new prior of {ratio.names} rules out every draw of the learned posterior, so "
                f"it lies too far from the old. {REPAIR}"
            )
        chosen = rng.permutation(systematic(weights.shares, draws, rng))
        rows.append({name: column[chosen] for name, column in columns.items()})
        if doubt := _doubt(weights) or ratio.beyond_old_support(rows[-1], rng):
            notes.append(
                f"The new prior of {ratio.names} lies too far from the old: {doubt}, so these "
                f"draws may be wrong. {REPAIR}"
            )
        if notes:
            warnings[row] = notes
    values = {name: np.stack([each[name] for each in rows]) for name in rows[0]}
    return Drawn(table, with_derived(fitted.runnable, values, derived, job), warnings)


def _weighted_draws(
    ratio: "_PriorRatio", draws: int, rng: np.random.Generator
) -> tuple[dict[Name, Array], Weights, list[str]]:
    """As many learned draws as the weights need, and the network's own warnings."""
    fitted, wanted = ratio.fitted, OVERSAMPLING * max(draws, FEWEST_EFFECTIVE)
    size = sum(math.prod(variable.shape) for variable in fitted.problem.schema.values())
    most = max(min(int(wanted / LEAST_EFFICIENCY), MOST_VALUES // size), wanted)
    batches, log_weights, count = list[Columns](), np.zeros(0), min(2 * wanted, most)
    while True:
        drawn = draw(fitted, ratio.observation, count, [rng], (), ratio.job)
        batches.append({name: column[0] for name, column in drawn.values.items()})
        log_weights = np.concatenate([log_weights, ratio.log_weights(batches[-1])])
        weights, total = smooth(log_weights), len(log_weights)
        if weights.ess >= wanted or total >= most:
            columns = {name: np.concatenate([b[name] for b in batches]) for name in batches[0]}
            return columns, weights, list(drawn.warnings.get(0, ()))


def _doubt(weights: Weights) -> str | None:
    if weights.efficiency < LEAST_EFFICIENCY:
        return f"only {weights.ess:,.0f} of {len(weights.shares):,} learned draws are effective"
    if not weights.reliable:
        return f"a few learned draws carry the weight (Pareto k is {weights.pareto_k:.2f})"
    return None


class _PriorRatio:
    """The new prior over the old, for one observation."""

    def __init__(
        self, fitted: Fitted, observation: Table, priors: Mapping[Name, Distribution], job: Job
    ) -> None:
        self.fitted, self.observation, self.job = fitted, observation, job
        self.names = ", ".join(map(label, list(priors)[:8]))
        self._priors = priors
        for name in priors:
            if name not in fitted.problem.schema:
                raise UnsupportedError(
                    f"{label(name)} is hidden, so the network does not draw it, and its prior "
                    "cannot be changed. Take it out of hidden=, and train again."
                )

    def log_weights(self, columns: Columns) -> Array:
        """A draw that the old prior rules out is an error of the network, and gets no weight."""
        old, new = self._old(columns), self._total(_terms(self._priors, columns))
        with np.errstate(invalid="ignore"):
            return np.where(np.isfinite(old) & np.isfinite(new), new - old, -np.inf)

    def beyond_old_support(self, draws: Columns, rng: np.random.Generator) -> str | None:
        """No weight can put draws where the old prior has none, so that is looked for apart.

        It matters only if the draws come near such values of the new prior.
        """
        for name, prior in self._priors.items():
            column, support = draws[name], self.fitted.problem.schema[name].support
            events = column.shape[1 : column.ndim - len(prior.event_shape)]
            probes = prior.push(rng.standard_normal((PROBES, *events, *prior.noise_shape)))
            stray = ~support.contains(probes)
            if column.dtype.kind == "f":
                low, high = np.quantile(column, [STRAY_SHARE, 1 - STRAY_SHARE], 0)
                stray &= np.abs(probes - (low + high) / 2) < 0.5 * (high - low) + column.std(0)
            elif column.dtype.kind == "i":
                stray &= (probes >= column.min(0) - 1) & (probes <= column.max(0) + 1)
            if stray.mean(0).max() > STRAY_SHARE / 5:
                return f"it allows values of {label(name)} that the old one does not"
        return None

    def _old(self, columns: Columns) -> Array:
        task = None if self.fitted.provenance.from_source else self.fitted.runnable
        if task and task.boundary and task.boundary.priors.keys() >= self._priors.keys():
            return self._total(_terms({n: task.boundary.priors[n] for n in self._priors}, columns))
        if task and task.program:
            terms = Factorization.of(task)
            sites = [site for site in scorable(terms, columns) if site.name in self._priors]
            if len(sites) == len(self._priors):
                seeding = Seeding(0, Stream.INFER)
                runner = Runner(task, terms, self.job, self.job.check, seeding, False)
                return self._total(site_terms(runner, sites, columns))
        return self._learned_prior(columns)

    def _learned_prior(self, columns: Columns) -> Array:
        """The network's density given the known inputs alone."""
        problem, one = self.fitted.problem, self.observation
        values = {name: columns[name] for name in self._priors}
        rows = len(next(iter(values.values())))
        present = {name: one.exists(problem, name).repeat(rows, 0) for name in values}
        known = dataclasses.replace(
            one,
            values={name: one.values[name] for name in problem.known_inputs},
            present={name: one.present[name] for name in problem.known_inputs},
        )
        counts = {name: each.repeat(rows, 0) for name, each in one.counts.items()}
        try:
            asked = Table(rows, values, present, counts, lengths=one.lengths)
            return log_density(self.fitted, asked, known, self.job)
        except InvalidValueError as error:
            raise UnsupportedError(
                f"A new prior for {self.names} needs the density of the old one, which this model "
                "does not know. Load it with task=, draw those sites with sample() from a "
                "distribution that has a density, or give fa.boundary its priors=."
            ) from error

    def _total(self, terms: Columns) -> Array:
        """The sum of each site's (draws, *events) terms, over the members that exist."""
        total = np.zeros(())
        for name, term in terms.items():
            exists = self.observation.exists(self.fitted.problem, name)
            exists = exists.reshape(1, *term.shape[1:], -1)[..., 0]
            total = total + np.where(exists, term, 0).reshape(len(term), -1).sum(1)
        return total


def _terms(priors: Mapping[Name, Distribution], columns: Columns) -> dict[Name, Array]:
    terms = {name: prior.log_prob(columns[name]) for name, prior in priors.items()}
    for name, term in terms.items():
        if term is None:
            raise UnsupportedError(
                f"The prior of {label(name)} has no density, which a change of priors needs. Give "
                "a distribution with a log_prob."
            )
    return terms
