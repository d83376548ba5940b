"""From many tests to one verdict.

Every network is a little wrong, and enough rows would show it. So a test asks whether an error is
larger than the tolerance, and a model fails only on evidence that one is.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy  # its submodules load on first use

from foerster_async.errors import InvalidValueError
from foerster_async.fitted.model import Assessment
from foerster_async.model.supports import Array
from foerster_async.runtime.arguments import positive_number

FEWEST_ROWS = 100
"""Fewer can fail a model, but would miss too much to pass one."""


@dataclass(frozen=True)
class Finding:
    """The worst of one check's tests. `p_value` is its own, before allowing for the others."""

    check: str
    tests: int
    subject: str
    statistic: str
    found: float
    expected: float
    allowed: float
    p_value: float
    histograms: Mapping[str, list[int]] | None = None
    """Of some elements' ranks, for a picture."""
    contraction: Mapping[str, float] | None = None
    """Of each parameter: 1 - posterior variance / prior variance."""
    recovery: Mapping[str, Mapping[str, list[float]]] | None = None
    """Some parameters' true values and estimates, for a picture."""

    @classmethod
    def worst(
        cls,
        check: str,
        subjects: Sequence[str],
        statistics: Sequence[str],
        found: Array,
        expected: Array | float,
        allowed: Array | float,
        p_values: Array,
    ) -> "Finding":
        """The arrays broadcast to (statistics, subjects)."""
        found, expected, allowed, p_values = np.broadcast_arrays(found, expected, allowed, p_values)
        excess = np.abs(found - expected) - allowed
        at = np.unravel_index(np.lexsort((-excess.ravel(), p_values.ravel()))[0], found.shape)
        return cls(
            check,
            found.size,
            subjects[at[1]],
            statistics[at[0]],
            found=float(found[at]),
            expected=float(expected[at]),
            allowed=float(allowed[at]),
            p_value=float(p_values[at]),
        )


@dataclass(frozen=True)
class MaskFindings:
    """What was found under one mask, with plain descriptions of that mask and of the data."""

    mask: Mapping[str, Any]
    data: Mapping[str, Any]
    findings: Sequence[Finding]
    conclusive: bool = True


@dataclass(frozen=True)
class Criterion:
    """`tolerance` is in posterior sds; `level` bounds the chance of failing a model within it."""

    tolerance: float
    level: float

    def __post_init__(self) -> None:
        for name in "tolerance", "level":
            value = getattr(self, name)
            value = 0.0 if name == "tolerance" and value == 0 else positive_number(name, value)
            if value >= 1:
                raise InvalidValueError(f"{name} must be below 1, not {value}.")
            object.__setattr__(self, name, value)

    def assess(self, results: Sequence[MaskFindings]) -> Assessment:
        """Each check has an equal share of the level, and divides it equally among its tests."""
        pairs = [(each, finding) for each in results for finding in each.findings]
        checks = []
        for each, finding in pairs:
            p_value = min(finding.p_value * finding.tests * len(pairs), 1.0)
            checks.append(
                {
                    "check": finding.check,
                    "passed": p_value >= self.level,
                    "mask": dict(each.mask),
                    "data": dict(each.data),
                    "tolerance": self.tolerance,
                    "level": self.level,
                    "result": {
                        k: v for k, v in vars(finding).items() if k != "check" and v is not None
                    }
                    | {"p_value": p_value},
                }
            )
        if not all(check["passed"] for check in checks):
            return Assessment(False, checks)
        enough = any(each.conclusive and each.findings for each in results)
        return Assessment(True if enough else None, checks)


def beyond(
    error: Array, allowed: Array | float, standard_error: Array, freedom: Array | float = np.inf
) -> Array:
    """The two-sided p-value of the claim that the true error is within what is `allowed`."""
    excess = np.abs(error) - allowed
    with np.errstate(divide="ignore", invalid="ignore"):
        score = np.where(excess > 0, excess / standard_error, 0)
    return 2 * scipy.special.stdtr(np.clip(freedom, 1, 1e9), -score)
