"""The training loss: the negative log density of a few wanted slots, all at once.

Each update asks for a member's targets, or an even sample of them if they are many, and for a few
of its free slots. So its cost hardly grows with the size of the data, and goes where users look.
"""

import math
from typing import Any

import jax
import numpy as np

from foerster_async.networks.arrays import Tensor, join, log_sum_exp, namespace, present
from foerster_async.networks.contract import Parameters
from foerster_async.networks.flow.batches import Asked, Batch
from foerster_async.networks.flow.decoder import LEADING, Decoder, Inherited, bounds_of
from foerster_async.networks.flow.encoder import Encoded, Encoder
from foerster_async.networks.flow.sizes import Quota

_AUXILIARY_WEIGHT = 0.1
"""The weight of the auxiliary loss that pulls the location and scale towards the mean and sd."""


def loss(
    encoder: Encoder,
    decoders: dict[int, Decoder],
    quotas: list[Quota],
    parameters: Parameters,
    batch: Batch,
    key: jax.Array,
) -> Tensor:
    """The loss of each row."""
    xp = namespace(batch.embeddings)
    rows, offset = batch.embeddings.shape[-1], jax.random.uniform(key, (), batch.embeddings.dtype)
    outer: dict[int | None, Inherited | None] = {None: None}
    each = xp.zeros((1, rows), offset.dtype)
    for number, encoded in encoder(parameters, batch).items():
        decoder, asked = decoders[number], batch.asked[number]
        assert asked is not None
        before = outer[decoder.level.parent]
        losses, outer[number] = _level(
            decoder, quotas[number], parameters, encoded, asked, before, offset
        )
        each += losses.reshape(len(losses), -1, rows).sum(1) * quotas[number].weight
    return ensemble_loss(each)


def ensemble_loss(each: Tensor) -> Tensor:
    """From (ensemble, rows). It is the mixture's, while each flow follows its own gradient."""
    if len(each) == 1:
        return each[0]
    still = jax.lax.stop_gradient(each)
    return math.log(len(each)) - log_sum_exp(-still, 0) + (each - still).sum(0)


def _level(
    decoder: Decoder,
    quota: Quota,
    parameters: Parameters,
    encoded: Encoded,
    asked: Asked,
    outer: Inherited | None,
    offset: Any,
) -> tuple[Tensor, Inherited]:
    """The asked members' losses, and what the plates inside inherit."""
    level, one_hot, (summary, location, log_scale, *_) = decoder.level, decoder.one_hot, encoded
    xp = namespace(summary)
    values, wanted = present(asked.values[None])
    residual = decoder.residual(values, location, log_scale) * wanted
    terms = [*reversed(present(one_hot(asked.values[None]))), residual[:, one_hot.slot]]

    history = xp.zeros((len(summary), decoder.inputs, summary.shape[-1]), summary.dtype)
    inherited = outside = residual[:, :0]
    above = values[:, :0]
    if outer is not None:
        each = summary.shape[-1] // outer.history.shape[-1]
        history = xp.tile(decoder.inherit(parameters, outer.history), each)
        inherited = outside = xp.tile(outer.residuals, each)
        above = xp.tile(outer.targets, each)
    if asked.lagged is not None and asked.moments is not None:
        lagged = [present(one_hot(lag[None])) for lag in asked.lagged]
        moments = asked.moments[:1], asked.moments[1:2], asked.moments[2:]
        more, near = decoder.from_earlier_members(parameters, location, log_scale, lagged, moments)
        history, outside = history + more, join([outside, near])
    targets = decoder.targets_with(asked.values[None], above)
    passed_on = Inherited(history, join([residual, inherited])[:, :LEADING], targets)
    if not level.drawable:
        return xp.zeros_like(summary[:, 0]), passed_on
    if level.children:
        after = history + decoder.history(parameters, slice(None), terms)
        passed_on = passed_on._replace(history=after)

    # Targets come first, so their history needs only their own columns.
    runs = [(0, level.targets, quota.targets), (level.targets, level.drawable, quota.free)]
    picks = [(_spaced(start, stop, most, offset), stop) for start, stop, most in runs]
    slots, own = xp.concatenate([some for some, _ in picks]), []
    for some, stop in picks:
        if len(some):
            columns = slice(one_hot.first[stop])
            mask = (one_hot.slot[columns, None] < some).astype(summary.dtype)
            own.append(decoder.history(parameters, columns, [t[:, columns] for t in terms], mask))
    prompt = decoder.prompt(parameters, encoded, slots)
    inputs = prompt.inputs + xp.concatenate(own, 2) + history[:, :, None]
    head = decoder.step(parameters, inputs, prompt.bias)

    value, centre, scale = values[:, slots], prompt.location[:, 0], xp.exp(prompt.log_scale[:, 0])
    leading = residual[:, :LEADING, None]
    leading *= (np.arange(leading.shape[1])[:, None] < slots)[..., None]
    centre += scale * (prompt.slopes * join([outside[:, :, None], leading])).sum(1)
    if decoder.coupling.slots:
        deviations = (residual * xp.exp(log_scale))[:, : decoder.coupling.slots]
        earlier_drawn = (xp.cumsum(1 - wanted, 1) == 0)[:, slots]
        slopes, weight, factor = decoder.coupling(parameters, slots, encoded.gaps, earlier_drawn)
        centre, scale = centre + weight * (slopes @ deviations), scale * factor
    centre, scale = decoder.shrunk(parameters, slots, inputs, above, centre, scale)
    bounds = None
    if level.uniform[: level.drawable].any():
        uniform, (low, high) = xp.asarray(level.uniform)[slots, None], bounds_of(centre, scale)
        bounds = xp.where(uniform, low, -1e4), xp.where(uniform, high, 1e4)
    logs = head.log_density((value - centre) / scale, bounds) - xp.log(scale)
    if one_hot.has_labels:
        classes = xp.asarray(decoder.classes)[slots, None]
        logs = xp.where(classes > 0, head.log_mass(value, classes), logs)
    weights = xp.where(slots < level.targets, 1, quota.free_weight)[:, None]
    losses = -xp.where(wanted[:, slots] > 0, weights * logs, 0).sum(1)

    # The mixture could make up for any location and scale. This steers them towards the mean and
    # the sd, without changing the value of the loss.
    standard = (values - location) * xp.exp(-log_scale)
    misfit = wanted * (log_scale + xp.sqrt(1 + 2 * standard**2))
    free = quota.free_weight / max(level.drawable - level.targets, 1)
    share = (decoder.classes == 0) * np.where(np.arange(level.drawable) < level.targets, 1, free)
    steering = _AUXILIARY_WEIGHT * (share.astype(summary.dtype) @ misfit)
    return losses + steering - jax.lax.stop_gradient(steering), passed_on


def _spaced(start: int, stop: int, most: int, offset: Any) -> Tensor:
    """All slots from `start` to `stop`, or the `most` of them at even steps."""
    if stop - start <= most:
        return np.arange(start, stop, dtype=np.int32)
    steps = (np.arange(most) + offset) * ((stop - start) / most)
    return namespace(steps).minimum(start + steps.astype(np.int32), stop - 1)
