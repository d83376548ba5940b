"""Where the costly part of a simulator is a `call`, an emulator of that call alone.

The real runs record what the call gave. If that is a function of the parameters, a regression can
stand in for it, and the rest of the simulator then makes as many runs as the estimators can use.
"""

import copy
import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.compiler.expressions import Carry, Node, with_nodes
from foerster_async.compiler.interpreter import Interpreter
from foerster_async.compiler.operations import Operation
from foerster_async.compiler.program import Program
from foerster_async.data.codec import Columns
from foerster_async.estimators.emulator import Emulator, choose_transform, resolution, whole_numbers
from foerster_async.estimators.posterior import Check
from foerster_async.estimators.regression import Regression
from foerster_async.estimators.sampling import Region
from foerster_async.estimators.scaling import Whitening
from foerster_async.fitted.focus import Runs
from foerster_async.model.driver import without_loop
from foerster_async.model.handlers import NeedsLoop
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream
from foerster_async.simulation.pieces import invalid_rows, stack
from foerster_async.simulation.rows import Row
from foerster_async.simulation.seeding import Seeding
from foerster_async.training.focusing.aim import FEWEST_RUNS, nearby
from foerster_async.training.focusing.interception import (
    Intercepted,
    NotEmulable,
    arrays_in,
    cast_like,
    costly_places,
    filled,
    flattened,
    unsealed_replies,
)
from foerster_async.training.focusing.parameters import SettableSites

MOST_RUNS, MOST_SCREENED = 2000, 12
"""The most runs that an emulator is fitted to, and the most inputs that it tries to leave out."""


@dataclass(frozen=True, eq=False)
class CallEmulator:
    parameters: SettableSites
    example: Any
    """One run's replies, whose form all others have."""
    job: Job

    @classmethod
    def of(
        cls, parameters: SettableSites, runs: Runs, known_deterministic: bool, job: Job
    ) -> "CallEmulator | None":
        """None unless the calls are deterministic, and are all that the compiler cannot follow.

        Runs with equal parameters and equal replies show that they are deterministic. A resumed
        model has shown it already, by runs that it may no longer hold.
        """
        done = runs.take(runs.succeeded)
        if not len(done) or any(reply is None for reply in done.replies):
            return None
        points = [point.tobytes() for point in done.points]
        distinct = len(set(points))
        if len(set(zip(points, done.replies, strict=True))) > distinct:
            return None
        lines, example = unsealed_replies(done.replies[0])
        covers_all = lines == len(costly_places(parameters.task)) and flattened(example).size
        return (
            cls(parameters, example, job)
            if covers_all and (known_deterministic or distinct < len(done))
            else None
        )

    def __call__(
        self, runs: Runs, region: Region, count: int, rng: np.random.Generator, check: Check
    ) -> Runs:
        """Runs on emulated replies, which are drawn with the emulator's own error."""
        parameters, numbers = self.parameters, self.parameters.numbers
        runs, weights = nearby(runs, region, MOST_RUNS)
        points = rng.permutation(region.mixture.draw(count, rng)).clip(-6, 6)
        points = points[np.isfinite(parameters.reals(points)).all(1)]
        known = parameters.features(numbers.reals(runs.numbers, parameters.places), runs.points)
        wanted = parameters.features(parameters.reals(points), points)
        replies = [flattened(unsealed_replies(reply)[1]) for reply in runs.replies]
        if len({len(each) for each in replies}) > 1 or not np.isfinite(replies).all():
            raise NotEmulable
        emulated = _emulated(known, np.array(replies), weights, wanted, rng, check)
        seeding = Seeding(int(rng.integers(2**63)), Stream.FOCUS, given=parameters.columns(points))
        run = self._in_batches if self._reply_nodes else self._row_by_row
        with self.job.settings.applied(), np.errstate(all="ignore"):
            rows, columns = run(seeding, emulated, check)
        valid = np.delete(np.arange(len(rows)), list(invalid_rows(parameters.task, columns)))
        if len(valid) < max(len(points) / 2, FEWEST_RUNS):
            raise NotEmulable
        made = numbers.of({name: column[valid] for name, column in columns.items()}, len(valid))
        return Runs(points[rows[valid]], made, np.ones(len(valid), bool), np.full(len(valid), None))

    @functools.cached_property
    def _reply_nodes(self) -> list[Node]:
        """The program's nodes for the replies. There are none if it stops at a call that awaits."""
        task = self.parameters.task
        if task.program is None or len(task.program.rules) < len(task.sites):
            return []
        opaque = {n for n in task.program.expressions.nodes if n.inputs and not n.operation.apply}
        nodes = sorted((n for n in opaque if n.inputs[0] in opaque), key=lambda node: node.index)
        calls = opaque.difference(nodes)
        nodes = [node for node in nodes if node.inputs[0] in calls]
        shapes = [(array.shape, ()) for array in arrays_in(self.example)]
        return nodes if [(node.shape, node.plates) for node in nodes] == shapes else []

    def _in_batches(self, seeding: Seeding, replies: Array, check: Check) -> tuple[Array, Columns]:
        """The rows that succeed and their columns, from the program with the replies put in."""
        task, current = self.parameters.task, dict[Node, Array]()
        assert task.program is not None
        operations = {
            node: Operation(object(), lambda *_, node=node: current[node])
            for node in self._reply_nodes
        }
        program = _with_operations(task.program, operations)
        plan = program.plan_with(range(len(task.sites)), frozenset(), program.guards)
        if plan is None:
            return self._row_by_row(seeding, replies, check)
        kept, parts, size = [], [], plan.rows(task.noise_width)
        for start in range(0, len(replies), size):
            check()
            rows, first = slice(start, min(start + size, len(replies))), 0
            for node, like in zip(operations, arrays_in(self.example), strict=True):
                own, first = replies[rows, first : first + like.size], first + like.size
                current[node] = cast_like(own.T.reshape(*like.shape, -1), like)
            interpreter = Interpreter(rows, seeding.given)
            noise = seeding.noise(task.noise_width, start, rows.stop)
            drawn = plan.run(task.ordered_sites, interpreter, noise)
            sure = np.flatnonzero(~np.broadcast_to(interpreter.doubtful, len(noise)))
            kept.append(start + sure)
            parts.append({name: drawn[task.sites[name].index][sure] for name in task.schema})
        return np.concatenate(kept), {n: np.concatenate([p[n] for p in parts]) for n in task.schema}

    def _row_by_row(self, seeding: Seeding, replies: Array, check: Check) -> tuple[Array, Columns]:
        """The same from the plain simulator, with its calls answered."""
        task, answers = self.parameters.task, list[Any]()
        assert task.simulator is not None
        simulator = Intercepted(task.simulator, costly_places(task), answers)
        cheap, rows = dataclasses.replace(task, simulator=simulator), {}
        for index, noise in enumerate(seeding.noise(task.noise_width, 0, len(replies))):
            check()
            answers[:] = filled(self.example, iter(replies[index].tolist()))
            row = Row(cheap, seeding, index, noise)
            try:
                without_loop(row.run(False))
            except (NeedsLoop, NotEmulable):
                raise NotEmulable from None
            except Exception:  # an emulated reply may be one that the call never gives
                continue
            rows[index] = row.values
        if not rows:
            raise NotEmulable
        return np.array(list(rows)), stack(task, list(rows.values()), list(task.schema))


