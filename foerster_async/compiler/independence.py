"""Refuses a `repeat` whose trials pass state to each other, since they are learned as a set."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import numpy as np

from foerster_async.compiler.probe import Probe, Visit
from foerster_async.compiler.prober import Prober
from foerster_async.compiler.verify import same
from foerster_async.errors import SimulatorError
from foerster_async.model import effects
from foerster_async.model.axes import Axis
from foerster_async.model.driver import drive, start, without_loop
from foerster_async.model.handlers import Handler, NeedsLoop, concrete
from foerster_async.model.names import Name
from foerster_async.model.nests import copied
from foerster_async.model.supports import Sequence


class _TrialTwice(Handler):
    """Follows a probe, but runs the first trial of each `repeat` twice, one after the other.

    Plain runs take their trials in lockstep, so there a trial never sees what another has left.
    """

    one_member_stands_for_all = True

    def __init__(self, probe: Probe) -> None:
        self.seen: dict[Name, list[Visit]] = {}
        self._probe = probe

    def sample(self, name: Name, effect: effects.Sample) -> Any:
        seen = Visit(self._probe.visits[name].site, None, concrete(name, effect.distribution))
        self.seen.setdefault(name, []).append(seen)
        return self.given(name)

    def given(self, name: Name) -> Any:
        value = self._probe.visits[name].by_member()[0].value
        return value.copy() if isinstance(value, np.ndarray) else value

    def sequence_at(self, name: Name) -> Sequence | None:
        return self._probe.sequence_at(name)

    def axis(self, declared: Axis) -> Axis:
        return declared

    def enter_plate(self, axis: Axis, start: Any) -> Any:
        return copied(start)

    def deterministic(self, name: Name, value: Any) -> Any:
        self.seen.setdefault(name, []).append(Visit(self._probe.visits[name].site, np.array(value)))
        return value

    def rng(self) -> np.random.Generator:
        raise LookupError("Draws from rng() cannot be given twice.")

    def call(self, effect: effects.Call) -> Any:
        if isinstance(effect, effects.Repeat) and effect.counts[-1] > 1:
            return self._twice(effects.Call(effect.function, effect.args, {}, None))
        return super().call(effect)

    async def _twice(self, trial: effects.Call) -> AsyncIterator[effects.Call]:
        unnamed = self.unnamed
        yield trial
        self.unnamed = unnamed
        yield trial


def require_independent_trials(prober: Prober, probe: Probe) -> None:
    """Checks up to the first `rng()`, and nothing that awaits: there trials may rightly differ."""
    if prober.needs_loop or not probe.declared:
        return
    handler = _TrialTwice(probe)
    # Code after a repeat may fail on seeing only two trials; what was seen until then still counts.
    with (
        prober.job.interruptible(),
        contextlib.suppress(Exception, NeedsLoop),
        np.errstate(all="ignore"),
    ):
        without_loop(drive(start(prober.simulator, prober.args), handler))
    for first, *again in handler.seen.values():
        if again and not same(first, again[0]):
            raise SimulatorError(
                f"Site {first.site.name!r} at {first.site.location} depends on the trials before "
                "it, through state that they share, and the trials of a repeat must be "
                "independent. "
                "Where order matters, use fa.scan. Make what varies "
                "between trials a site, or draw it from rng()."
            )
