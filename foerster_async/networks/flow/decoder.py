"""The law of one slot, given the encoder's summary and the slots drawn before it.

All slots share one small network. Its input is a sum: a *prompt* from the summary, a term for each
earlier plain slot, one for the slot's neighbours, and one for the mean of the earlier members of
each group. Sums can be updated as drawing goes on, so a draw costs time linear in its slots. A slot
that is not wanted adds nothing; training leaves slots out at random, which teaches the marginals.

Values are measured from the encoder's centre in units of its scale, so a posterior a hundred times
narrower than the prior looks no different to the decoder.
"""

import math
from typing import Any

import numpy as np

from foerster_async.networks.contract import WIDENING, Parameters
from foerster_async.networks.flow.arrays import (
    by_row,
    gate,
    gated,
    gated_shapes,
    namespace,
    product,
)
from foerster_async.networks.flow.structure import Structure
from foerster_async.networks.layers import Shapes

TRACES = 3
_MEMBER_FEATURES = 24
_MOST_COUPLED = 256
_ONE, _TAMING = np.array(1, np.float32), np.array(1 / 64, np.float32)
"""As arrays, which NumPy need not convert at each step of a draw."""


class Decoder:
    def __init__(self, structure: Structure, summary: int, width: int, components: int) -> None:
        self.structure, self.summary, self.width = structure, summary, width
        self.components = components
        self.labels = int(structure.classes[structure.drawable].max(initial=0))
        self.outputs_each = 3 * components + self.labels
        self._sds = np.arange(self.outputs_each) // components == 2
        self.coupled = min(structure.untied_end, _MOST_COUPLED)
        """The leading columns, whose residuals also shift one another directly."""

    def shapes(self) -> Shapes:
        structure, width = self.structure, self.width
        kinds, outputs = max(structure.kinds, 1), self.outputs_each
        shapes = {
            "kind/gain": (kinds, 2 * width),
            "kind/bias": (kinds, 2, 2 * width),
            "kind/head": (kinds, outputs),
            WIDENING: (1,),
            "prompt/w": (self.summary, 2 * width),
            "traces": (structure.lines, TRACES, 2 * width),
            "coupling": (self.coupled + 1, self.coupled),
            **gated_shapes("inner", width, width),
            "head/w": (width, outputs),
        }
        if structure.neighbours.size:
            shapes["neighbours/w"] = (TRACES * structure.neighbours.shape[1], 2 * width)
        for index, group in enumerate(structure.groups):
            features = TRACES * group.columns.shape[1]
            shapes |= gated_shapes(f"member{index}", features, _MEMBER_FEATURES)
            shapes[f"members{index}/w"] = (_MEMBER_FEATURES + 1, 2 * width)
        return shapes

    def initialize(self, rng: np.random.Generator, parameters: Parameters) -> None:
        structure, count = self.structure, self.components
        few = math.sqrt(min(1, 8 / max(structure.kinds, 1)))
        for name, size in (
            ("kind/gain", 0.5 * few),
            ("kind/bias", 0.3 * few),
            ("traces", 0.4 * few),
        ):
            parameters[name] += size * rng.standard_normal(parameters[name].shape)
        parameters["head/w"] *= 0.05
        parameters["kind/head"][:, count : 2 * count] = np.linspace(-0.8, 0.8, count) * (count > 1)
        parameters["kind/head"][:, 2 * count : 3 * count] = -0.2

    def prompt(self, parameters: Parameters, summary: Any, kinds: Any, centre: Any) -> Any:
        """(features, queries, rows), for `kinds` (queries,) and `centre` (queries, rows)."""
        rows = summary.shape[1]
        gain = by_row(parameters["kind/gain"][..., kinds, :], 2, rows)
        bias = by_row(parameters["kind/bias"][..., kinds, :, :], 3, rows)
        read = product(parameters["prompt/w"], summary)[:, None] * (1 + gain)
        return read + bias[:, 0] + bias[:, 1] * centre

    def nearby(self, parameters: Parameters, traces: Any) -> Any:
        """The term for neighbours, from their traces."""
        return product(parameters["neighbours/w"], traces.reshape(-1, *traces.shape[2:]))

    def member(self, parameters: Parameters, group: int, traces: Any) -> Any:
        """What later members learn of one that has been drawn."""
        return gated(parameters, f"member{group}", traces.reshape(-1, *traces.shape[2:]))

    def members(self, parameters: Parameters, group: int, total: Any, count: Any) -> Any:
        """The term for `count` earlier members, whose features sum to `total`."""
        xp = namespace(total)
        size = self.group_size(group, count) + 0 * total[:1]
        features = xp.concatenate([total / xp.maximum(count, 1), size])
        return product(parameters[f"members{group}/w"], features)

    def group_size(self, group: int, count: Any) -> Any:
        """The last feature of that term."""
        xp = namespace(count)
        return xp.log1p(xp.minimum(count, self.structure.groups[group].span - 1))

    def head_bias(self, parameters: Parameters, kinds: Any) -> Any:
        """(queries, outputs)"""
        return parameters["kind/head"][..., kinds, :] + parameters[WIDENING] * self._sds

    def outputs(self, parameters: Parameters, inputs: Any, kinds: Any) -> Any:
        """What a `Law` is made of. `inputs` is (features, queries, rows)."""
        hidden = gate(inputs)
        hidden += gated(parameters, "inner", hidden, smooth=False)
        return (
            product(parameters["head/w"], hidden) + self.head_bias(parameters, kinds).T[..., None]
        )


def traces_of(known: Any, x: Any, residual: Any) -> Any:
    """(columns, TRACES, ...): what a slot learns of others. All three are zero where not known."""
    return namespace(x).stack([known, x, residual], 1)


def tame(residual: Any) -> Any:
    """Nearly the identity for ordinary residuals, and bounded."""
    return residual / namespace(residual).sqrt(_ONE + residual * residual * _TAMING)
