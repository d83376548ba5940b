"""The moves that the transformer and the denoiser share: from channels to tokens, along the graph's
links, and back. Activations are (tokens, rows, width), so that a gather moves whole blocks.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from foerster_async.model.supports import Array
from foerster_async.networks.contract import MATRIX, Parameters, Shapes
from foerster_async.networks.diffusion.graph import Graph
from foerster_async.networks.diffusion.tokens import Tokens

_MOST_MATRICES = 16


class Wiring:
    """Of the tokens where `kept` is set, or of all. Links to the others are dropped.

    `tokens` and `channels` are the numbers of those kept.
    """

    def __init__(self, tokens: Tokens, graph: Graph, kept: Array | None = None) -> None:
        kept = np.ones(len(tokens.all), bool) if kept is None else kept
        self.tokens, self.channels = np.flatnonzero(kept), np.flatnonzero(kept[tokens.token])
        self.kinds = int(tokens.kind.max()) + 1
        # SOAP preconditions each matrix at a cost, so if there are many, name them as plain arrays.
        self.ending = MATRIX if self.kinds <= _MOST_MATRICES else ""

        inside = kept[graph.members]
        filled, self._pools = np.unique(graph.pools[inside], return_inverse=True)
        self.pool_sizes = graph.pool_sizes[filled]
        # Each source's number among those kept, or -1.
        number = np.full(len(kept) + len(graph.pool_sizes), -1)
        remaining = np.concatenate([self.tokens, len(kept) + filled])
        number[remaining] = np.arange(len(remaining))
        self._members = number[graph.members[inside]]
        self._token, self._kind = number[tokens.token[self.channels]], tokens.kind[self.channels]
        self._one_to_one = np.array_equal(self._token, np.arange(len(self.tokens)))

        sources = number[graph.sources[..., kept]]
        types = np.where(sources < 0, 0, graph.types[..., kept])
        padding_last = np.argsort(types == 0, 1, kind="stable")
        self._sources = np.take_along_axis(sources.clip(0), padding_last, 1)
        self._types = np.take_along_axis(types, padding_last, 1)

    def input_scales(self) -> Array:
        """For each kind's first weights, so that a token's size does not grow with its channels."""
        share = np.ones(self.kinds)
        share[self._kind] = np.bincount(self._token)[self._token] ** -0.5
        return 0.5 * share[:, None, None]

    def to_tokens(self, features: jax.Array, matrices: jax.Array) -> jax.Array:
        h = features @ matrices[self._kind]
        return h if self._one_to_one else jax.ops.segment_sum(h, self._token, len(self.tokens))

    def to_channels(self, h: jax.Array, matrices: jax.Array) -> jax.Array:
        h = h if self._one_to_one else h[self._token]
        return h @ (matrices[self._kind] * h.shape[-1] ** -0.5)

    def links(self, layer: int, weights: jax.Array) -> tuple[Array, Array, jax.Array]:
        """The sources, whether each is more than padding, and the weights of its type of link."""
        used = self._types[layer].any(1)
        sources, types = self._sources[layer, used], self._types[layer, used]
        return sources, types > 0, weights[types] * (types > 0)[:, :, None]

    def received(self, layer: int, weights: jax.Array, messages: jax.Array) -> jax.Array:
        """Each token's weighted sum of its sources' `messages`, which include the pools'."""
        sources, _, links = self.links(layer, weights)
        # Link by link, which XLA fuses into one pass; a sum over an axis takes twice as long.
        pairs = zip(sources, jnp.unstack(links), strict=True)
        return jnp.asarray(sum(messages[some] * link[:, None] for some, link in pairs))

    def with_pools(
        self, x: jax.Array, present: jax.Array | None, fullness: jax.Array, skip_empty: bool = False
    ) -> jax.Array:
        """`x` for each source: the tokens, and then each pool's mean over its present tokens.

        With `skip_empty`, a pool that has none sends zero, as if it had not been kept.
        """
        sizes = self.pool_sizes.clip(1)[:, None, None].astype(x.dtype)

        def pooled(x: jax.Array) -> jax.Array:
            return jax.ops.segment_sum(x[self._members], self._pools, len(sizes))

        if present is None:
            return jnp.concatenate([x, pooled(x) / sizes])
        x, found = x * present, pooled(present.astype(x.dtype))
        counts = jnp.maximum(found, 1)
        pools = pooled(x) / counts + jnp.log(counts / sizes) * fullness
        return jnp.concatenate([x, pools * (found > 0) if skip_empty else pools])


def normal_weights(
    rng: np.random.Generator, shapes: Shapes, sds: Mapping[str, Array | float], dtype: str
) -> Parameters:
    """First values for the parameters that `sds` names, drawn in its order."""
    return {n: (sd * rng.standard_normal(shapes[n])).astype(dtype) for n, sd in sds.items()}
