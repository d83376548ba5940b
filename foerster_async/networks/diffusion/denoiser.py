"""A narrow network that runs for each draw and step, after the transformer has read the data once.

Only unknown tokens take part: what is observed reaches them through the transformer's encoding.
A layer adds up a token's sources, and passes the sum through a gated linear unit, whose gains and
biases come from the encoding and the angle.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from foerster_async.data.layout import TARGET
from foerster_async.networks.arrays import namespace, silu
from foerster_async.networks.contract import MATRIX, Parameters, Shapes
from foerster_async.networks.diffusion.graph import Graph
from foerster_async.networks.diffusion.tokens import Tokens
from foerster_async.networks.diffusion.transformer import TIME_FEATURES, time_features
from foerster_async.networks.diffusion.wiring import Wiring, normal_weights
from foerster_async.networks.layers import dense, dense_shapes, initial, normalize

_OWN = "denoiser/"
_LAYERS = 3


class Denoiser:
    """From `inputs` features of each channel, and `encoded` of each token, to `outputs` numbers."""

    def __init__(
        self, tokens: Tokens, width: int, far: bool, inputs: int, encoded: int, outputs: int
    ) -> None:
        graph = Graph(tokens, _LAYERS, far)
        self._tokens, self._all = tokens, Wiring(tokens, graph)
        self._is_target = np.array([tokens.layout.role[t.slots[0]] == TARGET for t in tokens.all])
        self._targets = Wiring(tokens, graph, self._is_target) if self._is_target.any() else None
        self._inputs, self._outputs = (_OWN + n + self._all.ending for n in ("inputs", "outputs"))
        self.shapes: Shapes = {
            self._inputs: (self._all.kinds, inputs, width),
            self._outputs: (self._all.kinds, width, outputs),
            _OWN + "links": (_LAYERS, int(graph.types.max()) + 1, width),
            _OWN + "fullness": (_LAYERS, width),
            **dense_shapes(_OWN + "time", TIME_FEATURES, encoded),
        }
        # The first bias and the last gain, and then each layer's gain and bias.
        sizes = [width, width, *[width, 2 * width] * _LAYERS]
        self._cuts = np.cumsum(sizes)[:-1]
        for name in "by_time", "by_data":
            self.shapes |= dense_shapes(_OWN + name, encoded, sum(sizes))
        for name, sides in {"expand": (width, 2 * width), "contract": (width, width)}.items():
            self.shapes[_OWN + name + MATRIX] = (_LAYERS, *sides)

    def initialize(self, rng: np.random.Generator, dtype: str) -> Parameters:
        """Weights whose outputs are all zero."""
        parameters = initial(rng, self.shapes, dtype, [_OWN + "outputs", _OWN + "by_time"])
        parameters |= normal_weights(
            rng, self.shapes, {self._inputs: self._all.input_scales(), _OWN + "links": 0.4}, dtype
        )
        for name in "by_data", "contract":
            parameters[_OWN + name + MATRIX] *= 0.4
        return parameters

    def outputs_zero(self, parameters: Parameters) -> bool:
        """Whether the outputs are all zero, as they are at the start."""
        return not np.any(parameters[self._outputs])

    def __call__(
        self,
        parameters: Parameters,
        features: jax.Array,
        angle: jax.Array,
        encoding: jax.Array,
        latent: jax.Array,
        training: bool = False,
    ) -> jax.Array:
        """(channels, draws, outputs) from (channels, draws, inputs) and each draw's angle.

        `encoding` is (tokens, rows, encoded) and `latent` (channels, rows). Each row has an equal
        run of the draws.
        """
        unknown = jax.ops.segment_sum(latent, self._tokens.token, len(self._tokens.all)) > 0
        run = functools.partial(self._run, parameters, features, angle, encoding, unknown)
        if training or self._targets is None or self._is_target.all():
            return run(self._all)
        # Usually only the targets are unknown, and the same outputs then cost less. Training has
        # gaps in nearly every batch.
        branches = (functools.partial(run, wiring) for wiring in (self._all, self._targets))
        return jax.lax.cond(unknown[~self._is_target].any(), *branches)

    def _run(
        self,
        parameters: Parameters,
        features: jax.Array,
        angle: jax.Array,
        encoding: jax.Array,
        unknown: jax.Array,
        wiring: Wiring,
    ) -> jax.Array:
        def for_draws(x: jax.Array) -> jax.Array:
            return jnp.repeat(x, len(angle) // x.shape[1], 1)

        own = {name.removeprefix(_OWN): p for name, p in parameters.items() if name in self.shapes}
        by_time = dense(own, "by_time", silu(dense(own, "time", time_features(angle))))
        by_data = dense(own, "by_data", encoding[wiring.tokens])
        parts = (jnp.split(x, self._cuts, -1) for x in (by_data, by_time))
        start, last, *terms = ((for_draws(a), b) for a, b in zip(*parts, strict=True))
        unknown = for_draws(unknown[wiring.tokens])[..., None]

        h = wiring.to_tokens(features[wiring.channels], parameters[self._inputs]) + sum(start)
        for layer in range(_LAYERS):
            gain, bias = terms[2 * layer : 2 * layer + 2]
            messages = wiring.with_pools(h, unknown, own["fullness"][layer], skip_empty=True)
            mixed = (h + wiring.received(layer, own["links"][layer], messages)) * _product(gain)
            hidden = _flat(mixed, own["expand" + MATRIX][layer]) + sum(bias)
            gate, value = namespace(hidden).split(hidden, 2, -1)
            h = h + _flat(silu(gate) * value, own["contract" + MATRIX][layer])
        out = wiring.to_channels(normalize(h) * _product(last) * unknown, parameters[self._outputs])
        if wiring is self._all:
            return out
        everywhere = jnp.zeros((len(features), *out.shape[1:]), out.dtype)
        return everywhere.at[wiring.channels].set(out)


def _product(gains: tuple[jax.Array, jax.Array]) -> jax.Array:
    return (1 + gains[0]) * (1 + gains[1])


def _flat(x: Any, matrix: jax.Array) -> Any:
    """`dense` without a bias."""
    return (x.reshape(-1, x.shape[-1]) @ matrix).reshape(*x.shape[:-1], -1)
