"""What `fa.compare` gives."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from foerster_async.data.frames import json_ready
from foerster_async.runtime.display import Card, Displayed
from foerster_async.runtime.extras import require

_COLUMNS = "probability", "prior", "log_bayes_factor", "log_evidence", "error", "exact", "misfit"


@dataclass(frozen=True, repr=False)
class Comparison(Displayed):
    """How well each model explains one observation. Each mapping is by the models' names."""

    probability: Mapping[str, float]
    """That the model made the data, if one of these did."""
    prior: Mapping[str, float]
    """The same before the data were seen."""
    log_bayes_factor: Mapping[str, float]
    """The log evidence less that of the model with most."""
    log_evidence: Mapping[str, float | None]
    """The log density of the data given the known inputs. None if no model has a density."""
    error: Mapping[str, float]
    """The standard error of `log_evidence`, or where that is None of `log_bayes_factor`."""
    exact: Mapping[str, bool]
    """Whether the model's figures come from its density, and not from simulations."""
    misfit: Mapping[str, str | None]
    """What in the data the model all but never makes, or None if nothing was found."""
    warnings: tuple[str, ...] = ()
    """What to know before trusting the probabilities."""

    @property
    def best(self) -> str:
        """The name of the most probable model."""
        return max(self.probability, key=self.probability.__getitem__)

    def summary(self) -> str:
        """The table as text, with the most probable model first."""
        return self._card().text()

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON: each of the mappings, and `warnings`. Infinity becomes None."""
        return json_ready({name: getattr(self, name) for name in (*_COLUMNS, "warnings")})

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each model, the most probable first."""
        columns = {name: dict(getattr(self, name)) for name in _COLUMNS}
        frame = require("pandas", "pandas").DataFrame(columns).rename_axis("model")
        return frame.iloc[[list(self.probability).index(name) for name in self.ranking]]

    @property
    def ranking(self) -> list[str]:
        """The models' names, the most probable first."""
        return sorted(
            self.probability, key=lambda n: (-self.probability[n], -self.log_bayes_factor[n])
        )

    def _card(self) -> Card:
        rows = [
            (
                name,
                f"{self.probability[name]:.3g}",
                _decimals(self.log_bayes_factor[name]),
                _decimals(self.log_evidence[name]),
                f"{self.error[name]:.2g}",
                self.misfit[name] or "",
            )
            for name in self.ranking
        ]
        headings = "model", "probability", "log Bayes factor", "log evidence", "error", "misfit"
        simulated = ", ".join(str(name) for name, exact in self.exact.items() if not exact)
        kind = (
            f"Learned from summaries of simulations, and so approximate: {simulated}."
            if simulated
            else "Exact: from the joint density of each model."
        )
        title = "Comparison of models"
        return Card(title, headings, rows, len(rows), self.warnings, kind)

    def __repr__(self) -> str:
        return self.summary()


def _decimals(number: float | None) -> str:
    if number is None:
        return ""
    return f"{number:z.2f}" if math.isinf(number) or abs(number) < 1e9 else f"{number:.3g}"
