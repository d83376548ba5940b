"""Filtering posteriors that share no code with the library: sums over grids of the parameters.

Each function gives, for each name, the mean and the sd after each of the readings in `at`.
"""

import numpy as np
from scipy import stats


def _cells(low, high, count):
    return low + (high - low) * (np.arange(count) + 0.5) / count


def _moments(weights, values, variances=0.0):
    mean = (weights * values).sum() / weights.sum()
    spread = (weights * ((values - mean) ** 2 + variances)).sum() / weights.sum()
    return float(mean), float(np.sqrt(spread))


def _normalised(log_weights):
    return np.exp(log_weights - log_weights.max())


def volatility(returns, at):
    """The forward algorithm on a grid of standardised levels."""
    phi, mu = _cells(0.7, 0.99, 48)[:, None, None], _cells(-2.2, 2.2, 40)[:, None, None]
    s, x = _cells(0.1, 1.2, 20)[:, None], np.linspace(-4.5, 4.5, 56)
    moves = stats.norm.pdf(x, phi * x[:, None], np.sqrt(1 - phi**2)) + 1e-20
    moves = (moves / moves.sum(-1, keepdims=True)).astype("f4")
    h = (mu + s * x).reshape(-1, len(x))
    mu, s = (np.broadcast_to(each[..., 0], (len(mu), len(s))).ravel() for each in (mu, s))
    belief = np.tile(stats.norm.pdf(x), (len(phi), len(h), 1)).astype("f4")
    log_weights, found = np.tile(stats.norm.logpdf(mu), (len(phi), 1)), {}
    for count, y in enumerate(returns[: max(at)], 1):
        belief *= (np.exp(-(h + y**2 * np.exp(-h)) / 2) + 1e-12).astype("f4")
        total = belief @ np.ones(len(x), "f4")
        belief /= total[..., None]
        log_weights += np.log(total)
        if count in at:
            weights = _normalised(log_weights)
            grids = {"mu": mu, "phi": phi[:, 0], "s": s}
            found[count] = {name: _moments(weights, grid) for name, grid in grids.items()}
            found[count]["day", "h"] = _moments(weights[..., None] * belief, h)
        belief = belief @ moves
    return found


def level(readings, at):
    """Kalman filters for a random walk with a drift, read with noise. None is a gap."""
    drift = _cells(-1, 1, 80)[:, None, None]
    log_step, log_noise = _cells(-4, 2.5, 80)[:, None], _cells(-4, 2.5, 80)
    log_weights = stats.norm.logpdf(drift, 0, 0.3) + stats.norm.logpdf(log_step, -0.5, 0.7)
    log_weights = log_weights + stats.norm.logpdf(log_noise, -0.5, 0.7)
    mean, variance, found = 0.0, 0.0, {}
    for count, y in enumerate(readings[: max(at)], 1):
        mean, variance = mean + drift, variance + np.exp(2 * log_step)
        if y is not None:
            total = variance + np.exp(2 * log_noise)
            log_weights = log_weights - (np.log(total) + (y - mean) ** 2 / total) / 2
            mean, variance = mean + variance / total * (y - mean), variance * (1 - variance / total)
        if count in at:
            weights = _normalised(log_weights)
            grids = {"drift": drift, "step": np.exp(log_step), "noise": np.exp(log_noise)}
            found[count] = {name: _moments(weights, grid) for name, grid in grids.items()}
            found[count]["day", "level"] = _moments(weights, mean, variance)
    return found


def cycle(readings, at):
    """Kalman filters for a damped cycle, read with noise. They are linear in its mean."""
    period, damping = _cells(3, 50, 94)[:, None, None], _cells(0, 1, 50)[:, None]
    push = np.exp(_cells(-1.2, 1.2, 40))
    a, b = 2 * damping * np.cos(2 * np.pi / period), -(damping**2)
    log_weights = stats.halfnorm.logpdf(push, 0, 3) + np.log(push)
    # The first row filters the readings, and the second a constant one.
    now = last = np.zeros((2, 1, 1, 1))
    p, q, r, precision, pulled, found = 0.0, 0.0, 0.0, 1 / 25, 5 / 25, {}
    for count, y in enumerate(readings[: max(at)], 1):
        now, last = a * now + b * last, now
        p, q, r = a**2 * p + 2 * a * b * q + b**2 * r + push**2, a * p + b * q, p
        total, miss = p + 0.4**2, np.reshape([y, 1], (2, 1, 1, 1)) - now
        scaled = miss / total
        log_weights = log_weights - (np.log(total) + miss[0] * scaled[0]) / 2
        precision, pulled = precision + miss[1] * scaled[1], pulled + miss[0] * scaled[1]
        now, last = now + p * scaled, last + q * scaled
        p, q, r = p - p**2 / total, q - p * q / total, r - q**2 / total
        if count in at:
            mean = pulled / precision
            weights = _normalised(log_weights + (mean * pulled - np.log(precision)) / 2)
            grids = {"period": period, "damping": damping, "push": push}
            found[count] = {name: _moments(weights, grid) for name, grid in grids.items()}
            found[count]["mean"] = _moments(weights, mean, 1 / precision)
            found[count]["day", "level"] = _moments(
                weights, now[0] + mean * (1 - now[1]), p + (1 - now[1]) ** 2 / precision
            )
    return found


def regimes(readings, at):
    """The forward algorithm for two regimes whose means have the same prior, so two modes."""
    stay = _cells(0.7, 0.99, 24)[:, None, None]
    low, high = _cells(-3, 3, 120)[:, None], _cells(-3, 3, 120)
    log_weights = 0 * stay + stats.norm.logpdf(low) + stats.norm.logpdf(high)
    on, found = 0.5, {}
    for count, y in enumerate(readings[: max(at)], 1):
        both = on * stats.norm.pdf(y, high, 0.7)
        total = both + (1 - on) * stats.norm.pdf(y, low, 0.7)
        log_weights, on = log_weights + np.log(total), both / total
        if count in at:
            weights = _normalised(log_weights)
            grids = {"stay": stay, "gap": np.abs(high - low), "middle": (high + low) / 2}
            found[count] = {name: _moments(weights, grid) for name, grid in grids.items()}
            found[count]["day", "mean"] = _moments(
                weights, on * high + (1 - on) * low, on * (1 - on) * (high - low) ** 2
            )
        on = on * stay + (1 - on) * (1 - stay)
    return found


def regression(readings, at):
    """An observed autoregression with an input and vague priors, conjugate given the noise."""
    y, x = (np.array([reading[name] for reading in readings]) for name in "yx")
    design, found = np.column_stack([np.ones(len(y)), np.r_[0, y[:-1]], x]), {}
    prior, noise = np.diag([100.0, 0.3, 100.0]) ** 2, np.exp(_cells(-5, 4, 2000))
    for count in at:
        a, b = design[:count], y[:count]
        precision = np.linalg.inv(prior) + a.T @ a / noise[:, None, None] ** 2
        covariance, pulled = np.linalg.inv(precision), a.T @ b / noise[:, None] ** 2
        mean = np.einsum("nij,nj->ni", covariance, pulled)
        misfit = b @ b / noise**2 - (mean * pulled).sum(1) + np.linalg.slogdet(precision)[1]
        log_prior = stats.halfnorm.logpdf(noise, 0, 10) + np.log(noise)
        weights = _normalised(log_prior - count * np.log(noise) - misfit / 2)
        found[count] = {"noise": _moments(weights, noise)} | {
            name: _moments(weights, mean[:, i], covariance[:, i, i])
            for i, name in enumerate(["base", "memory", "effect"])
        }
    return found
