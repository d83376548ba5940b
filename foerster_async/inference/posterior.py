"""Draws of everything that was not observed."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from foerster_async.compiler.problem import Problem
from foerster_async.compiler.task import Task
from foerster_async.data.bank import by_stem, lookup
from foerster_async.data.frames import json_ready, to_pandas
from foerster_async.data.tables import Table
from foerster_async.errors import UnknownNameError
from foerster_async.fitted.model import Fitted
from foerster_async.inference import exports
from foerster_async.inference.importing import read_draws
from foerster_async.inference.summary import Statistics, Summary, describe
from foerster_async.model.names import Name, Names
from foerster_async.model.supports import Array, Finite
from foerster_async.parsing.containers import without_labels
from foerster_async.runtime import jobs
from foerster_async.runtime.display import Card, Displayed

LEARNED, GIVEN, PRIOR = "learned", "given", "prior"
UNCORRECTED = {
    LEARNED: "Learned: the network's own draws, which are approximate.",
    GIVEN: "Given: draws that were made elsewhere.",
    PRIOR: "Not a posterior: draws from the prior, since no better ones were found.",
}
METHODS = {
    "direct": "drawn directly from the joint density",
    "importance": "weighed against the joint density",
    "hmc": "sampled from the joint density by HMC",
    "smc": "sampled from the joint density by SMC",
}


@dataclass(frozen=True, eq=False, repr=False)
class Posterior(Displayed):
    """`posterior[name]` is an array, draws first, in the user's units. A stem stacks its sites.

    Observed elements repeat their value in every draw. Iterating gives the names that were drawn
    or derived, as far as `targets` shows them.
    """

    model: Fitted | Task
    """What it was inferred with."""
    observation: Table
    """What was observed, as a table of one row."""
    columns: Mapping[Name, Array]
    """Every variable and derived value, shown or not, with room for a `repeat`'s most trials."""
    targets: tuple[Name, ...] | None = None
    own_warnings: tuple[str, ...] = ()
    own_diagnostics: Mapping[str, Any] = field(default_factory=dict)
    log_marginal: float | None = None
    """The log density of the observation. Only an exact posterior may have it."""
    exact: bool = False
    """Whether the draws were corrected against the joint density, and the diagnostics hold."""

    @property
    def fitted(self) -> Fitted | None:
        """The trained model, or None if it was inferred from a task alone."""
        return self.model if isinstance(self.model, Fitted) else None

    @property
    def problem(self) -> Problem:
        return self.model.problem

    @property
    def task(self) -> Task | None:
        """None if its model was loaded without one."""
        return self.model.task if isinstance(self.model, Fitted) else self.model

    @classmethod
    async def from_columns(
        cls, fitted: Fitted | Task, draws: Any, observed: Any, *, nan: str = "error"
    ) -> "Posterior":
        """Draws made elsewhere or kept as a table, for `worlds`, `predictive` and the plots.

        `draws` is a DataFrame or a mapping of columns, with all that `observed` leaves out. Derived
        values are computed again. Cancellation propagates.
        """
        table, columns = await jobs.run(lambda job: read_draws(fitted, draws, observed, nan, job))
        return cls(fitted, table, columns, own_diagnostics={"method": GIVEN})

    def __getitem__(self, name: Name) -> Array:
        problem = self.problem
        for member in problem.names.members(name, "The posterior"):
            if (
                self.targets is not None
                and member not in self.targets
                and not self.observed(member).all()
            ):
                raise UnknownNameError(f"{member!r} was left out by targets=. Add it there.")
            if member not in self.columns:
                if member in problem.derived and self.fitted:
                    self.fitted.require_task(f"The derived value {member!r}")
                raise UnknownNameError(f"{member!r} is an embedding, which is never drawn.")
        return lookup(self._trimmed, problem.names, name, "The posterior")

    def __iter__(self) -> Iterator[Name]:
        if self.targets is not None:
            return (name for name in self.targets if name in self.columns)
        hidden = set(self.problem.hidden)  # an exact posterior has those too
        return (n for n in self.columns if n not in hidden and not self.observed(n).all())

    def keys(self) -> list[Name]:
        """The names that iterating gives."""
        return list(self)

    def items(self) -> list[tuple[Name, Array]]:
        """Each of those names with its draws."""
        return [(name, self._trimmed[name]) for name in self]

    def __contains__(self, name: Name) -> bool:
        names = self.problem.names
        return name in names and not set(names.members(name, "")).isdisjoint(self)

    @property
    def draws(self) -> int:
        """The number of draws."""
        return len(next(iter(self.columns.values())))

    def observed(self, name: Name) -> Array:
        """Which elements of a site were observed."""
        present = self.observation.present.get(name)
        shape = self.columns[name].shape[1:] if name in self.columns else ()
        return self.without_absent(
            name, np.zeros((1, *shape), bool) if present is None else present
        )[0, ...]

    def without_absent(self, name: Name, column: Array) -> Array:
        """A site's draws, less the trials that the observation does not have."""
        trials = next(iter(self.problem.plates_of[name]), None)
        return column if trials is None else column[:, : self.observation.trial_counts(trials)[0]]

    @functools.cached_property
    def _trimmed(self) -> Mapping[Name, Array]:
        return {name: self.without_absent(name, column) for name, column in self.columns.items()}

    @property
    def warnings(self) -> tuple[str, ...]:
        """What to know before trusting these draws."""
        if self.fitted is None:
            return self.own_warnings
        of_network = self.fitted.network_warnings if self.diagnostics["method"] == LEARNED else ()
        return (*self.own_warnings, *of_network, *self.fitted.posterior_warnings)

    @property
    def kind(self) -> str:
        """One line that says what these draws rest on."""
        method = self.diagnostics["method"]
        if self.exact:
            return f"Exact: {METHODS[method]}, with {self.diagnostics['ess']:,.0f} effective draws."
        if method in METHODS:
            return f"Not exact: {METHODS[method]}, but the diagnostics do not hold."
        return UNCORRECTED[method]

    @property
    def diagnostics(self) -> dict[str, Any]:
        """How the draws were made and checked, and how their model was trained and validated."""
        found = {"draws": self.draws, "method": LEARNED, **self.own_diagnostics}
        if (fitted := self.fitted) is None:
            return found
        return {
            "backend": type(fitted.backend).__name__,
            "outcome": fitted.outcome,
            "deployment_status": fitted.deployment_status,
            "dropped_simulations": fitted.provenance.dropped.count,
            **found,
        }

    def summary(self, names: Names | None = None) -> Summary:
        """Mean, sd and quantiles of each element that was not observed, or only of `names`."""
        rows: dict[str, Statistics] = {}
        for name in self if names is None else self.problem.names.expand(names, "names"):
            column = self[name]
            support = getattr(self.problem.schema.get(name), "support", None)
            labels = support.values if isinstance(support, Finite) else None
            rows |= describe(name, column, ~self.observed(name), labels)
        return Summary(rows, self.warnings, self.kind)

    def to_dict(self) -> dict[str, Any]:
        """For JSON: `draws` by name, `exact`, `warnings`, `diagnostics` and `log_marginal`."""
        parts = "exact", "warnings", "diagnostics", "log_marginal"
        return json_ready({"draws": dict(self.items())} | {p: getattr(self, p) for p in parts})

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each draw, and columns such as `state[3]`."""
        return to_pandas(dict(self.items()))

    def to_arviz(
        self,
        dims: Mapping[Name, Sequence[str]] | None = None,
        coords: Mapping[str, Any] | None = None,
    ) -> Any:
        """The draws, stems stacked, and the observed values with NaN at their gaps.

        In a task with targets, data whose gaps were filled in are in `predictions`.
        An axis is named for its `repeat` or its site, unless `dims` names a site's axes. `coords`
        labels the entries of an axis.
        """
        names = self.problem.names
        seen = {
            name: self.without_absent(
                name, without_labels(np.ma.masked_array(values, ~self.observation.present[name]))
            )
            for name, values in self.observation.values.items()
        }
        observed = exports.observed_data(self.problem, seen)
        drawn = by_stem(self._trimmed, self, names)
        filled = {n: drawn.pop(n) for n in observed if n in drawn and self.problem.targets}
        groups = {"posterior": drawn, "predictions": filled}
        return exports.to_arviz(self.problem, groups, observed, dims or {}, coords or {})

    def _card(self) -> Card:
        return self.summary()._card(f"Posterior of {self.draws:,} draws")

    def __repr__(self) -> str:
        return self._card().text()
