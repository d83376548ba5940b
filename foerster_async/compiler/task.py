"""A simulator together with all that the compiler learned about it."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from foerster_async.compiler.graph import Edges
from foerster_async.compiler.identity import rows
from foerster_async.compiler.identity.record import Identified
from foerster_async.compiler.interpreter import Site, axes_in, laid_out
from foerster_async.compiler.plan import Plan
from foerster_async.compiler.problem import SIZES_KEPT, Problem, Variable, changed_axes
from foerster_async.compiler.program import Program
from foerster_async.compiler.report import Compilation
from foerster_async.errors import InvalidValueError
from foerster_async.model.axes import Axis
from foerster_async.model.distributions import Distribution
from foerster_async.model.names import Name, label
from foerster_async.runtime.display import Card, Displayed
from foerster_async.runtime.jobs import Job

MAX_ROW = 20_000_000
"""The numbers in the plates of one row."""


@contextlib.contextmanager
def running_simulator(job: Job | None) -> Iterator[None]:
    """Under the caller's settings, and open to cancellation. A blocking call has no job."""
    with contextlib.ExitStack() as stack:
        if job is not None:
            stack.enter_context(job.settings.applied())
            stack.enter_context(job.interruptible())
        yield


@dataclass(frozen=True)
class Boundary:
    """How to call a simulator that the compiler does not look into."""

    project: Callable[[Any], Any] | None
    simulate_observed: bool
    batched: bool
    model: Callable[..., Any] | None = None
    """The generator of effects that counterfactuals replay."""
    abduct: Callable[..., Any] | None = None
    reconstruct: Callable[..., Any] | None = None
    priors: Mapping[Name, Distribution] = field(default_factory=dict)
    """The distribution that the simulator draws each of these parameters from."""

    def __getstate__(self) -> dict[str, Any]:
        """Workers only simulate, and an adapter may hold what cannot be sent."""
        return {**vars(self), "model": None, "abduct": None, "reconstruct": None}


@dataclass(frozen=True, eq=False, repr=False)
class Task(Displayed):
    """What `compile` and `boundary` give, and all else takes."""

    problem: Problem
    parents: Mapping[Name, frozenset[Name]]
    """For each variable, those that it depends on directly."""
    compilation: Compilation
    """How the simulator runs, and what would make it faster."""
    simulator: Callable[..., Any] | None
    sites: Mapping[Name, Site]
    """Every site in program order, hidden and derived ones included."""
    args: tuple[Any, ...] = ()
    observed: Mapping[Name, Any] = field(default_factory=dict)
    """The values written into `observe`."""
    causal: bool = False
    program: Program | None = None
    renames: Mapping[Name, Name] = field(default_factory=dict)
    needs_loop: bool = False
    """The simulator has an `await`, whether or not it was seen to wait."""
    boundary: Boundary | None = None
    unseen_from: int = 0
    """The index of the first site that randomness from outside the sites may reach."""

    @property
    def schema(self) -> Mapping[Name, Variable]:
        """Each variable that is learned, with its support and shape."""
        return self.problem.schema

    @property
    def fingerprint(self) -> str:
        """A digest of the program, or else of all that the simulator reaches, and the options."""
        return self.problem.fingerprint

    @property
    def targets(self) -> tuple[Name, ...]:
        """The variables that are never observed."""
        return self.problem.targets

    @property
    def known_inputs(self) -> tuple[Name, ...]:
        """The variables that are always observed."""
        return self.problem.known_inputs

    @functools.cached_property
    def attention_edges(self) -> Set[tuple[Name, Name]]:
        """Parent and child both ways, co-parents both ways, and each variable with itself."""
        return Edges(list(self.schema), self.problem.structure.cliques)

    @functools.cached_property
    def ordered_sites(self) -> Sequence[Site]:
        return list(self.sites.values())

    @property
    def noise_width(self) -> int:
        """The number of standard normal draws behind one row. Refuses a row too large to make."""
        if (size := self._row_size) > MAX_ROW:
            counts = ", ".join(f"{axis.most:,} of {name!r}" for name, axis in self.axes.items())
            raise InvalidValueError(
                f"With {counts}, a row has {size:,} numbers, and the limit is {MAX_ROW:,}. Lower "
                "the highest count=, or simulate task.resized({name: count})."
            )
        return self.ordered_sites[-1].noise_stop

    @functools.cached_property
    def _row_size(self) -> int:
        return sum(math.prod(site.shape) for site in self.sites.values() if site.plates)

    @functools.cached_property
    def axes(self) -> Mapping[Name, Axis]:
        """Every plate by its name, those with only hidden sites included."""
        return axes_in(self.sites.values())

    def resized(self, lengths: Mapping[Name, int]) -> "Task":
        """The same model with other counts, which runs at a cost that follows them.

        Args:
            lengths: For some plates, by name, the number of members that each row is to have.
        """
        changed = changed_axes(self.axes.values(), lengths)
        return self._resized(changed) if changed else self

    @functools.cached_property
    def _resized(self) -> Callable[[tuple[Axis, ...]], "Task"]:
        return functools.lru_cache(SIZES_KEPT)(self._with_axes)

    def _with_axes(self, changed: tuple[Axis, ...]) -> "Task":
        axes = {axis.name: axis for axis in changed}
        return dataclasses.replace(
            self,
            problem=self.problem.resized({axis.name: axis.most for axis in changed}),
            sites={site.name: site for site in laid_out(self.sites.values(), axes)},
            program=self.program and self.program.resized(axes),
        )

    def plan(self, wanted: Sequence[Name] | None = None, given: Sequence[Name] = ()) -> Plan | None:
        """The batched program for `wanted` (by default all sites), if there is one."""
        if self.program is None or (wanted is None and not self.compilation.vectorized):
            return None
        names = self.sites if wanted is None else wanted
        indices = (frozenset(self.sites[name].index for name in part) for part in (names, given))
        return self.program.plan(*indices)

    def difference(self, stored: Identified, job: Job | None = None) -> str | None:
        """`Problem.difference`, with the kept rows too. It may run the simulator, and block."""
        own, other = self.problem.identity, stored.identity
        cause = self.problem.difference(stored)
        if cause or own is None or other is None or own is other or own.has_program_of(other):
            return cause
        with running_simulator(job):
            return rows.difference(other.rows, own.rows, self.simulator, self.args, self.sites)

    def __getstate__(self) -> dict[str, Any]:
        """Workers run the plain generator, so the program stays behind."""
        own = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return own | {"program": None}

    def _card(self) -> Card:
        roles = dict.fromkeys(self.targets, "target") | dict.fromkeys(self.known_inputs, "known")
        roles |= dict.fromkeys(self.problem.given, "given")

        def parents(name: Name) -> str:
            labels = sorted(map(label, self.parents[name]))
            return ", ".join(labels[:6]) + f" and {len(labels) - 6:,} more" * (len(labels) > 6)

        lines = (
            (
                label(name),
                variable.support.describe(),
                variable.shape,
                roles.get(name, ""),
                parents(name),
            )
            for name, variable in self.schema.items()
        )
        headings = "variable", "values", "shape", "role", "parents"
        notes = list(map(str, self.compilation.notes))
        return Card(repr(self)[1:-1], headings, lines, len(self.schema), notes)

    def __repr__(self) -> str:
        speed = "batched" if self.compilation.vectorized else "row by row"
        return f"<Task of {len(self.schema):,} variables, {speed}, {self.fingerprint[:8]}>"
