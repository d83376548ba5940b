"""Sums a chain of labels out, and draws it again: the forward algorithm, and backward sampling.

`tables` holds, for each setting of the colours, the (places, rows) log terms at each place. A few
for independent labels are a list, since XLA then makes one pass over them all.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from foerster_async.density.jax_namespace import tracers
from foerster_async.density.labels import LabelChain
from foerster_async.model.supports import Array

FEW = 4
IMPOSSIBLE = -1e200
"""Stands for the log of zero, so that differences and gradients stay finite."""


def settings(chain: LabelChain) -> Array:
    """(settings, colours): the value that all labels of each colour take."""
    return np.indices((int(chain.sizes.max()),) * chain.colours).reshape(chain.colours, -1).T


def _each(function: Callable[..., Any], *columns: Any) -> Any:
    """`function` along the first axis, as a list or an array."""
    if isinstance(columns[0], list):
        return list(map(function, *columns))
    return jax.vmap(function)(*columns)


def log_sum(chain: LabelChain, tables: jax.Array) -> jax.Array:
    """For each row, the log of the sum over all values of the labels."""
    logs = _logs(chain, tables)
    if not chain.linked:
        return _log_total(logs).sum(0)
    if chain.all_links_possible:
        weights, tops = _weights(logs)
        return (tracers.log(_forward(_as_links(chain, weights))[1]) + tops).sum(0)
    total = _log_total(_forward_in_logs(_as_links(chain, jnp.maximum(logs, IMPOSSIBLE)))[-1])
    return jnp.where(total > IMPOSSIBLE / 2, total, -jnp.inf)


def draw(chain: LabelChain, tables: jax.Array, uniform: jax.Array) -> jax.Array:
    """(places, rows) labels from their distribution given the rest, by as many uniform numbers."""
    logs = _logs(chain, tables)
    if not chain.linked:
        return _choose(_weights(logs)[0], uniform)

    if scaled := chain.all_links_possible:
        links = _as_links(chain, _weights(logs)[0])
        filtered = _forward(links)[0]
    else:
        links = _as_links(chain, jnp.maximum(logs, IMPOSSIBLE))
        filtered = _forward_in_logs(links)

    def step(later: jax.Array, place: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        so_far, link, own = place
        label = _choose(so_far * later if scaled else _weights(so_far + later)[0], own)
        chosen = jnp.where(np.arange(len(link))[:, None, None] == label, link.swapaxes(0, 1), 0)
        return _reduced(jnp.add, chosen), label

    start = jnp.ones_like(filtered[0])  # the same for every value
    return jax.lax.scan(step, start, (filtered, links, uniform), reverse=True)[1]


def _logs(chain: LabelChain, tables: jax.Array) -> jax.Array:
    """The tables, with -inf where a label has fewer values than the setting asks for."""
    colours = np.arange(len(chain.sizes)) % chain.colours
    exists = (settings(chain)[:, colours] < chain.sizes)[..., None]
    if exists.all():
        return tables
    return _each(lambda table, there: jnp.where(there, table, -jnp.inf), tables, exists)


def _as_links(chain: LabelChain, tables: jax.Array) -> jax.Array:
    """By place, earlier value, value and row."""
    most, count = int(chain.sizes.max()), len(chain.sizes)
    by_colour, odd = tables.reshape(most, most, count, -1), np.arange(count) % 2 == 1
    return jnp.moveaxis(jnp.where(odd[:, None], by_colour, by_colour.swapaxes(0, 1)), 2, 0)


def _weights(logs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The exponentials over the largest along the first axis, and the log of that."""
    top = jax.lax.stop_gradient(jnp.maximum(_reduced(jnp.maximum, logs), -1e300))
    return _each(lambda each: jnp.exp(each - top), logs), top


def _log_total(logs: jax.Array) -> jax.Array:
    weights, top = _weights(logs)
    return tracers.log(_reduced(jnp.add, weights)) + top


def _forward(links: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each label's chances given the terms so far, and what they were divided by."""

    def step(chances: jax.Array, link: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        chances = _reduced(jnp.add, chances[:, None] * link)
        total = _reduced(jnp.add, chances)
        chances = chances / jnp.where(total > 0, total, 1.0)
        return chances, (chances, total)

    return jax.lax.scan(step, jnp.zeros_like(links[0, 0]).at[0].set(1.0), links)[1]


def _forward_in_logs(links: jax.Array) -> jax.Array:
    """For each value of each label, the log mass of the terms so far.

    It takes twice as long. But where some links are impossible, a chance that underflows may be
    all that later data allow.
    """

    def step(earlier: jax.Array, link: jax.Array) -> tuple[jax.Array, jax.Array]:
        filtered = _log_total(earlier[:, None] + link)
        return filtered, filtered

    return jax.lax.scan(step, jnp.full_like(links[0, 0], IMPOSSIBLE).at[0].set(0.0), links)[1]


def _choose(weights: jax.Array, uniform: jax.Array) -> jax.Array:
    """The position along the first axis at which the running sum passes a share of the total."""
    if len(weights) > FEW:
        running = jnp.cumsum(weights, 0)
        return (running[:-1] <= uniform * running[-1]).sum(0, dtype=jnp.int16)
    *sums, total = itertools.accumulate(weights)
    passed = (jnp.int8(part <= uniform * total) for part in sums)
    return sum(passed, jnp.zeros(uniform.shape, jnp.int8))


def _reduced(function: Any, columns: jax.Array) -> jax.Array:
    if len(columns) <= FEW:
        return functools.reduce(function, columns)
    return function.reduce(columns, 0)
