"""One site's value and its term of the log density, for NumPy and JAX alike."""

from typing import Any, NamedTuple

from foerster_async.density.censoring import log_mass
from foerster_async.density.centring import Centring
from foerster_async.density.transforms import Transform, constrain
from foerster_async.model.distributions.namespaces import Namespace, arrays


class Form(NamedTuple):
    """What a site's term is made of. Sites of equal form share compiled code."""

    transform: Transform | None
    """From its coordinates to its values, if it has coordinates that are not its values."""
    scored: bool
    """Some of its values are set outright: data, labels being summed, or a vector's gaps."""
    whole: bool
    """All its elements are treated alike, so it needs no masks."""
    event_axes: int


class Inputs(NamedTuple):
    """The arrays that a term reads beside its distribution. Those that it lacks are None."""

    point: Any = None
    offset: Any = None
    tracking: Any = None
    sd: Any = None
    growth: Any = None
    """These four are a `Centring`."""
    free: Any = None
    """Which elements come from `point`."""
    known: Any = None
    counted: Any = None
    """Which elements come from `known`."""
    low: Any = None
    high: Any = None
    """The intervals of elements that count by their mass."""

    @property
    def centring(self) -> Centring:
        return Centring(self.offset, self.tracking, self.sd, self.growth)


def value_and_term(
    xp: Namespace, form: Form, distribution: Any, given: Inputs
) -> tuple[Any, Any, Any]:
    """The site's value; and for each event its log density, and whether it is possible.

    The log density is None if the distribution turns out to have none.
    """
    term: Any = 0.0
    value, possible = given.known, True
    if form.scored and xp is arrays:
        term = distribution.log_prob(value)
    elif form.scored:
        term, possible = distribution.log_density(xp, value)
    valid = distribution.valid() if xp is arrays else distribution.valid(xp)
    if term is None:
        return value, None, valid
    if form.whole:
        if form.transform:
            value, term = constrain(xp, form.transform, distribution, given.point, given.centring)
        return value, term, valid & possible

    def events(mask: Any) -> Any:
        return mask.any(tuple(range(-form.event_axes, 0))) if form.event_axes else mask

    counted = events(given.counted)
    term, possible = xp.where(counted, term, 0.0), (valid & possible) | ~counted
    if form.transform:
        moved, own = constrain(xp, form.transform, distribution, given.point, given.centring)
        value = xp.where(given.counted, value, moved) if form.scored else moved
        free = events(given.free)
        term, possible = xp.where(free, own, term), possible & (valid | ~free)
    if given.low is not None:
        if (mass := log_mass(xp, distribution, given.low, given.high)) is None:
            return value, None, valid
        censored = xp.isfinite(given.low) | xp.isfinite(given.high)
        term, possible = xp.where(censored, mass, term), possible & (valid | ~censored)
    return value, term, possible
