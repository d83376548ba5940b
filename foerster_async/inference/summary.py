"""Summaries of draws, as data and as a table."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.data.frames import element_label, json_ready
from foerster_async.model.names import Name, label
from foerster_async.model.supports import Array
from foerster_async.runtime.display import Card, Displayed
from foerster_async.runtime.extras import require


@dataclass(frozen=True)
class Statistics(Mapping[str, Any]):
    """Of one element. Numbers have the first five; labels and bools have `probabilities`."""

    mean: float | None = None
    sd: float | None = None
    q05: float | None = None
    median: float | None = None
    q95: float | None = None
    probabilities: dict[Any, float] | None = None

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return (key for key, value in vars(self).items() if value is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def brief(self) -> str:
        """The mean and sd, or the likeliest labels."""
        return " ± ".join(_cells(self)[:2])


def describe(name: Name, draws: Array, shown: Array, labels: Any) -> dict[str, Statistics]:
    """The statistics of each element where `shown`. `labels` are a finite variable's values."""
    places = np.flatnonzero(shown)
    every = list(itertools.product(*map(range, shown.shape)))
    elements = [every[place] for place in places.tolist()]
    columns = draws.reshape(len(draws), -1).T[places]
    rows: list[list[Any]] = [[None] * 5 for _ in elements]
    if draws.dtype.kind in "biuf":
        rows = _moments_and_quantiles(columns.astype(float)).T.tolist()
    elif labels is None:
        labels = dict.fromkeys(columns.ravel().tolist())
    for row, column in zip(rows, columns, strict=True):
        seen = column.tolist() if labels else []
        row.append({value: seen.count(value) / len(seen) for value in labels} if labels else None)
    return {element_label(name, e): Statistics(*row) for e, row in zip(elements, rows, strict=True)}


@np.errstate(all="ignore")
def _moments_and_quantiles(numbers: Array) -> Array:
    """(5, elements) from (elements, draws), which it overwrites. `np.quantile` is slow to start."""
    count = numbers.shape[1]
    numbers.sort()
    found = np.empty((5, len(numbers)))
    for row, share in enumerate((0.05, 0.5, 0.95), 2):
        place, part = divmod(share * (count - 1), 1)
        below, above = numbers[:, int(place)], numbers[:, int(place) + (part > 0)]
        found[row] = below + part * (above - below)
    found[0] = numbers.sum(1) / count
    numbers -= found[0, :, None]
    found[1] = np.sqrt((numbers * numbers).sum(1) / count)
    return found


class Summary(Mapping[str, Statistics], Displayed):
    """Statistics by element, such as `summary["state[3]"].mean`. It prints as a table."""

    def __init__(
        self, rows: dict[str, Statistics], warnings: tuple[str, ...], kind: str = ""
    ) -> None:
        self._rows = rows
        self.warnings = warnings
        self.kind = kind
        """One line that says whether the draws are exact or learned."""

    def __getitem__(self, name: Name) -> Statistics:
        return self._rows[label(name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Ready for JSON."""
        return {name: json_ready(dict(row)) for name, row in self._rows.items()}

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each element."""
        rows = {name: dict(row) for name, row in self._rows.items()}
        return require("pandas", "pandas").DataFrame.from_dict(rows, orient="index")

    def _card(self, title: str = "") -> Card:
        rows = ([name, *_cells(row)] for name, row in self._rows.items())
        headings = "", "mean", "sd", "5%", "median", "95%"
        return Card(title, headings, rows, len(self), self.warnings, self.kind)

    def __repr__(self) -> str:
        return self._card().text()


def _cells(row: Statistics) -> list[str]:
    if row.probabilities is not None:
        likeliest = sorted(row.probabilities.items(), key=lambda item: -item[1])[:6]
        return [", ".join(f"{value!r}: {p:.3f}" for value, p in likeliest)]
    numbers = np.array([row.mean, row.sd, row.q05, row.median, row.q95], float)
    with np.errstate(all="ignore"):  # enough digits to show the spread of a large mean
        digits = int(np.clip(np.nan_to_num(np.log10(abs(numbers[0]) / numbers[1])) + 3, 4, 12))
    return [f"{x:.{3 if i == 1 else digits}g}" for i, x in enumerate(numbers)]
