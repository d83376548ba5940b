"""Training on a bank leaves some of the decoder's inner units unused. Draws need not run them."""

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.networks.contract import Parameters

_UNUSED = 3e-5
"""For the product of the largest weights of a unit's switch and signal. Used ones have 0.1."""
_GATED = ("prompt/w", "kind/gain", "kind/bias", "traces", "neighbours/w", "members")
"""Those whose last axis is the switches of all units, and then their signals."""


def used_first(parameters: Parameters) -> Parameters:
    """The same decoder, in which the unused inner units come last and have weights of zero."""
    switch, signal = (
        np.maximum(np.abs(parameters[f"{name}/w"]).max(-2), np.abs(parameters[f"{name}/b"]))
        for name in ("inner/on", "inner/of")
    )
    unused = switch * signal < _UNUSED
    order = np.argsort(unused, -1, kind="stable")
    both = np.concatenate([order, order + order.shape[-1]], -1)

    def arranged(name: str, array: Array) -> Array:
        if name.startswith(_GATED):
            return _reordered(array, both)
        if name.startswith("inner/"):
            array = _reordered(np.where(_along(array, unused), 0, array), order)
        if name.startswith(("inner/", "head/")) and name.endswith("/w"):
            return _reordered(array.mT, order).mT
        return array

    return {name: arranged(name, array) for name, array in parameters.items()}


def used_units(parameters: Parameters) -> int:
    """How many inner units there are, up to the last that some flow uses."""
    bias = parameters["inner/of/b"]
    used = (parameters["inner/of/w"].any(-2) | (bias != 0)).nonzero()[-1]
    return max(used.tolist(), default=-1) + 1


def _along(array: Array, units: Array) -> Array:
    """(units,), or (flows, units), shaped to go with the last axis of `array`."""
    return units.reshape(*units.shape[:-1], *[1] * (array.ndim - units.ndim), -1)


def _reordered(array: Array, order: Array) -> Array:
    return np.take_along_axis(array, _along(array, order), -1)
