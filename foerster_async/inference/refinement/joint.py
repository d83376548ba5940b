"""The joint density of the unknowns and the data, over points of plain coordinates."""

import dataclasses
import math
from collections.abc import Container, Iterator, Mapping, Sequence

import numpy as np

from foerster_async.errors import SimulationError, UnsupportedError
from foerster_async.inference.density import log_slopes, slot_density
from foerster_async.inference.query import Query
from foerster_async.inference.refinement.runs import DATA, INSTEAD, PRIOR, Runner, Setting
from foerster_async.inference.refinement.unknowns import Unknowns
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Embedding
from foerster_async.simulation.tables import Table
from foerster_async.training.fitted import Fitted
from foerster_async.training.transforms import Counting

CHUNK_VALUES = 2**20
COMPARED_ROWS = 64
ATTEMPTS = 100


class Joint:
    """A point is some of the network's slots, and then some noise. A label is its code.

    The "prior" is the law of the simulator's own draws with the observed sites held fixed. A point
    of NaN stands for a run that failed, and has no density.
    """

    def __init__(
        self, fitted: Fitted, observation: Table, unknowns: Unknowns, runner: Runner
    ) -> None:
        self.runner = runner
        self._fitted = fitted
        self._observation = observation
        self._query = Query.of(fitted, observation)
        self._unknowns = unknowns
        slots = fitted.codec.slots
        self._asked, loose = (
            slots.mask({name: mask[None] for name, mask in masks.items()}, 1)[0]
            for masks in (unknowns.slots, unknowns.loose)
        )
        self._slots = int(self._asked.sum())
        self._loose = np.flatnonzero(loose[self._asked])
        self._noise = np.concatenate([np.zeros(0, int), *unknowns.noise])
        self._reach = list(unknowns.seen | unknowns.slots)
        self.classes = np.append(slots.layout.classes[self._asked], np.zeros_like(self._noise))
        """For each coordinate, its number of labels, or 0."""
        self.batched = not self._reach or runner.task.plan(self._reach) is not None

    @property
    def size(self) -> int:
        return len(self.classes)

    def score(self, points: Array) -> tuple[Array, Array]:
        """The log prior and the log joint density. Both are -inf at an impossible point."""
        log_prior, log_joint = np.zeros((2, len(points)))
        for rows in self._chunks(len(points)) if self._reach else ():
            log_prior[rows], log_joint[rows] = self._score(points[rows])
        if np.isposinf(log_joint).any():
            raise UnsupportedError(
                "The density of the observed "
                f"{', '.join(map(repr, list(self._unknowns.seen)[:8]))} is infinite: "
                "a value lies on a bound of its distribution. Give the value before it was rounded."
            )
        return log_prior, log_joint

    def draw_prior(self, count: int, rng: np.random.Generator) -> Array:
        points, unknowns = np.empty((count, self.size)), self._unknowns
        for rows in self._chunks(count):
            part = points[rows]
            noise = rng.standard_normal((len(part), self.runner.task.noise_width))
            part[:] = 0
            part[:, self._loose] = loose = rng.logistic(size=(len(part), len(self._loose)))
            if self._slots:
                drawn = self._decode(self._full(part), list(unknowns.loose))
                setting = self._setting(len(part), drawn, unknowns.loose, [DATA])
                totals, columns = self.runner.run(noise, setting, self._reach, list(unknowns.slots))
                part[:, : self._slots] = self._encode(columns, totals[DATA] > -np.inf, rng)
                part[:, self._loose] = loose
            part[:, self._slots :] = noise[:, self._noise]
        return points

    def draw_learned(self, count: int, rng: np.random.Generator) -> Array:
        """The slots from the network, and the noise from its prior."""
        fitted, query = self._fitted, self._query
        points = np.empty((count, self.size))
        points[:, self._slots :] = rng.standard_normal((count, len(self._noise)))
        arguments = fitted.parameters, query.values, query.observed, self._asked[None]
        for rows in self._chunks(count) if self._slots else ():
            drawn = fitted.network.draw(*arguments, len(points[rows]), [rng], self.runner.check)
            points[rows, : self._slots] = drawn[0][:, self._asked]
        return points

    def log_learned(self, points: Array) -> Array | None:
        """The density of `draw_learned`, if the network has one."""
        density = _log_normal(points[:, self._slots :])
        for rows in self._chunks(len(points)) if self._slots else ():
            self.runner.check()
            full = self._full(points[rows])
            part = slot_density(self._fitted, self._query, full, self._asked, self.runner.job)
            if part is None:
                return None
            density[rows] += part
        return density

    def locate(self, columns: Mapping[Name, Array], count: int, rng: np.random.Generator) -> Array:
        """Points for the first draws of a posterior, with noise from its prior."""
        first = {name: columns[name][:count] for name in self._unknowns.slots}
        noise = rng.standard_normal((count, len(self._noise)))
        return np.hstack([self._encode(first, np.ones(count, bool), rng), noise])

    def require_repeatable(self, points: Array) -> None:
        """Refuse a density that moves with randomness from outside the sites."""
        runner, task = self.runner, self.runner.task
        if all(task.sites[name].index < task.unseen_from for name in self._reach):
            return
        first = self.score(points[:COMPARED_ROWS])[1]
        runner.seeding = dataclasses.replace(runner.seeding, path=(1,))
        if not np.allclose(first, self.score(points[:COMPARED_ROWS])[1], rtol=1e-6, atol=1e-6):
            site = task.ordered_sites[task.unseen_from]
            raise UnsupportedError(
                f"From site {site.name!r} at {site.location} on, the simulator is implicit: it has "
                "randomness outside its sites (an await, rng() or an unseeded generator), so it "
                "has no density, which refine needs. Draw that randomness with sample(). "
                f"Otherwise: {INSTEAD}"
            )

    def complete(
        self, points: Array, names: Sequence[Name], rng: np.random.Generator
    ) -> tuple[dict[Name, Array], float]:
        """The sites in `names` for each point, and the share of those runs that did not fail.

        Rejecting the failures conditions on success, as dropping them from training did.
        """
        runner, parts, kept, tried = self.runner, [], 0, 0
        while kept < len(points):
            for rows in self._chunks(len(points)):
                part = points[rows]
                noise = rng.standard_normal((len(part), runner.task.noise_width))
                noise[:, self._noise] = part[:, self._slots :]
                drawn = self._decode(self._full(part), list(self._unknowns.slots))
                setting = self._setting(len(part), drawn, self._unknowns.slots, [])
                runner.seeding = dataclasses.replace(runner.seeding, path=(2, tried))
                totals, columns = runner.run(noise, setting, names, names)
                good = (totals[DATA] > -np.inf) & self._inside(columns, len(part))
                parts += [{n: column[good] for n, column in columns.items()}] if good.any() else []
                kept, tried = kept + int(good.sum()), tried + len(part)
            if tried > ATTEMPTS * max(kept, 10):
                raise SimulationError(
                    f"The simulator failed in {tried - kept:,} of {tried:,} runs from the refined "
                    "draws, after the observed sites. Keep its later sites valid for these values."
                )
        columns = {n: np.concatenate([part[n] for part in parts])[: len(points)] for n in names}
        return columns, kept / tried

    def _score(self, points: Array) -> tuple[Array, Array]:
        unknowns, count = self._unknowns, len(points)
        noise = np.broadcast_to(0.0, (count, self.runner.task.noise_width))
        if len(self._noise):
            noise = noise.copy()
            noise[:, self._noise] = np.nan_to_num(points[:, self._slots :])
        full = self._full(points)
        drawn = self._decode(full, list(unknowns.slots))
        setting = self._setting(count, drawn, unknowns.slots, [PRIOR, DATA])
        totals, _ = self.runner.run(noise, setting, self._reach, exploring=True)
        with np.errstate(all="ignore"):
            volume = self._log_volume(full, drawn)
            loose = points[:, self._loose]
            shared = totals[PRIOR] + volume.sum(1) + _log_normal(points[:, self._slots :])
            stand_in = -np.logaddexp(0, loose) - np.logaddexp(0, -loose) - volume[:, self._loose]
            log_prior, log_joint = shared + stand_in.sum(1), shared + totals[DATA]
        possible = np.isfinite(log_prior) & (log_joint > -np.inf) & np.isfinite(points).all(1)
        return np.where(possible, log_prior, -np.inf), np.where(possible, log_joint, -np.inf)

    def _log_volume(self, full: Array, drawn: Mapping[Name, Array]) -> Array:
        """For each unknown slot, what turns its value's density or mass into its own density."""
        codec, slots = self._fitted.codec, self._fitted.codec.slots
        reals = codec.scaling.inverse(full, slice(None))
        volume = -log_slopes(self._fitted, reals, drawn)
        for name, counts in drawn.items():
            if isinstance(transform := slots.transforms[name], Counting):
                spread = np.sinh(reals[:, slots.of[name]]).reshape(counts.shape)
                volume[:, slots.of[name]] += transform.log_spread(spread, counts).reshape(
                    len(full), -1
                )
        return volume[:, self._asked]

    def _setting(
        self,
        count: int,
        drawn: Mapping[Name, Array],
        chosen: Mapping[Name, Array],
        totals: Container[int],
    ) -> Setting:
        """The observed and the `chosen` elements are set, and `totals` are computed."""
        seen, given, only = self._unknowns.seen, dict(drawn), {}
        for name in seen:
            value = self._observation.values[name]
            given[name] = np.broadcast_to(value, (count, *value.shape[1:]))
            if name in drawn:
                given[name] = np.where(seen[name], value, drawn[name])
        for name in given:
            known = np.logical_or(seen.get(name, False), chosen.get(name, False))
            unread = totals and name in self._unknowns.leaves  # no density depends on its gaps
            if not unread and not known.all():
                only[name] = known
        terms = {n: [t for t in ts if t[0] in totals] for n, ts in self._unknowns.terms.items()}
        return Setting(given, only, terms)

    def _full(self, points: Array) -> Array:
        full = np.zeros((len(points), len(self._asked)))
        full[:, self._asked] = np.nan_to_num(points[:, : self._slots])
        return full

    def _decode(self, full: Array, names: Sequence[Name]) -> dict[Name, Array]:
        with np.errstate(all="ignore"):
            return {name: self._fitted.codec.decode(full, name) for name in names}

    def _encode(
        self, columns: Mapping[Name, Array], good: Array, rng: np.random.Generator
    ) -> Array:
        codec = self._fitted.codec
        points = np.full((len(good), self._slots), np.nan)
        if good.any():
            with np.errstate(all="ignore"):
                kept = {name: column[good] for name, column in columns.items()}
                reals = codec.slots.reals(kept, int(good.sum()), rng)
                points[good] = codec.scaling.forward(reals)[:, self._asked]
        return points

    def _inside(self, columns: Mapping[Name, Array], count: int) -> Array:
        inside, schema = np.ones(count, bool), self._fitted.problem.schema
        for name, column in columns.items():
            if name in schema and not isinstance(schema[name].support, Embedding):
                inside &= schema[name].support.contains(column).reshape(count, -1).all(1)
        return inside

    def _chunks(self, count: int) -> Iterator[slice]:
        width = max(self.runner.task.noise_width, len(self._asked))
        size = min(max(CHUNK_VALUES // width, 64), 8192)
        return (slice(start, start + size) for start in range(0, count, size))


def _log_normal(noise: Array) -> Array:
    return -0.5 * (noise**2 + math.log(2 * math.pi)).sum(1)
