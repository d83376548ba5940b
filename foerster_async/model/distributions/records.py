"""A built-in distribution as plain data, apart from the values of its parameters.

Its *record* is the name of its family and a *detail*. That is None for most, the labels of a
`Categorical`, or a mapping of other fixed arguments with the records of the distributions inside.
"""

import math
from collections.abc import Mapping
from typing import Any

from foerster_async.model import distributions
from foerster_async.model.distributions import Categorical, Mixture, Multinomial, Ordered, Truncated
from foerster_async.model.distributions.base import Differentiable, Distribution
from foerster_async.model.distributions.composite import Composite, inner_names
from foerster_async.model.distributions.learned import Learned
from foerster_async.model.distributions.ordered import MOST_UNLIKE

BUILT_IN: dict[str, type[Differentiable]] = {
    name: kind
    for name in distributions.__all__
    if isinstance(kind := getattr(distributions, name), type) and issubclass(kind, Differentiable)
}
"""The families with a density, by name: those that JAX can differentiate, and a file can hold."""
_STORED = BUILT_IN | {"Learned": Learned}

Record = tuple[str, Any]


def record_of(distribution: Distribution | None) -> Record | None:
    """None if it is not built in, or holds one that is not."""
    family = type(distribution).__name__
    if _STORED.get(family) is not type(distribution):
        return None
    assert isinstance(distribution, Differentiable)
    detail = dict(distribution.options)
    if isinstance(distribution, Categorical):
        return family, detail.get("values")
    if isinstance(distribution, Composite):
        detail["inside"] = {prefix: record_of(part) for prefix, part in distribution.held}
        if None in detail["inside"].values():
            return None
    return family, detail or None


def from_record(family: str, detail: Any, parameters: Mapping[str, Any]) -> Differentiable:
    arguments = {name: value for name, value in parameters.items() if "." not in name}
    if detail is not None:
        arguments |= {"values": tuple(detail)} if family == "Categorical" else detail
    inside = {
        prefix: from_record(
            name,
            own,
            {key: parameters[f"{prefix}.{key}"] for key in inner_names(prefix, parameters)},
        )
        for prefix, (name, own) in arguments.pop("inside", {}).items()
    }
    if family == "Mixture":
        arguments["components"] = inside.get("each") or list(inside.values())
    else:
        arguments |= inside
    return _STORED[family](**arguments)


def evaluations(distribution: Distribution) -> int:
    """About how many plain distributions are evaluated for one draw or density of this one."""
    if isinstance(distribution, Multinomial):
        return math.prod(distribution.event_shape)
    if not isinstance(distribution, Composite):
        return 1
    inner = sum(map(evaluations, distribution.components))
    if isinstance(distribution, Mixture) and distribution.is_stacked:
        return inner * distribution.count
    if isinstance(distribution, Ordered):
        return inner * min(distribution.event_shape[0], MOST_UNLIKE)
    return inner * (2 if isinstance(distribution, Truncated) else 1)
