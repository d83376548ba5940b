"""Finds the trials that have no density, and puts learned distributions in their place.

The result is an ordinary task with a whole batched program, so everything that gives exact answers
also serves for it.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.compiler.design.rows import Given
from foerster_async.compiler.expressions import (
    Expressions,
    Law,
    Node,
    Rule,
    ancestry,
    given_law,
    laws,
    outline,
    roots_of,
)
from foerster_async.compiler.interpreter import Interpreter, Site, laid_out
from foerster_async.compiler.operations import Operation
from foerster_async.compiler.problem import Plate
from foerster_async.compiler.program import Program
from foerster_async.compiler.report import Compilation
from foerster_async.compiler.task import Task, running_simulator
from foerster_async.errors import UnsupportedError
from foerster_async.model import supports
from foerster_async.model.distributions import Distribution
from foerster_async.model.distributions.conditional import Conditional, Weights
from foerster_async.model.distributions.learned import Learned, input_name
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Count, Finite, Support
from foerster_async.runtime.jobs import Job

MOST_INPUTS, MOST_OUTPUTS = 64, 8
"""The numbers that a trial reads, and those that it gives."""
_NUMBERS = supports.Real, supports.Positive, supports.Interval, Count


class NotLearnable(UnsupportedError):
    """The task has no trials whose likelihood can stand in for its missing density."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"The likelihood of one trial cannot be learned for this task, since {cause}. Use "
            "fa.backends.Flow(), or leave backend out."
        )


@dataclass(frozen=True)
class Output:
    """A variable of a trial that has no density."""

    site: Site
    support: Support
    """Of one trial's value."""
    inputs: tuple[Node, ...]
    """What the trial was passed, and its variables before this one."""

    @property
    def size(self) -> int:
        return math.prod(self.support.shape)


@dataclass(frozen=True)
class Trials:
    task: Task
    plate: Plate
    outputs: tuple[Output, ...]
    expressions: Expressions
    rules: Mapping[int, Rule]
    """Of all sites but the outputs. The trial's hidden sites are constants that nothing reads."""

    def numbers(self, columns: Mapping[Name, Array]) -> list[tuple[list[Array], Array]]:
        """For each number that a trial gives, its inputs and its values in simulated rows."""
        site = self.outputs[0].site
        rows, *lengths = columns[site.name].shape[: 1 + len(site.plates)]
        axes = {axis.name: axis.resized(n) for axis, n in zip(site.plates, lengths, strict=True)}
        task = self.task.resized({name: axis.most for name, axis in axes.items()})
        placeholder = Law(None, None, {})
        rules = [self.rules.get(index, placeholder) for index in range(len(task.sites))]
        program = Program(self.expressions, rules).resized(axes)
        nodes = [program.expressions.nodes[node.index] for node in self.outputs[-1].inputs]
        plan = program.plan_with((), frozenset(task.sites[n].index for n in columns), nodes)
        assert plan is not None
        interpreter = Interpreter(slice(0, rows), columns)
        plan.run(task.ordered_sites, interpreter, np.broadcast_to(0.0, (rows, task.noise_width)))

        def by_trial(node: Node) -> list[Array]:
            values = np.nan_to_num(interpreter.watched[node].astype(float), posinf=0, neginf=0)
            repeats = math.prod(lengths) // node.members
            return list(values.reshape(math.prod(node.shape), -1).repeat(repeats, 1))

        inputs, found = list(map(by_trial, nodes)), []
        for output in self.outputs:
            column, support = columns[output.site.name], output.support
            column = support.codes(column) if isinstance(support, Finite) else column
            read = [each for numbers in inputs[: len(output.inputs)] for each in numbers]
            own = list(column.astype(float).reshape(-1, output.size).T)
            found += [([*read, *own[:place]], own[place]) for place in range(output.size)]
        return found

    def substituted(self, conditionals: Sequence[Conditional], weights: Sequence[Weights]) -> Task:
        """The task with a `Learned` for each output. The arguments follow `numbers`."""
        rules, sites, first = dict(self.rules), list(self.task.ordered_sites), 0
        for output in self.outputs:
            own, support, site = slice(first, first + output.size), output.support, output.site
            nodes = {input_name(i): node for i, node in enumerate(output.inputs)}
            template = Learned(
                [each.plain() for each in conditionals[own]],
                weights[own],
                support.shape,
                support.values if isinstance(support, Finite) else None,
                isinstance(support, Count),
                [node.shape for node in output.inputs],
                **{name: node.shadow for name, node in nodes.items()},
            )
            rules[site.index], first = Law((Learned, site.index), template, nodes), own.stop
            sites[site.index] = dataclasses.replace(site, noise_shape=(*site.shape, 3))
        for site in map(self.task.sites.__getitem__, self.task.problem.hidden):
            sites[site.index] = dataclasses.replace(site, noise_shape=None, shape=site.lengths)
        return dataclasses.replace(
            self.task,
            compilation=Compilation(vectorized=True, dense=False),
            simulator=None,
            sites={site.name: site for site in laid_out(sites, self.task.axes)},
            program=Program(self.expressions, [rules[index] for index in range(len(sites))]),
            needs_loop=False,
            unseen_from=len(sites),
        )


