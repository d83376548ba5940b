"""Runs of the simulator at given coordinates, and the way from its runs back to coordinates."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from foerster_async.compiler.interpreter import Enough, Interpreter, Rows, Site
from foerster_async.density.censoring import Censoring, confined, draw_between, starting_point
from foerster_async.density.centring import Centring, standardise
from foerster_async.density.factorization import GUARD, fails
from foerster_async.density.observed import Observed
from foerster_async.density.roles import Role, Unknowns, with_axes_to
from foerster_async.density.terms import Form, Inputs, value_and_term
from foerster_async.density.transforms import Transform, constrain, transform_for_row, unconstrain
from foerster_async.density.unknowns import no_density
from foerster_async.model.distributions import Distribution
from foerster_async.model.distributions.namespaces import arrays
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Shape

_NO_CENTRING = Centring(None, None, None, None)


@dataclass(frozen=True)
class Conditions:
    """What the rows of one run are given, and where they leave their results."""

    unknowns: Unknowns
    observed: Observed
    points: Array | None
    centring: Array
    """The parts of a `Centring` as rows, with a column for each coordinate."""
    totals: Array
    """Each row's log density, or just -inf where it is impossible."""
    values: Mapping[Name, Array] = field(default_factory=dict)
    """Columns for unknowns that are not to come from `points`."""


class _Conditioned(Interpreter):
    """Observed elements keep their values. An impossible row gets -inf, and ends there."""

    def __init__(self, rows: Rows, run: Conditions) -> None:
        super().__init__(rows)
        self._run = run
        self._single = isinstance(rows, int)
        self._totals = run.totals[rows : rows + 1] if isinstance(rows, int) else run.totals[rows]
        self._totals[:] = 0
        self.given = _Given(run, len(run.totals))

    def deterministic(self, site: Site, value: Any) -> Any:
        if site.name[0] == GUARD:
            self._require_of_members(~fails(arrays, value), site, site.shape)
        return value

    def _role(self, site: Site) -> Role | None:
        role = self._run.unknowns.roles.get(site.index)
        return role.of_part(site, self.part) if role and self.part else role

    def _data(self, site: Site) -> Any:
        """With one row for a batch, so that what depends on the data alone is computed once."""
        column = self._run.observed.values[site.name]
        return column[0 if self._single else slice(None), *self.part]

    def _bounds(self, site: Site) -> tuple[Array, Array]:
        low, high = self._run.observed.bounds[site.name]
        return low[self.part], high[self.part]

    def _point(self, role: Role) -> Array:
        assert role.columns is not None and self._run.points is not None
        return self._run.points[self.rows][..., role.columns]

    def _centring(self, role: Role) -> Centring:
        if role.transform is not Transform.RECENTRED:
            return _NO_CENTRING
        return Centring(*self._run.centring[:, role.columns])

    def _directly(self, role: Role, point: Array) -> tuple[Any, Any]:
        """The values of a `direct` role's unknowns, and the logs of their derivatives."""
        if role.censoring is None:
            return point, 0.0
        value, log_slope = confined(arrays, point, *self._bounds(role.site))
        if role.censoring is Censoring.SAMPLED_COUNT:
            value = np.floor(np.clip(np.nan_to_num(value), -(2**53), 2**53)).astype(int)
        return value, np.where(role.free, log_slope, 0.0)

    def _add(self, term: Any, shape: Shape) -> None:
        """Adds a term for each event. It broadcasts to `shape`, after any axis of rows."""
        if shape:
            full = np.shape(term)[: -len(shape)] + shape
            term = term if np.shape(term) == full else np.broadcast_to(term, full)
            term = term.sum(tuple(range(-len(shape), 0)))
        self._totals += term
        if self._single and not self._totals[0] > -math.inf:
            raise Enough

    def _require(self, possible: Any, shape: Shape) -> None:
        if possible is not True and not np.all(possible):
            self._add(np.where(possible, 0.0, -np.inf), shape)

    def _require_of_members(self, possible: Any, site: Site, shape: Shape) -> None:
        """The same, but nothing is required of the absent members of a plate."""
        if possible is not True and not np.all(possible):
            exists = self._run.unknowns.exists(site)
            exists = exists[self.part] if exists.ndim else exists
            self._require(possible | ~with_axes_to(exists, len(shape)), shape)

    def _plain(self, value: Any) -> Any:
        """As the simulator expects it. It may write into an array that it is given."""
        if not self._single or not isinstance(value, np.ndarray | np.generic):
            return value
        return value.copy() if value.ndim else value.item()


class _Given(dict[Name, Array]):
    """Whole columns, for the sites that a plan reads without running them."""

    def __init__(self, run: Conditions, count: int) -> None:
        self._run = run
        self._count = count

    def __bool__(self) -> bool:
        return True

    def __missing__(self, name: Name) -> Array:
        column = self._run.values.get(name)
        column = self._run.observed.values[name] if column is None else column
        return np.broadcast_to(column, (self._count, *column.shape[1:]))


