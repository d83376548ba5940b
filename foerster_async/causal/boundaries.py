"""Counterfactuals for a boundary's model, draw by draw, since its sites may differ among them.

The rules are those of `facts` and `intervening`. Here each column holds objects, with None where a
draw does not reach the site.
"""

import collections
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from foerster_async.causal import couplings
from foerster_async.causal.changes import REPLACE, Change, SiteType
from foerster_async.causal.draws import Draws
from foerster_async.causal.facts import Facts
from foerster_async.causal.finite_check import FiniteCheck
from foerster_async.causal.groups import Groups
from foerster_async.causal.intervening import Intervening
from foerster_async.causal.lifting import Columns, Draw
from foerster_async.causal.model_runs import ModelRun, find, snapshot
from foerster_async.causal.policies import History
from foerster_async.compiler.interpreter import Site
from foerster_async.compiler.task import Task
from foerster_async.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from foerster_async.model.distributions import Distribution
from foerster_async.model.handlers import resolved
from foerster_async.model.names import Name, NameIndex, as_name
from foerster_async.model.supports import Array, Shape
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream, generator
from foerster_async.simulation.replay import as_column
from foerster_async.simulation.row_loop import each_row

REPEATED_DRAWS = 8
ADAPTERS = "Give fa.boundary reconstruct= for its value, or abduct= for its noise."


class BoundaryFacts(Facts):
    def __init__(self, task: Task, groups: Groups, known: Mapping[Name, Array], seed: int) -> None:
        super().__init__(task, groups, len(next(iter(known.values()))))
        self.values = _object_columns(self.count)
        self.noise = _object_columns(self.count)
        self.baselines = _object_columns(self.count)
        self._known = known
        self._seed = seed

    def value_columns(self) -> dict[Name, Array]:
        return {**_as_arrays(self.values), **self._known}

    def noise_columns(self) -> dict[Name, Array]:
        return _as_arrays(self.noise)

    def keep(self, rows: Array) -> None:
        super().keep(rows)
        self.noise, self.baselines, self._known = (
            {name: column[rows] for name, column in columns.items()}
            for columns in (self.noise, self.baselines, self._known)
        )

    def abduct(self, job: Job) -> None:
        assert self.task.boundary is not None
        columns, boundary = Columns(Draws(self._known, "The draw")), self.task.boundary
        values = self._adapt("reconstruct", boundary.reconstruct, columns, job)
        noise = self._adapt("abduct", boundary.abduct, columns, job)

        async def run(row: int, has_loop: bool) -> dict[Name, tuple[object, object]]:
            draw, rng = dict(Draw(columns, row)), generator(self._seed, Stream.ABDUCT, 0, row)
            interpreter = _Abducting(row, self, draw, values[row], noise[row], rng)
            await (model := ModelRun(self.task, interpreter, {})).run(has_loop)
            if interpreter.guessed is not None:  # a fact that it never gives may depend on anything
                reached = NameIndex(model.values)
                for name in (name for name in draw if name not in reached):
                    interpreter.fact(name)
            checked = model.values if row < REPEATED_DRAWS else ()
            return {name: (self.baselines[name][row], self.noise[name][row]) for name in checked}

        first = each_row(range(self.count), run, job)
        for one, other in zip(
            first, each_row(range(self.count)[:REPEATED_DRAWS], run, job), strict=False
        ):
            for name in one | other:
                if (
                    name not in one
                    or name not in other
                    or not all(map(_same, one[name], other[name]))
                ):
                    raise UnsupportedError(
                        f"Two runs of the model on the same noise differ at {name!r}: it has "
                        "hidden randomness or state. Make each draw a site with sample()."
                    )
        self.values, self.noise, self.baselines = map(
            dict, (self.values, self.noise, self.baselines)
        )

    def _adapt(
        self, role: str, adapter: Callable[..., object] | None, columns: Columns, job: Job
    ) -> list[Mapping[Name, object]]:
        """What `abduct=` or `reconstruct=` gives for each draw."""
        if adapter is None:
            return [{}] * self.count
        takes_rng = "rng" in inspect.signature(adapter).parameters

        async def run(row: int, has_loop: bool) -> Mapping[Name, object]:
            path = (1 if role == "abduct" else 2), row
            extra = {"rng": generator(self._seed, Stream.ABDUCT, *path)} if takes_rng else {}
            try:
                found = await resolved(adapter(Draw(columns, row), **extra), has_loop)
            except Exception as error:
                error.add_note(f"In {role}=, for draw {row}.")
                raise
            if not isinstance(found, Mapping):
                raise InvalidTypeError(
                    f"{role}= must give a mapping from the model's sites, not "
                    f"{type(found).__name__}."
                )
            return {as_name(name): value for name, value in found.items()}

        return each_row(range(self.count), run, job)


