"""Amortized Bayesian inference for simulators, inside a running event loop."""

from foerster_async import backends, checks, dist, plots, support
from foerster_async.causal.abduction import Abduction, abduct
from foerster_async.causal.draws import Draws
from foerster_async.causal.interventions import Intervention, do, replace, shift
from foerster_async.causal.predictive import predictive
from foerster_async.causal.worlds import Worlds, worlds
from foerster_async.comparison.compare import compare
from foerster_async.comparison.result import Comparison
from foerster_async.compiler.boundary import boundary
from foerster_async.compiler.compile import compile
from foerster_async.compiler.task import Task
from foerster_async.data.bank import Bank
from foerster_async.data.failures import Failures
from foerster_async.data.intervals import between
from foerster_async.errors import (
    FoersterError,
    SimulationError,
    SimulatorError,
    StorageError,
    UnsupportedError,
)
from foerster_async.export import to_arviz
from foerster_async.fitted.model import Assessment, Fitted, Receipt
from foerster_async.inference.density import log_prob
from foerster_async.inference.infer import infer, infer_many, refine
from foerster_async.inference.posterior import Posterior
from foerster_async.inference.posteriors import Posteriors
from foerster_async.inference.prepare import prepare
from foerster_async.inference.summary import Summary
from foerster_async.model.effects import (
    Effect,
    call,
    deterministic,
    given,
    observe,
    repeat,
    result,
    rng,
    sample,
    scan,
)
from foerster_async.model.supports import Encoder
from foerster_async.results import freeze, load, resume, save, thaw
from foerster_async.runtime.progress import Progress
from foerster_async.simulation.simulate import simulate
from foerster_async.source.estimate import estimate_source
from foerster_async.source.result import Source
from foerster_async.tracking.tracker import Tracker, track
from foerster_async.training.budget import Budget, Holdout, Stage
from foerster_async.training.optimizers import soap
from foerster_async.training.train import train, validate

__all__ = [
    "Abduction",
    "Assessment",
    "Bank",
    "Budget",
    "Comparison",
    "Draws",
    "Effect",
    "Encoder",
    "Failures",
    "Fitted",
    "FoersterError",
    "Holdout",
    "Intervention",
    "Posterior",
    "Posteriors",
    "Progress",
    "Receipt",
    "SimulationError",
    "SimulatorError",
    "Source",
    "Stage",
    "StorageError",
    "Summary",
    "Task",
    "Tracker",
    "UnsupportedError",
    "Worlds",
    "abduct",
    "backends",
    "between",
    "boundary",
    "call",
    "checks",
    "compare",
    "compile",
    "deterministic",
    "dist",
    "do",
    "estimate_source",
    "freeze",
    "given",
    "infer",
    "infer_many",
    "load",
    "log_prob",
    "observe",
    "plots",
    "predictive",
    "prepare",
    "refine",
    "repeat",
    "replace",
    "result",
    "resume",
    "rng",
    "sample",
    "save",
    "scan",
    "shift",
    "simulate",
    "soap",
    "support",
    "thaw",
    "to_arviz",
    "track",
    "train",
    "validate",
    "worlds",
]
