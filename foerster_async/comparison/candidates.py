"""The models of a comparison, each with its own reading of the one observation."""

import collections
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from foerster_async.comparison.summaries import FEW_VALUES, Arrays
from foerster_async.compiler.task import Task
from foerster_async.data.bank import stems_of
from foerster_async.data.failures import Failures
from foerster_async.data.reader import read_observations
from foerster_async.data.tables import Table
from foerster_async.density.factorization import Factorization
from foerster_async.errors import InvalidValueError, OutsideSupport
from foerster_async.fitted.model import Fitted
from foerster_async.model import supports
from foerster_async.model.names import Name, label, parts
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job

Columns = Mapping[Name, Array]


@dataclass(frozen=True)
class Candidate:
    """One model, at the lengths of the observation."""

    name: str
    model: Fitted | Task
    task: Task
    table: Table
    inputs: tuple[Name, ...]
    """The known inputs that the comparison is conditional on. All else observed is data."""
    failures: Failures

    @functools.cached_property
    def data(self) -> dict[Name, Array]:
        """For each site with data, which of its elements were observed, if only as an interval."""
        table = self.table
        seen = {name: present[0] for name, present in table.present.items()}
        for name, (low, _) in table.bounds.items():
            seen[name] = seen.get(name, np.False_) | ~np.isnan(low[0])
        return {name: each for name, each in seen.items() if name not in self.inputs and each.any()}

    @property
    def size(self) -> int:
        """The numbers in one simulation."""
        return sum(math.prod(variable.shape) for variable in self.task.schema.values())

    def count_of_masses(self, site: Name) -> int:
        """How many of a site's observed values have a probability, and not a density."""
        support, seen = self.task.schema[site].support, self.table.present.get(site, False)
        if isinstance(support, supports.ZeroOr):
            return int(np.count_nonzero(seen & (self.table.values[site] == 0)))
        discrete = isinstance(support, supports.Finite) or support.dtype.kind in "biu"
        return int(np.count_nonzero(seen)) if discrete else 0


def read_candidates(
    models: Mapping[str, Fitted | Task],
    observed: object,
    nan: str,
    failures: Failures | None,
    job: Job,
) -> tuple[list[Candidate], dict[str, str]]:
    """The models that allow the observed values, and for each of the others why it does not."""
    tasks = {name: _task_of(model) for name, model in models.items()}
    known = {site for task in tasks.values() for site in task.known_inputs}
    inputs = {site for site in known if all(_can_set(t, site, known) for t in tasks.values())}
    _require_inputs_everywhere(tasks, inputs)
    candidates, refusals = [], dict[str, OutsideSupport]()
    for name, task in tasks.items():
        model, others = models[name], inputs - task.schema.keys()
        try:
            table = read_observations(
                task.problem, observed, nan, job, False, intervals=True, ignored=others
            )
        except OutsideSupport as error:
            refusals[name] = error
            continue
        except Exception as error:
            error.add_note(f"While reading the observation for the model {name!r}.")
            raise
        own = model.provenance.failures if isinstance(model, Fitted) else Failures()
        given = tuple(site for site in table.values if site in inputs)
        resized = task.resized(table.lengths)
        candidates.append(Candidate(name, model, resized, table, given, failures or own))
    if not candidates:
        raise next(iter(refusals.values()))
    if not candidates[0].data:
        raise InvalidValueError("The observation has no data, so it cannot tell the models apart.")
    for other in candidates[1:]:
        _require_same_data(candidates[0], other)
    return candidates, dict.fromkeys(refusals, "values outside its support")


def _task_of(model: Fitted | Task) -> Task:
    if isinstance(model, Task):
        return model
    model.require_priors("A comparison", "Compare tasks whose priors are distributions.")
    return model.runnable or model.require_task("A comparison")


def _can_set(task: Task, name: Name, known: set[Name]) -> bool:
    """Whether setting a site is the same as conditioning on it: it has no unknown ancestor."""
    if name not in task.schema or name in task.problem.given:
        return True
    if task.program is None or not task.sites[name].random:
        return False
    above = Factorization.of(task).ancestors({task.sites[name].index})
    return all(site.name in known for i in above if (site := task.ordered_sites[i]).random)


