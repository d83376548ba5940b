"""From whatever is observed to one vector, and a centre and scale for each plain column.

Plain columns enter a residual network of gated blocks directly. Members of a group, and patches of
a series or image, pass through one small network each and are averaged, so their number costs no
parameters; a group also reports its mean, its spread and how many members were seen.
"""

from typing import Any, NamedTuple

from foerster_async.backends.contract import Parameters
from foerster_async.backends.flow.arrays import affine, gated, gated_shapes, namespace, unit
from foerster_async.backends.flow.gaussian import Gaussian
from foerster_async.backends.flow.structure import Structure
from foerster_async.backends.layers import Shapes, dense_shapes
from foerster_async.backends.layout import TARGET

_EMBEDDING_FEATURES = 32
_FEW_MEMBERS = 64


class Encoded(NamedTuple):
    summary: Any
    """(width, rows)"""
    centre: Any
    """(plain columns that can be drawn, rows)"""
    log_scale: Any


class Encoder:
    def __init__(self, structure: Structure, width: int, depth: int) -> None:
        self.structure, self.width, self.depth = structure, width, depth
        observable = structure.role[structure.column_place] != TARGET
        self.groups = [
            group.columns[:, observable[group.columns[0]]].T
            for group in structure.groups
            if observable[group.columns[0]].any()
        ]
        self.gaussian = Gaussian(
            structure.target_end,
            structure.drawn_end - structure.target_end,
            structure.plain_end - structure.target_end + sum(map(len, self.groups)),
        )
        self.silent = {"frame", *(f"block{block}/out" for block in range(depth))}
        """Layers that start at zero."""
        self.embedding = len(structure.column_place) - structure.context_start

    def shapes(self) -> Shapes:
        width, shapes = self.width, self.gaussian.shapes()
        inputs = self.gaussian.features + self.gaussian.inputs + 1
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
            shapes |= dense_shapes("embedding", self.embedding, _EMBEDDING_FEATURES)
            inputs += _EMBEDDING_FEATURES + len(self.structure.embedding_starts)
        shapes |= dense_shapes("input", inputs, width)
        for block in range(self.depth):
            shapes |= gated_shapes(f"block{block}/gate", width, width)
            shapes |= dense_shapes(f"block{block}/out", width, width)
        return shapes | dense_shapes("frame", width, 2 * self.structure.drawn_end)

    def linear_inputs(self, x: Any, seen: Any) -> tuple[Any, Any]:
        """The inputs of the Gaussian, and which are seen: plain columns, and means over members."""
        xp, plain = namespace(x), slice(self.structure.target_end, self.structure.plain_end)
        inputs, flags = [x[plain]], [seen[plain]]
        for columns in self.groups:
            count = seen[columns].sum(1)
            inputs.append(x[columns].sum(1) / xp.maximum(count, 1))
            flags.append(xp.minimum(count, 1))
        return xp.concatenate(inputs), xp.concatenate(flags)

    def __call__(self, parameters: Parameters, x: Any, seen: Any) -> Encoded:
        """`x` and `seen` are (columns, rows) floats, and `x` is zero where not seen."""
        xp, structure = namespace(x), self.structure
        inputs, flags = self.linear_inputs(x, seen)
        linear, centre, log_scale = self.gaussian(parameters, inputs, flags)
        missing = 1 - flags
        share = missing.sum(0, keepdims=True) / max(len(flags), 1)
        # Hundreds of raw inputs would drown the pooled features.
        damping = min(1, 64 / max(len(linear), 1))
        features = [damping * linear, damping * missing, share]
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
            inner = gated(parameters, f"block{block}/gate", hidden)
            hidden = hidden + affine(parameters, f"block{block}/out", inner)
        summary = unit(hidden)
        shift, stretch = xp.split(affine(parameters, "frame", summary), 2)
        return Encoded(summary, centre + shift * xp.exp(log_scale), log_scale + stretch)


def _pooled(parameters: Parameters, name: str, members: Any, present: Any) -> Any:
    """The mean of a small network over the present members of (features, members, rows)."""
    hidden = gated(parameters, f"{name}/first", members)
    if f"{name}/second/on/b" in parameters:
        hidden = hidden + gated(parameters, f"{name}/second", hidden)
    return (hidden * present).sum(1) / namespace(members).maximum(present.sum(0), 1)
