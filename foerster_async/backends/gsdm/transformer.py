"""The transformer. Activations are (tokens, rows, width), so that a gather moves whole blocks.

Attention is linear, with one head for each feature: a token gets the sum over its sources of
query * link weight * sigmoid(key) * value. The weight belongs to the type of the link.
"""

import jax
import jax.numpy as jnp
import numpy as np

from foerster_async.backends.contract import Parameters
from foerster_async.backends.gsdm.graph import Graph
from foerster_async.backends.gsdm.tokens import Tokens
from foerster_async.backends.layers import Shapes, dense, dense_shapes, initial, normalize, silu
from foerster_async.model.supports import Array

_TIME_FEATURES = 6
_IDENTITY_GAIN = 0.3  # slows what a token learns alone, so that its mechanism learns it first


class Transformer:
    """From `inputs` features of each channel to `outputs` numbers for each channel."""

    def __init__(
        self, tokens: Tokens, width: int, layers: int, far: bool, inputs: int, outputs: int
    ) -> None:
        self._tokens, self._graph = tokens, Graph(tokens, layers, far)
        self._layers = layers
        self._one_to_one = np.array_equal(tokens.token, np.arange(len(tokens.all)))
        kinds = int(tokens.kind.max()) + 1
        self.shapes: Shapes = {
            "inputs": (kinds, inputs, width),
            "outputs": (kinds, width, outputs),
            "colours": (int(self._graph.colour.max()) + 1, width),
            "identities": (int(self._graph.identity.max()) + 1, width),
            **dense_shapes("time", _TIME_FEATURES, width),
            **dense_shapes("gains", width, (2 * layers + 1) * width),
        }
        for number, (_, slots) in enumerate(tokens.contexts):
            self.shapes |= dense_shapes(f"context/{number}", slots.shape[1] + 1, width)
        for layer, types in enumerate(self._graph.types):
            self.shapes[f"{layer}/links"] = (int(types.max()) + 1, width)
            for name, ins, outs in (
                ("query", 1, 1), ("key", 1, 1), ("value", 1, 1), ("merge", 1, 1),
                ("expand", 1, 2), ("contract", 2, 1),
            ):  # fmt: skip
                self.shapes |= dense_shapes(f"{layer}/{name}", ins * width, outs * width)

    def initialize(self, rng: np.random.Generator, dtype: str) -> Parameters:
        """Weights whose outputs are all zero."""
        zero = ["gains", *(f"context/{n}" for n in range(len(self._tokens.contexts)))]
        parameters = initial(rng, self.shapes, dtype, zero)
        share = np.ones(self.shapes["inputs"][0])
        share[self._tokens.kind] = np.bincount(self._tokens.token)[self._tokens.token] ** -0.5
        scales = {"inputs": 0.5 * share[:, None, None], "colours": 0.3}
        scales |= {f"{layer}/links": 0.7 for layer in range(self._layers)}
        for name, scale in scales.items():
            parameters[name] = (scale * rng.standard_normal(self.shapes[name])).astype(dtype)
        return parameters

    def __call__(
        self, parameters: Parameters, features: jax.Array, context: jax.Array, angle: jax.Array
    ) -> jax.Array:
        """`features` is (channels, rows, inputs), `context` (slots, rows) with NaN where absent,
        and `angle` (rows,). The result is (channels, rows, outputs)."""
        tokens, graph = self._tokens, self._graph
        h = features @ parameters["inputs"][tokens.kind]
        if not self._one_to_one:
            h = jax.ops.segment_sum(h, tokens.token, len(tokens.all))
        for number, (places, slots) in enumerate(tokens.contexts):
            given = context[slots].mT
            given = jnp.concatenate([given, jnp.ones_like(given[..., :1]) + 0 * given[..., :1]], -1)
            h = h.at[places].add(dense(parameters, f"context/{number}", jnp.nan_to_num(given)))
        own = _IDENTITY_GAIN * parameters["identities"][graph.identity]
        time = dense(parameters, "time", _time_features(angle))
        h = h + (parameters["colours"][graph.colour] + own)[:, None] + 0.5 * time
        gains = jnp.split(1 + dense(parameters, "gains", silu(time)), 2 * self._layers + 1, -1)
        for layer in range(self._layers):
            h = h + self._attend(parameters, layer, normalize(h) * gains[2 * layer])
            hidden = dense(parameters, f"{layer}/expand", normalize(h) * gains[2 * layer + 1])
            h = h + dense(parameters, f"{layer}/contract", silu(hidden))
        h = normalize(h) * gains[-1]
        if not self._one_to_one:
            h = h[tokens.token]
        return h @ (parameters["outputs"][tokens.kind] * h.shape[-1] ** -0.5)

    def _attend(self, parameters: Parameters, layer: int, h: jax.Array) -> jax.Array:
        graph = self._graph
        query, key, value = (
            dense(parameters, f"{layer}/{n}", h) for n in ("query", "key", "value")
        )
        offers = (0.5 + 0.5 * jnp.tanh(key)) * value
        if len(graph.pool_sizes):
            sums = jax.ops.segment_sum(offers[graph.members], graph.pools, len(graph.pool_sizes))
            offers = jnp.concatenate(
                [offers, sums / graph.pool_sizes[:, None, None].astype(h.dtype)]
            )
        types = graph.types[layer]
        weights = parameters[f"{layer}/links"][types] * (types > 0)[:, :, None]
        heard = _weighted_sum(offers, weights, graph.sources[layer])
        return dense(parameters, f"{layer}/merge", (1 + 0.5 * query) * heard)


def _weighted_sum(offers: jax.Array, weights: jax.Array, sources: Array) -> jax.Array:
    return (offers[sources] * weights[:, :, None]).sum(1)


def _time_features(angle: jax.Array) -> jax.Array:
    level = jnp.log(jnp.sin(angle) + 0.01)
    waves = [wave(2 * angle) for wave in (jnp.sin, jnp.cos)]
    return jnp.stack(
        [*waves, jnp.cos(angle), 1 + level / 2, jnp.sin(level), jnp.sin(2 * level)], -1
    )
