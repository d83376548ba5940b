"""Gives workers the caller's values of the globals that a simulator reads.

A worker imports the user's modules afresh, and would miss whatever was set after the import. It
compares digests, and asks only for the values that differ, so large data seldom travels.
"""

import contextlib
import contextvars
import dis
import hashlib
import importlib
import io
import os
import pickle
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from foerster_async.compiler.bytecode import UserCode, names_in, nested
from foerster_async.compiler.generators import GENERATORS
from foerster_async.compiler.reach import Reach
from foerster_async.compiler.task import Task
from foerster_async.errors import UnsupportedError
from foerster_async.runtime.extras import require
from foerster_async.simulation import shipping

Place = tuple[Any, ...]
"""A module's name, and then the attributes or keys that lead to a value."""
MAX_DEPTH = 8
_ABSENT = object()


class ModuleValues:
    """What the collector's modules hold, in the form that travels with a simulator."""

    def __init__(self, task: Task) -> None:
        project = task.boundary and task.boundary.project
        reach = Reach((task.simulator, task.args, project), UserCode(task.simulator))
        self.digests: dict[Place, str] = {}
        self.kinds: dict[Place, str] = {}
        """The types of the values that cannot be sent whole, and are compared part by part."""
        self.variables: dict[Place, object] = {}
        """The values of the context variables that are set."""
        seen: set[int] = set()
        for place in dict.fromkeys(_places(reach)):
            self._add(place, _at(place), seen)
        left = set(contextvars.copy_context()) - set(map(_at, self.variables))
        for value in reach.objects:
            if type(value) is contextvars.ContextVar and value in left:
                raise UnsupportedError(
                    f"The context variable {value.name!r} cannot be set in another process. Make "
                    "it a global of an importable module, or pass its value in args."
                )

    def _add(self, place: Place, value: object, seen: set[int]) -> None:
        if value is _ABSENT or type(value) is ModuleType or id(value) in seen:
            return
        if type(value) is contextvars.ContextVar:
            if value in contextvars.copy_context():
                self.variables[place] = value.get()
        elif digest := _digest(value):
            self.digests[place] = digest
        elif len(place) < MAX_DEPTH:
            self.kinds[place] = type(value).__qualname__
            for step, part in _parts(value):
                self._add((*place, step), part, seen | {id(value)})

    def differing(self) -> list[Place]:
        """In a worker: the places where it holds something else."""
        for place, kind in self.kinds.items():
            if _importable(place[0]) and type(_at(place)).__qualname__ != kind:
                raise UnsupportedError(
                    f"{'.'.join(map(str, place))} was set after its module's import, to a {kind} "
                    "that cannot be sent to another process. Make it at import or inside the "
                    "simulator, or use a ThreadPoolExecutor."
                )
        return [
            place
            for place, digest in self.digests.items()
            if _importable(place[0]) and _digest(_at(place)) != digest
        ]

    def set_variables(self) -> None:
        """In a worker, in the context that its rows run in."""
        for place, value in self.variables.items():
            _at(place).set(value)


def packed(places: Iterable[Place], simulator: object) -> dict[Place, bytes]:
    return {place: shipping.pack(_at(place), simulator)[0] for place in places}


def adopt(values: Mapping[Place, bytes]) -> list[object]:
    """Put the collector's values in this process's modules. Gives the generators among them."""
    generators = []
    for place, data in values.items():
        try:
            owner, (value, inside) = _at(place[:-1]), shipping.unpack(data)
        except Exception as error:
            raise UnsupportedError(
                f"{'.'.join(map(str, place))} differs in a worker, which cannot load the caller's "
                f"value: {error!r}. Make it inside the simulator, or use a ThreadPoolExecutor."
            ) from error
        generators += inside
        if isinstance(owner, dict):
            owner[place[-1]] = value
        else:  # a frozen dataclass too
            (setattr if isinstance(owner, type) else object.__setattr__)(owner, place[-1], value)
    return generators


