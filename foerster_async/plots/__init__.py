"""Pictures of results. Each function gives a matplotlib `Figure`, which a notebook shows.

They need the `plots` extra, and never touch pyplot's state. To use a pyplot window, pass
`figure=plt.figure()`.
"""

from foerster_async.plots.bands import band
from foerster_async.plots.calibration import calibration, recovery
from foerster_async.plots.comparison import comparison
from foerster_async.plots.graph import graph
from foerster_async.plots.pairs import pairs
from foerster_async.plots.predictive import predictive
from foerster_async.plots.rounds import rounds
from foerster_async.plots.source import source
from foerster_async.plots.training import training
from foerster_async.plots.worlds import worlds

__all__ = [
    "band",
    "calibration",
    "comparison",
    "graph",
    "pairs",
    "predictive",
    "recovery",
    "rounds",
    "source",
    "training",
    "worlds",
]
