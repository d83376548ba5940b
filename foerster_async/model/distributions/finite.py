"""Distributions over a few values."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from foerster_async.errors import InvalidTypeError
from foerster_async.model.distributions.base import Differentiable, plain
from foerster_async.model.distributions.intervals import Tails
from foerster_async.model.distributions.namespaces import Namespace, Numeric, arrays, scalars
from foerster_async.model.distributions.scores import log_sum, noise_between, score_of_tails
from foerster_async.model.distributions.univariate import PROBABILITY, ByChance, require_one
from foerster_async.model.supports import Array, Finite, Shape, Support

_NEVER_MAPPINGS = frozenset({list, tuple, np.ndarray})
_EVEN = 0.5
"""The default probability. It is told from a given one by its identity."""


class _Binary(ByChance, p=PROBABILITY):
    _high = 1.0

    def __init__(self, p: ArrayLike | None = _EVEN, *, logits: ArrayLike | None = None) -> None:
        if logits is None and p is not None:  # the commonest case, kept quick
            self.p = p
        else:
            self._keep_chance(None if p is _EVEN else p, logits)

    def support(self, shape: Shape) -> Support:
        return Finite((self._kind(0), self._kind(1)), shape)

    @np.errstate(all="ignore")
    def abduct(self, value: Any, rng: np.random.Generator) -> Any:
        value, edge = np.asarray(value, float), self._edge(arrays, *self._arrays())
        low, high = np.where(value, edge, -np.inf), np.where(value, np.inf, edge)
        return np.where(self._possible(arrays, value), noise_between(low, high, rng), np.nan)[()]

    def _possible(self, xp: Namespace, value: Array, *parameters: Array) -> Array:
        return (value == 0) | (value == 1)

    def _edge(self, xp: Namespace, chance: Array) -> Array:
        """The noise above which a trial succeeds."""
        if self.logits is None:
            return -xp.ndtri(chance)
        return xp.copysign(xp.ndtri_exp(xp.log_expit(-abs(chance))), -chance)

    def _exceeds(self, noise: Array, xp: Namespace, chance: Array) -> Array:
        return noise > self._edge(xp, chance)

    def _push(self, xp: Namespace, noise: Array, chance: Array) -> Array:
        if xp is scalars:
            return noise > self._edge(xp, chance)
        p = chance if self.logits is None else xp.expit(chance)
        # This logistic curve is within 0.01 of the normal CDF, and ten times as quick.
        gap = p - 0.5 + 0.5 * np.tanh(0.851 * noise)
        return xp.unless(np.abs(gap) > 0.01, gap > 0, self._exceeds, noise, xp, chance)

    def _log_prob(self, xp: Namespace, value: Array, chance: Array) -> Array:
        if self.logits is None:
            return xp.log(xp.where(value, chance, 1 - chance))
        return xp.log_expit((2 * value - 1) * chance)

    def _log_tails(self, xp: Namespace, value: Array, chance: Array) -> Tails:
        return self._log_chances(xp, chance)[::-1]


class Flip(_Binary):
    """The distribution of a bool.

    Args:
        p: The probability of True.
        logits: The log odds of True, in place of `p`.
    """

    _kind = bool


class Bernoulli(_Binary):
    """The distribution of an integer that is 0 or 1.

    Args:
        p: The probability of 1.
        logits: The log odds of 1, in place of `p`.
    """

    _kind = int


class Categorical(Differentiable):
    """The distribution of one of a few labels.

    Args:
        weights: A vector with the probability of each label. It is scaled to sum to one. It may
            also be a mapping from each label to its weight.
        values: The labels, which are distinct and hashable. By default they are 0, 1, 2 and so on.
        logits: The logs of the weights, up to a constant, in place of `weights`.
    """

    parameters: ClassVar[Mapping[str, int]] = {"weights": 1}
    requirement = (
        "a list of finite weights, none negative and not all zero, "
        "and as many distinct hashable values as weights"
    )

    weights: Any = None
    logits: Any = None
    _by_logits: ClassVar[Mapping[str, object]] = {
        "parameters": {"logits": 1},
        "requirement": "a list of logits that are finite or -inf, at least one of them finite, "
        "and as many distinct hashable values as logits",
    }

    def __init__(
        self,
        weights: ArrayLike | Mapping[Any, float] | None = None,
        values: Iterable[Hashable] | None = None,
        *,
        logits: ArrayLike | Mapping[Any, float] | None = None,
    ) -> None:
        require_one(self, "weights", weights, logits)
        given: Any = weights if logits is None else logits
        kind = type(given)
        if kind not in _NEVER_MAPPINGS and issubclass(kind, Mapping):
            if values is not None:
                raise InvalidTypeError(
                    "Categorical got its values twice, as the keys of weights and as values=. "
                    "Leave values= out."
                )
            given, values = list(given.values()), tuple(given)
        elif values is not None and type(values) not in _NEVER_MAPPINGS:
            if issubclass(type(values), (set, frozenset)):
                raise InvalidTypeError(
                    "Categorical cannot match weights to a set, which has no order. "
                    "Give the values as a list."
                )
            if issubclass(type(values), Iterator):
                values = tuple(values)
        if logits is None:
            self.weights = given
        else:
            vars(self).update(self._by_logits, logits=given)
        self.values: Any = values

    @property
    def options(self) -> Mapping[str, Any]:
        return {} if self.values is None else {"values": self.finite().values}

    def support(self, shape: Shape) -> Support:
        return self.finite(shape)

    def valid(self, xp: Namespace = arrays) -> Any:
        weights = self._given(xp)
        if not weights.ndim or not weights.shape[-1] or not self._labels_fit(weights.shape[-1]):
            return False
        if self.logits is not None:
            return xp.isfinite(weights.max(-1))
        if xp is arrays and weights.ndim == 1 and len(weights) < 64:
            listed = weights.tolist()
            lowest, total = min(listed), sum(listed)
        else:
            lowest, total = weights.min(-1), weights.sum(-1)
        return (lowest >= 0) & (total > 0) & (total < math.inf)

    def push(self, noise: Any) -> Any:
        weights = self._weights()
        if type(noise) is float and weights.ndim == 1:
            code = _choose(scalars, noise, weights.tolist(), len(weights))
            if self.values is None:
                return code
            label = self._labels()[code]
            return label.item() if isinstance(label, np.generic) else label
        codes = _choose(arrays, np.asarray(noise, float), weights, weights.shape[-1])
        return codes[()] if self.values is None else self.finite().labels[codes]

    def log_prob(self, value: Any) -> Any:
        return super().log_prob(self._codes(value))

    def log_density(self, xp: Namespace, value: Array) -> tuple[Array, Array]:
        """`value` holds positions among the labels, and -1 for what is none of them."""
        given = self._given(xp)
        possible = (value >= 0) & (value < given.shape[-1]) & (value == xp.floor(value))
        codes = xp.where(possible, value, 0).astype(int)
        if self.logits is None:
            return xp.log(_at(given, codes, xp)) - xp.log(given.sum(-1)), possible
        return _at(self.log_chances(xp), codes, xp), possible

    @np.errstate(all="ignore")
    def log_chances(self, xp: Namespace) -> Array:
        """The log probability of each label, along the last axis."""
        given = self._given(xp)
        if self.logits is not None:
            shifted = given - given.max(-1, keepdims=True)
            return shifted - xp.log(xp.exp(shifted).sum(-1, keepdims=True))
        logs = xp.where(given > 0, xp.log(xp.where(given > 0, given, 1.0)), -np.inf)
        return logs - xp.log(given.sum(-1, keepdims=True))

    @np.errstate(all="ignore")
    def log_mass(self, xp: Namespace, low: Numeric, high: Numeric) -> Array | None:
        if self.finite().dtype.kind not in "biuf":
            return None
        return log_sum(xp, self._between(xp, low, high).logits)

    def push_between(self, noise: Numeric, low: Numeric, high: Numeric) -> Numeric:
        return plain(self._between(arrays, low, high).push(noise))

    def abduct_between(
        self, value: Numeric, low: Numeric, high: Numeric, rng: np.random.Generator
    ) -> Array:
        return self._between(arrays, low, high).abduct(value, rng)

    def _between(self, xp: Namespace, low: Numeric, high: Numeric) -> "Categorical":
        labels = self.finite().labels.astype(float)
        inside = (labels >= xp.asarray(low)[..., None]) & (labels <= xp.asarray(high)[..., None])
        logits = xp.where(inside, self.log_chances(xp), -np.inf)
        return Categorical(values=self.values, logits=logits)

    @np.errstate(all="ignore")
    def abduct(self, value: Any, rng: np.random.Generator) -> Any:
        weights, codes = self._weights(), self._codes(value)
        nothing = np.zeros_like(weights[..., :1])
        before = np.concatenate([nothing, weights], -1).cumsum(-1)
        after = np.concatenate([weights, nothing], -1)[..., ::-1].cumsum(-1)[..., ::-1]
        low, high = (
            score_of_tails(_at(before, edge) / before[..., -1], _at(after, edge) / after[..., 0])
            for edge in (codes, codes + 1)
        )
        noise = noise_between(low, high, rng)
        returns = _choose(arrays, noise, weights, weights.shape[-1]) == codes
        return np.where(returns, noise, np.nan)[()]

    def __repr__(self) -> str:
        values = "" if self.values is None else f", values={self.values!r}"
        return f"{super().__repr__().removesuffix(')')}{values})"

    def _given(self, xp: Namespace) -> Array:
        return xp.asarray(self.weights if self.logits is None else self.logits, float)

    def _weights(self) -> Array:
        return self._given(arrays) if self.logits is None else np.exp(self.log_chances(arrays))

    def _labels(self) -> Sequence[Any]:
        values = self.values
        if values is None:
            return range(np.shape(self.weights if self.logits is None else self.logits)[-1])
        if type(values) is tuple or type(values) is list:
            return values
        return values.tolist() if hasattr(values, "tolist") else tuple(values)

    def _labels_fit(self, count: int) -> bool:
        if self.values is None:
            return True
        try:
            labels = self._labels()
            return len(labels) == len(set(labels)) == count
        except TypeError:
            return False

    def finite(self, shape: Shape = ()) -> Finite:
        """Its support, which holds its labels."""
        return Finite(self._labels(), shape)

    def _codes(self, value: Any) -> Any:
        finite = self.finite()
        if isinstance(value, tuple) and value in finite.values:
            return np.asarray(finite.values.index(value))
        mixed = finite.dtype == object and not isinstance(value, np.ndarray)
        return finite.codes(np.asarray(value, object if mixed else None))


def _choose(xp: Namespace, noise: Any, weights: Any, count: int) -> Any:
    """The position that `noise` picks, counted from the nearer end so that both tails are exact."""
    tail = xp.ndtr(-abs(noise))
    rising = noise > 0
    downward = count - 1 - xp.weighted_quantile(xp.flip(weights), tail) if xp.some(rising) else 0
    return (
        downward
        if rising is True
        else xp.where(rising, downward, xp.weighted_quantile(weights, tail))
    )


def _at(table: Array, codes: Array, xp: Namespace = arrays) -> Array:
    """Each code's entry along the last axis of `table`."""
    shape = np.broadcast_shapes(table.shape[:-1], np.shape(codes))
    table = xp.broadcast_to(table, (*shape, table.shape[-1]))
    return xp.take_along_axis(table, xp.broadcast_to(codes, shape)[..., None], -1)[..., 0]
