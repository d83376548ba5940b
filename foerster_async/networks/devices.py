"""Where a network runs, and in what precision."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from foerster_async.errors import InvalidValueError
from foerster_async.networks.contract import Backend
from foerster_async.runtime.forks import require_jax
from foerster_async.runtime.jax_settings import jit_with, standard_jax

_REPEATABLE = "xla_gpu_deterministic_ops", True
_QUICK_COMPILATION = "xla_cpu_use_fusion_emitters", False
"""Halves the time that compilation takes, and the training loop runs about as fast."""
_OWN_SUMS = "xla_cpu_experimental_ynn_fusion_type", "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
"""XLA would hand sums to YNNPACK too, which is ten times slower on those of broadcast products."""


def find_device(name: str | None) -> Any:
    """The JAX device called "cpu", "gpu", "gpu:1" and so on; None stands for JAX's default."""
    import jax

    require_jax("This network")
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


def on_cpu(backend: Backend) -> bool:
    import jax

    return bool((find_device(backend.device) or jax.devices()[0]).platform == "cpu")


@contextlib.contextmanager
def placed(backend: Backend) -> Iterator[None]:
    """Enter the backend's precision and device. Both are per thread: never await inside."""
    import jax

    with (
        standard_jax(),
        jax.enable_x64(backend.dtype == "float64"),
        jax.default_device(find_device(backend.device)),
        # A GPU would round the factors of a product to three digits, too few for a sharp posterior.
        jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"),
    ):
        yield


def jitted(function: Callable[..., Any], quickly: bool = False) -> Callable[..., Any]:
    """`jax.jit`, with the same bits from every run on a GPU too."""
    require_jax("This network")
    return jit_with([_REPEATABLE, _OWN_SUMS, *[_QUICK_COMPILATION] * quickly], function)
