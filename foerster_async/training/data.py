"""Which rows a training run learns from and is checked on, at first and when it is resumed."""

import contextlib
import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from foerster_async.compiler.design import shuffled
from foerster_async.compiler.problem import Problem
from foerster_async.compiler.task import Task
from foerster_async.data.bank import Bank
from foerster_async.data.codec import Columns
from foerster_async.data.failures import Dropped, Failures
from foerster_async.errors import InvalidValueError, SimulationError
from foerster_async.fitted.model import Fitted, Provenance
from foerster_async.model.names import Name
from foerster_async.model.supports import Finite, Real
from foerster_async.networks.contract import Backend
from foerster_async.runtime.arguments import whole_number
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream
from foerster_async.simulation.rows import no_simulator
from foerster_async.simulation.seeding import Seeding
from foerster_async.simulation.simulate import Options, collect
from foerster_async.simulation.store import Store
from foerster_async.training.budget import Holdout

ROW_BY_ROW_SIMULATIONS, ROW_BY_ROW_VALUES = 10_000, 50_000_000
ROW_BY_ROW_MEMBERS, FEWEST_OF_LONG_ROWS = 2_000_000, 64
"""Each member of a plate is a run of its own generator, so long rows are simulated less often."""
FEWEST_ROWS = 2
HOLDOUT_SHARE = 0.1
HOLDOUT_ROWS = 4096
POOL_ROWS, POOL_VALUES, FEWEST_IN_A_POOL = 32768, 2**21, 16
SAMPLE_VALUES = 512


def streams(task: Task) -> bool:
    """Whether fresh rows are nearly free. A batched boundary may still be costly."""
    return task.plan() is not None


def plan_data(
    task: Task,
    simulations: int | Bank | None,
    holdout: Holdout,
    seed: int,
    failures: Failures | None,
    problem: Problem,
) -> Provenance:
    """What to run and what to set aside. `problem` is the model's."""
    bank = simulations if isinstance(simulations, Bank) else None
    count = len(_own(bank, task)) if bank is not None else _count(task, simulations)
    failures = failures or (Failures() if bank is None else bank.failures)
    set_aside = extra = 0
    notes: tuple[str, ...] = ()
    if holdout.fraction is not None:
        if count is None:
            raise InvalidValueError("Holdout(fraction=) splits a bank. Give simulations= as well.")
        set_aside = max(round(holdout.fraction * count), 1)
    elif holdout.simulations is not None:
        given = holdout.simulations
        extra = len(_own(given, task)) if isinstance(given, Bank) else given
    elif count is None or (streams(task) and (bank is None or bank.seed is not None)):
        extra = min(HOLDOUT_ROWS, pool_rows(task))
    else:
        set_aside = min(int(HOLDOUT_SHARE * count), HOLDOUT_ROWS)
        if bank is not None and set_aside:
            notes = (
                f"The bank's last {set_aside:,} rows were set aside to notice overfitting. If its "
                "rows depend on each other, give a separate bank with Holdout(simulations=bank). "
                "Holdout(fraction=) sets the share, and Holdout(simulations=0) trains on all.",
            )
    if count is not None and count - set_aside < FEWEST_ROWS:
        raise InvalidValueError(f"Training needs at least {FEWEST_ROWS} rows beside the holdout.")
    held = holdout.simulations
    return Provenance(
        seed,
        count,
        None if bank is None else _digest(bank, problem),
        set_aside,
        extra,
        _digest(held, problem) if isinstance(held, Bank) else None,
        holdout.every,
        holdout.cases,
        failures,
        Dropped() if bank is None else bank.dropped,
        notes=notes,
    )


def same_data(
    task: Task,
    fitted: Fitted,
    simulations: int | Bank | None,
    holdout: Holdout,
    failures: Failures | None,
) -> Provenance:
    """The model's provenance, once what the user gives on resuming is seen to be the same."""
    before, problem = fitted.provenance, fitted.problem
    if isinstance(simulations, Bank):
        if _digest(simulations, problem) != before.bank:
            was = "another bank" if before.bank else "rows of its own: leave simulations= out"
            raise InvalidValueError(
                f"The bank's fingerprint differs: this model was trained on {was}. To learn from "
                "other rows, train a new model."
            )
    elif before.bank is not None:
        raise InvalidValueError("This model was trained on a bank. Give it again, as simulations=.")
    elif simulations is not None and _count(task, simulations) != before.simulations:
        was = f"{before.simulations:,} rows" if before.simulations else "a stream"
        raise InvalidValueError(
            f"The bank differs: this model was trained on {was}. Leave simulations= out."
        )
    if holdout.simulations is not None or holdout.fraction is not None or before.holdout_bank:
        now = plan_data(
            task, simulations or before.simulations, holdout, before.seed, None, problem
        )
        if any(
            getattr(now, f) != getattr(before, f)
            for f in ("set_aside", "holdout_rows", "holdout_bank")
        ):
            repair = "Give the same holdout bank again." if before.holdout_bank else "Leave it out."
            raise InvalidValueError(f"The holdout differs from the one used before. {repair}")
    every, cases = holdout.every or before.every, holdout.cases or before.cases
    failures = failures or before.failures
    return dataclasses.replace(before, every=every, cases=cases, failures=failures)


