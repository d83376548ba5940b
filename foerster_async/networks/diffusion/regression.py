"""Fits the Gaussian base: each channel is a sparse linear regression on earlier ones.

The graph says which channels may be regressors, and the data which of them matter. Channels of one
mechanism share their coefficients as far as the data agree, and exchangeable ones exactly.
"""

from collections.abc import Hashable

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.networks.diffusion.tokens import Neighbours, Tokens

_SMALLEST_SD = 3e-3
_MOST_CANDIDATES = 64
_SCREENING_ROWS = 512
_LARGEST_VALUE = 30


class Regressions:
    """Chooses and fits each channel's regressors, which are at most `order` earlier channels.

    With `along_graph` off no channel has any, and the base is independent normals.
    """

    def __init__(self, tokens: Tokens, along_graph: bool) -> None:
        self._tokens, self._along_graph = tokens, along_graph
        self._neighbours = Neighbours(tokens.layout)
        self._variable = tokens.layout.variable[tokens.slot]
        # A finite slot's first channel follows from its others, so it takes no part.
        self._usable = ~tokens.finite | (tokens.label > 0)
        self._first = tokens.first_channel[tokens.first_slot]
        self._cliques = [np.array(clique) for clique in tokens.layout.cliques]
        self._twin_counts = np.bincount(tokens.twins + 1)
        self._twin_counts[0] = 0
        channels = len(tokens.slot)
        limit = int(np.clip(2048 // max(channels, 1), 6, 32))
        self.order = 1
        for channel in reversed(range(channels)):
            self.order = max(self.order, min(len(self._candidates(channel)), limit))
            if self.order == limit:
                break

    def _candidates(self, channel: int) -> Array:
        tokens, variable, slot = self._tokens, self._variable[channel], self._tokens.slot[channel]
        if not (self._along_graph and self._usable[channel]):
            return np.zeros(0, int)
        if tokens.layout.parents is not None:
            related = [np.array([variable, *tokens.layout.parents[variable]])]
        else:
            related = [np.array([variable, *self._neighbours.listed[variable]])]
            related += [self._cliques[crowd] for crowd in self._neighbours.crowds[variable]]
        variables = np.unique(np.concatenate(related))
        first = self._first[variables]
        counts = np.maximum(
            self._first[variables + 1].clip(0, tokens.first_channel[slot]) - first, 0
        )
        found = np.arange(counts.sum()) + np.repeat(first - np.cumsum(counts) + counts, counts)
        found = found[self._usable[found]]
        # Twins are exchangeable slots, and a weight on one of them would break their symmetry. So a
        # twin is a candidate only if it is in this slot's own member, or in the member of an outer
        # group that holds this slot.
        slots = tokens.slot[found]
        twins = tokens.twins[slots] + 1
        alone = np.bincount(twins)[twins] == tokens.layout.classes[slots].clip(2) - 1
        outer = alone & (self._twin_counts[twins] < self._twin_counts[tokens.twins[slot] + 1])
        return found[(twins == 0) | (tokens.member[slots] == tokens.member[slot]) | outer]

    def fit(self, data: Array) -> dict[str, Array]:
        """From (channels, rows): each one's regressors, slopes, intercept, noise sd and spread."""
        tokens = self._tokens
        data = np.clip(np.nan_to_num(data.astype(float)), -_LARGEST_VALUE, _LARGEST_VALUE)
        sample = data[:, :_SCREENING_ROWS] - data[:, :_SCREENING_ROWS].mean(1, keepdims=True)
        sample = (sample / (np.linalg.norm(sample, axis=1, keepdims=True) + 1e-9)).astype("f4")
        groups: dict[tuple[int, Hashable, int], list[tuple[int, Array]]] = {}
        for channel, slot in enumerate(tokens.slot):
            candidates = self._candidates(channel)
            element = slot - tokens.first_slot[self._variable[channel]]
            key: Hashable = (tokens.mechanism[channel], element)
            count = len(candidates)
            if count > _MOST_CANDIDATES:
                candidates, key = _screened(sample, channel, candidates), channel
            elif tokens.twins[slot] >= 0:
                key = ("twins", tokens.twins[slot])
            groups.setdefault((count, key, tokens.label[channel]), []).append((channel, candidates))

        regressors, slopes = np.zeros((2, len(data), self.order))
        intercept, noise = np.zeros((2, len(data)))
        for (count, *_), group in groups.items():
            channels = np.array([channel for channel, _ in group])
            moments = np.stack([_moments(data, [*others, channel]) for channel, others in group])
            chosen = _selected(moments, data.shape[1], self.order, count)
            kept = np.array([0, *chosen, moments.shape[1] - 1])
            tied = tokens.twins[tokens.slot[channels[0]]] >= 0
            weights, noise[channels] = _shrunk(moments[:, kept][:, :, kept], data.shape[1], tied)
            intercept[channels], slopes[channels, : len(chosen)] = weights[:, 0], weights[:, 1:]
            regressors[channels, : len(chosen)] = [others[kept[1:-1] - 1] for _, others in group]
        twins = tokens.twins[tokens.slot]
        first = np.where(twins < 0, tokens.slot, twins)
        spread = np.maximum(data.std(1)[tokens.first_channel[first] + tokens.label], noise)
        return {
            "regressors": regressors,
            "slopes": slopes,
            "intercept": intercept,
            "noise": noise,
            "spread": spread,
        }


def _screened(sample: Array, channel: int, candidates: Array) -> Array:
    """The earliest candidates, which tend to be parameters, the latest, and the most correlated."""
    ends = _MOST_CANDIDATES // 4
    strength = np.abs(sample[:channel] @ sample[channel])[candidates]
    strength[:ends] = strength[-ends:] = np.inf
    return candidates[np.sort(np.argpartition(strength, -_MOST_CANDIDATES)[-_MOST_CANDIDATES:])]


def _moments(data: Array, channels: list[int]) -> Array:
    """Second moments of a constant and these channels, with a ridge that keeps them invertible."""
    columns = np.concatenate([np.ones_like(data[:1]), data[channels]])
    return columns @ columns.T / data.shape[1] + 1e-8 * np.eye(len(columns))


def _selected(moments: Array, rows: int, most: int, candidates: int) -> list[int]:
    """Regressors for a group's (channels, n, n) moments, added while the gain is beyond chance."""
    channels, size, _ = moments.shape
    threshold = channels + (2 * np.log(candidates + 1) + 3) * np.sqrt(channels)
    chosen: list[int] = []
    pivot = 0
    while len(chosen) < min(most, size - 2, rows // 8):
        column = moments[:, :, pivot]
        moments = moments - column[:, :, None] * column[:, None] / column[:, pivot, None, None]
        variances = np.diagonal(moments, axis1=1, axis2=2) + _SMALLEST_SD**2
        explained = moments[:, :-1, -1] ** 2 / (variances[:, :-1] * variances[:, -1:])
        gains = -rows * np.log1p(-explained).sum(0)
        pivot = int(gains.argmax())
        if gains[pivot] < threshold:
            break
        chosen.append(pivot)
    return chosen


def _kept_share(statistic: float, freedom: int) -> float:
    """How much of the differences within a group to keep, given their chi-squared statistic."""
    return max(0.0, 1 - (freedom + 3 * np.sqrt(2.0 * freedom)) / max(statistic, 1e-9))


def _shrunk(moments: Array, rows: int, tied: bool) -> tuple[Array, Array]:
    """Each channel's weights and noise sd, shrunk towards those of its whole group."""
    channels, size, _ = moments.shape
    if tied:
        moments = np.broadcast_to(moments.mean(0), moments.shape)

    def solved(moments: Array) -> Array:
        return np.linalg.solve(moments[..., :-1, :-1], moments[..., :-1, -1:])[..., 0]

    def variance(weights: Array) -> Array:
        residual = np.concatenate([-weights, np.ones((channels, 1))], 1)
        squares = np.einsum("mi,mij,mj->m", residual, moments, residual)
        return np.maximum(squares, _SMALLEST_SD**2)

    own = solved(moments)
    common = np.broadcast_to(solved(moments.mean(0)), own.shape)
    excess = rows * (variance(common) / variance(own) - 1).sum()
    weights = common + _kept_share(excess, (channels - 1) * (size - 1)) * (own - common)
    logs = np.log(variance(weights))
    apart = logs - logs.mean()
    logs = logs.mean() + _kept_share(rows / 2 * apart @ apart, channels - 1) * apart
    return weights, np.exp(logs / 2)
