"""The stand-in that a simulator gets in place of a sampled value.

A scalar holds its expression. An array holds `cells`: a real NumPy array whose entries each point
at one element of one expression. NumPy itself then does all indexing, stacking and assignment, on
the cells, so views and in-place writes behave exactly as they do in the plain run.
"""

import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from foerster_async.compiler.expressions import Node
from foerster_async.compiler.tracing.escape import Escape

if TYPE_CHECKING:
    from foerster_async.compiler.tracing.recorder import Recorder

_ARITHMETIC = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide,
    "floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power, "and": np.bitwise_and,
    "or": np.bitwise_or, "xor": np.bitwise_xor, "matmul": np.matmul,
}  # fmt: skip
_ONE_SIDED = {
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal,
    "ne": np.not_equal, "neg": np.negative, "pos": np.positive, "abs": np.absolute,
    "invert": np.invert,
}  # fmt: skip
_LIKE_NUMPY = frozenset({
    "sum", "prod", "mean", "std", "var", "max", "min", "any", "all", "argmax", "argmin", "cumsum",
    "cumprod", "clip", "round", "dot", "squeeze", "swapaxes", "ravel", "repeat", "take", "trace",
    "diagonal", "argsort", "copy",
})  # fmt: skip


class Proxy:
    """Never a subclass of `float` or `ndarray`: C code would read it and lose the dependency."""

    __slots__ = ("builtin", "cells", "dtype", "node", "recorder")
    __array_priority__ = __pandas_priority__ = 10_000

    def __init__(
        self, recorder: "Recorder", node: Node | None, cells: Any, dtype: Any, builtin: bool = False
    ) -> None:
        self.builtin = builtin
        """The plain run has a Python number here, whose arithmetic is not NumPy's."""
        self.recorder = recorder
        self.node = node
        self.cells = cells
        self.dtype = dtype

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Lets `isinstance` answer as it would in the plain run."""
        return np.ndarray if self.node is None else type(typed(self.node.shadow, self.builtin))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.cells.shape if self.node is None else ()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.cells.size if self.node is None else 1

    @property
    def T(self) -> Any:
        return np.transpose(self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return self.recorder.numpy(function, args, kwargs)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return self.recorder.numpy(function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(name)
        if name in _LIKE_NUMPY:
            function = getattr(np, name)
            return lambda *args, **kwargs: self.recorder.numpy(function, (self, *args), kwargs)
        return getattr(self.recorder.concrete(self, f"`.{name}`"), name)

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **kwargs)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self) -> Any:
        return np.ravel(self).copy()

    def astype(self, dtype: Any) -> Any:
        return self.recorder.cast(self, np.dtype(dtype).type)

    def item(self) -> Any:
        scalar = self if self.node else np.reshape(self, ())
        return self.recorder.cast(scalar, type(np.zeros((), self.dtype).item()))

    def tolist(self) -> Any:
        if self.node:
            return self.item()
        return [part.tolist() for part in self]

    def __getitem__(self, key: Any) -> Any:
        return self.recorder.read(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.recorder.write(self, key, value)

    def __len__(self) -> int:
        return len(self.cells)

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def __copy__(self) -> Any:
        return self if self.node else np.copy(self)

    def __deepcopy__(self, _: object) -> Any:
        return self.__copy__()

    def __bool__(self) -> bool:
        return self.recorder.truth(self)

    def __round__(self, digits: int | None = None) -> Any:
        return self.recorder.round(self, digits)

    def __floor__(self) -> Any:
        return self.recorder.cast(np.floor(self), int)

    def __ceil__(self) -> Any:
        return self.recorder.cast(np.ceil(self), int)

    def __trunc__(self) -> Any:
        return self.recorder.cast(self, int)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __index__(self) -> int:
        if self.node is None or self.dtype.kind not in "biu":
            raise TypeError("not an integer")  # NumPy asks before it tries `__array__`
        return operator.index(self.recorder.concrete(self, "An index or a loop's length"))

    def __int__(self) -> int:
        return int(self.recorder.concrete(self, "int()"))

    def __float__(self) -> float:
        return float(self.recorder.concrete(self, "A function that takes only plain floats"))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        value = self.recorder.concrete(self, "A function that takes only plain arrays")
        return np.array(value, dtype, copy=copy)

    def __hash__(self) -> int:
        return hash(self.recorder.concrete(self, "A dictionary or a set"))

    def __format__(self, specification: str) -> str:
        return format(self.recorder.concrete(self, "Text"), specification)

    def __str__(self) -> str:
        return format(self)

    def __repr__(self) -> str:
        return repr(self.recorder.concrete(self, "Text"))

    def __reduce_ex__(self, _: Any) -> Any:
        raise Escape("Pickling needs the value of a site.")


def _define(name: str, ufunc: np.ufunc, reflected: bool) -> None:
    python: Callable[..., Any] = getattr(operator, f"__{name}__")

    def forward(self: Proxy, *other: Any) -> Any:
        return self.recorder.operator(python, ufunc, (self, *other))

    def backward(self: Proxy, other: Any) -> Any:
        return self.recorder.operator(python, ufunc, (other, self))

    def in_place(self: Proxy, other: Any) -> Any:
        if self.node:
            return forward(self, other)
        self[...] = forward(self, other)
        return self

    setattr(Proxy, f"__{name}__", forward)
    if reflected:
        setattr(Proxy, f"__r{name}__", backward)
        setattr(Proxy, f"__i{name}__", in_place)


for _name, _ufunc in (_ARITHMETIC | _ONE_SIDED).items():
    _define(_name, _ufunc, _name in _ARITHMETIC)


def is_builtin(value: Any) -> bool:
    """Whether it is one of Python's own numbers, or stands for one."""
    if type(value) is Proxy:
        return value.builtin
    return isinstance(value, int | float) and not isinstance(value, np.generic)


def typed(value: Any, builtin: bool) -> Any:
    """A number as Python's or as NumPy's. One expression may stand for both."""
    if builtin:
        return value.item() if isinstance(value, np.generic) else value
    return np.asarray(value)[()] if type(value) in (bool, int, float) else value
