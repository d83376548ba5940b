"""What a posterior says of each site, in the form that a run of its simulator needs."""

from collections.abc import Mapping

import numpy as np

from foerster_async.causal.groups import Groups
from foerster_async.compiler.task import Task
from foerster_async.inference.posterior import Posterior
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Sequence


def observed_sites(posterior: Posterior) -> set[Name]:
    """The sites with any observed element or interval."""
    table = posterior.observation
    return {name for name, present in table.present.items() if present.any()} | set(table.bounds)


def known_columns(
    task: Task, posterior: Posterior, groups: Groups, inputs: Mapping[Name, Array] | None = None
) -> dict[Name, Array]:
    """Each draw's values. `inputs` are columns of one row that replace the observed ones."""
    table, inputs = groups.members.table, inputs or {}
    columns = {name: groups.padded(name, column) for name, column in posterior.columns.items()}
    # An observed embedding or list is not among the draws.
    for name in filter(observed_sites(posterior).__contains__, table.values):
        support, raw = task.schema[name].support, task.sites[name].raw
        value = inputs[name] if name in inputs else groups.padded(name, table.values[name])
        if raw and isinstance(support, Sequence):
            lists = [support.unpadded(one) for one in value.reshape(-1, *support.event_shape)]
            value = np.fromiter(lists, object, len(lists)).reshape(
                value.shape[: -support.event_axes]
            )
        elif raw or (name in columns and name not in inputs):  # features do not give a text back
            continue
        columns[name] = np.broadcast_to(value, (posterior.draws, *value.shape[1:]))
    return columns
