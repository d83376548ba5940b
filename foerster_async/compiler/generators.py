"""Random generators that a simulator could draw from behind the library's back."""

import hashlib
import random
from collections.abc import Iterable
from typing import Any

import numpy as np

GENERATORS = (np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)


def generators_among(values: Iterable[Any]) -> list[Any]:
    # `isinstance` would ask each value for its `__class__`, which may run any code.
    return [value for value in values if issubclass(type(value), GENERATORS)]


def random_states(generators: Iterable[Any]) -> list[bytes]:
    """A digest of the state of both global generators, and of each of these."""
    found = [np.random.get_state(legacy=False), random.getstate(), *map(_state, generators)]
    return [hashlib.sha256(_flat(state)).digest() for state in found]


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return () if isinstance(generator, random.SystemRandom) else generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    bits = getattr(generator, "bit_generator", generator)
    return {"state": bits.state, "children": getattr(bits.seed_seq, "n_children_spawned", 0)}


def _flat(state: Any) -> bytes:
    if isinstance(state, dict):
        return b",".join(map(_flat, state.values()))
    return state.tobytes() if isinstance(state, np.ndarray) else repr(state).encode()
