"""Saving and loading a `Fitted`. The format is described in docs/formats.md."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from foerster_async.backends import GSDM, Flow
from foerster_async.backends.contract import Backend
from foerster_async.compiler.probe import MAX_ELEMENTS
from foerster_async.compiler.problem import Problem
from foerster_async.compiler.task import Task
from foerster_async.errors import InvalidTypeError, StorageError
from foerster_async.model import supports
from foerster_async.model.supports import Array, Embedding, Simplex
from foerster_async.runtime import jobs, records
from foerster_async.runtime.arguments import instance
from foerster_async.runtime.files import PathLike, as_path, write_atomically
from foerster_async.training.codec import Codec, Slots
from foerster_async.training.fitted import OUTCOMES, Assessment, Fitted, Provenance, Receipt
from foerster_async.training.novelty import Familiar
from foerster_async.training.scaling import Scaling

KIND, VERSION = "model", 1

VARIANTS: dict[str, tuple[type, Any]] = {
    **{k.__name__: (k, k) for k in (Flow, GSDM, supports.Real, supports.Positive)},
    **{k.__name__: (k, k) for k in (supports.Interval, supports.Finite, supports.Count)},
    "Simplex": (Simplex, lambda k, shape: Simplex(k, shape[:-1])),
    "Embedding": (Embedding, lambda size, encoder, shape: Embedding(size, encoder)),
}


@dataclass(frozen=True)
class Model:
    """A `Fitted` as it is stored. A changed field, here or in a record inside, is a new format."""

    problem: Problem
    scaling: Scaling
    backend: Backend
    state: Mapping[str, Array]
    familiar: Familiar
    outcome: str
    receipt: Receipt
    provenance: Provenance
    notes: tuple[str, ...]
    assessments: tuple[Assessment, ...]

    @classmethod
    def of(cls, fitted: Fitted) -> "Model":
        shared = (getattr(fitted, field.name) for field in dataclasses.fields(cls)[2:])
        return cls(fitted.problem, fitted.codec.scaling, *shared)

    def restore(self, task: Task | None, source: str) -> Fitted:
        problem = self.problem if task is None else _joined(self.problem, task, source)
        shared = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)[2:]}
        try:
            _require(
                sum(math.prod(v.shape) for v in problem.schema.values()) <= MAX_ELEMENTS, "size"
            )
            problem.check()
            fitted = Fitted(Codec(Slots(problem), self.scaling), task=task, **shared)
            _check(fitted)
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            raise records.malformed(source, error) from error
        return fitted


def freeze(fitted: Fitted) -> bytes:
    """The model as bytes that hold data only: no pickle, no code, no device handle."""
    return records.seal(KIND, VERSION, Model.of(instance("fitted", fitted, Fitted, "fa.train")))


def thaw(data: bytes, task: Task | None = None) -> Fitted:
    """The model that `freeze` wrote. With its `task` it can also be resumed and replayed."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InvalidTypeError(
            f"thaw takes bytes, not {type(data).__name__}. For a file, use load."
        )
    return _thaw(bytes(data), task, "The artifact")


async def save(fitted: Fitted, path: PathLike) -> None:
    """Write the model. The file is replaced whole or not at all, even under cancellation."""
    target = as_path("path", path)
    await jobs.run(lambda _: write_atomically(target, freeze(fitted)))


async def load(path: PathLike, task: Task | None = None) -> Fitted:
    """Read a saved model or a checkpoint. `infer` needs no `task`."""
    target = as_path("path", path)
    return await jobs.run(lambda _: _thaw(read_file(target), task, str(target)))


def read_file(path: Path) -> bytes:
    """At most one byte more than any artifact can have."""
    with path.open("rb") as file:
        return file.read(min(path.stat().st_size, records.MAX_BYTES + 1025))


def _thaw(data: bytes, task: Task | None, source: str) -> Fitted:
    if task is not None:
        instance("task", task, Task, "fa.compile or fa.boundary")
    _, plain = records.unseal(data, KIND, VERSION, source)
    return records.read(plain, Model, source, VARIANTS).restore(task, source)


def _joined(stored: Problem, task: Task, source: str) -> Problem:
    """The stored problem with the task's own labels and encoders."""
    for name, variable in stored.schema.items():
        was = getattr(variable.support, "encoder", None)
        now = getattr(task.schema[name].support, "encoder", None) if name in task.schema else None
        if was and now and was != now:
            raise StorageError(
                f"{source} was trained with the encoder {was.id!r}, version {was.version!r}, for "
                f"{name!r}; the task has {now.id!r}, version {now.version!r}. Use the first, or "
                "train again."
            )
    if stored.fingerprint != task.fingerprint or stored.schema.keys() != task.schema.keys():
        raise StorageError(
            f"{source} was trained for another task: its fingerprint is {stored.fingerprint[:8]}, "
            "and "
            f"this task's is {task.fingerprint[:8]}. The simulator's code, its arguments or "
            "compile's "
            "options have changed. Load it without task=, or train again."
        )
    schema = {
        name: dataclasses.replace(variable, support=task.schema[name].support)
        for name, variable in stored.schema.items()
    }
    return dataclasses.replace(stored, schema=schema)


def _check(fitted: Fitted) -> None:
    from foerster_async.training.updates import Updater

    slots, scaling = fitted.codec.slots.count, fitted.codec.scaling
    _require(fitted.outcome in OUTCOMES, "outcome")
    _require(
        bool(fitted.provenance.dropped.count) <= len(fitted.provenance.dropped.examples), "record"
    )
    _require(fitted.provenance.dropped.count <= fitted.provenance.dropped.attempted, "record")
    _require(all(array.shape == (slots,) for array in vars(scaling).values()), "scaling")
    _require(all(np.isfinite(array).all() for array in vars(scaling).values()), "scaling")
    _require(scaling.heavy.dtype == bool and (scaling.stretch > 0).all(), "scaling")
    fitted.familiar.check(slots)
    _require(fitted.backend.sized(fitted.codec.layout, None) == fitted.backend, "architecture")
    shapes = Updater(fitted.network, fitted.network.recipe(None)).state_shapes()
    _require({name: array.shape for name, array in fitted.state.items()} == shapes, "architecture")
    for array in fitted.state.values():
        _require(array.dtype == fitted.backend.dtype and np.isfinite(array).all(), "weights")


def _require(holds: Any, part: str) -> None:
    if not holds:
        raise ValueError(f"its {part} does not fit the rest")
