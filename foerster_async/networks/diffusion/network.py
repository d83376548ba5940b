"""The diffusion: from the Gaussian base's posterior to the true one.

With `r` the data less the base's conditional mean, the state at angle `a` is
`cos(a) r + sin(a) noise`, where the noise has the base's conditional covariance. The network
predicts the state's velocity, which is zero wherever the base is right. It outputs a force and a
precision for each channel. A linear solve with the base's precision turns these into a velocity, so
a local output reaches as far as the model's correlations do.
Finite slots diffuse as one-hot vectors under white noise, and the network predicts their labels.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from foerster_async.data.layout import Layout
from foerster_async.model.supports import Array
from foerster_async.networks.contract import (
    FIXED,
    Hyperparameters,
    MaskedRows,
    Network,
    Parameters,
    Shapes,
)
from foerster_async.networks.devices import jitted, on_cpu, placed
from foerster_async.networks.diffusion import GSDM
from foerster_async.networks.diffusion.gaussian import STORED, Gaussian
from foerster_async.networks.diffusion.regression import Regressions
from foerster_async.networks.diffusion.sampler import PURE_NOISE, integrate, integrate_in_steps
from foerster_async.networks.diffusion.tokens import Tokens
from foerster_async.networks.diffusion.transformer import Transformer
from foerster_async.networks.layers import pad_rows

_INPUTS, _OUTPUTS = 7, 8
"""The transformer's features and outputs for each channel. `_predict` makes and reads them."""
_ONE_HOT = 1.5
"""The height of a one-hot vector, which makes labels settle at middling noise."""
_LARGEST_VALUE = 1e4
_NETWORK_TOKENS, _BASE_TOKENS, _ACCELERATOR_TOKENS = 2**11, 2**15, 2**18
"""Tokens in one call of the transformer or the base, sized to a CPU's cache; and of either on an
accelerator."""
_TRAINED_TOKENS = 1100
"""Tokens in one of a batch's `Hyperparameters.parts`, at the default width and depth."""


class Conditional(NamedTuple):
    """What the base makes of the observed values, as (channels, rows). `context` and `present` are
    (slots, rows), and None in a task without embeddings or without plates."""

    latent: jax.Array
    mean: jax.Array
    sd: jax.Array
    context: jax.Array | None
    present: jax.Array | None


