"""Exact posteriors that need no training, so that replay is tested apart from the networks."""

import numpy as np

import foerster_async as fa
from foerster_async.data.table_reader import TableReader
from foerster_async.data.tables import Table


def holding(task, columns, observed=()):
    """A posterior with these draws. Observed sites have their first draw's value."""
    columns = {name: np.asarray(column) for name, column in columns.items()}
    values = {name: columns[name][:1] for name in observed}
    present = {name: np.ones(value.shape, bool) for name, value in values.items()}
    return fa.Posterior(task, Table(1, values, present), columns)


def explaining(task, observed, latent):
    """A posterior of an observation in any form, with these draws of the other variables."""
    table = TableReader(task.problem, "error", None, "The observation", intervals=True).one(
        observed
    )
    columns = {name: np.asarray(column, float) for name, column in latent.items()}
    draws = len(next(iter(columns.values())))
    for name, value in table.values.items():
        columns.setdefault(name, np.broadcast_to(value, (draws, *value.shape[1:])))
    return fa.Posterior(task, table, columns)


async def given_nothing(simulator, draws=200, **options):
    """Prior draws, which are the exact posterior of an empty observation."""
    task = simulator
    if not isinstance(simulator, fa.Task):
        task = await fa.compile(simulator, **{"causal": True, **options})
    return holding(task, (await fa.simulate(task, draws, seed=0)).columns)


async def world(posterior, interventions, **options):
    options.setdefault("seed", 0)
    return (await fa.worlds(posterior.model, posterior, {"w": interventions}, **options))["w"]


def untraced(simulator):
    """The same simulator, which the compiler can only run row by row."""

    async def wrapped(*args):
        try:
            yield fa.call(simulator, *args)
        except ZeroDivisionError:
            raise

    return wrapped


def identical(one, other):
    return one.dtype == other.dtype and np.array_equal(one, other)
