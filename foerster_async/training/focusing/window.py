"""The prior, weighted towards the neighbourhood of some posterior draws."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from foerster_async.errors import InvalidValueError
from foerster_async.estimators import sampling
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.samplers.mixture import Mixture
from foerster_async.training.focusing.parameters import SettableSites

MOST_ADAPTATIONS = 4
"""How often the proposal may be refitted on its way from the prior to the window."""


@dataclass(frozen=True, eq=False)
class Window:
    """The weight is a function of the parameters' values alone, so it needs no prior density."""

    parameters: SettableSites
    places: Array
    """Those of the parameters that the draws had."""
    weight: Mixture
    """Over their real values."""
    proposal: Mixture
    """Over coordinates, close to the weighted prior."""

    @classmethod
    def around(
        cls,
        parameters: SettableSites,
        draws: Mapping[Name, Array],
        widening: float,
        rng: np.random.Generator,
    ) -> Self:
        """The weight is a fit to the `draws`, with its spread multiplied by `widening`."""
        numbers, count = parameters.numbers, len(next(iter(draws.values())))
        places = parameters.places & numbers.mask_of(draws.keys() & numbers.places.keys())
        if not places.any():
            raise InvalidValueError(
                f"The draws have none of the parameters {numbers.names(parameters.places)[:8]}. "
                "Give draws of those."
            )
        reals = numbers.reals(numbers.of(draws, count), places)
        # Counts may all agree, and labels have no order. Some jitter keeps their neighbours in.
        reals += ~numbers.continuous[places] * rng.standard_normal(reals.shape) / 2
        weight = sampling.fit_mixture(reals, np.ones(count), rng)
        centre = weight.shares @ weight.means
        # Components that share a mode must move apart to widen it, but separate modes must stay
        # where they are. It is not known which these are, so the weight blends both.
        apart = dataclasses.replace(weight, means=centre + widening * (weight.means - centre))
        weight = Mixture.blend([(1, weight.widened(widening)), (1, apart.widened(widening))])
        window = cls(parameters, places, weight, sampling.standard_normal(parameters.size))
        for _ in range(MOST_ADAPTATIONS):
            proposal = sampling.adapt(window.log_density, window.proposal, rng)
            window = dataclasses.replace(window, proposal=proposal)
            if sampling.is_close(window.log_density, proposal, rng):
                break
        return window

    def log_weights(self, draws: Mapping[Name, Array]) -> Array:
        """(rows, draws), for columns of (rows, draws, ...)."""
        numbers, shape = self.parameters.numbers, next(iter(draws.values())).shape[:2]
        flat = {n: draws[n].reshape(-1, *draws[n].shape[2:]) for n in numbers.names(self.places)}
        reals = numbers.reals(numbers.of(flat, shape[0] * shape[1]), self.places)
        return self.weight.log_prob(reals).reshape(shape)

    def log_density(self, points: Array) -> Array:
        reals = self.parameters.reals(points)[:, self.places[self.parameters.places]]
        logs = self.weight.log_prob(np.nan_to_num(reals)) - (points**2).sum(1) / 2
        return np.where(np.isfinite(reals).all(1), logs, -np.inf)
