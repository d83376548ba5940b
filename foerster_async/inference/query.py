"""Observations, checked against what the model was trained for and encoded for its network."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.compiler.problem import Problem
from foerster_async.data.tables import Table
from foerster_async.errors import InvalidValueError, UnsupportedError
from foerster_async.fitted.model import FAILURE, Fitted
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime.arguments import instance


def usable(fitted: Any) -> Fitted:
    if instance("fitted", fitted, Fitted, "fa.train or fa.load").outcome == FAILURE:
        raise UnsupportedError(
            "Training ended in a numerical failure, so this model gives no posteriors. Resume it "
            "at a lower rate: "
            "fa.resume(fitted, budget=fa.Budget(stages=[fa.Stage(updates, rate)]))."
        )
    return fitted


def unobserved(problem: Problem, table: Table) -> dict[Name, Array]:
    """For each variable, (rows, *shape): the elements that exist in a row and were not given."""
    return {
        name: table.exists(problem, name) & ~table.present.get(name, np.False_)
        for name in problem.schema
    }


@dataclass(frozen=True)
class Query:
    """Observations as one model's network sees them: rows of slots. Those `wanted` are drawn."""

    reals: Array
    values: Array
    observed: Array
    wanted: Array

    @classmethod
    def of(cls, fitted: Fitted, table: Table) -> "Query":
        slots, table = fitted.codec.slots, table.padded(fitted.problem)
        observed = slots.mask(table.present, table.rows)
        wanted = ~observed & slots.layout.drawable
        absent = np.zeros(observed.shape, bool)
        if in_trials := [name for name in fitted.problem.plates_of if name in slots.of]:
            absent = slots.mask(
                {n: ~table.exists(fitted.problem, n) for n in in_trials}, table.rows
            )
            wanted &= ~absent
        _require_trained(fitted, observed, absent)
        reals = fitted.codec.off_the_bounds(slots.reals(table.values, table.rows))
        values = np.where(observed, fitted.codec.standardise(reals), 0).astype(fitted.backend.dtype)
        return cls(reals, values, observed, wanted)


def _require_trained(fitted: Fitted, observed: Array, absent: Array) -> None:
    sets, slots = fitted.problem.conditionings, fitted.codec.slots
    if sets is None:
        return
    known = np.any([(observed == (slots.mask_of(names) & ~absent)).all(1) for names in sets], 0)
    if not known.all():
        row = observed[np.argmin(known)]
        seen = [
            repr(name) + ("" if row[place].all() else " with gaps")
            for name, place in slots.of.items()
            if row[place].any()
        ]
        allowed = [sorted(names, key=repr)[:12] for names in sets[:8]]
        raise InvalidValueError(
            f"This model was trained only for the conditionings {allowed}, and the observation has "
            f"{', '.join(seen[:12]) or 'nothing'}. Give one of those, or compile with "
            "conditionings='any' and train again."
        )