class Scorer(_Conditioned):
    """Adds up the joint log density at the points."""

    def sample(self, site: Site, distribution: Distribution, noise: Array) -> Any:
        role = self._role(site)
        if role and site.index in self._run.unknowns.inputs:
            return self._plain(self._data(site))
        if role is None or not (role.seen.any() or role.free.any() or role.censored.any()):
            return distribution.push(noise)
        form, inputs = self._form_and_inputs(role, distribution)
        value, term, possible = value_and_term(arrays, form, distribution, inputs)
        if term is None:
            raise no_density(site)
        events = site.shape[: len(site.shape) - role.event_axes]
        self._require(possible, events)
        self._add(term, events)
        if value is None:
            return distribution.push(noise)
        is_read = role.has_children or self._single
        if is_read and not role.whole and not (both := role.seen | role.free).all():
            value = np.where(both, value, distribution.push(noise))  # a possible one for each gap
        return self._plain(value)

    def _form_and_inputs(self, role: Role, distribution: Distribution) -> tuple[Form, Inputs]:
        site, transform, scored = role.site, None, bool(role.seen.any())
        known = self._data(site) if scored else None
        given = Inputs(free=role.free, known=known, counted=role.seen)
        if role.direct:
            value, log_slopes = self._directly(role, self._point(role))
            self._add(log_slopes, site.shape)
            known = np.where(role.seen, known, value) if scored else value
            given, scored = Inputs(known=known, counted=role.seen | role.free), True
        elif role.columns is not None:
            transform = role.transform or transform_for_row(distribution)
            given = Inputs(self._point(role), *self._centring(role), role.free, known, role.seen)
        elif role.censoring:
            low, high = self._bounds(site)
            given = given._replace(low=low, high=high)
        return Form(transform, scored, role.whole, role.event_axes), given


class Completer(_Conditioned):
    """Sets the unknowns from the points or from given values, and draws all else from the noise."""

    def sample(self, site: Site, distribution: Distribution, noise: Array) -> Any:
        events = site.shape[: len(site.shape) - len(distribution.event_shape)]
        self._require_of_members(distribution.valid(), site, events)
        role = self._role(site)
        if role is None:
            return distribution.push(noise)
        if site.given:
            return self._plain(self._data(site))
        value = self._unknown(role, distribution, noise) if role.free.any() else None
        if not role.whole and not (role.seen | role.free).all():
            drawn = self._drawn(role, distribution, noise)
            value = drawn if value is None else np.where(role.free, value, drawn)
        if role.seen.any():
            data = self._data(site)
            value = data if value is None else np.where(role.seen, data, value)
        return self._plain(value)

    def _drawn(self, role: Role, distribution: Distribution, noise: Array) -> Any:
        """The elements on which no data depend, each inside its interval if it has one."""
        drawn = distribution.push(noise)
        if role.censoring is not Censoring.INTEGRATED or not role.censored.any():
            return drawn
        inside = draw_between(distribution, noise, *self._bounds(role.site))
        return np.where(role.censored, inside, drawn)

    def _unknown(self, role: Role, distribution: Distribution, noise: Array) -> Any:
        column = self._run.values.get(role.site.name)
        if self._run.points is None and role.censoring:
            rough = distribution.push(noise) if column is None else self.select(column)
            return self._directly(role, self._censored_point(role, rough, noise))[0]
        if column is not None:
            return self.select(column)
        if self._run.points is None or role.columns is None:
            return distribution.push(noise)
        point = self._point(role)
        if role.direct:
            return self._directly(role, point)[0]
        transform = role.transform or transform_for_row(distribution)
        if transform is Transform.IDENTITY:
            return point
        return constrain(arrays, transform, distribution, point, self._centring(role))[0]

    def _censored_point(self, role: Role, rough: Any, noise: Array) -> Array:
        if np.shape(noise) != np.shape(rough):  # the distribution needs several numbers of noise
            noise = np.reshape(noise, (*np.shape(rough), -1))[..., 0]
        return starting_point(rough, *self._bounds(role.site), noise)


class Locator(Completer):
    """Draws or is given the unknowns, and writes their coordinates into `found`."""

    def __init__(self, rows: Rows, run: Conditions, found: Array, rng: np.random.Generator) -> None:
        super().__init__(rows, run)
        self._found = found[rows]
        self._rng = rng

    def _unknown(self, role: Role, distribution: Distribution, noise: Array) -> Any:
        value = super()._unknown(role, distribution, noise)
        if role.columns is None:
            return value
        if role.direct:
            point = self._censored_point(role, value, noise) if role.censoring else value
        else:
            transform, point = role.transform or transform_for_row(distribution), None
            if transform is not Transform.NOISE or role.site.name in self._run.values:
                point = unconstrain(transform, distribution, value, self._centring(role), self._rng)
        _write(self._found, role, noise if point is None else point)
        return value


class Standardiser(Completer):
    """Writes the parts of `Standardised` into `found`, for each recentred coordinate."""

    def __init__(self, rows: Rows, run: Conditions, found: Array) -> None:
        super().__init__(rows, run)
        self._found = found[:, rows]

    def _unknown(self, role: Role, distribution: Distribution, noise: Array) -> Any:
        value = super()._unknown(role, distribution, noise)
        if role.transform is Transform.RECENTRED:
            for found, part in zip(self._found, standardise(distribution, value), strict=True):
                _write(found, role, part)
        return value


def _write(found: Array, role: Role, numbers: Any) -> None:
    """Put one number for each of a site's coordinates into their columns of `found`."""
    assert role.columns is not None
    numbers = np.broadcast_to(numbers, found.shape[:-1] + role.columns.shape)
    found[..., role.columns[role.placed]] = numbers[..., role.placed]


class ExampleKeeper(Interpreter):
    """Keeps an example of each site's distribution."""

    def __init__(self, rows: Rows, wanted: Collection[int], found: dict[int, Distribution]) -> None:
        super().__init__(rows)
        self._wanted = wanted
        self._found = found

    def sample(self, site: Site, distribution: Distribution, noise: Array) -> Any:
        if site.index in self._wanted:
            self._found[site.index] = distribution
        return super().sample(site, distribution, noise)