def _with_operations(program: Program, operations: Mapping[Node, Operation]) -> Program:
    """A copy in which these nodes have these operations, and no inputs but a constant."""
    expressions = copy.copy(program.expressions)
    expressions.nodes = nodes = [copy.copy(node) for node in expressions.nodes]
    for node in nodes:
        node.inputs = tuple(nodes[source.index] for source in node.inputs)
        node.carry = node.carry and Carry(*(nodes[source.index] for source in node.carry))
    for node, operation in operations.items():
        nodes[node.index].operation, nodes[node.index].inputs = operation, (nodes[0],)
    rules = [with_nodes(rule, nodes) for rule in program.rules]
    return Program(expressions, rules, [nodes[guard.index] for guard in program.guards])


def _emulated(
    known: Array,
    replies: Array,
    weights: Array,
    wanted: Array,
    rng: np.random.Generator,
    check: Check,
) -> Array:
    whole = whole_numbers(replies)
    inputs = Whitening.fit(known, weights)(known)
    transform = choose_transform(inputs, replies, weights, whole)
    values = transform(replies)

    def evidence(used: list[int]) -> float:
        check()
        own = Whitening.fit(known[:, used], weights)(known[:, used])
        return Regression.best(own, values, weights).log_evidence

    # A parameter that the call does not read, such as the noise's scale, would only blur the fit.
    used = list(range(known.shape[1]))
    best = evidence(used)
    for column in range(len(used)) if len(used) <= MOST_SCREENED else ():
        fewer = [other for other in used if other != column]
        if fewer and (found := evidence(fewer)) > best + values.shape[1]:
            used, best = fewer, found
    whitening = Whitening.fit(known[:, used], weights)
    least_sd = resolution(transform, replies, whole)
    emulator, _ = Emulator.fit(whitening(known[:, used]), values, weights, least_sd)
    drawn = transform.inverse(emulator.draw(whitening(wanted[:, used]), rng))
    low, high = replies.min(0), replies.max(0)
    # Replies that never left [0, 1], or were never negative, are likely bound to be so.
    return drawn.clip(np.where(low >= 0, 0, -np.inf), np.where((low >= 0) & (high <= 1), 1, np.inf))
