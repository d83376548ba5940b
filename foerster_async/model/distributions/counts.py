"""Distributions of a count, and the inverse CDF that they share."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from foerster_async.model.distributions.intervals import Tails
from foerster_async.model.distributions.namespaces import (
    Function,
    Namespace,
    Numeric,
    State,
    arrays,
)
from foerster_async.model.distributions.scores import (
    LARGE_SHAPE,
    beta_score,
    binomial_deviance,
    binomial_rest,
    confined_by_cdf,
    deviance,
    gamma_score,
    log_power,
    search,
    stirling_rest,
)
from foerster_async.model.distributions.tails import beta_tails, gamma_tails
from foerster_async.model.distributions.univariate import (
    LOGITS,
    POSITIVE,
    PROBABILITY,
    UNDER_ZERO,
    ByChance,
    Discrete,
    Range,
    declare,
    is_whole,
    keywords_only,
)
from foerster_async.model.supports import Array, Count, Shape, Support

SIZE = Range(UNDER_ZERO, math.nextafter(1e18, math.inf), "from 0 to 1e18")
_ROUNDING = 1e-11
"""More than rounding can change a sum of masses by."""
_SMALL_COUNT = 200.0
"""Up to here, the textbook log mass of a Poisson is right to 1e-12."""


class _Counts(Discrete):
    """A count whose masses obey `P(k + 1) / P(k) = (mean + (fano - 1) k) / (fano (k + 1))`.

    `fano` is the Fano factor: the variance over the mean. The inverse CDF tries the cheapest method
    first, and each passes on the elements that it cannot be sure of: counting up from zero, an
    expansion about the normal, a few steps from one evaluation of the CDF, and an exact search.
    """

    _cdf_and_mass: Function
    """`(xp, count, *parameters)`: quick, with errors that grow with `_size`."""

    def _size(self, parameters: State) -> Numeric:
        """What the arguments of the log-gamma functions in a mass exceed the count by."""
        return 1.0

    def _confined(self, count: Array, noise: Array, *parameters: Array) -> Array:
        """From one evaluation of the CDF, unless rounding could give a neighbouring count."""
        moderate = np.where(count + self._size(parameters) < LARGE_SHAPE, count, np.nan)
        found = confined_by_cdf(noise, *self._cdf_and_mass(arrays, moderate, *parameters))
        return arrays.unless(found == found, found, super()._confined, count, noise, *parameters)

    def _quantile(
        self, xp: Namespace, noise: Array, mean: Array, fano: Numeric, given: State
    ) -> Array:
        small: Any = (mean < xp.few_steps) & (mean < 7 * fano)
        if type(small) is bool:  # `either` would cost a single draw a tenth of its time
            return (self._count_up if small else self._cornish_fisher)(xp, noise, mean, fano, given)
        return xp.either(small, self._count_up, self._cornish_fisher, xp, noise, mean, fano, given)

    def _count_up(
        self, xp: Namespace, noise: Array, mean: Array, fano: Numeric, given: State
    ) -> Array:
        """By adding up the masses from zero."""
        extra = fano - 1.0 + 1e-300
        mass = xp.exp(-mean * (xp.log1p(extra) / extra))
        surplus = mass - xp.ndtr(noise)
        found, close = 0 * (surplus < 0.0), abs(surplus) < _ROUNDING
        count, limit, some = 0.0, 5.0 * xp.few_steps, xp.some
        while some(short := surplus < 0.0) and count < limit:
            mass = mass * (mean + extra * count) / (fano * (count := count + 1.0))
            found, surplus = found + short, surplus + mass
            close = close | (abs(surplus) < _ROUNDING)
        sure = (surplus > 0.0) > close  # `and not`, for a bool and an array alike
        return xp.unless(sure, found, self._cornish_fisher, xp, noise, mean, fano, given)

    def _cornish_fisher(
        self, xp: Namespace, noise: Array, mean: Array, fano: Numeric, given: State
    ) -> Array:
        """By a Cornish-Fisher expansion, where its error cannot reach the next whole number."""
        variance = mean * fano + 1e-300
        sd, square = xp.sqrt(variance), noise * noise
        skew: Any = 2.0 * fano - 1.0  # the skewness times the sd
        skew2 = skew * skew
        bend = noise * (square * (skew2 - 3.0) + 3.0 - 7.0 * skew2) / (144.0 * sd)
        smooth = mean + sd * noise + skew * (square - 1.0) / 6.0 + bend + 0.5
        count = xp.floor(smooth)
        # About twice the largest error that any of the three families shows.
        error = (0.01 + skew2 * abs(skew) / 800.0) * (4.0 + square * (2.0 + square)) / variance
        central = (variance > (1.0 + skew2) * (2.0 + square)) & (square < 800.0)
        sure = central & (abs(smooth - count - 0.5) < 0.499 - error - 1e-15 * mean)
        return xp.unless(sure, count, self._step_from_guess, xp, noise, mean, fano, sd, given)

    def _step_from_guess(
        self,
        xp: Namespace,
        noise: Array,
        mean: Array,
        fano: Numeric,
        sd: Array,
        given: State,
    ) -> Array:
        """From Wilson and Hilferty's guess, by Newton's jumps and then by single steps."""
        skew = (2.0 * fano - 1.0) / (6.0 * sd)
        shifted = noise - skew
        bend = skew * shifted
        top, goal = self._limits(*given)[1], xp.ndtr(noise)
        guess = mean + sd * shifted * (1.0 + bend + bend * bend / 3.0) + 0.5
        guess = xp.floor(xp.clip(guess, 0.0, top))
        cdf, mass = self._cdf_and_mass(xp, guess, *given)
        state = xp.iterate(
            _is_far, self._newton_step, 8, (guess, cdf - goal, mass), xp, goal, top, given
        )
        error = _ROUNDING + 1e-13 * (state[0] + self._size(given)) * (abs(state[1]) + state[2])
        state = xp.iterate(_is_short, _step_up, 12, state, mean, fano)
        count, surplus, mass = xp.iterate(_is_over, _step_down, 12, state, mean, fano)
        trusted = ((mean < LARGE_SHAPE) | (abs(noise) < 4.0)) & (count >= 0.0) & (count <= top)
        sure = trusted & (surplus > error) & (mass - surplus > error)
        return xp.unless(sure, count, self._search, noise, guess, given)

    def _newton_step(
        self,
        count: Array,
        surplus: Array,
        mass: Array,
        xp: Namespace,
        goal: Array,
        top: Array,
        given: State,
    ) -> State:
        target = xp.clip(count - surplus / mass + 0.5, count / 4.0, 4.0 * count + 16.0)
        count = xp.floor(xp.clip(target, 0.0, top))
        cdf, mass = self._cdf_and_mass(xp, count, *given)
        return count, cdf - goal, mass

    @np.errstate(all="ignore")
    def _search(self, noise: Array, guess: Array, given: State) -> Array:
        def score(count: Array, *rest: Array) -> Array:
            return self._score(count.astype(float), *rest)

        parameters = tuple(map(np.asarray, given))
        top = np.where(np.isnan(guess), 0, self._limits(*parameters)[1])
        whole_guess, whole_top = (np.asarray(x).astype(np.int64).clip(0) for x in (guess, top))
        return search(score, noise, whole_guess, 1, whole_top, *parameters)


def _is_far(count: Array, surplus: Array, mass: Array) -> Array:
    return abs(surplus) > 6.0 * mass


def _is_short(count: Array, surplus: Array, mass: Array) -> Array:
    return surplus < 0.0


def _is_over(count: Array, surplus: Array, mass: Array) -> Array:
    return surplus > mass


def _step_up(count: Array, surplus: Array, mass: Array, mean: Array, fano: Array) -> State:
    mass = mass * (mean + (fano - 1) * count) / (fano * (count + 1))
    return count + 1, surplus + mass, mass


def _step_down(count: Array, surplus: Array, mass: Array, mean: Array, fano: Array) -> State:
    lower = count - 1
    return lower, surplus - mass, mass * fano * count / (mean + (fano - 1) * lower)


class Poisson(_Counts, rate=SIZE):
    """The distribution of a count of independent events.

    Args:
        rate: The mean count, from 0 to 1e18.
    """

    def __init__(self, rate: ArrayLike) -> None:
        self.rate = rate

    def _push(self, xp: Namespace, noise: Array, rate: Array) -> Array:
        return self._quantile(xp, noise, rate, 1.0, (rate,))

    def _cdf_and_mass(self, xp: Namespace, count: Array, rate: Array) -> tuple[Array, Array]:
        log_mass = xp.xlogy(count, rate) - rate - xp.gammaln(count + 1)
        return xp.gammaincc(count + 1, rate), xp.exp(log_mass)

    def _score(self, count: Array, rate: Array) -> Array:
        return -gamma_score(count + 1, rate)

    def _log_prob(self, xp: Namespace, count: Array, rate: Array) -> Array:
        if xp is not arrays:
            return self._log_prob_by_deviance(xp, count, rate)
        log_mass = log_power(xp, xp.log(rate), count) - rate - xp.gammaln(count + 1)
        return xp.unless(
            count <= _SMALL_COUNT, log_mass, self._log_prob_by_deviance, xp, count, rate
        )

    def _log_prob_by_deviance(self, xp: Namespace, count: Array, rate: Array) -> Array:
        """Nothing cancels in it, however large the count is."""
        return -deviance(xp, count, rate, rate - count) - stirling_rest(xp, count)

    def _log_tails(self, xp: Namespace, count: Array, rate: Array) -> Tails:
        return gamma_tails(xp, count + 1, xp.log(rate))[::-1]


class Binomial(_Counts, ByChance, n=SIZE, p=PROBABILITY):
    """The distribution of the number of successes in independent trials.

    Args:
        n: The number of trials, a whole number from 0 to 1e18.
        p: The probability that a trial succeeds.
        logits: The log odds of that, in place of `p`.
    """

    bounds = (None, "n")
    requirement = "n to be a whole number from 0 to 1e18, and p to be from 0 to 1"
    _by_logits = declare(n=SIZE._replace(words="a whole number from 0 to 1e18"), logits=LOGITS)

    def __init__(
        self, n: ArrayLike, p: ArrayLike | None = None, *, logits: ArrayLike | None = None
    ) -> None:
        self.n = n
        self._keep_chance(p, logits)

    def support(self, shape: Shape) -> Support:
        return Count(shape, high=self.n)

    def valid(self, xp: Namespace = arrays) -> Any:
        n = self.n
        return Discrete.valid(self, xp) & (type(n) is int or is_whole(xp, n))

    def _limits(self, *parameters: Numeric) -> tuple[Numeric, Numeric]:
        return 0.0, parameters[0]

    def _size(self, parameters: State) -> Numeric:
        return parameters[0]

    def _push(self, xp: Namespace, noise: Array, n: Array, chance: Array) -> Array:
        if self.logits is None:
            return self._quantile(xp, noise, n * chance, 1.0 - chance, (n, chance))
        # The rarer outcome is counted, since only its probability keeps all its digits.
        p = xp.expit(-abs(chance))
        rarer = Binomial(n, p)._push(xp, xp.where(chance > 0, -noise, noise), n, p)
        return xp.where(chance > 0, n - rarer, rarer)

    def _cdf_and_mass(
        self, xp: Namespace, count: Array, n: Array, chance: Array
    ) -> tuple[Array, Array]:
        rest, p = n - count, chance if self.logits is None else xp.expit(chance)
        log_mass = xp.xlogy(count, p) + xp.xlog1py(rest, -p) - xp.betaln(count + 1, rest + 1)
        cdf = xp.where(rest > 0, 1 - xp.betainc(count + 1, rest, p), 1.0)
        return cdf, xp.exp(log_mass) / (n + 1)

    def _score(self, count: Array, n: Array, chance: Array) -> Array:
        p, q = chance, 1 - chance
        if self.logits is not None:
            p, q = arrays.expit(chance), arrays.expit(-chance)
        return np.where(count == n, np.inf, -beta_score(count + 1, n - count, p, q))

    def _log_prob(self, xp: Namespace, count: Array, n: Array, chance: Array) -> Array:
        rest = n - count
        if self.logits is None:
            misfit = binomial_deviance(xp, count, rest, chance, 1 - chance)
            return -misfit - binomial_rest(xp, count, rest)
        logits = xp.maximum(xp.minimum(chance, 1e200), -1e200)  # a count of zero may multiply it
        log_ways = xp.gammaln(n + 1) - xp.gammaln(count + 1) - xp.gammaln(rest + 1)
        rarer = xp.where(logits > 0, -rest, count)  # signed, the count of the rarer outcome
        return log_ways + rarer * logits + n * xp.log_expit(xp.where(logits > 0, logits, -logits))

    def _log_tails(self, xp: Namespace, count: Array, n: Array, chance: Array) -> Tails:
        return beta_tails(xp, count + 1, n - count, self._log_odds(xp, chance))[::-1]


class NegativeBinomial(_Counts, mean=SIZE, dispersion=POSITIVE):
    """The distribution of a count that varies more than a Poisson one. Its arguments go by name.

    Args:
        mean: The mean count, from 0 to 1e18.
        dispersion: The variance is `mean + mean**2 / dispersion`, so a large one gives nearly a
            Poisson distribution.
    """

    def __init__(
        self, *unnamed: object, mean: ArrayLike | None = None, dispersion: ArrayLike | None = None
    ) -> None:
        if unnamed or mean is None or dispersion is None:
            raise keywords_only("NegativeBinomial", "NegativeBinomial(mean=..., dispersion=...)")
        self.mean = mean
        self.dispersion = dispersion

    def _size(self, parameters: State) -> Numeric:
        return parameters[1]

    def _push(self, xp: Namespace, noise: Array, mean: Array, r: Array) -> Array:
        return self._quantile(xp, noise, mean, 1.0 + mean / r, (mean, r))

    def _cdf_and_mass(
        self, xp: Namespace, count: Array, mean: Array, r: Array
    ) -> tuple[Array, Array]:
        total = mean + r
        log_mass = xp.xlogy(count, mean / total) - r * xp.log1p(mean / r) - xp.betaln(r, count + 1)
        return xp.betainc(r, count + 1, r / total), xp.exp(log_mass) / (count + r)

    def _score(self, count: Array, mean: Array, r: Array) -> Array:
        r = np.minimum(r, 1e30)  # a Poisson to every digit; SciPy fails on far larger shapes
        return beta_score(r, count + 1, r / (mean + r), mean / (mean + r))

    def _log_prob(self, xp: Namespace, count: Array, mean: Array, r: Array) -> Array:
        misfit = binomial_deviance(xp, r, count, r / (mean + r), mean / (mean + r))
        return -misfit - binomial_rest(xp, r, count) - xp.log1p(count / r)

    def _log_tails(self, xp: Namespace, count: Array, mean: Array, r: Array) -> Tails:
        r = xp.minimum(r, 1e30)
        return beta_tails(xp, r, count + 1, xp.log(r) - xp.log(mean))
