"""Problems with plates, written out by hand, and what their tables hold in plain Python."""

import dataclasses

import numpy as np

import foerster_async as fa
from foerster_async import support
from foerster_async.compiler.problem import Plate
from foerster_async.data.members import Members
from foerster_async.data.reader import read_observations
from foerster_async.model.names import parts

SUBJECT, READING = "subject", ("subject", "reading")
DOSE, LEVEL = ("subject", "dose"), ("subject", "level")
TIME, CONC, X = ((*READING, site) for site in ("time", "conc", "x"))


def task_of(sites, plates, **roles):
    """`sites` has the support of one member, and `plates` (counts, ordered) for each plate."""

    def around(name):
        return [plate for plate in plates if parts(name)[:-1][: len(parts(plate))] == parts(plate)]

    schema = {
        name: one.with_shape((*(plates[p][0][-1] for p in around(name)), *one.shape))
        for name, one in sites.items()
    }
    made = [
        Plate(
            name,
            tuple(site for site in sites if name in around(site)),
            counts[0],
            counts[-1],
            ordered,
            list(plates).index(around(name)[-1]) if around(name) else None,
        )
        for name, (counts, ordered) in plates.items()
    ]
    task = fa.boundary(None, id="study", schema=schema)
    return dataclasses.replace(
        task, problem=dataclasses.replace(task.problem, plates=tuple(made), **roles)
    )


def study(subjects=range(2, 21), readings=range(1, 9), ordered=False):
    real = support.Real()
    sites = {"mu": real, "sigma": support.Positive(), DOSE: real, LEVEL: support.Real(2)}
    sites |= {TIME: real, X: support.Real(2), CONC: support.Positive()}
    plates = {SUBJECT: (subjects, False), READING: (readings, ordered)}
    return task_of(sites, plates, targets=("mu",), known_inputs=(DOSE, TIME))


def read(task, given, nan="error", many=False):
    return read_observations(task.problem, given, nan, None, many, intervals=True)


def contents(task, table, row=0):
    """Each site of one row as nested lists, with None for gaps and nothing for absent members."""
    problem, one = task.problem, table.part(slice(row, row + 1))

    def nested(values, present, plates, at=()):
        if len(at) == len(plates):
            return np.where(present[at], values[at], None).tolist()
        count = one.counts[plates[len(at)].name][0][at]
        return [nested(values, present, plates, (*at, member)) for member in range(count)]

    return {
        name: nested(one.values[name][0], present[0], problem.plates_of[name])
        for name, present in one.present.items()
        if present.any()
    }


def labels(task, table, plate, row=0):
    return Members(task.problem, table.part(slice(row, row + 1))).labels[plate]
