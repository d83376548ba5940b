"""Pickling what goes to workers and what comes back. None of it is ever written to a file."""

import contextlib
import importlib.machinery
import io
import pickle
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any

from foerster_async.compiler.generators import GENERATORS
from foerster_async.errors import SimulationError, UnsupportedError
from foerster_async.runtime.extras import require

_registry_lock = threading.Lock()


def pack(value: object, simulator: object) -> tuple[bytes, list[object]]:
    """`value` as bytes, and the random generators inside it."""
    cloudpickle, file = require("cloudpickle", "processes"), io.BytesIO()
    generators: list[object] = []

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc,name-defined]
        def reducer_override(self, part: object) -> object:
            if isinstance(part, GENERATORS):
                generators.append(part)
            return super().reducer_override(part)

    try:
        with _by_value_unless_importable(simulator):
            # The list has filled by the time that it is pickled, with the same objects.
            Pickler(file).dump((value, generators))
    except Exception as error:
        raise UnsupportedError(
            f"The simulator cannot be sent to another process: {error}. Open connections and "
            "locks inside it, not in its closure, globals or args, or use a ThreadPoolExecutor."
        ) from error
    return file.getvalue(), generators


def unpack(data: bytes) -> tuple[Any, list[object]]:
    try:
        return pickle.loads(data)
    except ImportError as error:
        raise UnsupportedError(
            f"A worker cannot load the simulator: {error}. Install that module on the workers."
        ) from error


@contextlib.contextmanager
def _by_value_unless_importable(simulator: object) -> Iterator[None]:
    """cloudpickle sends only a name for any loaded module, even one loaded from a path."""
    cloudpickle = require("cloudpickle", "processes")
    name = getattr(getattr(simulator, "func", simulator), "__module__", None) or "__main__"
    with _registry_lock, contextlib.ExitStack() as undo:
        registered = name in cloudpickle.list_registry_pickle_by_value()
        if (
            name in sys.modules
            and name != "__main__"
            and not registered
            and not is_importable(name)
        ):
            cloudpickle.register_pickle_by_value(sys.modules[name])
            undo.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield


def is_importable(name: str) -> bool:
    top, *inner = name.split(".")
    spec = next(filter(None, (finder.find_spec(top, None) for finder in sys.meta_path)), None)
    for part in inner:
        folders = spec and spec.submodule_search_locations
        spec = importlib.machinery.PathFinder.find_spec(part, list(folders or ()))
    return spec is not None


def dumps(value: object) -> bytes:
    return require("cloudpickle", "processes").dumps(value)


def portable(error: Exception) -> Any:
    """What unpickles as `error`, with the worker's traceback as a note."""
    trace = "".join(traceback.format_exception(error))
    error.add_note(f"In the worker:\n{trace}")
    state = {key: value for key, value in vars(error).items() if _survives(value)}
    args = error.args if _survives(error.args) else (str(error),)
    for candidate in error, _Rebuilt(type(error), args, state):
        with contextlib.suppress(Exception):
            copy = pickle.loads(dumps(candidate))
            if str(copy) == str(error) and copy.__notes__ == error.__notes__:
                return candidate
    return SimulationError(f"The simulator raised an error that cannot be sent back.\n{trace}")


def _survives(value: object) -> bool:
    try:
        pickle.loads(dumps(value))
    except Exception:
        return False
    return True


class _Rebuilt:
    """An exception whose constructor does not take its own `args`, as pickle assumes."""

    def __init__(self, *parts: object) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[object, ...]:
        return _rebuild, self._parts


def _rebuild(
    kind: type[Exception], args: tuple[object, ...], state: dict[str, object]
) -> Exception:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error
