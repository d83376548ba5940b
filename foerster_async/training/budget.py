"""What the user says about how long to train, and on what to pick the result."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from foerster_async.data.bank import Bank
from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.fitted.model import MAX_CASES
from foerster_async.runtime.arguments import instance, positive_number, whole_number

MAX_UPDATES = 2**31 - 1


def _count(owner: Any, name: str, high: int = MAX_UPDATES) -> None:
    if (value := getattr(owner, name)) is not None:
        object.__setattr__(owner, name, whole_number(name, value, low=1, high=high))


@dataclass(frozen=True)
class Stage:
    """So many updates at one learning rate."""

    updates: int
    rate: float

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "updates", whole_number("updates", self.updates, low=1, high=MAX_UPDATES)
        )
        object.__setattr__(self, "rate", positive_number("rate", self.rate))


@dataclass(frozen=True)
class Budget:
    """Training stops at the first limit that it meets.

    `seconds` covers preparation, checks and updates, but not collecting a bank beforehand. The
    rate anneals within `updates` or `seconds`, unless `stages` set it. `patience` is the number of
    holdout checks in a row that may fail to improve by `min_delta`; left out, a finite bank is
    watched for overfitting unless `updates` or `stages` are given. `restore_best` selects the state
    with the best holdout loss, with its optimizer state and step. Without `updates`, `seconds` or
    `stages`, training takes the backend's usual updates, or fewer where those would take long.
    """

    updates: int | None = None
    seconds: float | None = None
    stages: Sequence[Stage] = ()
    patience: int | None = None
    min_delta: float = 0.0
    restore_best: bool = True

    def __post_init__(self) -> None:
        _count(self, "updates")
        _count(self, "patience")
        if self.seconds is not None:
            object.__setattr__(self, "seconds", positive_number("seconds", self.seconds))
        if self.restore_best not in (True, False):
            raise InvalidTypeError(
                f"restore_best must be True or False, not {self.restore_best!r}."
            )
        if self.min_delta != 0:
            positive_number("min_delta", self.min_delta)
        given = self.stages if isinstance(self.stages, Iterable) else [self.stages]
        stages = tuple(instance("Each stage", s, Stage, "fa.Stage(updates, rate)") for s in given)
        object.__setattr__(self, "stages", stages)


@dataclass(frozen=True)
class Holdout:
    """The rows that pick the state to keep. Their noise and masks are fixed.

    `simulations` is a count of extra rows, a `Bank`, or 0 for none. `fraction` instead sets aside
    the last part of the training bank. `every` is the number of updates between checks, and `cases`
    the number of (row, mask) pairs in each.
    """

    simulations: int | Bank | None = None
    every: int | None = None
    cases: int | None = None
    fraction: float | None = None

    def __post_init__(self) -> None:
        _count(self, "every")
        _count(self, "cases", MAX_CASES)
        if self.simulations is not None and not isinstance(self.simulations, Bank):
            object.__setattr__(self, "simulations", whole_number("simulations", self.simulations))
        if self.fraction is not None:
            if self.simulations is not None:
                raise InvalidValueError("Give Holdout either simulations or fraction, not both.")
            if positive_number("fraction", self.fraction) >= 1:
                raise InvalidValueError(f"fraction must be below 1, not {self.fraction}.")
