"""The diffusion: from the Gaussian base's posterior to the true one.

With `r` the data less the base's conditional mean, the state at angle `a` is
`cos(a) r + sin(a) noise`, where the noise has the base's conditional covariance. The network
predicts the state's velocity, which is zero wherever the base is right. It outputs a force and a
precision for each channel. A linear solve with the base's precision turns these into a velocity, so
a local output reaches as far as the model's correlations do.
Finite slots diffuse as one-hot vectors under white noise, and the network predicts their labels.

The transformer reads each row's observed values once, and a narrow denoiser runs for each state.
With a `denoiser_width` of zero the transformer runs for each state instead.
"""

import functools
import itertools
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
from foerster_async.networks.devices import on_cpu, placed
from foerster_async.networks.diffusion import GSDM
from foerster_async.networks.diffusion.chunks import compiled_for_rows, grouped, in_chunks, rows_of
from foerster_async.networks.diffusion.denoiser import Denoiser
from foerster_async.networks.diffusion.gaussian import STORED, Gaussian
from foerster_async.networks.diffusion.regression import Regressions
from foerster_async.networks.diffusion.sampler import (
    PURE_NOISE,
    Velocity,
    integrate,
    integrate_in_steps,
    integrate_with_pilot,
)
from foerster_async.networks.diffusion.tokens import Tokens
from foerster_async.networks.diffusion.transformer import Transformer

_DATA_FEATURES, _STATE_FEATURES, _INPUTS, _OUTPUTS = 4, 4, 7, 8
"""For each channel: the features of the encoder, of the denoiser and of a transformer that denoises
by itself, and the outputs."""
_TRAINED_GROUP, _DRAWN_GROUP = 4, 16
"""The noisy states that share one encoding of their row, in training and in a draw."""
_ONE_HOT = 1.5
"""The height of a one-hot vector, which makes labels settle at middling noise."""
_LARGEST_VALUE = 1e4
_NETWORK_TOKENS, _DENOISER_TOKENS, _BASE_TOKENS, _ACCELERATOR_TOKENS = 2**11, 2**12, 2**15, 2**18
"""Tokens in one call of the transformer, the denoiser or the base, sized to a CPU's cache; and of
any on an accelerator."""
_TRAINED_TOKENS = 1100
"""Tokens in one of a batch's `Hyperparameters.parts`, at the default width and depth."""


class Conditional(NamedTuple):
    """What the base makes of the observed values, as (channels, rows). `context` and `present` are
    (slots, rows), and None in a task without embeddings or without plates. `encoding` is the
    transformer's for a denoiser, (tokens, rows, width)."""

    latent: jax.Array
    mean: jax.Array
    sd: jax.Array
    context: jax.Array | None
    present: jax.Array | None
    encoding: jax.Array | None = None

    def repeated(self, times: int) -> "Conditional":
        """For so many states of each row. The encoding is large, and stays shared."""
        each = jax.tree.map(lambda x: jnp.repeat(x, times, 1), self[:-1])
        return Conditional._make([*each, self.encoding])


