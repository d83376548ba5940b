"""The two uses of a walk: from noise to draws, and from given values to their density."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.networks.flow.structure import FARTHEST
from foerster_async.networks.flow.surroundings import EVERY_ROW
from foerster_async.networks.flow.walk import Walk

_BUFFER = 512
"""NumPy copies shorter rows than its buffer before it broadcasts, at twice the cost."""


@np.errstate()  # the scope of the buffer size
def sample(
    walk: Walk,
    asked: Array,
    count: int,
    rngs: Sequence[np.random.Generator],
    check: Callable[[], None],
) -> Array:
    """(the walk's places, rows, count), zero where not `asked`, which is (those places, rows)."""
    structure, flows, (places, rows) = walk.structure, walk.flows, asked.shape
    share = math.ceil(count / flows)
    np.setbufsize(_BUFFER)
    found = np.zeros((places, flows * rows, share), walk.dtype)
    noises = zip(*_noise(walk, asked, share, rngs), strict=True)
    for step, noise in zip(walk.steps(share, check), noises, strict=True):
        turn, place, chosen, room, centre, scale, shift, walls = step
        uniform, normal, second = noise if chosen is EVERY_ROW else (n[chosen] for n in noise)
        if classes := structure.classes.item(place):
            found[turn, chosen] = code = room.draw_label(uniform, classes)
            walk.settle_label(step, code)
            continue
        standard = room.draw(uniform, normal, second, walls)
        if shift is not None:
            standard += shift
        found[turn, chosen] = room.set_value(standard, centre, scale)
        walk.settle(step, standard)
    if flows == 1:
        return found
    # Shuffled, so that any part of the draws is fair.
    flow, draw = np.divmod([rng.permutation(flows * share)[:count] for rng in rngs], share)
    order = (flow * rows + np.arange(rows)[:, None]) * share + draw
    return found.reshape(places, -1).take(order, 1)


def log_densities(walk: Walk, points: Array) -> Array:
    """(rows, draws) from (the walk's places, rows, draws), in float64."""
    total = np.zeros(points.shape[1:])
    for step in walk.steps(points.shape[2], lambda: None):
        value, room = points[step.turn, step.rows], step.room
        if classes := walk.structure.classes[step.place]:
            total[step.rows] += room.law.log_mass(value, classes)
            walk.settle_label(step, value)
            continue
        z = (value - step.centre) / step.scale - (0 if step.shift is None else step.shift)
        density = room.law.log_density(z.clip(-1e100, 1e100), step.walls)
        total[step.rows] += density - np.log(step.scale)
        room.value[:] = value.clip(-FARTHEST, FARTHEST)
        walk.settle(step, (room.value - step.centre) / step.scale)
    return total


def _noise(
    walk: Walk, asked: Array, draws: int, rngs: Sequence[np.random.Generator]
) -> tuple[Array, Array, Array]:
    """Uniforms, normals and second uniforms, each (places, flows * rows, draws).

    A row's noise depends on its own question alone, whatever shares the call.
    """
    (places, rows), dtype = asked.shape, walk.dtype
    noise = np.empty((rows, 2 + walk.structure.draws_boxed, places, walk.flows, draws), dtype)
    for own, rng, count in zip(noise, rngs, asked.sum(0).tolist(), strict=True):
        rng.random(dtype=dtype, out=own[0, :count])
        rng.standard_normal(dtype=dtype, out=own[1, :count])
        if len(own) > 2:
            rng.random(dtype=dtype, out=own[2, :count])
    if not asked.all():
        turns = asked.cumsum(0).T - 1
        noise = noise[np.arange(rows)[:, None], :, turns].swapaxes(1, 2)
    kinds = noise.transpose(1, 2, 3, 0, 4).reshape(-1, places, walk.flows * rows, draws)
    return kinds[0], kinds[1], kinds[-1]
