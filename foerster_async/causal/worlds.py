"""`fa.worlds`."""

import contextlib
import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from foerster_async.causal.abduction import Abduction, causal_task, recover
from foerster_async.causal.boundaries import BoundaryFacts, BoundaryReplayer
from foerster_async.causal.compiled_facts import CompiledFacts
from foerster_async.causal.draws import Draws, require_room
from foerster_async.causal.interventions import Intervention, read_world
from foerster_async.causal.replaying import Replayer
from foerster_async.compiler.interpreter import CHANGING_SITES
from foerster_async.compiler.task import Task
from foerster_async.data.frames import json_ready, stacked_frames
from foerster_async.data.members import Members
from foerster_async.errors import (
    InvalidTypeError,
    InvalidValueError,
    SimulatorError,
    UnknownNameError,
    UnsupportedError,
)
from foerster_async.fitted.model import Fitted
from foerster_async.inference import exports
from foerster_async.inference.posterior import Posterior
from foerster_async.model.names import Name, NameIndex, Names
from foerster_async.runtime import jobs
from foerster_async.runtime.display import SHOWN_ROWS, Card, Displayed
from foerster_async.runtime.progress import OnProgress
from foerster_async.runtime.seeds import resolve_seed


class Worlds(Mapping[Hashable, Draws], Displayed):
    """`worlds[world][site]` is an array. Draw i has the same noise in every world."""

    def __init__(self, draws: Mapping[Hashable, Draws], abduction: Abduction) -> None:
        self._draws = draws
        self.abduction = abduction
        """The noise that all the worlds share."""

    @property
    def factual(self) -> Draws:
        """The world with no intervention."""
        return self.abduction.values

    @property
    def warnings(self) -> tuple[str, ...]:
        """Those of the posterior and of the abduction."""
        return self.abduction.warnings

    @property
    def members(self) -> Members:
        """The counts and labels of the observation's plates."""
        return self.abduction.posterior.members

    @property
    def labels(self) -> Mapping[Name, list[Any]]:
        """For each `repeat` and `scan`, its members' labels in the order of its axis."""
        return self.members.labels

    def __getitem__(self, world: Hashable) -> Draws:
        if world not in self._draws:
            raise UnknownNameError(f"There is no world {world!r}, only {list(self._draws)[:12]}.")
        return self._draws[world]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._draws)

    def __len__(self) -> int:
        return len(self._draws)

    def to_pandas(self) -> Any:
        """One DataFrame of all the worlds, whose index is (world, draw)."""
        return stacked_frames({name: draws.to_pandas() for name, draws in self.items()}, "world")

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON: `worlds`, each with its draws, `warnings` and any `labels`."""
        columns = {str(name): dict(draws) for name, draws in self.items()}
        labels = {"labels": self.labels} if self.labels else {}
        return json_ready({"worlds": columns, "warnings": self.warnings, **labels})

    def to_arviz(
        self, dims: exports.Dims | None = None, coords: Mapping[str, Any] | None = None
    ) -> exports.Container:
        """The draws as the group `posterior` of ArviZ's container, with an axis named `world`.

        Args:
            dims: Names for the axes of some sites. Those of plates are named already.
            coords: Labels for the entries of some axes.
        """
        columns = {name: draws.columns for name, draws in self.items()}
        return exports.of_draws(columns, self.members, dims, coords, "world")

    def _card(self) -> Card:
        shown = {"factual": self.factual} | {repr(name): self[name] for name in list(self)[:8]}
        summaries = [draws.summary(list(draws)[: SHOWN_ROWS + 1]) for draws in shown.values()]
        elements = dict.fromkeys(name for summary in summaries[::-1] for name in summary)
        rows = (
            [name, *(summary[name].brief() if name in summary else "" for summary in summaries)]
            for name in elements
        )
        title = f"{len(self):,} worlds of {self.abduction.draws:,} draws"
        return Card(title, ["", *shown], rows, len(elements), self.warnings)

    def __repr__(self) -> str:
        return f"<Worlds {list(self._draws)[:12]} of {self.abduction.draws:,} draws>"


async def worlds(
    fitted: Fitted | Task,
    posterior: Posterior | Abduction,
    interventions: Mapping[Any, Mapping[Name, Intervention]],
    *,
    targets: Names | None = None,
    seed: int | None = None,
    on_progress: OnProgress | None = None,
) -> Worlds:
    """Replay the simulator on each draw's own noise, once for each named set of interventions.

    A site that nothing upstream has changed keeps its factual value exactly. Cancellation
    propagates.

    Args:
        fitted: The model or task that the posterior came from. It must be declared `causal=True`.
        posterior: What `infer` gave, or an `Abduction` of it.
        interventions: For each world's name, a mapping from sites to `do`, `shift` or `replace`.
        targets: The sites to give. Only they have to be replayable.
        seed: Fixes the noise that has to be drawn. An `Abduction` has it already.
        on_progress: A plain or async function that is given each `Progress`.
    """
    abducted = posterior if isinstance(posterior, Abduction) else None
    draws = posterior.posterior if isinstance(posterior, Abduction) else posterior
    task = causal_task(fitted, draws, "worlds")
    if not isinstance(interventions, Mapping):
        raise InvalidTypeError(
            "The worlds must be a mapping, such as {'my world': {'z': fa.do(0.0)}}, not "
            f"{type(interventions).__name__}."
        )
    fixed = resolve_seed(seed)

    def work(job: jobs.Job) -> Worlds:
        sites = task.resized(draws.members.table.lengths).ordered_sites
        require_room(draws.draws * len(interventions) * sum(math.prod(s.shape) for s in sites))
        abduction = abducted or recover(task, draws, False, fixed, job)
        facts = abduction.facts
        replayer: Any  # each kind runs only the worlds that it has prepared itself
        if isinstance(facts, BoundaryFacts):
            replayer = BoundaryReplayer(facts, job)
            shown = _shown(replayer.names, targets)
        else:
            assert isinstance(facts, CompiledFacts)
            shown = _shown(NameIndex(task.sites), targets)
            replayer = Replayer(facts, shown, job)
        prepared = {}
        done: dict[Hashable, Draws] = {}
        for name, given in interventions.items():
            changes = read_world(name, given, replayer.names, replayer.type_of, facts.groups)
            with _naming(name):
                prepared[name] = replayer.prepare(changes)
        for name, world in prepared.items():
            job.report("worlds", len(done), len(prepared))
            with _naming(name):
                columns, absent = replayer.run(world)
            if shown:
                others = (site for site in (*task.sites, *columns) if site not in shown)
                absent = {**absent, **dict.fromkeys(others, "it was left out by targets=.")}
                columns = {site: columns[site] for site in columns if site in shown}
            done[name] = abduction.draws_of(columns, f"The world {name!r}", absent)
        job.report("worlds", len(done), len(prepared))
        return Worlds(done, abduction)

    return await jobs.run(work, on_progress)


def _shown(names: NameIndex, targets: Names | None) -> set[Name]:
    shown = set() if targets is None else set(names.expand(targets, "targets"))
    if targets is not None and not shown:
        raise InvalidValueError("targets is empty. Name at least one site, or leave it out.")
    return shown


@contextlib.contextmanager
def _naming(world: Hashable) -> Iterator[None]:
    """Says which world failed, and gives the repair that suits a world whose sites changed."""
    try:
        yield
    except Exception as error:
        error.add_note(f"In the world {world!r}.")
        if isinstance(error, SimulatorError) and CHANGING_SITES in str(error):
            raise UnsupportedError(
                f"The world {world!r} has a site that is newly reached, skipped or reshaped, for "
                f"which the facts hold no noise. {str(error).replace(CHANGING_SITES, '')}Draw it "
                "in every run, and ignore it where it is not needed."
            ) from error
        raise
