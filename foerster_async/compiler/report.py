"""What the compiler tells the user about their simulator."""

from dataclasses import dataclass

from foerster_async.runtime.display import printable


@dataclass(frozen=True)
class Note:
    """One loss of speed or of sparsity."""

    reason: str
    file: str
    line: int
    repair: str

    def __str__(self) -> str:
        return printable(f"{self.file}:{self.line}: {self.reason} {self.repair}")


@dataclass(frozen=True)
class Compilation:
    """How a simulator will run, and why."""

    vectorized: bool
    """Rows come from a batched program. Otherwise the simulator runs once for each."""
    dense: bool
    """From some site on, each is taken to depend on all before it."""
    awaits: bool = False
    """Rows wait for something outside, so they run on the caller's event loop."""
    unseeded: bool = False
    """The simulator draws from a source that `seed=` does not control."""
    notes: tuple[Note, ...] = ()

    def __str__(self) -> str:
        speed = "batched" if self.vectorized else "row by row"
        graph = "dense" if self.dense else "exact"
        return "\n".join([f"Runs {speed}; the graph is {graph}.", *map(str, self.notes)])
