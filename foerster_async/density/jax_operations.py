"""The program's operations as JAX runs them. A value's plates are its first axes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from foerster_async.compiler.expressions import Node
from foerster_async.compiler.operations import implementation
from foerster_async.compiler.tracing.jaxprs import for_tracers
from foerster_async.density.gradients import FEW_MEMBERS, repeated, widened, with_finite_gradient
from foerster_async.density.jax_namespace import tracers
from foerster_async.density.solver_errors import calls_back, with_nan_for_errors
from foerster_async.model.supports import Array


def function_of(
    node: Node, dtype: Any, outputs: Sequence[Node], guarded: bool
) -> Callable[..., list[Any]]:
    """The function of a step whose result has `dtype`, or that has several `outputs`.

    A `guarded` one keeps its gradient finite.
    """
    operation = node.operation
    apply = operation.in_jax or implementation(tracers, str(operation.name), operation.options)
    if operation.jaxpr and calls_back(operation.jaxpr):
        quiet = with_nan_for_errors(operation.jaxpr)
        apply = for_tracers(core.jaxpr_as_fun(quiet), [aval.dtype for aval in quiet.in_avals])

    def promotes(operand: Any) -> bool:
        """JAX would work on flags in single precision, or refuse whole numbers."""
        if operation.name == "power" and isinstance(operand, np.ndarray):
            return False  # a whole exponent is quicker
        wanted = dtype.kind == "f" and operation.name not in (None, "take", "where")
        return wanted and operand.dtype.kind != "f"

    def plain(*operands: Any) -> list[Any]:
        made = apply(*(o.astype(dtype) if promotes(o) else o for o in operands))
        picks = (output.operation.in_jax for output in outputs)
        return [pick(made) for pick in picks if pick] or [made]

    def with_guard(*operands: Any) -> list[Any]:
        if operation.elementwise:
            shape = np.broadcast_shapes(*(operand.shape for operand in operands))
            operands = tuple(widened(operand, shape) for operand in operands)
        return with_finite_gradient(plain, operands)

    function = with_guard if guarded else plain
    depths = [len(source.plates) for source in node.inputs]
    return _for_each_member(function, depths, operation.elementwise)


def _for_each_member(
    function: Callable[..., Any], depths: Sequence[int], elementwise: bool
) -> Callable[..., Any]:
    """`function` mapped over plates. `depths` says in how many of them each operand lies."""
    if not any(depths):
        return function
    inner = _for_each_member(function, [max(depth - 1, 0) for depth in depths], elementwise)

    def apply(*operands: Any) -> Any:
        count = max(len(operand) for operand, own in zip(operands, depths, strict=True) if own)
        arguments, varies = [], []
        for operand, own in zip(operands, depths, strict=True):
            varies.append(bool(own) and len(operand) == count)
            arguments.append(operand[0] if own and not varies[-1] else operand)
            real = operand.shape[-1] > 1 and operand.dtype.kind == "f"
            if elementwise and real and not varies[-1] and 1 < count <= FEW_MEMBERS:
                arguments[-1], varies[-1] = repeated(arguments[-1], count), True
        return mapped(inner, arguments, varies, count)

    return apply


def mapped(
    function: Callable[..., Any], arguments: Sequence[Any], varies: Sequence[bool], count: int
) -> Any:
    """`jax.vmap` over some arguments. The rest stay constants, which JAX can then fold."""
    pairs = list(zip(arguments, varies, strict=True))

    def one(*varying: Any) -> Any:
        feed = iter(varying)
        return function(*(next(feed) if own else argument for argument, own in pairs))

    # A custom derivative cannot take a mapped array of NumPy's.
    return jax.vmap(one, axis_size=count)(*(jnp.asarray(each) for each, own in pairs if own))


def assembled_from(node: Node) -> Array:
    """Where each element of an assembly lies, among its operands and then its fixed part."""
    fixed, moves = node.operation.options["fixed"], node.operation.options["moves"]
    starts = np.cumsum([0, *(np.size(source.shadow) for source in node.inputs)])
    order = np.arange(fixed.size) + starts[-1]
    for start, (targets, positions) in zip(starts, moves, strict=False):
        order[targets] = start + positions
    return order.reshape(fixed.shape)
