"""What each stored step costs, worked out before it is run, and the limits on that."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from foerster_async.compiler.expressions import Node
from foerster_async.compiler.operations import Operation
from foerster_async.runtime.records import require

LARGEST_STEP, LARGEST_TOTAL, MOST_NODES = 2**23, 2**26, 500_000
"""The numbers that one step of one row may make or multiply, and that all may; and the steps."""
MOST_LOOP_STEPS = 4_000_000
"""The steps inside scans, each counted as often as its scan runs it."""
MOST_EVALUATIONS = 5000
"""Of plain distributions, for one draw of a mixture or another that is built from them."""
MOST_FACTORS = 8
NUMBER_BYTES = 8


def room_for(dtype: Any) -> int:
    """For how many numbers an element counts. A long text counts for many."""
    return max(dtype.itemsize // NUMBER_BYTES, 1)


def cost_of(operation: Operation, inputs: Sequence[Node]) -> int:
    """At least as many numbers as the step makes or multiplies, in one row or one trial."""
    given = (*operation.options.get("args", ()), *operation.options.get("kwargs", {}).values())
    widest = max(room_for(node.dtype) for node in inputs)
    return _elements(operation, inputs) * widest + sum(map(_size, given))


def _size(option: Any) -> int:
    numbers = np.asarray(0 if option is None or isinstance(option, str) else option, float)
    return numbers.size


def _elements(operation: Operation, inputs: Sequence[Node]) -> int:
    name, options, sizes = operation.name, operation.options, [math.prod(n.shape) for n in inputs]
    if operation.elementwise:
        operands = getattr(operation.apply, "nin", 3 if name == "where" else 1)
        require(len(inputs) == operands, "program")  # a further one would be written into
        return math.prod(np.broadcast_shapes(*(node.shape for node in inputs)))
    if name == "select":
        return options["positions"].size
    if name == "assemble":
        return options["fixed"].size + sum(len(targets) for targets, _ in options["moves"])
    if name == "take":
        return sizes[1] * math.prod(inputs[0].shape[1:])
    if name == "einsum":
        require(len(inputs) <= MOST_FACTORS, "program's products")
        constant = tuple(node.constant for node in inputs)
        require(tuple(options["constant"]) == constant, "program's products")
        return _products(options["subscripts"], inputs)
    if name == "matrix":
        return sizes[0] * inputs[0].shape[-1]
    kwargs = options["kwargs"]
    require(not kwargs.get("ord") or len(options["axes"] or ()) < 2, "program's norms")
    return sizes[0] * np.size(kwargs.get("q", 1)) * max(int(kwargs.get("n", 1)), 1)


def _products(subscripts: str, inputs: Sequence[Node]) -> int:
    terms, _, output = subscripts.partition("->")
    lengths: dict[str, int] = {}
    others = []
    for term, node in zip(terms.split(","), inputs, strict=True):
        require(node.constant or term[-1] == output[-1], "program's products")
        before, _, after = (term if node.constant else term[:-1]).partition("...")
        middle = slice(len(before), len(node.shape) - len(after))
        others.append(node.shape[middle])
        named = node.shape[: middle.start] + node.shape[middle.stop :]
        for letter, length in zip(before + after, named, strict=True):
            lengths[letter] = max(length, lengths.get(letter, 1))
    require(output[-1] not in lengths, "program's products")
    return math.prod(lengths.values()) * math.prod(np.broadcast_shapes(*others))
