"""Expressions from JAX code, read off its jaxpr. Imported only if the simulator uses JAX."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from foerster_async.compiler.expressions import Expressions, Node, static_key
from foerster_async.compiler.operations import Operation
from foerster_async.compiler.tracing.escape import Escape
from foerster_async.model.supports import Array

ROWS = 1024  # one size, so one compilation
MAX_COMPILATIONS = 64


class JaxDialect:
    """Sends `math` and NumPy calls on tracers to `jax.numpy`."""

    def owns(self, value: Any) -> bool:
        return isinstance(value, jax.core.Tracer)

    def numpy(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        for namespace in jnp, jnp.linalg, jax.scipy.special:
            if hasattr(namespace, function.__name__):
                return getattr(namespace, function.__name__)(*args, **kwargs)
        raise Escape(f"{function.__name__}() cannot take a JAX value.")

    def cast(self, value: Any, kind: type) -> Any:
        return jnp.asarray(value).astype(jax.dtypes.canonicalize_dtype(kind))

    def lift(self, value: Any) -> Any:
        return value


def record(
    expressions: Expressions, function: Callable[..., list[Any]], inputs: Sequence[Node]
) -> list[Node]:
    """The expressions of `function`'s outputs.

    Equations that depend on the same inputs form one compiled step. An ODE solve that feeds many
    sites thus runs once, and each output depends on no more than it must.
    """
    closed = jax.make_jaxpr(function)(*(node.shadow for node in inputs))
    jaxpr = closed.jaxpr
    expressions.rounds_coarsely = True
    needs: dict[Any, frozenset[int]] = {v: frozenset([i]) for i, v in enumerate(jaxpr.invars)}
    groups: dict[frozenset[int], list[Any]] = {}
    for equation in jaxpr.eqns:
        need = frozenset().union(*(needs.get(v, ()) for v in _variables(equation.invars)))
        groups.setdefault(need, []).append(equation)
        needs.update(dict.fromkeys(equation.outvars, need))
    shared = set(_variables(jaxpr.outvars))
    for need, equations in groups.items():
        shared.update(v for e in equations for v in _variables(e.invars) if needs.get(v) != need)

    nodes = dict(zip(jaxpr.invars, inputs, strict=True))
    fixed = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    compiled: dict[Any, Operation] = {}
    for need in sorted(groups, key=len):
        equations = groups[need]
        made = {v: None for equation in equations for v in equation.outvars}
        read = {v: None for e in equations for v in _variables(e.invars) if v not in made}
        sources, outputs = [v for v in read if v in nodes], [v for v in made if v in shared]
        constants = [v for v in read if v not in nodes]
        part = jaxpr.replace(constvars=constants, invars=sources, outvars=outputs, eqns=equations)
        values = [fixed[v] for v in constants]
        run = core.jaxpr_as_fun(core.ClosedJaxpr(part, values))
        if not need:
            fixed.update(zip(outputs, run(), strict=True))
            continue
        key = str(part), tuple(map(_constant_key, values)), _nested_constants(equations)
        if key not in compiled:
            if len(compiled) == MAX_COMPILATIONS:
                raise Escape(
                    f"The JAX code has more than {MAX_COMPILATIONS} different steps.",
                    "Use NumPy for the steps between sites.",
                )
            dtypes = [v.aval.dtype for v in sources]
            compiled[key] = Operation(
                object(),
                _batched(run, dtypes),
                in_jax=for_tracers(run, dtypes),
                jaxpr=core.ClosedJaxpr(part, values),
            )
        step = expressions.add(compiled[key], [nodes[v] for v in sources], 0)
        for place, variable in enumerate(outputs):
            output = operator.itemgetter(place)
            pick = Operation(("output", place), output, in_jax=output)
            aval = variable.aval
            nodes[variable] = expressions.add(pick, [step], np.zeros(aval.shape, aval.dtype)[()])
    return [
        nodes[v]
        if isinstance(v, core.Var) and v in nodes
        else expressions.constant(np.asarray(fixed[v] if isinstance(v, core.Var) else v.val)[()])
        for v in jaxpr.outvars
    ]


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def _constant_key(value: Any) -> Any:
    numeric = jnp.issubdtype(jnp.result_type(value), np.number)
    return static_key(np.asarray(value)) if numeric else object()


def _nested_constants(equations: Sequence[Any]) -> Any:
    """A jaxpr's text leaves out the arrays and callbacks of inner ones; their identity serves."""
    return tuple(
        id(value)
        for equation in equations
        for value in jax.tree.leaves(list(equation.params.values()))
        if isinstance(value, core.ClosedJaxpr | core.Jaxpr)
    )


def for_tracers(run: Callable[..., Any], dtypes: Sequence[Any]) -> Callable[..., list[Any]]:
    def apply(*operands: Any) -> list[Any]:
        rows = max(operand.shape[-1] for operand in operands)
        given = [
            jnp.broadcast_to(operand, (*operand.shape[:-1], rows)).astype(dtype)
            for operand, dtype in zip(operands, dtypes, strict=True)
        ]
        return jax.vmap(run, in_axes=-1, out_axes=-1)(*given)

    return apply


def _batched(run: Callable[..., Any], dtypes: Sequence[Any]) -> Callable[..., list[Array]]:
    compiled = jax.jit(jax.vmap(run, in_axes=-1, out_axes=-1))

    def apply(*arrays: Array) -> list[Array]:
        rows = max(array.shape[-1] for array in arrays)
        pieces = []
        for first in range(0, rows, ROWS):
            padded = np.arange(first, first + ROWS)
            given = [
                np.take(array, padded, -1, mode="clip").astype(dtype)
                for array, dtype in zip(arrays, dtypes, strict=True)
            ]
            pieces.append(jax.device_get(compiled(*given)))
        return [np.concatenate(output, -1)[..., :rows] for output in zip(*pieces, strict=True)]

    return apply
