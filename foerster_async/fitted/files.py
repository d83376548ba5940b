"""Saving and loading a `Fitted`. The format is described in docs/formats.md."""

import dataclasses
import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from foerster_async.backends import GSDM, Flow, TrialLikelihood
from foerster_async.compiler.problem import Problem
from foerster_async.compiler.stored import StoredProgram, Unstorable, stored
from foerster_async.compiler.task import Task
from foerster_async.data.codec import Codec, Slots
from foerster_async.data.scaling import Scaling
from foerster_async.errors import InvalidValueError, StorageError, UnsupportedError
from foerster_async.fitted import migrations
from foerster_async.fitted.focus import Focus, Focused
from foerster_async.fitted.likelihood import LearnedLikelihood
from foerster_async.fitted.model import MAX_CASES, OUTCOMES, Assessment, Fitted, Provenance, Receipt
from foerster_async.fitted.novelty.detector import NoveltyDetector
from foerster_async.fitted.state import OPTIMIZER, names_in_state
from foerster_async.model import supports
from foerster_async.model.supports import Array, Embedding, Finite
from foerster_async.networks.contract import Backend
from foerster_async.networks.devices import find_device
from foerster_async.networks.format_1 import FormatOneFlow
from foerster_async.runtime import records
from foerster_async.runtime.arguments import instance
from foerster_async.runtime.files import read_at_most
from foerster_async.runtime.frozen import fields_of
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.records import VERSION, require

KIND = "model"
MAX_COLUMNS = 2**22
"""Of numbers and labels in a row. Building a network's description takes memory for each."""

VARIANTS: records.Variants = {
    **{
        kind.__name__: (kind, kind)
        for kind in (Flow, GSDM, TrialLikelihood, Focused, FormatOneFlow)
    },
    **supports.STORED,
}


@dataclass(frozen=True)
class Model:
    """A `Fitted` as it is stored. A changed field, here or in a record inside, is a new format."""

    problem: Problem
    scaling: Scaling
    backend: Backend
    state: Mapping[str, Array]
    detector: NoveltyDetector
    outcome: str
    receipt: Receipt
    provenance: Provenance
    notes: tuple[str, ...]
    assessments: tuple[Assessment, ...]
    program: StoredProgram | None = None
    program_left_out: bool = False
    sample_lengths: tuple[int, ...] = ()
    focus: Focus | None = None
    likelihood: LearnedLikelihood | None = None

    from_older = staticmethod(migrations.model_from_2)

    @classmethod
    def of(cls, fitted: Fitted) -> "Model":
        fitted = fitted.original or fitted
        require_storable(fitted.problem, fitted.backend)
        shared = {field.name: getattr(fitted, field.name) for field in dataclasses.fields(cls)[2:]}
        if fitted.backend.device != "cpu":  # the machine that loads it may have no accelerator
            shared["backend"] = dataclasses.replace(fitted.backend, device=None)
        if fitted.task is not None:
            shared |= _program_of(fitted.task)
        return cls(with_plain_labels(fitted.problem), fitted.codec.scaling, **shared)

    def restore(self, task: Task | None, source: str, job: Job | None = None) -> Fitted:
        problem = self.problem if task is None else joined(self.problem, task, source, job)
        shared = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)[2:]}
        with records.checking(source):
            _check_size(problem, self.scaling)
            problem.check()
            fitted = Fitted(Codec(Slots(problem), self.scaling), task=task, **shared)
            _check_arrays(fitted)
            _check_records(fitted)
            _ = fitted.runnable  # which checks the program, if that is all there is to run
        return fitted


def _program_of(task: Task) -> dict[str, Any]:
    try:
        return {"program": stored(task), "program_left_out": False}
    except Unstorable:
        return {"program": None, "program_left_out": task.plan() is not None}


def freeze(fitted: Fitted) -> bytes:
    """The model as bytes that hold data only: no pickle, no code, no device handle."""
    return records.seal(KIND, VERSION, Model.of(instance("fitted", fitted, Fitted, "fa.train")))


def read_file(path: Path) -> bytes:
    return read_at_most(path, records.MAX_FILE_BYTES)


def require_storable(problem: Problem, backend: Backend | None) -> None:
    """A file holds no code, so it could not bring back a class of the user's own."""
    for part in (backend, *(variable.support for variable in problem.schema.values())):
        if part is not None and VARIANTS.get(type(part).__name__, (None,))[0] is not type(part):
            raise UnsupportedError(
                f"A model that uses {type(part).__name__} cannot be saved, because a file holds no "
                "code. Use the backends of fa.backends and the supports of fa.support."
            )


def require_architecture(fitted: Fitted) -> None:
    """Refuse a state that was trained in another network."""
    backend = fitted.backend
    arrays = {name: array for name, array in fitted.state.items() if not name.startswith(OPTIMIZER)}
    if (
        fields_of(backend.sized(fitted.codec.layout, None)) != fields_of(backend)
        or any(array.dtype != backend.dtype for array in arrays.values())
        or {name: array.shape for name, array in arrays.items()}
        != {n: shape for p, shape in fitted.network.shapes().items() for n in names_in_state(p)}
    ):
        raise InvalidValueError(
            f"The architecture differs from the one that the weights were trained in: {backend}."
        )


