"""How parameters travel through the optimizer: as one vector, and matrices as a stack of tiles."""

import math
from typing import Any

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.networks.contract import FIXED, Parameters
from foerster_async.networks.layers import MATRIX, Shapes

State = dict[str, Array]
"""`weights/NAME`, `average/NAME`, the fixed parameters, and the optimizer's own arrays."""

TILE = 32
_LONGEST_SIDE = 1024


class Packing:
    """Each trained parameter's place in one vector, matrices first, and in the stack of tiles."""

    def __init__(self, shapes: Shapes) -> None:
        self.fixed = {name: shape for name, shape in shapes.items() if name.startswith(FIXED)}
        trained = {name: shape for name, shape in shapes.items() if name not in self.fixed}
        self.matrices = {
            name: shape
            for name, shape in trained.items()
            if name.endswith(MATRIX) and all(shape) and max(shape[-2:]) <= _longest_side(shape)
        }
        self.trained = self.matrices | trained
        self.ends = np.cumsum([math.prod(shape) for shape in self.trained.values()]).tolist()
        self.matrix_entries = sum(math.prod(shape) for shape in self.matrices.values())
        tiles = sum(
            math.prod(shape[:-2]) * math.ceil(shape[-2] / TILE) * math.ceil(shape[-1] / TILE)
            for shape in self.matrices.values()
        )
        rest = (self.ends[-1] - self.matrix_entries,)
        self.optimizer: Shapes = {
            "momentum": rest,
            "square": rest,
            "tile_momentum": (tiles, TILE, TILE),
            "tile_square": (tiles, TILE, TILE),
            "axes": (2, tiles, TILE, TILE),
            "spread": (2, tiles, TILE, TILE),
        }

    def tiles(self) -> Array:
        """(tiles, side, side) indices into the vector, with -1 for padding."""
        tiles = [np.zeros((0, TILE, TILE), int)]
        indices = self.split(np.arange(self.ends[-1]))
        for name, (*_, rows, columns) in self.matrices.items():
            padding = ((0, 0), (0, -rows % TILE), (0, -columns % TILE))
            padded = np.pad(indices[name].reshape(-1, rows, columns), padding, constant_values=-1)
            cut = padded.reshape(-1, TILE, padded.shape[2] // TILE, TILE)
            tiles.append(cut.swapaxes(1, 2).reshape(-1, TILE, TILE))
        return np.concatenate(tiles)

    def split(self, vector: Any) -> Parameters:
        pieces = vector.__array_namespace__().split(vector, self.ends[:-1])
        return {
            name: piece.reshape(shape)
            for (name, shape), piece in zip(self.trained.items(), pieces, strict=True)
        }

    def pack(self, state: State, weights: str) -> State:
        return {name: state[name] for name in self.optimizer} | {
            vector: np.concatenate([np.ravel(state[part + name]) for name in self.trained])
            for vector, part in (("weights", weights), ("average", "average/"))
        }

    def unpack(self, packed: State) -> State:
        state = {name: packed[name] for name in self.optimizer}
        for part in ("weights", "average"):
            state |= {f"{part}/{name}": value for name, value in self.split(packed[part]).items()}
        return state


def _longest_side(shape: tuple[int, ...]) -> int:
    """A longer matrix is a table, with a line for each slot. Its tiles would not pay."""
    return max(_LONGEST_SIDE, 8 * min(shape[-2:]))
