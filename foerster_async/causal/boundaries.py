"""Counterfactuals for a boundary's model, draw by draw, since its sites may differ among them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from foerster_async.causal import couplings
from foerster_async.causal.adapters import adapt, find
from foerster_async.causal.draws import Columns, Draw, Draws, SoFar
from foerster_async.causal.finite_check import invalid
from foerster_async.causal.interventions import POLICY, REPLACE, Change, Kind
from foerster_async.compiler.probe import fields_of
from foerster_async.compiler.task import Task
from foerster_async.errors import InvalidValueError, UnsupportedError
from foerster_async.model.distributions import Distribution
from foerster_async.model.driver import drive, start
from foerster_async.model.effects import Sample
from foerster_async.model.handlers import Handler, concrete, draw_shape
from foerster_async.model.names import Name, NameIndex, parts
from foerster_async.model.supports import Array, Shape
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream, generator
from foerster_async.simulation.replay import as_column
from foerster_async.simulation.row_loop import each_row

REPEATED_DRAWS = 8
ADAPTERS = "Give fa.boundary reconstruct= for its value, or abduct= for its noise."


class Step(NamedTuple):
    """One site of one draw. `echo` is what its mechanism gives back, which may be rounded."""

    value: Any
    echo: Any
    noise: Any = None
    random: bool = False


@dataclass
class Traces:
    """Each draw's sites, with their noise."""

    task: Task
    steps: list[dict[Name, Step]]
    known: Mapping[Name, Array]
    couplings: dict[Name, str]
    unrecovered: dict[Name, str]
    impossible: dict[str, Array]
    unknown: Mapping[Name, str] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return len(self.steps)

    @property
    def values(self) -> dict[Name, Array]:
        rows = [{name: step.value for name, step in steps.items()} for steps in self.steps]
        return {**_columns(rows), **self.known}

    @property
    def noise_columns(self) -> dict[Name, Array]:
        rows = [{n: s.noise for n, s in row.items() if s.noise is not None} for row in self.steps]
        return _columns(rows)

    def keep(self, rows: Array) -> None:
        self.steps = [self.steps[row] for row in rows]
        self.known = {name: column[rows] for name, column in self.known.items()}


def abduct_boundary(task: Task, known: Mapping[Name, Array], seed: int, job: Job) -> Traces:
    assert task.boundary is not None
    count, columns = len(next(iter(known.values()))), Columns(Draws(known, "The draw"))
    values = adapt("reconstruct", task.boundary.reconstruct, columns, count, seed, job)
    noises = adapt("abduct", task.boundary.abduct, columns, count, seed, job)
    traces = Traces(task, [], known, {}, {}, {})

    async def run(row: int, has_loop: bool) -> dict[Name, Step]:
        draw = Draw(columns, row)
        rng = generator(seed, Stream.ABDUCT, 0, row)
        handler = _Abducting(traces, row, {name: draw[name] for name in known}, rng)
        await handler.run(values[row], noises[row], has_loop)
        return handler.steps

    traces.steps = each_row(range(count), run, job)
    again = each_row(range(min(count, REPEATED_DRAWS)), run, job)
    for first, second in zip(traces.steps, again, strict=False):
        for name in {**first, **second}:
            if name not in first or name not in second or not _same_step(first[name], second[name]):
                raise UnsupportedError(
                    f"Two runs of the model on the same noise differ at {name!r}: it has hidden "
                    "randomness or state. Make each draw a site with sample()."
                )
    return traces


class _Run(Handler):
    """One run of the model. Outputs that are not sites follow as deterministic ones."""

    def __init__(self, task: Task, row: int) -> None:
        self.values: dict[Name, Any] = {}
        self._task = task
        self._row = row

    async def drive(self, has_loop: bool) -> None:
        task, self.has_loop = self._task, has_loop
        assert task.boundary and task.boundary.model
        try:
            returned = await drive(start(task.boundary.model, ()), self)
            if task.boundary.project and task.boundary.model is task.simulator:
                returned = task.boundary.project(
                    dict(self.values) if returned is None else returned
                )
            outputs = fields_of(returned)
            for name in task.schema:
                if name not in self.values and (found := find(outputs, name)) is not None:
                    self.deterministic(name, found)
        except Exception as error:
            error.add_note(f"In draw {self._row}, after site {self.last_name!r}.")
            raise

    def rng(self) -> np.random.Generator:
        raise UnsupportedError(
            f"rng() at {self.location} is hidden randomness, which cannot be replayed. Give "
            "fa.boundary a model= in which each draw is a site."
        )

    def _mechanism(self, name: Name, effect: Sample) -> tuple[Distribution, Shape]:
        """The distribution, and the shape of its noise."""
        if effect.name is None:
            raise UnsupportedError(
                f"The site at {self.location} has no name, and causal=True needs one."
            )
        distribution = concrete(name, effect.distribution)
        return distribution, draw_shape(name, effect, distribution) + distribution.noise_shape

    def _push(self, name: Name, distribution: Distribution, noise: Any) -> Any:
        if not np.all(distribution.valid()):
            raise invalid(name, self.location, distribution)
        return distribution.push(noise)

    def _keep(self, name: Name, value: Any) -> Any:
        if name in self.values:
            raise self.repeated(name)
        self.values[name] = _frozen(value)
        return value.copy() if type(value) is np.ndarray else value


