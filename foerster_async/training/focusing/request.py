"""The options of `train`, `resume` and `refine`, as they apply to focusing."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from foerster_async.compiler.task import Task
from foerster_async.data.bank import Bank
from foerster_async.data.ordering import in_canonical_order
from foerster_async.data.tables import Table
from foerster_async.errors import InvalidValueError
from foerster_async.fitted.files import freeze, require_storable
from foerster_async.fitted.model import Fitted, Provenance
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime.arguments import whole_number
from foerster_async.runtime.files import require_writable, write_atomically
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import resolve_seed
from foerster_async.simulation.simulate import Options
from foerster_async.simulation.store import Store
from foerster_async.training.budget import Budget
from foerster_async.training.focusing import model
from foerster_async.training.focusing.experiments import Setup
from foerster_async.training.kept_rows import with_kept_rows

MOST_SIMULATIONS = 1_000_000


@dataclass(frozen=True)
class FocusRequest:
    simulations: int | None
    seconds: float
    options: Options
    store: Path | None
    checkpoint: Path | None

    @classmethod
    def of(
        cls,
        simulations: int | Bank | None,
        budget: Budget,
        options: Options,
        store: Path | None,
        checkpoint: Path | None = None,
        **unused: object,
    ) -> Self:
        """`unused` are the options of a network, which are refused if they were given."""
        given = [f"{name}=" for name, value in unused.items() if value is not None]
        given += ["a budget other than seconds"] * (budget != Budget(seconds=budget.seconds))
        if given:
            raise InvalidValueError(
                "A focused model has no network, and chooses its own estimators and held-out rows, "
                f"so it takes no {given[0].removeprefix('a ')}. Leave that out."
            )
        if isinstance(simulations, Bank):
            raise InvalidValueError(
                "Focusing chooses where to simulate, so simulations must be a number of runs. To "
                "start from a bank, train on it, and call fa.refine(..., simulations=...)."
            )
        if simulations is not None:
            simulations = whole_number("simulations", simulations, low=1, high=MOST_SIMULATIONS)
        return cls(simulations, budget.seconds or math.inf, options, store, checkpoint)

    def train(
        self, task: Task, observed: Any, nan: str, seed: int | None, validator: object, job: Job
    ) -> Fitted:
        """If a `validator` has a count of `simulations`, those are taken out of the cap."""
        table, simulations = model.read_focus(task, observed, nan, job), self.simulations
        if simulations is not None:
            simulations -= getattr(validator, "simulations", 0)
        return self._run(task, seed, job, lambda setup: model.focus(setup, table, simulations))

    def refine(
        self,
        trained: Fitted | Task,
        observation: Table,
        draws: Mapping[Name, Array],
        seed: int | None,
        job: Job,
    ) -> Fitted:
        """The first round is aimed by `draws`, the columns of a rough posterior."""
        if isinstance(trained, Fitted):
            trained.require_priors("Refining by simulations", "Use the posterior as it is.")
            trained = trained.require_task("Refining by simulations")
        if observation.bounds:
            raise InvalidValueError(
                "Rounds of simulations cannot use fa.between. Write the censoring into the "
                "simulator, or leave simulations= out for an exact answer."
            )
        problem = trained.problem
        table = in_canonical_order(problem, observation.trimmed(problem))
        # The members of a plate may have changed places.
        shared = {name for name in draws.keys() & problem.schema if not problem.plates_of[name]}
        guess = {name: draws[name] for name in shared}
        return self._run(
            trained, seed, job, lambda m: model.focus(m, table, self.simulations, guess)
        )

    def resume(self, fitted: Fitted, job: Job) -> Fitted:
        task, seed = fitted.require_task("Resuming"), fitted.provenance.seed

        def add_rounds(setup: Setup) -> Fitted:
            # Each group's folder in a store has its own seed, and the model records only the first.
            return model.add_rounds(replace(setup, any_seed=True), fitted, self.simulations)

        return self._run(task, seed, job, add_rounds)

    def _run(
        self, task: Task, seed: int | None, job: Job, play: Callable[[Setup], Fitted]
    ) -> Fitted:
        """Without a store, the runs are kept beside the checkpoint until the model is written."""
        chosen = resolve_seed(seed)
        if self.checkpoint is not None:
            require_storable(task.problem, None)
            require_writable(self.checkpoint)

        def with_store(kept: Store | None) -> Fitted:
            folder, deadline = kept.path if kept else self.store, job.seconds + self.seconds
            fitted = play(Setup(task, chosen, seed is None, self.options, folder, job, deadline))
            if self.checkpoint is not None:
                write_atomically(self.checkpoint, freeze(fitted))
            return fitted

        provenance = Provenance(chosen, self.simulations, failures=self.options.failures)
        return with_kept_rows(task, provenance, None if self.store else self.checkpoint, with_store)
