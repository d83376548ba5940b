"""A trained model, and the account of how it came to be."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from foerster_async.compiler.problem import SIZES_KEPT, Problem
from foerster_async.compiler.stored import StoredProgram, restored
from foerster_async.compiler.task import Task
from foerster_async.data.codec import Codec
from foerster_async.data.failures import Dropped, Failures
from foerster_async.errors import InvalidTypeError, UnsupportedError
from foerster_async.fitted.focus import Focus
from foerster_async.fitted.likelihood import LearnedLikelihood
from foerster_async.fitted.novelty.detector import NoveltyDetector
from foerster_async.fitted.state import State, averaged
from foerster_async.model.names import Name
from foerster_async.networks.contract import Backend, Network, Parameters
from foerster_async.runtime.display import Card, Displayed
from foerster_async.runtime.frozen import FrozenDict, fields_of, make_read_only

if TYPE_CHECKING:
    import optax

EXHAUSTED, TIME_LIMIT, PLATEAU, FAILURE = OUTCOMES = (
    "budget-exhausted", "time-limit", "validation-plateau", "numerical-failure"
)  # fmt: skip
MAX_CASES = 1_000_000
"""In one check of the holdout."""
NO_PATIENCE = "There was no holdout to check, so patience= had no effect."


@dataclass(frozen=True)
class Check:
    """The losses at one step. `training` is the mean since the check before."""

    step: int
    seconds: float
    training: float | None
    holdout: float | None


@dataclass(frozen=True)
class MaskLoss:
    loss: float
    cases: int


@dataclass(frozen=True)
class Receipt:
    """The account of training: its `updates`, `seconds`, `selected_step` and `history` of checks.

    `updates` and `seconds` count all runs so far, resumed ones included.
    """

    updates: int = 0
    seconds: float = 0.0
    selected_step: int = 0
    history: tuple[Check, ...] = ()
    losses_by_mask: Mapping[str, MaskLoss] = field(default_factory=dict)
    """The selected state's holdout loss under each kind of mask."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "losses_by_mask", FrozenDict(self.losses_by_mask))


@dataclass(frozen=True)
class Provenance:
    """Enough to make the same training and holdout rows again, or to know them when given."""

    seed: int
    simulations: int | None
    """The size of the bank, or None for a stream."""
    bank: str | None = None
    """The fingerprint of a bank that the user supplied."""
    set_aside: int = 0
    """The number of the bank's last rows that are holdout."""
    holdout_rows: int = 0
    """The number of other holdout rows."""
    holdout_bank: str | None = None
    """The fingerprint of a holdout bank that the user supplied."""
    every: int | None = None
    cases: int | None = None
    """These two are the settings of `Holdout`."""
    failures: Failures = field(default_factory=Failures)
    dropped: Dropped = field(default_factory=Dropped)
    sample_means: tuple[float, ...] = ()
    """Of the first encoded rows: a fingerprint of generated rows that forgives rounding."""
    notes: tuple[str, ...] = ()
    """What the user should know about these rows, however often training is resumed."""
    store_seed: int | None = None
    """The seed of the store that held the rows, which are then those of `simulate`."""
    from_source: bool = False
    """Whether the rows' targets came from an estimated source, and not from the priors."""
    own_optimizer: bool = False
    """Whether the latest run used an optimizer that the user gave."""