class _Abducting(_Run):
    def __init__(
        self, traces: Traces, row: int, draw: Mapping[Name, Any], rng: np.random.Generator
    ) -> None:
        super().__init__(traces.task, row)
        self.steps: dict[Name, Step] = {}
        self._traces = traces
        self._draw = draw
        self._rng = rng
        self._guessed: Name | None = None

    async def run(
        self, rebuilt: Mapping[Name, Any], noise: Mapping[Name, Any], has_loop: bool
    ) -> None:
        self._rebuilt, self._noise = rebuilt, noise
        await self.drive(has_loop)
        if self._guessed is not None:  # a fact that the model never gives may depend on anything
            given = NameIndex(self.values)
            for name in (name for name in self._draw if name not in given):
                self._fact(name)

    def sample(self, name: Name, effect: Sample) -> Any:
        distribution, shape = self._mechanism(name, effect)
        fact, noise = self._fact(name), find(self._noise, name)
        coupling = "the noise that abduct= gives"
        if noise is not None:
            noise = self._shaped("abduct", name, np.array(noise, float), shape)[()]
        elif fact is None:
            noise, coupling = self._rng.standard_normal(shape)[()], couplings.PRIOR
            self._guessed = self._guessed or name
        else:
            own = shape[: len(shape) - len(distribution.noise_shape)] + distribution.event_shape
            column = as_column([fact], (not own and np.ndim(fact) == 0) or type(fact) is tuple)
            self._shaped("reconstruct", name, column[0, ...], own)
            found = couplings.recover_each(name, [distribution], column, self._rng)
            noise, coupling = None if found is None else found[0], couplings.describe(distribution)
        if noise is None:
            self._traces.unrecovered[name] = couplings.NO_COUPLING.format(name)
            echo = fact
        elif np.isnan(noise).any() and fact is not None:
            self._contradict(f"{name!r} has a value that its distribution cannot give")
            echo = fact
        else:
            self._traces.couplings.setdefault(name, coupling)
            noise = noise if noise.ndim else float(noise)
            echo = self._push(name, distribution, noise)
            if name in self._noise or parts(name)[0] in self._noise:
                self._compare(name, echo, fact, "its noise gives it")
        value = echo if fact is None else fact
        self.steps[name] = Step(_frozen(value), _frozen(echo), noise, True)
        return self._keep(name, value)

    def deterministic(self, name: Name, value: Any) -> Any:
        fact = self._fact(name)
        self._compare(name, value, fact, "the other sites give it")
        self.steps[name] = Step(_frozen(value if fact is None else fact), _frozen(value))
        return self._keep(name, value)

    def _fact(self, name: Name) -> Any:
        fact, rebuilt = find(self._draw, name), find(self._rebuilt, name)
        if rebuilt is not None:
            self._compare(name, rebuilt, fact, "reconstruct= gives it")
        fact = rebuilt if fact is None else fact
        if fact is not None and self._guessed is not None:
            raise UnsupportedError(
                f"The model's site {self._guessed!r} is hidden randomness: the posterior lacks it, "
                f"and {name!r} may depend on it. {ADAPTERS}"
            )
        return fact

    def _compare(self, name: Name, made: Any, fact: Any, source: str) -> None:
        if fact is not None and not _same(made, fact):
            one, other = (as_column([v], not np.ndim(v)) for v in (made, fact))
            if one.shape != other.shape or couplings.disagree(one, other).any():
                self._contradict(f"{name!r} contradicts the value that {source}")

    def _contradict(self, words: str) -> None:
        count = len(next(iter(self._traces.known.values())))
        if words not in self._traces.impossible:
            self._traces.impossible[words] = np.zeros(count, bool)
        self._traces.impossible[words][self._row] = True

    def _shaped(self, role: str, name: Name, array: Array, shape: Shape) -> Array:
        if array.shape != shape:
            raise InvalidValueError(
                f"The draw or {role}= gives {name!r} the shape {array.shape}, and the model needs "
                f"{shape}."
            )
        return array


