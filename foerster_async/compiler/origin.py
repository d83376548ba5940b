"""What a program was traced from, kept so that it can be checked against the simulator later."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from foerster_async.compiler.bytecode import UserCode
from foerster_async.compiler.expressions import Expressions, Node, ancestry, laws, outline, roots_of
from foerster_async.compiler.identity.contents import Inspector
from foerster_async.compiler.identity.programs import traced
from foerster_async.compiler.interpreter import Site, axes_in, laid_out
from foerster_async.compiler.probe import Probe, Setup
from foerster_async.compiler.prober import Prober
from foerster_async.compiler.program import Program
from foerster_async.compiler.reach import Reach, Snapshot
from foerster_async.compiler.tracing.handler import TraceContext
from foerster_async.compiler.tracing.paths import Trace, trace
from foerster_async.model.axes import Axis
from foerster_async.model.names import Name
from foerster_async.runtime.jobs import Job


@dataclass
class Origin:
    simulator: Callable[..., Any]
    args: tuple[Any, ...]
    sites: Sequence[Site]
    """Under the names that the simulator gives them."""
    context: TraceContext
    limit: int
    max_paths: int
    snapshot: Snapshot | None = None
    """From when the program was last known to be the simulator's."""
    magnifies_rounding: bool = False
    row_seconds: float = 0.0
    """What a plain run costs."""
    spare_seconds: float = 0.0
    """What is left of the time allowed for spot checks, carried from call to call."""

    @property
    def probe(self) -> Probe:
        return self.context.probe

    def resized(self, axes: Mapping[Name, Axis]) -> "Origin":
        """The origin of the program that has `axes` for its plates."""
        sites = laid_out(self.sites, axes)
        before, after = (sum(math.prod(s.lengths) for s in each) for each in (self.sites, sites))
        return dataclasses.replace(self, sites=sites, row_seconds=self.row_seconds * after / before)

    def prober(self, job: Job) -> Prober:
        """For plain runs at the lengths of `sites`, of a simulator that never waits."""
        setup = dataclasses.replace(Setup.of(self.sites), axes=axes_in(self.sites))
        prober = Prober(self.simulator, self.args, setup, job)
        prober.never_waits = True
        return prober

    def reach(self) -> Reach:
        return Reach((self.simulator, self.args), UserCode(self.simulator))

    def trace(self, job: Job) -> Trace:
        """Traces again for as long as that finds new values for the state of a scan."""
        while True:
            widenings = self.context.states.widenings
            self.context = dataclasses.replace(self.context, expressions=Expressions(), opaque={})
            with job.interruptible():
                traced = trace(self.context, self.limit, self.max_paths)
            if self.context.states.widenings == widenings:
                return traced

    def first_change(self, program: Program, job: Job) -> Site | None:
        """The first site that a new trace gives another rule. A trace runs every branch."""
        again = dataclasses.replace(self).trace(job).program
        before, after = _forms(program), _forms(again)
        if before == after:
            changed = program.runs_jax and not self._same_jax(program, again)
            return self.sites[-1] if changed else None
        alike = (old == new for old, new in zip(before, after, strict=False))
        index = next((i for i, same in enumerate(alike) if not same), len(after) - 1)
        return self.sites[min(index, len(self.sites) - 1)]

    def _same_jax(self, *programs: Program) -> bool:
        """A step in JAX holds its constants inside, where `_forms` does not look."""
        first, second = (traced(program, True, Inspector(self.simulator)) for program in programs)
        return first.steps.matches(second.steps) and first.constants.matches(second.constants)


def _forms(program: Program) -> list[int]:
    """A hash of each rule, and one of the guards and states. Two traces of one code share them."""
    roots = [*roots_of(program.rules), *program.guards]
    hashes: dict[Node, int] = {}
    for node in sorted(ancestry(roots) or (), key=lambda node: node.index):
        hashes[node] = hash((_text(node.operation.key), *map(hashes.get, node.inputs)))
    rules = [
        hash((*(_text(law.key) for law in laws(rule)), *map(hashes.get, outline(rule)[1])))
        for rule in program.rules
    ]
    carried = [source for node in hashes for source in node.carry or ()]
    return [*rules, hash(tuple(map(hashes.get, [*program.guards, *carried])))]


def _text(key: Any) -> str:
    """Without the identities of objects, which each trace may make anew."""
    if type(key) is tuple:
        return f"({','.join(map(_text, key))})"
    if isinstance(key, type):
        return key.__name__
    plain = isinstance(key, str | bytes | int | float) or type(key).__module__ == "numpy"
    return repr(key) if plain else ""
