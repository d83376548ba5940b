"""`fa.track`: the loop that takes readings from a feed and gives a posterior for each."""

import functools
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Generator,
    Iterable,
    Iterator,
    Mapping,
)
from dataclasses import dataclass
from typing import Any, Self

import anyio.lowlevel

from foerster_async.compiler.task import Task
from foerster_async.data.tables import Table
from foerster_async.density.unknowns import NoDensity
from foerster_async.errors import FoersterError, InvalidTypeError, UnsupportedError
from foerster_async.fitted.model import Fitted
from foerster_async.inference.answering import Request
from foerster_async.inference.posterior import Posterior
from foerster_async.model.names import Name
from foerster_async.runtime import jobs
from foerster_async.runtime.arguments import whole_number
from foerster_async.runtime.seeds import Stream, generator
from foerster_async.runtime.turns import taking_turns
from foerster_async.tracking.filter import FEWEST_PARTICLES, ParticleFilter
from foerster_async.tracking.learned import LearnedFilter
from foerster_async.tracking.posterior import TrackedPosterior
from foerster_async.tracking.readings import (
    Reader,
    as_mapping,
    lengths_outside,
    scans_of,
    with_lengths,
)

MOST_DRAWS = 2**20
GO_ON = (
    "The reading was not used, and the earlier ones are kept. Iterate over the same tracker again "
    "to go on. Before that, `await tracker.update(reading)` takes a corrected one, or {} for a gap."
)


def track(
    fitted: Fitted | Task,
    readings: Iterable[Any] | AsyncIterable[Any] = (),
    *,
    observed: Any = None,
    draws: int = 1000,
    exact: bool | None = None,
    particles: int | None = None,
    nan: str = "error",
    seed: int | None = None,
) -> "Tracker":
    """Follow a `scan` as its readings arrive: `async for posterior in fa.track(model, feed)`.

    Each posterior is that of the parameters and of the latest step, given all readings so far. A
    reading's cost does not grow with their number. Nothing runs between two readings, so leaving
    the loop leaves nothing behind. Cancellation propagates.

    Args:
        fitted: A trained model. A task needs no training, if its step has densities.
        readings: A plain or async iterable with a mapping for each step, or a DataFrame. A gap is
            a left-out name or `None`. A plain iterable is read on the event loop, so a feed that
            waits has to be async.
        observed: What is known outside the scan, as for `infer`.
        draws: How many draws each posterior has.
        exact: By default a particle filter weighs the readings by their densities wherever the step
            runs in batches, and otherwise the network answers. True refuses a simulator that cannot
            be filtered. False gives the network's own draws.
        particles: The size of the filter, by default 65,536, or fewer for a large model. Time
            grows in proportion, and the error falls with the square root.
        nan: `"missing"` makes NaN a gap. Otherwise it is an error.
        seed: Fixes the draws.
    """
    whole_number("draws", draws, low=1, high=MOST_DRAWS)
    request = Request.of(fitted, draws, None, exact, None, 0.0, seed)
    scans_of(fitted.problem)
    count = (
        None if particles is None else whole_number("particles", particles, low=FEWEST_PARTICLES)
    )
    return Tracker(request, _feed_of(readings), dict(as_mapping(observed, "observed")), count, nan)


@dataclass(frozen=True)
class _Method:
    """What the first reading settles."""

    reader: Reader
    lengths: Mapping[Name, int]
    filter: ParticleFilter | LearnedFilter


