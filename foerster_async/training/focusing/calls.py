"""Where the costly part of a simulator is a `call`, an emulator of that call alone.

The real runs record what the call gave. If that is a function of the parameters, a regression can
stand in for it, and the rest of the simulator then makes as many runs as the estimators can use.
"""

import dataclasses
import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.compiler.interpreter import Site
from foerster_async.compiler.task import Task
from foerster_async.errors import StorageError
from foerster_async.estimators.emulator import Emulator, choose_transform, resolution, whole_numbers
from foerster_async.estimators.posterior import Check
from foerster_async.estimators.regression import Regression
from foerster_async.estimators.sampling import Region
from foerster_async.estimators.scaling import Whitening
from foerster_async.fitted.focus import Runs
from foerster_async.model import effects
from foerster_async.model.driver import without_loop
from foerster_async.model.effects import Location
from foerster_async.model.handlers import NeedsLoop, may_await
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime import records
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream
from foerster_async.simulation.pieces import invalid_rows, stack
from foerster_async.simulation.rows import Row
from foerster_async.simulation.seeding import Seeding
from foerster_async.training.focusing.aim import FEWEST_RUNS, nearby
from foerster_async.training.focusing.parameters import Parameters

REPLIES = "replies of the costly calls"
"""The name of the site that records them."""
MOST_NUMBERS, MOST_RUNS, MOST_SCREENED = 4096, 2000, 12
Effects = AsyncGenerator[Any, Any]


class NotEmulable(Exception):
    """The rest of the simulator does not run on the emulator's replies."""


