"""The distribution of one slot, given its member's summary and all that was drawn before it.

All slots of a level share one small network, and training, densities and draws all call its `step`.
Its input is the sum of a *prompt*, which comes from the summary, and a *history*, which has a term
for each value drawn so far. A sum can be updated as drawing goes on, so a draw costs time linear in
its slots. A slot that is not wanted adds nothing. Training leaves slots out at random, and so
teaches the marginals.

A value is measured from the encoder's location in units of its scale, which gives its *residual*.
So a posterior a hundred times narrower than the prior looks no different to the decoder. The
mixture is shifted by a linear function of earlier residuals, which is all that a normal posterior
needs.
"""

import math
from typing import NamedTuple

import numpy as np

from foerster_async.data.layout import EDGE
from foerster_async.data.plates import MOST_APART
from foerster_async.model.supports import Shape
from foerster_async.networks.arrays import (
    Tensor,
    clipped,
    join,
    namespace,
    present,
    product,
    stack,
    take,
)
from foerster_async.networks.contract import WIDENING, Parameters
from foerster_async.networks.flow.coupling import Coupling
from foerster_async.networks.flow.encoder import Encoded
from foerster_async.networks.flow.layers import Gated, Linear, Scope, Weight, gate, normalized
from foerster_async.networks.flow.levels import Level, OneHot
from foerster_async.networks.flow.shrinkage import Shrinkage
from foerster_async.networks.mixture import Bounds, MixtureHead

LEADING = 16
"""The first so many residuals shift later slots by slopes that depend on the observation."""
_TERMS = 3
"""Each drawn column adds three terms to the history: a flag, its value and its residual."""
LARGEST_RESIDUAL = 10.0


class Prompt(NamedTuple):
    """All that no draw affects, for some slots. Each is (ensemble, features, slots, asked)."""

    inputs: Tensor
    slopes: Tensor
    bias: Tensor
    location: Tensor
    log_scale: Tensor


class Inherited(NamedTuple):
    """What a member passes to the plates inside it. Each is (ensemble, features, ...)."""

    history: Tensor
    residuals: Tensor
    targets: Tensor
    """The values of its continuous targets and of those above it, with NaN where not drawn."""


