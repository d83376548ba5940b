"""Feeds any number of rows and draws to compiled functions, whose shapes never change.

On the host, each array of a tree has its rows along the first axis. Inside a compiled function they
are along the second.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from foerster_async.model.supports import Array
from foerster_async.networks.contract import Parameters
from foerster_async.networks.devices import jitted
from foerster_async.networks.layers import pad_rows


def compiled_for_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` of the weights and some trees, taking and giving the host's order of axes."""

    def swapped(tree: Any) -> Any:
        return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)

    return jitted(lambda weights, *trees: swapped(function(weights, *swapped(trees))))


def in_chunks(
    weights: Parameters, check: Callable[[], None], function: Any, size: int, *trees: Any
) -> Any:
    """`function` of the trees, called with `size` rows at a time."""
    count, results = len(jax.tree.leaves(trees)[0]), []
    for first in range(0, count, size):
        check()
        chunk = jax.tree.map(lambda x, i=first: pad_rows(x[i : i + size], size), trees)
        results.append(jax.tree.map(np.asarray, function(weights, *chunk)))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)


def rows_of(tree: Any, rows: Array) -> Any:
    return jax.tree.map(lambda x: x[rows], tree)


def grouped(row: Array, size: int) -> tuple[Array, Array]:
    """Draws in groups of `size` that share a row, from each draw's row in rising order.

    The first result is (groups, size) numbers of draws, padded with repeats. The second is each
    draw's place in it, once flattened.
    """
    _, first, counts = np.unique(row, return_index=True, return_counts=True)
    padded = counts + -counts % size
    place = np.arange(len(row)) + np.repeat(np.cumsum(padded) - padded - first, counts)
    members = np.repeat(first, padded)
    members[place] = np.arange(len(row))
    return members.reshape(-1, size), place
