"""New members of a plate that resemble its examples: a smoothed bootstrap.

Each new member copies an example, and moves a little along the principal axes of the examples. So
whatever is constant or linearly related among the examples stays so. Each group is also stretched
and shifted as a whole, so that a network meets more than one mean and one covariance.
"""

import numpy as np

from foerster_async.model.supports import Array

JITTER, STRETCH, SHIFT = 0.2, 0.15, 0.2
"""Of each member; and of each group. All are in standard deviations along a principal axis."""
MOST_LEVELS, FEWEST_REPEATS = 12, 3
"""A column with so few values, each so often on average, holds levels, which are only copied."""
MOST_COMPARED = 64
"""Of more columns than this, no inequalities are looked for."""


class Variation:
    """The examples of one plate: a row for each member, group after group."""

    def __init__(
        self, numbers: Array, counts: Array, limits: Array, labelled: Array, ordered: bool
    ) -> None:
        """`limits` has a row of lower and one of upper bounds. `labelled` columns hold codes."""
        self._counts, self._firsts = counts, np.cumsum(counts) - counts
        self._ordered, self._uniforms = ordered, 2 if ordered else 1
        group = np.repeat(np.arange(len(counts)), counts)
        follows = group[1:] == group[:-1]
        steps = np.diff(numbers, axis=0)[follows]
        self._direction = direction_of(steps) * ~labelled
        strict = (self._direction != 0) & (steps != 0).all(0)
        self._moves = ~labelled & (strict | ~_holds_levels(numbers))
        self._starts = numbers[self._firsts]
        self.trends = self._moves & (self._direction != 0) & ordered
        """In a scan, the columns that only rise or only fall, whose increments are varied."""
        self.sorted = not ordered and bool(self._direction.any())
        """The members of each group are in the order of some column."""
        if self.trends.any():
            increments = np.tile(np.median(steps, 0), (len(numbers), 1))
            increments[1:][follows] = steps
            numbers = np.where(self.trends, increments, numbers)
            limits = np.where(self.trends, [[-np.inf], [np.inf]], limits)
        self._numbers = numbers
        self._whole = (numbers == np.round(numbers)).all(0)
        self._range = numbers.min(0), numbers.max(0)
        self._low, self._high = _natural_bounds(*self._range, limits)
        self._free = (numbers != 0) & (numbers != self._low) & (numbers != self._high)
        self._below, self._above, self._strictly = _inequalities(numbers, self._moves)
        means = np.add.reduceat(numbers, self._firsts) / counts[:, None]
        deviations = np.where(self._range[0] < self._range[1], numbers - means[group], 0)
        self._scores, self._axes = _principal_axes(deviations * self._moves)
        memory = _autocorrelation(deviations, follows) if ordered else 0.0
        self._jitter = JITTER * (1 - memory) ** 0.5  # white noise would roughen a smooth input
        self._most_jumps = (1 - memory) / 2

    def noise_width(self, length: int) -> int:
        """The standard normal draws behind one group of so many members."""
        return (2 + length) * (self._uniforms + len(self._axes))

    def draw(self, groups: Array, length: int, noise: Array) -> tuple[Array, Array]:
        """New groups like the examples numbered `groups`, with a row of `noise` for each.

        Gives the example that each new member copies, (groups, length), and the member's columns.
        """
        from scipy.special import ndtr

        noise = noise.reshape(len(groups), 2 + length, -1)
        uniform = ndtr(noise[..., : self._uniforms]).clip(max=1 - 1e-9)
        counts = self._counts[groups, None]
        if self._ordered:
            places = self._runs(counts, uniform[:, :1], uniform[:, 2:])
        elif self.sorted:  # one from each stratum, so that any count spans the whole example
            places = (np.arange(length) + uniform[:, 2:, 0]) * counts / length
        else:
            places = uniform[:, 2:, 0] * counts
        picks = self._firsts[groups, None] + places.astype(int)
        values = self._numbers.take(picks, 0)
        if self.sorted:
            self._separate_copies(values, picks, places, counts)
        if len(self._axes):
            values = self._moved(values, picks, noise[..., self._uniforms :])
        for column in np.flatnonzero(self._direction * self.sorted):
            values[:, :: self._direction[column], column].sort()
        for column in np.flatnonzero(self._direction * self._ordered * ~self.trends):
            # A level that only rises, such as a switch that is turned on, never goes back.
            furthest = np.maximum if self._direction[column] > 0 else np.minimum
            values[..., column] = furthest.accumulate(values[..., column], 1)
        if self.trends.any():
            summed = self._starts[groups, None] + np.cumsum(values, 1) - values[:, :1]
            values = np.where(self.trends, summed, values)
        return picks, values

    def _runs(self, counts: Array, of_series: Array, of_steps: Array) -> Array:
        """A stationary bootstrap: follow the example round and round, and jump now and then."""
        steps = np.arange(of_steps.shape[1])
        jumps = of_steps[..., 1] < self._most_jumps * of_series[..., 0] ** 2
        targets = (of_steps[..., 0] * counts).astype(int)
        targets[:, 0] *= of_series[:, 0, 1] < 0.5  # half of the series start as the example does
        last_jump = np.maximum.accumulate(jumps * steps, 1)
        return (np.take_along_axis(targets, last_jump, 1) + steps - last_jump) % counts

    def _separate_copies(self, values: Array, picks: Array, places: Array, counts: Array) -> None:
        """A second copy of an example goes part of the way to the next, so few times are equal."""
        again = (np.diff(picks, prepend=-1) == 0) & (places + 1 < counts)
        gap = self._numbers[picks[again] + 1] - values[again]
        values[again] += (places[again] % 1)[:, None] * gap * (self._moves & (self._direction != 0))

    def _moved(self, values: Array, picks: Array, normal: Array) -> Array:
        stretch = np.exp(STRETCH * normal[:, :1]) * (1 - self._jitter**2) ** 0.5 - 1
        along = stretch * self._scores.take(picks, 0)
        along += SHIFT * normal[:, 1:2] + self._jitter * normal[:, 2:]
        step = (along.reshape(-1, len(self._axes)) @ self._axes).reshape(values.shape)
        step *= self._free.take(picks, 0)
        if np.isfinite([self._low, self._high]).any():
            # The whole step shrinks, and so keeps its direction, to go at most halfway to a bound.
            room = np.where(step < 0, values - self._low, self._high - values)
            excess = 2 * np.abs(step) / (room + np.finfo(float).tiny ** 0.5)
            step /= np.hypot(excess.max(-1, keepdims=True), 1)
        moved = values + step
        if self._whole.any():  # it may be an index, so it stays in its range
            moved = np.where(self._whole, np.round(moved).clip(*self._range), moved)
        if len(self._below):
            below, above = moved[..., self._below], moved[..., self._above]
            crossed = (below > above) | (self._strictly & (below == above))
            moved = np.where(crossed.any(-1, keepdims=True), values, moved)
        return moved


