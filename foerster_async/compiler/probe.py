"""A probe is one plain run. Probes define the sites, and everything traced must agree with them."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.compiler.design.rows import DesignSampler, Given
from foerster_async.compiler.interpreter import (
    Site,
    changed_shape,
    design_of,
    invalid_parameters,
    laid_out,
    sometimes_absent,
)
from foerster_async.errors import InvalidValueError, SimulatorError
from foerster_async.model import effects
from foerster_async.model.axes import Axes, Axis, lengths_in, with_axes
from foerster_async.model.distributions import Distribution
from foerster_async.model.effects import Location
from foerster_async.model.handlers import Handler, concrete, draw_shape
from foerster_async.model.names import Name, parts, starts_with
from foerster_async.model.nests import copied
from foerster_async.model.plates import Parts, Stacked, split
from foerster_async.model.supports import Array, Sequence, Shape, Support
from foerster_async.runtime.seeds import Stream, generator

MAX_SITES = 100_000
MAX_ELEMENTS = 1_000_000
"""In a row with one member in each plate."""
MAX_NESTING = 5
PROBED_MEMBERS, PROBED_STEPS = 3, 5

FirstValues = Callable[[Name, Axes, int], tuple[Support, Array]]
"""From a `given` site's name and plates, and the number of the run: its support and its value."""


class NeedsDesign(SimulatorError):
    """The simulator reads a `given`, and there are no examples of it."""


def shortened(declared: Axis) -> Axis:
    """A plate as compiling runs it, so that the time does not grow with the counts."""
    return declared.resized(
        min(declared.most, PROBED_STEPS if declared.ordered else PROBED_MEMBERS)
    )


@dataclass(frozen=True)
class Visit:
    """One site in one run."""

    site: Site
    value: Any
    distribution: Distribution | None = None
    """In a plate it is None, and `members` has them."""
    noise: Any = None
    members: Array | None = None

    def by_member(self) -> list["Visit"]:
        """The visit as each member of its plates saw it; itself, if it is in none."""
        if not self.site.plates:
            return [self]
        inner = self.site.with_lengths(())
        values = split(self.value.reshape(-1, *inner.shape))
        members = itertools.repeat(None) if self.members is None else self.members.flat
        return [Visit(inner, *pair) for pair in zip(values, members, strict=False)]


@dataclass(frozen=True)
class Setup:
    """What all the plain runs of one simulator share."""

    raw: Container[Name] = ()
    """The sites, or stems, whose values are anything at all."""
    sequences: Mapping[Name, Sequence] = dataclasses.field(default_factory=dict)
    """The sites, or stems, whose values are lists of any length."""
    design: DesignSampler | None = None
    first_values: FirstValues | None = None
    """Stands in for the design while that is being found. Each plate then has one member."""
    axes: Mapping[Name, Axis] = dataclasses.field(default_factory=dict)
    """Any plate that is not here is `shortened`."""

    @classmethod
    def of(cls, sites: Collection[Site]) -> "Setup":
        """For more runs of a simulator that has these sites."""
        raw = {site.name for site in sites if site.raw}
        return cls(raw, {s.name: s.sequence for s in sites if s.sequence}, design_of(sites))


