"""Makes the plain runs that compiling needs, within limits of time and of failures."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from foerster_async.compiler.hints import advice
from foerster_async.compiler.probe import FirstValues, Probe, Setup, require_same_sites
from foerster_async.errors import SimulatorError
from foerster_async.model import effects
from foerster_async.model.driver import drive, start, without_loop
from foerster_async.model.effects import Location
from foerster_async.model.handlers import NeedsLoop
from foerster_async.model.names import Name
from foerster_async.model.relay import relay
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job

# Successful runs on different noise: always the fewest, and up to the most while they are cheap.
FEWEST_PROBES, MOST_PROBES, PROBE_SECONDS = 2, 32, 0.25
NEEDED_SECONDS = 10.0
# Runs that may fail before the simulator's error is taken to be certain.
FAILURES, AWAITING_FAILURES = 24, 5


class Prober:
    """Runs probes: in this thread, or on the caller's loop once the simulator may await."""

    def __init__(
        self, simulator: Callable[..., Any], args: tuple[Any, ...], setup: Setup, job: Job
    ) -> None:
        self.simulator = simulator
        self.args = args
        self.needs_loop = False
        self.never_waits = False
        """Its awaits are known to end at once, so they need no loop."""
        self.failed: list[Probe] = []
        """The runs of `survey` that raised."""
        self.job = job
        self.setup = setup
        self._succeeded = False

    def run(self, number: int, fixed: Mapping[Name, Any] | None = None) -> Probe:
        """One run. `number` picks the noise, and `fixed` sets sites."""
        probe = self.attempt(number, fixed=fixed)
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
        """As `run`, but the simulator's error is kept in the probe. `spread` widens the noise."""
        probe = Probe(number, spread, fixed or {}, self.setup, row)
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
            if probe.refusal is error:
                raise
            probe.error = error
        return probe

    def survey(self) -> list[Probe]:
        """Successful runs with the same sites. If none succeeds, the first error is raised."""
        probes = self._surveyed(FEWEST_PROBES, MOST_PROBES)
        self.raise_if_all_failed()
        if not probes[0].visits:
            raise SimulatorError("The simulator has no sites. Yield sample(name, distribution).")
        return probes

    def runs_without(self, errors: tuple[type[Exception], ...], values: FirstValues) -> bool:
        """Whether a few runs with these `given` values raise none of `errors`."""
        self.setup = dataclasses.replace(self.setup, first_values=values)
        self._surveyed(1, MOST_PROBES // 2)
        self.setup = dataclasses.replace(self.setup, first_values=None)
        return not any(isinstance(probe.error, errors) for probe in self.failed)

    def raise_if_all_failed(self) -> None:
        if not self._succeeded and (error := self.failed[0].error) is not None:
            raise error

    def _surveyed(self, fewest: int, most: int) -> list[Probe]:
        probes: list[Probe] = []
        began, self.failed = time.monotonic(), []
        while len(self.failed) < (AWAITING_FAILURES if self.needs_loop else FAILURES):
            probe = self.attempt(len(probes) + len(self.failed))
            if probe.error is not None:
                self.failed.append(probe)
                continue
            probes.append(probe)
            require_same_sites(probes[0], probe)
            costly = probe.suspended or time.monotonic() - began > PROBE_SECONDS
            if len(probes) >= (fewest if costly else most):
                break
        self._succeeded = bool(probes)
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
            if error is not probe.refusal:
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