def trial_plate(task: Task) -> Plate:
    """The `repeat` that holds all that lacks a density. This runs nothing, so it is quick."""
    if task.boundary is not None or task.program is None or not task.problem.plates:
        raise NotLearnable("it has no repeat")
    rules, hidden = task.program.rules, set(task.problem.hidden)
    lacking = [s for s in task.ordered_sites if s.name in task.schema and _lacks_density(s, rules)]
    if not lacking:
        raise NotLearnable("all its sites have a density, so that its answers are exact")
    axes = lacking[0].plates
    for site in task.ordered_sites:
        replaced = site in lacking or site.name in hidden or site.index >= len(rules)
        if replaced and (not axes or site.plates != axes):
            raise NotLearnable(
                f"{site.name!r} is outside the trials, and is hidden or has no traced density"
            )
        if len(site.plates) > len(axes) and site.plates[: len(axes)] == axes:
            raise NotLearnable(f"the trials hold the plate of {site.name!r}")
    plate = task.problem.plates_of[lacking[0].name][-1]
    if not plate.independent:
        raise NotLearnable(f"the members of {plate.name!r} may share randomness or state")
    return plate


def find_trials(task: Task, job: Job) -> Trials:
    """Traces the simulator again, to see what it passes to a trial. Raises `NotLearnable`."""
    from foerster_async.density.trial_inputs import passed_to

    plate = trial_plate(task)
    assert task.program is not None
    if task.program.origin is None:
        raise NotLearnable("the simulator cannot be traced up to its trials")
    origin = dataclasses.replace(task.program.origin)
    with running_simulator(job):
        traced = origin.trace(job).program
        passed = passed_to(plate.name, origin.context)
    if isinstance(passed, str):
        raise NotLearnable(passed)
    count = len(task.program.rules)
    if traced.expressions is not origin.context.expressions or len(traced.rules) < count:
        raise NotLearnable("the simulator cannot be traced up to its trials")
    program = Program(traced.expressions, traced.rules[:count]).resized(task.axes)
    expressions, rules = program.expressions, dict(enumerate(program.rules))
    inputs = [_as_number(expressions, expressions.nodes[node.index], task) for node in passed]
    hidden = {task.sites[name].index for name in task.problem.hidden}
    outputs = []
    for site in task.ordered_sites:
        if site.index in hidden:
            rules[site.index] = expressions.constant(0.0)
            node = expressions.site(site, 0.0)
            node.shadow, node.shape, node.dtype = 0.0, (), np.dtype(float)
        elif site.name in plate.sites and site.name in task.schema:
            support = task.schema[site.name].support.with_shape(site.shape[len(site.plates) :])
            if site.given:
                rules[site.index] = given_law(site.index, Given(support))
            elif _lacks_density(site, program.rules) or _reads(rules[site.index], hidden):
                rule = rules.get(site.index)
                if isinstance(rule, Node) and not _reads(rule, hidden):
                    raise NotLearnable(f"{site.name!r} is a function of other variables")
                outputs.append(Output(site, support, tuple(inputs)))
                rules.pop(site.index, None)
            inputs.append(_as_number(expressions, expressions.site(site, _example(support)), task))
    trials = Trials(task, plate, tuple(outputs), expressions, rules)
    _require_learnable(trials)
    return trials


def _lacks_density(site: Site, rules: Sequence[Rule]) -> bool:
    if site.given or site.index >= len(rules) or not site.random:
        return not site.given
    templates = [law.template for law in laws(rules[site.index])]
    return any(t is None or type(t).log_prob is Distribution.log_prob for t in templates)


def _reads(rule: Rule, sites: set[int]) -> bool:
    return any(node.site in sites for node in ancestry(outline(rule)[1]) or ())


def _require_learnable(trials: Trials) -> None:
    task, last = trials.task, trials.outputs[-1]
    for output in trials.outputs:
        name, support = output.site.name, output.support
        if name in task.targets:
            raise NotLearnable(f"{name!r} is a target, and has no density")
        if not (isinstance(support, _NUMBERS) or _is_one_label_or_number(support)):
            raise NotLearnable(f"the values of {name!r} are {support.describe()}")
    if not trials.outputs[0].inputs:
        raise NotLearnable("a trial reads no site")
    if sum(math.prod(node.shape) for node in last.inputs) > MOST_INPUTS:
        raise NotLearnable(f"a trial reads more than {MOST_INPUTS} numbers")
    if sum(output.size for output in trials.outputs) > MOST_OUTPUTS:
        raise NotLearnable(f"a trial gives more than {MOST_OUTPUTS} numbers")
    roots = [*last.inputs, *roots_of(trials.rules.values())]
    if any(node.inputs and not node.operation.apply for node in ancestry(roots) or ()):
        raise NotLearnable("a step outside its trials cannot run in batches")


def _is_one_label_or_number(support: Support) -> bool:
    return isinstance(support, Finite | supports.ZeroOr) and not support.shape


def _example(support: Support) -> Any:
    if not isinstance(support, Finite):
        return np.ones(support.shape, support.dtype)[()]
    example = support.labels[np.zeros(support.shape or 1, int)].reshape(support.shape)
    return example[()] if example.dtype.kind in "biuf" else example


def _as_number(expressions: Expressions, node: Node, task: Task) -> Node:
    """A label that is no number becomes its position."""
    if node.dtype.kind in "biuf":
        return node
    variable = None if node.site is None else task.schema.get(task.ordered_sites[node.site].name)
    if variable is None or not isinstance(variable.support, Finite) or node.shape:
        raise NotLearnable("a trial reads something that is neither numbers nor one label")
    position = expressions.constant(0.0)
    for place, value in enumerate(variable.support.values[1:], 1):
        label = np.empty((), object)
        label[()] = value
        operands = node, expressions.constant(label)
        equal = expressions.add(Operation("equal", np.equal, True), operands, False)
        position = expressions.where(equal, expressions.constant(float(place)), position)
    return position
