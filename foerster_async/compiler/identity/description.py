"""All that a simulator can reach, as a digest for each value by the path that leads to it.

Keeping them apart lets a comparison leave out logs and counters, and name what has changed.
"""

import collections
import contextlib
import importlib
import importlib.util
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from foerster_async.compiler.identity.code import Code, Reading, reading_of
from foerster_async.compiler.identity.contents import RESOURCE, Contents, Inspector, closure
from foerster_async.compiler.identity.digests import SCALARS, Digest, Digester

MAX_PARTS = 2048
"""Of one variable's value, at most about this many parts get paths. The rest share digests."""
MAX_ITEMS, MAX_KEYS, MAX_DEPTH = 8, 64, 32
MAX_OBJECTS = 1_000_000
"""In one digest. What lies beyond is not read."""
_CREDENTIAL = re.compile(
    r"(password|passwd|secret|token|api.?key|access.?key|authorization)$", re.I
)


@dataclass
class _Entry:
    path: str
    names: tuple[str, ...]
    """For each step of the path: the variable, attribute or key, and the path so far."""
    parts: int
    """How many paths may lead on from it. With none, all that it holds goes into its digest."""
    digester: Digester = field(default_factory=Digester)
    objects: int = 0


class Description:
    """A walk from `roots`, breadth first. Without `with_code`, functions and classes are names.

    `earlier` is a walk from before the simulator ran. What has changed since is its state.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        inspector: Inspector,
        earlier: "Description | None" = None,
        with_code: bool = True,
    ) -> None:
        self.only_data = True
        """It met no code, no resource and no library's internals."""
        self._inspector = inspector
        self._earlier = earlier
        self._with_code = with_code
        self._entries: dict[str, _Entry] = {}
        self._containers: list[str] = []
        self._readings: dict[str, tuple[_Entry, Reading]] = {}
        self._modules: list[tuple[ModuleType, _Entry, set[str]]] = []
        self._seen: dict[int, tuple[Any, str]] = {}  # holds each object, so that its id stays
        self._queue: collections.deque[tuple[Any, _Entry]] = collections.deque(
            (value, self._entry(name, (name, name.rpartition(".")[2]), MAX_PARTS * with_code))
            for name, value in roots.items()
        )
        while self._queue:
            while self._queue:
                self._visit(*self._queue.popleft())
            self._enter_modules()
        self.digests = {path: entry.digester.digest() for path, entry in self._entries.items()}
        self._seen.clear()

    def grown(self) -> set[str]:
        """The paths of the containers whose length or keys running has changed, or may change."""
        earlier = (self._earlier or self).digests
        caches = {name for _, reading in self._readings.values() for name in reading.caches}
        return {
            path
            for path in self._containers
            if earlier.get(path, self.digests[path]) != self.digests[path]
            or not caches.isdisjoint(self._entries[path].names[-2:])
        }

    def settings(
        self, ignored: Collection[str], grown: Collection[str]
    ) -> tuple[dict[str, Digest], dict[str, Code]]:
        """The values that running did not change and that the code may read, and the code."""
        readings = [reading for _, reading in self._readings.values()]
        unread = {name for reading in readings for name in reading.written}
        unread.difference_update(*(reading.read for reading in readings))
        earlier = (self._earlier or self).digests

        def wanted(entry: _Entry) -> bool:
            return not any(name in unread or name in ignored for name in entry.names)

        values = {
            path: digest
            for path, digest in self.digests.items()
            if earlier.get(path) == digest
            and path.removesuffix("[...]") not in grown
            and wanted(self._entries[path])
        }
        code = {path: r.code for path, (entry, r) in self._readings.items() if wanted(entry)}
        return values, code

    def _entry(self, path: str, names: tuple[str, ...], parts: int) -> _Entry:
        if path not in self._entries:
            self._entries[path] = _Entry(path, names, parts if len(names) < 2 * MAX_DEPTH else 0)
        return self._entries[path]

    def _visit(self, value: Any, entry: _Entry) -> None:
        kind, inspector = type(value), self._inspector
        entry.objects += 1
        if entry.objects > MAX_OBJECTS:
            return
        # Whether two equal constants are one object is up to Python.
        if kind not in SCALARS and not (kind in (tuple, frozenset) and _is_flat(value)):
            if id(value) in self._seen:
                return entry.digester.add("the same as", self._seen[id(value)][1])
            self._seen[id(value)] = value, f"{entry.path} {entry.objects}"
        if kind is FunctionType and inspector.user_code.owns(value.__code__.co_filename):
            self._function(value, entry)
        elif kind is ModuleType and inspector.owns_module(value):
            self.only_data = False
            entry.digester.add("module")
            self._modules += [(value, entry, set())] if self._with_code else []
        elif issubclass(kind, type) and not self._with_code:
            self.only_data = False
            entry.digester.add(value.__name__)
        else:
            self._hold(inspector.contents(value), entry)

    def _hold(self, contents: Contents, entry: _Entry) -> None:
        entry.digester.add(*contents.own)
        self.only_data &= contents.library is None and not any(x is RESOURCE for x in contents.own)
        attributes, items = contents.attributes, contents.items
        parts = entry.parts // max(len(attributes) + min(len(items), MAX_KEYS), 2)
        if contents.library and contents.library not in entry.path:
            # Another release lays its objects out differently, so its digests get other paths.
            entry = self._entry(f"{entry.path} (in {contents.library})", entry.names, entry.parts)
        for name, item in attributes.items():
            self._lead(entry, f".{name}", name, item, parts)
        self._containers += [entry.path] if entry.parts and items else []
        if not items or (not isinstance(items, Mapping) and self._has_grown(entry)):
            return
        keys = list(items) if isinstance(items, Mapping) else range(len(items))
        values = list(items.values() if isinstance(items, Mapping) else items)
        few = len(items) <= (MAX_KEYS if isinstance(items, Mapping) else MAX_ITEMS)
        kinds = set(map(type, values))
        if entry.parts and few and _is_flat(keys):
            for key, item in zip(keys, values, strict=True):
                self._lead(entry, f"[{key!a}]", str(key), item, parts)
            return
        pool = self._entry(f"{entry.path}[...]", entry.names, 0) if entry.parts else entry
        if kinds == {float} and len(values) > MAX_ITEMS:
            pool.digester.add(np.array(values))
        elif kinds <= {bool, int, float}:
            pool.digester.add(*values)
        else:
            self._queue.extend((item, pool) for item in values)
        self._queue.extend((key, pool) for key in keys if isinstance(items, Mapping))

    def _has_grown(self, entry: _Entry) -> bool:
        """Whether running changed a list's length. It is then a log, and its items are skipped."""
        earlier = self._earlier.digests.get(entry.path) if self._earlier and entry.parts else None
        return earlier is not None and earlier != entry.digester.digest()

    def _lead(self, entry: _Entry, step: str, name: str, value: Any, parts: int) -> None:
        """Queue what `entry` holds under `name`."""
        if type(value) is str and _CREDENTIAL.search(name):
            value = "a credential"  # it is replaced now and then, and its digest must not be stored
        if entry.parts:
            path = entry.path + step
            # A value that lacks the room for paths has another digest, so it gets another path.
            pooled = not parts and type(value) not in SCALARS
            entry = self._entry(path + "[...]" * pooled, (*entry.names, name, path), parts)
        self._queue.append((value, entry))

    def _function(self, function: FunctionType, entry: _Entry) -> None:
        self.only_data = False
        if not self._with_code:
            return entry.digester.add(function.__name__)
        reading, namespace, code = reading_of(function), function.__globals__, function.__code__
        entry.digester.add("function")
        self._readings[entry.path + f" {entry.objects}" * (not entry.parts)] = entry, reading
        named = reading.mentioned if reading.globals & {"globals", "eval"} else reading.globals
        held = {name: namespace[name] for name in named if name in namespace}
        parameters = code.co_varnames[: code.co_argcount]
        held |= zip(parameters[::-1], (function.__defaults__ or ())[::-1], strict=False)
        held |= {**(function.__kwdefaults__ or {}), **dict(closure(function))}
        held |= {f"__dict__.{name}": item for name, item in vars(function).items()}
        held |= self._imported(reading, namespace.get("__package__"))
        for name in sorted(held):
            if not name.endswith("__") or name.endswith("__wrapped__"):
                self._lead(entry, f" > {name}", name.rpartition(".")[2], held[name], MAX_PARTS)

    def _imported(self, reading: Reading, package: str | None) -> Iterator[tuple[str, ModuleType]]:
        """The user's modules that a function imports, perhaps in a branch that has not yet run."""
        for written, level, names in reading.imports:
            with contextlib.suppress(Exception):
                name = importlib.util.resolve_name("." * level + written, package)
                top = name.partition(".")[0]
                spec = None if top in sys.modules else importlib.util.find_spec(top)
                if self._inspector.owns_module(
                    importlib.util.module_from_spec(spec) if spec else sys.modules[top]
                ):
                    yield f"import {written}", __import__(name, fromlist=names)

    def _enter_modules(self) -> None:
        """Of a module, only what some code names can be reached."""
        mentioned = {name for _, reading in self._readings.values() for name in reading.mentioned}
        for module, entry, done in self._modules:
            for name in sorted(vars(module).keys() & mentioned - done):
                done.add(name)
                if not name.endswith("__"):
                    self._lead(entry, f".{name}", name, vars(module)[name], MAX_PARTS)


def data_digest(value: Any, inspector: Inspector) -> tuple[Digest, bool]:
    """One digest for a value, and whether that covers all of it."""
    description = Description({"": value}, inspector, with_code=False)
    return description.digests[""], description.only_data


def _is_flat(values: Collection[Any]) -> bool:
    return set(map(type, values)).issubset(SCALARS)
