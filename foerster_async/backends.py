"""The networks that `fa.train` can fit. See docs/backends.md."""

from foerster_async.networks.contract import Backend
from foerster_async.networks.diffusion import GSDM
from foerster_async.networks.flow import Flow
from foerster_async.networks.trials import TrialLikelihood

__all__ = ["GSDM", "Backend", "Flow", "TrialLikelihood"]
