"""Ready validators, and the classifier two-sample test. See docs/validation.md."""

from foerster_async.checks.calibrating import calibration
from foerster_async.checks.comparing import reference
from foerster_async.checks.locality import local
from foerster_async.checks.predicting import predictive
from foerster_async.checks.two_samples import c2st

__all__ = ["c2st", "calibration", "local", "predictive", "reference"]
