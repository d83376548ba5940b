"""The sites that a round may set, and their prior as a map from standard normal coordinates."""

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np
import scipy  # its submodules load on first use

from foerster_async.compiler.interpreter import Interpreter, Site
from foerster_async.compiler.task import Task
from foerster_async.data.numbers import Numbers
from foerster_async.errors import UnsupportedError
from foerster_async.estimators.posterior import Features
from foerster_async.model.distributions import Distribution, Implicit
from foerster_async.model.names import Name, parts
from foerster_async.model.supports import Array, Shape
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream, generator
from foerster_async.simulation.replay import Replay
from foerster_async.simulation.rows import require_parameters

MOST_COORDINATES, MOST_WITH_NUISANCES = 32, 16
SORTED_DRAWS, PROBES = 2**14, 4
NOISE_AT_ONCE = 2**21


class NothingToSet(UnsupportedError):
    """The simulator has no parameters that could be chosen for it."""


class Independent:
    """The prior of a site that depends on no other, as a function of `size` coordinates."""

    def __init__(self, distribution: Distribution, shape: Shape) -> None:
        self._distribution = distribution
        batch = shape[: len(shape) - len(distribution.event_shape)]
        self._noise_shape = batch + distribution.noise_shape
        # A scalar drawn from several noises need not be a smooth function of them. So it gets one
        # coordinate, which sets its quantile.
        self._by_quantile = not distribution.event_shape and self._noise_shape != shape
        self._shape = shape if self._by_quantile else self._noise_shape
        self.size = math.prod(self._shape)

    def __call__(self, points: Array) -> Array:
        points = points.reshape(len(points), *self._shape)
        if not self._by_quantile:
            return np.asarray(self._distribution.push(points))
        places = scipy.special.ndtr(points) * (SORTED_DRAWS - 1)
        below = np.minimum(places.astype(int), SORTED_DRAWS - 2)
        low, high = (np.take_along_axis(self._sorted, at, 0) for at in (below, below + 1))
        return low + (places - below) * (high - low) if low.dtype.kind == "f" else low

    @functools.cached_property
    def _sorted(self) -> Array:
        noise = generator(0, Stream.FOCUS).standard_normal((SORTED_DRAWS, *self._noise_shape))
        draws = np.asarray(self._distribution.push(noise))
        keys = draws.astype(str) if draws.dtype == object else draws
        return np.take_along_axis(draws, np.argsort(keys, 0), 0)