@dataclass(frozen=True, repr=False)
class Assessment(Displayed):
    """A validator's verdict. `passed=None` attaches a report and certifies nothing.

    `checks` holds plain data: each check's masks, data, tolerance and result.
    """

    passed: bool | None
    checks: Any = ()

    def __post_init__(self) -> None:
        passed: Any = self.passed
        if getattr(passed, "shape", None) == ():
            passed = passed.item()
        if not isinstance(passed, bool | None):
            raise InvalidTypeError(f"passed must be True, False or None, not {self.passed!r}.")
        object.__setattr__(self, "passed", passed)

    @property
    def contraction(self) -> dict[str, float]:
        """From `calibration`, for each parameter: 1 - posterior variance / prior variance.

        It is that under the first mask, which is usually complete data.
        """
        try:
            results = (check["result"] for check in self.checks)
            first: Any = next((r["contraction"] for r in results if "contraction" in r), {})
            return {str(name): float(value) for name, value in first.items()}
        except (AttributeError, LookupError, TypeError, ValueError):  # a user's own validator
            return {}

    def _caption(self) -> str:
        ordered = sorted(self.contraction.items(), key=lambda item: item[1])
        shown = [f"{name} {value:z.3f}" for name, value in ordered]
        if len(shown) > 12:
            shown[6:-6] = [f"... {len(shown) - 12:,} more"]
        return f"Contraction, least first: {', '.join(shown)}" if shown else ""

    def _failures(self) -> str:
        failed = dict.fromkeys(f"{row[2]} ({row[1]})" for row in self._rows() if not row[-1])
        return f", on {' and '.join(list(failed)[:3])}" if failed else ""

    def _rows(self) -> list[tuple[Any, ...]]:
        """Those of a ready validator, failures first. A user's own may report anything."""
        try:
            rows = [
                (
                    c["check"],
                    c["mask"]["name"],
                    r["subject"],
                    r["statistic"],
                    f"{r['found']:.3g}",
                    f"{r['expected']:.3g}",
                    bool(c["passed"]),
                )
                for c in self.checks
                for r in [c["result"]]
            ]
        except (TypeError, LookupError, ValueError):
            return []
        return sorted(rows, key=lambda row: row[-1])

    def _card(self) -> Card:
        verdict = {True: "Passed", False: "Failed", None: "No verdict"}[self.passed]
        if not (rows := self._rows()):
            return Card(verdict, rows=[[self.checks]])
        headings = "check", "mask", "worst", "statistic", "found", "expected", "passed"
        return Card(verdict, headings, rows, len(rows), caption=self._caption())

    def __repr__(self) -> str:
        return self._card().text()