def _places(reach: Reach) -> Iterator[Place]:
    # What the simulator assigns is each process's own: a counter, a connection or a cache.
    own = {(id(f.__globals__), name) for f in reach.functions for name in _assigned(f)}
    named = [(vars(module), sorted(names)) for module, names in reach.modules.items()]
    named += [(function.__globals__, names_in(function.__code__)) for function in reach.functions]
    for namespace, names in named:
        module = namespace.get("__name__", "")
        if _imported_afresh(module) and vars(sys.modules[module]) is namespace:
            for name in filter(namespace.__contains__, names):
                kept = (id(namespace), name) in own or _awaits_setup(namespace, name)
                yield from [] if kept or name.startswith("__") else [(module, name)]
    owners: list[Any] = [*reach.classes, *reach.functions]
    for owner in owners:
        place = (owner.__module__, *owner.__qualname__.split("."))
        if _imported_afresh(place[0]) and _at(place) is owner:
            names = [name for name in vars(owner) if not name.startswith("_") or name[-1] != "_"]
            names += ["__defaults__", "__kwdefaults__"] if type(owner) is FunctionType else []
            yield from ((*place, name) for name in names if name != "_abc_impl")


def _assigned(function: FunctionType) -> set[str]:
    steps = (step for code in nested(function.__code__) for step in dis.get_instructions(code))
    return {step.argval for step in steps if step.opname == "STORE_GLOBAL"}


def _awaits_setup(namespace: dict[str, object], name: str) -> bool:
    """Whether it is None here, and a function such as a pool's initializer may fill it."""
    functions = (value for value in list(namespace.values()) if type(value) is FunctionType)
    return namespace[name] is None and any(name in _assigned(f) for f in functions)


def _imported_afresh(name: str) -> bool:
    """Whether a worker imports this module itself. Others are pickled with their globals."""
    return name != "__main__" and name in sys.modules and shipping.is_importable(name)


def _importable(name: str) -> bool:
    with contextlib.suppress(ImportError):
        return bool(importlib.import_module(name))
    return False


def _at(place: Place) -> Any:
    value: Any = importlib.import_module(place[0])
    for step in place[1:]:
        if isinstance(value, dict):
            value = value.get(step, _ABSENT)
        elif isinstance(value, type):  # as it was written, before any descriptor acts
            value = vars(value).get(step, _ABSENT)
        else:
            value = getattr(value, step, _ABSENT) if type(step) is str else _ABSENT
    return value


def _parts(value: object) -> list[tuple[str | int, object]]:
    """A dictionary's items, or the attributes of an object of the user's own class."""
    if isinstance(value, dict):
        return [(key, part) for key, part in value.items() if type(key) in (str, int)]
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None)
    users = type(value) is SimpleNamespace or not file or UserCode(None).owns(file)
    return list(getattr(value, "__dict__", {}).items()) if users else []


def _digest(value: object) -> str | None:
    """A hash of a value, or None if it cannot be pickled. Generators and temporary paths, which
    rightly differ by process, are left out."""
    digest = hashlib.sha256()
    temporary = re.escape(os.path.join(tempfile.gettempdir(), ""))
    scratch = re.compile(rf"^{temporary}[^/\\]+|(?<=\D){os.getpid()}(?!\d)")

    class Pickler(require("cloudpickle", "processes").Pickler):  # type: ignore[misc]
        def persistent_id(self, part: object) -> bytes | None:
            if isinstance(part, io.TextIOBase):  # what holds one, as a progress bar does, stays
                raise pickle.PicklingError
            if type(part) is str or isinstance(part, PurePath):
                return scratch.sub("*", str(part)).encode(errors="replace")
            return b"generator" if isinstance(part, GENERATORS) else None

    try:
        Pickler(SimpleNamespace(write=lambda data: digest.update(_as_bytes(data)))).dump(value)
    except Exception:
        return None
    return digest.hexdigest()


def _as_bytes(data: bytes | pickle.PickleBuffer) -> bytes | memoryview:
    """An array in Fortran order arrives as a buffer that a hash does not take."""
    return data.raw() if isinstance(data, pickle.PickleBuffer) else data
