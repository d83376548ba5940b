"""What a model keeps of a learned trial likelihood, beside the weights in its state."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

from foerster_async.compiler.problem import Problem
from foerster_async.compiler.stored import StoredProgram, Unstorable, restored, stored
from foerster_async.compiler.task import Task
from foerster_async.density.trials import Trials, find_trials
from foerster_async.model.distributions.conditional import Conditional
from foerster_async.model.names import Name
from foerster_async.networks.contract import Parameters
from foerster_async.networks.trials import TrialLikelihood, TrialNetwork, weights_of
from foerster_async.runtime.frozen import fields_of
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.records import require


@dataclass(frozen=True, eq=False)
class LearnedLikelihood:
    plate: Name
    trials: int
    """How many it was trained on."""
    outputs: tuple[Name, ...]
    """The sites whose distributions were learned."""
    ranges: tuple[tuple[float, float], ...]
    """For each of those, the least and the greatest number that was simulated."""
    computed: tuple[Name, ...]
    """Those of them that are numbers from `deterministic`."""
    conditionals: tuple[Any, ...]
    """A `Conditional`, as plain data, for each number in them."""
    program: StoredProgram | None = None
    """The batched program with the learned distributions in it, if a file can hold that."""

    def network(self, backend: TrialLikelihood) -> TrialNetwork:
        conditionals = tuple(map(Conditional.from_plain, self.conditionals))
        return TrialNetwork(backend, conditionals, self.trials)

    def with_weights(self, trials: Trials, parameters: Parameters) -> "LearnedLikelihood":
        task = self._substituted(trials, parameters)
        try:
            program = stored(task)
        except Unstorable:
            program = None
        learned = dataclasses.replace(self, program=program)
        learned._made.append(_without_hidden(task))
        return learned

    def task(self, problem: Problem, own: Task | None, weights: Parameters, job: Job) -> Task:
        """What the samplers run. It is made once, since it holds all that is compiled for it."""
        if not self._made:
            if own is None:
                assert self.program is not None
                made = restored(self.program, problem)
            else:
                made = self._substituted(find_trials(own, job), weights)
            self._made.append(_without_hidden(made))
        return self._made[0]

    def check(self, problem: Problem, backend: TrialLikelihood, weights: Parameters) -> None:
        """Raise a ValueError unless the parts of a stored one fit together."""
        shapes = {name: array.shape for name, array in weights.items()}
        require(self.trials > 0 and self.network(backend).shapes() == shapes, "likelihood")
        require(len(self.ranges) == len(self.outputs), "likelihood")
        require(problem.schema.keys() >= set(self.outputs), "likelihood")
        if self.program is not None:
            restored(self.program, problem)

    @functools.cached_property
    def _made(self) -> list[Task]:
        return []

    def _substituted(self, trials: Trials, parameters: Parameters) -> Task:
        conditionals = list(map(Conditional.from_plain, self.conditionals))
        weights = [weights_of(parameters, number) for number in range(len(conditionals))]
        return trials.substituted(conditionals, weights)

    def __getstate__(self) -> dict[str, Any]:
        return fields_of(self)


def _without_hidden(task: Task) -> Task:
    """The trials' hidden sites are integrated out, so a posterior has no draws of them."""
    return dataclasses.replace(task, problem=dataclasses.replace(task.problem, hidden=()))
