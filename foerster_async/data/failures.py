"""What to do about rows that fail, and the record of those that were dropped."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from foerster_async.model.names import Name
from foerster_async.runtime.arguments import positive_number, whole_number

KEPT_EXAMPLES = 1000


@dataclass(frozen=True)
class Failures:
    """What to do about a row that raises, takes over `timeout` seconds or leaves its support.

    By default it is an error.

    Args:
        retries: How often to run the row again first, on the same noise.
        timeout: The most seconds that one row may take. By default there is no limit.
        drop: Leave out a row that still fails. Everything that is learned is then conditional on
            the simulator succeeding.
    """

    retries: int = 0
    timeout: float | None = None
    drop: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "retries", whole_number("retries", self.retries))
        object.__setattr__(self, "drop", bool(self.drop))
        if self.timeout is not None:
            object.__setattr__(self, "timeout", positive_number("timeout", self.timeout))


@dataclass(frozen=True)
class FailedRow:
    """One dropped row: its number, and why it failed."""

    row: int
    reason: str
    values: Mapping[Name, Any] = field(default_factory=dict)
    """The scalar sites that it had drawn."""


@dataclass(frozen=True)
class Dropped:
    """How many of the attempted rows were dropped, and the first thousand of them."""

    count: int = 0
    attempted: int = 0
    examples: tuple[FailedRow, ...] = ()

    def __add__(self, later: "Dropped") -> "Dropped":
        examples = (self.examples + later.examples)[:KEPT_EXAMPLES]
        return Dropped(self.count + later.count, self.attempted + later.attempted, examples)

    @property
    def warnings(self) -> tuple[str, ...]:
        """What dropping means for the results; empty if no row was dropped."""
        if not self.count:
            return ()
        return (
            f"{self.count:,} of {self.attempted:,} simulations ({self.count / self.attempted:.0%}) "
            "failed and were dropped, so every result is conditional on the simulator succeeding. "
            f"The first: {self.examples[0].reason}",
        )