class _Abducting(FiniteCheck):
    """Takes each site from the draw, or else from an adapter, or else from its prior."""

    def __init__(
        self,
        row: int,
        facts: BoundaryFacts,
        draw: Mapping[Name, object],
        reconstructed: Mapping[Name, object],
        noise: Mapping[Name, object],
        rng: np.random.Generator,
    ) -> None:
        super().__init__(row)
        self.guessed: Name | None = None
        """The first site that had to be drawn from its prior."""
        self._this_draw = slice(row, row + 1)
        self._facts = facts
        self._draw = draw
        self._reconstructed = reconstructed
        self._noise = noise
        self._rng = rng

    def sample(self, site: Site, distribution: Distribution, noise: Any) -> Any:
        facts, name, shape = self._facts, site.name, site.noise_shape or ()
        distribution = facts.priors.get(name, distribution)
        fact, supplied = self.fact(name), find(self._noise, name)
        if supplied is not None:
            noise = _in_shape("abduct", name, np.array(supplied, float), shape)
            facts.couplings.setdefault(name, "the noise that abduct= gives")
        elif fact is None:
            noise, self.guessed = self._rng.standard_normal(shape), self.guessed or name
            facts.couplings.setdefault(name, couplings.PRIOR)
        else:
            column = as_column(
                [fact], (not site.shape and not np.ndim(fact)) or type(fact) is tuple
            )
            _in_shape("reconstruct", name, column[0, ...], site.shape)
            found = facts.recover(name, [distribution], column, self._rng)
            noise = None if found is None else found[0, ...]
        if noise is not None:
            facts.check_noise(name, self._this_draw, noise[None])
        made, facts.noise[name][self.rows] = fact, noise if np.ndim(noise) else _item(noise)
        if noise is not None and (fact is None or not np.isnan(noise).any()):
            made = super().sample(site, distribution, self.select(facts.noise[name]))
        if supplied is not None:
            self._compare(name, made, fact, "its noise gives it")
        return self._store(name, made, fact)

    def deterministic(self, site: Site, value: Any) -> Any:
        fact = self.fact(site.name)
        self._compare(site.name, value, fact, "the other sites give it")
        self._store(site.name, value, fact)
        self._facts.noise[site.name][self.rows] = None
        return value

    def fact(self, name: Name) -> Any:
        fact, reconstructed = find(self._draw, name), find(self._reconstructed, name)
        if reconstructed is not None:
            self._compare(name, reconstructed, fact, "reconstruct= gives it")
        fact = reconstructed if fact is None else fact
        if fact is not None and self.guessed is not None:
            raise UnsupportedError(
                f"The model's site {self.guessed!r} is hidden randomness: the posterior lacks it, "
                f"and {name!r} may depend on it. {ADAPTERS}"
            )
        return fact

    def _store(self, name: Name, made: object, fact: object) -> Any:
        value = made if fact is None else fact
        self._facts.values[name][self.rows] = snapshot(value)
        self._facts.baselines[name][self.rows] = snapshot(made)
        return value

    def _compare(self, name: Name, made: Any, fact: Any, source: str) -> None:
        if fact is not None and not _same(made, fact):
            one, other = (as_column([value], not np.ndim(value)) for value in (made, fact))
            differ = (
                couplings.disagree(one, other) if one.shape == other.shape else np.ones(1, bool)
            )
            self._facts.compare(name, self._this_draw, differ, source)


class BoundaryReplayer:
    """What the worlds of one call share."""

    def __init__(self, facts: BoundaryFacts, job: Job) -> None:
        self._facts = facts
        self._job = job
        self._columns = facts.value_columns()
        self.names = NameIndex(self._columns)

    def type_of(self, name: Name) -> SiteType:
        if name not in self._facts.values:
            raise InvalidValueError(f"{name!r} is not a site of the model, so it cannot be set.")
        return SiteType(name, self._columns[name].shape[1:], self._columns[name].dtype)

    def prepare(self, changes: Mapping[Name, Change]) -> Mapping[Name, Change]:
        return changes

    def run(self, changes: Mapping[Name, Change]) -> tuple[dict[Name, Array], Mapping[Name, str]]:
        """The world's columns, and the reason for each site that has none."""
        if not changes:
            return self._columns, {}
        facts, values = self._facts, _object_columns(self._facts.count)

        async def run(row: int, has_loop: bool) -> None:
            interpreter = _Replaying(row, facts, changes, self.names)
            await ModelRun(facts.task, interpreter, interpreter.history.sites).run(has_loop)
            for name, value in interpreter.history.sites.items():
                values[name][row] = (
                    value if name in changes else interpreter.unless_baseline(name, value)
                )

        each_row(range(facts.count), run, self._job)
        columns, absent = _as_arrays(values), "the model gives it in no draw of this world."
        return columns, {name: absent for name in self._columns if name not in columns}