@dataclass(frozen=True, eq=False, repr=False)
class Fitted(Displayed):
    """A trained model. It is immutable: `resume` and `validate` give a new one."""

    codec: Codec
    backend: Backend
    """The network's settings, with every size chosen."""
    state: State
    """The weights, their running average and the optimizer's state, at the selected step."""
    detector: NoveltyDetector
    """Notices an observation that is unlike the training rows."""
    outcome: str
    """Why training ended: `"budget-exhausted"`, `"time-limit"`, `"validation-plateau"` or
    `"numerical-failure"`."""
    receipt: Receipt
    """The losses, updates and seconds of training."""
    provenance: Provenance
    notes: tuple[str, ...] = ()
    """About the latest run."""
    assessments: tuple[Assessment, ...] = ()
    """One for each validation since it was last trained."""
    task: Task | None = None
    """None for a model that was loaded without one."""
    program: StoredProgram | None = None
    """The batched program that its file held, which stands in for a missing task."""
    program_left_out: bool = False
    """Its file could not hold the batched program."""
    sample_lengths: tuple[int, ...] = ()
    """The lengths of the plates in the rows that `detector` was fitted to, if not the longest."""
    focus: Focus | None = None
    """The rounds and estimators of a model that was trained with `observed=`. It has no weights."""
    likelihood: LearnedLikelihood | None = None
    """Set if `state` is that of one trial's likelihood, which the samplers then use."""
    optimizer: "optax.GradientTransformation | None" = None
    """The one that it was trained with, if the user gave one. Files and pickles leave it out."""
    original: "Fitted | None" = None
    """The model that this one is a `resized` view of."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "state", FrozenDict(self.state))
        for arrays in self.state, fields_of(self.codec.scaling), fields_of(self.detector):
            make_read_only(array for array in arrays.values() if isinstance(array, np.ndarray))

    @property
    def problem(self) -> Problem:
        return self.codec.slots.problem

    def resized(self, lengths: Mapping[Name, int]) -> "Fitted":
        """The same model, with room for other numbers of members in its plates.

        Args:
            lengths: The number of members, by the name of a `repeat` or a `scan`.
        """
        if self.original is not None:
            return self.original.resized(_lengths(self.problem) | dict(lengths))
        problem = self.problem.resized(lengths)
        return self if problem is self.problem else self._views(tuple(_lengths(problem).items()))

    @functools.cached_property
    def _views(self) -> Callable[[tuple[tuple[Name, int], ...]], "Fitted"]:
        @functools.lru_cache(SIZES_KEPT)
        def view(items: tuple[tuple[Name, int], ...]) -> Fitted:
            lengths = dict(items)
            task = self.task and self.task.resized(lengths)
            return replace(self, codec=self.codec.resized(lengths), task=task, original=self)

        return view

    @property
    def deployment_status(self) -> str:
        """`"unvalidated"`, `"validation-passed"` or `"validation-failed"`, by the last verdict."""
        verdicts = [a.passed for a in self.assessments if a.passed is not None]
        if not verdicts:
            return "unvalidated"
        return "validation-passed" if verdicts[-1] else "validation-failed"

    @property
    def assessment(self) -> Assessment | None:
        """The latest assessment, if any."""
        return self.assessments[-1] if self.assessments else None

    @property
    def warnings(self) -> tuple[str, ...]:
        """What to know about its rows, its training and its validation."""
        return (*self.provenance.notes, *self.notes, *self.posterior_warnings)

    @property
    def network_warnings(self) -> tuple[str, ...]:
        """Those of `warnings` that say that the network is undertrained."""
        return tuple(note for note in self.notes if note != NO_PATIENCE)

    @functools.cached_property
    def posterior_warnings(self) -> tuple[str, ...]:
        """Those that every posterior repeats."""
        which = "its" if self.deployment_status == "validation-failed" else "an earlier"
        failed = [assessment for assessment in self.assessments if assessment.passed is False]
        verdict = [
            f"This model failed {which} validation{last._failures()}: see fitted.assessments."
            for last in failed[-1:]
        ]
        return (*self.provenance.dropped.warnings, *verdict)

    @functools.cached_property
    def network(self) -> Network:
        if self.original is not None:
            return self.original.network.resized(self.codec.layout)
        return self.backend.build(self.codec.layout)

    @functools.cached_property
    def sample(self) -> "Fitted":
        """The model at `sample_lengths`."""
        names = [plate.name for plate in self.problem.plates]
        return (self.original or self).resized(dict(zip(names, self.sample_lengths, strict=False)))

    @property
    def parameters(self) -> Parameters:
        """The weights that inference uses: read-only arrays, in a new dictionary each time."""
        return dict(self._averaged)

    @functools.cached_property
    def _averaged(self) -> Parameters:
        if self.original is not None:
            return self.original._averaged
        parameters = averaged(self.state)
        make_read_only(parameters.values())
        return parameters

    @functools.cached_property
    def runnable(self) -> Task | None:
        """Its task, or else one that has only the stored program."""
        if self.task or self.program is None:
            return self.task
        if self.original is not None and (task := self.original.runnable):
            return task.resized(_lengths(self.problem))
        return restored(self.program, self.problem)

    def require_task(self, action: str) -> Task:
        if self.task is None:
            raise UnsupportedError(
                f"{action} needs the simulator, which a saved model does not hold. Compile it, and "
                "load the model with fa.load(path, task=task)."
            )
        return self.task

    def require_priors(self, action: str, repair: str) -> None:
        if self.provenance.from_source:
            raise UnsupportedError(
                f"{action} would use the simulator's priors, and this model's prior is an "
                f"estimated source. {repair}"
            )

    def __getstate__(self) -> dict[str, Any]:
        """Copies and pickles leave the compiled code behind."""
        return fields_of(self) | {"optimizer": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @property
    def _work(self) -> str:
        if self.focus is None:
            return f"{self.receipt.updates:,} updates"
        return f"{max(len(each.rounds) for _, each in self.focus.observations)} rounds"

    def _card(self) -> Card:
        rows, receipt = self.provenance.simulations, self.receipt
        facts = {
            "backend": self.backend,
            "simulations": "streamed" if rows is None else f"{rows:,}",
            "training": f"{self._work} in {receipt.seconds:.0f} s",
            "outcome": self.outcome,
            "status": self.deployment_status,
        }
        title = f"Fitted model of {len(self.problem.schema):,} variables"
        return Card(title, rows=facts.items(), warnings=self.warnings)

    def __repr__(self) -> str:
        return (
            f"<Fitted {type(self.backend).__name__} for {len(self.problem.schema):,} variables: "
            f"{self.outcome} after {self._work}, {self.deployment_status}>"
        )


def _lengths(problem: Problem) -> dict[Name, int]:
    return {plate.name: plate.most for plate in problem.plates}
