"""What points are drawn from: the network, fitted mixtures and the prior, in given shares."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from foerster_async.inference.refinement.joint import Joint
from foerster_async.inference.refinement.mixture import Mixture
from foerster_async.model.supports import Array

Source = Mixture | Literal["network", "prior"]


class Cloud(NamedTuple):
    """Points, with their log joint density and their log density under a proposal."""

    points: Array
    log_joint: Array
    log_proposal: Array

    @property
    def log_weights(self) -> Array:
        return self.log_joint - self.log_proposal

    def take(self, rows: Array | slice) -> "Cloud":
        return Cloud(*(part[rows] for part in self))

    @staticmethod
    def join(clouds: Sequence["Cloud"]) -> "Cloud":
        return Cloud(*map(np.concatenate, zip(*clouds, strict=True)))


@dataclass(frozen=True)
class Proposal:
    joint: Joint
    shares: Mapping[Source, float]
    """In proportion; they need not sum to one."""

    def draw(self, count: int, rng: np.random.Generator) -> Cloud:
        shares = np.array(list(self.shares.values()))
        counts = rng.multinomial(count, shares / shares.sum()).tolist()
        parts = [self._draw(source, n, rng) for source, n in zip(self.shares, counts, strict=True)]
        return self.score(rng.permutation(np.concatenate(parts)))

    def score(self, points: Array) -> Cloud:
        log_prior, log_joint = self.joint.score(points)
        possible, total = log_joint > -np.inf, sum(self.shares.values())
        density = np.full(np.count_nonzero(possible), -np.inf)
        for source, share in self.shares.items():
            if isinstance(source, Mixture):
                part: Array | None = source.log_prob(points[possible])
            elif source == "prior":
                part = log_prior[possible]
            else:
                part = self.joint.log_learned(points[possible])
            assert part is not None
            density = np.logaddexp(density, np.fmax(part, -np.inf) + math.log(share / total))
        log_proposal = np.zeros(len(points))
        log_proposal[possible] = density
        return Cloud(points, log_joint, log_proposal)

    def led_by(self, mixture: Mixture, share: float) -> "Proposal":
        """This proposal, with `share` of its draws handed to a new mixture."""
        rest = (1 - share) / sum(self.shares.values())
        return Proposal(
            self.joint, {mixture: share} | {s: rest * n for s, n in self.shares.items()}
        )

    def without_network(self) -> "Proposal":
        return Proposal(self.joint, {s: n for s, n in self.shares.items() if s != "network"})

    def _draw(self, source: Source, count: int, rng: np.random.Generator) -> Array:
        if isinstance(source, Mixture):
            return source.draw(count, rng)
        return (self.joint.draw_prior if source == "prior" else self.joint.draw_learned)(count, rng)
