"""Finds what a trial can read of the sites outside it. The tracer makes this slow to import."""

from collections.abc import Sequence
from typing import Any

from foerster_async.compiler.bytecode import WithInstalledCode
from foerster_async.compiler.expressions import Node
from foerster_async.compiler.interpreter import Enough
from foerster_async.compiler.reach import Reach
from foerster_async.compiler.tracing.branches import MAX_PATHS
from foerster_async.compiler.tracing.escape import Escape
from foerster_async.compiler.tracing.handler import TraceContext
from foerster_async.compiler.tracing.replay import PathTracer, is_refusal
from foerster_async.model import effects
from foerster_async.model.names import Name


class _UpToTrial(PathTracer):
    """Ends where a trial would start, and notes the expressions that it can reach."""

    def __init__(self, context: TraceContext, forced: Sequence[bool], plate: Name) -> None:
        super().__init__(context, forced, len(context.visits))
        self.passed: list[Node] = []
        self._plate = plate

    def call(self, effect: effects.Call) -> Any:
        if isinstance(effect, effects.Repeat) and self.plates[-1].name == self._plate:
            trial = [effect.function, effect.args, effect.kwargs]
            # A package may keep parameters in its globals. This search takes the nearest objects
            # first, and is allowed to stop short in a large package.
            wider = Reach(trial, WithInstalledCode(self.context.simulator), self.recorder.owns)
            self.passed = [*self._captured(trial), *self._sampled_in(wider)]
            raise Enough
        return super().call(effect)


def passed_to(plate: Name, context: TraceContext) -> list[Node] | str:
    """A trial's arguments and what its closure holds, on every path, and what chooses the path.

    Where they cannot be found, it gives the reason.
    """
    found: set[Node] = set()
    waiting: list[list[bool]] = [[]]
    for _ in range(MAX_PATHS):
        run = _UpToTrial(context, forced := waiting.pop(), plate)
        try:
            run.execute()
        except (Escape, Exception) as error:
            if not (forced and is_refusal(error, context.user_code)):
                return "the simulator cannot be traced up to its trials"
        finally:
            run.recorder.closed = True
        answers = [decision.answer for decision in run.recorder.decisions]
        waiting += [[*answers[:i], not answers[i]] for i in range(len(forced), len(answers))]
        found.update(run.passed, (decision.condition for decision in run.recorder.decisions))
        if not waiting:
            return sorted(found, key=lambda node: node.index)
    return "the simulator has too many branches before its trials"