def seed_of_store(task: Task, provenance: Provenance, store: Path, job: Job) -> int:
    """A store that has been used keeps its seed, and a new one takes that of the training."""
    seed = None if (store / "rows").exists() else provenance.seed
    with contextlib.closing(Store(store, task, seed, provenance.failures, job)) as opened:
        return opened.header.seed


def require_usable(store: Path | None, provenance: Provenance) -> None:
    """Refuse a `store` that this run cannot use, or the lack of one that it needs."""
    if store is None:
        if provenance.store_seed is not None:
            raise InvalidValueError(
                "This model was trained on the rows of a store. Give it again, as store=. If it is "
                "gone, name a new folder, and the same rows are simulated again."
            )
    elif provenance.bank is not None:
        raise InvalidValueError(
            "store= keeps the rows that training simulates, and a bank has its rows already. Leave "
            "store= out, or give a count as simulations=."
        )
    elif provenance.simulations is None:
        raise InvalidValueError(
            "store= keeps a fixed number of rows, and this batched simulator streams fresh ones. "
            "Leave store= out, or train with a count as simulations=."
        )


@dataclass(frozen=True)
class Data:
    training: Columns
    """The bank's rows, or the first pool of a stream."""
    holdout: Columns | None
    dropped: Dropped


def gather(
    task: Task,
    provenance: Provenance,
    simulations: int | Bank | None,
    holdout: Holdout,
    options: Options,
    store: Path | None,
    kept: Store | None,
    backend: Backend | None,
    job: Job,
) -> Data:
    """`store` is the user's folder. Without one, `kept` may hold the rows of a checkpoint."""
    options = dataclasses.replace(options, failures=provenance.failures)
    if provenance.simulations is None:
        task = task.resized(sample_lengths(task.problem, backend))
    if isinstance(simulations, Bank):
        bank = simulations
    elif provenance.simulations is None:
        bank = stream_pool(task, provenance, 0, job)
    else:
        seeding = Seeding(provenance.seed, Stream.TRAIN_ROWS)
        if provenance.store_seed is not None:
            seeding = Seeding(provenance.store_seed)
        bank = _simulate(task, provenance.simulations, seeding, options, job, store, kept)
    rows = variables(bank)
    held: Columns | None = None
    if provenance.set_aside and provenance.simulations:
        cut = len(bank) - math.ceil(provenance.set_aside * len(bank) / provenance.simulations)
        rows, held = ({n: c[part] for n, c in rows.items()} for part in np.s_[:cut, cut:])
    elif isinstance(holdout.simulations, Bank):
        held = variables(holdout.simulations)
    elif provenance.holdout_rows:
        options = dataclasses.replace(options, phase=None if streams(task) else "simulate")
        seeding = Seeding(provenance.seed, Stream.HOLDOUT_ROWS)
        held = variables(_simulate(task, provenance.holdout_rows, seeding, options, job, store))
    if len(next(iter(rows.values()))) < FEWEST_ROWS:
        raise SimulationError(
            f"Training needs at least {FEWEST_ROWS} rows beside the holdout, so simulate more. "
            + " ".join(bank.dropped.warnings)
        )
    return Data(rows, held, bank.dropped)


