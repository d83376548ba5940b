"""The transformer. Activations are (tokens, rows, width), so that a gather moves whole blocks.

By default attention is linear, with one head for each feature: a token gets the sum over its
sources of query * link weight * sigmoid(key) * value. The weight belongs to the type of the link.
With `heads` it is softmax attention over the token and its sources, and the link's weight is added
to the key and the value, as an encoding of relative position.
"""

import jax
import jax.numpy as jnp
import numpy as np

from foerster_async.model.supports import Array
from foerster_async.networks.arrays import silu
from foerster_async.networks.contract import MATRIX, Parameters, Shapes
from foerster_async.networks.diffusion.graph import Graph
from foerster_async.networks.diffusion.tokens import Tokens
from foerster_async.networks.layers import dense, dense_shapes, initial, normalize

_TIME_FEATURES = 6
_MOST_MATRICES = 16
_LAYERS = "layers/"
_WIDTHS = dict.fromkeys(("query", "key", "value", "merge"), (1, 1)) | {
    "expand": (1, 2),
    "contract": (2, 1),
}
"""The inputs and outputs of each dense map in a layer, as multiples of the width."""
_IDENTITY_GAIN = 0.3  # slows what a token learns alone, so that its mechanism learns it first


class Transformer:
    """From `inputs` features of each channel to `outputs` numbers for each channel."""

    def __init__(
        self,
        tokens: Tokens,
        width: int,
        layers: int,
        far: bool,
        inputs: int,
        outputs: int,
        heads: int | None = None,
    ) -> None:
        self._tokens, self._graph = tokens, Graph(tokens, layers, far)
        self._layers, self._heads = layers, heads
        self._one_to_one = np.array_equal(tokens.token, np.arange(len(tokens.all)))
        kinds = int(tokens.kind.max()) + 1
        # SOAP preconditions each matrix at a cost, so if there are many, name them as plain arrays.
        ending = MATRIX if kinds <= _MOST_MATRICES else ""
        self._inputs, self._outputs = "inputs" + ending, "outputs" + ending
        self.shapes: Shapes = {
            self._inputs: (kinds, inputs, width),
            self._outputs: (kinds, width, outputs),
            "colours": (int(self._graph.colour.max()) + 1, width),
            "identities": (int(self._graph.identity.max()) + 1, width),
            **dense_shapes("time", _TIME_FEATURES, width),
            **dense_shapes("gains", width, (2 * layers + 1) * width),
        }
        for number, (_, slots) in enumerate(tokens.contexts):
            self.shapes |= dense_shapes(f"context/{number}", slots.shape[1] + 1, width)
        self.shapes[_LAYERS + "links"] = (layers, int(self._graph.types.max()) + 1, width)
        self.shapes[_LAYERS + "fullness"] = (layers, width)
        for name, (ins, outs) in _WIDTHS.items():
            for part, shape in dense_shapes(name, ins * width, outs * width).items():
                self.shapes[_LAYERS + part] = (layers, *shape)

    def initialize(self, rng: np.random.Generator, dtype: str) -> Parameters:
        """Weights whose outputs are all zero."""
        zero = ["gains", "outputs", *(f"context/{n}" for n in range(len(self._tokens.contexts)))]
        parameters = initial(rng, self.shapes, dtype, zero)
        share = np.ones(self.shapes[self._inputs][0])
        share[self._tokens.kind] = np.bincount(self._tokens.token)[self._tokens.token] ** -0.5
        scales: dict[str, Array | float] = {
            self._inputs: 0.5 * share[:, None, None],
            "colours": 0.3,
            _LAYERS + "links": 0.7,
        }
        for name, scale in scales.items():
            parameters[name] = (scale * rng.standard_normal(self.shapes[name])).astype(dtype)
        return parameters

    def outputs_zero(self, parameters: Parameters) -> bool:
        """Whether the outputs are all zero, as they are at the start."""
        return not np.any(parameters[self._outputs])

    def __call__(
        self,
        parameters: Parameters,
        features: jax.Array,
        angle: jax.Array,
        context: jax.Array | None = None,
        present: jax.Array | None = None,
    ) -> jax.Array:
        """(channels, rows, outputs) from (channels, rows, inputs) and each row's angle.

        `context` holds the embeddings, with NaN where there is none, and `present` says which slots
        exist in each row. Both are (slots, rows).
        """
        if present is not None:
            present = present[np.array([token.slots[0] for token in self._tokens.all]), :, None]
        tokens, graph = self._tokens, self._graph
        h = features @ parameters[self._inputs][tokens.kind]
        if not self._one_to_one:
            h = jax.ops.segment_sum(h, tokens.token, len(tokens.all))
        if context is not None:
            for number, (places, slots) in enumerate(tokens.contexts):
                given = context[slots].mT
                given = jnp.concatenate([jnp.nan_to_num(given), jnp.isfinite(given[..., :1])], -1)
                h = h.at[places].add(dense(parameters, f"context/{number}", given))
        own = _IDENTITY_GAIN * parameters["identities"][graph.identity]
        time = dense(parameters, "time", _time_features(angle))
        h = h + (parameters["colours"][graph.colour] + own)[:, None] + 0.5 * time
        gains = jnp.split(1 + dense(parameters, "gains", silu(time)), 2 * self._layers + 1, -1)
        for layer in range(self._layers):  # unrolled, which runs twice as fast as a scan
            weights = {
                n.removeprefix(_LAYERS): p[layer] for n, p in parameters.items() if _LAYERS in n
            }
            h = h + self._attend(weights, layer, normalize(h) * gains[2 * layer], present)
            hidden = dense(weights, "expand", normalize(h) * gains[2 * layer + 1])
            h = h + dense(weights, "contract", silu(hidden))
        h = normalize(h) * gains[-1]
        if not self._one_to_one:
            h = h[tokens.token]
        return h @ (parameters[self._outputs][tokens.kind] * h.shape[-1] ** -0.5)

    def _attend(
        self, weights: Parameters, layer: int, h: jax.Array, present: jax.Array | None
    ) -> jax.Array:
        query, key, value = (dense(weights, name, h) for name in ("query", "key", "value"))
        sources, types = self._graph.sources[layer], self._graph.types[layer]
        sources, types = sources[types.any(1)], types[types.any(1)]
        links = weights["links"][types] * (types > 0)[:, :, None]
        if self._heads is None:
            messages = self._with_pools(weights, (0.5 + 0.5 * jnp.tanh(key)) * value, present)
            # Link by link, which XLA fuses into one pass; a sum over an axis takes twice as long.
            pairs = zip(sources, jnp.unstack(links), strict=True)
            received = sum(messages[some] * link[:, None] for some, link in pairs)
            return dense(weights, "merge", (1 + 0.5 * query) * received)

        def gathered(x: jax.Array) -> jax.Array:
            """(1 + links, tokens, rows, heads, features of a head), with the token's own first."""
            theirs = self._with_pools(weights, x, present)[sources] + links[:, :, None]
            return jnp.concatenate([x[None], theirs]).reshape(-1, *by_head)

        by_head = *h.shape[:2], self._heads, h.shape[-1] // self._heads
        allowed = jnp.broadcast_to((types > 0)[..., None], (*types.shape, h.shape[1]))
        if present is not None:
            pools = jnp.ones((len(self._graph.pool_sizes), h.shape[1]), bool)
            allowed &= jnp.concatenate([present[..., 0], pools])[sources]
        allowed = jnp.concatenate([jnp.ones((1, *h.shape[:2]), bool), allowed])
        scores = (query.reshape(by_head) * gathered(key)).sum(-1) * by_head[-1] ** -0.5
        shares = jax.nn.softmax(jnp.where(allowed[..., None], scores, -jnp.inf), 0)
        return dense(
            weights, "merge", (shares[..., None] * gathered(value)).sum(0).reshape(h.shape)
        )

    def _with_pools(
        self, weights: Parameters, x: jax.Array, present: jax.Array | None
    ) -> jax.Array:
        """`x` for each source: the tokens, and then each pool's mean over its present tokens."""
        graph = self._graph
        sizes = graph.pool_sizes.clip(1)[:, None, None].astype(x.dtype)

        def pooled(x: jax.Array) -> jax.Array:
            return jax.ops.segment_sum(x[graph.members], graph.pools, len(sizes))

        if present is None:
            return jnp.concatenate([x, pooled(x) / sizes])
        x, counts = x * present, jnp.maximum(pooled(present.astype(x.dtype)), 1)
        pools = pooled(x) / counts + jnp.log(counts / sizes) * weights["fullness"]
        return jnp.concatenate([x, pools])


def _time_features(angle: jax.Array) -> jax.Array:
    level = jnp.log(jnp.sin(angle) + 0.01)
    waves = [wave(2 * angle) for wave in (jnp.sin, jnp.cos)]
    return jnp.stack(
        [*waves, jnp.cos(angle), 1 + level / 2, jnp.sin(level), jnp.sin(2 * level)], -1
    )
