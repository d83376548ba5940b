"""What `fa.estimate_source` gives."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.causal.draws import Draws, require_room
from foerster_async.data.bank import Bank
from foerster_async.data.frames import by_element, json_ready
from foerster_async.errors import InvalidValueError, UnsupportedError
from foerster_async.fitted.model import EXHAUSTED, Fitted
from foerster_async.inference.density import read_values
from foerster_async.runtime import jobs
from foerster_async.runtime.arguments import whole_number
from foerster_async.runtime.display import Card, Displayed
from foerster_async.runtime.extras import require
from foerster_async.runtime.progress import OnProgress
from foerster_async.runtime.seeds import Stream, generator, resolve_seed
from foerster_async.simulation.executors import ExecutorLike
from foerster_async.simulation.simulate import Options
from foerster_async.source import flows, simulations
from foerster_async.source.state import AVERAGING, SINGLE_ROUND, Round, SourceState


@dataclass(frozen=True, eq=False, repr=False)
class Source(Displayed):
    """An estimated distribution of the targets. Immutable: `fa.resume` gives a new one."""

    state: SourceState

    async def sample(self, count: int, *, seed: int | None = None) -> Draws:
        """Draw the targets, inside their supports. Cancellation propagates.

        Args:
            count: The number of draws.
            seed: Fixes the draws. By default they are fresh.
        """
        flow, count = self._flow, self._checked_count(count)
        rng = generator(resolve_seed(seed), Stream.INFER)
        columns = await jobs.run(lambda job: flows.sample(flow, count, rng, job))
        return Draws(columns, "The source", warnings=self.warnings)

    async def log_prob(self, values: Any, *, nan: str = "error") -> Any:
        """The log density of `values` in the user's units. Cancellation propagates.

        Args:
            values: One value of each target, which gives a float, or many along a leading axis,
                which gives an array. Targets that are left out are marginalised.
            nan: `"missing"` reads NaN as a value that is left out, and `"error"` refuses it.
        """
        flow = self._flow

        def work(job: jobs.Job) -> Any:
            table, outside, many = read_values(self.state.problem, values, nan, job)
            for name in table.values:
                if name not in flow.problem.targets:
                    raise InvalidValueError(
                        f"{name!r} is no target, so the source has no density for it. Leave it out."
                    )
            density = np.where(outside, -np.inf, flows.log_density(flow, table, job))
            return density if many else float(density[0])

        return await jobs.run(work)

    async def simulate(
        self,
        count: int,
        *,
        seed: int | None = None,
        executor: ExecutorLike = None,
        concurrency: int | None = None,
        on_progress: OnProgress | None = None,
    ) -> Bank:
        """`fa.simulate`, with the targets drawn from this source. Cancellation propagates.

        Args:
            count: The number of rows.
            seed: Fixes the rows. By default they are fresh.
            executor: Where the simulator runs.
            concurrency: How many simulations may run at once.
            on_progress: Gets a `Progress` now and then.
        """
        state, flow, chosen = self.state, self._flow, resolve_seed(seed)
        state.require_task("Simulating")
        count = self._checked_count(count)
        options = Options(state.settings.failures, concurrency, executor=executor)
        return await jobs.run(
            lambda job: simulations.fresh_bank(state, flow, count, chosen, options, job),
            on_progress,
        )

    def _checked_count(self, count: int) -> int:
        count = whole_number("count", count, low=1)
        require_room(count * int(np.count_nonzero(flows.target_slots(self._flow.codec))))
        return count

    @property
    def method(self) -> str:
        """The method that estimated it."""
        return self.state.settings.method

    @property
    def history(self) -> tuple[Round, ...]:
        """One entry for each round."""
        return self.state.history

    @property
    def fitted(self) -> Fitted:
        """The posterior of one member of the population, with this source as its prior."""
        if self.method not in AVERAGING:
            raise _NoPosterior(f"{self.method!r} learns no posterior. For one, use method='pa'.")
        if self.state.fitted is None:
            raise _NoPosterior(f"The posterior is trained last. {_UNFINISHED}")
        return self.state.fitted

    @property
    def outcome(self) -> str:
        """`"settled"`, `"budget-exhausted"`, or for a checkpoint `"unfinished"`."""
        if not self.state.finished:
            return "unfinished"
        return "settled" if self.state.settled else EXHAUSTED

    @property
    def warnings(self) -> tuple[str, ...]:
        """A mismatch with the data, a pile at a bound, a source still moving, dropped rows."""
        state, found = self.state, [*self.state.notes, *self.state.dropped.warnings]
        if not state.finished:
            found.append(_UNFINISHED)
        elif state.history[-1].moving and not state.settled and self.method not in SINGLE_ROUND:
            found.append(
                f"The source was still moving in its last round, number {len(state.history)}. Go "
                "on with fa.resume(source, rounds=8)."
            )
        return tuple(found)

    @property
    def _flow(self) -> Fitted:
        if self.state.flow is None:
            raise UnsupportedError(f"No round has ended yet. {_UNFINISHED}")
        return self.state.flow

    def to_pandas(self) -> Any:
        """The history, with a row for each round. For draws, use what `sample` gives."""
        rows = []
        for entry in self.history:
            row = dict(vars(entry))
            for moment in "mean", "sd":
                elements = by_element({name: v[None] for name, v in row.pop(moment).items()})
                row |= {f"{moment} of {name}": value[0] for name, value in elements.items()}
            rows.append(row)
        return (
            require("pandas", "pandas")
            .DataFrame(rows, [row.pop("round") for row in rows])
            .rename_axis("round")
        )

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON: `method`, `outcome`, `warnings` and `history`."""
        parts = {part: getattr(self, part) for part in ("method", "outcome", "warnings")}
        return json_ready(parts | {"history": [vars(entry) for entry in self.history]})

    def _card(self) -> Card:
        rows = [
            (
                e.round,
                f"{e.c2st:.3f}" if e.c2st else "",
                f"{e.step:.2f}",
                e.moving,
                f"{e.simulations:,}",
            )
            for e in self.history
        ]
        headings = "round", "C2ST", "step", "moving", "simulations"
        title = f"Source by {self.method!r}: {self.outcome}"
        return Card(title, headings, rows, len(rows), self.warnings)

    def __repr__(self) -> str:
        scores = [entry.c2st for entry in self.history if entry.c2st is not None]
        return (
            f"<Source by {self.method!r}: {self.outcome} after {len(self.history)} rounds"
            f"{f', C2ST {scores[-1]:.2f}' if scores else ''}, {len(self.warnings)} warnings>"
        )


_UNFINISHED = "This checkpoint is of an unfinished estimation. Continue it with fa.resume."


class _NoPosterior(UnsupportedError, AttributeError):
    """An AttributeError too, so that `hasattr(source, "fitted")` answers."""
