"""Distributions of whole numbers that do not share the inverse CDF of `counts`."""

import math
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from foerster_async.model.distributions.base import Differentiable, plain, whole_or_nan
from foerster_async.model.distributions.bounded import Beta
from foerster_async.model.distributions.counts import SIZE, Binomial
from foerster_async.model.distributions.finite import Categorical
from foerster_async.model.distributions.intervals import Tails
from foerster_async.model.distributions.namespaces import Namespace, Numeric, arrays
from foerster_async.model.distributions.scores import log_complement, search
from foerster_async.model.distributions.tails import beta_binomial_tails, log_beta_binomial
from foerster_async.model.distributions.univariate import (
    LARGEST_COUNT,
    POSITIVE,
    PROBABILITY,
    ByChance,
    Discrete,
    Range,
    is_whole,
    require_one,
)
from foerster_async.model.supports import Array, Composition, Count, Shape, Support, integer_support

_EXACT = Range(-(2.0**52), 2.0**52, "whole")


class Geometric(ByChance, p=Range(0.0, PROBABILITY.below, "above 0 and at most 1")):
    """The distribution of the number of failures before the first success: 0, 1, 2 and so on.

    Add one for the number of trials, which `scipy.stats.geom` counts.

    Args:
        p: The probability that a trial succeeds.
        logits: The log odds of that, in place of `p`.
    """

    def __init__(self, p: ArrayLike | None = None, *, logits: ArrayLike | None = None) -> None:
        self._keep_chance(p, logits)

    def _push(self, xp: Namespace, noise: Array, chance: Array) -> Array:
        trials = xp.log_ndtr(-noise) / self._log_chances(xp, chance)[1]
        return -xp.floor(-xp.clip(trials, 1.0, LARGEST_COUNT)) - 1

    def _log_prob(self, xp: Namespace, count: Array, chance: Array) -> Array:
        failure = self._log_chances(xp, xp.where(count > 0, chance, 0.5))[1]
        return self._log_chances(xp, chance)[0] + count * failure

    def _log_tails(self, xp: Namespace, count: Array, chance: Array) -> Tails:
        upper = (count + 1) * self._log_chances(xp, chance)[1]
        return log_complement(xp, upper), upper


class DiscreteUniform(Discrete, low=_EXACT, high=_EXACT):
    """The distribution that gives each whole number from `low` to `high` the same probability.

    Args:
        low: The lowest value.
        high: The highest value, which is included.
    """

    bounds = ("low", "high")
    requirement = "whole numbers with low <= high, both within 4e15 of zero"

    def __init__(self, low: ArrayLike, high: ArrayLike) -> None:
        self.low = low
        self.high = high

    def support(self, shape: Shape) -> Support:
        return integer_support(*self.limits(arrays), shape)

    def valid(self, xp: Namespace = arrays) -> Any:
        whole = is_whole(xp, self.low) & is_whole(xp, self.high)
        return super().valid(xp) & whole & xp.less_equal(self.low, self.high)

    def _limits(self, *parameters: Numeric) -> tuple[Numeric, Numeric]:
        return parameters[0], parameters[1]

    def _push(self, xp: Namespace, noise: Array, low: Array, high: Array) -> Array:
        inset = xp.floor((high - low + 1) * xp.ndtr(-abs(noise)))
        return xp.where(noise > 0, high - inset, low + inset)

    def _log_prob(self, xp: Namespace, value: Array, low: Array, high: Array) -> Array:
        return -xp.log(high - low + 1)

    def _log_tails(self, xp: Namespace, value: Array, low: Array, high: Array) -> Tails:
        total = xp.log(high - low + 1)
        return xp.log(value - low + 1) - total, xp.log(high - value) - total


