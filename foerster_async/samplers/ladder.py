"""Tries the samplers in order of cost, until the diagnostics of one accept its draws."""

from collections.abc import Iterator

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.samplers.importance import importance_sampling
from foerster_async.samplers.modes import LARGEST_FOR_DIFFERENCES, find_modes
from foerster_async.samplers.smc import tempered_smc
from foerster_async.samplers.starts import candidates
from foerster_async.samplers.target import Evidence, Sample, Target

LARGEST_FOR_MODES = 32
"""Beyond this size HMC goes first: finite differences cost more than compiling a gradient."""
LARGEST_FOR_TEMPERING = 8
"""Up to this size, tempering is quicker than compiling a gradient."""
LARGEST_WITHOUT_GRADIENT = 1024
"""Beyond this size tempering is not tried, so only HMC is left."""
PROBED_POINTS = 64
"""How many dispersed points are tried, at first, to see whether a target is possible anywhere."""
IMPOSSIBLE = "it found almost no values that could give this observation"
TOO_LARGE = f"it has no usable gradient, which more than {LARGEST_WITHOUT_GRADIENT:,} unknowns need"
DIED_OUT = "some values can give this observation, but the samplers could not explore them"


def better(earlier: Sample | None, later: Sample) -> Sample:
    """The later sample, unless it is in doubt too and has fewer effective draws."""
    return earlier if earlier and later.doubt and earlier.ess > later.ess else later


def samples(target: Target, draws: int, rng: np.random.Generator) -> Iterator[Sample]:
    """Samples of `draws` points, as each method finds them.

    There may be none, and `why_no_sample` then gives the cause.
    """
    if not target.size:
        yield from _without_unknowns(target, draws)
        return
    hmc_untried = target.has_gradient
    if hmc_untried and (target.has_funnel or target.size > LARGEST_FOR_MODES) and target.traced():
        yield from _by_gradient(target, None, draws, rng)
        if target.size > LARGEST_FOR_DIFFERENCES:
            return
        hmc_untried = False
    if target.has_funnel:
        pilot = next(tempered_smc(target, None, 1000, rng), None)
        target = target if pilot is None else target.recentred(pilot.points)[0]

    modes = find_modes(target, rng) if target.size <= LARGEST_FOR_DIFFERENCES else None
    one_mode = modes is not None and modes.complete and len(modes.laplace.shares) == 1
    if modes is not None and modes.complete and not target.has_funnel:
        yield from importance_sampling(target, modes.proposal, draws, rng)
    # Chains cannot weigh modes against each other, and tempering can.
    if hmc_untried and modes and one_mode and target.size > LARGEST_FOR_TEMPERING:
        yield from _by_gradient(target, modes.laplace.draw(100, rng), draws, rng)
        hmc_untried = False
    if target.size <= LARGEST_WITHOUT_GRADIENT:
        yield from tempered_smc(target, modes.proposal if modes else None, draws, rng)
    if hmc_untried and one_mode:
        yield from _by_gradient(target, None, draws, rng)


def why_no_sample(target: Target, rng: np.random.Generator) -> str:
    """The cause, where `samples` gave none. One possible point shows that it is not the data."""
    if not target.size or not len(candidates(target, PROBED_POINTS, PROBED_POINTS, rng).points):
        return IMPOSSIBLE
    too_large = target.size > LARGEST_WITHOUT_GRADIENT
    return TOO_LARGE if too_large and not (target.has_gradient and target.traced()) else DIED_OUT


def _without_unknowns(target: Target, draws: int) -> Iterator[Sample]:
    (log_density,) = target.log_density(np.zeros((1, 0))).tolist()
    if log_density > -np.inf:
        yield Sample(target, np.zeros((draws, 0)), "direct", draws, None, Evidence(log_density, 0))


def _by_gradient(
    target: Target, starts: Array | None, draws: int, rng: np.random.Generator
) -> Iterator[Sample]:
    from foerster_async.samplers.hmc import hmc  # it imports JAX, which is slow

    return hmc(target, starts, draws, rng) if target.traced() else iter(())
