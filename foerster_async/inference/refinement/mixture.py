"""A mixture that is fitted to weighted points, and the moves that leave it invariant."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import scipy  # its submodules load on first use

from foerster_async.inference.refinement.clusters import clusters
from foerster_async.inference.refinement.pareto import systematic
from foerster_async.model.supports import Array

EM_STEPS, EM_POINTS = 4, 3000
FULL_COVARIANCE = 8
"""Beyond this many coordinates, a covariance is regularised."""
NEIGHBOURS = 6
MOST_BY_LABELS, MOST_COPIES = 8, 12


@dataclass(frozen=True)
class _Component:
    """Student's t over the real coordinates, and independent labels."""

    log_share: float
    mean: Array
    factor: Array
    whitener: Array
    chances: Array
    """(label coordinates, most labels)."""


class Mixture:
    def __init__(self, classes: Array, components: list[_Component]) -> None:
        self._classes = classes
        self._real = classes == 0
        self._components = components
        self._size = int(self._real.sum())
        # Heavier tails than this would waste most draws in many dimensions.
        self._df = 6.0 + self._size

    @classmethod
    def fit(
        cls,
        classes: Array,
        points: Array,
        weights: Array,
        rng: np.random.Generator,
        check: Callable[[], None],
    ) -> "Mixture":
        """By EM from clusters. Points that descend from one another should be adjacent."""
        points, weights = _distinct(points[weights > 0], weights[weights > 0] / weights.sum())
        few, shares, real = points, weights, classes == 0
        if len(points) > EM_POINTS:
            few, shares = _distinct(
                points[systematic(weights, EM_POINTS, rng)], np.full(EM_POINTS, 1 / EM_POINTS)
            )
        size, labels = int(real.sum()), int((~real).sum())
        membership = clusters(few[:, real], shares, max(100, 1.5 * size * (size + 3), 3 * labels))
        if labels:
            membership = _by_labels(membership, few[:, ~real], shares, 60 + 5 * len(classes))
        if len(membership) == 1:
            return cls._of(classes, points, weights[None], _regularised_covariance)
        for step in range(EM_STEPS):
            check()
            mixture = cls._of(classes, few, membership * shares, _covariance)
            membership = mixture._membership(few if step < EM_STEPS - 1 else points)[0]
        return cls._of(classes, points, membership * weights, _regularised_covariance)

    @classmethod
    def _of(
        cls,
        classes: Array,
        points: Array,
        weights: Array,
        estimate: Callable[[Array, Array], Array],
    ) -> "Mixture":
        reals, codes = points[:, classes == 0], points[:, classes > 0].astype(int)
        labels = classes[classes > 0, None]
        allowed = np.arange(labels.max(initial=1)) < labels
        cells = (codes + np.arange(len(labels)) * allowed.shape[1]).ravel()
        components = []
        for row in weights[weights.sum(1) > 1e-9]:
            shares = row / row.sum()
            mean, count = shares @ reals, 1 / (shares @ shares)
            factor = np.linalg.cholesky(estimate(reals - mean, shares))
            seen = np.bincount(cells, np.repeat(shares, len(labels)), allowed.size)
            chances = (count * seen.reshape(allowed.shape) + allowed / labels) / (count + 1)
            components.append(
                _Component(math.log(row.sum()), mean, factor, np.linalg.inv(factor), chances)
            )
        return cls(classes, components)

    def around(self, points: Array) -> "Mixture":
        """Copies of the nearest components, moved onto the first points that no copy covers yet."""
        copies: list[_Component] = []
        while len(points) and len(copies) < MOST_COPIES:
            nearest = self._components[self._membership(points[:1])[0].argmax()]
            chances = nearest.chances / 2
            chances[np.arange(len(chances)), points[0, ~self._real].astype(int)] += 0.5
            copies.append(replace(nearest, mean=points[0, self._real], chances=chances))
            distances = Mixture(self._classes, copies[-1:])._membership(points)[1][0]
            relabelled = (points != points[0])[:, ~self._real].any(1)
            points = points[(distances > 2 * self._size + 4) | relabelled]
        share = -math.log(len(copies))
        return Mixture(self._classes, [replace(copy, log_share=share) for copy in copies])

    def log_prob(self, points: Array) -> Array:
        return self._membership(points)[2]

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        shares = np.exp([component.log_share for component in self._components])
        which = rng.choice(len(shares), count, p=shares / shares.sum())
        scales = self._df / rng.chisquare(self._df, count)
        whole = np.ones(count)
        return self._blend(np.zeros((count, len(self._real))), which, scales, whole, whole, rng)

    def nudge(self, points: Array, steps: Array, chances: Array, rng: np.random.Generator) -> Array:
        """A move that is reversible under this mixture: Crank-Nicolson within one component.

        The reals move by `steps`, from 0 (not at all) to 1 (an independent draw), and each label
        is drawn again with the given chance.
        """
        membership, distances, _ = self._membership(points)
        which = (membership.cumsum(0)[:-1] < rng.random(len(points))).sum(0)
        own = distances[which, np.arange(len(points))]
        scales = (self._df + own) / rng.chisquare(self._df + self._size, len(points))
        return self._blend(points, which, scales, steps, chances, rng)

    def jitter(self, sizes: Array, rng: np.random.Generator) -> Array:
        """Symmetric steps for a random walk, each in the shape of some component."""
        which = rng.integers(len(self._components), size=len(sizes))
        steps = np.zeros((len(sizes), len(self._real)))
        for index, component in enumerate(self._components):
            rows = np.flatnonzero(which == index)
            noise = rng.standard_normal((len(rows), self._size))
            steps[np.ix_(rows, self._real)] = noise @ component.factor.T
        return steps * sizes[:, None] * 1.5 / math.sqrt(max(self._size, 1))

    def _blend(
        self,
        points: Array,
        which: Array,
        scales: Array,
        steps: Array,
        chances: Array,
        rng: np.random.Generator,
    ) -> Array:
        reals, codes = points[:, self._real], points[:, ~self._real]
        noise = rng.standard_normal(reals.shape) * (steps * np.sqrt(scales))[:, None]
        kept = np.sqrt(1 - steps**2)[:, None]
        redrawn = rng.random(codes.shape) < chances[:, None]
        for index, component in enumerate(self._components):
            rows, mean = np.flatnonzero(which == index), component.mean
            reals[rows] = (
                mean + kept[rows] * (reals[rows] - mean) + noise[rows] @ component.factor.T
            )
            here, columns = np.nonzero(redrawn[rows])
            edges = component.chances.cumsum(1)[columns].T
            codes[rows[here], columns] = (edges < rng.random(len(here)) * edges[-1]).sum(0)
        moved = np.empty_like(points)
        moved[:, self._real], moved[:, ~self._real] = reals, codes
        return moved

    def _membership(self, points: Array) -> tuple[Array, Array, Array]:
        """By component and point, the chance and the squared distance; and the log density."""
        reals = np.ascontiguousarray(points.T[self._real])
        codes = points.T[~self._real].astype(int)
        df, size = self._df, self._size
        constant = (
            math.lgamma((df + size) / 2) - math.lgamma(df / 2) - size / 2 * math.log(df * math.pi)
        )
        logs, distances = np.empty((2, len(self._components), len(points)))
        for index, component in enumerate(self._components):
            white = component.whitener @ (reals - component.mean[:, None])
            distances[index] = np.einsum("ij,ij->j", white, white)
            logs[index] = constant + component.log_share - np.log(component.factor.diagonal()).sum()
            if len(codes):
                logs[index] += np.log(np.take_along_axis(component.chances, codes, 1)).sum(0)
        logs -= (df + size) / 2 * np.log1p(np.minimum(distances, 1e300) / df)
        top = logs.max(0)
        membership = np.exp(logs - top)
        total = membership.sum(0)
        return membership / total, distances, top + np.log(total)


