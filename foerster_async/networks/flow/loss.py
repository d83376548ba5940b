"""The training loss: the negative log density of a few unobserved slots, all at once.

Each update asks for the targets, or an even sample of them if they are many, and for a few of the
free slots. So its cost hardly grows with the size of the data, and goes where users look.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from foerster_async.data.layout import FREE, TARGET
from foerster_async.networks.contract import Parameters
from foerster_async.networks.flow import box
from foerster_async.networks.flow.arrays import product
from foerster_async.networks.flow.decoder import TRACES, Decoder, tame, traces_of
from foerster_async.networks.flow.encoder import Encoded, Encoder
from foerster_async.networks.flow.law import Law
from foerster_async.networks.flow.structure import Structure

_MOST_TARGETS = 12
_FREE_BESIDE_TARGETS, _FREE_ALONE = 1, 8
_SKIPS_BESIDE_TARGETS, _SKIPS_ALONE, _TARGET_SKIPS = 0.08, 0.55, 0.04
"""Shares of rows that leave out half the slots, or all the targets, to teach the marginals."""
_FRAME_WEIGHT = 0.1
_FEW_COLUMNS = 32


def loss(
    encoder: Encoder, decoder: Decoder, parameters: Parameters, values: Any, observed: Any, key: Any
) -> Any:
    structure, rows = encoder.structure, len(values)
    values, observed = values.T[structure.slot], observed.T[structure.slot]
    values = box.from_probits(values, structure.boxed)
    noise = jax.random.uniform(key, (2 * rows + len(values) + 1,), values.dtype)
    mode, offset, per_place, start = jnp.split(noise, [rows, 2 * rows, len(noise) - 1])
    unknown = ~observed & structure.drawable[:, None]
    skips = _SKIPS_BESIDE_TARGETS if TARGET in structure.role else _SKIPS_ALONE
    skipped = (per_place[:, None] + offset) % 1 < jnp.where(mode < skips, 0.5, 0)
    skipped |= (structure.role == TARGET)[:, None] & (mode > 1 - _TARGET_SKIPS)
    seen, drawn = (
        flags[structure.column_place].astype(values.dtype)
        for flags in (observed, unknown & ~skipped)
    )
    x = structure.columns(values)
    encoded = encoder(parameters, x * seen, seen)
    asked = _asked(structure, start)
    if not len(asked):
        return jnp.zeros(rows, values.dtype)
    logs, frame_misfit = _log_probs(decoder, parameters, encoded, asked, values, (x, seen, drawn))
    # Steers the frame towards the mean and sd, without changing the value of the loss.
    steering = _FRAME_WEIGHT * (frame_misfit - jax.lax.stop_gradient(frame_misfit))
    return steering - jnp.where(unknown[asked], logs, 0).sum(0)


def _asked(structure: Structure, start: Any) -> Any:
    targets, free = structure.teachable(TARGET), structure.teachable(FREE)
    beside = _FREE_BESIDE_TARGETS if len(targets) else _FREE_ALONE
    chosen: list[Any] = []
    for places, most in ((targets, _MOST_TARGETS), (free, beside)):
        if len(places) > most:
            picks = (np.arange(most) + start) * (len(places) / most)
            chosen.append(jnp.take(places, picks.astype(int), mode="clip"))
        else:
            chosen.append(places)
    return jnp.concatenate(chosen)


def _log_probs(
    decoder: Decoder,
    parameters: Parameters,
    encoded: Encoded,
    asked: Any,
    values: Any,
    columns: tuple[Any, Any, Any],
) -> tuple[Any, Any]:
    """(asked, rows) log densities, each given what is drawn before it; and the frame's misfit."""
    structure, (x, seen, drawn) = decoder.structure, columns
    plain = structure.drawn_end
    column, kinds, classes = (
        jnp.asarray(table)[asked]
        for table in (structure.first_column, structure.kind, structure.classes)
    )
    framed = len(encoded.centre)
    pick = (np.arange(framed) == column[:, None]).astype(x.dtype)
    centre, log_scale = pick @ encoded.centre, pick @ encoded.log_scale
    inputs = decoder.prompt(parameters, encoded.summary, kinds, centre)

    continuous = structure.column_label[:framed, None] < 0
    z = (x[:framed] - encoded.centre) * jnp.exp(-encoded.log_scale)
    misfit = continuous * (1 - seen[:framed]) * (encoded.log_scale + jnp.sqrt(1 + 2 * z * z))
    residual = jnp.where(continuous, tame(z), 0) * drawn[:framed]
    shift = 0
    if plain:
        earlier = (np.arange(plain)[:, None] < column).astype(x.dtype)
        traces = traces_of(drawn[:plain], (x * drawn)[:plain], residual[:plain])
        inputs += _history(structure, parameters["traces"], traces, earlier)
        coupled = decoder.coupled
        coupling = parameters["coupling"][jnp.minimum(column, coupled)] * earlier[:coupled].T
        shift = (coupling * (column < coupled)[:, None]) @ residual[:coupled]

    def traces_at(columns: Any, before: Any) -> Any:
        known = (seen[columns] + drawn[columns] * before) * (columns >= 0)[..., None]
        residuals = jnp.zeros_like(known)
        if framed:
            inside = ((columns >= 0) & (columns < framed))[..., None]
            residuals = residual[columns.clip(0, framed - 1)] * (before & inside)
        return traces_of(known, x[columns] * known, residuals)

    if structure.neighbours.size:
        near = jnp.asarray(structure.neighbours)[asked].T
        inputs += decoder.nearby(parameters, traces_at(near, (near < column)[..., None]))
    for index, group in enumerate(structure.groups):
        own = group.columns[: group.span].T
        active = drawn[own].max(0)
        features = decoder.member(parameters, index, traces_at(own, True)) * active
        finished = (own[-1] < column[:, None]).astype(x.dtype)
        total = jnp.einsum("qm,fmr->fqr", finished, features)
        inputs += decoder.members(parameters, index, total, finished @ active)

    law = Law(decoder.outputs(parameters, inputs, kinds), decoder.components)

    def standard(value: Any) -> Any:
        return (value - centre) * jnp.exp(-log_scale) - shift

    walls = None
    if structure.draws_boxed:
        boxed = jnp.asarray(structure.boxed)[asked, None]
        walls = [jnp.where(boxed, standard(side * box.EDGE), side * 1e4) for side in (-1, 1)]
    logs = law.log_density(standard(values[asked]), walls) - log_scale
    if decoder.labels:
        logs = jnp.where(classes[:, None] > 0, law.log_mass(values[asked], classes[:, None]), logs)
    role = structure.column_role[:framed]
    weight = (role == TARGET) + (role == FREE) / max(np.sum(role == FREE), 1)
    return logs, weight.astype(x.dtype) @ misfit


def _history(structure: Structure, table: Any, traces: Any, earlier: Any) -> Any:
    """(features, asked, rows): the sum of the terms of the earlier plain columns."""
    # Plain targets come first, so in a large task they need only a corner of the table.
    corner = structure.target_end if len(traces) > _FEW_COLUMNS and not structure.groups else 0
    cut = min(int((structure.role == TARGET).sum()), _MOST_TARGETS) if corner else 0
    terms = []
    for end, queries in ((corner, earlier[:, :cut]), (len(traces), earlier[:, cut:])):
        if queries.size and end > structure.untied_end:
            shares = (structure.line == np.arange(len(table))[:, None]) * structure.line_share
            operands = shares.astype(table.dtype), queries, table, traces
            terms.append(jnp.einsum("lc,cq,ltf,ctr->fqr", *operands))
        elif queries.size:
            masked = table[:end, ..., None] * queries[:end, None, None]
            term = product(masked.reshape(TRACES * end, -1), traces[:end].reshape(TRACES * end, -1))
            terms.append(term.reshape(table.shape[-1], queries.shape[1], -1))
    return jnp.concatenate(terms, 1)
