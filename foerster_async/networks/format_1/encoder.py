"""From whatever is observed to one vector, and a location and scale for each column (its *frame*).

Plain columns enter a residual network of gated blocks directly. Members of a group, and patches of
a series or image, pass through one small network each and are averaged, so their number costs no
parameters; a group also reports its mean, its spread and how many members were seen.
"""

from typing import NamedTuple

import numpy as np

from foerster_async.data.layout import TARGET
from foerster_async.networks.arrays import Tensor, namespace
from foerster_async.networks.contract import Parameters, Shapes
from foerster_async.networks.flow.layers import gate, limited, normalized
from foerster_async.networks.format_1.layers import (
    affine,
    affine_shapes,
    gated,
    gated_shapes,
    product,
)
from foerster_async.networks.format_1.structure import Structure
from foerster_async.networks.gaussian import GaussianBase

_EMBEDDING_FEATURES = 32
_FEW_MEMBERS = 64
_FRAME_FEATURES = 16


class Encoded(NamedTuple):
    summary: Tensor
    """(width, rows)"""
    location: Tensor
    """(columns, rows), up to the last column that has a location and scale of its own."""
    log_scale: Tensor


class Encoder:
    def __init__(self, structure: Structure, width: int, depth: int) -> None:
        self.structure, self.width, self.depth = structure, width, depth
        observable = structure.column_role != TARGET
        self.groups = [
            group.columns[:, observable[group.columns[0]]].T
            for group in structure.groups
            if observable[group.columns[0]].any()
        ]
        self.gaussian = GaussianBase(
            "plain",
            structure.target_end,
            structure.drawn_end - structure.target_end,
            structure.plain_end - structure.target_end + sum(map(len, self.groups)),
        )
        self.framed: dict[int, GaussianBase] = {}
        """For each group that users will ask about, a member's linear answer from its own data."""
        for index, group in enumerate(structure.groups):
            targets, free, *others = np.bincount(
                structure.column_role[group.columns[0]], None, 4
            ).tolist()
            if targets or (free and observable.all()):
                self.framed[index] = GaussianBase(
                    f"group{index}", targets, free, free + sum(others)
                )
        self.embedding = len(structure.column_place) - structure.context_start

    def shapes(self) -> Shapes:
        width, shapes = self.width, self.gaussian.shapes()
        inputs = self.gaussian.features + 1
        sets = [(3 * len(columns), columns.shape[1]) for columns in self.groups] + [
            (2 * patches.columns.shape[1] + patches.positions.shape[1], len(patches.columns))
            for patches in self.structure.patches
        ]
        for index, (features, members) in enumerate(sets):
            pooled = 16 if members > _FEW_MEMBERS and features <= 6 else max(32, width // 2)
            shapes |= gated_shapes(f"set{index}/first", features, pooled)
            if members <= _FEW_MEMBERS:
                shapes |= gated_shapes(f"set{index}/second", pooled, pooled)
            inputs += pooled
        inputs += 3 * sum(map(len, self.groups))
        if self.embedding:
            shapes |= affine_shapes("embedding", self.embedding, _EMBEDDING_FEATURES)
            inputs += _EMBEDDING_FEATURES + len(self.structure.embedding_starts)
        shapes |= affine_shapes("input", inputs, width)
        for block in range(self.depth):
            shapes |= gated_shapes(f"block{block}/gate", width, width)
            shapes |= affine_shapes(f"block{block}/out", width, width)
        for index, gaussian in self.framed.items():
            name, drawn = f"group{index}", gaussian.targets + gaussian.free
            shapes |= gaussian.shapes() | affine_shapes(f"{name}/all", width, 2 * _FRAME_FEATURES)
            shapes[f"{name}/own/w"] = (gaussian.features, 2 * _FRAME_FEATURES)
            shapes |= affine_shapes(f"{name}/frame", _FRAME_FEATURES, 2 * drawn)
        return shapes | affine_shapes("frame", width, 2 * self.structure.drawn_end)

    def _linear_inputs(self, x: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
        """The inputs of the Gaussian, and which are seen: plain columns, and means over members."""
        xp, plain = namespace(x), slice(self.structure.target_end, self.structure.plain_end)
        inputs, flags = [x[plain]], [seen[plain]]
        for columns in self.groups:
            count = seen[columns].sum(1)
            inputs.append(x[columns].sum(1) / xp.maximum(count, 1))
            flags.append(xp.minimum(count, 1))
        return xp.concatenate(inputs), xp.concatenate(flags)

    def __call__(self, parameters: Parameters, x: Tensor, seen: Tensor) -> Encoded:
        """`x` and `seen` are (columns, rows) floats, and `x` is zero where not seen."""
        xp, structure = namespace(x), self.structure
        inputs, flags = self._linear_inputs(x, seen)
        linear, location, log_scale = self.gaussian(parameters, inputs, flags)
        share = (1 - flags).sum(0, keepdims=True) / max(len(flags), 1)
        # Hundreds of raw inputs would drown the pooled features.
        damping = min(1, 64 / max(len(linear) - self.gaussian.gap_features, 1))
        features = [damping * linear, share]
        sets = []
        for columns in self.groups:
            values, shown = x[columns], seen[columns]
            count = shown.sum(1)
            weights = shown / xp.maximum(count, 1)[:, None]
            deviations = (values - (values * weights).sum(1, keepdims=True)) * shown
            variance = (deviations**2 * weights).sum(1) + 1e-8
            spread = xp.where(count > 1, 0.5 * xp.log(variance) + 1, 0)
            features += [spread, xp.log1p(count) - 2, 2 / xp.sqrt(count + 1)]
            sets.append((values, shown, [deviations / xp.sqrt(variance)[:, None]]))
        for patches in structure.patches:
            columns = patches.columns.T
            inside = seen[columns] * (columns >= 0)[..., None]
            positions = xp.asarray(patches.positions.T[..., None], dtype=x.dtype)
            sets.append((x[columns] * inside, inside, [positions + 0 * inside[:1]]))
        for index, (values, shown, more) in enumerate(sets):
            members = xp.concatenate([values, 1 - shown, *more])
            features.append(_pooled(parameters, f"set{index}", members, shown.max(0)))
        if self.embedding:
            projected = affine(parameters, "embedding", x[structure.context_start :])
            features += [projected, 1 - seen[self.structure.embedding_starts]]

        hidden = affine(parameters, "input", xp.concatenate(features))
        for block in range(self.depth):
            inner = gated(parameters, f"block{block}/gate", limited(hidden[None])[0])
            hidden = hidden + affine(parameters, f"block{block}/out", inner)
        summary = normalized(hidden[None])[0]
        frame = _corrected(location, log_scale, affine(parameters, "frame", summary))
        if not self.framed:
            return Encoded(summary, *frame)
        frames = [xp.stack(frame)]
        for index in self.framed:
            first = structure.groups[index].columns[0, 0]
            frames.append(
                xp.zeros((2, first - sum(f.shape[1] for f in frames), x.shape[1]), x.dtype)
            )
            frames.append(self._member_frames(parameters, index, x, seen, summary))
        return Encoded(summary, *xp.concatenate(frames, 1))

    def _member_frames(
        self, parameters: Parameters, index: int, x: Tensor, seen: Tensor, summary: Tensor
    ) -> Tensor:
        """(2, columns, rows): the locations and log scales of one group's members."""
        xp, group, gaussian = namespace(x), self.structure.groups[index], self.framed[index]
        name, rows = f"group{index}", x.shape[1]
        # JAX runs only in training, which asks for no member past the span.
        columns = group.columns[: None if xp is np else group.span].T
        shape = gaussian.inputs, columns.shape[1] * rows
        inputs, flags = (array[columns[gaussian.targets :]].reshape(shape) for array in (x, seen))
        linear, location, log_scale = gaussian(parameters, inputs, flags)
        own = product(parameters[f"{name}/own/w"], linear.reshape(-1, columns.shape[1], rows))
        hidden = own + affine(parameters, f"{name}/all", summary)[:, None]
        change = affine(parameters, f"{name}/frame", normalized(gate(hidden[None]))[0])
        frames = xp.stack(_corrected(location, log_scale, change.reshape(-1, shape[1])))
        frames = xp.pad(frames, ((0, 0), (0, len(columns) - len(location)), (0, 0)))
        return frames.reshape(2, *columns.shape, rows).swapaxes(1, 2).reshape(2, -1, rows)


def _corrected(location: Tensor, log_scale: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
    shift, stretch = namespace(change).split(change, 2)
    return location + shift * namespace(change).exp(log_scale), log_scale + stretch


def _pooled(parameters: Parameters, name: str, members: Tensor, present: Tensor) -> Tensor:
    """The mean of a small network over the present members of (features, members, rows)."""
    hidden = gated(parameters, f"{name}/first", members)
    if members.shape[1] <= _FEW_MEMBERS:
        hidden = hidden + gated(parameters, f"{name}/second", hidden)
    return (hidden * present).sum(1) / namespace(members).maximum(present.sum(0), 1)
