"""A small mixture density network for data, one element after another.

All elements share the weights. Each is told its position and the elements just before it, so
repeated trials and series teach the network once for every element, and not once for every row.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from foerster_async.estimators.descent import Adam, Soap
from foerster_async.model.supports import Array

WIDTH, COMPONENTS, LAGS = 32, 4, 3
MOST_NAMED_POSITIONS = 32
SMALLEST_BATCH, LARGEST_BATCH = 256, 1024
SOAP_COST = 1.5
"""The time of one of its updates on the largest batch, over that of Adam."""
SPARSITY = 4.0
"""The weights' L1 penalty, times the root of the number of elements that they learn from. With few
rows it matters most: it prunes the positions and lags that make no difference."""
CHECK_EVERY, PATIENCE = 50, 5
AT_ONCE = 2048
"""Elements evaluated together, few enough to stay in the processor's cache."""
GATHERED = 8192
LEAST_SD = 0.003


def _head() -> Array:
    """From outputs to logits, means and log sds. A shared shift and scale are learned fastest."""
    shared = np.repeat(np.eye(3)[:, 1:], COMPONENTS, 0)
    return np.hstack([0.3 * np.eye(3 * COMPONENTS), shared]).astype(np.float32)


_HEAD = _head()


class Rows(NamedTuple):
    inputs: Array
    values: Array
    weights: Array


