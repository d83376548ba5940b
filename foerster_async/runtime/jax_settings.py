"""JAX's settings for the library's own computations, whatever the application has chosen."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

# Together they make a density up to twice as quick. YNNPACK's kernels suit only larger arrays.
_FOR_DENSITIES = ("xla_cpu_prefer_vector_width", 512), ("xla_cpu_experimental_ynn_fusion_type", "")
KEPT_TRACES = 1024
_thread = threading.local()


@contextlib.contextmanager
def standard_jax() -> Iterator[None]:
    """Trace, compile and call under JAX's defaults. They are per thread: never await inside.

    The strict settings are meant for an application's own code. Ours broadcasts, mixes types, takes
    NumPy arrays, and makes infinities and NaNs that it then masks.
    """
    import jax

    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.transfer_guard("allow"),
        jax.legacy_prng_key("allow"),
        jax.debug_key_reuse(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.disable_jit(False),
        jax.threefry_partitionable(True),
    ):
        yield


@contextlib.contextmanager
def double_jax() -> Iterator[None]:
    """The same, in double precision and on the CPU, where many small calls are quickest.

    Entering takes as long as such a call, and entering again from inside costs nothing.
    """
    if getattr(_thread, "is_double", False):
        yield
        return
    import jax

    with standard_jax(), jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        _thread.is_double = True
        try:
            yield
        finally:
            _thread.is_double = False


def jit_for_densities(function: Callable[..., T]) -> Callable[..., T]:
    return jit_with(_FOR_DENSITIES, function)


def jit_with(options: Iterable[tuple[str, Any]], function: Callable[..., T]) -> Callable[..., T]:
    """`jax.jit`, with those of the compiler's options that it knows."""
    import jax

    _forget_old_traces()
    return jax.jit(function, compiler_options=dict(filter(_is_known, options)))


def _forget_old_traces() -> None:
    """JAX keeps, without limit, a trace of each `jax.numpy` function for each shape that it met.

    The public `jax.clear_caches` would also discard the compiled code of everything still in use.
    """
    with contextlib.suppress(ImportError, AttributeError):  # another release has other caches
        from jax._src.interpreters.partial_eval import trace_to_jaxpr

        if trace_to_jaxpr.cache_info().currsize > KEPT_TRACES:
            trace_to_jaxpr.cache_clear()


@functools.cache
def _is_known(option: tuple[str, Any]) -> bool:
    """XLA's options come and go between releases."""
    import jax

    try:
        with standard_jax():
            jax.jit(lambda x: x).lower(0.0).compile(dict([option]))
    except jax.errors.JaxRuntimeError:
        return False
    return True
