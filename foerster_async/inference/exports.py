"""Columns of draws in other libraries' containers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from foerster_async.inference.summary import element_label
from foerster_async.model.names import Name, label
from foerster_async.model.supports import Array
from foerster_async.runtime.extras import require


def to_pandas(columns: Mapping[Name, Array]) -> Any:
    return require("pandas", "pandas").DataFrame(
        {
            element_label(name, element): column[:, *element]
            for name, column in columns.items()
            for element in np.ndindex(column.shape[1:])
        }
    )


def to_arviz(draws: Mapping[Name, Array], observed: Mapping[Name, Array]) -> Any:
    """One chain. Each further axis is named for its site: `state_dim_0`."""
    arviz = require("arviz", "arviz")
    groups = {
        "posterior": {label(name): column[None] for name, column in draws.items()},
        "observed_data": {label(name): value for name, value in observed.items()},
    }
    groups = {name: group for name, group in groups.items() if group}
    # pip gives Python 3.11 the releases before 1.0, which take the groups as keywords.
    return arviz.from_dict(**groups) if arviz.__version__[0] == "0" else arviz.from_dict(groups)