class Tracker:
    """What `track` gives: an async iterator of posteriors, which outlives an error or a `break`.

    It takes a reading from its feed only when it is asked for the next posterior. If a reading is
    refused, the feed raises or the task is cancelled, it keeps all that it has learned, and a new
    `async for` goes on from there. A reading whose work was cancelled is taken up again.
    """

    def __init__(
        self,
        request: Request,
        feed: Iterator[Any] | AsyncIterator[Any],
        observed: Mapping[Any, Any],
        particles: int | None,
        nan: str,
    ) -> None:
        self.readings = 0
        """How many readings have been used."""
        self.posterior: Posterior | None = None
        """The latest posterior, if there has been one."""
        self._request, self._feed, self._observed = request, feed, observed
        self._particles, self._nan = particles, nan
        self._method: _Method | None = None
        self._memory: Any = None
        """What the method keeps from one reading to the next."""
        self._pending: list[Any] = []
        """The reading, if any, that has left the feed and is not used yet."""
        self._busy = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Posterior:
        await anyio.lowlevel.checkpoint_if_cancelled()
        self._require_idle()
        if not self._pending:
            self._pending.append(await self._next_reading())
        try:
            posterior = await self.update(self._pending[0])
        except Exception:
            self._pending.clear()
            raise
        self._pending.clear()
        return posterior

    async def _next_reading(self) -> Any:
        if isinstance(self._feed, AsyncIterator):
            return await anext(self._feed)
        for reading in self._feed:
            return reading
        raise StopAsyncIteration

    async def update(self, reading: Any) -> Posterior:
        """Take one reading that does not come from the feed, and give the posterior after it.

        If it raises or is cancelled, the tracker is as it was before.

        Args:
            reading: A mapping of the step's names to values. An empty one is a gap.
        """
        self._require_idle()
        self._busy = True
        try:
            work = functools.partial(self._advanced, reading)
            self._method, self._memory, posterior = await jobs.run(work)
        except FoersterError as error:
            if error.args and not isinstance(error, UnsupportedError):
                error.args = (f"Reading {self.readings}: {error.args[0]}", *error.args[1:])
                error.add_note(GO_ON)
            raise
        finally:
            self._busy = False
        self.readings, self.posterior = self.readings + 1, posterior
        return posterior

    async def aclose(self) -> None:
        """End the loop, and close the feed if it is a generator. It suits `contextlib.aclosing`."""
        feed, self._feed, self._pending = self._feed, iter(()), []
        if isinstance(feed, AsyncGenerator):
            await feed.aclose()
        elif isinstance(feed, Generator):
            feed.close()

    def _require_idle(self) -> None:
        if self._busy:
            raise RuntimeError(
                "This tracker is still busy with a reading. Readings have an order, so give them "
                "from one task, and give each series a tracker of its own."
            )

    def _advanced(self, reading: Any, job: jobs.Job) -> tuple[_Method, Any, Posterior]:
        """It changes nothing, so that a failure or a cancellation loses nothing."""
        request, method = self._request, self._method
        problem = request.model.problem
        if method is None:
            reader = Reader.of(problem, self._observed, reading, self._nan, job)
            table = reader.read(reading, self.readings, job)
            lengths = lengths_outside(problem, reader.scan, table)
            method = _Method(reader, lengths, self._filter(reader, table))
        else:
            table = method.reader.read(reading, self.readings, job)
            table = with_lengths(problem, table, method.lengths)
        rng = generator(request.seed, Stream.TRACK, self.readings)
        with taking_turns(job.check) as wait:
            wait()
            memory, answer = method.filter.advance(
                self._memory, table, request.draws, rng, job, wait
            )
        diagnostics = {**answer.diagnostics, "readings": self.readings + 1}
        posterior = TrackedPosterior(
            request.model,
            table,
            answer.columns,
            own_warnings=answer.warnings,
            own_diagnostics=diagnostics,
            exact=answer.exact,
        )
        return method, memory, posterior

    def _filter(self, reader: Reader, first: Table) -> ParticleFilter | LearnedFilter:
        model, exact = self._request.model, self._request.exact
        if isinstance(model, Task):
            try:
                return ParticleFilter(model, reader.scan.name, first, self._particles)
            except NoDensity as error:
                raise UnsupportedError(
                    f"{str(error).partition(' Otherwise: ')[0]} Otherwise train a network with "
                    "fa.train, and track with that."
                ) from None
        if exact is not False and not model.provenance.from_source and model.runnable:
            try:
                return ParticleFilter(model.runnable, reader.scan.name, first, self._particles)
            except NoDensity:
                if exact:
                    raise
        return LearnedFilter(model, reader.scan, first)

    def __repr__(self) -> str:
        return f"<Tracker after {self.readings:,} reading{'s' * (self.readings != 1)}>"


def _feed_of(readings: Any) -> Iterator[Any] | AsyncIterator[Any]:
    if isinstance(readings, AsyncIterable):
        return aiter(readings)
    if hasattr(readings, "columns"):
        import narwhals

        frame = narwhals.from_native(readings, eager_only=True, pass_through=True)
        if isinstance(frame, narwhals.DataFrame):
            return frame.iter_rows(named=True)
    if isinstance(readings, Iterable) and not isinstance(readings, Mapping | str | bytes):
        return iter(readings)
    raise InvalidTypeError(
        "readings must be a plain or async iterable with a mapping for each step, such as "
        f"({{'y': y}} for y in values), and not {type(readings).__name__}."
        + " Call the function, and pass what it gives."
        * callable(readings)
    )