def _require_inputs_everywhere(tasks: Mapping[str, Task], inputs: set[Name]) -> None:
    """A `given` site has no density, so it cannot count as data beside a model that explains it."""
    for name, task in tasks.items():
        for site in task.problem.given:
            if site not in inputs:
                other = next(n for n, t in tasks.items() if not _can_set(t, site, inputs))
                raise InvalidValueError(
                    f"{label(site)} is given in the model {name!r} and is data in {other!r}, so "
                    "their evidences are not of the same data. Take it with fa.given in both "
                    "models, or sample it in both."
                )


def _require_same_data(one: Candidate, other: Candidate) -> None:
    for site in [*one.data, *other.data]:
        counts = [np.count_nonzero(each.data.get(site, 0)) for each in (one, other)]
        if counts[0] != counts[1]:
            raise InvalidValueError(
                f"The model {one.name!r} explains {counts[0]:,} observed values of {label(site)}, "
                f"and {other.name!r} explains {counts[1]:,}. Models can be compared only on the "
                "same data. Write a covariate with fa.given, and any other site in every model, "
                "with one shape."
            )


class Readout:
    """Turns the columns of any candidate into the same arrays of floats, for `Summaries`."""

    def __init__(self, candidates: Sequence[Candidate], observed: Columns) -> None:
        self._first = candidates[0]
        self._groups: dict[Name, list[Name]] = {}
        for stem, sites in stems_of(self._first.data).items():
            if len({self._first.data[site].shape for site in sites}) == 1:
                self._groups[stem] = sorted(sites, key=_in_order)
            else:
                self._groups |= {site: [site] for site in sites}
        self._labels = {
            stem: self._commonest(stem, observed)
            for stem, sites in self._groups.items()
            if observed[sites[0]].dtype.kind not in "biuf"
            or all(_has_many_labels(each.task.schema[sites[0]].support) for each in candidates)
        }
        self.observed = self(observed)

    def __call__(self, columns: Columns) -> Arrays:
        return dict(each for stem in self._groups for each in self._arrays(stem, columns))

    def _stacked(self, stem: Name, columns: Columns) -> tuple[Array, Array]:
        """The values, rows first, and which of them count."""
        sites, seen = self._groups[stem], self._first.data
        if len(sites) == 1:
            return columns[sites[0]], seen[sites[0]]
        return np.stack([columns[site] for site in sites], 1), np.stack([seen[s] for s in sites])

    def _commonest(self, stem: Name, observed: Columns) -> list[object]:
        values, seen = self._stacked(stem, observed)
        counts = collections.Counter(values[:, seen].ravel().tolist())
        return [value for value, _ in counts.most_common(FEW_VALUES)]

    def _arrays(self, stem: Name, columns: Columns) -> Iterator[tuple[str, Array]]:
        (values, seen), name = self._stacked(stem, columns), label(stem)
        if stem in self._labels:
            for value in self._labels[stem]:
                one = np.fromiter([value], object) if values.dtype == object else value
                yield f"{name} = {value!r}", np.where(seen, values == one, np.nan)
            return
        values, site = np.where(seen, values, np.nan), self._groups[stem][0]
        problem = self._first.task.problem
        support = problem.schema[site].support
        own_axes = len(support.shape) - len(problem.plates_of[site])
        if isinstance(support, supports.Circular):
            yield from ((f"{part.__name__} {name}", part(values)) for part in (np.cos, np.sin))
        elif isinstance(support, supports.Sequence) and not support.element.shape:
            yield from ((name, values), (f"the steps of {name}", np.diff(values, prepend=np.nan)))
        elif own_axes and values.ndim > 2 and values.shape[-1] <= FEW_VALUES:  # rows of vectors
            yield from ((f"{name}[..., {i}]", values[..., i]) for i in range(values.shape[-1]))
        else:
            yield name, values


def _in_order(site: Name) -> list[tuple[bool, str | int]]:
    return [(isinstance(part, str), part) for part in parts(site)]


def _has_many_labels(support: supports.Support) -> bool:
    return isinstance(support, supports.Finite) and 2 < len(support.values) <= FEW_VALUES
