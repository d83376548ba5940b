"""Normal scores, far into the tails. The score of a value is the noise with the same CDF."""

import math

import numpy as np

from foerster_async.model.distributions.namespaces import (
    Function,
    Namespace,
    Numeric,
    State,
    arrays,
)
from foerster_async.model.supports import Array

LOG_2 = math.log(2)
LOG_ROOT_2PI = math.log(2 * math.pi) / 2
LOG_NEGLIGIBLE = -39.0
"""The log of a number that changes nothing when it is added to one."""

LARGE_SHAPE = 1e5
"""Above this, SciPy's incomplete gamma function cuts its series short and the beta one is slow,
while the saddlepoint score is right to 1e-9."""

CDF_ERROR = 1e-13 * LARGE_SHAPE
"""More than the error of a CDF or a mass, for shapes and counts up to `LARGE_SHAPE`."""

FARTHEST_NOISE = 40.0
"""Noise whose tail probability rounds to zero."""

_UNDERFLOW = 30.0
"""The score past which a tail probability is too near underflow to be used."""
_FLOOR = -1e300
"""Stands for the log of zero in a sum, whose gradient would otherwise be NaN."""


def score_of_tails(lower: Numeric, upper: Numeric) -> Array:
    """The score, from whichever of the two tail probabilities is the smaller and so exact."""
    return np.copysign(arrays.ndtri(np.minimum(lower, upper)), lower - upper)


def score_of_log_tails(lower: Numeric, upper: Numeric) -> Array:
    return np.copysign(arrays.ndtri_exp(np.minimum(lower, upper)), lower - upper)


def truncate(xp: Namespace, noise: Numeric, low: Numeric, high: Numeric) -> Array:
    """The quantile at `noise` of a standard normal that is held between `low` and `high`."""
    # Either tail of the answer is a mix of the bounds' tails, in which nothing cancels.
    below, above = xp.log_ndtr(noise), xp.log_ndtr(-noise)
    lower = xp.logaddexp(xp.log_ndtr(low) + above, xp.log_ndtr(high) + below)
    return xp.unless(lower < -0.01, xp.ndtri_exp(lower), _from_above, xp, below, above, low, high)


def _from_above(
    xp: Namespace, below: Numeric, above: Numeric, low: Numeric, high: Numeric
) -> Array:
    return -xp.ndtri_exp(xp.logaddexp(xp.log_ndtr(-low) + above, xp.log_ndtr(-high) + below))


def noise_between(low: Numeric, high: Numeric, rng: np.random.Generator) -> Array:
    """Standard normal noise, drawn given that it is above `low` and at most `high`."""
    return confined(rng.standard_normal(np.broadcast(low, high).shape), low, high)


def confined(noise: Array, low: Numeric, high: Numeric) -> Array:
    """`truncate`, kept above `low` and at most `high` despite rounding. NaN if no number is."""
    cdf = arrays.ndtr(high)
    found = confined_by_cdf(noise, cdf, cdf - arrays.ndtr(low))
    return np.asarray(arrays.unless(found == found, found, _confined_by_logs, noise, low, high))


def confined_by_cdf(noise: Array, cdf: Numeric, mass: Numeric) -> Array:
    """The same, from the CDF at the high end and the mass between. NaN if it is near an end."""
    above = mass * arrays.ndtr(-noise)
    return np.where(np.minimum(above, mass - above) > CDF_ERROR, arrays.ndtri(cdf - above), np.nan)


def _confined_by_logs(noise: Array, low: Numeric, high: Numeric) -> Array:
    noise = truncate(arrays, noise, low, high)
    return np.where(low < high, arrays.clip(noise, np.nextafter(low, np.inf), high), np.nan)


def log_power(xp: Namespace, log: Numeric, power: Numeric) -> Array:
    """The log of a number to this `power`, from its own `log`. Zero to the power zero is one."""
    return power * xp.where(power == 0, 0.0, log)


def log_complement(xp: Namespace, log: Numeric) -> Array:
    """`log(1 - exp(log))`. It stays finite at zero, for the sake of gradients."""
    return xp.log(-xp.expm1(xp.minimum(log, -1e-300)))


def log_sum(xp: Namespace, terms: Array) -> Array:
    """`logsumexp` along the last axis, with a finite gradient even where every term is -inf."""
    terms = xp.minimum(xp.maximum(terms, _FLOOR), -_FLOOR)
    top = terms.max(-1)
    total = top + xp.log(xp.exp(terms - top[..., None]).sum(-1))
    return xp.where(xp.abs(total) < -_FLOOR, total, xp.where(total > 0, np.inf, -np.inf))


def deviance(xp: Namespace, count: Numeric, mean: Numeric, excess: Numeric) -> Array:
    """`count * log(count / mean) + excess` without cancelling; `excess` is `mean - count`."""
    return (
        deviance_value(xp, count, mean, excess)
        if xp is arrays
        else xp.deviance(count, mean, excess)
    )


def deviance_value(xp: Namespace, count: Numeric, mean: Numeric, excess: Numeric) -> Array:
    """JAX's namespace pairs this with a derivative that is far shorter than its own."""
    ratio = excess / (count + mean)
    square = ratio * ratio
    series: Numeric = 1 / 13
    for power in (11, 9, 7, 5, 3):
        series = series * square + 1 / power
    near = ratio * (excess - 2 * count * square * series)
    return xp.where(square < 0.0025, near, xp.rel_entr(count, mean) + excess)


def stirling_rest(xp: Namespace, n: Numeric) -> Array:
    """`log(n!) - n log(n) + n`."""
    square = 1 / (n * n)
    series = (1 / 12 - square * (1 / 360 - square * (1 / 1260 - square / 1680))) / n
    direct = xp.gammaln(n + 1) - xp.xlogy(n, n) + n
    return xp.where(n < 20, direct, LOG_ROOT_2PI + xp.log(n) / 2 + series)


