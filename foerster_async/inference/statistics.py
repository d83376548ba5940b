"""Moments, quantiles, highest-density intervals and modes of draws."""

import math

import numpy as np

from foerster_async.model.supports import Array, Circular

_QUANTILES = {"q05": 0.05, "median": 0.5, "q95": 0.95}
_MODE_BINS = 512
_POINT_MASS = 0.1
"""A value that this share of continuous draws has exactly is a point mass, and so the mode."""


@np.errstate(all="ignore")
def statistics(draws: Array, circular: bool, hdi: float | None, mode: bool) -> dict[str, Array]:
    """By their names in `Statistics`, a value for each row of (elements, draws)."""
    ordered = np.sort(Circular.unwrapped(draws.T).T if circular else draws.astype(float))
    found = {"mean": ordered.mean(1), "sd": ordered.std(1)}
    if circular:
        resultant = np.exp(1j * ordered).mean(1)
        found["mean"] = np.angle(resultant)
        found["sd"] = np.sqrt(-2 * np.log(np.minimum(abs(resultant), 1)))
    found |= {name: _quantile(ordered, share) for name, share in _QUANTILES.items()}
    if hdi is not None:
        found["hdi_low"], found["hdi_high"] = _shortest_interval(ordered, hdi)
    if mode:
        found["mode"] = np.array([_mode(row, draws.dtype.kind != "f") for row in ordered])
    for name in found.keys() & {"median", "mode"} if circular else ():
        found[name] = np.angle(np.exp(1j * found[name]))
    return found


def _quantile(ordered: Array, share: float) -> Array:
    """Along the last axis of sorted draws. `np.quantile` is slow to start, and sorts again."""
    place, part = divmod(share * (ordered.shape[-1] - 1), 1)
    below, above = ordered[..., int(place)], ordered[..., int(place) + (part > 0)]
    return below + part * (above - below)


def _shortest_interval(ordered: Array, share: float) -> tuple[Array, Array]:
    count = ordered.shape[1]
    steps = math.ceil(share * count) - 1
    start = (ordered[:, steps:] - ordered[:, : count - steps]).argmin(1)
    rows = np.arange(len(ordered))
    return ordered[rows, start], ordered[rows, start + steps]


def _mode(ordered: Array, discrete: bool) -> float:
    """The commonest value, or the peak of a kernel density estimate."""
    from scipy.ndimage import gaussian_filter1d  # it is slow to import

    values, counts = np.unique(ordered, return_counts=True)
    if discrete or counts.max() > max(_POINT_MASS * len(ordered), 1) or len(values) == 1:
        return float(values[counts.argmax()])
    if not np.isfinite(ordered).all():
        return math.nan
    # The width of the densest half measures the peak's spread, whatever the tails are.
    (low,), (high,) = _shortest_interval(ordered[None], 0.5)
    # A mode is best found with a bandwidth that falls as the seventh root of the draws.
    bandwidth = (high - low) / 1.349 * len(ordered) ** (-1 / 7)
    (start,), (stop,) = _shortest_interval(ordered[None], 0.95)
    start = max(start - 4 * bandwidth, low - _MODE_BINS / 4 * bandwidth, ordered[0])
    stop = min(stop + 4 * bandwidth, high + _MODE_BINS / 4 * bandwidth, ordered[-1])
    if not bandwidth or start == stop:
        return float(low)
    heights, edges = np.histogram(ordered, _MODE_BINS, (start, stop))
    # Reflection keeps a peak that lies at a bound of the support.
    smooth = gaussian_filter1d(heights * 1.0, bandwidth / (edges[1] - edges[0]), mode="reflect")
    return float(edges[smooth.argmax() :][:2].mean())
