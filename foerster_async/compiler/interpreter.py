"""Interpreters: what a run does at each site, written once for single rows and for batches."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from foerster_async.compiler.design.rows import DesignSampler, Given
from foerster_async.errors import SimulationError, SimulatorError
from foerster_async.model import supports
from foerster_async.model.axes import Axes, Axis, Part, lengths_in, lengths_of, with_axes
from foerster_async.model.distributions import Distribution
from foerster_async.model.distributions.namespaces import PLAIN_NUMBERS
from foerster_async.model.effects import Location, Sample
from foerster_async.model.handlers import Handler, Pause, concrete, draw_shape
from foerster_async.model.names import Name
from foerster_async.model.plates import Parts
from foerster_async.model.supports import Array, Shape

Rows = int | slice
_NONE = np.zeros(0)
CHANGING_SITES = (
    "The sites and their shapes must be the same in every run. Draw the site always and ignore it "
    "where it is not needed, or wrap the simulator in fa.boundary."
)


@dataclass(frozen=True)
class Site:
    """One name in a simulator. A random site owns a slice of each row's noise."""

    name: Name
    index: int
    shape: Shape
    location: Location
    noise_shape: Shape | None
    """None for a deterministic site."""
    raw: bool = False
    """Its value is anything at all, for an encoder to read."""
    plates: Axes = ()
    """The plates that it lies in, which are its first axes."""
    noise_start: int = 0
    given: bool = False
    """It comes from `given`, so its value is a part of the row's design."""
    design: DesignSampler | None = field(default=None, compare=False, repr=False)
    """What varies the examples of a `given`. A stored program has none."""
    sequence: supports.Sequence | None = None
    """Set if the simulator gives it a list of any length, which is padded to its shape."""
    noise_stop: int = field(init=False)

    def __post_init__(self) -> None:
        size = 0 if self.noise_shape is None else math.prod(self.noise_shape)
        object.__setattr__(self, "noise_stop", self.noise_start + size)

    @property
    def random(self) -> bool:
        return self.noise_shape is not None

    @property
    def lengths(self) -> Shape:
        return lengths_of(self.plates)

    def with_lengths(self, lengths: Shape, **changes: Any) -> "Site":
        """The site with these in place of the axes of its plates."""
        depth, noise = len(self.plates), self.noise_shape
        noise = None if noise is None else lengths + noise[depth:]
        return replace(self, shape=lengths + self.shape[depth:], noise_shape=noise, **changes)

    def noise_in(self, noise: Array) -> Array:
        """This site's part of one row of noise, or of a batch of rows."""
        part = noise[..., self.noise_start : self.noise_stop]
        return part.reshape(noise.shape[:-1] + (self.noise_shape or ()))


def laid_out(sites: Collection[Site], axes: Mapping[Name, Axis]) -> list[Site]:
    """The sites with `axes` for their plates, each with its place in a row of noise.

    The noise behind the design comes first.
    """
    design = design_of(sites)
    design = design and design.resized({name: axis.most for name, axis in axes.items()})
    placed, width = [], design.noise_width if design else 0
    for site in sites:
        plates = with_axes(site.plates, axes)
        own = design if site.given else None
        placed.append(
            site.with_lengths(lengths_of(plates), plates=plates, noise_start=width, design=own)
        )
        width = placed[-1].noise_stop
    return placed


def axes_in(sites: Iterable[Site]) -> dict[Name, Axis]:
    """The plates that any of these sites lies in, by name."""
    return {axis.name: axis for site in sites for axis in site.plates}


def design_of(sites: Iterable[Site]) -> DesignSampler | None:
    return next((site.design for site in sites if site.given), None)


class RowDesigns:
    """The designs of one row of noise, or of a batch. They are drawn only if they are used."""

    def __init__(self, noise: Array) -> None:
        self._noise = noise
        self._columns: Mapping[Name, Array] | None = None

    def distribution(self, site: Site, part: Part = ()) -> Given:
        """For an interpreter: one whose `push` gives this part of a `given` site."""
        design = site.design
        assert design is not None

        def values() -> Array:
            self._columns = self._columns or design.draw(self._noise)
            return self._columns[site.name][part] if part else self._columns[site.name]

        return Given(design.supports[site.name], values)


class Interpreter:
    """Draws each site from its noise, except those that are `given`.

    Subclasses change what a site does. For one row, `rows` is an int and the values are the
    simulator's own. For a batch it is a slice, and everything has a leading axis of rows.

    A site of a scan may come one step at a time. Then `part` says which, and the site, its
    distribution and its noise have the shape of that part.
    """

    part: Part = ()

    def __init__(self, rows: Rows = 0, given: Mapping[Name, Array] | None = None) -> None:
        self.rows = rows
        self.given = given or {}
        self.doubtful: Any = False
        """In a batch, the rows that the plain generator has to run instead."""
        self.watched: Mapping[Any, Array] = {}
        """After a batch, the values of the nodes that its plan watches, as (rows, members)."""

    def sample(self, site: Site, distribution: Distribution, noise: Any) -> Any:
        if self.given and site.name in self.given:
            return self.select(self.given[site.name])
        valid = distribution.valid()
        if valid is not True:
            self.check(site, distribution, valid)
        return distribution.push(noise)

    def deterministic(self, site: Site, value: Any) -> Any:
        return self.select(self.given[site.name]) if site.name in self.given else value

    @property
    def index(self) -> tuple[Rows, ...]:
        """Where the site being handled lies in a whole column."""
        return (self.rows, *self.part)

    def select(self, column: Array) -> Any:
        """This run's part of a column."""
        part = column[self.index] if self.part else column[self.rows]
        return part.item() if isinstance(part, np.generic) else part

    def check(self, site: Site, distribution: Distribution, valid: Any) -> None:
        if np.count_nonzero(valid) == np.size(valid):
            return
        if isinstance(self.rows, int):
            raise invalid_parameters(site.name, site.location, distribution)
        batch_axes = 1 + len(site.shape) - len(distribution.event_shape)
        by_row = np.ndim(valid) == batch_axes
        self.doubtful = self.doubtful | (~valid.reshape(len(valid), -1).all(1) if by_row else True)


