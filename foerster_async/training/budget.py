"""What the user says about how long to train, and on what to pick the result."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from foerster_async.data.bank import Bank
from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.fitted.model import MAX_CASES
from foerster_async.runtime.arguments import instance, positive_number, whole_number

MAX_UPDATES = 2**31 - 1


def _count(owner: object, name: str, high: int = MAX_UPDATES) -> None:
    if (value := getattr(owner, name)) is not None:
        object.__setattr__(owner, name, whole_number(name, value, low=1, high=high))


@dataclass(frozen=True)
class Stage:
    """A part of training at one learning rate.

    Args:
        updates: The number of gradient updates.
        rate: Their learning rate.
    """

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

    Without `updates`, `seconds` or `stages`, it makes the backend's usual number of updates, or
    fewer where those would take long.

    Args:
        updates: The number of gradient updates, within which the learning rate anneals.
        seconds: The time, within which the rate anneals too. It covers preparation, updates and
            checks, but not collecting a bank beforehand.
        stages: A list of `Stage`, which sets the learning rates in place of annealing.
        patience: How many holdout checks in a row may fail to improve. Left out, training on a bank
            stops once it overfits, unless `updates` or `stages` are given.
        min_delta: By how much the holdout loss must fall to count as an improvement.
        restore_best: Whether to keep the state with the best holdout loss, and not the last.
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

    Args:
        simulations: A count of extra rows, a `Bank`, or 0 for no holdout.
        every: The number of updates between checks.
        cases: The number of pairs of a row and a mask in each check.
        fraction: In place of `simulations`, set aside this last part of the training bank.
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
