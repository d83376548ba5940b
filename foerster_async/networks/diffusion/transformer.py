"""The transformer. It encodes the observed values for the denoiser, or else denoises by itself.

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
from foerster_async.networks.contract import Parameters, Shapes
from foerster_async.networks.diffusion.graph import Graph
from foerster_async.networks.diffusion.tokens import Tokens
from foerster_async.networks.diffusion.wiring import Wiring, normal_weights
from foerster_async.networks.layers import dense, dense_shapes, initial, normalize

TIME_FEATURES = 6
_LAYERS = "layers/"
_WIDTHS = dict.fromkeys(("query", "key", "value", "merge"), (1, 1)) | {
    "expand": (1, 2),
    "contract": (2, 1),
}
"""The inputs and outputs of each dense map in a layer, as multiples of the width."""
_IDENTITY_GAIN = 0.3  # slows what a token learns alone, so that its mechanism learns it first


class Transformer:
    """From `inputs` features of each channel to `outputs` numbers for each channel.

    With no `outputs` it is an encoder, which takes no angle and gives each token's activations.
    """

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
        self._wiring = wiring = Wiring(tokens, self._graph)
        self._inputs, self._outputs = "inputs" + wiring.ending, "outputs" + wiring.ending
        self.shapes: Shapes = {
            # A stored optimizer's moments are in this order.
            self._inputs: (wiring.kinds, inputs, width),
            **({self._outputs: (wiring.kinds, width, outputs)} if outputs else {}),
            "colours": (int(self._graph.colour.max()) + 1, width),
            "identities": (int(self._graph.identity.max()) + 1, width),
        }
        if outputs:
            self.shapes |= dense_shapes("time", TIME_FEATURES, width)
            self.shapes |= dense_shapes("gains", width, (2 * layers + 1) * width)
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
        scales: dict[str, Array | float] = {
            self._inputs: self._wiring.input_scales(),
            "colours": 0.3,
            _LAYERS + "links": 0.7,
        }
        return parameters | normal_weights(rng, self.shapes, scales, dtype)

    def outputs_zero(self, parameters: Parameters) -> bool:
        """Whether the outputs are all zero, as they are at the start."""
        return not np.any(parameters[self._outputs])

    def __call__(
        self,
        parameters: Parameters,
        features: jax.Array,
        angle: jax.Array | None,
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
        h = self._wiring.to_tokens(features, parameters[self._inputs])
        if context is not None:
            for number, (places, slots) in enumerate(tokens.contexts):
                given = context[slots].mT
                given = jnp.concatenate([jnp.nan_to_num(given), jnp.isfinite(given[..., :1])], -1)
                h = h.at[places].add(dense(parameters, f"context/{number}", given))
        own = _IDENTITY_GAIN * parameters["identities"][graph.identity]
        h = h + (parameters["colours"][graph.colour] + own)[:, None]
        gains = [jnp.ones((), h.dtype)] * (2 * self._layers + 1)
        if angle is not None:
            time = dense(parameters, "time", time_features(angle))
            h = h + 0.5 * time
            gains = jnp.split(1 + dense(parameters, "gains", silu(time)), len(gains), -1)
        for layer in range(self._layers):  # unrolled, which runs twice as fast as a scan
            weights = {
                n.removeprefix(_LAYERS): p[layer] for n, p in parameters.items() if _LAYERS in n
            }
            h = h + self._attend(weights, layer, normalize(h) * gains[2 * layer], present)
            hidden = dense(weights, "expand", normalize(h) * gains[2 * layer + 1])
            h = h + dense(weights, "contract", silu(hidden))
        h = normalize(h) * gains[-1]
        return h if angle is None else self._wiring.to_channels(h, parameters[self._outputs])

    def _attend(
        self, weights: Parameters, layer: int, h: jax.Array, present: jax.Array | None
    ) -> jax.Array:
        query, key, value = (dense(weights, name, h) for name in ("query", "key", "value"))
        wiring, fullness = self._wiring, weights["fullness"]
        if self._heads is None:
            messages = wiring.with_pools((0.5 + 0.5 * jnp.tanh(key)) * value, present, fullness)
            received = wiring.received(layer, weights["links"], messages)
            return dense(weights, "merge", (1 + 0.5 * query) * received)
        sources, real, links = wiring.links(layer, weights["links"])

        def gathered(x: jax.Array) -> jax.Array:
            """(1 + links, tokens, rows, heads, features of a head), with the token's own first."""
            theirs = wiring.with_pools(x, present, fullness)[sources] + links[:, :, None]
            return jnp.concatenate([x[None], theirs]).reshape(-1, *by_head)

        by_head = *h.shape[:2], self._heads, h.shape[-1] // self._heads
        allowed = jnp.broadcast_to(real[..., None], (*real.shape, h.shape[1]))
        if present is not None:
            pools = jnp.ones((len(wiring.pool_sizes), h.shape[1]), bool)
            allowed &= jnp.concatenate([present[..., 0], pools])[sources]
        allowed = jnp.concatenate([jnp.ones((1, *h.shape[:2]), bool), allowed])
        scores = (query.reshape(by_head) * gathered(key)).sum(-1) * by_head[-1] ** -0.5
        shares = jax.nn.softmax(jnp.where(allowed[..., None], scores, -jnp.inf), 0)
        return dense(
            weights, "merge", (shares[..., None] * gathered(value)).sum(0).reshape(h.shape)
        )


def time_features(angle: jax.Array) -> jax.Array:
    level = jnp.log(jnp.sin(angle) + 0.01)
    waves = [wave(2 * angle) for wave in (jnp.sin, jnp.cos)]
    return jnp.stack(
        [*waves, jnp.cos(angle), 1 + level / 2, jnp.sin(level), jnp.sin(2 * level)], -1
    )
