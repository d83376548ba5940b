"""The networks. Pure JAX, with no knowledge of the event loop."""

from foerster_async.backends.contract import Backend
from foerster_async.backends.flow import Flow
from foerster_async.backends.gsdm import GSDM

__all__ = ["GSDM", "Backend", "Flow"]
