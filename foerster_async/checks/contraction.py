"""How much of each parameter's prior variance the data take away, as the draws have it."""

import numpy as np

from foerster_async.checks.points import Points
from foerster_async.data.frames import element_label
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Circular

MOST_DRAWS, LARGEST = 31, 1e100
AGREEMENT = 4.0
"""The truths agree with the draws on the prior's variance if within so many standard errors."""


class Contraction:
    """1 - posterior variance / prior variance, in the user's units, averaged over the rows.

    The members of a plate count as further rows of one parameter.
    """

    def __init__(self) -> None:
        self._variances: dict[Name, _OfNumbers | _OfLabels] = {}

    def add(self, points: Points) -> None:
        tested = points.tested
        for name, drawn in points.parameters().items():
            column, transform = points.column(name, MOST_DRAWS), tested.slots.transforms[name]
            numeric = column.dtype.kind in "biuf"
            if name not in self._variances:
                self._variances[name] = _OfNumbers() if numeric else _OfLabels()
            if not numeric or isinstance(transform.support, Circular):
                column = transform.forward(column)
            own = drawn.shape[1 + len(tested.problem.plates_of[name]) :]
            by_member = np.moveaxis(column, 1, drawn.ndim - len(own))
            drawn = drawn.reshape(-1, *own)
            values = by_member.reshape(len(drawn), column.shape[1], *own, -1).astype(float)
            self._variances[name].add(values, drawn)

    def by_element(self) -> dict[str, float]:
        """An element that does not vary has none."""
        found = {}
        for name, variances in self._variances.items():
            with np.errstate(all="ignore"):
                shares = variances.posterior_over_prior()
            for element in np.argwhere(np.isfinite(shares)).tolist():
                found[element_label(name, tuple(element))] = 1 - float(shares[*element])
        return found


class _OfNumbers:
    def __init__(self) -> None:
        self._totals: list[Array] = []

    def add(self, values: Array, drawn: Array) -> None:
        """`drawn` is (rows, ...). `values` is (rows, points, ..., 1), or 2 for an angle."""
        values, drawn = values.clip(-LARGEST, LARGEST), drawn[..., None]
        if not self._totals:
            self._centre, self._totals = np.median(values[:, 0], 0), [np.zeros(())] * 4
        values = np.where(drawn[:, None], values - self._centre, 0)
        parts = drawn, values, values**2, values[:, 1:].var(1, ddof=1)
        self._totals = [total + p.sum(0) for total, p in zip(self._totals, parts, strict=True)]

    def posterior_over_prior(self) -> Array:
        """The draws of all rows together are a far larger sample of the prior than the truths are.

        So they give its variance, unless the truths disagree.
        """
        rows, sums, squares, posterior = self._totals
        each, posterior = (
            ((squares - sums**2 / rows) / (rows - 1)).sum(-1),
            (posterior / rows).sum(-1),
        )
        logs = np.log(each.clip(1e-300))
        agree = np.abs(logs[0] - logs[1:].mean(0)) <= AGREEMENT * logs[1:].std(0, ddof=1)
        return np.asarray(posterior / np.where(agree, each[1:].mean(0), each[0]))


class _OfLabels:
    """In place of a variance, the chance that two values differ."""

    def __init__(self) -> None:
        self._parts: list[tuple[Array, Array]] = []

    def add(self, codes: Array, drawn: Array) -> None:
        codes = codes[..., 0]
        differ = (codes[:, 1:-1] != codes[:, 2:]).mean(1)
        self._parts.append((np.where(drawn, codes[:, 0], np.nan), np.where(drawn, differ, 0)))

    def posterior_over_prior(self) -> Array:
        truth, differ = map(np.concatenate, zip(*self._parts, strict=True))
        rows = (~np.isnan(truth)).sum(0)
        counts = ((truth == code).sum(0) for code in np.unique(truth))
        same = sum(count * (count - 1) for count in counts) / (rows * (rows - 1))
        return np.asarray(differ.sum(0) / rows / (1 - same))
