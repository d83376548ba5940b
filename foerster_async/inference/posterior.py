"""Draws of everything that was not observed."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from foerster_async.compiler.problem import Problem
from foerster_async.compiler.task import Task
from foerster_async.data.bank import lookup
from foerster_async.data.frames import json_ready, to_pandas
from foerster_async.data.members import Members
from foerster_async.data.ordering import in_given_order
from foerster_async.data.tables import Table
from foerster_async.errors import UnknownNameError, UnsupportedError
from foerster_async.fitted.model import Fitted
from foerster_async.inference import exports
from foerster_async.inference.importing import read_draws
from foerster_async.inference.summary import Statistics, Summary, describe
from foerster_async.model import supports
from foerster_async.model.distributions import Distribution
from foerster_async.model.names import Name, Names, as_name, label
from foerster_async.model.supports import Array
from foerster_async.runtime import jobs
from foerster_async.runtime.display import Card, Displayed

LEARNED, GIVEN, PRIOR = "learned", "given", "prior"
UNCORRECTED = {
    LEARNED: "Learned: the network's own draws, which are approximate.",
    GIVEN: "Given: draws that were made elsewhere.",
    PRIOR: "Not a posterior: draws from the prior, since no better ones were found.",
}
UNTRACKED = "it may depend on earlier steps, which a posterior from fa.track does not hold."
METHODS = {
    "direct": "drawn directly from the joint density",
    "importance": "weighed against the joint density",
    "hmc": "sampled from the joint density by HMC",
    "smc": "sampled from the joint density by SMC",
}


@dataclass(frozen=True, eq=False, repr=False)
class Posterior(Displayed):
    """Draws of everything that was not observed.

    `posterior[name]` is an array in the user's units, with the draws along its first axis and then
    an axis for each plate. A stem stacks its sites. Observed elements repeat their value in every
    draw. Where groups differ in their counts, the array is masked past the end of each.
    Iterating gives the names that were drawn or derived, as far as `targets` shows them.
    """

    model: Fitted | Task
    """What it was inferred with."""
    observation: Table
    """What was observed, as a table of one row."""
    columns: Mapping[Name, Array]
    """Every variable and derived value, shown or not, padded to the shapes of `problem`."""
    targets: tuple[Name, ...] | None = None
    own_warnings: tuple[str, ...] = ()
    own_diagnostics: Mapping[str, Any] = field(default_factory=dict)
    log_marginal: float | None = None
    """The log density of the observation. Only an exact posterior may have it."""
    exact: bool = False
    """Whether the draws were corrected against the joint density, and the diagnostics hold."""
    priors: Mapping[Name, Distribution] = field(default_factory=dict)
    """The priors that replaced the simulator's own, from `infer(priors=)`."""

    @property
    def fitted(self) -> Fitted | None:
        """The trained model, or None if it was inferred from a task alone."""
        return self.model if isinstance(self.model, Fitted) else None

    @functools.cached_property
    def problem(self) -> Problem:
        """The model's variables, with plates as long as the observation's."""
        return self.model.problem.resized(self.observation.lengths)

    @property
    def task(self) -> Task | None:
        """The model's task, at the same lengths. None if the model was loaded without one."""
        task = self.model.task if isinstance(self.model, Fitted) else self.model
        return task and task.resized(self.observation.lengths)

    @functools.cached_property
    def members(self) -> Members:
        """The counts and labels of the observation's plates."""
        return Members(self.problem, self.observation)

    @property
    def labels(self) -> Mapping[Name, list[Any]]:
        """For each `repeat` and `scan`, its members' labels in the order of its axis.

        An inner plate has a list for each outer member. Members with no labels are numbered.
        """
        return self.members.labels

    @classmethod
    async def from_columns(
        cls, fitted: Fitted | Task, draws: object, observed: object, *, nan: str = "error"
    ) -> "Posterior":
        """Draws made elsewhere or kept as a table, for `worlds`, `predictive` and the plots.

        Derived values are computed again. Cancellation propagates.

        Args:
            fitted: The model or the task that the draws are of.
            draws: A DataFrame or a mapping of columns, with a row for each draw. It has every
                variable that `observed` leaves out, under the headings of `to_pandas`.
            observed: The observation, as for `fa.infer`.
            nan: `"missing"` makes NaN in the observation a gap.
        """
        table, columns = await jobs.run(lambda job: read_draws(fitted, draws, observed, nan, job))
        return cls(fitted, table, columns, own_diagnostics={"method": GIVEN})

    def in_given_order(self) -> "Posterior":
        """With trials that were sorted for inference put back as the user gave them."""
        if not self.observation.given_positions:
            return self
        observation, columns = in_given_order(self.problem, self.observation, self.columns)
        return dataclasses.replace(self, observation=observation, columns=columns)

    def __getitem__(self, name: Name) -> Array:
        names = self.problem.names
        name = names.find(as_name(name)) or name
        columns = {site: self._shown(site) for site in names.members(name, "The posterior")}
        return lookup(columns, names, name, "The posterior")

    def _shown(self, name: Name) -> Array:
        if self.targets is not None and name not in self.targets and self._unknown(name).any():
            raise UnknownNameError(f"{name!r} was left out by targets=. Add it there.")
        if name in self.columns:
            return self.members.shown(name, self.columns[name])
        if name in untracked(self):
            raise UnknownNameError(f"The posterior has no value for {name!r}: {UNTRACKED}")
        if name in self.problem.derived and self.fitted:
            self.fitted.require_task(f"The derived value {name!r}")
        if not isinstance(
            getattr(self.problem.schema.get(name), "support", None), supports.Sequence
        ):
            raise UnknownNameError(f"{name!r} is an embedding, which is never drawn.")
        if self._unknown(name).any():
            raise UnknownNameError(
                f"{name!r} is a list that was not observed, and a network never draws one. "
                "fa.predictive simulates it."
            )
        value = self.observation.values[name]
        return self.members.shown(name, np.broadcast_to(value, (self.draws, *value.shape[1:])))

    def __iter__(self) -> Iterator[Name]:
        if self.targets is not None:
            return (name for name in self.targets if name in self.columns)
        hidden = set(self.problem.hidden)  # an exact posterior has those too
        return (name for name in self.columns if name not in hidden and self._unknown(name).any())

    def keys(self) -> list[Name]:
        """The names that iterating gives."""
        return list(self)

    def items(self) -> list[tuple[Name, Array]]:
        """Each of those names with its draws."""
        return [(name, self.members.shown(name, self.columns[name])) for name in self]

    def __contains__(self, name: Name) -> bool:
        names = self.problem.names
        found = names.find(name)
        return found is not None and not set(names.members(found, "")).isdisjoint(self)

    @property
    def draws(self) -> int:
        """The number of draws."""
        return len(next(iter(self.columns.values())))

    def observed(self, name: Name) -> Array:
        """Which elements of a site were observed. One that was given as `fa.between` was not.

        Args:
            name: A site. The result has the shape of one of its draws.
        """
        name = self.problem.names.find(name) or name
        if (present := self.observation.present.get(name)) is None:
            if name not in self.columns:
                return np.array(False)
            present = np.zeros((1, *self.columns[name].shape[1:]), bool)
        return self.members.cut(name, present)[0, ...]

    def _unknown(self, name: Name) -> Array:
        """Which elements of a site exist and were not observed."""
        observed = self.observed(name)
        if len(self.problem.plates_of[name]) < 2 or not observed.ndim:
            return ~observed
        exists = self.members.exists(name)
        return ~observed & exists[..., *[None] * (observed.ndim - exists.ndim)]

    @property
    def warnings(self) -> tuple[str, ...]:
        """What to know before trusting these draws."""
        if self.fitted is None:
            return self.own_warnings
        learned = self.diagnostics["method"] == LEARNED or "learned_trials" in self.diagnostics
        of_network = self.fitted.network_warnings if learned else ()
        return (*self.own_warnings, *of_network, *self.fitted.posterior_warnings)

    @property
    def kind(self) -> str:
        """One line that says what these draws rest on."""
        method = self.diagnostics["method"]
        if self.exact:
            return f"Exact: {METHODS[method]}, with {self.diagnostics['ess']:,.0f} effective draws."
        if (trials := self.diagnostics.get("learned_trials")) and method in METHODS:
            held = f"with {self.diagnostics['ess']:,.0f} effective draws"
            return (
                f"Learned: sampled with one trial's likelihood as learned from {trials:,} "
                f"simulated trials, which is approximate, "
                f"{'and the diagnostics do not hold' if self.diagnostics['failure'] else held}."
            )
        if method in METHODS:
            return f"Not exact: {METHODS[method]}, but the diagnostics do not hold."
        if method == LEARNED and self.fitted and self.fitted.focus:
            return "Learned: from simulations near the observation, and so approximate."
        return UNCORRECTED[method]

    @property
    def diagnostics(self) -> dict[str, Any]:
        """How the draws were made and checked, and how their model was trained and validated."""
        found = {"draws": self.draws, "method": LEARNED, **self.own_diagnostics}
        if unused := self.observation.unused:
            found["unused_columns"] = list(map(label, unused))
        if (fitted := self.fitted) is None:
            return found
        return {
            "backend": type(fitted.backend).__name__,
            "outcome": fitted.outcome,
            "deployment_status": fitted.deployment_status,
            "dropped_simulations": fitted.provenance.dropped.count,
            **found,
        }

    def summary(
        self, names: Names | None = None, *, hdi: float | None = None, mode: bool = False
    ) -> Summary:
        """The mean, sd and quantiles of each element that was not observed.

        Args:
            names: The sites or stems to summarise. By default, all that iterating gives.
            hdi: A probability, such as 0.9. It adds the ends of the shortest interval that holds
                this share of the draws, as `hdi_low` and `hdi_high`.
            mode: Adds the value at which the draws are densest.
        """
        rows: dict[str, Statistics] = {}
        for name in self if names is None else self.problem.names.expand(names, "names"):
            column, unknown = self._shown(name), self._unknown(name)
            # A list is one element.
            unknown = np.asarray(unknown.reshape(*column.shape[1:], -1).any(-1))
            rows |= describe(name, column, unknown, members=self.members, hdi=hdi, mode=mode)
        replaced = ", ".join(map(label, self.priors))
        kind = self.kind + (f" The priors of {replaced} were replaced." if replaced else "")
        return Summary(rows, self.warnings, kind, hdi)

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON: `draws` by name, `exact`, `warnings`, `diagnostics`, `log_marginal`.

        With plates it also has their `labels`. An absent member of a group is None.
        """
        parts = ["exact", "warnings", "diagnostics", "log_marginal"]
        parts += ["labels"] * bool(self.problem.plates)
        return json_ready({"draws": dict(self.items())} | {p: getattr(self, p) for p in parts})

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each draw, and columns such as `subject[level,Ann]`."""
        return to_pandas(dict(self.items()), self.members)

    def to_arviz(
        self,
        dims: Mapping[Name, Sequence[str]] | None = None,
        coords: Mapping[str, Any] | None = None,
    ) -> Any:
        """The draws, stems stacked, and the observed values with NaN at their gaps.

        In a task with targets, data whose gaps were filled in are in `predictions`. `fa.to_arviz`
        adds what ArviZ's predictive plots, `loo` and sensitivity tools need.

        Args:
            dims: For some sites, a name for each axis. A plate's axis has its name by default.
            coords: For some axes, a label for each entry. A plate's has its members' labels.
        """
        export = exports.of_posterior(self, dims, coords, bool(self.problem.targets))
        export.add("observed_data", exports.observed(self, export))
        return export.container()

    def _card(self) -> Card:
        return self.summary()._card(f"Posterior of {self.draws:,} draws")

    def __repr__(self) -> str:
        return self._card().text()


def _is_tracked(posterior: Posterior) -> bool:
    return "readings" in posterior.own_diagnostics


def untracked(posterior: Posterior) -> list[Name]:
    """The derived values in a scan that a posterior from `track` lacks, and cannot compute."""
    if not _is_tracked(posterior):
        return []
    problem = posterior.problem
    lacking = (name for name in problem.derived if name not in posterior.columns)
    return [name for name in lacking if any(plate.ordered for plate in problem.plates_of[name])]


def require_whole_series(posterior: Posterior, action: str) -> None:
    """A posterior from `track` holds one step, which must not pass for a series of one step."""
    if _is_tracked(posterior):
        raise UnsupportedError(
            f"{action} needs the whole series, and a posterior from fa.track holds only its latest "
            "step. Use the posterior that fa.infer gives for all the readings."
        )
