"""What a site does in a world, for compiled simulators and for boundaries alike.

Noise gives a factual value back only up to rounding. So each site is first replayed with nothing
changed, which gives its *baseline*. Wherever a world's replay equals the baseline, the site keeps
its factual value.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from foerster_async.causal.changes import POLICY, REPLACE, Change
from foerster_async.causal.facts import Facts
from foerster_async.causal.finite_check import FiniteCheck
from foerster_async.compiler.interpreter import Rows, Site
from foerster_async.model.names import Name
from foerster_async.model.supports import Array


class Intervening(FiniteCheck, ABC):
    """One run under one world's `changes`."""

    def __init__(
        self,
        rows: Rows,
        facts: Facts,
        changes: Mapping[Name, Change],
        baselines: Mapping[Name, Array],
    ) -> None:
        super().__init__(rows, None, facts.groups.ragged)
        self.changes = changes
        self.batch_shape = () if isinstance(rows, int) else (rows.stop - rows.start,)
        self._values = facts.values
        self._baselines = baselines
        self._replacements: dict[Name, Any] = {}

    @abstractmethod
    def noise_of(self, name: Name) -> Any:
        """All of a site's noise in this run's rows."""

    @abstractmethod
    def decide(self, change: Change) -> Any:
        """What a policy makes of the sites so far."""

    def counterfactual(self, site: Site, mechanism: Callable[[], Any] | None) -> Any:
        """A site's value. It has a `mechanism` to run unless its inputs are as in the facts."""
        name, usual, new = site.name, None, None
        change = self.changes.get(name)
        if change is None or change.needs_mechanism:
            usual = self.unless_baseline(name, mechanism()) if mechanism else self.fact(name)
        if change is None:
            return usual
        if self.part:
            change = change.in_part(self.part, site.shape)
        if change.kind == REPLACE:
            new = self.unless_baseline(name, self._replacement(change))
        elif change.kind == POLICY:
            unused = change.where is not None and not change.where.any()
            new = usual if unused else self.decide(change)
        return change.apply(usual, new, self.batch_shape)

    def fact(self, name: Name) -> Any:
        return self.select(self._values[name])

    def unless_baseline(self, name: Name, value: Any) -> Any:
        """The value, with the facts in place of the elements that equal the baseline."""
        if name not in self._baselines or (baseline := self.select(self._baselines[name])) is None:
            return value
        if type(value) is float and type(baseline) is float:
            return self.fact(name) if value == baseline else value
        if not self.is_batch and np.shape(value) != np.shape(baseline):
            return value
        same = np.asarray(value == baseline)
        return np.where(same, self.fact(name), value)[()] if same.any() else value

    def _replacement(self, change: Change) -> Any:
        """The distribution's parameters may differ by step, so all steps are drawn at once."""
        name = change.site.name
        if name not in self._replacements:
            self._replacements[name] = change.value.push(self.noise_of(name))
        whole = self._replacements[name]
        return whole[*[slice(None)] * self.is_batch, *self.part] if self.part else whole