@dataclass(frozen=True, eq=False)
class SettableSites:
    """Independent sites come first among the coordinates, and then the noise of the others."""

    task: Task
    inputs: Mapping[Name, Array]
    """The known inputs, as columns of one row."""
    independent: Mapping[Name, Independent]
    dependent: tuple[Site, ...]
    """Those that the traced program computes from earlier ones."""
    probes: int = 0
    """How many runs of the simulator it took to find the priors."""

    @functools.cached_property
    def numbers(self) -> Numbers:
        return Numbers(self.task.problem)

    @functools.cached_property
    def places(self) -> Array:
        """Of the parameters that are variables."""
        return self.numbers.mask_of(self.coordinates.keys() & self.task.schema.keys())

    @functools.cached_property
    def coordinates(self) -> dict[Name, slice]:
        sizes = {name: prior.size for name, prior in self.independent.items()}
        sizes |= {site.name: site.noise_stop - site.noise_start for site in self.dependent}
        ends = np.cumsum(list(sizes.values())).tolist()
        return dict(zip(sizes, map(slice, [0, *ends], ends), strict=False))

    @property
    def size(self) -> int:
        return max(place.stop for place in self.coordinates.values())

    @functools.cached_property
    def features(self) -> Features:
        hidden = np.zeros(self.size, bool)
        for name in self.coordinates.keys() - self.task.schema.keys():
            hidden[self.coordinates[name]] = True
        numbers, places = self.numbers, self.places
        return Features(numbers.bounded[places], numbers.classes[places], hidden)

    @np.errstate(all="ignore")
    def columns(self, points: Array) -> dict[Name, Array]:
        """What to give the simulator: the parameters at these coordinates, and the known inputs."""
        task = self.task
        columns = {
            n: np.broadcast_to(c, (len(points), *c.shape[1:])) for n, c in self.inputs.items()
        }
        columns |= {n: push(points[:, self.coordinates[n]]) for n, push in self.independent.items()}
        if not self.dependent:
            return columns
        plan = task.plan([site.name for site in self.dependent], list(columns))
        assert plan is not None
        size, batches = max(NOISE_AT_ONCE // task.noise_width, 1), []
        for start in range(0, len(points), size):
            rows = slice(start, min(start + size, len(points)))
            noise = np.zeros((rows.stop - start, task.noise_width))
            for site in self.dependent:
                own = points[rows, self.coordinates[site.name]]
                noise[:, site.noise_start : site.noise_stop] = own
            batches.append(plan.run(task.ordered_sites, Interpreter(rows, columns), noise))
        drawn = {
            s.name: np.concatenate([each[s.index] for each in batches]) for s in self.dependent
        }
        return columns | drawn

    def reals(self, points: Array) -> Array:
        """The parameters that are variables, on the real line. A row that has no value is NaN."""
        columns = self.columns(points)
        reals = self.numbers.reals(self.numbers.of(columns, len(points)), self.places)
        for name in self.coordinates:
            if columns[name].dtype.kind == "f":
                reals[~np.isfinite(columns[name]).reshape(len(points), -1).all(1)] = np.nan
        return reals


def find_parameters(
    task: Task, inputs: Mapping[Name, Array], observed: Collection[Name], job: Job
) -> SettableSites:
    """The unknowns that the data depend on, and whose prior needs none of the costly work.

    Targets come first. Other unknowns join them while the coordinates are few. Sites whose names
    differ only in their indices join together or not at all.
    """
    if task.boundary is not None:
        return _of_boundary(task, inputs, observed)
    causes = _ancestors(task, observed) - {*observed, *inputs}
    candidates = [
        name
        for name, variable in task.schema.items()
        if name in causes and task.sites[name].random
        if variable.support.drawable
    ]
    stems: dict[tuple[object, ...], list[Name]] = {}
    for name in sorted(candidates, key=lambda name: name not in task.targets):
        stems.setdefault(tuple(p for p in parts(name) if isinstance(p, str)), []).append(name)

    priors: dict[Name, Independent | None] = {}
    untraced: list[Name] = []
    for names in stems.values():
        wanted = names[0] in task.targets or not task.targets
        if (found := _traced_priors(task, names, inputs, observed)) is None:
            untraced += names if wanted and task.plan(names, list(inputs)) is None else []
        elif _size(task, priors | found) <= (MOST_COORDINATES if wanted else MOST_WITH_NUISANCES):
            priors |= found
    probed = untraced and (task.targets or not priors)
    for name, prior in _probed_priors(task, untraced, inputs, job).items() if probed else ():
        if _size(task, priors | {name: prior}) <= MOST_COORDINATES:
            priors[name] = prior
    if not priors:
        raise NothingToSet(
            "Focusing chooses the parameters of each run, and this simulator has none that can be "
            "set. Draw them with sample() before the costly work, from distributions of fa.dist or "
            f"SciPy, with at most {MOST_COORDINATES} numbers in all. Or train for every "
            "observation, without observed=."
        )
    independent = {name: prior for name, prior in priors.items() if prior is not None}
    dependent = tuple(site for site in task.ordered_sites if priors.get(site.name, 0) is None)
    return SettableSites(task, inputs, independent, dependent, PROBES if probed else 0)


def _of_boundary(
    task: Task, inputs: Mapping[Name, Array], observed: Collection[Name]
) -> SettableSites:
    assert task.boundary is not None
    priors = {
        name: Independent(prior, task.schema[name].shape)
        for name, prior in task.boundary.priors.items()
        if name not in observed and name not in inputs
    }
    if not priors:
        raise NothingToSet(
            "Focusing chooses the parameters of each run, so it has to know a boundary's priors. "
            "Give them as fa.boundary(..., priors={name: distribution}), and give the function the "
            "keyword `parameters=None`."
        )
    if (size := _size(task, priors)) > MOST_COORDINATES:
        raise NothingToSet(
            f"priors= has {size:,} numbers, and focusing takes at most {MOST_COORDINATES}. Leave "
            "some out, or train for every observation, without observed=."
        )
    require_parameters(task, [*priors, *inputs])
    return SettableSites(task, inputs, priors, ())


def _size(task: Task, priors: Mapping[Name, Independent | None]) -> int:
    sites = task.sites
    return sum(
        p.size if p else sites[n].noise_stop - sites[n].noise_start for n, p in priors.items()
    )


def _ancestors(task: Task, names: Collection[Name]) -> set[Name]:
    found, waiting = set[Name](), list(names)
    while waiting:
        new = task.parents[waiting.pop()] - found
        found |= new
        waiting += new
    return found


class _Recorder(Interpreter):
    """Keeps the distribution of each site that is drawn."""

    def __init__(self, rows: int | slice, given: Mapping[Name, Array]) -> None:
        super().__init__(rows, given)
        self.drawn: dict[Name, Distribution] = {}

    def sample(self, site: Site, distribution: Distribution, noise: Array) -> Array:
        if site.name not in self.given:
            self.drawn[site.name] = distribution
        return super().sample(site, distribution, noise)


def _traced_priors(
    task: Task, names: list[Name], inputs: Mapping[Name, Array], observed: Collection[Name]
) -> dict[Name, Independent | None] | None:
    """These sites and the random sites behind them, with None for each that depends on another."""

    def drawn_for(wanted: list[Name]) -> dict[Name, Distribution]:
        recorder = _Recorder(slice(1), inputs)
        if plan := task.plan(wanted, list(inputs)):
            plan.run(task.ordered_sites, recorder, np.zeros((1, task.noise_width)))
        return recorder.drawn

    needed = drawn_for(names)
    if (
        not needed
        or not needed.keys().isdisjoint(observed)
        or any(map(_is_opaque, needed.values()))
    ):
        return None
    if len(needed) > MOST_COORDINATES:
        return None
    priors: dict[Name, Independent | None] = {}
    for name, distribution in needed.items():
        site = task.sites[name]
        stepwise = any(axis.ordered for axis in site.plates)
        alone = not stepwise and drawn_for([name]).keys() == {name}
        priors[name] = Independent(distribution, site.shape) if alone else None
    return priors


def _probed_priors(
    task: Task, names: list[Name], inputs: Mapping[Name, Array], job: Job
) -> dict[Name, Independent]:
    """Of sites beyond the traced program: those whose distribution is the same in a few runs."""
    given = {name: np.repeat(column, PROBES, 0) for name, column in inputs.items()}
    recorders = {row: _Recorder(row, given) for row in range(PROBES)}
    noise = generator(0, Stream.FOCUS, 1).standard_normal((PROBES, task.noise_width))
    last = max(names, key=lambda name: task.sites[name].index)
    replay = Replay(task, noise, job, [last], last)
    replay.rows(np.arange(PROBES), lambda row: recorders[cast(int, row)], lambda *_: None)
    priors = {}
    for name in names:
        seen = [recorder.drawn[name] for recorder in recorders.values() if name in recorder.drawn]
        steady = len(seen) > 1 and all(_same(seen[0], other) for other in seen)
        if steady and not task.sites[name].plates and not isinstance(seen[0], Implicit):
            priors[name] = Independent(seen[0], task.sites[name].shape)
    return priors


def _is_opaque(distribution: Distribution) -> bool:
    """The elements of an implicit array may depend on each other in any way."""
    return isinstance(distribution, Implicit) and bool(distribution.event_shape)


def _same(one: Distribution, other: Distribution) -> bool:
    values = ((getattr(one, key), getattr(other, key)) for key in one.parameters)
    return type(one) is type(other) and all(np.array_equal(*pair) for pair in values)
