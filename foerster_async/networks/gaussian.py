"""The Gaussian base: the best linear answer, fitted in closed form, which a network then corrects.

Gaps are filled with their means under a normal fitted to the inputs, by a few conjugate-gradient
steps, and the targets are regressed on the filled inputs. That gives the encoder whitened inputs
that change little with the mask, and makes nearly normal posteriors cheap in rows and updates.

Inputs too many for that, such as a long series, are given as their leading principal components.
A weight for each would mostly fit the noise.
"""

from collections.abc import Callable

import numpy as np

from foerster_async.model.supports import Array, Shape
from foerster_async.networks.arrays import Tensor, iterate, namespace
from foerster_async.networks.contract import FIXED, Parameters

_MOST_FILLED, _MOST_REGRESSED = 256, 1200  # the cost of each is quadratic
_COMPONENTS, _SEGMENTS = 96, 32
_STEPS = 6
"""The conjugate-gradient steps that fill the gaps."""
_RIDGE = 0.01
_LEAST_VARIANCE = 1e-4
_Solving = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


class GaussianBase:
    """For `targets` columns and `inputs` columns, the first `free` of which can be drawn too."""

    def __init__(self, name: str, targets: int, free: int, inputs: int) -> None:
        self._prefix = f"{FIXED}{name}/"
        self.targets, self.free, self.inputs = targets, free, inputs
        self.regresses = 0 < inputs <= _MOST_REGRESSED and targets <= _MOST_REGRESSED
        self.fills = self.regresses and inputs <= _MOST_FILLED
        self.compresses = inputs > _MOST_FILLED
        self.gap_features = _SEGMENTS if self.compresses else inputs
        own = self.gap_features + (_COMPONENTS if self.compresses else (1 + self.fills) * inputs)
        self.features = own + (targets if self.regresses else 0)
        self._names = {name.removeprefix(self._prefix): name for name in self.shapes()}

    def shapes(self) -> dict[str, Shape]:
        drawn = self.targets + self.free
        shapes: dict[str, Shape] = {"mean": (self.targets + self.inputs,), "variance": (drawn,)}
        if self.regresses:
            shapes["slopes"] = (self.targets, self.inputs)
        if self.fills:
            square = (self.inputs, self.inputs)
            # "doubt" is the variance that each missing input adds to each drawn column.
            shapes |= {"precision": square, "whitening": square, "doubt": (drawn, self.inputs)}
        if self.compresses:
            shapes["components"] = (_COMPONENTS, self.inputs)
        return {self._prefix + name: shape for name, shape in shapes.items()}

    def fit(self, targets: Array, inputs: Array) -> Parameters:
        """Both are (columns, rows). A NaN, as past the edge of a series, counts as the mean."""
        rows, columns = inputs.shape[1], np.concatenate([targets, inputs]).astype(float)
        mean = np.nansum(columns, 1) / np.maximum(np.isfinite(columns).sum(1), 1)
        fitted = {"mean": mean, "variance": np.ones(self.targets + self.free)}
        y, x = np.split(np.nan_to_num(columns - mean[:, None]), [self.targets])
        if self.regresses:
            spectrum, axes = np.linalg.eigh(x @ x.T / rows)
            spectrum = np.maximum(spectrum, 0)
            slopes, unexplained = _ridge(spectrum, y @ x.T @ axes / rows, y.var(1), rows)
            fitted["slopes"] = slopes @ axes.T
            fitted["variance"][: self.targets] = unexplained
        if self.fills:
            ridged = spectrum + _RIDGE + self.inputs / rows
            precision = axes / ridged @ axes.T
            alone = 1 / np.diag(precision)
            among = (precision * alone[:, None] - np.eye(self.inputs))[: self.free]
            fitted["variance"][self.targets :] = alone[: self.free]
            fitted["doubt"] = np.concatenate([fitted["slopes"], among]) ** 2 * alone
            fitted["precision"], fitted["whitening"] = precision, axes / np.sqrt(ridged) @ axes.T
        if self.compresses:
            fitted["components"] = _components(x)
        return {self._prefix + name: value for name, value in fitted.items()}

    def __call__(
        self, parameters: Parameters, inputs: Tensor, seen: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Features of values and gaps, and a rough mean and log sd of each column to be drawn."""
        xp = namespace(inputs)
        fitted = {short: parameters[name] for short, name in self._names.items()}
        mean = fitted["mean"][:, None]
        missing = 1 - seen
        x = (inputs - mean[self.targets :]) * seen
        # The variance is exact when nothing is missing, and right to first order for a few gaps. It
        # rises to the prior's, which is one, when everything is missing.
        variance = fitted["variance"][:, None] + _LEAST_VARIANCE
        variance = variance + (missing.sum(0) / max(self.inputs, 1)) ** 4
        features, gaps = [x], missing
        if self.compresses:
            # Scattered gaps would shrink every component alike.
            features = [fitted["components"] @ x / xp.maximum(seen.mean(0), 0.1)]
            segment = np.arange(self.inputs) * _SEGMENTS // self.inputs
            means = (segment == np.arange(_SEGMENTS)[:, None]) * (_SEGMENTS / self.inputs)
            gaps = means.astype(x.dtype) @ missing
        if self.fills:
            precision = fitted["precision"]
            if self.inputs > 1 and (xp is not np or missing.any()):
                x = x + conjugate_gradients(
                    lambda direction: missing * (precision @ direction),
                    -missing * (precision @ x),
                    missing / xp.diagonal(precision)[:, None],
                    min(_STEPS, self.inputs - 1),
                )
            features = [x, fitted["whitening"] @ x]
            variance = variance + fitted["doubt"] @ missing
        guess = xp.zeros((self.targets, x.shape[1]), x.dtype)
        if self.regresses:
            guess = fitted["slopes"] @ x
            features.append(guess)
        location = xp.concatenate([guess, x[: self.free]]) + mean[: self.targets + self.free]
        return xp.concatenate([*features, gaps]), location, 0.5 * xp.log(xp.minimum(variance, 1))


def conjugate_gradients(
    multiply: Callable[[Tensor], Tensor],
    right_side: Tensor,
    preconditioner: Tensor,
    most: int,
    unsolved: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """The x for which `multiply(x)` is `right_side`, for each column, in at `most` so many steps.

    `unsolved` says from the residuals which columns need more. The others then stand still, so that
    no column depends on those beside it.
    """

    def going(state: _Solving) -> Tensor:
        return (state[0] < most) & (unsolved is None or unsolved(state[2]).any())

    def step(state: _Solving) -> _Solving:
        count, x, residual, direction, size = state
        new_size = (preconditioner * residual**2).sum(0) + 1e-20
        direction = preconditioner * residual + new_size / size * direction
        moved = multiply(direction)
        length = new_size / ((direction * moved).sum(0) + 1e-18)
        if unsolved is not None:
            length = namespace(x).where(unsolved(residual), length, 0)
        return count + 1, x + length * direction, residual - length * moved, direction, new_size

    zero = 0 * right_side
    return iterate(going, step, (np.zeros((), np.int32), zero, right_side, zero, 1 + zero[0]))[1]


def _components(x: Array) -> Array:
    """A projection on the leading principal axes, by subspace iteration. Weak axes stay small."""
    axes = np.random.default_rng(0).standard_normal((len(x), _COMPONENTS))
    for _ in range(4):
        axes = np.linalg.qr(x @ (x.T @ axes) + 1e-9 * axes)[0]
    scores = axes.T @ x
    spectrum, turn = np.linalg.eigh(scores @ scores.T / x.shape[1])
    return (axes @ turn / np.sqrt(np.abs(spectrum) + 2 * spectrum.mean() + 1e-9)).T


def _ridge(spectrum: Array, covariances: Array, variances: Array, rows: int) -> tuple[Array, Array]:
    """Slopes along the principal axes, and the variance left, by generalised cross-validation."""
    shrunk = 1 / (spectrum + np.logspace(-5, 3, 17)[:, None])
    left = variances[:, None] - covariances**2 @ (2 * shrunk - spectrum * shrunk**2).T
    freedom = np.maximum(1 - (1.4 * (spectrum * shrunk).sum(1) + 1) / rows, 1e-6)
    errors = (np.maximum(left, 0) + 1e-9) / freedom**2
    return covariances * shrunk[errors.argmin(1)], errors.min(1)