class Probe(Handler):
    """One plain run, with everything that happened in it."""

    def __init__(
        self,
        number: int,
        spread: float,
        fixed: Mapping[Name, Any],
        setup: Setup,
        row: Array | None = None,
    ) -> None:
        """`row` is all the run's noise. Without it, `number` picks the noise."""
        self.number = number
        self.error: Exception | None = None
        self.refusal: Exception | None = None
        """An error in the arguments of `compile`, which no other run would be spared."""
        self.visits: dict[Name, Visit] = {}
        self.observed: dict[Name, Any] = {}
        self.unnamed_sites: dict[Name, None] = {}
        self.returned: list[Any] = []
        """What each `call` gave back, in order."""
        self.result: Any = None
        self.suspended: tuple[int, Location] | None = None
        """The number of sites that the first real `await` cannot affect, and where that was."""
        self.drew: tuple[int, Location] | None = None
        """The same for the first `rng()`."""
        self.declared: dict[Name, Axis] = {}
        """Each plate, with the counts that the simulator gave it."""
        self.after_unseen: set[Name] = set()
        """The plates that began after an `await` or `rng()`, which may reach all their members."""
        self.states: dict[Name, list[tuple[int, Any]]] = {}
        """For each scan, its states, each with the number of steps before it."""
        self.fixed = fixed
        self._spread = spread
        self._setup = setup
        self._noise = generator(0, Stream.PROBE, 0, number)
        self._rng = generator(0, Stream.PROBE, 1, number)
        self._row = row
        self._elements = 0
        self._open_scans, self._before_scans = 0, 0
        self._unfinished: dict[Name, tuple[Parts, Parts]] = {}
        """The values and the distributions so far of each site in a scan under way."""
        self._design_noise, self._given = np.zeros(0), {}
        if design := setup.design:
            axes = (self._to_run(axis) for level in design.levels for axis in level.plates)
            design = design.resized({axis.name: axis.most for axis in axes})
            self._design_noise = self._next_noise((design.noise_width,))
            self._given = design.draw(self._design_noise)
        self._design = design

    def sample(self, name: Name, effect: effects.Sample) -> Any:
        distribution = concrete(name, effect.distribution)
        batch = draw_shape(name, effect, distribution)
        visit = self._begin(
            name, batch + distribution.event_shape, batch + distribution.noise_shape
        )
        valid = name in self.fixed or distribution.valid()
        if valid is not True and not np.all(valid):
            raise invalid_parameters(name, visit.site.location, distribution)
        if effect.name is None:
            self.unnamed_sites[name] = None
        if isinstance(effect, effects.Observe):
            self.observed[name] = effect.value
        if name in self.fixed:
            value = self._cut(self.fixed[name])
        else:
            value = distribution.push(self._cut(visit.noise))
        members = distribution.members() if isinstance(distribution, Stacked) else None
        self._keep(visit, value, distribution if members is None else None, members)
        return value.copy() if isinstance(value, np.ndarray) else value

    def deterministic(self, name: Name, value: Any) -> Any:
        if name in self._setup.raw or parts(name)[0] in self._setup.raw:
            if self.plates:
                self.refusal = embedding_in_plate(name)
                raise self.refusal
            self._keep(self._begin(name, (), None, raw=True), value)
            return value
        try:
            kept = np.array(value)
        except SimulatorError:
            raise
        except ValueError as error:
            raise SimulatorError(
                f"Site {name!r} at {self.location} has rows of different lengths. Give it a number "
                "or a rectangular array."
            ) from error
        visit = self._begin(name, kept.shape, None, sequence=self.sequence_at(name))
        self._keep(visit, kept if kept.ndim else value)
        return self._cut(self.fixed[name]) if name in self.fixed else value

    def given(self, name: Name) -> Any:
        if self._setup.first_values:
            declared = with_axes(self.plates, self.declared)
            try:
                support, whole = self._setup.first_values(name, declared, self.number)
            except Exception as error:
                self.refusal = error
                raise
        elif self._design is None:
            raise NeedsDesign(
                f"given({name!r}) at {self.location} needs examples. Pass a table like the ones "
                "that you will ask about: fa.compile(simulator, design=table)."
            )
        elif name in self._given:
            support, whole = self._design.supports[name], self._given[name]
        else:
            raise sometimes_absent(name, self.location)
        value = self._cut(self.fixed.get(name, whole if whole.ndim else whole.item()))
        lengths = lengths_in(self.plates, self.part)
        shape = lengths + support.shape
        visit = self._begin(name, shape, (*shape, 0), given=True, design=self._design)
        if self.plates:
            self._keep(visit, value, None, np.full(lengths, Given(support)))
        else:
            self._keep(visit, value, Given(support))
        return value.copy() if isinstance(value, np.ndarray) else value

    def rng(self) -> np.random.Generator:
        self.drew = self.drew or self._unaffected()
        return self._rng

    def call(self, effect: effects.Call) -> Any:
        self.returned.append(super().call(effect))
        return self.returned[-1]

    def sequence_at(self, name: Name) -> Sequence | None:
        sequences = self._setup.sequences.items()
        return next((s for stem, s in sequences if starts_with(name, stem)), None)

    def axis(self, declared: Axis) -> Axis:
        if declared.name not in self.declared and (self.drew or self.suspended):
            self.after_unseen.add(declared.name)
        if self.declared.setdefault(declared.name, declared) != declared:
            raise SimulatorError(
                f"The repeat or scan {declared.name!r} at {self.location} has different counts in "
                "different places. Give one range that covers them all, count=range(fewest, most "
                "+ 1): each group's own count comes from the data."
            )
        return self._to_run(declared)

    def note_state(self, axis: Axis, steps: int, state: Any) -> None:
        self._before_scans = self._before_scans if self._open_scans else len(self.visits)
        self._open_scans += (steps == 0) - (steps == axis.most)
        self.states.setdefault(axis.name, []).append((steps, copied(state)))

    def note_wait(self, _signal: object) -> bool:
        """For `relay`: the simulator really waits here, and may go on to do so."""
        self.suspended = self.suspended or self._unaffected()
        return False

    def noise_row(self, width: int) -> Array:
        """The noise that it used, and zeros for the sites that it did not reach."""
        parts = [np.ravel(visit.noise) for visit in self.visits.values() if visit.site.random]
        return np.concatenate([self._design_noise, *parts, np.zeros(width)])[:width]

    def is_finished(self, name: Name) -> bool:
        return name in self.visits and name not in self._unfinished

    def _to_run(self, declared: Axis) -> Axis:
        if self._setup.first_values:
            return declared.resized(1)
        return self._setup.axes.get(declared.name) or shortened(declared)

    def _unaffected(self) -> tuple[int, Location]:
        """In a scan, what happens here reaches the earlier sites too, in the next step."""
        return self._before_scans if self._open_scans else len(self.visits), self.location

    def _cut(self, whole: Any) -> Any:
        return whole[self.part] if self.part else whole

    def _next_noise(self, shape: Shape) -> Any:
        size = math.prod(shape)
        if self._row is None or size > len(self._row):
            return self._spread * self._noise.standard_normal(shape or None)
        part, self._row = self._row[:size], self._row[size:]
        return part.reshape(shape) if shape else part.item()

    def _begin(self, name: Name, shape: Shape, noise: Shape | None, **kind: Any) -> Visit:
        """A visit with its site and its noise. The shapes are those of the part being handled."""
        site = Site(name, len(self.visits), shape, self.location, noise, plates=self.plates, **kind)
        site = site.with_lengths(site.lengths) if self.part else site
        if visit := self.visits.get(name):
            if name not in self._unfinished or self._unfinished[name][0].repeats(self.part):
                raise self.repeated(name)
            if (site.shape, site.noise_shape) != (visit.site.shape, visit.site.noise_shape):
                raise changed_shape(visit.site, site.shape, site.location)
            return visit
        self._elements += math.prod(shape[len(self.plates) :])
        if len(self.visits) >= MAX_SITES or self._elements > MAX_ELEMENTS or 0 in shape:
            raise SimulatorError(
                f"Site {name!r} at {self.location}, of shape {shape}, is past the limits: "
                f"{MAX_SITES:,} sites and {MAX_ELEMENTS:,} numbers a row, and no empty site. Bound "
                "the loop, or draw the bulk with rng() and keep a summary with deterministic()."
            )
        if len(self.plates) > MAX_NESTING:
            raise SimulatorError(
                f"Site {name!r} at {self.location} lies in more than {MAX_NESTING} repeats and "
                "scans, which is the limit. Use shape= for the innermost."
            )
        drawn = None if site.noise_shape is None else self._next_noise(site.noise_shape)
        return Visit(site, None, None, drawn)

    def _keep(
        self,
        visit: Visit,
        value: Any,
        distribution: Distribution | None = None,
        members: Array | None = None,
    ) -> None:
        site = visit.site
        if self.part:
            empty = Parts(site.shape), Parts(site.lengths)
            values, distributions = self._unfinished.setdefault(site.name, empty)
            value = values.add(self.part, np.asarray(value))
            members = None if members is None else distributions.add(self.part, members)
            if value is not None:
                del self._unfinished[site.name]
        self.visits[site.name] = Visit(site, value, distribution, visit.noise, members)


