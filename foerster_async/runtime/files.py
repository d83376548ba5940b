"""Files that are whole or absent, whatever happens while they are written."""

import contextlib
import os
import secrets
from pathlib import Path

from foerster_async.errors import InvalidTypeError, StorageError

PathLike = str | os.PathLike[str]


def as_path(name: str, path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"{name} must be a path, not {type(path).__name__}.")
    return Path(path).expanduser()


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise StorageError(
            f"Could not write {path}: {error.strerror or error}. What was there before is "
            "unchanged. Free some space, or choose another path."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