class _BetaBinomialByQuantile(Discrete, n=SIZE, a=POSITIVE, b=POSITIVE):
    """Draws by the inverse CDF, which is slow for a large `n`."""

    bounds = (None, "n")

    def __init__(self, n: ArrayLike, a: ArrayLike, b: ArrayLike) -> None:
        self.n = n
        self.a = a
        self.b = b

    def support(self, shape: Shape) -> Support:
        return Count(shape, high=self.n)

    def valid(self, xp: Namespace = arrays) -> Any:
        return super().valid(xp) & is_whole(xp, self.n)

    def _limits(self, *parameters: Numeric) -> tuple[Numeric, Numeric]:
        return 0.0, parameters[0]

    def _push(self, xp: Namespace, noise: Array, n: Array, a: Array, b: Array) -> Array:
        top = np.where(self.valid(), n, 0).astype(np.int64)
        return search(self._score, noise, top // 2, 2**62, top, top, np.asarray(a), np.asarray(b))

    def _log_prob(self, xp: Namespace, count: Array, *parameters: Array) -> Array:
        return log_beta_binomial(xp, count, *parameters)

    def _log_tails(self, xp: Namespace, count: Array, *parameters: Array) -> Tails:
        return beta_binomial_tails(xp, count, *parameters)


class BetaBinomial(_BetaBinomialByQuantile):
    """The distribution of the successes in `n` trials that share one chance, drawn from a `Beta`.

    Args:
        n: The number of trials.
        a: The first shape of the beta distribution. The mean count is `n * a / (a + b)`.
        b: Its second shape. The larger `a + b` is, the closer the count is to a binomial.
    """

    requirement = "n to be a whole number from 0 to 1e18, and a and b to be positive and finite"
    coupling = "inverse CDFs of the chance, and of the count given the chance"

    @property
    def noise_shape(self) -> Shape:
        return (2,)

    def push(self, noise: Any) -> Any:
        (n, a, b), noise = self._arrays(), np.asarray(noise, float)
        return plain(Binomial(n, Beta(a, b).push(noise[..., 0])).push(noise[..., 1]))

    @np.errstate(all="ignore")
    def abduct(self, value: Any, rng: np.random.Generator) -> Any:
        count, n, a, b = np.broadcast_arrays(np.asarray(value, float), *self._arrays())
        chance = Beta(a + count, b + n - count).push(rng.standard_normal(count.shape))
        noise = Beta(a, b).abduct(chance, rng), Binomial(n, chance).abduct(count, rng)
        return whole_or_nan(np.stack(noise, -1), 1)

    def push_between(self, noise: Numeric, low: Numeric, high: Numeric) -> Any:
        by_quantile = _BetaBinomialByQuantile(*self._arrays())
        return by_quantile.push_between(np.asarray(noise)[..., 0], low, high)

    def abduct_between(
        self, value: Numeric, low: Numeric, high: Numeric, rng: np.random.Generator
    ) -> Array:
        used = _BetaBinomialByQuantile(*self._arrays()).abduct_between(value, low, high, rng)
        assert used is not None
        return whole_or_nan(np.stack([used, rng.standard_normal(used.shape)], -1), 1)


class Multinomial(Differentiable):
    """The distribution of how many of `n` independent trials fall into each of several classes.

    Args:
        n: The number of trials.
        p: A vector with the probability of each class. It is scaled to sum to one.
        logits: The logs of those probabilities, up to a constant, in place of `p`.
    """

    parameters: ClassVar[Mapping[str, int]] = {"n": 0, "p": 1}
    requirement = (
        "n to be a whole number from 0 to 1e18, and a vector of at least two finite "
        "probabilities, none negative and not all zero"
    )
    coupling = "inverse CDF of each class's count given those before it"

    p: ArrayLike | None = None
    logits: ArrayLike | None = None

    def __init__(
        self, n: ArrayLike, p: ArrayLike | None = None, *, logits: ArrayLike | None = None
    ) -> None:
        require_one(self, "p", p, logits)
        self.n = n
        if logits is None:
            self.p = p
        else:
            vars(self).update(parameters={"n": 0, "logits": 1}, logits=logits)

    @property
    def event_shape(self) -> Shape:
        return np.shape(self.logits if self.p is None else self.p)[-1:]  # type: ignore[arg-type]

    @property
    def noise_shape(self) -> Shape:
        return tuple(classes - 1 for classes in self.event_shape)

    def support(self, shape: Shape) -> Support:
        return Composition(shape[-1], self.n, shape[:-1])

    def widest_support(self, shape: Shape, moving: Collection[str]) -> Support:
        return Count(shape) if "n" in moving else self.support(shape)

    def valid(self, xp: Namespace = arrays) -> Any:
        if math.prod(self.event_shape) < 2:
            return False
        return self._one_trial().valid(xp) & Binomial(self.n, 0.5).valid(xp)

    def push(self, noise: Any) -> Any:
        noise, left, counts = np.asarray(noise, float), np.asarray(self.n, float), []
        for place, logits in enumerate(np.moveaxis(self._log_odds_against_later(), -1, 0)):
            counts.append(Binomial(left, logits=logits).push(noise[..., place]))
            left = left - counts[-1]
        with np.errstate(invalid="ignore"):
            return np.stack([*counts, left.astype(np.int64)], -1)

    def log_density(self, xp: Namespace, value: Array) -> tuple[Array, Array]:
        n, log_p = xp.asarray(self.n, float), self._one_trial().log_chances(xp)
        terms = value * xp.where(value > 0, log_p, 0.0) - xp.gammaln(value + 1)
        counts = ((value >= 0) & (value == xp.floor(value))).all(-1)
        return xp.gammaln(n + 1) + terms.sum(-1), counts & (value.sum(-1) == n)

    @np.errstate(all="ignore")
    def abduct(self, value: Any, rng: np.random.Generator) -> Any:
        value = np.asarray(value, float)
        counts = value[..., :-1]
        left = np.asarray(self.n, float)[..., None] - (counts.cumsum(-1) - counts)
        noise = Binomial(left, logits=self._log_odds_against_later()).abduct(counts, rng)
        return np.where((self.log_prob(value) > -np.inf)[..., None], noise, np.nan)

    def _one_trial(self) -> Categorical:
        return Categorical(self.p, logits=self.logits)

    @np.errstate(all="ignore")
    def _log_odds_against_later(self) -> Array:
        """For each class but the last, the log odds that a trial of no earlier class is of it."""
        log_p = self._one_trial().log_chances(arrays)
        later = np.logaddexp.accumulate(log_p[..., :0:-1], -1)[..., ::-1]
        return np.where(log_p[..., :-1] == -np.inf, -np.inf, log_p[..., :-1] - later)
