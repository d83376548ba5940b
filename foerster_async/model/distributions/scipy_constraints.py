"""Families whose values have a constraint that no support expresses, such as unit length."""

from dataclasses import dataclass

import numpy as np

from foerster_async.model.distributions.base import Distribution
from foerster_async.model.distributions.circular import VonMises
from foerster_async.model.distributions.integers import Multinomial
from foerster_async.model.distributions.matrices import InverseWishart, Wishart
from foerster_async.model.distributions.scipy_multivariate import (
    ScalarInverseWishart,
    ScalarWishart,
    ScipyDrawn,
    ScipyMultivariate,
)
from foerster_async.model.distributions.scipy_univariate import ScipyAngle, name_of
from foerster_async.model.supports import Support


@dataclass(frozen=True)
class Constraint:
    """A property of all of a family's values that a network's draws would lack."""

    words: str
    repair: str
    of_matrix: bool = True
    """Such a value is seldom data, so it is taken for an unknown even if it is no target."""


_FREE = "pass its support in schema=, such as fa.support.{}(shape), and project the draws yourself"
_SPECTRUM = Constraint("of fixed eigenvalues", "pass fa.support.Correlation(size) in schema=")
_ORTHOGONAL = Constraint("orthogonal", _FREE.format("Real"))
_UNIT = Constraint("of length one", _FREE.format("Real"), False)
_TOTAL = Constraint(
    "of a fixed sum", "give it a fixed sum with fa.support.Composition(k, total) in schema=", False
)
_VARYING_TOTAL = Constraint("of sum n", _FREE.format("Count"), False)
CONSTRAINTS = {
    "random_correlation": _SPECTRUM,
    **dict.fromkeys(["ortho_group", "special_ortho_group"], _ORTHOGONAL),
    **dict.fromkeys(["uniform_direction", "vonmises_fisher"], _UNIT),
    **dict.fromkeys(["multinomial", "dirichlet_multinomial", "multivariate_hypergeom"], _TOTAL),
    "random_table": _TOTAL,
}


def constraint_of(
    distribution: Distribution | None, support: Support
) -> tuple[str, Constraint] | None:
    """The name of a family whose values have a constraint that `support` lacks, and that."""
    if isinstance(distribution, Multinomial) and not support.event_axes:
        return "a Multinomial whose n varies", _VARYING_TOTAL
    if not isinstance(distribution, ScipyMultivariate | ScipyDrawn) or not distribution.event_shape:
        return None
    name = name_of(distribution.family)
    return (f"SciPy's {name}", CONSTRAINTS[name]) if name in CONSTRAINTS else None


def was_real_in_format_1(distribution: Distribution | None) -> bool:
    """Whether format 1 drew from the same law, but saw no bounds. It did not wrap moved angles."""
    if isinstance(distribution, ScipyAngle):
        given = vars(distribution)
        unmoved = not np.any(given.get("loc", 0)) and np.all(given.get("scale", 1) == 1)
        return bool(unmoved) and name_of(distribution.family) == "vonmises_line"
    if isinstance(distribution, VonMises):
        return not np.any(distribution.mean)
    if isinstance(distribution, ScipyMultivariate):
        return name_of(distribution.family) == "normal_inverse_gamma"
    return isinstance(distribution, Wishart | InverseWishart | ScalarWishart | ScalarInverseWishart)