def _distinct(points: Array, weights: Array) -> tuple[Array, Array]:
    """Copies merged, in their order. Labels alone stay apart, since they repeat by nature."""
    if (points == np.rint(points)).all():
        return points, weights
    keys = points @ np.sqrt(np.arange(2, points.shape[1] + 2))
    _, first, copy_of = np.unique(keys, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return points[first[order]], np.bincount(copy_of, weights)[order]


def _by_labels(membership: Array, codes: Array, weights: Array, plenty: float) -> Array:
    """Split large clusters on their most even label, so that components can tie reals to labels."""
    rows = list(membership)
    while len(rows) < MOST_BY_LABELS:
        rows.sort(key=lambda row: row @ weights)
        shares = rows[-1] * weights / (rows[-1] @ weights)
        same = codes == codes[shares.argmax()]
        evenness = np.abs(shares @ same - 0.5)
        if 1 / (shares @ shares) < 2 * plenty or evenness.min() > 0.49:
            break
        side = same[:, evenness.argmin()]
        rows[-1:] = rows[-1] * side, rows[-1] * ~side
    return np.array(rows)


def _covariance(centred: Array, weights: Array) -> Array:
    """Positive definite, however few the points."""
    covariance = (centred.T * weights) @ centred
    variances = np.where(covariance.diagonal() > 1e-24, covariance.diagonal(), 1e-4)
    blend = np.clip((len(covariance) * (weights @ weights)) ** 3, 1e-10, 1)
    return (1 - blend) * covariance + blend * np.diag(variances)


def _regularised_covariance(centred: Array, weights: Array) -> Array:
    """Sparse regressions explain what they can, such as a chain. For the rest, one half of the
    points finds the axes and the other their lengths (Lam's NERCOME, 2016)."""
    covariance, first = _covariance(centred, weights), np.cumsum(weights) <= 0.5
    count = 1 / (weights @ weights)
    if len(covariance) <= FULL_COVARIANCE or count < 16:
        return covariance
    whitener = _sparse_whitener((centred.T * weights) @ centred, covariance.diagonal(), count)
    white = centred @ whitener.T * np.sqrt(weights)[:, None]
    halves = [white[half].T @ white[half] / weights[half].sum() for half in (first, ~first)]
    rest = 1e-6 * np.eye(len(covariance))
    for finder, measurer in halves, halves[::-1]:
        axes = np.linalg.eigh(finder)[1]
        lengths = np.einsum("ij,ij->j", axes, measurer @ axes)
        noise = 4 / count  # the variance of a measured length, if all are truly one
        trust = max(1 - noise / max(np.mean((lengths - 1) ** 2), noise), 0)
        rest += (axes * (1 + trust * (lengths - 1))) @ axes.T / 2
    factor = scipy.linalg.solve_triangular(whitener, np.linalg.cholesky(rest), lower=True)
    return factor @ factor.T + 1e-10 * np.diag(covariance.diagonal())


def _sparse_whitener(covariance: Array, variances: Array, count: float) -> Array:
    """Regress each coordinate on the few earlier ones that clearly predict it, chosen greedily."""
    size = len(covariance)
    sds, rows = np.sqrt(variances), np.arange(size)
    correlation = covariance / np.outer(sds, sds) + 1e-9 * np.eye(size)
    correlation[rows, rows] = np.maximum(correlation.diagonal(), 1 + 1e-9)
    chosen, used = np.zeros((size, 0), int), np.zeros((size, 0), bool)
    residuals, left = np.eye(size), correlation
    lags = rows[:, None] - rows  # a near neighbour in the program needs less evidence
    costs = np.where(lags > 0, 3 * np.log(np.clip(lags, 1, 2 * size**0.67)) + 3, np.inf)
    for _ in range(NEIGHBOURS):
        gains = count * left**2 / left.diagonal()[:, None] - costs
        clear = gains.max(1) > 0
        if not clear.any():
            break
        chosen, used = np.c_[chosen, gains.argmax(1)], np.c_[used, clear]
        both = used[:, :, None] & used[:, None, :]
        among = np.where(
            both, correlation[chosen[:, :, None], chosen[:, None]], np.eye(len(both[0]))
        )
        slopes = np.linalg.solve(among, (correlation[rows[:, None], chosen] * used)[..., None])
        residuals = np.eye(size)
        np.subtract.at(residuals, (rows[:, None], chosen), slopes[..., 0])
        left = residuals @ correlation
    return residuals / np.sqrt(left.diagonal())[:, None] / sds
