"""Whether the simulator's own density finds the draws less likely than the truth.

Three scores are compared. The likelihood and the joint density need no density of the draws (Modrak
and others, 2023). The log importance weight does; its mean at the truth less that at the draws is
the symmetric Kullback-Leibler divergence between the draws and the posterior (Domke, 2021).
"""

import dataclasses

import numpy as np

from foerster_async.checks.losses import chance_of_less, excess_variance
from foerster_async.checks.points import Points
from foerster_async.checks.tested_model import TestedModel, family
from foerster_async.checks.verdict import Finding
from foerster_async.data.codec import Columns
from foerster_async.density.factorization import Factorization
from foerster_async.density.pointwise import scorable, site_terms
from foerster_async.density.runs import Runner
from foerster_async.inference.drawing import flat
from foerster_async.inference.query import Query
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream
from foerster_async.simulation.seeding import Seeding

SCORED_DRAWS, WEIGHED_DRAWS = 7, 3
"""How many of a row's draws get the simulator's density, and how many the network's too."""
FARTHEST = 10.0
"""In nats for each direction. A stray draw counts for no more, or one would decide the verdict."""
WEIGHTS = "weights"


class DensityTests:
    """Compares log densities at the truth with those at the draws, a chunk of rows at a time.

    It only ever runs the batched program, so a slow simulator is not run again.
    """

    def __init__(
        self,
        tested: TestedModel,
        known: list[Name],
        learned: bool,
        tolerance: float,
        rng: np.random.Generator,
        job: Job,
    ) -> None:
        """`known` variables are observed or drawn in every row. `learned` draws are a network's."""
        self._tested, self._known, self._learned = tested, known, learned
        self._tolerance, self._rng = tolerance, rng
        self._parts: dict[tuple[str, str], list[tuple[Array, Array]]] = {}
        self._sites = []
        task = tested.fitted.runnable if tested.fitted else tested.task
        if task is None or task.program is None:
            return
        terms = Factorization.of(task)
        self._runner = Runner(task, terms, job, job.check, Seeding(0, Stream.CHECKS), False)
        self._sites = scorable(terms, set(known))
        fixed = {n for n in task.known_inputs if not terms.parents[task.sites[n].index]}
        fixed.update(task.problem.given)
        self._whole = fixed.union(site.name for site in self._sites) >= task.schema.keys()

    def add(self, points: Points) -> None:
        if not self._sites:
            return
        tested, rows = self._tested, len(points.drawn)
        points = dataclasses.replace(points, drawn=self._without_predictions(points))
        columns, log_slopes = self._off_the_bounds(points)
        terms = site_terms(self._runner, self._sites, flat(columns))
        unknowns = points.drawn.sum(1)
        joint, likelihoods = -log_slopes, dict[str, list[tuple[Array, Array]]]()
        for name, term in terms.items():
            term = term.reshape(*log_slopes.shape, -1)
            observed, drawn = (
                tested.elements(mask, name).reshape(rows, term.shape[2], -1)
                for mask in (points.observed, points.drawn)
            )
            joint = joint + _total(term, np.asarray((observed | drawn).all(2)))
            if name not in tested.problem.known_inputs:
                seen = np.asarray(observed.all(2))
                part = _total(term, seen), seen.sum(1) * observed.shape[2]
                likelihoods.setdefault(family(name), []).append(part)
        excess, informed = excess_variance(self._tolerance), np.zeros(rows)
        for name, parts in likelihoods.items():
            scores, numbers = (np.sum(each, 0) for each in zip(*parts, strict=True))
            # The data inform at most as many directions as they have numbers.
            directions = np.minimum(numbers, unknowns)
            informed = np.minimum(informed + numbers, unknowns)
            self._keep("density", f"likelihood of {name}", scores, directions, excess * directions)
        if not self._whole:
            return
        self._keep("density", "joint density", joint, unknowns, excess * unknowns)
        if self._learned and (learned := self._own_density(points, columns)) is not None:
            # Every other direction may still be off by the tolerance, in its mean and its sd.
            allowed = excess * informed + 3 * self._tolerance**2 * unknowns
            weights = (joint + log_slopes)[:, : learned.shape[1]] - learned
            self._keep(WEIGHTS, "importance weight", weights, unknowns, allowed)

    def findings(self) -> list[Finding]:
        tests: dict[str, dict[str, tuple[float, float, float]]] = {}
        for (check, subject), parts in self._parts.items():
            losses, allowed = map(np.concatenate, zip(*parts, strict=True))
            if rows := np.count_nonzero(np.ptp(losses, axis=1)):
                lost = (losses[:, 1:].mean(1) - losses[:, 0]).sum()
                # The truth is one of the points, which hides that share of its lead.
                total = losses[:, 0].sum() + allowed.sum() * (1 - 1 / losses.shape[1])
                chance = chance_of_less(losses[..., None], np.array([total]))[0]
                rows = max(rows, np.count_nonzero(allowed))
                tests.setdefault(check, {})[subject] = lost / rows, allowed.sum() / rows, chance
        statistics = ["its log at the truth less that at the draws"]
        return [
            Finding.worst(check, list(each), statistics, found, 0, allowed, p_values)
            for check, each in tests.items()
            for found, allowed, p_values in [np.array(list(each.values())).T[:, None]]
        ]

    def _without_predictions(self, points: Points) -> Array:
        """The drawn slots of targets and of what the data depend on. The rest integrate to one."""
        task, terms, slots = self._runner.task, self._runner.terms, self._tested.slots
        drawn, targets = points.drawn.copy(), set(task.targets)
        needed = np.zeros((terms.own, len(drawn)), bool)
        for site in reversed(task.ordered_sites):
            counted = needed[site.index] | (site.name in targets)
            if (place := slots.of.get(site.name)) is not None:
                example, seen = terms.examples.get(site.index), points.observed[:, place].any(1)
                vector = bool(example and example.event_shape)  # whose gaps are in its density
                drawn[:, place] &= (counted | (seen & vector))[:, None]
                counted |= seen
            parents = terms.parents[site.index]
            needed[slice(len(parents)) if isinstance(parents, range) else list(parents)] |= counted
        return drawn

    def _keep(
        self, check: str, subject: str, scores: Array, directions: Array, allowed: Array
    ) -> None:
        """Each point's loss is how far its score is below the row's median, within limits."""
        scores = np.nan_to_num(scores, nan=-1e300, posinf=1e300, neginf=-1e300)
        losses = np.median(scores, 1, keepdims=True) - scores
        reach = FARTHEST * directions[:, None]
        losses = np.where(np.abs(losses) > 1e-6, losses.clip(-reach, reach), 0)  # not rounding
        self._parts.setdefault((check, subject), []).append((losses, allowed))

    def _off_the_bounds(self, points: Points) -> tuple[dict[Name, Array], Array]:
        """The columns of all points, and the log Jacobian of their transform to the real line.

        A true value may have rounded onto a bound, which a draw never does. So every point goes
        to the real line and back, which treats them alike.
        """
        slots, columns = self._tested.slots, {}
        log_slopes = np.zeros((len(points.drawn), 1 + SCORED_DRAWS))
        for name in self._known:
            column, transform = points.column(name, SCORED_DRAWS), slots.transforms[name]
            drawn = points.drawn[:, None, slots.of[name]]
            if drawn.any() and column.dtype.kind == "f" and not transform.dequantises:
                reals = transform.forward(column)
                moved = self._tested.elements(points.drawn, name)[:, None]
                column = np.where(moved, transform.inverse(reals), column)
                slopes = transform.log_slope(reals).reshape(*log_slopes.shape, -1)
                log_slopes += np.where(drawn, slopes, 0).sum(2)
            columns[name] = column
        return columns, log_slopes

    def _own_density(self, points: Points, columns: Columns) -> Array | None:
        """The network's log density in the user's units at the first few points, if it has one."""
        fitted, count = self._tested.fitted, 1 + WEIGHED_DRAWS
        assert fitted is not None
        query = Query.of(fitted, self._tested.table(points.truth, points.observed, points.rows))
        values = flat({name: columns[name][:, :count] for name in points.draws if name in columns})
        asked = np.repeat(points.drawn & (fitted.codec.scaling.scale != 0), count, 0)
        # The network spreads a count over a cell, of which one random point is enough here.
        inputs, log_weights = fitted.codec.dequantise(values, self._rng.random(asked.shape))
        asked &= ~np.isnan(inputs)
        given, observed = (np.repeat(part, count, 0) for part in (query.values, query.observed))
        self._runner.check()
        with np.errstate(all="ignore"):
            inputs = np.where(asked, inputs, given)
            learned = fitted.network.log_prob(fitted.parameters, inputs, observed, asked)
        if learned is None:
            return None
        return (learned + np.where(asked, log_weights, 0).sum(1)).reshape(-1, count)


def _total(term: Array, counted: Array) -> Array:
    """(rows, points), without the events that are the same at every point, infinite ones too."""
    counted = counted & (term != term[:, :1]).any(1)
    return np.where(counted[:, None], term.clip(-1e290, 1e290), 0).sum(2)
