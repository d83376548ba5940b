"""Between arrays of cells and expressions. A cell's owner is a node."""

from typing import Any

import numpy as np

from foerster_async.compiler.cells import by_owner, new_cells, owner_of
from foerster_async.compiler.expressions import Expressions, Node, static_key
from foerster_async.compiler.operations import Operation
from foerster_async.model.supports import Array


def cells_of(node: Node) -> Array:
    return new_cells(node.index, node.shape)


def cast(expressions: Expressions, node: Node, kind: type) -> Node:
    """`node` as `kind`, a Python or NumPy scalar type."""
    dtype = np.dtype(kind)
    if node.dtype == dtype and (node.shape or type(node.shadow) is kind or dtype.kind != "b"):
        return node
    shadow = np.asarray(node.shadow).astype(dtype)
    converted = shadow if node.shape else kind(shadow)
    if node.constant:
        return expressions.constant(converted)
    operation = Operation.named("cast", ("cast", kind), dtype=dtype.name)
    return expressions.add(operation, (node,), converted)


def gather(expressions: Expressions, cells: Any, dtype: np.dtype[Any]) -> Node:
    """The expression for an array of cells, or for one cell."""
    flat = np.ravel(cells)
    shape = np.shape(cells)
    if flat.size:
        first = expressions.nodes[owner_of(flat[0])]
        if first.shape == shape and (not shape or np.array_equal(cells, cells_of(first))):
            return cast(expressions, first, dtype.type)
    shadow = np.empty(flat.size, dtype)
    inputs: list[Node] = []
    moves: list[tuple[Any, Any]] = []
    for owner, targets, positions in by_owner(flat):
        node = expressions.nodes[owner]
        shadow[targets] = np.ravel(node.shadow)[positions]
        if not node.constant:
            inputs.append(node)
            moves.append((targets, positions))
    if not inputs:
        return expressions.constant(shadow.reshape(shape)[()])
    fixed = shadow.copy()
    for targets, _ in moves:
        fixed[targets] = 0
    if len(inputs) == 1 and len(moves[0][0]) == flat.size and inputs[0].dtype == dtype:
        operation = _select(moves[0][1].reshape(shape))
    else:
        operation = _assemble(fixed.reshape(shape), moves)
    return expressions.add(operation, inputs, shadow.reshape(shape)[()])


def _select(positions: Array) -> Operation:
    key = ("select", positions.shape, tuple(positions.ravel().tolist()))
    return Operation.named("select", key, positions=positions)


def _assemble(fixed: Array, moves: list[tuple[Any, Any]]) -> Operation:
    key = "assemble", fixed.shape, static_key(fixed), static_key(moves)
    return Operation.named("assemble", key, fixed=fixed, moves=tuple(moves))