class _Replaying(Intervening):
    """With no graph to go by, it replays every site after the first whose value has changed."""

    def __init__(
        self, row: int, facts: BoundaryFacts, changes: Mapping[Name, Change], names: NameIndex
    ) -> None:
        super().__init__(row, facts, changes, facts.baselines)
        self.history = History(names, facts, {}, row)
        self._facts = facts
        self._moved = False

    def sample(self, site: Site, distribution: Distribution, noise: Any) -> Any:
        name, change = site.name, self.changes.get(site.name)
        if not change or change.needs_mechanism or change.kind == REPLACE:
            if not self._reached(name):
                raise UnsupportedError(
                    f"The site {name!r} at {site.location} is newly reached: the facts never drew "
                    "it, so it has no noise. Draw it in every run, or set it with fa.do."
                )
            if change and change.kind == REPLACE:
                change.require_noise(np.shape(self.noise_of(name)))
        return self._value(site, functools.partial(self._push, site, distribution), self._moved)

    def deterministic(self, site: Site, value: Any) -> Any:
        if (change := self.changes.get(site.name)) and change.kind == REPLACE:
            change.require_noise(None)
        return self._value(site, lambda: value, True) if change else value

    def noise_of(self, name: Name) -> Any:
        if (noise := self.select(self._facts.noise[name])) is None:
            reason = couplings.NO_COUPLING.format(name)
            raise UnsupportedError(f"{name!r} cannot be replayed: {reason} {ADAPTERS}")
        return noise

    def decide(self, change: Change) -> Any:
        return change.value(self.history)

    def _reached(self, name: Name) -> bool:
        return name in self._facts.values and self.fact(name) is not None

    def _push(self, site: Site, distribution: Distribution) -> Any:
        if np.shape(noise := self.noise_of(site.name)) != site.noise_shape:
            raise UnsupportedError(
                f"The site {site.name!r} at {site.location} needs noise of shape "
                f"{site.noise_shape}, and the facts gave it {np.shape(noise)}. Keep its shape the "
                "same in every run."
            )
        return super().sample(site, self._facts.priors.get(site.name, distribution), noise)

    def _value(self, site: Site, mechanism: Callable[[], Any], replayed: bool) -> Any:
        value = self.counterfactual(site, mechanism if replayed else None)
        if site.name in self.changes:
            self._moved |= not self._reached(site.name) or not _same(value, self.fact(site.name))
        return value


def _item(noise: Array | None) -> float | None:
    return None if noise is None else float(noise)


def _in_shape(role: str, name: Name, array: Array, shape: Shape) -> Array:
    if array.shape != shape:
        raise InvalidValueError(
            f"The draw or {role}= gives {name!r} the shape {array.shape}, and the model needs "
            f"{shape}."
        )
    return array


def _same(one: object, other: object) -> bool:
    if type(one) is float and type(other) is float:
        return one == other or (one != one and other != other)
    one, other = np.asarray(one), np.asarray(other)
    return np.array_equal(one, other, equal_nan=one.dtype.kind == other.dtype.kind == "f")


def _object_columns(count: int) -> dict[Name, Array]:
    return collections.defaultdict(lambda: np.full(count, None))


def _as_arrays(objects: Mapping[Name, Array]) -> dict[Name, Array]:
    """Columns of objects as ordinary ones. A site is masked in the draws that do not reach it."""
    columns: dict[Name, Array] = {}
    for name, cells in objects.items():
        reached = np.array([cell is not None for cell in cells])
        if shapes := {getattr(cell, "shape", ()) for cell in cells[reached]}:
            column = as_column(list(cells[reached]), len(shapes) > 1 or shapes == {()})
            columns[name] = column
            if not reached.all():
                columns[name] = np.ma.masked_all((len(cells), *column.shape[1:]), column.dtype)
                columns[name][reached] = column
    return columns
