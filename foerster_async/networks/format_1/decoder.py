"""The mixture head of some slots, given the encoder's summary and the slots drawn before each."""

from typing import NamedTuple

import numpy as np

from foerster_async.data.layout import EDGE
from foerster_async.networks.arrays import Tensor, namespace
from foerster_async.networks.contract import WIDENING, Parameters, Shapes
from foerster_async.networks.flow.layers import gate
from foerster_async.networks.format_1.encoder import Encoded
from foerster_async.networks.format_1.layers import gated, gated_shapes, product
from foerster_async.networks.format_1.structure import Structure
from foerster_async.networks.mixture import Bounds, MixtureHead

_TERMS = 3
"""The features of a drawn column: a flag, its value and its residual."""
_MEMBER_FEATURES = 24
_MOST_COUPLED = 256
"""Only this many leading columns shift later ones by a linear function of their residuals."""


class Decoded(NamedTuple):
    """The head and its bounds are those of (value - centre) / scale. All are (1, asked, rows)."""

    head: MixtureHead
    bounds: Bounds
    centre: Tensor
    scale: Tensor


class Decoder:
    def __init__(self, structure: Structure, summary: int, width: int, components: int) -> None:
        self._structure, self._summary, self._width = structure, summary, width
        self._components = components
        self._outputs = 3 * components + int(structure.classes[structure.drawable].max(initial=0))
        self._coupled = min(structure.untied_end, _MOST_COUPLED)

    def shapes(self) -> Shapes:
        structure, width = self._structure, self._width
        kinds = max(structure.kinds, 1)
        shapes = {
            "kind/gain": (kinds, 2 * width),
            "kind/bias": (kinds, 2, 2 * width),
            "kind/head": (kinds, self._outputs),
            WIDENING: (1,),
            "prompt/w": (self._summary, 2 * width),
            "traces": (structure.table_rows, _TERMS, 2 * width),
            "coupling": (self._coupled + 1, self._coupled),
            **gated_shapes("inner", width, width),
            "head/w": (width, self._outputs),
        }
        if structure.neighbours.size:
            shapes["neighbours/w"] = (_TERMS * structure.neighbours.shape[1], 2 * width)
        for index, group in enumerate(structure.groups):
            features = _TERMS * group.columns.shape[1]
            shapes |= gated_shapes(f"member{index}", features, _MEMBER_FEATURES)
            shapes[f"members{index}/w"] = (_MEMBER_FEATURES + 1, 2 * width)
        return shapes

    def __call__(
        self,
        parameters: Parameters,
        encoded: Encoded,
        asked: Tensor,
        observed: tuple[Tensor, Tensor],
        drawn: tuple[Tensor, Tensor],
    ) -> Decoded:
        """`asked` lists places. The last two are values and flags, as (columns, rows).

        `drawn` may stop short of the last columns, where no asked place would read them.
        """
        structure, xp, (x, flags) = self._structure, namespace(encoded.summary), drawn
        column, kinds, uniform = (
            xp.asarray(table)[asked]
            for table in (structure.first_column, structure.kind, structure.uniform)
        )
        pick = (np.arange(len(encoded.location)) == column[:, None]).astype(x.dtype)
        location, log_scale = pick @ encoded.location, pick @ encoded.log_scale
        gain, bias = (parameters[name][kinds].T[..., None] for name in ("kind/gain", "kind/bias"))
        inputs = product(parameters["prompt/w"], encoded.summary)[:, None] * (1 + gain)
        inputs = inputs + bias[:, 0] + bias[:, 1] * location

        framed = min(len(encoded.location), len(x))
        z = (x[:framed] - encoded.location[:framed]) * xp.exp(-encoded.log_scale[:framed])
        continuous = structure.column_label[:framed, None] < 0
        residual = continuous * flags[:framed] * z / xp.sqrt(1 + z * z / 64)
        terms = xp.stack([flags, x, xp.pad(residual, ((0, len(x) - framed), (0, 0)))], 1)
        plain, coupled = min(structure.drawn_end, len(x)), min(self._coupled, len(x))
        earlier = (np.arange(len(x))[:, None] < column).astype(x.dtype)
        table = parameters["traces"][structure.table_row[:plain]]
        table = table * structure.table_share[:plain, None, None].astype(x.dtype)
        masked = table[..., None] * earlier[:plain, None, None]
        history = product(
            masked.reshape(_TERMS * plain, 2 * self._width * len(asked)),
            terms[:plain].reshape(_TERMS * plain, x.shape[1]),
        )
        inputs = inputs + history.reshape(-1, len(asked), x.shape[1])
        slopes = parameters["coupling"][xp.minimum(column, self._coupled), :coupled]
        slopes = slopes * earlier[:coupled].T * (column < self._coupled)[:, None]
        shift = slopes @ residual[:coupled]
        if structure.neighbours.size:
            inputs = inputs + self._from_neighbours(parameters, asked, column, observed, terms)

        hidden = gate(inputs[None])[0]
        hidden = hidden + gated(parameters, "inner", hidden, smooth=False)
        sds = np.arange(self._outputs) // self._components == 2
        head_bias = parameters["kind/head"][kinds] + parameters[WIDENING] * sds
        outputs = product(parameters["head/w"], hidden) + head_bias.T[..., None]
        scale = xp.exp(log_scale)
        centre = location + scale * shift
        low, high = (
            xp.where(uniform[:, None], (side * EDGE - centre) / scale, side * 1e4)[None]
            for side in (-1, 1)
        )
        return Decoded(
            MixtureHead(outputs[None], self._components), (low, high), centre[None], scale[None]
        )

    def _from_neighbours(
        self,
        parameters: Parameters,
        asked: Tensor,
        column: Tensor,
        observed: tuple[Tensor, Tensor],
        terms: Tensor,
    ) -> Tensor:
        """What a slot learns of its neighbours, and of the earlier members of each group."""
        structure, xp, (x, seen) = self._structure, namespace(terms), observed

        def terms_at(columns: Tensor, drawn: Tensor) -> Tensor:
            """(columns * terms, ..., rows)"""
            own = xp.stack([seen[columns], x[columns], 0 * x[columns]], -2)
            if len(terms):
                own = own + terms[columns.clip(0, len(terms) - 1)] * drawn[..., None, None]
            own = xp.moveaxis(own * (columns >= 0)[..., None, None], -2, 1)
            return own.reshape(_TERMS * len(own), *own.shape[2:])

        near = xp.asarray(structure.neighbours)[asked].T
        inputs = product(parameters["neighbours/w"], terms_at(near, near < column))
        for index, group in enumerate(structure.groups):
            # JAX runs only in training, which asks for no member past the span.
            members = group.columns[: None if xp is np else group.span]
            own = members[members[:, -1] < len(terms)].T
            if xp is np:
                own = own[:, terms[own, 0].any((0, 2))]
            active = terms[own, 0].max(0)
            features = gated(parameters, f"member{index}", terms_at(own, own >= 0)) * active
            finished = (own[-1] < column[:, None]).astype(x.dtype)
            count = finished @ active
            mean = xp.einsum("qm,fmr->fqr", finished, features) / xp.maximum(count, 1)
            size = xp.log1p(xp.minimum(count, group.span - 1))[None]
            inputs = inputs + product(parameters[f"members{index}/w"], xp.concatenate([mean, size]))
        return inputs
