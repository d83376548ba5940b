"""Plain runs of the simulator. They define its sites, and everything traced is held to them."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.compiler.habits import advice
from foerster_async.compiler.interpreter import (
    Site,
    changed_shape,
    invalid_parameters,
    sometimes_absent,
)
from foerster_async.errors import SimulatorError
from foerster_async.model import effects
from foerster_async.model.distributions import Distribution
from foerster_async.model.driver import drive, start, without_loop
from foerster_async.model.effects import Location
from foerster_async.model.handlers import Handler, NeedsLoop, concrete, draw_shape
from foerster_async.model.names import Name, parts
from foerster_async.model.plates import split
from foerster_async.model.relay import relay
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream, generator

MAX_SITES = 100_000
MAX_ELEMENTS = 1_000_000
# Successful runs on different noise: always the fewest, and up to the most while they are cheap.
FEWEST_PROBES, MOST_PROBES, PROBE_SECONDS = 2, 32, 0.25
NEEDED_SECONDS = 10.0
# Runs that may fail before the simulator's error is taken to be certain.
FAILURES, AWAITING_FAILURES = 24, 5


@dataclass(frozen=True)
class Visit:
    """One site in one run."""

    site: Site
    value: Any
    distribution: Distribution | None = None
    noise: Any = None

    def by_trial(self, most: int) -> list["Visit"]:
        """The visit as single trials saw it; itself, if it is in no `repeat`."""
        site = self.site
        if site.trials is None:
            return [self]
        inner = dataclasses.replace(
            site, shape=site.shape[1:], noise_shape=site.noise_shape and site.noise_shape[1:]
        )
        parts = getattr(self.distribution, "parts", itertools.repeat(None))
        return [Visit(inner, *pair) for pair in zip(split(self.value[:most]), parts, strict=False)]


class Probe(Handler):
    """One plain run, with everything that happened in it."""

    def __init__(
        self,
        number: int,
        spread: float,
        fixed: Mapping[Name, Any],
        raw: Container[Name],
        row: Array | None = None,
    ) -> None:
        """`row` is all the run's noise. Without it, `number` picks the noise."""
        self.number = number
        self.error: Exception | None = None
        self.visits: dict[Name, Visit] = {}
        self.observed: dict[Name, Any] = {}
        self.unnamed_sites: dict[Name, None] = {}
        self.returned: list[Any] = []
        """What each `call` gave back, in order."""
        self.result: Any = None
        self.suspended: tuple[int, Location] | None = None
        """The number of sites before the first real `await`, and where that was."""
        self.drew: tuple[int, Location] | None = None
        """The same for the first `rng()`."""
        self._spread = spread
        self.fixed = fixed
        self._raw = raw
        self._noise = generator(0, Stream.PROBE, 0, number)
        self._rng = generator(0, Stream.PROBE, 1, number)
        self._row = row
        self._elements = 0

    def sample(self, name: Name, effect: effects.Sample) -> Any:
        distribution = concrete(name, effect.distribution)
        batch = draw_shape(name, effect, distribution)
        noise_shape = batch + distribution.noise_shape
        site = self._site(name, batch + distribution.event_shape, noise_shape)
        valid = name in self.fixed or distribution.valid()
        if valid is not True and not np.all(valid):
            raise invalid_parameters(name, site.location, distribution)
        if effect.name is None:
            self.unnamed_sites[name] = None
        if isinstance(effect, effects.Observe):
            self.observed[name] = effect.value
        noise = self._next_noise(noise_shape)
        value = self.fixed[name] if name in self.fixed else distribution.push(noise)
        self.visits[name] = Visit(site, value, distribution, noise)
        return value.copy() if isinstance(value, np.ndarray) else value

    def deterministic(self, name: Name, value: Any) -> Any:
        if name in self._raw or parts(name)[0] in self._raw:
            site = dataclasses.replace(self._site(name, (), None), raw=True)
            self.visits[name] = Visit(site, value)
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
        self.visits[name] = Visit(self._site(name, kept.shape, None), kept if kept.ndim else value)
        return self.fixed.get(name, value)

    def rng(self) -> np.random.Generator:
        self.drew = self.drew or (len(self.visits), self.location)
        return self._rng

    def call(self, effect: effects.Call) -> Any:
        self.returned.append(super().call(effect))
        return self.returned[-1]

    def note_wait(self, _signal: object) -> bool:
        """For `relay`: the simulator really waits here, and may go on to do so."""
        self.suspended = self.suspended or (len(self.visits), self.location)
        return False

    def noise_row(self, width: int) -> Array:
        """The noise that it used, and zeros for the sites that it did not reach."""
        parts = [np.ravel(visit.noise) for visit in self.visits.values() if visit.site.random]
        return np.concatenate([*parts, np.zeros(width)])[:width]

    def _next_noise(self, shape: tuple[int, ...]) -> Any:
        size = math.prod(shape)
        if self._row is None or size > len(self._row):
            return self._spread * self._noise.standard_normal(shape or None)
        part, self._row = self._row[:size], self._row[size:]
        return part.reshape(shape) if shape else part.item()

    def _site(self, name: Name, shape: tuple[int, ...], noise: tuple[int, ...] | None) -> Site:
        if name in self.visits:
            raise self.repeated(name)
        self._elements += math.prod(shape)
        if len(self.visits) >= MAX_SITES or self._elements > MAX_ELEMENTS or 0 in shape:
            raise SimulatorError(
                f"Site {name!r} at {self.location}, of shape {shape}, is past the limits: "
                f"{MAX_SITES:,} sites and {MAX_ELEMENTS:,} numbers a row, and no empty site. Bound "
                "the loop, or draw the bulk with rng() and keep a summary with deterministic()."
            )
        return Site(name, len(self.visits), shape, self.location, noise, plates=self.plates)