@dataclass(frozen=True)
class Intercepted:
    """A simulator whose calls at `places` are recorded, or else answered from `replies`.

    Its generators have no `await`, since one would send every run to the event loop. So they look
    only into simulators that have none either.
    """

    func: Callable[..., Any]
    """The user's simulator, under the name by which executors find its module."""
    places: frozenset[Location]
    replies: list[Any] | None = None

    async def __call__(self, *args: Any) -> Effects:
        recorded: list[tuple[Location, Any]] = []
        answers = None if self.replies is None else iter(self.replies)
        yield effects.call(self._pass_on, self.func, recorded, answers, *args)
        if answers is None:
            yield effects.deterministic(REPLIES, _sealed(recorded))

    async def _pass_on(
        self,
        simulator: Callable[..., Any],
        recorded: list[tuple[Location, Any]],
        answers: Iterator[Any] | None,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Effects:
        generator = simulator(*args, **kwargs)
        send, value = generator.asend, None
        try:
            while True:
                effect, send = without_loop(send(value)), generator.asend
                line = Location(generator.ag_code.co_filename, generator.ag_frame.f_lineno)
                costly = type(effect) is effects.Call and line in self.places
                if isinstance(effect, effects.Rng) and answers is not None:
                    raise NotEmulable  # what it draws may be the costly part
                if isinstance(effect, effects.Call) and _never_awaits(effect.function):
                    inner, costly = (effect.function, recorded, answers), False
                    effect.function = functools.partial(self._pass_on, *inner)
                try:
                    value = next(answers) if costly and answers is not None else (yield effect)
                except GeneratorExit:
                    raise
                except BaseException as error:
                    send, value = generator.athrow, error
                else:
                    recorded += [(line, _copied(value))] if costly and answers is None else []
        except StopAsyncIteration:
            return
        finally:
            without_loop(generator.aclose())


def _never_awaits(function: Any) -> bool:
    """Whether it is a simulator that only yields."""
    code = getattr(function, "__code__", None)
    return inspect.isasyncgenfunction(function) and code is not None and not may_await(code)


def recording(task: Task, observed: list[Name]) -> Task | None:
    """The task with one more derived site, for the replies. None if no call can be the cost."""
    places = frozenset(Location(note.file, note.line) for note in task.compilation.notes)
    noisy = all(task.sites[name].random for name in observed)
    if task.boundary or not (places and noisy and _never_awaits(task.simulator)):
        return None
    assert task.simulator is not None
    last = task.ordered_sites[-1]
    site = Site(REPLIES, last.index + 1, (), last.location, None, True, noise_start=last.noise_stop)
    return dataclasses.replace(
        task,
        problem=dataclasses.replace(task.problem, derived=(*task.problem.derived, REPLIES)),
        simulator=Intercepted(task.simulator, places),
        sites={**task.sites, REPLIES: site},
    )


@dataclass(frozen=True, eq=False)
class CallEmulator:
    parameters: Parameters
    places: frozenset[Location]
    example: Any
    """One run's replies, whose form all others have."""
    job: Job

    @classmethod
    def of(cls, parameters: Parameters, runs: Runs, job: Job) -> "CallEmulator | None":
        """None unless the first run and its twin, with the same parameters, got the same replies.

        The calls must also account for every step that the compiler could not follow.
        """
        task, done = parameters.task, runs.take(runs.succeeded)
        _, first, twins = np.unique(done.points, True, return_counts=True, axis=0)
        if not (twins > 1).any() or any(reply is None for reply in done.replies):
            return None
        same = (done.points == done.points[first[twins.argmax()]]).all(1)
        if len(set(done.replies[same])) > 1:
            return None
        lines, example = _unsealed(done.replies[0])
        places = frozenset(Location(note.file, note.line) for note in task.compilation.notes)
        if lines != len(places) or not 0 < _flat(example).size <= MOST_NUMBERS:
            return None
        return cls(parameters, places, example, job)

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
        replies = [_flat(_unsealed(reply)[1]) for reply in runs.replies]
        if len({len(each) for each in replies}) > 1 or not np.isfinite(replies).all():
            raise NotEmulable
        emulated = _emulated(known, np.array(replies), weights, wanted, rng, check)
        made = self._run(points, emulated, int(rng.integers(2**63)), check)
        if len(made) < max(len(points) / 2, FEWEST_RUNS):
            raise NotEmulable
        return made

    def _run(self, points: Array, replies: Array, seed: int, check: Check) -> Runs:
        task = self.parameters.task
        assert task.simulator is not None
        seeding = Seeding(seed, Stream.FOCUS, given=self.parameters.columns(points))
        answers: list[Any] = []
        cheap = dataclasses.replace(
            task, simulator=Intercepted(task.simulator, self.places, answers)
        )
        rows: dict[int, Mapping[Name, Any]] = {}
        with self.job.settings.applied(), np.errstate(all="ignore"):
            for index, noise in enumerate(seeding.noise(task.noise_width, 0, len(points))):
                check()
                answers[:] = _filled(self.example, iter(replies[index].tolist()))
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
        columns = stack(task, list(rows.values()), list(task.schema))
        valid = np.delete(np.arange(len(rows)), list(invalid_rows(task, columns)))
        numbers = self.parameters.numbers.of({n: c[valid] for n, c in columns.items()}, len(valid))
        made = points[np.array(list(rows))[valid]]
        return Runs(made, numbers, np.ones(len(valid), bool), np.full(len(valid), None))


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


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each leaf of plain containers."""
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, item) for item in value)
    if type(value) is dict:
        return {key: _mapped(function, item) for key, item in value.items()}
    return function(value)


def _copied(reply: Any) -> Any:
    """As plain data, with None for what is not numbers. The simulator may write into its own."""

    def copy(leaf: Any) -> Any:
        if type(leaf) in (bool, int, float):
            return leaf
        array = np.array(leaf) if hasattr(leaf, "__array__") else None
        return array if array is not None and array.dtype.kind in "biuf" else None

    return _mapped(copy, reply)


def _flat(replies: Any) -> Array:
    leaves: list[Any] = [()]
    _mapped(lambda leaf: leaves.append(() if leaf is None else np.ravel(leaf)), replies)
    return np.concatenate(leaves, dtype=float)


def _filled(example: Any, numbers: Iterator[float]) -> Any:
    def fill(leaf: Any) -> Any:
        if leaf is None:
            return None
        like = np.asarray(leaf)
        values = np.fromiter(numbers, float, like.size).reshape(like.shape)
        values = (values if like.dtype.kind == "f" else np.rint(values)).astype(like.dtype)
        return values[()] if isinstance(leaf, np.ndarray) else values.item()

    return _mapped(fill, example)


def _sealed(recorded: list[tuple[Location, Any]]) -> bytes | None:
    """The replies, and the number of lines that they came from. None if they cannot be kept."""
    lines, replies = len({line for line, _ in recorded}), [reply for _, reply in recorded]
    try:
        small = _flat(replies).size <= MOST_NUMBERS
        return records.seal("replies", 1, (lines, replies)) if recorded and small else None
    except StorageError:
        return None


def _unsealed(data: bytes) -> tuple[int, list[Any]]:
    source = "A recorded reply"
    unsealed = records.unseal(data, "replies", 1, source)
    return records.read(unsealed, tuple[int, list[Any]], source)
