"""How each NumPy and SciPy function is recorded, and then runs with rows on the last axis."""

import functools
import inspect
import math
import string
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from scipy import special

from foerster_async.compiler.expressions import static_key
from foerster_async.compiler.operations import Operation
from foerster_async.compiler.tracing import indexing
from foerster_async.compiler.tracing.escape import Escape
from foerster_async.compiler.tracing.proxy import Proxy
from foerster_async.model.nests import map_leaves
from foerster_async.model.supports import Array

if TYPE_CHECKING:
    from foerster_async.compiler.tracing.recorder import Recorder

TracingRule = Callable[..., Any]
_RULES: dict[Any, TracingRule] = {}
_MOVING: set[Any] = set()
LINEAR_LIMIT = 2048
_OF_A_FAMILY = ("pdf", "logpdf", "pmf", "logpmf", "cdf", "logcdf", "sf", "logsf", "ppf", "isf")
_OF_THE_NORMAL = {"cdf": special.ndtr, "logcdf": special.log_ndtr, "ppf": special.ndtri}


def record(recorder: "Recorder", function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    moving = function in _MOVING
    if (
        isinstance(function, np.ufunc)
        and not function.signature
        and function.nout == 1
        and not kwargs
    ):
        return recorder.elementwise(function, args)
    if not moving and recorder.is_constant([args, kwargs]):
        return map_leaves(recorder.lift, function(*recorder.plain(args), **recorder.plain(kwargs)))
    if getattr(function, "__name__", "") in _OF_A_FAMILY and hasattr(function.__self__, "numargs"):
        return _of_a_family(recorder, function, args, kwargs)
    if function not in _RULES:
        raise Escape(f"{getattr(function, '__name__', function)}() is not traced.")
    return _RULES[function](recorder, function, *args, **kwargs)


def _rule(*functions: Any, moving: bool = False) -> Callable[[TracingRule], TracingRule]:
    def register(rule: TracingRule) -> TracingRule:
        _RULES.update(dict.fromkeys(functions, rule))
        _MOVING.update(functions if moving else ())
        return rule

    return register


def _named(names: str) -> list[Any]:
    return [getattr(np, name) for name in names.split()]


def _options(r: "Recorder", function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments after the first, by name and concrete."""
    bound = inspect.signature(function).bind(None, *args, **kwargs).arguments
    return r.plain(dict(list(bound.items())[1:]))


@_rule(np.array, np.asarray, np.asanyarray, np.ascontiguousarray, np.copy, moving=True)
def _array(r: "Recorder", function: Any, value: Any, dtype: Any = None, **options: Any) -> Any:
    if options.keys() - {"copy"}:
        raise Escape(f"{function.__name__}() with {', '.join(options)} is not traced.")
    held, kind = r.cells(value)
    if dtype is not None and np.dtype(dtype) != kind:
        return r.cast(r.view(held, kind), np.dtype(dtype).type)
    return r.view(function(held, **options), kind)


@_rule(
    *_named("reshape ravel transpose swapaxes moveaxis squeeze expand_dims atleast_1d atleast_2d"),
    *_named("broadcast_to flip fliplr flipud rot90 roll tile repeat diagonal delete split"),
    *_named("array_split hsplit vsplit unstack diag diagflat tril triu"),
    np.lib.stride_tricks.sliding_window_view,
    moving=True,
)
def _move(r: "Recorder", function: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    held, dtype = r.cells(value)
    moved = function(held, *r.plain(args), **r.plain(kwargs))
    return map_leaves(lambda part: r.view(part, dtype), moved)


@_rule(np.pad)
def _pad(r: "Recorder", function: Any, value: Any, width: Any, mode: str = "constant") -> Any:
    if mode not in ("constant", "edge", "wrap", "reflect", "symmetric"):
        raise Escape(f"pad() with mode {mode!r} is not traced.")
    return _move(r, function, value, width, mode)


@_rule(*_named("stack concatenate vstack hstack dstack column_stack"))
def _join(r: "Recorder", function: Any, parts: Any, *args: Any, **kwargs: Any) -> Any:
    held, dtypes = zip(*map(r.cells, parts), strict=True)
    joined = function(held, *args, **kwargs)
    if joined.dtype != np.int64:
        raise Escape(f"{function.__name__}() with a dtype is not traced.")
    return r.view(joined, np.result_type(*set(dtypes)))


@_rule(np.append)
def _append(r: "Recorder", _: Any, first: Any, second: Any, axis: int | None = None) -> Any:
    return _join(r, np.concatenate, [first, second], axis=axis)


@_rule(np.take, moving=True)
def _take(r: "Recorder", function: Any, table: Any, index: Any, axis: int | None = None) -> Any:
    if r.is_constant(index):
        return _move(r, function, table, index, axis)
    if axis not in (0, None):
        raise Escape("take() at a sampled index is traced only along the first axis.")
    return indexing.take(r, table if axis == 0 else _move(r, np.ravel, table), index)


@_rule(
    *_named("shape ndim size zeros_like ones_like empty_like isscalar iscomplexobj"), moving=True
)
def _about(r: "Recorder", function: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    function = np.zeros_like if function is np.empty_like else function
    return r.lift(function(r.node(value).shadow, *r.plain(args), **r.plain(kwargs)))


@_rule(np.full, np.full_like)
def _full(r: "Recorder", function: Any, like: Any, fill_value: Any, dtype: Any = None) -> Any:
    model = r.plain(like) if function is np.full else r.node(like).shadow
    filled = r.lift(np.zeros_like(function(model, r.node(fill_value).shadow, dtype)))
    filled[...] = fill_value
    return filled


@_rule(np.linspace)
def _linspace(r: "Recorder", _: Any, start: Any, stop: Any, num: int = 50, **kwargs: Any) -> Any:
    if np.ndim(start) or np.ndim(stop) or kwargs.keys() - {"endpoint"}:
        raise Escape("This form of linspace() is not traced.")
    return start + (stop - start) * np.linspace(0, 1, r.plain(num), **kwargs)


@_rule(np.polyval)
def _polyval(r: "Recorder", _: Any, coefficients: Any, x: Any) -> Any:
    x = r.wrap(r.node(x))
    return functools.reduce(lambda total, term: total * x + term, coefficients, 0 * x)


@_rule(np.where)
def _where(r: "Recorder", _: Any, condition: Any, true: Any, false: Any) -> Any:
    return broadcasting(r, Operation.named("where"), (condition, true, false))


def broadcasting(r: "Recorder", operation: Operation, operands: Any) -> Any:
    """Record a function that acts element by element, and is no ufunc."""
    inputs = [r.node(operand) for operand in operands]
    assert operation.apply is not None
    shadow = np.asarray(operation.apply(*(node.shadow for node in inputs)))[()]
    return r.record(operation, inputs, shadow)


def _of_a_family(r: "Recorder", method: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """A method of a univariate `scipy.stats` family."""
    standard = getattr(method.__self__, "name", None) == "norm" and len(args) == 1 and not kwargs
    if standard and method.__name__ in _OF_THE_NORMAL:  # a probit link can be stored, then
        return r.elementwise(_OF_THE_NORMAL[method.__name__], args)

    def apply(*values: Array) -> Array:
        return method(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    return broadcasting(r, Operation((method, *kwargs), apply, True), [*args, *kwargs.values()])


@_rule(np.clip)
def _clip(
    r: "Recorder", _: Any, value: Any, a_min: Any = None, a_max: Any = None, **named: Any
) -> Any:
    low, high = named.pop("min", a_min), named.pop("max", a_max)
    value = value if low is None else r.elementwise(np.maximum, (value, low))
    return value if high is None else r.elementwise(np.minimum, (value, high))


@_rule(*_named("round around nan_to_num sinc real digitize"))
def _with_options(r: "Recorder", function: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = r.plain(args), r.plain(kwargs)
    key = function.__name__, static_key(args), static_key(kwargs)
    options = {"function": function.__name__, "args": tuple(args), "kwargs": kwargs}
    return broadcasting(r, Operation.named("map", key, **options), (value,))


@_rule(np.searchsorted)
def _searchsorted(r: "Recorder", _: Any, bins: Any, value: Any, side: str = "left") -> Any:
    return _with_options(r, np.digitize, value, bins, right=side == "left")


@_rule(np.interp)
def _interp(r: "Recorder", function: Any, x: Any, xp: Any, fp: Any) -> Any:
    if r.is_constant(fp):
        return _with_options(r, function, x, xp, fp)
    x, xp = r.plain((x, xp))
    return _linear(r, lambda values: function(x, xp, values), fp)


@_rule(np.convolve)
def _convolve(r: "Recorder", function: Any, a: Any, v: Any, mode: str = "full") -> Any:
    signal, kernel = (v, a) if r.is_constant(a) else (a, v)
    kernel = r.plain(kernel, "convolve() of two sampled arrays")
    return _linear(r, lambda values: function(values, kernel, mode), signal)


def _linear(r: "Recorder", function: Callable[[Array], Array], vector: Any) -> Any:
    """A linear function of a vector, as its matrix."""
    if len(vector) > LINEAR_LIMIT:
        raise Escape(f"This function is traced for at most {LINEAR_LIMIT} elements.")
    matrix = np.stack([function(unit) for unit in np.eye(len(vector))], -1)
    return _product(r, np.matmul, matrix, vector)


@_rule(
    *_named("sum prod mean std var max min amax amin any all median ptp argmax argmin quantile"),
    *_named("percentile count_nonzero nansum nanmean cumsum cumprod sort argsort trapezoid"),
    np.linalg.norm,
    special.softmax,
    special.log_softmax,
    special.logsumexp,
)
def _along_axis(r: "Recorder", function: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    node, options = r.node(value), _options(r, function, args, kwargs)
    shadow = function(node.shadow, **options)
    axis = options.pop("axis", inspect.signature(function).parameters["axis"].default)
    shaped = options.keys() & {"where", "b", "mean", "weights"}
    if shaped or np.ndim(options.get("x", 0)) > 1 or (options.get("ord") and len(node.shape) > 1):
        raise Escape(f"These options of {function.__name__}() are not traced.")
    axes = normalize_axis_tuple(0 if axis is None else axis, max(len(node.shape), 1))
    operation = Operation.named(
        "along",
        (function.__name__, static_key(axis), static_key(options), np.shape(shadow)),
        function=function.__name__,
        axes=None if axis is None or not node.shape else axes,
        shape=np.shape(shadow),
        kwargs=options,
    )
    result = r.record(operation, (node,), shadow)
    if function in (np.argmax, np.argmin) and type(result) is Proxy and result.node:
        r.domains[result.node] = range(math.prod(node.shape))
    return result


@_rule(np.diff)
def _diff(r: "Recorder", function: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    options = dict(zip(("n", "axis", "prepend", "append"), args, strict=False)) | kwargs
    before, after = ([options.pop(end)] if end in options else [] for end in ("prepend", "append"))
    if (before or after) and options.get("n", 1):
        axis, shape = options.get("axis", -1), list(r.node(value).shape)
        shape[axis] = 1
        parts = [
            part if r.node(part).shape else _move(r, np.broadcast_to, part, shape)
            for part in (*before, value, *after)
        ]
        value = _join(r, np.concatenate, parts, axis)
    return _along_axis(r, function, value, **options)


@_rule(np.average)
def _average(r: "Recorder", _: Any, value: Any, axis: Any = None, weights: Any = None) -> Any:
    if weights is None:
        return _along_axis(r, np.mean, value, axis)
    value, weights = r.wrap(r.node(value)), r.wrap(r.node(weights))
    if value.shape != weights.shape:
        raise Escape("average() is traced only with one weight for each element.")
    r.guard(r.node(np.any(np.sum(weights, axis) == 0)))  # NumPy raises there
    return np.sum(value * weights, axis) / np.sum(weights, axis)


@_rule(np.matmul, np.dot, np.inner, np.vdot, np.outer)
def _product(r: "Recorder", function: Any, a: Any, b: Any) -> Any:
    if function in (np.outer, np.vdot):
        a, b = _move(r, np.ravel, a), _move(r, np.ravel, b)
    left, right = len(r.node(a).shape), len(r.node(b).shape)
    if function is np.outer:
        return a[:, None] * b[None, :]
    if not left or not right:
        return r.elementwise(np.multiply, (a, b))
    if function is not np.matmul and (right > 2 or (function is np.inner and right > 1)):
        raise Escape(f"{function.__name__}() of these shapes is not traced.", "Use @ or np.einsum.")
    i, k = "i" * (left > 1), "k" * (right > 1)
    return _einsum(r, np.einsum, f"...{i}j,...j{k}->...{i}{k}", a, b)


@_rule(np.trace)
def _trace(r: "Recorder", _: Any, matrix: Any) -> Any:
    return _einsum(r, np.einsum, "ii...->...", matrix)


@_rule(np.einsum)
def _einsum(r: "Recorder", _: Any, subscripts: str, *operands: Any, optimize: Any = False) -> Any:
    inputs = [r.node(operand) for operand in operands]
    terms, arrow, output = subscripts.replace(" ", "").partition("->")
    if not arrow:
        once = sorted(letter for letter in terms if letter.isalpha() and terms.count(letter) == 1)
        output = "..." * ("..." in terms) + "".join(once)
    row = next(letter for letter in string.ascii_letters if letter not in subscripts)
    marked = [
        term + row * (not n.constant) for term, n in zip(terms.split(","), inputs, strict=True)
    ]
    batched = f"{','.join(marked)}->{output}{row}"
    constant = tuple(node.constant for node in inputs)
    shadow = np.einsum(subscripts, *(node.shadow for node in inputs))
    operation = Operation.named(
        "einsum", ("einsum", batched), subscripts=batched, constant=constant
    )
    return r.record(operation, inputs, shadow)


@_rule(np.linalg.cholesky, np.linalg.inv, np.linalg.det, np.linalg.eigvalsh)
def _matrix_function(r: "Recorder", function: Any, matrix: Any) -> Any:
    node = r.node(matrix)
    operation = Operation.named("matrix", function.__name__, function=function.__name__)
    return r.record(operation, (node,), function(node.shadow))


@_rule(np.linalg.solve)
def _solve(r: "Recorder", _: Any, matrix: Any, right: Any) -> Any:
    return _product(r, np.matmul, _matrix_function(r, np.linalg.inv, matrix), right)