def direction_of(steps: Array) -> Array:
    """For each column of differences: 1 if it only rises, -1 if it only falls, and otherwise 0."""
    rises, falls = (steps > 0).any(0), (steps < 0).any(0)
    return (rises.astype(int) - falls) * (len(steps) > 1)


def _holds_levels(numbers: Array) -> Array:
    distinct = 1 + np.count_nonzero(np.diff(np.sort(numbers, 0), axis=0), 0)
    flags = ((numbers == 0) | (numbers == 1)).all(0)
    return flags | (distinct <= min(MOST_LEVELS, len(numbers) / FEWEST_REPEATS))


def _natural_bounds(least: Array, most: Array, limits: Array) -> tuple[Array, Array]:
    """A column keeps its sign, and one within [0, 1] or [-1, 1] stays there."""
    unit = (least >= -1) & (most <= 1)
    low = np.where(least >= 0, 0, np.where(unit, -1, -np.inf))
    high = np.where(most <= 0, 0, np.where(unit, 1, np.inf))
    return np.maximum(low, limits[0]), np.minimum(high, limits[1])


def _inequalities(numbers: Array, moves: Array) -> tuple[Array, Array, Array]:
    """Pairs of columns where the first never exceeds the second, though a move could make it.

    A simulator may rely on that, as with a start and an end. The third array marks strict ones.
    """
    reach = numbers.std(0) * moves
    found = []
    for column in range(len(moves)) if len(moves) <= MOST_COMPARED else ():
        least = (numbers - numbers[:, [column]]).min(0)
        near = (least >= 0) & (least < 2 * (reach + reach[column]))
        found += [(column, i, least[i] > 0) for i in np.flatnonzero(near) if i != column]
    below, above, strictly = np.array(found, int).reshape(-1, 3).T
    return below, above, strictly.astype(bool)


def _principal_axes(deviations: Array) -> tuple[Array, Array]:
    """Scores of unit variance, and the axes that they multiply to give `deviations`."""
    scale = deviations.std(0)
    if not scale.any():
        return np.zeros((len(deviations), 0)), np.zeros((0, len(scale)))
    left, sizes, right = np.linalg.svd(deviations / np.where(scale, scale, 1), full_matrices=False)
    # The signs of singular vectors are arbitrary, and a seed must give the same rows everywhere.
    signs = np.sign(right @ np.sqrt(np.arange(2, len(scale) + 2)))
    kept, root = sizes > 1e-6 * sizes[0], len(deviations) ** 0.5
    return (left * signs)[:, kept] * root, (right * (signs * sizes)[:, None])[kept] * scale / root


def _autocorrelation(deviations: Array, follows: Array) -> float:
    """The largest of any column's, from one step to the next."""
    products = (deviations[1:] * deviations[:-1])[follows].sum(0)
    squares = np.square(deviations).sum(0)
    return float(np.abs(products / np.where(squares, squares, 1)).max(initial=0))
