"""Runs of the simulator at given coordinates, and the way from its runs back to coordinates."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from foerster_async.compiler.interpreter import Enough, Interpreter, Rows, Site
from foerster_async.density.centring import Centring, standardise
from foerster_async.density.factorization import GUARD, fails
from foerster_async.density.terms import Form, Inputs, value_and_term
from foerster_async.density.transforms import Transform, constrain, transform_for, unconstrain
from foerster_async.density.unknowns import Role, Unknowns, no_density
from foerster_async.model.distributions import Distribution
from foerster_async.model.distributions.namespaces import arrays
from foerster_async.model.names import Name
from foerster_async.model.supports import Array

_NONE = Centring(None, None, None)


@dataclass(frozen=True)
class Run:
    """What the rows of one run are given, and where they leave their results."""

    unknowns: Unknowns
    data: Mapping[Name, Array]
    """The observation's columns, of one row."""
    points: Array | None
    centring: Array
    """The parts of a `Centring` as rows, with a column for each coordinate."""
    totals: Array
    """Each row's log density, or just -inf where it is impossible."""
    values: Mapping[Name, Array] = field(default_factory=dict)
    """Columns for unknowns that are not to come from `points`."""


class _Conditioned(Interpreter):
    """Observed elements keep their values. An impossible row gets -inf, and ends there."""

    def __init__(self, rows: Rows, run: Run) -> None:
        super().__init__(rows)
        self._run = run
        self._single = isinstance(rows, int)
        self._totals = run.totals[rows : rows + 1] if isinstance(rows, int) else run.totals[rows]
        self._totals[:] = 0
        self.given = _Given(run, len(run.totals))

    def deterministic(self, site: Site, value: Any) -> Any:
        if site.name[0] == GUARD:
            counted = self._run.unknowns.guards.get(site.index, True)
            self._require(~(fails(arrays, value) & counted), site.shape)
        return value

    def _data(self, site: Site) -> Any:
        """With one row for a batch, so that what depends on the data alone is computed once."""
        column = self._run.data[site.name]
        return column[0] if self._single else column

    def _coordinates(self, role: Role, distribution: Distribution) -> tuple[Transform, Any, Any]:
        assert role.columns is not None and self._run.points is not None
        transform = self._transform(role, distribution)
        point = self._run.points[self.rows][..., role.columns]
        recentred = transform is Transform.RECENTRED
        return (
            transform,
            point,
            Centring(*self._run.centring[:, role.columns]) if recentred else _NONE,
        )

    def _transform(self, role: Role, distribution: Distribution) -> Transform:
        return Transform.IDENTITY if role.partial else role.transform or transform_for(distribution)

    def _add(self, term: Any, shape: tuple[int, ...]) -> None:
        """Adds a term for each event. It broadcasts to `shape`, after any axis of rows."""
        if shape:
            full = np.shape(term)[: -len(shape)] + shape
            term = term if np.shape(term) == full else np.broadcast_to(term, full)
            term = term.sum(tuple(range(-len(shape), 0)))
        self._totals += term
        if self._single and not self._totals[0] > -math.inf:
            raise Enough

    def _require(self, possible: Any, shape: tuple[int, ...]) -> None:
        if possible is not True and not np.all(possible):
            self._add(np.where(possible, 0.0, -np.inf), shape)

    def _plain(self, value: Any) -> Any:
        """As the simulator expects it. It may write into an array that it is given."""
        if not self._single or not isinstance(value, np.ndarray | np.generic):
            return value
        return value.copy() if value.ndim else value.item()


class _Given(dict[Name, Array]):
    """Whole columns, for the sites that a plan reads without running them."""

    def __init__(self, run: Run, count: int) -> None:
        self._run = run
        self._count = count

    def __bool__(self) -> bool:
        return True

    def __missing__(self, name: Name) -> Array:
        column = self._run.values.get(name)
        column = self._run.data[name] if column is None else column
        return np.broadcast_to(column, (self._count, *column.shape[1:]))