class Decoder:
    """For one level. `outer` is that of its parent."""

    def __init__(
        self,
        scope: Scope,
        level: Level,
        outer: "Decoder | None",
        summary: int,
        width: int,
        components: int,
    ) -> None:
        self.level, self._components, slots = level, components, level.drawable
        self.classes = level.classes[:slots]
        self.one_hot = OneHot(self.classes)
        coupled = min(slots, MOST_APART) if slots > LEADING else 0
        self.coupling = Coupling(scope.prefix, coupled, level.targets)
        self.inherited: int = outer.passed_on if outer else 0
        self.passed_on: int = min(slots + self.inherited, LEADING)
        earlier = len(level.lags) + level.sequential
        self.outside_residuals = self.inherited + earlier * slots
        """The residuals of other members that may shift this one's slots."""

        outputs = 3 * components + int(self.classes.max(initial=0))
        self._sds = (np.arange(outputs) // components == 2)[:, None]
        head = np.zeros((outputs, 1))
        head[components : 2 * components, 0] = np.linspace(-0.8, 0.8, components) * (components > 1)
        head[self._sds] = -0.2
        slopes = self.outside_residuals + min(slots, LEADING)
        sd, inputs = math.sqrt(min(1, 8 / max(slots, 1))), 2 * width
        self._prompt = Linear(scope / "prompt", summary, inputs, bias=False)
        self._gain = scope.add("/gain", Weight((inputs, slots), 0.5 * sd))
        self._bias = scope.add("/bias", Weight((2, inputs, slots), 0.3 * sd))
        self._head_bias = scope.add("/head bias", Weight((outputs, slots), mean=head))
        self._slopes = Linear(scope / "slopes", inputs, slopes, gain=0, bias=False)
        self._slope_bias = scope.add("/slope bias", Weight((slopes, slots)))
        self._terms = scope.add("/terms", Weight((self.one_hot.size, _TERMS, inputs), 0.4 * sd))
        self._inner = Gated(scope / "inner", width, width, smooth=False)
        self._head = Linear(scope / "head", width, outputs, gain=0.05, bias=False)
        if outer:
            self.inherit = Linear(scope / "inherit", outer.inputs, inputs, 0.7, bias=False)
        if level.sequential:
            features = earlier * (self.one_hot.size + slots) + self.one_hot.size
            self._earlier = Linear(scope / "earlier", features, inputs, 0.5, bias=False)
        self.inputs: int = inputs
        self._continuous = np.flatnonzero(self.classes[: level.targets] == 0)
        self.targets_above: int = (
            min(len(outer._continuous) + outer.targets_above, LEADING) if outer else 0
        )
        """The number of targets that it inherits."""
        self.shrinkage = None
        # Saved flows of format 3 hold no shrinkage for a loop of one or two members.
        pooled = not level.sequential and (level.plate.fewest is not None or level.plate.length > 2)
        if self.targets_above and len(self._continuous) and pooled:
            self.shrinkage = Shrinkage(scope.prefix, slots, self.targets_above)
            self._evidence = Linear(scope / "evidence", inputs, 2, gain=0)

    def fixed_shapes(self) -> dict[str, Shape]:
        return self.coupling.shapes() | (self.shrinkage.shapes() if self.shrinkage else {})

    def targets_with(self, values: Tensor, above: Tensor) -> Tensor:
        """`Inherited.targets`, from the values of its own slots and what it inherited."""
        return join([values[:, self._continuous], above])[:, :LEADING]

    def shrunk(
        self,
        parameters: Parameters,
        slots: Tensor,
        inputs: Tensor,
        above: Tensor,
        centre: Tensor,
        scale: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The centre and the scale of these slots, given the targets `above` if all were drawn."""
        if self.shrinkage is None:
            return centre, scale
        above, drawn = present(above)
        targets = (slots < self.level.targets).reshape(-1, *[1] * (centre.ndim - 2))
        applies = drawn.min(1, keepdims=True) * targets
        evidence = self._evidence(parameters, inputs)
        return self.shrinkage(parameters, slots, above, applies, evidence, centre, scale)

    def prompt(self, parameters: Parameters, encoded: Encoded, slots: Tensor) -> Prompt:
        xp = namespace(encoded.summary)

        def own(name: str) -> Tensor:
            return take(parameters[name], slots)[..., None]

        location, log_scale = (xp.take(x, slots, 1, mode="clip")[:, None] for x in encoded[1:3])
        inputs = self._prompt(parameters, encoded.summary)[:, :, None] * (1 + own(self._gain))
        bias = own(self._bias)
        inputs = inputs + bias[:, 0] + bias[:, 1] * location
        slopes = 0.25 * self._slopes(parameters, inputs) + own(self._slope_bias)
        head_bias = own(self._head_bias) + (parameters[WIDENING] * self._sds)[..., None]
        if encoded.logits is not None:
            logits = xp.take(encoded.logits, slots, 2, mode="clip")
            after_the_normals = (0, 0), (3 * self._components, 0), (0, 0), (0, 0)
            head_bias = head_bias + xp.pad(logits, after_the_normals)
        return Prompt(inputs, slopes, head_bias, location, log_scale)

    def step(self, parameters: Parameters, inputs: Tensor, bias: Tensor) -> MixtureHead:
        """`inputs` is the prompt's plus the history, and `bias` the prompt's."""
        hidden = gate(inputs)
        hidden += self._inner(parameters, hidden)
        outputs = self._head(parameters, hidden)
        outputs += bias
        return MixtureHead(outputs, self._components)

    def has_history(self, parameters: Parameters) -> bool:
        """Training on a bank zeroes its weights where slots depend on each other only linearly."""
        return bool(parameters[self._terms].any())

    def history(
        self,
        parameters: Parameters,
        columns: slice,
        terms: list[Tensor],
        mask: Tensor | None = None,
    ) -> Tensor:
        """The sum of some columns' terms. `terms` has their flags, values and residuals.

        With a `mask` of (columns, slots), there is a sum for each of those slots.
        """
        table = parameters[self._terms][:, columns]
        members, size = len(table), table.shape[1] * _TERMS
        x = stack(terms)
        x = x.reshape(len(x), size, *x.shape[3:])
        if mask is None:
            return product(table.reshape(members, size, self.inputs), x)
        masked = (table[..., None] * mask[:, None, None]).reshape(members, size, -1)
        return product(masked, x).reshape(members, self.inputs, mask.shape[1], -1)

    def from_earlier_members(
        self,
        parameters: Parameters,
        location: Tensor,
        log_scale: Tensor,
        lagged: list[tuple[Tensor, Tensor]],
        moments: tuple[Tensor, Tensor, Tensor],
    ) -> tuple[Tensor, Tensor]:
        """The history and the residuals that come from earlier members of the same plate.

        Those are the last few, as values and flags by column, and the mean and spread of them all.
        Their residuals are measured by this member's own location and scale.
        """
        xp, first = namespace(location), self.one_hot.first[:-1]
        count, total, squares = moments
        mean, some = total / xp.maximum(count, 1), xp.minimum(count, 1)
        variance = xp.maximum(squares / xp.maximum(count, 1) - mean**2, 0)
        spread = xp.minimum(xp.maximum(count - 1, 0), 1) * (0.25 * xp.log(variance + 1e-6) + 0.5)
        earlier = [*lagged, (mean, some)]
        residuals = join(
            [
                self.residual(x[:, first], location, log_scale) * flag[:, first]
                for x, flag in earlier
            ]
        )
        features = join([*(x for x, _ in earlier), residuals, spread])
        # Bounded, or one outlier would feed the next, all along a run of gaps.
        return self._earlier(parameters, normalized(features, 2, 2)), residuals

    def residual(self, value: Tensor, location: Tensor, log_scale: Tensor) -> Tensor:
        """For all of a member's slots, along axis 1. It is zero for labels."""
        residual = clipped(
            (value - location) * namespace(location).exp(-log_scale), LARGEST_RESIDUAL
        )
        if not self.one_hot.has_labels:
            return residual
        return residual * (self.classes == 0).reshape(-1, *[1] * (residual.ndim - 2))


def bounds_of(centre: Tensor, scale: Tensor) -> Bounds:
    """The bounds of a uniform slot, in the standardised units of the mixture head."""
    return (-EDGE - centre) / scale, (EDGE - centre) / scale
