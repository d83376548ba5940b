"""One model's simulations at the observation's lengths and inputs, spent where they count.

The prior is truncated to a box in the parameters' noise, outside of which no simulation resembles
the observation. The noise is standard normal, so the mass of that box is known exactly.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import scipy  # its submodules load on first use

from foerster_async.comparison.candidates import Candidate, Columns
from foerster_async.comparison.summaries import Arrays
from foerster_async.compiler.interpreter import Interpreter
from foerster_async.errors import SimulationError
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream, generator
from foerster_async.simulation.replay import replay
from foerster_async.simulation.seeding import Seeding
from foerster_async.simulation.simulate import Options, collect

MOST_PARAMETERS = 64
NEAREST, REACH = 1 / 16, 4.5
"""The box spans so many sds of the noise of that share of the rows which is nearest."""


@dataclass(frozen=True)
class _WithParameters(Seeding):
    """Each row's noise, with `values` in place at some `coordinates`."""

    coordinates: Array = field(default_factory=lambda: np.zeros(0, int))
    values: Array = field(default_factory=lambda: np.zeros((1, 0)))

    def noise(self, width: int, start: int, stop: int) -> Array:
        noise = super().noise(width, start, stop)
        noise[:, self.coordinates] = self.values.take(np.arange(start, stop), 0, mode="clip")
        return noise


@dataclass(frozen=True)
class Runs:
    """Those that succeeded."""

    columns: Columns
    parameters: Array
    """(rows, parameters): their noise."""


class Simulator:
    """Runs a candidate under its truncated prior, and counts the runs."""

    def __init__(self, candidate: Candidate, options: Options, seed: int, number: int) -> None:
        self.candidate, self.runs = candidate, 0
        self._options, self._seed, self._number = options, seed, number
        task = candidate.task
        sites = [
            site
            for site in task.ordered_sites
            if site.name not in candidate.table.values
            and not task.problem.plates_of.get(site.name)
            and site.noise_stop - site.noise_start <= MOST_PARAMETERS
        ]
        coordinates = [i for site in sites for i in range(site.noise_start, site.noise_stop)]
        self._coordinates = np.array(coordinates[:MOST_PARAMETERS], int)
        self._box = np.array([[0.0], [1.0]]).repeat(len(self._coordinates), 1)
        """The lowest and the highest quantile of each parameter's noise."""

    @property
    def log_mass(self) -> float:
        """Of the box, under the prior."""
        return float(np.log(self._box[1] - self._box[0]).sum())

    def run(self, rows: int, job: Job, block: int = 1) -> Runs:
        """Each `block` of consecutive rows has the same parameters."""
        candidate, task, path = self.candidate, self.candidate.task, (self._number, self.runs)
        rng = generator(self._seed, Stream.COMPARE, *path)
        low, high = self._box
        quantiles = rng.uniform(low, high, (math.ceil(rows / block), len(low)))
        values = scipy.special.ndtri(quantiles.clip(1e-16, 1 - 1e-16)).repeat(block, 0)
        given = {name: candidate.table.values[name].repeat(rows, 0) for name in candidate.inputs}
        seeding = _WithParameters(
            self._seed, Stream.COMPARE, path, given, coordinates=self._coordinates, values=values
        )
        self.runs += rows
        if task.simulator is None and task.program is not None:
            noise, names = seeding.noise(task.noise_width, 0, rows), list(candidate.data)
            columns = replay(
                task, noise, lambda part: Interpreter(part, given), job, names, [*given]
            )
            return Runs(columns, values[:rows])
        try:
            made = collect(task, range(rows), seeding, self._options, job)
            return Runs(made.bank().columns, values[made.kept_indices()])
        except SimulationError as error:
            error.add_note(f"While simulating the model {candidate.name!r}.")
            raise

    def narrow(self, parameters: Array, statistics: Array) -> bool:
        """Shrink the box if that halves its mass. The observation's statistics are zero.

        Each parameter is predicted from the statistics. It keeps the range that it has in the rows
        whose prediction is nearest to the observation's, which is wider than its posterior.
        """
        ranks = _ranks(np.vstack([np.zeros(statistics.shape[1]), statistics]))
        gram = ranks[1:].T @ ranks[1:] + 1e-4 * len(ranks) * np.eye(ranks.shape[1])
        predicted = ranks @ np.linalg.solve(gram, ranks[1:].T @ _ranks(parameters))
        count = max(int(NEAREST * len(parameters)), 32)
        nearest = np.argsort(np.abs(predicted[1:] - predicted[0]), 0)[:count]
        near = np.take_along_axis(parameters, nearest, 0)
        centre, reach = near.mean(0), REACH * near.std(0)
        ends = np.minimum(centre - reach, near.min(0)), np.maximum(centre + reach, near.max(0))
        box = scipy.special.ndtr(np.array(ends)).clip(*self._box)
        kept = (box[1] - box[0]) / (self._box[1] - self._box[0])
        if not 0 < kept.prod() < 0.5:
            return False
        self._box = box
        return True


def _ranks(values: Array) -> Array:
    """Of each column, between -1/2 and 1/2."""
    return (scipy.stats.rankdata(values, axis=0) - 0.5) / len(values) - 0.5


def recombined(data: Arrays, block: int, rng: np.random.Generator) -> Iterator[Arrays]:
    """Endless new data sets: each trial is taken from a random row with the same parameters.

    They are true simulations if trials are independent given the parameters, and they reach far
    into the tails at no cost in runs. Trials lie along the longest first axis.
    """
    rows, trials = len(next(iter(data.values()))), trial_count(data)
    first_of_block = np.arange(rows)[:, None] // block * block
    while True:
        source = first_of_block + rng.integers(block, size=(rows, trials))
        yield {
            name: values[source, np.arange(trials)] if values.shape[1:2] == (trials,) else values
            for name, values in data.items()
        }


def trial_count(data: Arrays) -> int:
    return max((*values.shape, 1)[1] for values in data.values())