class BoundaryReplayer:
    """What the worlds of one call share."""

    def __init__(self, traces: Traces, job: Job) -> None:
        self._traces = traces
        self._job = job
        self._facts = traces.values
        self._reached = {name for steps in traces.steps for name in steps}
        self.names = NameIndex(self._facts)

    def kind_of(self, name: Name) -> Kind:
        if name not in self._reached:
            raise InvalidValueError(f"{name!r} is not a site of the model, so it cannot be set.")
        return Kind(name, self._facts[name].shape[1:], self._facts[name].dtype)

    def prepare(self, changes: Mapping[Name, Change]) -> Mapping[Name, Change]:
        return changes

    def run(self, changes: Mapping[Name, Change]) -> tuple[dict[Name, Array], Mapping[Name, str]]:
        """The world's columns, and the reason for each site that has none."""
        if not changes:
            return self._facts, {}

        async def run(row: int, has_loop: bool) -> Mapping[Name, Any]:
            handler = _Intervening(self._traces, row, changes, self.names)
            await handler.drive(has_loop)
            return handler.values | handler.kept

        columns = _columns(each_row(range(self._traces.count), run, self._job))
        absent = "the model gives it in no draw of this world."
        return columns, {name: absent for name in self._facts if name not in columns}


class _Intervening(_Run):
    def __init__(
        self, traces: Traces, row: int, changes: Mapping[Name, Change], names: NameIndex
    ) -> None:
        super().__init__(traces.task, row)
        self.kept: dict[Name, Any] = {}
        """The factual values of deterministic sites that came out as before."""
        self._steps = traces.steps[row]
        self._changes = changes
        self._names = names
        self._moved = False

    def sample(self, name: Name, effect: Sample) -> Any:
        distribution, shape = self._mechanism(name, effect)
        step, change = self._steps.get(name), self._changes.get(name)
        replaced = change is not None and change.kind == REPLACE
        if change and not replaced and not change.needs_mechanism:
            return self._set(name, None)
        if step is None or not step.random:
            raise UnsupportedError(
                f"The site {name!r} at {self.location} is newly reached: the facts never drew it, "
                "so it has no noise. Draw it in every run, or set it with fa.do."
            )
        if not self._moved and not replaced:
            return self._set(name, step.value)
        if step.noise is None:
            reason = couplings.NO_COUPLING.format(name)
            raise UnsupportedError(f"{name!r} cannot be replayed: {reason} {ADAPTERS}")
        if change and replaced:
            change.require_noise(np.shape(step.noise))
            distribution = change.value
        elif np.shape(step.noise) != shape:
            raise UnsupportedError(
                f"The site {name!r} at {self.location} needs noise of shape {shape}, and the facts "
                f"gave it {np.shape(step.noise)}. Keep its shape the same in every run."
            )
        value = self._push(name, distribution, step.noise)
        if np.ndim(step.noise) and np.shape(value) == np.shape(step.echo):
            return self._set(name, np.where(value == step.echo, step.value, value)[()])
        return self._set(name, step.value if _same(value, step.echo) else value)

    def deterministic(self, name: Name, value: Any) -> Any:
        step, change = self._steps.get(name), self._changes.get(name)
        if change and change.kind == REPLACE:
            change.require_noise(None)
        if step and not change and _same(value, step.echo):
            self.kept[name] = step.value
        return self._set(name, value)

    def _set(self, name: Name, value: Any) -> Any:
        if change := self._changes.get(name):
            if change.kind == POLICY:
                value = change.value(SoFar(self._names, self.values, {}, {}, 0))
            value = change.apply(value)
            self._moved |= name not in self._steps or not _same(value, self._steps[name].value)
        return self._keep(name, value)


def _frozen(value: Any) -> Any:
    """The model may write into its own lists and arrays later."""
    return np.array(value) if isinstance(value, list) or getattr(value, "ndim", 0) > 0 else value


def _same(one: Any, other: Any) -> bool:
    if type(one) is float and type(other) is float:
        return one == other or (one != one and other != other)
    one, other = np.asarray(one), np.asarray(other)
    return np.array_equal(one, other, equal_nan=one.dtype.kind == other.dtype.kind == "f")


def _same_step(one: Step, other: Step) -> bool:
    return _same(one.echo, other.echo) and _same(one.noise, other.noise)


def _columns(rows: Sequence[Mapping[Name, Any]]) -> dict[Name, Array]:
    """A site is masked in the draws that do not reach it."""
    columns: dict[Name, Array] = {}
    for name in {name: None for row in rows for name in row}:
        values = [row[name] for row in rows if name in row]
        shapes = {getattr(value, "shape", ()) for value in values}
        columns[name] = column = as_column(values, len(shapes) > 1 or shapes == {()})
        if len(values) < len(rows):
            columns[name] = np.ma.masked_all((len(rows), *column.shape[1:]), column.dtype)
            columns[name][[name in row for row in rows]] = column
    return columns