def thaw(
    data: bytes, task: Task | None, device: str | None, source: str, job: Job | None = None
) -> Fitted:
    """The model that `freeze` wrote. `source` names the data in errors."""
    unsealed = records.unseal(data, KIND, VERSION, source)
    fitted = records.read(unsealed, Model, source, VARIANTS).restore(task, source, job)
    if device is None:
        return fitted
    backend = dataclasses.replace(fitted.backend, device=device)
    find_device(device)
    return dataclasses.replace(fitted, backend=backend)


def with_plain_labels(problem: Problem) -> Problem:
    """Labels that are not plain data become texts. Loading with the task brings them back."""
    schema = dict(problem.schema)
    for name, variable in problem.schema.items():
        if isinstance(support := variable.support, Finite):
            labels = list(map(_plain_label, support.values))
            if len(set(labels)) < len(labels):
                labels = [f"{label} ({code})" for code, label in enumerate(labels)]
            schema[name] = dataclasses.replace(variable, support=Finite(labels, support.shape))
    return dataclasses.replace(problem, schema=schema)


def _plain_label(label: Any) -> Any:
    if isinstance(label, tuple):
        return tuple(map(_plain_label, label))
    if isinstance(label, enum.Enum) and isinstance(label, int | float | str):
        return label.value
    return label if type(label) in (bool, int, float, str, bytes, type(None)) else str(label)


def joined(stored: Problem, task: Task, source: str, job: Job | None = None) -> Problem:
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
    cause = task.difference(stored, job)
    if cause or stored.schema.keys() != task.schema.keys():
        raise StorageError(
            f"{source} was trained for another task. {cause or 'Their variables differ.'} Load it "
            "with its own task or without task=, or train again."
        )
    schema = {  # any other support stays, since the network was trained on its transform
        name: dataclasses.replace(variable, support=task.schema[name].support)
        if isinstance(variable.support, Finite | Embedding)
        else variable
        for name, variable in stored.schema.items()
    }
    # The fingerprint stays, since the model knows its banks by it.
    return dataclasses.replace(
        stored, schema=schema, identity=stored.identity or task.problem.identity
    )


def _check_size(problem: Problem, scaling: Scaling) -> None:
    """Refuse shapes far larger than the file's own arrays, before memory is taken for them."""
    elements = sum(math.prod(variable.shape) for variable in problem.schema.values())
    require(elements <= 4 * scaling.centre.size, "size")
    require(problem.member_columns <= MAX_COLUMNS, "size")


def _check_records(fitted: Fitted) -> None:
    provenance, receipt, dropped = fitted.provenance, fitted.receipt, fitted.provenance.dropped
    require(fitted.outcome in OUTCOMES, "outcome")
    require(fitted.backend.device in (None, "cpu"), "device")
    require(0 <= receipt.selected_step <= receipt.updates < 2**53, "receipt")
    require(0 <= dropped.count <= dropped.attempted, "record of dropped rows")
    require(dropped.examples or not dropped.count, "record of dropped rows")
    require(
        min(provenance.seed, provenance.set_aside, provenance.holdout_rows) >= 0,
        "record of the data",
    )
    require(
        provenance.simulations is None or provenance.simulations > provenance.set_aside,
        "record of the data",
    )
    require(
        provenance.store_seed is None or 0 <= provenance.store_seed < 2**64, "record of the data"
    )
    require(
        len(provenance.sample_means) in (0, fitted.sample.codec.slots.count), "record of the data"
    )
    require(provenance.every is None or provenance.every > 0, "record of the holdout")
    require(provenance.cases is None or 0 < provenance.cases <= MAX_CASES, "record of the holdout")


def _check_arrays(fitted: Fitted) -> None:
    slots, scaling = fitted.codec.slots.count, fitted.codec.scaling
    for name, array in fields_of(scaling).items():
        require(array.dtype == (bool if name == "heavy" else float), "scaling")
        require(array.shape == (slots,) and np.isfinite(array).all(), "scaling")
    require((scaling.scale >= 0).all() and (scaling.stretch > 0).all(), "scaling")
    most, lengths = [plate.most for plate in fitted.problem.plates], fitted.sample_lengths
    require(len(lengths) in (0, len(most)), "lengths")
    require(
        all(0 < length <= limit for length, limit in zip(lengths, most, strict=False)), "lengths"
    )
    fitted.detector.check(fitted.sample.codec.slots.count)
    require(
        all(np.asarray(a).dtype.kind in "biuf" for a in fields_of(fitted.detector).values()),
        "ranges",
    )
    require(isinstance(fitted.backend, TrialLikelihood) == bool(fitted.likelihood), "likelihood")
    if fitted.likelihood and isinstance(fitted.backend, TrialLikelihood):
        fitted.likelihood.check(fitted.problem, fitted.backend, fitted.parameters)
    elif fitted.focus is None:
        require_architecture(fitted)
    else:
        fitted.focus.check(fitted.problem)
    for name, array in fitted.state.items():  # an optimizer may count from infinity
        require(array.dtype.kind in "biuf", "state")
        require(name.startswith(OPTIMIZER) or np.isfinite(array).all(), "state")
