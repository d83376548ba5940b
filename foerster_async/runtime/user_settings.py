"""The caller's settings that change what a simulator computes, and that new threads would lose."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass

JAX_DEFAULTS = {
    "enable_x64": False,
    "default_matmul_precision": None,
    "default_prng_impl": "threefry2x32",
    "threefry_partitionable": True,
}
"""Each has a context manager of the same name in `jax`, which holds for one thread."""


@dataclass(frozen=True)
class UserSettings:
    """JAX's settings as one thread saw them; none if JAX was not loaded."""

    jax: tuple[tuple[str, object], ...] = ()

    @classmethod
    def current(cls) -> "UserSettings":
        # Another thread may be halfway through importing it.
        config = getattr(sys.modules.get("jax"), "config", None)
        names = JAX_DEFAULTS if hasattr(config, "jax_enable_x64") else ()
        return cls(tuple((name, getattr(config, f"jax_{name}", None)) for name in names))

    def changed(self) -> dict[str, object]:
        """Those that are not JAX's defaults."""
        return {name: value for name, value in self.jax if value != JAX_DEFAULTS[name]}

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Hold them in this thread. JAX is imported only for a setting that is not its default."""
        here = JAX_DEFAULTS | dict(self.current().jax)
        with contextlib.ExitStack() as held:
            for name, value in self.jax:
                if value != here[name]:
                    held.enter_context(getattr(importlib.import_module("jax"), name)(value))
            yield
