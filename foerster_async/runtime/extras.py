"""Optional dependencies."""

import importlib
from typing import Any

from foerster_async.errors import MissingExtraError


def require(module: str, extra: str) -> Any:
    """Import an optional module, or name the command that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, which is not installed. In a clone of foerster_async, run: "
            f'pip install ".[{extra}]"'
        ) from error