class Prober:
    """Runs probes: in this thread, or on the caller's loop once the simulator may await."""

    def __init__(
        self, simulator: Callable[..., Any], args: tuple[Any, ...], raw: Container[Name], job: Job
    ) -> None:
        self.simulator = simulator
        self.args = args
        self.needs_loop = False
        self.never_waits = False
        """Its awaits are known to end at once, so they need no loop."""
        self.failed: list[Probe] = []
        """The runs of `survey` that raised."""
        self.job = job
        self._raw = raw

    def run(
        self, number: int, spread: float = 1.0, fixed: Mapping[Name, Any] | None = None
    ) -> Probe:
        """One run. `number` picks the noise, `spread` widens it, and `fixed` sets sites."""
        probe = self.attempt(number, spread, fixed)
        if probe.error is not None:
            raise probe.error
        return probe

    def attempt(
        self,
        number: int,
        spread: float = 1.0,
        fixed: Mapping[Name, Any] | None = None,
        row: Array | None = None,
    ) -> Probe:
        """As `run`, but the simulator's own error is a result, and is kept in the probe."""
        probe = Probe(number, spread, fixed or {}, self._raw, row)
        probe.has_loop = self.needs_loop or self.never_waits
        try:
            if self.needs_loop:
                self.job.on_loop(lambda: relay(self._drive(probe), probe.note_wait))
            else:
                with self.job.interruptible():
                    without_loop(self._drive(probe))
        except NeedsLoop:
            self.needs_loop = True
            return self.attempt(number, spread, fixed, row)
        except SimulatorError:
            raise
        except Exception as error:
            probe.error = error
        return probe

    def survey(self) -> list[Probe]:
        """Successful runs with the same sites. If none succeeds, the first error is raised."""
        probes: list[Probe] = []
        began = time.monotonic()
        while len(self.failed) < (AWAITING_FAILURES if self.needs_loop else FAILURES):
            probe = self.attempt(len(probes) + len(self.failed))
            if probe.error is not None:
                self.failed.append(probe)
                continue
            probes.append(probe)
            require_same_sites(probes[0], probe)
            costly = probe.suspended or time.monotonic() - began > PROBE_SECONDS
            if len(probes) >= (FEWEST_PROBES if costly else MOST_PROBES):
                break
        if not probes and (error := self.failed[0].error) is not None:
            raise error
        if not probes[0].visits:
            raise SimulatorError("The simulator has no sites. Yield sample(name, distribution).")
        return probes

    def outliers(self, like: Probe, count: int) -> list[Probe]:
        """Runs on widened noise, which reach the tails. Some may have raised."""
        runs = (self.attempt(1000 + number, spread=3.0) for number in range(count))
        return _while_cheap(runs, like, PROBE_SECONDS)

    def on_noise(self, like: Probe, noise: Array, needed: int) -> list[Probe]:
        """Runs on the first of these rows: all, unless that is slow. `needed` get more time."""
        runs = (self.attempt(0, row=row) for row in noise)
        first = _while_cheap(itertools.islice(runs, needed), like, NEEDED_SECONDS)
        return first + (_while_cheap(runs, like, PROBE_SECONDS) if len(first) == needed else [])

    async def _drive(self, probe: Probe) -> None:
        pending: dict[effects.Effect, Location] = {}
        token = effects.unyielded.set(pending)
        try:
            with np.errstate(all="ignore"):
                probe.generator = start(self.simulator, self.args)
                probe.result = await drive(probe.generator, probe)
            for effect in pending:
                effect.refuse_use()
        except SimulatorError:
            raise
        except Exception as error:
            place = f"after site {probe.last_name!r}" if probe.last_name else "at its first site"
            error.add_note(f"In a trial run by compile, {place}. {advice(error) or ''}".strip())
            raise
        finally:
            effects.unyielded.reset(token)


def _while_cheap(runs: Iterable[Probe], like: Probe, seconds: float) -> list[Probe]:
    probes, began = [], time.monotonic()
    for probe in runs:
        probes.append(probe)
        if probe.error is None:
            require_same_sites(like, probe)
        if time.monotonic() - began > seconds:
            break
    return probes


def require_same_sites(first: Probe, other: Probe) -> None:
    for name in [*other.visits, *first.visits]:
        if name not in first.visits or name not in other.visits:
            site = (first.visits.get(name) or other.visits[name]).site
            raise sometimes_absent(name, site.location)
        one, two = first.visits[name].site, other.visits[name].site
        if (one.shape, one.noise_shape) != (two.shape, two.noise_shape):
            raise changed_shape(one, two.shape, two.location)


def lay_out_noise(probe: Probe) -> list[Site]:
    """The sites in order, each with its place in a row of noise."""
    sites, width = [], 0
    for visit in probe.visits.values():
        sites.append(dataclasses.replace(visit.site, noise_start=width))
        width = sites[-1].noise_stop
    return sites


def fields_of(result: Any) -> Mapping[Any, Any]:
    """The named parts of a result: a mapping, a named tuple or a dataclass."""
    if dataclasses.is_dataclass(type(result)):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    named = result._asdict() if hasattr(type(result), "_asdict") else result
    return named if issubclass(type(named), Mapping) else {}
