"""Keeps a gradient finite where the chain rule multiplies zero by infinity.

That happens on the side of a branch that is not taken, in a gap, under a label that is impossible,
and at a structural zero such as `(0 / ec50) ** hill`. In each the true contribution is nothing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from foerster_async.compiler.expressions import Node

FEW_MEMBERS = 32
"""XLA does not fuse a sum over more than these."""
_LINEAR = frozenset("add assemble cast negative positive select subtract take where".split())  # noqa: SIM905
_REGULAR = _LINEAR | frozenset("""
    absolute arcsinh arctan cos cumsum einsum erf exp expit expm1 log_expit logaddexp maximum mean
    minimum multiply ndtr sin softmax square sum tanh
""".split())  # noqa: SIM905  # fmt: skip


def is_singular(node: Node) -> bool:
    """Whether its value or its slope may be infinite or NaN, though its inputs are finite."""
    if node.constant:
        return node.dtype.kind == "f" and not np.isfinite(node.shadow).all()
    name = node.operation.options.get("function", node.operation.name)
    last = node.inputs[-1]
    if name == "divide":
        return not (last.constant and np.all(last.shadow != 0))
    if name == "power":
        return not (last.constant and np.all((last.shadow >= 1) & (last.shadow % 1 == 0)))
    return name not in _REGULAR


def is_linear(node: Node) -> bool:
    """Such a step passes a zero derivative on as zero, whatever its inputs are."""
    return node.operation.name in _LINEAR


def with_finite_gradient(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """`function(*operands)`, with each derivative that is not finite taken as zero.

    One is lost for a whole element of an operand, so broadcast operands beforehand.
    """
    traced = [i for i, operand in enumerate(operands) if isinstance(operand, jax.core.Tracer)]

    def of_traced(*values: Any) -> Any:
        given = dict(zip(traced, values, strict=True))
        return function(*(given.get(i, operand) for i, operand in enumerate(operands)))

    def backward(pull_back: Any, cotangent: Any) -> tuple[Any, ...]:
        return tuple(
            None if slope.dtype == jax.dtypes.float0 else jnp.where(jnp.isfinite(slope), slope, 0)
            for slope in pull_back(cotangent)
        )

    guarded = jax.custom_vjp(of_traced)
    guarded.defvjp(lambda *values: jax.vjp(of_traced, *values), backward)
    return guarded(*(operands[i] for i in traced))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def repeated(operand: jax.Array, count: int) -> jax.Array:
    """`operand`, so many times along a new first axis.

    XLA would fuse the gradient's sum over a short axis with all the work before it, into a loop
    that it then fails to vectorise. A barrier keeps the two apart.
    """
    return jnp.broadcast_to(operand, (count, *operand.shape))


repeated.defvjp(
    lambda operand, count: (repeated(operand, count), None),
    lambda _count, _, slopes: (jax.lax.optimization_barrier(slopes).sum(0),),
)


def widened(operand: Any, shape: Sequence[int]) -> Any:
    """A tracer broadcast to `shape`. A constant stays as it is, for JAX to fold."""
    return jnp.broadcast_to(operand, shape) if isinstance(operand, jax.core.Tracer) else operand
