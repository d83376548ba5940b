"""The joint density of one observation and its unknowns, as a target for the samplers."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from foerster_async.compiler.interpreter import Interpreter, Rows
from foerster_async.compiler.task import Task
from foerster_async.data.tables import Table
from foerster_async.density import centring
from foerster_async.density.blocks import blocks_of
from foerster_async.density.evaluation import evaluation_for
from foerster_async.density.interpreters import (
    Completer,
    Conditions,
    ExampleKeeper,
    Locator,
    Scorer,
    Standardiser,
)
from foerster_async.density.label_modes import FEW_LABELS, modes_given_labels
from foerster_async.density.observed import Observed
from foerster_async.density.packing import Data
from foerster_async.density.roles import Role, Unknowns
from foerster_async.density.runs import Runner
from foerster_async.density.transforms import Transform
from foerster_async.density.unknowns import INSTEAD, NoDensity, censored_elements, find_unknowns
from foerster_async.errors import SimulationError
from foerster_async.model.distributions import LogNormal
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.samplers.target import Blocks, Target, Traced

if TYPE_CHECKING:
    from foerster_async.density.compiled import CompiledDensity

Guess = Callable[[Sequence[Name], int, np.random.Generator], Mapping[Name, Array]]
"""Gives so many rough draws of some variables."""

EXAMPLE_RUNS, COMPARED_ROWS = 64, 32
NEGLIGIBLE_CHANGE = 0.002
"""New coordinates are not worth having if the old ones explain all but this of their variance."""
MOST_GUESSED = 64
"""Of more unknowns, a network's draws take longer than they save."""


def unknowns_of(
    runner: Runner, observation: Table, rng: np.random.Generator, row_by_row: bool
) -> Unknowns:
    """Without `row_by_row`, raises a bare `NoDensity` rather than run the plain simulator."""
    terms = runner.terms

    def find_examples(missing: Collection[int]) -> None:
        if not row_by_row:
            raise NoDensity
        for _ in range(EXAMPLE_RUNS):
            runner.run(
                lambda rows: ExampleKeeper(rows, missing, terms.examples),
                np.zeros(1),
                missing,
                (),
                rng,
            )
            if terms.examples.keys() >= set(missing):
                return
        raise SimulationError(
            f"All of {EXAMPLE_RUNS} runs of the simulator failed, so an exact answer has nothing "
            "to go on. Narrow the priors to where it works."
        )

    problem, censored = runner.task.problem, censored_elements(observation)
    counts = [observation.counts_of(problem, plate) for plate in problem.plates]
    masks = [*observation.present.values(), *censored.values(), *counts]
    key = tuple(observation.present), tuple(censored), b"".join([m.tobytes() for m in masks])
    return terms.remembered(
        key, lambda: find_unknowns(runner.task, terms, observation, find_examples)
    )