def binomial_deviance(xp: Namespace, a: Numeric, b: Numeric, x: Numeric, y: Numeric) -> Array:
    """The deviance of `a` successes and `b` failures from their chances `x` and `y`."""
    excess = b * x - a * y
    return deviance(xp, a, (a + b) * x, excess) + deviance(xp, b, (a + b) * y, -excess)


def binomial_rest(xp: Namespace, a: Numeric, b: Numeric) -> Array:
    return stirling_rest(xp, a) + stirling_rest(xp, b) - stirling_rest(xp, a + b)


def gamma_score(shape: Numeric, x: Numeric) -> Array:
    """The score of `x` under a gamma distribution of scale one."""
    score = arrays.unless(shape >= LARGE_SHAPE, np.nan, _gamma_direct, shape, x)
    return arrays.unless(np.abs(score) < _UNDERFLOW, score, _gamma_saddlepoint, shape, x)


def log_gamma_score(log_x: Numeric, shape: Numeric) -> Array:
    """The same from the log of `x`, which may itself underflow."""
    near_zero = arrays.ndtri_exp(shape * log_x - arrays.gammaln(shape + 1))
    return arrays.unless(log_x < LOG_NEGLIGIBLE, near_zero, gamma_score, shape, np.exp(log_x))


def beta_score(a: Numeric, b: Numeric, x: Numeric, y: Numeric) -> Array:
    """The score of `x` under a beta distribution. `y` is `1 - x`, which may be the more exact."""
    score = arrays.unless(np.minimum(a, b) >= LARGE_SHAPE, np.nan, _beta_direct, a, b, x, y)
    return arrays.unless(np.abs(score) < _UNDERFLOW, score, _beta_saddlepoint, a, b, x, y)


def _gamma_direct(shape: Numeric, x: Numeric) -> Array:
    lower = arrays.gammainc(shape, x)
    return score_of_tails(lower, arrays.unless(lower < 0.99, 1 - lower, arrays.gammaincc, shape, x))


def _beta_direct(a: Numeric, b: Numeric, x: Numeric, y: Numeric) -> Array:
    swap = y < x
    a, b, x = np.where(swap, b, a), np.where(swap, a, b), np.minimum(x, y)
    lower = arrays.betainc(a, b, x)
    score = score_of_tails(lower, arrays.unless(lower < 0.99, 1 - lower, arrays.betaincc, a, b, x))
    return np.where(swap, -score, score)


def _gamma_saddlepoint(shape: Numeric, x: Numeric) -> Array:
    excess = x - shape
    return _saddlepoint(
        deviance(arrays, shape, x, excess), excess, shape, 1.0, stirling_rest(arrays, shape)
    )


def _beta_saddlepoint(a: Numeric, b: Numeric, x: Numeric, y: Numeric) -> Array:
    half_square, variance = binomial_deviance(arrays, a, b, x, y), a * (b / (a + b))
    return _saddlepoint(
        half_square, b * x - a * y, variance, (b - a) / (a + b), binomial_rest(arrays, a, b)
    )


def _saddlepoint(
    half_square: Numeric, excess: Numeric, variance: Numeric, skew: Numeric, rest: Numeric
) -> Array:
    """Barndorff-Nielsen's modified root for large shapes; the tail's leading term for any shape."""
    root, sd = np.sqrt(2 * half_square), np.sqrt(variance)
    modified = np.log(np.abs(excess) / (sd * root)) / root * np.sign(excess)
    central = np.copysign(root, excess) + np.where(root < 0.01, skew / (3 * sd), modified)
    square = 2 * (half_square + np.log(np.abs(excess) / variance) + rest - LOG_ROOT_2PI)
    far = np.sqrt(square - np.log(square - np.log(square)))
    # The offset outweighs the error of `far`, so that scores rise across the change of method.
    far = np.where(np.isinf(root), root, far + 1e-3)
    is_central = (variance > LARGE_SHAPE / 4) & (np.abs(central) < _UNDERFLOW)
    return np.where(is_central, central, np.copysign(far, excess))


def search(
    score: Function, noise: Array, guess: Numeric, stride: int, top: Numeric, *parameters: Array
) -> Array:
    """The least whole number up to `top` whose score reaches `noise`: strides, then halves."""

    def narrow(
        below: Array,
        above: Array,
        probe: Array,
        stride: Array,
        noise: Array,
        *rest: Array,
    ) -> State:
        short = score(probe, *rest) < noise
        below, above = np.where(short, probe, below), np.where(short, above, probe)
        move = np.minimum(stride, (above - below) // 2)
        return below, above, np.where(short, below + move, above - move), move * 2

    probe = np.broadcast_arrays(np.clip(guess, 0, top - 1), noise, *parameters)[0]
    state = (-1, top, probe, stride)
    return arrays.iterate(lambda a, b, *_: b - a > 1, narrow, 130, state, noise, *parameters)[1]


@np.errstate(all="ignore")
def invert(score: Function, top: float, noise: Array, *parameters: Array) -> Array:
    """The number from 0 to `top` with the score `noise`. Slow, for where SciPy's inverses fail."""

    def score_of_bits(bits: Array, *rest: Array) -> Array:
        return score(bits.view(np.float64), *rest)

    def run(noise: Array, *rest: Array) -> Array:
        bits = np.array(top).view(np.int64)  # positive floats are ordered as their bits are
        return search(score_of_bits, noise, bits // 2, 2**62, bits, *rest).view(np.float64)

    invalid = ~np.isfinite(noise + sum(np.log(parameter) for parameter in parameters))
    return arrays.unless(invalid, np.nan, run, noise, *parameters)