@dataclass(frozen=True, eq=False)
class Autoregressive:
    """Two hidden layers and a linear shortcut. Inside, the last axis is that of the examples."""

    weights: tuple[Array, ...]
    """First layer, second layer, its bias, last layer, shortcut, and the mixture's bias."""
    least_sd: Array

    @classmethod
    def fit(
        cls,
        rows: Rows,
        held_out: Rows,
        least_sd: Array,
        steps: int,
        rng: np.random.Generator,
        check: Callable[[], None],
    ) -> "Autoregressive":
        """For at most the time of `steps` of Adam. The `held_out` rows pick the average to keep."""
        columns, least_sd = rows.values.shape[1], np.maximum(least_sd, LEAST_SD).astype(np.float32)
        inputs, values = (np.ascontiguousarray(part, np.float32) for part in rows[:2])
        history, positions = _history(values), _positions(columns)
        start = _initial(inputs.shape[1] + history.shape[2] + positions.shape[1], rng)
        flat = np.concatenate([array.ravel() for array in start])
        average = flat.copy()
        elements = max(rows.weights.sum() * columns, 3000)
        penalty = SPARSITY / math.sqrt(elements)
        batch = int(np.clip(elements / 200, SMALLEST_BATCH, LARGEST_BATCH))
        rule: Adam | Soap = Adam(flat.size)
        if batch == LARGEST_BATCH:  # with so many rows, the descent limits the fit
            rule, steps = Soap([array.shape for array in start]), int(steps / SOAP_COST)
        penalties = np.concatenate(
            [np.full(a.size, penalty * (a.shape[1] > 1), "f") for a in start]
        )
        network, averaged = (cls(_views(each, start), least_sd) for each in (flat, average))
        kept, best_step, best_scores = flat.copy(), 0, np.zeros(len(held_out.inputs))
        batches = _batches(Rows(inputs, values, rows.weights), history, least_sd, batch, rng)
        every = max(CHECK_EVERY, steps // 40)
        for step in range(1, steps + 1):
            gradient = network._gradient(*next(batches))
            gradient /= max(1.0, float(np.linalg.norm(gradient)) / 2)
            rate = rule.rate * min(1, 2 * (1 - step / steps) + 0.02)
            flat -= rule.update(gradient, step, rate)
            flat -= np.minimum(np.maximum(flat, -rate * penalties), rate * penalties)
            average += max(0.01, 8 / (step + 8)) * (flat - average)
            if step % every:
                continue
            check()
            # A pruned weight's average decays into subnormal numbers, which are slow.
            average[np.abs(average) < 1e-7] = 0
            rule.flush()
            scores = held_out.weights * averaged.log_prob(held_out.inputs, held_out.values)
            gains = scores - best_scores
            if step == every or gains.sum() > 0:
                best_step, best_scores = step, scores
            # Later weights are less noisy, so they are kept unless they are clearly worse.
            if best_step == step or gains.sum() > -gains.std() * math.sqrt(len(gains)):
                kept = average.copy()
            if step - best_step >= max(PATIENCE * every, 2 * best_step):
                break
        return cls(_views(kept, start), least_sd)

    def log_prob(self, inputs: Array, values: Array) -> Array:
        """For each row of `inputs`. `values` has as many rows, or one for all."""
        columns = values.shape[1]
        values = values.astype(np.float32)
        history, positions = _history(values), _positions(columns)
        totals, size = np.empty(len(inputs)), max(AT_ONCE // columns, 1)
        width, lags = inputs.shape[1], history.shape[2]
        for start in range(0, len(inputs), size):
            rows = slice(start, start + size)
            own, count = rows if len(values) > 1 else slice(1), len(inputs[rows])
            features = np.empty((width + lags + positions.shape[1], count, columns), np.float32)
            features[:width] = inputs[rows].T[..., None]
            features[width : width + lags] = history[own].transpose(2, 0, 1)
            features[width + lags :] = positions.T[:, None]
            outputs = self._forward(features.reshape(len(features), -1))[0]
            mixture = _Mixture.at(outputs.reshape(-1, count, columns), values[own], self.least_sd)
            totals[rows] = mixture.log_density.sum(1, dtype=float)
        return totals

    def _forward(self, features: Array) -> tuple[Array, tuple[Array, ...]]:
        """The mixture's parameters, and each hidden layer's activations and gates."""
        first, second, bias, last, shortcut, offsets = self.weights
        lower, lower_gate = _silu(first @ features)
        upper, upper_gate = _silu(second @ lower + bias)
        outputs = _HEAD @ (last @ upper + shortcut @ features) + offsets
        return outputs, (lower, lower_gate, upper, upper_gate)

    def _gradient(self, features: Array, values: Array, least_sd: Array) -> Array:
        """Of the mean negative log density, for all the weights in one vector."""
        outputs, (lower, lower_gate, upper, upper_gate) = self._forward(features)
        of_outputs = _Mixture.at(outputs, values, least_sd).gradient() / len(values)
        of_head = _HEAD.T @ of_outputs
        of_upper = self.weights[3].T @ of_head * (upper_gate + upper * (1 - upper_gate))
        of_lower = self.weights[1].T @ of_upper * (lower_gate + lower * (1 - lower_gate))
        parts = (
            of_lower @ features.T,
            of_upper @ lower.T,
            of_upper.sum(1),
            of_head @ upper.T,
            of_head @ features.T,
            of_outputs.sum(1),
        )
        return np.concatenate([part.ravel() for part in parts])


class _Mixture(NamedTuple):
    """Normal components, along the first axis, evaluated at some values."""

    shares: Array
    scores: Array
    sds: Array
    free_variances: Array
    terms: Array
    log_density: Array

    @classmethod
    def at(cls, outputs: Array, values: Array, least_sd: Array) -> "_Mixture":
        logits, means, log_sds = outputs.reshape(3, COMPONENTS, *outputs.shape[1:])
        shares = np.exp(logits.clip(-15, 15))
        shares /= shares.sum(0)
        free_variances = np.exp(2 * log_sds.clip(-10, 10))
        sds = np.sqrt(free_variances + least_sd**2)
        scores = (values - means) / sds
        exponents = -(scores**2) / 2
        top = exponents.max(0)
        terms = shares / sds * np.exp(np.maximum(exponents - top, -40))
        log_density = top + np.log(terms.sum(0)) - math.log(2 * math.pi) / 2
        return cls(shares, scores, sds, free_variances, terms, log_density)

    def gradient(self) -> Array:
        """Of the negative log density, for the outputs."""
        chances = self.terms / self.terms.sum(0)
        of_sds = chances * (1 - self.scores**2) * self.free_variances / self.sds**2
        return np.vstack([self.shares - chances, -chances * self.scores / self.sds, of_sds])


def _batches(
    rows: Rows, history: Array, least_sd: Array, size: int, rng: np.random.Generator
) -> Iterator[tuple[Array, Array, Array]]:
    """Features, values and least sds, without end. Many batches are gathered at once, for speed."""
    columns, count = rows.values.shape[1], GATHERED // size
    edges, positions = np.cumsum(rows.weights)[:-1] / rows.weights.sum(), _positions(columns)
    history = history.reshape(-1, history.shape[2])
    while True:
        # Sorted marks are found faster, and each batch then has rows of every round.
        row = np.searchsorted(edges, (np.arange(size) + rng.random((count, size))) / size)
        column = rng.integers(columns, size=row.shape)
        element = row * columns + column
        parts = rows.inputs.take(row, 0), history.take(element, 0), positions.take(column, 0)
        features = np.concatenate(parts, 2).mT
        yield from zip(features, rows.values.take(element), least_sd.take(column), strict=True)


def _silu(values: Array) -> tuple[Array, Array]:
    gate = np.tanh(values * 0.5)
    gate += 1
    gate *= 0.5
    values *= gate
    return values, gate


def _history(values: Array) -> Array:
    """(rows, columns, any): the last few values before each, and running means of earlier ones."""
    columns = values.shape[1]
    lags = min(LAGS, columns - 1)
    padded = np.pad(values, ((0, 0), (LAGS, 0)))
    parts = [padded[:, LAGS - lag : LAGS - lag + columns] for lag in range(1, lags + 1)]
    if columns - 1 > LAGS:
        sizes = np.abs(parts[0]) / 4
        for reach in 1, 2, 4, 8:  # an exponential average over the last 16, by doubling
            sizes[:, reach:] += 0.75**reach * sizes[:, :-reach]
        parts.append(sizes)
        parts.append(np.cumsum(parts[0], 1) / np.maximum(np.arange(columns), 1))
    return np.stack([*parts, np.ones_like(values)], 2, dtype=np.float32)


def _positions(columns: int) -> Array:
    """A few columns are told apart one by one, and many by smooth functions of their place."""
    if columns <= MOST_NAMED_POSITIONS:
        return np.eye(columns, dtype=np.float32)
    places = np.arange(columns)[:, None]
    waves = np.cos(np.pi * np.arange(1, 5) * places / columns) / 2
    return np.hstack([waves, places == np.arange(2)]).astype(np.float32)


def _initial(features: int, rng: np.random.Generator) -> list[Array]:
    """Weights that give about a standard normal, whatever the features."""
    spread = np.linspace(-1, 1, COMPONENTS)
    offsets = np.r_[np.zeros(COMPONENTS), 0.3 * spread, -0.1 + 0.3 * rng.permutation(spread)]
    arrays = [
        rng.standard_normal((WIDTH, features)) / math.sqrt(features),
        rng.standard_normal((WIDTH, WIDTH)) / math.sqrt(WIDTH),
        np.zeros((WIDTH, 1)),
        np.zeros((_HEAD.shape[1], WIDTH)),
        np.zeros((_HEAD.shape[1], features)),
        offsets[:, None],
    ]
    return [array.astype(np.float32) for array in arrays]


def _views(flat: Array, like: list[Array]) -> tuple[Array, ...]:
    parts = np.split(flat, np.cumsum([array.size for array in like])[:-1])
    return tuple(part.reshape(array.shape) for part, array in zip(parts, like, strict=True))