class Joint(Target):
    """Labels are summed out where JAX evaluates it, and are otherwise coordinates too."""

    def __init__(
        self,
        original: Task,
        runner: Runner,
        unknowns: Unknowns,
        observation: Table,
        guess: Guess | None,
        report: Callable[[str, int], None],
        observations: int = 1,
        may_compile: bool = True,
    ) -> None:
        """
        Args:
            original: The task before it was resized. All its sizes share what is compiled.
            runner: Runs the task at the observation's lengths.
            unknowns: What `unknowns_of` gives.
            observation: A table of one row.
            guess: A network's rough draws, if there is a network.
            report: Is told of each phase and number of evaluations, and may raise to stop.
            observations: How many like this one the caller has.
            may_compile: If False, NumPy evaluates it.
        """
        self.runner, self._guess, self._report = runner, guess, report
        self._original, self._observation = original, observation
        self._observed = Observed.of(runner.task.problem, unknowns, observation)
        self._evaluation = evaluation_for(original, runner.terms, unknowns)
        self.batched = self._evaluation.batched
        self.in_jax = may_compile and self._evaluation.prefers_jax(observations)
        self.unknowns = unknowns.without_labels() if self.in_jax else unknowns
        self.size = self.unknowns.size
        self.cost = self._evaluation.cost
        self.has_funnel = bool(self.unknowns.recentred.any())
        self.has_gradient = self._evaluation.may_compile and (self.in_jax or not unknowns.labels)
        self._with_labels = unknowns
        self._label_modes: Array | None = None
        # The model as it is written. No other centring is safe before the scales are known.
        self._centring = np.zeros((len(centring.Centring._fields), self.size))

    def check(self, phase: str, evaluations: int = 0) -> None:
        self._report(phase, evaluations)

    def log_density(self, points: Array, exploring: bool = True) -> Array:
        self._report("weigh", len(points))
        if self.in_jax:
            totals = self._compiled.log_density(self._data, points, self.runner.check)
        else:
            run = self._run(len(points), points)
            wanted, given = self._evaluation.wanted, self.unknowns.inputs
            self.runner.run(
                lambda rows: Scorer(rows, run), run.totals, wanted, given, exploring=exploring
            )
            totals = run.totals
        if (infinite := totals == np.inf).any() and not np.isfinite(totals).any():
            roles = self.unknowns.roles.values()
            names = ", ".join([repr(role.site.name) for role in roles if role.observed][:8])
            raise NoDensity(
                f"The density of the observed {names} is infinite: a value lies on a bound of its "
                "distribution. Give the value before it was rounded."
            )
        return np.where(infinite, -np.inf, totals)

    def traced(self) -> Traced | None:
        compiled = self._evaluation.differentiable if self.has_gradient else None
        if compiled is None:
            return None
        return Traced(compiled.traceable, self._data, self._data.width(self.size))

    def blocks(self) -> Blocks | None:
        return self._blocks

    @functools.cached_property
    def _blocks(self) -> Blocks | None:
        return blocks_of(self.unknowns)

    def dispersed(self, count: int, rng: np.random.Generator) -> Array:
        return self._located(count, {}, rng)

    def guesses(self, count: int, rng: np.random.Generator) -> Array:
        if self._label_modes is None:
            self._label_modes = np.zeros((0, self.size))
            if not self.has_funnel and 0 < self._with_labels.size - self.size <= FEW_LABELS:
                model = self._original, self.runner, self._with_labels
                unsummed = Joint(*model, self._observation, None, self._report, may_compile=False)
                self._label_modes = modes_given_labels(unsummed, rng)
        return np.concatenate([self._label_modes, self._learned(count, rng)])[:count]

    def _learned(self, count: int, rng: np.random.Generator) -> Array:
        schema = self.runner.task.schema if self.size <= MOST_GUESSED else ()
        names = [r.site.name for r in self._with_coordinates if r.site.name in schema]
        values = self._guess(names, count, rng) if self._guess and names and count else {}
        if not values:
            return np.zeros((0, self.size))
        sites = self.runner.task.sites  # the network may have drawn room for more members
        values = {
            name: column[:, *map(slice, sites[name].shape)] for name, column in values.items()
        }
        points = self._located(len(values[names[0]]), values, rng)
        return points[np.isfinite(points).all(1)]

    @np.errstate(all="ignore")
    def recentred(self, points: Array, gradients: Array | None = None) -> tuple[Self, Array]:
        chosen = self.unknowns.recentred
        draws = self._standardised(points)[..., chosen]
        fitted = centring.fit(
            centring.Standardised(*draws[:, : len(points if gradients is None else gradients)]),
            None if gradients is None else gradients[:, chosen],
            centring.Centring(*self._centring[:, chosen]),
        )
        moved = points.copy()
        moved[:, chosen] = centring.coordinates(centring.Standardised(*draws), fitted)
        old, new = (each[:, chosen] - each[:, chosen].mean(0) for each in (points, moved))
        explained = (old * new).sum(0) ** 2 / ((old**2).sum(0) * (new**2).sum(0))
        if not np.isfinite(moved).all() or explained.mean() > 1 - NEGLIGIBLE_CHANGE:
            return self, points
        changed = copy.copy(self)
        vars(changed).pop("_data", None)
        changed._centring = self._centring.copy()
        changed._centring[:, chosen] = fitted
        return changed, moved

    def _standardised(self, points: Array) -> Array:
        """The parts of `Standardised` for each point and coordinate. Only the recentred count."""
        if not self._recentres_in_jax:
            run, found = self._run(len(points), points), np.full((4, *points.shape), np.nan)
            self._visit(functools.partial(Standardiser, run=run, found=found), run, None)
            return found
        values, location, scale = self._compiled.recentred(self._data, points, self.runner.check)
        for role in self._with_coordinates:
            if type(self.runner.terms.examples[role.site.index]) is LogNormal:
                assert role.columns is not None
                columns = role.columns[role.placed]
                values[:, columns] = np.log(values[:, columns])
        residual = (values - location) / scale
        return np.array([location, scale, residual, -residual])

    @property
    def _recentres_in_jax(self) -> bool:
        return self.in_jax and self._evaluation.recentres_in_jax

    def require_sound(self, rng: np.random.Generator) -> None:
        """Raise the simulator's own errors on ordinary values, where they are no impossibility.

        Refuse a density that moves with randomness from outside the sites.
        """
        runner, task = self.runner, self.runner.task
        if self.batched:
            return
        points = self.dispersed(COMPARED_ROWS, rng)
        points = points[np.isfinite(points).all(1)]
        first = self.log_density(points, exploring=False)
        if max(self.unknowns.roles, default=-1) < task.unseen_from:
            return
        runner.seeding = dataclasses.replace(runner.seeding, path=(1,))
        if not np.allclose(first, self.log_density(points), rtol=1e-6, atol=1e-6):
            site = task.ordered_sites[task.unseen_from]
            raise NoDensity(
                f"From site {site.name!r} at {site.location} on, the simulator is implicit: it has "
                "randomness outside its sites (an await, rng() or an unseeded generator), so it "
                "has no density, which an exact answer needs. Draw that randomness with sample(). "
                f"Otherwise: {INSTEAD}"
            )

    def complete(
        self, points: Array | None, count: int, names: Sequence[Name], rng: np.random.Generator
    ) -> tuple[dict[Name, Array], Array]:
        """The sites in `names` at each point, or else from the prior; and which runs succeeded."""
        values: dict[Name, Array] = {}
        if self.in_jax and self.unknowns.labels and points is not None:
            drawn = self._compiled.draw_labels(self._data, points, rng, self.runner.check)
            shapes = {name: self.runner.task.sites[name].shape for name in drawn}
            values = {name: drawn[name][:, *map(slice, shapes[name])] for name in drawn}
        if self._recentres_in_jax and points is not None:
            found = self._compiled.recentred(self._data, points, self.runner.check)[0]
            for role in self._with_coordinates:
                if role.transform is Transform.RECENTRED and role.all_free:
                    values[role.site.name] = found[:, role.columns]
        wanted, given = self.completion(names, values)
        run, task = self._run(count, points, values), self.runner.task
        keep = [name for name in names if task.sites[name].index in wanted]
        columns = dict(values)
        if wanted:
            columns |= self.runner.run(
                lambda rows: Completer(rows, run), run.totals, wanted, given, rng, keep
            )
        for name in names:
            if name not in columns and (column := self._observed.values.get(name)) is not None:
                columns[name] = np.broadcast_to(column, (count, *task.sites[name].shape))
        return columns, run.totals > -np.inf

    def completion(
        self, names: Sequence[Name], values: Collection[Name] = ()
    ) -> tuple[set[int], set[int]]:
        """The sites that have to be run for `names`, and those whose values are at hand."""
        terms, sites = self.runner.terms, self.runner.task.sites
        given = {
            index
            for index, role in self.unknowns.roles.items()
            if role.all_seen or (role.all_free and role.site.name in values)
        }
        guards = set(range(terms.own, len(terms.sites))) - self.unknowns.guards.keys()
        return {sites[name].index for name in names} - given | guards, given

    @functools.cached_property
    def _with_coordinates(self) -> list[Role]:
        return [role for role in self.unknowns.roles.values() if role.columns is not None]

    @property
    def _compiled(self) -> "CompiledDensity":
        compiled = self._evaluation.compiled
        assert compiled
        return compiled

    @functools.cached_property
    def _packed(self) -> Data:
        return self._compiled.data(self.runner.terms, self.unknowns, self._observed)

    @functools.cached_property
    def _data(self) -> Data:
        return self._packed.with_centring(self._centring)

    def _run(
        self, count: int, points: Array | None, values: Mapping[Name, Array] | None = None
    ) -> Conditions:
        return Conditions(
            self.unknowns, self._observed, points, self._centring, np.zeros(count), values or {}
        )

    def _located(self, count: int, values: Mapping[Name, Array], rng: np.random.Generator) -> Array:
        """The coordinates of these values, or else of prior draws. Rows that fail are NaN."""
        run, found = self._run(count, None, values), np.full((count, self.size), np.nan)
        self._visit(functools.partial(Locator, run=run, found=found, rng=rng), run, rng)
        found[run.totals == -np.inf] = np.nan
        return found

    def _visit(
        self,
        interpret: Callable[[Rows], Interpreter],
        run: Conditions,
        rng: np.random.Generator | None,
    ) -> None:
        """Run the sites that have coordinates."""
        wanted = [role.site.index for role in self._with_coordinates]
        given = [i for i, role in self.unknowns.roles.items() if role.all_seen]
        if wanted:
            self.runner.run(interpret, run.totals, wanted, given, rng, exploring=True)
