"""The backend that a task gets when the user names none. docs/backends.md has the measurements."""

import numpy as np

from foerster_async.backends.contract import Backend
from foerster_async.backends.flow import Flow
from foerster_async.backends.gsdm import GSDM
from foerster_async.backends.layout import TARGET, Layout

_MOST_FOR_FLOW = 24


def default_backend(layout: Layout, rows: int | None) -> Backend:
    """`GSDM` for many unknowns, `Flow` for few. `rows` is None for an endless stream."""
    unknowns = int(np.sum(layout.role == TARGET)) or layout.slots
    return GSDM() if unknowns > _MOST_FOR_FLOW and not layout.trials else Flow()
