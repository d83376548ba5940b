"""A boundary's `abduct=` and `reconstruct=`, which supply what a posterior draw lacks."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from foerster_async.causal.draws import Columns, Draw
from foerster_async.errors import InvalidTypeError
from foerster_async.model.handlers import resolved
from foerster_async.model.names import Name, as_name, parts
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream, generator
from foerster_async.simulation.row_loop import each_row


def adapt(
    role: str, adapter: Callable[..., Any] | None, columns: Columns, count: int, seed: int, job: Job
) -> list[Mapping[Name, Any]]:
    """What the adapter gives for each draw."""
    if adapter is None:
        return [{}] * count
    takes_rng = "rng" in inspect.signature(adapter).parameters

    async def run(row: int, has_loop: bool) -> Mapping[Name, Any]:
        path = (1 if role == "abduct" else 2), row
        extra = {"rng": generator(seed, Stream.ABDUCT, *path)} if takes_rng else {}
        try:
            given = await resolved(adapter(Draw(columns, row), **extra), has_loop)
        except Exception as error:
            error.add_note(f"In {role}=, for draw {row}.")
            raise
        if not isinstance(given, Mapping):
            raise InvalidTypeError(
                f"{role}= must give a mapping from the model's sites, not {type(given).__name__}."
            )
        return {as_name(name): value for name, value in given.items()}

    return each_row(range(count), run, job)


def find(values: Mapping[Any, Any], name: Name) -> Any:
    """A site's value, given by its name or stacked under its stem."""
    stem, *indices = parts(name)
    if name in values or stem not in values or not all(type(i) is int for i in indices):
        return values.get(name)
    return np.asarray(values[stem])[tuple(map(int, indices))]