def pool_rows(task: Task) -> int:
    """A power of two, so that pools are made of the program's whole blocks."""
    return min(POOL_ROWS, 1 << max((POOL_VALUES // _width(task)).bit_length() - 1, 6))


def _width(task: Task | Problem) -> int:
    """The numbers in one row."""
    return sum(math.prod(variable.shape) for variable in task.schema.values())


def pool_passes(task: Task) -> int:
    """How often a streamed row is used, each time under a new mask: more, the more it costs."""
    plan = task.plan()
    assert plan is not None and task.program is not None
    cost = plan.cost + 100 * task.noise_width + 5000 * task.program.expressions.rounds_coarsely
    return int(np.clip(math.ceil(cost / 3000), 1, 6))


def row_seconds(task: Task) -> float:
    """About what a stream spends on simulating and encoding, for each row of a batch."""
    plan = task.plan()
    assert plan is not None
    values = sum(
        # Counts and bounded values mostly come from inverting a distribution function.
        math.prod(variable.shape) * (5e-8 if isinstance(variable.support, Real | Finite) else 3e-7)
        for variable in task.schema.values()
    )
    return (values + 1e-9 * plan.cost + 2e-8 * task.noise_width) / pool_passes(task)


def stream_pool(
    task: Task,
    provenance: Provenance,
    number: int,
    job: Job,
    parts: int = 1,
    stream: Stream = Stream.TRAIN_ROWS,
) -> Bank:
    """Where several pools are held at once, each has one of so many `parts` of the usual rows."""
    size, first = max(pool_rows(task) // parts, FEWEST_IN_A_POOL), number * POOL_ROWS
    rows, options = range(first, first + size), Options(provenance.failures, phase=None)
    return collect(task, rows, Seeding(provenance.seed, stream), options, job).bank()


def sample_lengths(problem: Problem, backend: Backend | None) -> dict[Name, int]:
    """The lengths of the plates in the rows that the scaling and the first weights are fitted to.

    Many short rows say more than a few long ones. A series is cut last, since it may drift.
    """
    plates = [plate for plate in problem.plates if plate.fewest < plate.most]
    lengths = {plate.name: plate.most for plate in problem.plates}
    if backend is not None and not backend.any_lengths:
        return lengths
    for ordered, most_values in (False, SAMPLE_VALUES), (True, 8 * SAMPLE_VALUES):
        names = [plate.name for plate in plates if plate.ordered == ordered]
        while names and _width(problem.resized(lengths)) > most_values:
            if lengths[longest := max(names, key=lengths.__getitem__)] < 8:
                break
            lengths[longest] //= 2
    return lengths


def cut_to(problem: Problem, columns: Columns, rng: np.random.Generator) -> Columns:
    """Some members of each plate, as many as the problem has room for."""
    columns = shuffled(problem, columns, rng)
    return {n: columns[n][:, *map(slice, v.shape)] for n, v in problem.schema.items()}


def _simulate(
    task: Task,
    count: int,
    seeding: Seeding,
    options: Options,
    job: Job,
    folder: Path | None,
    store: Store | None = None,
) -> Bank:
    with contextlib.ExitStack() as stack:
        if folder is not None:
            # A store knows its seed but not its stream, so each other stream has one of its own.
            if seeding.stream != Stream.SIMULATE:
                folder /= f"{seeding.stream.name.lower()}-{seeding.seed:x}"
            store = Store(folder, task, seeding.seed, options.failures, job)
            stack.callback(store.close)
        return collect(task, range(count), seeding, options, job, store).bank()


def variables(bank: Bank) -> Columns:
    """The bank's columns, without those of hidden and derived sites."""
    return {name: bank.columns[name] for name in bank.problem.schema}


def _count(task: Task, simulations: object) -> int | None:
    if task.simulator is None:
        raise no_simulator()
    if simulations is not None:
        return whole_number("simulations, unless it is a Bank,", simulations, low=FEWEST_ROWS)
    if task.compilation.awaits:
        raise InvalidValueError(
            "This simulator awaits something, so each run may cost time or money. Say how often to "
            "run it: train(task, simulations=5000), or pass a bank from fa.simulate."
        )
    if streams(task):
        return None
    members = max(math.prod(site.lengths) for site in task.sites.values())
    affordable = max(ROW_BY_ROW_MEMBERS // members, FEWEST_OF_LONG_ROWS)
    return min(ROW_BY_ROW_SIMULATIONS, ROW_BY_ROW_VALUES // _width(task), affordable)


def _own(bank: Bank, task: Task) -> Bank:
    if cause := task.difference(bank.problem):
        raise InvalidValueError(
            f"The bank was made for another task. {cause} If its rows suit this one too, rebuild "
            "it with fa.Bank.from_columns(task, bank.columns)."
        )
    return bank


def _digest(bank: Bank, problem: Problem) -> str:
    """The bank's fingerprint under `problem`, since two compilations of one task may differ."""
    return dataclasses.replace(bank, problem=problem).fingerprint
