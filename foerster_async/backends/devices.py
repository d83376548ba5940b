"""Where a network runs, and in what precision."""

import contextlib
from collections.abc import Iterator
from typing import Any

from foerster_async.backends.contract import Backend
from foerster_async.errors import InvalidValueError


def find_device(name: str | None) -> Any:
    """The JAX device called "cpu", "gpu", "gpu:1" and so on; None stands for JAX's default."""
    import jax

    if name is None:
        return None
    platform, _, number = name.partition(":")
    try:
        if platform and (not number or number.isdecimal()):
            return jax.devices(platform)[int(number or 0)]
    except (RuntimeError, IndexError):
        pass
    present = sorted({f"{d.platform}:{d.id}" for d in (*jax.devices(), *jax.devices("cpu"))})
    raise InvalidValueError(
        f"The device {name!r} is not there; JAX sees {', '.join(present)}. "
        "Name one of those, leave `device` out, or install JAX with support for that device."
    )


@contextlib.contextmanager
def placed(backend: Backend) -> Iterator[None]:
    """Enter the backend's precision and device. Both are per thread: never await inside."""
    import jax

    with (
        jax.enable_x64(backend.dtype == "float64"),
        jax.default_device(find_device(backend.device)),
    ):
        yield
