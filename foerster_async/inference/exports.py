"""Columns of draws in other libraries' containers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from foerster_async.inference.summary import element_label
from foerster_async.model.names import Name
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