class Scorer(_Conditioned):
    """Adds up the joint log density at the points."""

    def sample(self, site: Site, distribution: Distribution, noise: Any) -> Any:
        unknowns = self._run.unknowns
        role = unknowns.roles.get(site.index)
        if role is None or not (role.seen.any() or role.free.any()):
            return distribution.push(noise)
        known = self._data(site) if site.name in self._run.data else None
        if site.index in unknowns.inputs:
            return self._plain(known)
        transform, point, centring, counted = None, None, _NONE, role.seen
        if role.columns is not None:
            transform, point, centring = self._coordinates(role, distribution)
        if role.partial:
            transform, counted = None, role.seen | role.free
            known = np.where(role.seen, known, point)
        scored = role.partial or bool(role.seen.any())
        value, term, possible = value_and_term(
            arrays,
            Form(transform, scored, role.whole, role.event_axes),
            distribution,
            Inputs(point, *centring, role.free, known, counted),
        )
        if term is None:
            raise no_density(site)
        events = site.shape[: len(site.shape) - role.event_axes]
        self._require(possible, events)
        self._add(term, events)
        if role.has_children and not role.whole and not (both := role.seen | role.free).all():
            value = np.where(both, value, distribution.push(noise))  # a trial that does not exist
        return self._plain(value)


class Completer(_Conditioned):
    """Sets the unknowns from the points or from given values, and draws all else from the noise."""

    def sample(self, site: Site, distribution: Distribution, noise: Any) -> Any:
        events = site.shape[: len(site.shape) - len(distribution.event_shape)]
        self._require(distribution.valid(), events)
        role = self._run.unknowns.roles.get(site.index)
        if role is None:
            return distribution.push(noise)
        value = None
        if role.free.any():
            value = self._unknown(role, distribution, noise)
        if not role.whole and not (role.seen | role.free).all():
            drawn = distribution.push(noise)
            value = drawn if value is None else np.where(role.free, value, drawn)
        if role.seen.any():
            data = self._data(site)
            value = data if value is None else np.where(role.seen, data, value)
        return self._plain(value)

    def _unknown(self, role: Role, distribution: Distribution, noise: Any) -> Any:
        if (column := self._run.values.get(role.site.name)) is not None:
            return self.select(column)
        if self._run.points is None or role.columns is None:
            return distribution.push(noise)
        transform, point, centring = self._coordinates(role, distribution)
        if transform is Transform.IDENTITY:
            return point
        return constrain(arrays, transform, distribution, point, centring)[0]


class Locator(Completer):
    """Draws or is given the unknowns, and writes their coordinates into `found`."""

    def __init__(self, rows: Rows, run: Run, found: Array, rng: np.random.Generator) -> None:
        super().__init__(rows, run)
        self._found = found[rows]
        self._rng = rng

    def _unknown(self, role: Role, distribution: Distribution, noise: Any) -> Any:
        value = super()._unknown(role, distribution, noise)
        if role.columns is None:
            return value
        transform, point = self._transform(role, distribution), None
        if transform is not Transform.NOISE or role.site.name in self._run.values:
            centring = Centring(*self._run.centring[:, role.columns])
            point = unconstrain(transform, distribution, value, centring, self._rng)
        _write(self._found, role, noise if point is None else point)
        return value


class Standardiser(Completer):
    """Writes the parts of `Standardised` into `found`, for each recentred coordinate."""

    def __init__(self, rows: Rows, run: Run, found: Array) -> None:
        super().__init__(rows, run)
        self._found = found[:, rows]

    def _unknown(self, role: Role, distribution: Distribution, noise: Any) -> Any:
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


class Surveyor(Interpreter):
    """Keeps an example of each site's distribution."""

    def __init__(self, rows: Rows, wanted: Collection[int], found: dict[int, Distribution]) -> None:
        super().__init__(rows)
        self._wanted = wanted
        self._found = found

    def sample(self, site: Site, distribution: Distribution, noise: Any) -> Any:
        if site.index in self._wanted:
            self._found[site.index] = distribution
        return super().sample(site, distribution, noise)
