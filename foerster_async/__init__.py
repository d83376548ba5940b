"""Amortized Bayesian inference for simulators, inside a running event loop."""

from foerster_async import backends, dist, support
from foerster_async.compiler.boundary import boundary
from foerster_async.compiler.compile import compile
from foerster_async.compiler.task import Task
from foerster_async.errors import (
    FoersterError,
    SimulationError,
    SimulatorError,
    StorageError,
    UnsupportedError,
)
from foerster_async.inference.infer import infer, infer_many
from foerster_async.inference.posterior import Posterior
from foerster_async.inference.prepare import prepare
from foerster_async.model.effects import call, deterministic, observe, result, rng, sample
from foerster_async.model.supports import Encoder
from foerster_async.runtime.progress import Progress
from foerster_async.simulation.bank import Bank
from foerster_async.simulation.failures import Failures
from foerster_async.simulation.simulate import simulate
from foerster_async.training.artifacts import freeze, load, save, thaw
from foerster_async.training.budget import Budget, Holdout, Stage
from foerster_async.training.fitted import Assessment, Fitted
from foerster_async.training.train import resume, train, validate

__all__ = [
    "Assessment",
    "Bank",
    "Budget",
    "Encoder",
    "Failures",
    "Fitted",
    "FoersterError",
    "Holdout",
    "Posterior",
    "Progress",
    "SimulationError",
    "SimulatorError",
    "Stage",
    "StorageError",
    "Task",
    "UnsupportedError",
    "backends",
    "boundary",
    "call",
    "compile",
    "deterministic",
    "dist",
    "freeze",
    "infer",
    "infer_many",
    "load",
    "observe",
    "prepare",
    "result",
    "resume",
    "rng",
    "sample",
    "save",
    "simulate",
    "support",
    "thaw",
    "train",
    "validate",
]