class Diffusion(Network):
    backend: GSDM

    def __init__(self, backend: GSDM, layout: Layout) -> None:
        self.backend, self.layout = backend.sized(layout, None), layout
        width, layers = self.backend.width or 0, self.backend.layers or 0
        far = backend.attention != "masked"
        self._tokens = tokens = Tokens(layout)
        self._regressions = Regressions(tokens, along_graph=far)
        self._transformer = Transformer(
            tokens, width, layers, far, _INPUTS, _OUTPUTS, backend.heads
        )
        self._finite = tokens.finite[:, None]
        self._plate_slots = [plate.slots for plate in layout.plates]
        firsts = [slot for members in self._plate_slots for slot in members[:, 0]]
        self._first_of_member = np.isin(np.arange(layout.slots), firsts)
        self._tokens_per_row = max(len(tokens.all), len(tokens.slot) // 4)
        self._compiled_start = jitted(self._start)
        self._compiled_velocity = jitted(self._velocity)

    def _chunk(self, cpu_tokens: int) -> int:
        """Draws in one call: about `cpu_tokens` on a CPU, or what keeps an accelerator busy."""
        tokens, most = (cpu_tokens, 512) if on_cpu(self.backend) else (_ACCELERATOR_TOKENS, 1024)
        return int(np.clip(tokens // self._tokens_per_row, 2, most))

    def hyperparameters(self, rows: int | None) -> Hyperparameters:
        batch = int(
            np.clip(max(2048 / self._tokens_per_row, 256 / self._tokens_per_row**0.5), 2, 384)
        )
        size = (self.backend.width or 32) / 32 * (self.backend.layers or 4) / 4
        parts = min(math.ceil(batch * self._tokens_per_row * size / _TRAINED_TOKENS), batch)
        rate = 0.005 * min(1, 32 / (self.backend.width or 32)) ** 0.5
        sound = self.backend.attention != "masked" and not self._finite.any()
        updates = 1800 if rows else 2500
        return Hyperparameters(
            batch // parts * parts, rate, updates, parts=parts, untrained_may_be_exact=sound
        )

    def shapes(self) -> Shapes:
        channels, order = len(self._tokens.slot), self._regressions.order
        return self._transformer.shapes | {
            FIXED + name: (channels, order) if name in ("regressors", "slopes") else (channels,)
            for name in STORED
        }

    def initialize(self, rng: np.random.Generator, values: Array) -> Parameters:
        dtype = self.backend.dtype
        base = self._regressions.fit(self._channels(self.layout.as_normal(values.astype(float))))
        fixed = {FIXED + name: value.astype(dtype) for name, value in base.items()}
        return self._transformer.initialize(rng, dtype) | fixed

    def batches(self, mix: Sequence[MaskedRows], rng: np.random.Generator) -> tuple[Array, Array]:
        return self.layout.as_normal(mix[0].values), mix[0].observed

    def loss(self, parameters: Parameters, batch: Sequence[jax.Array], key: jax.Array) -> jax.Array:
        values, observed = batch
        data = self._channels(values)
        rows = len(values)
        normals = jax.random.normal(key, (2 * len(data) + 1, rows), values.dtype)
        share = (jax.scipy.special.ndtr(normals[0, 0]) + jnp.arange(rows)) / rows
        angle = PURE_NOISE * share.astype(values.dtype) ** 1.25
        signal, noise_sd = jnp.cos(angle), jnp.sin(angle)
        white = normals[1:].reshape(2, *data.shape)
        # Queries seldom want a plate's unobserved members, so only 15% of rows ask for any.
        chances = jax.random.uniform(jax.random.fold_in(key, 1), (rows, self.layout.slots + 1))
        asked = (chances[:, 1:] < 2 * chances[:, :1] - 1.7) & self._first_of_member
        conditional, noise = self._condition(parameters, values, observed, asked, white[0])
        offset = conditional.latent * (data - conditional.mean)
        state = jnp.where(
            self._finite,
            signal * _ONE_HOT * data + noise_sd * white[1],
            signal * offset + noise_sd * noise,
        )
        velocity, log_masses = self._predict(parameters, conditional, state, angle)
        miss = velocity - (signal * noise - noise_sd * offset)
        squares = (
            self._base(parameters, conditional.present).whiten(miss) ** 2
            + (miss / conditional.sd) ** 2
        )
        total = (0.5 * squares - 4 * self._finite * conditional.latent * data * log_masses).sum(0)
        return total / jnp.sqrt(jnp.maximum(conditional.latent.sum(0), 1) * len(data))

    def draw(
        self,
        parameters: Parameters,
        values: Array,
        observed: Array,
        wanted: Array,
        draws: int,
        rngs: Sequence[np.random.Generator],
        check: Callable[[], None],
    ) -> Array:
        dtype, tokens = self.backend.dtype, self._tokens
        observed = np.asarray(observed, bool)
        given = self.layout.as_normal(np.where(observed, values, 0))
        values = np.clip(given, -_LARGEST_VALUE, _LARGEST_VALUE).astype(dtype)
        drawn = np.empty((len(values) * draws, self.layout.slots), dtype)
        shape = (1 + tokens.finite.any(), len(tokens.slot))
        size = 4 * self._chunk(_BASE_TOKENS)
        with placed(self.backend):
            weights = jax.device_put({k: np.asarray(v, dtype) for k, v in parameters.items()})
            run = functools.partial(self._in_chunks, weights, check)
            integrates = bool(tokens.finite.any()) or not self._transformer.outputs_zero(parameters)
            for first in range(0, len(drawn), size):
                row = np.arange(first, min(first + size, len(drawn))) // draws
                counts = zip(*np.unique(row, return_counts=True), strict=True)
                white = [rngs[i].standard_normal((count, *shape), dtype) for i, count in counts]
                question = values[row], observed[row], np.asarray(wanted, bool)[row]
                drawn[first : first + size] = self._draw(
                    run, *question, np.concatenate(white), integrates
                )
        return self.layout.as_uniform(drawn).reshape(len(values), draws, self.layout.slots)

    def _draw(
        self,
        run: Callable[..., Any],
        values: Array,
        observed: Array,
        wanted: Array,
        white: Array,
        integrates: bool,
    ) -> Array:
        tokens = self._tokens
        state, conditional = run(
            self._compiled_start, _BASE_TOKENS, values, observed, wanted, white
        )

        def velocity(which: Array, state: Array, angle: Array) -> Array:
            if not len(which):
                return state
            theirs = jax.tree.map(lambda part: part[which], conditional)
            return run(self._compiled_velocity, _NETWORK_TOKENS, state, angle, theirs)

        if integrates and self.backend.steps:
            state = integrate_in_steps(velocity, state, self.backend.steps)
        elif integrates:
            scale = np.where(tokens.finite, 1, conditional.sd)
            state = integrate(velocity, state, scale, self.backend.tolerance)
        found = np.zeros_like(values)
        found[:, tokens.slot] = conditional.mean + state
        for classes in np.unique(self.layout.classes[tokens.slot[tokens.finite]]):
            slots = np.unique(tokens.slot[self.layout.classes[tokens.slot] == classes])
            channels = tokens.first_channel[slots, None] + np.arange(classes)
            found[:, slots] = state[:, channels].argmax(-1)
        return found

    def _in_chunks(
        self,
        weights: Parameters,
        check: Callable[[], None],
        function: Any,
        cpu_tokens: int,
        *arrays: Any,
    ) -> Any:
        """`function` of arrays with a row for each draw, always called with the same shapes."""
        count, size, results = len(arrays[0]), self._chunk(cpu_tokens), []
        for first in range(0, count, size):
            check()
            chunk = jax.tree.map(lambda x, i=first: pad_rows(x[i : i + size], size), arrays)
            results.append(jax.tree.map(np.asarray, function(weights, *chunk)))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)

    def _start(
        self,
        parameters: Parameters,
        values: jax.Array,
        observed: jax.Array,
        wanted: jax.Array,
        white: jax.Array,
    ) -> tuple[jax.Array, Conditional]:
        conditional, noise = self._condition(parameters, values, observed, wanted, white[:, 0].T)
        state = jnp.where(self._finite, white[:, -1].T, noise)
        return jax.tree.map(jnp.transpose, (state, conditional))

    def _velocity(
        self, parameters: Parameters, state: jax.Array, angle: jax.Array, conditional: Conditional
    ) -> jax.Array:
        state, conditional = jax.tree.map(jnp.transpose, (state, conditional))
        velocity, log_masses = self._predict(parameters, conditional, state, angle)
        noise_sd = jnp.sin(angle)
        # Labels are decided long before the noise is gone, so their velocity fades to zero.
        rate = (0.5 - 0.5 * jnp.cos(jnp.pi * jnp.minimum(noise_sd / 0.35, 1))) / (noise_sd + 1e-6)
        to_label = rate * (jnp.cos(angle) * state - _ONE_HOT * jnp.exp(log_masses))
        return (conditional.latent * jnp.where(self._finite, to_label, velocity)).T

    def _channels(self, values: Any) -> Any:
        """(channels, rows) from (rows, slots)."""
        picked = values.T[self._tokens.slot]
        one_hot = (picked == self._tokens.label[:, None]).astype(values.dtype)
        return values.__array_namespace__().where(self._finite, one_hot, picked)

    def _base(self, parameters: Parameters, present: jax.Array | None) -> Gaussian:
        base = Gaussian.of(parameters)
        return base if present is None else base.restricted(present[self._tokens.slot])

    def _condition(
        self,
        parameters: Parameters,
        values: jax.Array,
        observed: jax.Array,
        wanted: jax.Array,
        white: jax.Array,
    ) -> tuple[Conditional, jax.Array]:
        """The conditional, and `white` turned into noise of the base's conditional covariance.

        A plate's members that are neither observed nor wanted are left out. Any other slot that is
        not wanted is drawn and thrown away.
        """
        present = jnp.ones(observed.T.shape, bool)
        for members in self._plate_slots:
            present = present.at[members].set((observed | wanted).T[members].any(1, keepdims=True))
        latent = (present & ~observed.T)[self._tokens.slot].astype(values.dtype)
        given = jnp.where(observed.T[self._tokens.slot], self._channels(values), 0)
        presence = present if self._plate_slots else None
        base = self._base(parameters, presence)
        sd = base.conditional_sds(latent)
        solved = jax.vmap(
            lambda innovations: base.solve(base.whiten_transposed(innovations), latent, sd)
        )
        mean, noise = solved(jnp.stack([-base.innovations(given), white]))
        context = jnp.where(observed, values, jnp.nan).T if self._tokens.contexts else None
        return Conditional(latent, given + mean, sd, context, presence), noise

    def _predict(
        self, parameters: Parameters, conditional: Conditional, state: jax.Array, angle: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The velocity of continuous channels, and the log masses of finite ones."""
        latent, mean, sd, context, present = conditional
        base = self._base(parameters, present)
        signal, noise_sd = jnp.cos(angle), jnp.sin(angle)
        likelihood = signal * _ONE_HOT * state / (noise_sd**2 + 1e-3)
        guess = signal * (jnp.exp(self._log_softmax(likelihood)) - mean)
        offset = latent * jnp.where(self._finite, guess, state)
        innovations, whitened = base.innovations(mean), base.whiten(offset)
        scaled = offset / jnp.where(self._finite, 1, sd)
        raw = [
            mean + offset,
            mean,
            scaled,
            innovations,
            innovations + whitened,
            jnp.log(sd),
            latent,
        ]
        features = 3 * jnp.arcsinh(jnp.stack(raw, -1) / 3)
        out = jnp.moveaxis(self._transformer(parameters, features, angle, context, present), -1, 0)

        whitened, scaled = jnp.clip(whitened, -8, 8), jnp.clip(scaled, -8, 8)
        # This is flat near zero, so that noisy updates hardly disturb a base that is right. It is
        # steep further out, where sharp posteriors need large outputs.
        terms = out * (0.15 + jnp.abs(out))
        shift = terms[0] + terms[1] * whitened + terms[2] * innovations
        force = terms[3] + terms[4] * scaled + terms[5] * mean
        # One gate scales both force and precision, so that a channel can turn both off.
        gate = jax.nn.softplus(4 * out[6] - 2)
        velocity = base.solve(
            base.whiten_transposed(shift) + 2 * gate * force / sd,
            latent,
            sd,
            noise_sd * gate / sd**2,
        )
        prior = jnp.log(jnp.clip(mean, 0.05, 1))
        return velocity, self._log_softmax(4 * out[7] + prior + likelihood)

    def _log_softmax(self, logits: jax.Array) -> jax.Array:
        """Over the channels of each slot."""
        slot, slots = self._tokens.slot, self.layout.slots
        if not self._finite.any():
            return jnp.zeros_like(logits)
        logits = logits - jax.ops.segment_max(jax.lax.stop_gradient(logits), slot, slots)[slot]
        return logits - jnp.log(jax.ops.segment_sum(jnp.exp(logits), slot, slots)[slot])
