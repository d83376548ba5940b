"""Summaries of draws, as data and as a table."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.data.frames import element_headings, json_ready
from foerster_async.data.members import Members
from foerster_async.errors import InvalidValueError, UnknownNameError
from foerster_async.inference.statistics import statistics
from foerster_async.model.names import Name, label, suggest
from foerster_async.model.supports import Array, Circular, Finite
from foerster_async.runtime.display import Card, Displayed
from foerster_async.runtime.extras import require


@dataclass(frozen=True)
class Statistics(Mapping[str, Any]):
    """The statistics of one element. Labels and bools have `probabilities`.

    Those of an angle are circular, and the ends of its intervals may lie beyond ±π. Those of a
    `Sequence` are of its length.
    """

    mean: float | None = None
    sd: float | None = None
    q05: float | None = None
    median: float | None = None
    q95: float | None = None
    probabilities: dict[Any, float] | None = None
    hdi_low: float | None = None
    """With `hdi_high`, the shortest interval that holds the share of draws that was asked for."""
    hdi_high: float | None = None
    mode: Any = None
    """Where the draws are densest, if that was asked for."""

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return (key for key, value in vars(self).items() if value is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def brief(self) -> str:
        """The mean and sd, or the likeliest labels."""
        return " ± ".join(_cells(self)[:2])


def describe(
    name: Name,
    draws: Array,
    shown: Array,
    labels: Sequence[Any] | None = None,
    *,
    members: Members | None = None,
    hdi: float | None = None,
    mode: bool = False,
) -> dict[str, Statistics]:
    """The statistics of each element where `shown`, by its heading.

    `labels` are the values whose probabilities are given, by default those of a finite variable.
    """
    if hdi is not None and not (isinstance(hdi, float | np.floating) and 0 < hdi < 1):
        raise InvalidValueError(f"hdi must be a probability such as 0.9, not {hdi!r}.")
    variable = members.problem.schema.get(name) if members else None
    support = variable.support if variable else None
    headings = {
        h: at for h, at in element_headings(name, shown.shape, members).items() if shown[at]
    }
    places = np.arange(shown.size).reshape(shown.shape)
    columns = (
        np.ma.getdata(draws).reshape(len(draws), -1).T[[places[at] for at in headings.values()]]
    )
    if columns.dtype == object and columns.size and isinstance(columns.flat[0], np.ndarray):
        columns = np.vectorize(len)(columns)
    fields: dict[str, list[Any]] = {}
    if columns.dtype.kind in "biuf":
        found = statistics(columns, isinstance(support, Circular), hdi, mode)
        fields = {field: values.tolist() for field, values in found.items()}
    if labels is None and isinstance(support, Finite):
        labels = support.values
    elif labels is None and not fields:
        labels = list(dict.fromkeys(columns.ravel().tolist()))
    if labels:
        tallies = [collections.Counter(column.tolist()) for column in columns]
        fields["probabilities"] = [{v: tally[v] / len(draws) for v in labels} for tally in tallies]
        fields |= {"mode": [tally.most_common(1)[0][0] for tally in tallies]} if mode else {}
    return {
        heading: Statistics(**{field: values[row] for field, values in fields.items()})
        for row, heading in enumerate(headings)
    }


class Summary(Mapping[str, Statistics], Displayed):
    """Statistics by element, such as `summary["state[3]"].mean`. It prints as a table."""

    def __init__(
        self,
        rows: dict[str, Statistics],
        warnings: tuple[str, ...],
        kind: str = "",
        hdi: float | None = None,
    ) -> None:
        self._rows = rows
        self._hdi = hdi
        self.warnings = warnings
        self.kind = kind
        """One line that says whether the draws are exact or learned."""

    def __getitem__(self, name: Name) -> Statistics:
        if (heading := label(name)) not in self._rows:
            raise UnknownNameError(
                f"The summary has no row {heading!r}. {suggest(heading, self._rows)}"
            )
        return self._rows[heading]

    def __contains__(self, name: Any) -> bool:
        return label(name) in self._rows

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
        headings = ["", "mean", "sd", "5%", "median", "95%"]
        numeric = next((row for row in self._rows.values() if not row.probabilities), Statistics())
        if numeric.hdi_low is not None:
            share = f"{100 * self._hdi:g}% " if self._hdi else ""
            headings += [f"{share}HDI from", "to"]
        headings += ["mode"] * (numeric.mode is not None)
        return Card(title, headings, rows, len(self), self.warnings, self.kind)

    def __repr__(self) -> str:
        return self._card().text()


def _cells(row: Statistics) -> list[str]:
    if row.probabilities is not None:
        likeliest = sorted(row.probabilities.items(), key=lambda item: -item[1])[:6]
        return [", ".join(f"{value!r}: {p:.3f}" for value, p in likeliest)]
    numbers = np.array(list(row.values()), float)
    with np.errstate(all="ignore"):  # enough digits to show the spread of a large mean
        digits = int(np.clip(np.nan_to_num(np.log10(abs(numbers[0]) / numbers[1])) + 3, 4, 12))
    return [f"{x:.{3 if i == 1 else digits}g}" for i, x in enumerate(numbers)]
