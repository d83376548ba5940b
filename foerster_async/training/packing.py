"""Parameters as one vector.

Compiling is most of the cost of a short training, and its time grows with the number of arrays that
are operated on. So an update treats all the weights as one array.
"""

import itertools
import math
from collections.abc import Callable, Mapping

import jax
import numpy as np

from foerster_async.model.supports import Array, Shape

Vector = Array | jax.Array
_LONGEST_SIDE = 1024


class Packing:
    """Each array's place in the vector. The matrices come first, and SOAP preconditions them.

    A matrix may have leading axes. One that is very long and thin is a lookup table, whose rows are
    unrelated, and is packed with the other arrays.
    """

    def __init__(self, shapes: Mapping[str, Shape], is_matrix: Callable[[str], bool]) -> None:
        self.matrices = {
            name: shape
            for name, shape in shapes.items()
            if is_matrix(name)
            and all(shape)
            and max(shape[-2:]) <= max(_LONGEST_SIDE, 8 * min(shape[-2:]))
        }
        self.shapes = self.matrices | dict(shapes)
        self._bounds = [0, *itertools.accumulate(map(math.prod, self.shapes.values()))]
        self.size = self._bounds[-1]
        self.matrix_size = self._bounds[len(self.matrices)]

    def join(self, arrays: Mapping[str, Vector]) -> Vector:
        parts = [arrays[name].ravel() for name in self.shapes]
        on_host = all(isinstance(part, np.ndarray) for part in parts)
        return np.concatenate(parts) if on_host else jax.numpy.concatenate(parts)

    def split(self, vector: Vector) -> dict[str, Vector]:
        pieces = vector.__array_namespace__().split(vector, self._bounds[1:-1])
        return {
            name: piece.reshape(shape)
            for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)
        }