class Enough(BaseException):
    """Ends a run that has reached its last wanted site."""


class RowHandler(Handler):
    """Runs the plain generator under an interpreter, and holds it to the compiled sites."""

    _axes: Mapping[Name, Axis] | None = None
    _designs: RowDesigns | None = None

    def __init__(
        self,
        sites: Mapping[Name, Site],
        interpreter: Interpreter,
        noise: Array,
        make_rng: Callable[[], np.random.Generator],
    ) -> None:
        self.values: dict[Name, Any] = {}
        self.last_wanted: Name | None = None
        self._sites = sites
        self._interpreter = interpreter
        self._noise = noise
        self._make_rng = make_rng
        self._rng: np.random.Generator | None = None
        self._steps: dict[Name, tuple[Site, Parts]] = {}
        """For each site of a scan: the site of one step, and the steps so far."""

    def sample(self, name: Name, effect: Sample) -> Any:
        site = self._sites.get(name)
        if site is None or name in self.values or site.noise_shape is None or site.given:
            raise self._misplaced(name)
        given = effect.distribution
        distribution = concrete(name, given)
        # Unchanged by `concrete`, it has only Python numbers as parameters.
        if distribution is given and site.noise_shape == () and not effect.shape:
            noise = self._noise.item(site.noise_start)
        else:
            noise = site.noise_in(self._noise)
            noise, site = noise[self.part], self._handled_part(site)
            shape = draw_shape(name, effect, distribution)
            if shape + distribution.noise_shape != site.noise_shape:
                raise changed_shape(site, shape + distribution.event_shape, self.location)
            noise = noise if noise.ndim else noise.item()
        return self._keep(name, self._interpreter.sample(site, distribution, noise))

    def deterministic(self, name: Name, value: Any) -> Any:
        site = self._sites.get(name)
        if site is None or name in self.values or site.random:
            raise self._misplaced(name)
        site = self._handled_part(site) if self.part else site
        value = self._interpreter.deterministic(site, value)
        if not site.raw and (site.shape or type(value) not in PLAIN_NUMBERS):
            kept = np.array(value)
            if kept.shape != site.shape:
                raise changed_shape(site, kept.shape, self.location)
            self._keep(name, kept)
            return value
        return self._keep(name, value)

    def given(self, name: Name) -> Any:
        site = self._sites.get(name)
        if site is None or name in self.values or not site.given:
            raise self._misplaced(name)
        self._designs = self._designs or RowDesigns(self._noise)
        distribution = self._designs.distribution(site, self.part)
        site = self._handled_part(site)
        return self._keep(name, self._interpreter.sample(site, distribution, site.noise_in(_NONE)))

    def site_in_plates(self, site: Pause) -> Any:
        self._interpreter.part = site.part
        try:
            return super().site_in_plates(site)
        finally:
            self._interpreter.part = ()

    def rng(self) -> np.random.Generator:
        self._rng = self._rng or self._make_rng()
        return self._rng

    def sequence_at(self, name: Name) -> supports.Sequence | None:
        site = self._sites.get(name)
        return site.sequence if site else None

    def axis(self, declared: Axis) -> Axis:
        if self._axes is None:
            self._axes = axes_in(self._sites.values())
        return self._axes.get(declared.name, declared)

    def finish(self) -> None:
        """Refuse a run that left out a site."""
        if len(self.values) < len(self._sites):
            site = next(site for name, site in self._sites.items() if name not in self.values)
            raise sometimes_absent(site.name, site.location)

    def _handled_part(self, site: Site) -> Site:
        if not self.part:
            return site
        if site.name not in self._steps:
            one_step = site.with_lengths(lengths_in(site.plates, self.part))
            self._steps[site.name] = one_step, Parts(site.shape)
        one_step, parts = self._steps[site.name]
        if parts.repeats(self.part):
            raise self.repeated(site.name)
        return one_step

    def _keep(self, name: Name, value: Any) -> Any:
        whole = self._steps[name][1].add(self.part, np.asarray(value)) if self.part else value
        if whole is not None or not self.part:
            self.values[name] = whole
            if name == self.last_wanted:
                raise Enough
        # The simulator may write into an array that it is given.
        return value.copy() if type(value) is np.ndarray else value

    def _misplaced(self, name: Name) -> SimulatorError:
        return self.repeated(name) if name in self.values else sometimes_absent(name, self.location)


def sometimes_absent(name: Name, location: Location) -> SimulatorError:
    return SimulatorError(f"Site {name!r} at {location} exists in only some runs. {CHANGING_SITES}")


def changed_shape(site: Site, shape: Shape, location: Location) -> SimulatorError:
    return SimulatorError(
        f"Site {site.name!r} at {location} has shape {site.shape} in one run, and shape {shape} or "
        f"another kind of distribution in another. {CHANGING_SITES}"
    )


def invalid_parameters(name: Name, where: Location, distribution: Distribution) -> SimulationError:
    with np.printoptions(threshold=12):
        shown = repr(distribution)
    return SimulationError(
        f"Site {name!r} at {where} has {shown}, but needs {distribution.requirement}. Keep its "
        "parameters valid for every draw, with np.clip if only rounding takes them out, or pass "
        "failures=fa.Failures(drop=True) to drop such rows."
    )
