"""Bayes factors from simulations alone.

First each prior is narrowed around the observation. Then classifiers learn to tell each model's
simulations from those of the leading model, in rounds of ever more, until they are precise.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from foerster_async.comparison.candidates import Candidate, Readout
from foerster_async.comparison.classifier import Classifier, Ratio, Simulated
from foerster_async.comparison.misfit import misfit
from foerster_async.comparison.simulating import Simulator, recombined, trial_count
from foerster_async.comparison.summaries import Arrays, Summaries, differ
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job

PILOT_ROWS, FEWEST_PILOT_ROWS, MOST_PILOTS = 1024, 128, 10
FEWEST_SIMULATIONS = 1000
BLOCK, COPIES = 16, 32
"""So many rows share their parameters, and each stands for so many recombined ones."""
BATCH_VALUES, MOST_RECOMBINED_VALUES, MOST_POOLED = 2**22, 2**29, 2**25
WANTED_ERROR, WANTED_ERROR_IN_TAIL, TAIL = 0.15, 0.1, 3.0
"""Past a log Bayes factor of `TAIL`, few of the weaker model's simulations come near the data. A
classifier then understates the factor until it has many, so they are recombined."""
NEGLIGIBLE = math.log(1e-3)
"""A model whose log Bayes factor is surely below this needs no precise one."""


@dataclass(frozen=True)
class Estimate:
    log_factor: float
    """Against the leading model."""
    error: float
    misfit: str | None


def pilot_rows(candidates: Sequence[Candidate]) -> int:
    """Enough simulations to see what these models make, and fewer if they are large."""
    fitting = BATCH_VALUES // max(each.size for each in candidates)
    return max(min(PILOT_ROWS, fitting), FEWEST_PILOT_ROWS)


def bayes_factors(
    simulators: Sequence[Simulator],
    limits: Sequence[int],
    seconds: float,
    rng: np.random.Generator,
    job: Job,
) -> list[Estimate]:
    """Each model is run at most as often as its limit says.

    No round but the first is begun that would end after the job has run for `seconds`.
    """
    candidates = [each.candidate for each in simulators]
    readout = Readout(candidates, candidates[0].table.values)
    pilot = min(pilot_rows(candidates), min(limits) // 8)

    def run(simulator: Simulator, rows: int, block: int = 1) -> tuple[Arrays, Array]:
        runs = simulator.run(rows, job, block)
        job.report("compare", sum(each.runs for each in simulators), None)
        return readout(runs.columns), runs.parameters

    pilots = [run(each, pilot) for each in simulators]
    moving = list(range(len(simulators)))
    while moving:
        summaries = Summaries(readout.observed, [data for data, _ in pilots], rng, job.check)
        moving = [
            i
            for i in moving
            if simulators[i].runs < min(limits[i] // 2, MOST_PILOTS * pilot)
            and simulators[i].narrow(pilots[i][1], summaries(pilots[i][0]))
        ]
        for i in moving:
            pilots[i] = run(simulators[i], pilot)
    misfits = [misfit(readout.observed, data, rng, job.check) for data, _ in pilots]
    if not summaries.labels:  # every model makes exactly these data
        return [Estimate(0.0, 0.0, found) for found in misfits]
    pools = [_Pool(summaries, readout.observed, rng) for _ in simulators]
    for pool, (data, _) in zip(pools, pilots, strict=True):
        pool.add(data, pilot, 1)

    contest = _Contest(pools, np.array([each.log_mass for each in simulators]), rng, job)
    wanted, batch = set(range(len(pools))), max(BATCH_VALUES // max(c.size for c in candidates), 1)
    ratios = [Ratio()] * len(pools)
    while True:
        began = job.seconds
        in_tail = any(_in_tail(ratios[i]) for i in wanted)
        for i in sorted(wanted):
            simulator, pool = simulators[i], pools[i]
            stop = min(simulator.runs + max(pool.runs, 3 * pilot), limits[i])
            while (rows := min(stop - simulator.runs, batch)) > 0:
                block = BLOCK if in_tail and pool.recombines and rows >= 4 * BLOCK else 1
                rows -= rows % block
                pool.add(run(simulator, rows, block)[0], rows, block)
        ratios = contest.ratios(wanted)
        wanted = {i for i in contest.in_need(ratios) if simulators[i].runs < limits[i]}
        if not wanted or job.seconds + 2 * (job.seconds - began) > seconds:
            break
    return [Estimate(r.log, r.error, found) for r, found in zip(ratios, misfits, strict=True)]


def _in_tail(ratio: Ratio) -> bool:
    return ratio.log < -TAIL


class _Pool:
    """The statistics of one model's simulations, recombined for as long as that changes nothing."""

    def __init__(self, summaries: Summaries, observed: Arrays, rng: np.random.Generator) -> None:
        self._summaries, self._rng = summaries, rng
        self.recombines = trial_count(observed) > 2
        self.runs = self._attempts = 0
        size = sum(values.size for values in observed.values())
        self._most = min(MOST_RECOMBINED_VALUES // size, MOST_POOLED // len(summaries.labels))
        self._parts: list[tuple[Array, Array]] = []

    def add(self, data: Arrays, rows: int, block: int) -> None:
        """`data` has the runs that succeeded, out of `rows`."""
        statistics = self._summaries(data)
        blocks = self.runs + np.arange(len(statistics)) // block
        self.runs += rows
        self._keep(statistics, blocks, rows)
        self.recombines &= len(statistics) == rows
        copies = COPIES - 1 if block > 1 and self.recombines else 0
        for number, copy in zip(range(copies), recombined(data, block, self._rng), strict=False):
            mixed, shape = self._summaries(copy), (rows // block, block, -1)
            if not number and _changed(statistics.reshape(shape), mixed.reshape(shape)):
                self.recombines = False
                return
            self._keep(mixed, blocks, rows)
        self.recombines &= self._attempts < self._most

    def simulated(self) -> Simulated:
        statistics, blocks = map(np.concatenate, zip(*self._parts, strict=True))
        self._parts = [(statistics, blocks)]
        return Simulated(statistics, blocks, self._attempts)

    def _keep(self, statistics: Array, blocks: Array, rows: int) -> None:
        self._parts.append((statistics.astype(np.float32), blocks))
        self._attempts += rows


def _changed(original: Array, mixed: Array) -> bool:
    """Dependent trials show best in how much a statistic varies while the parameters do not.

    Recombined rows share one trial in `BLOCK`, which makes them a little more alike in any case.
    """
    first, second = (each - each.mean(1, keepdims=True) for each in (original, mixed))
    return differ(original, mixed) or differ(first, second, allowed=1 / BLOCK)


class _Contest:
    """A classifier between each model and the one with most evidence."""

    def __init__(
        self, pools: Sequence[_Pool], masses: Array, rng: np.random.Generator, job: Job
    ) -> None:
        """`masses` are the logs of how much of each prior its simulations come from."""
        self._pools, self._masses, self._rng, self._job = pools, masses, rng, job
        self._leader = 0
        self._classifiers: dict[tuple[int, int], Classifier] = {}
        self._ratios: dict[tuple[int, int], Ratio] = {}

    def ratios(self, grown: set[int]) -> list[Ratio]:
        """Of each model to the leader. The pools in `grown` have new simulations."""
        self._ratios = {pair: r for pair, r in self._ratios.items() if grown.isdisjoint(pair)}
        models = range(len(self._pools))
        for challenger in models:
            if (ratio := self._ratio(challenger)).log > ratio.error:
                self._leader = challenger
        return [self._ratio(model) for model in models]

    def in_need(self, ratios: Sequence[Ratio]) -> set[int]:
        """The models whose further simulations would settle a ratio that matters."""
        found = set()
        for model, ratio in enumerate(ratios):
            precise = ratio.error <= (WANTED_ERROR_IN_TAIL if _in_tail(ratio) else WANTED_ERROR)
            if not precise and ratio.log + min(2 * ratio.error, 1) > NEGLIGIBLE:
                shares = {model: ratio.share_of_first, self._leader: 1 - ratio.share_of_first}
                found |= {each for each, share in shares.items() if share > 1 / 4}
        return found

    def _ratio(self, model: int) -> Ratio:
        pair = model, self._leader
        if model == self._leader:
            return Ratio()
        if pair not in self._ratios:
            first, second = (self._pools[each].simulated() for each in pair)
            if pair not in self._classifiers:
                some = [each.statistics[: 4 * PILOT_ROWS] for each in (first, second)]
                self._classifiers[pair] = Classifier(np.concatenate(some), self._rng)
                self._classifiers[pair].fit(first, second, self._job.check)
            ratio = self._classifiers[pair].fit(first, second, self._job.check)
            shift = float(self._masses[model] - self._masses[self._leader])
            self._ratios[pair] = dataclasses.replace(ratio, log=ratio.log + shift)
        return self._ratios[pair]