def embedding_in_plate(name: Name) -> InvalidValueError:
    return InvalidValueError(
        f"{name!r} is in a repeat or a scan, which cannot hold an embedding. Compute its features "
        "in the trial, yield them with deterministic(), and give those a Real in schema=."
    )


def require_same_sites(first: Probe, other: Probe) -> None:
    for name in [*other.visits, *first.visits]:
        if name not in first.visits or name not in other.visits:
            site = (first.visits.get(name) or other.visits[name]).site
            raise sometimes_absent(name, site.location)
        one, two = first.visits[name].site, other.visits[name].site
        if one.plates:  # the runs may have other lengths
            one, two = one.with_lengths(()), two.with_lengths(())
        if (one.shape, one.noise_shape, one.given) != (two.shape, two.noise_shape, two.given):
            raise changed_shape(one, two.shape, two.location)
    if changed := [axis for axis in other.declared.values() if axis not in first.declared.values()]:
        raise SimulatorError(
            f"The count of {changed[0].name!r} differs from run to run. Give one range that covers "
            "them all, count=range(fewest, most + 1): the count comes from the data. For a number "
            "of events that is itself an outcome, use fa.support.Sequence."
        )


def sites_of(probe: Probe) -> list[Site]:
    """The sites in order, each with its place in a row of noise."""
    return laid_out([visit.site for visit in probe.visits.values()], {})


def fields_of(result: Any) -> Mapping[Any, Any]:
    """The named parts of a result: a mapping, a named tuple or a dataclass."""
    if dataclasses.is_dataclass(type(result)):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    named = result._asdict() if hasattr(type(result), "_asdict") else result
    return named if issubclass(type(named), Mapping) else {}