class Diffusion(Network):
    backend: GSDM

    def __init__(self, backend: GSDM, layout: Layout) -> None:
        self.backend, self.layout = backend.sized(layout, None), layout
        width, layers = self.backend.width or 0, self.backend.layers or 0
        far = backend.attention != "masked"
        self._tokens = tokens = Tokens(layout)
        self._regressions = Regressions(tokens, along_graph=far)
        self._denoiser, ends = None, (_INPUTS, _OUTPUTS)
        if narrow := self.backend.denoiser_width:
            self._denoiser = Denoiser(tokens, narrow, far, _STATE_FEATURES, width, _OUTPUTS)
            ends = _DATA_FEATURES, 0
        self._transformer = Transformer(tokens, width, layers, far, *ends, backend.heads)
        self._parts = [part for part in (self._transformer, self._denoiser) if part]
        self._finite = tokens.finite[:, None]
        self._plate_slots = [plate.slots for plate in layout.plates]
        firsts = [slot for members in self._plate_slots for slot in members[:, 0]]
        self._first_of_member = np.isin(np.arange(layout.slots), firsts)
        self._tokens_per_row = max(len(tokens.all), len(tokens.slot) // 4)
        self._compiled_condition = compiled_for_rows(self._condition)
        self._compiled_encode = compiled_for_rows(self._encode)
        self._compiled_start = compiled_for_rows(self._start)
        self._compiled_velocity = compiled_for_rows(self._velocity)

    def _chunk(self, cpu_tokens: int) -> int:
        """Draws in one call: about `cpu_tokens` on a CPU, or what keeps an accelerator busy."""
        tokens, most = (cpu_tokens, 512) if on_cpu(self.backend) else (_ACCELERATOR_TOKENS, 1024)
        return int(np.clip(tokens // self._tokens_per_row, 2, most))

    def hyperparameters(self, rows: int | None) -> Hyperparameters:
        batch = int(
            np.clip(max(2048 / self._tokens_per_row, 256 / self._tokens_per_row**0.5), 2, 384)
        )
        size = (self.backend.width or 32) / 32 * (self.backend.layers or 4) / 4
        size += (self.backend.denoiser_width or 0) / 24
        parts = min(math.ceil(batch * self._tokens_per_row * size / _TRAINED_TOKENS), batch)
        rate = 0.005 * min(1, 32 / (self.backend.width or 32)) ** 0.5
        sound = self.backend.attention != "masked" and not self._finite.any()
        updates = 1800 if rows else 2500
        if self._denoiser:  # each row gives it several states
            updates = 2 * updates // 3
        # The encoder sees rows without noise, so over many epochs it would learn them by heart.
        decay = 0.2 if self._denoiser and rows and updates * batch > 4 * rows else 0.01
        return Hyperparameters(
            batch // parts * parts, rate, updates, decay, parts=parts, untrained_may_be_exact=sound
        )

    def shapes(self) -> Shapes:
        channels, order = len(self._tokens.slot), self._regressions.order
        trained = {name: shape for part in self._parts for name, shape in part.shapes.items()}
        return trained | {
            FIXED + name: (channels, order) if name in ("regressors", "slopes") else (channels,)
            for name in STORED
        }

    def initialize(self, rng: np.random.Generator, values: Array) -> Parameters:
        dtype = self.backend.dtype
        base = self._regressions.fit(self._channels(self.layout.as_normal(values.astype(float))))
        fixed = {FIXED + name: value.astype(dtype) for name, value in base.items()}
        trained = {n: p for part in self._parts for n, p in part.initialize(rng, dtype).items()}
        return trained | fixed

    def batches(self, mix: Sequence[MaskedRows], rng: np.random.Generator) -> tuple[Array, Array]:
        return self.layout.as_normal(mix[0].values), mix[0].observed

    def loss(self, parameters: Parameters, batch: Sequence[jax.Array], key: jax.Array) -> jax.Array:
        values, observed = batch
        group = _TRAINED_GROUP if self._denoiser else 1
        data = jnp.repeat(self._channels(values), group, 1)
        rows, draws = len(values), group * len(values)
        normals = jax.random.normal(key, (2 * len(data) + 1, draws), values.dtype)
        # The angles are evenly spread over the batch, and over each row's group.
        rank = np.arange(draws).reshape(group, rows).T.ravel()
        share = (jax.scipy.special.ndtr(normals[0, 0]) + rank) / draws
        angle = PURE_NOISE * share.astype(values.dtype) ** 1.25
        signal, noise_sd = jnp.cos(angle), jnp.sin(angle)
        white = normals[1:].reshape(2, *data.shape)
        # Queries seldom want a plate's unobserved members, so only 15% of rows ask for any.
        chances = jax.random.uniform(jax.random.fold_in(key, 1), (rows, self.layout.slots + 1))
        asked = (chances[:, 1:] < 2 * chances[:, :1] - 1.7) & self._first_of_member
        conditional = self._condition(parameters, values.T, observed.T, asked.T)
        if self._denoiser:
            encoding = self._encode(parameters, conditional)
            conditional = conditional._replace(encoding=encoding).repeated(group)
        noise = self._noise(parameters, conditional, white[0])
        offset = conditional.latent * (data - conditional.mean)
        state = jnp.where(
            self._finite,
            signal * _ONE_HOT * data + noise_sd * white[1],
            signal * offset + noise_sd * noise,
        )
        velocity, log_masses = self._predict(parameters, conditional, state, angle, training=True)
        miss = velocity - (signal * noise - noise_sd * offset)
        squares = (
            self._base(parameters, conditional.present).whiten(miss) ** 2
            + (miss / conditional.sd) ** 2
        )
        total = (0.5 * squares - 4 * self._finite * conditional.latent * data * log_masses).sum(0)
        total /= jnp.sqrt(jnp.maximum(conditional.latent.sum(0), 1) * len(data))
        return total.reshape(rows, group).mean(1)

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
        dtype, tokens = np.dtype(self.backend.dtype), self._tokens
        observed = np.asarray(observed, bool)
        given = self.layout.as_normal(np.where(observed, values, 0))
        values = np.clip(given, -_LARGEST_VALUE, _LARGEST_VALUE).astype(dtype)
        drawn = np.empty((len(values), draws, self.layout.slots), dtype)
        shape = (1 + tokens.finite.any(), len(tokens.slot))
        # A row is cut at the same draws whatever rows come with it, since each piece has a pilot.
        piece = 16 * self._chunk(_BASE_TOKENS)
        together = max(piece // 4 // max(draws, 1), 1)
        corners = itertools.product(range(0, len(values), together), range(0, draws, piece))
        with placed(self.backend):
            weights = jax.device_put({k: np.asarray(v, dtype) for k, v in parameters.items()})
            run = functools.partial(in_chunks, weights, check)
            integrates = bool(tokens.finite.any()) or not self._parts[-1].outputs_zero(parameters)
            for top, first in corners:
                rows, count = slice(top, top + together), min(piece, draws - first)
                white = np.stack([r.standard_normal((count, *shape), dtype) for r in rngs[rows]])
                question = values[rows], observed[rows], np.asarray(wanted, bool)[rows]
                drawn[rows, first : first + piece] = self._draw(run, question, white, integrates)
        flat = drawn.reshape(-1, self.layout.slots)
        return self.layout.as_uniform(flat).reshape(drawn.shape)

    def _draw(
        self, run: Callable[..., Any], question: Sequence[Array], white: Array, integrates: bool
    ) -> Array:
        """(rows, draws, slots). `white` has the same first two axes."""
        tokens, (rows, draws) = self._tokens, white.shape[:2]
        row, white = np.repeat(np.arange(rows), draws), white.reshape(-1, *white.shape[2:])
        conditional = run(self._compiled_condition, self._chunk(_NETWORK_TOKENS), *question)
        each = rows_of(conditional, row)
        state = run(self._compiled_start, self._chunk(_BASE_TOKENS), each, white)
        if integrates:
            velocity, tolerance = self._field(run, conditional, row), self.backend.tolerance
            scale = np.where(tokens.finite, 1, each.sd)
            if steps := self.backend.steps:
                state = integrate_in_steps(velocity, state, steps)
            elif self.backend.pilot and not tokens.finite.any():  # it would miss rare labels
                state = integrate_with_pilot(velocity, state, scale, tolerance, rows)
            else:
                state = integrate(velocity, state, scale, tolerance)
        found = np.zeros((len(row), self.layout.slots), state.dtype)
        found[:, tokens.slot] = each.mean + state
        for classes in np.unique(self.layout.classes[tokens.slot[tokens.finite]]):
            slots = np.unique(tokens.slot[self.layout.classes[tokens.slot] == classes])
            channels = tokens.first_channel[slots, None] + np.arange(classes)
            found[:, slots] = state[:, channels].argmax(-1)
        return found.reshape(rows, draws, -1)

    def _field(self, run: Callable[..., Any], conditional: Conditional, row: Array) -> Velocity:
        """The velocity of draws, each of which belongs to one `row` of the conditional."""
        group, size = 1, self._chunk(_NETWORK_TOKENS)
        if self._denoiser:
            encoding = run(self._compiled_encode, self._chunk(_NETWORK_TOKENS // 4), conditional)
            conditional = conditional._replace(encoding=encoding)
            group = min(_DRAWN_GROUP, self._chunk(_BASE_TOKENS))
            size = max(self._chunk(_DENOISER_TOKENS) // group, 1)

        def velocity(which: Array, state: Array, angle: Array) -> Array:
            if not len(which):
                return state
            members, place = grouped(row[which], group)
            theirs = rows_of(conditional, row[which[members[:, 0]]])
            found = run(self._compiled_velocity, size, theirs, state[members], angle[members])
            return found.reshape(-1, state.shape[1])[place]

        return velocity

    def _start(self, parameters: Parameters, given: Conditional, white: jax.Array) -> jax.Array:
        return jnp.where(self._finite, white[-1].T, self._noise(parameters, given, white[0].T))

    def _velocity(
        self, parameters: Parameters, conditional: Conditional, state: jax.Array, angle: jax.Array
    ) -> jax.Array:
        """`state` and the result are (group, rows, channels), and `angle` is (group, rows)."""
        group, rows, _ = state.shape
        state, angle = state.T.reshape(-1, rows * group), angle.T.ravel()
        conditional = conditional.repeated(group)
        velocity, log_masses = self._predict(parameters, conditional, state, angle)
        noise_sd = jnp.sin(angle)
        # Labels are decided long before the noise is gone, so their velocity fades to zero.
        rate = (0.5 - 0.5 * jnp.cos(jnp.pi * jnp.minimum(noise_sd / 0.35, 1))) / (noise_sd + 1e-6)
        to_label = rate * (jnp.cos(angle) * state - _ONE_HOT * jnp.exp(log_masses))
        velocity = conditional.latent * jnp.where(self._finite, to_label, velocity)
        return velocity.reshape(-1, rows, group).T

    def _channels(self, values: Any) -> Any:
        """(channels, rows) from (rows, slots)."""
        picked = values.T[self._tokens.slot]
        one_hot = (picked == self._tokens.label[:, None]).astype(values.dtype)
        return values.__array_namespace__().where(self._finite, one_hot, picked)

    def _base(self, parameters: Parameters, present: jax.Array | None) -> Gaussian:
        base = Gaussian.of(parameters)
        return base if present is None else base.restricted(present[self._tokens.slot])

    def _condition(
        self, parameters: Parameters, values: jax.Array, observed: jax.Array, wanted: jax.Array
    ) -> Conditional:
        """From arrays of (slots, rows).

        A plate's members that are neither observed nor wanted are left out. Any other slot that is
        not wanted is drawn and thrown away.
        """
        present = jnp.ones(observed.shape, bool)
        for members in self._plate_slots:
            present = present.at[members].set((observed | wanted)[members].any(1, keepdims=True))
        latent = (present & ~observed)[self._tokens.slot].astype(values.dtype)
        given = jnp.where(observed[self._tokens.slot], self._channels(values.T), 0)
        presence = present if self._plate_slots else None
        base = self._base(parameters, presence)
        sd = base.conditional_sds(latent)
        mean = given + base.solve(base.whiten_transposed(-base.innovations(given)), latent, sd)
        context = jnp.where(observed, values, jnp.nan) if self._tokens.contexts else None
        return Conditional(latent, mean, sd, context, presence)

    def _noise(self, parameters: Parameters, given: Conditional, white: jax.Array) -> jax.Array:
        """`white` turned into noise of the base's conditional covariance."""
        base = self._base(parameters, given.present)
        return base.solve(base.whiten_transposed(white), given.latent, given.sd)

    def _encode(self, parameters: Parameters, conditional: Conditional) -> jax.Array:
        latent, mean, sd, context, present, _ = conditional
        innovations = self._base(parameters, present).innovations(mean)
        features = _features(mean, innovations, jnp.log(sd), latent)
        return self._transformer(parameters, features, None, context, present)

    def _predict(
        self,
        parameters: Parameters,
        conditional: Conditional,
        state: jax.Array,
        angle: jax.Array,
        training: bool = False,
    ) -> tuple[jax.Array, jax.Array]:
        """The velocity of continuous channels, and the log masses of finite ones."""
        latent, mean, sd, context, present, encoding = conditional
        base = self._base(parameters, present)
        signal, noise_sd = jnp.cos(angle), jnp.sin(angle)
        likelihood = signal * _ONE_HOT * state / (noise_sd**2 + 1e-3)
        guess = signal * (jnp.exp(self._log_softmax(likelihood)) - mean)
        offset = latent * jnp.where(self._finite, guess, state)
        innovations, whitened = base.innovations(mean), base.whiten(offset)
        scaled = offset / jnp.where(self._finite, 1, sd)
        value, residual = mean + offset, innovations + whitened
        if self._denoiser and encoding is not None:
            pull = base.whiten_transposed(whitened) * sd
            raw = jnp.stack([value, scaled, residual, pull], -1)
            features = raw * jax.lax.rsqrt(1 + jnp.abs(raw) / 6)  # cheaper than an arcsinh
            out = self._denoiser(parameters, features, angle, encoding, latent, training)
        else:
            features = _features(value, mean, scaled, innovations, residual, jnp.log(sd), latent)
            out = self._transformer(parameters, features, angle, context, present)
        out = jnp.moveaxis(out, -1, 0)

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


def _features(*columns: jax.Array) -> jax.Array:
    """Stacked, with large values drawn in."""
    return 3 * jnp.arcsinh(jnp.stack(columns, -1) / 3)
