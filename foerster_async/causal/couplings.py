"""From values back to noise, one site at a time."""

from collections.abc import Hashable, Sequence

import numpy as np

from foerster_async.causal.finite_check import by_row
from foerster_async.compiler.expressions import static_key
from foerster_async.compiler.plan import Either
from foerster_async.errors import UnsupportedError
from foerster_async.model.distributions import (
    Categorical,
    Distribution,
)
from foerster_async.model.names import Name
from foerster_async.model.plates import Stacked
from foerster_async.model.supports import Array

NO_COUPLING = (
    "the distribution of {!r} has no coupling, so its noise cannot be recovered. Use a built-in "
    "one, or a dist.Distribution with an abduct method."
)
PRIOR = "drawn from its prior, since no fact depends on it"


def recover(
    name: Name, distribution: Distribution, values: Array, rng: np.random.Generator
) -> Array | None:
    """The noise behind rows of values, NaN where one is impossible; None without a coupling."""
    with np.errstate(all="ignore"):
        noise = distribution.abduct(values, rng)
        if noise is None:
            return None
        valid = np.asarray(distribution.valid())
        valid = valid.reshape(valid.shape + (1,) * len(distribution.noise_shape))
        noise = np.where(valid & np.isfinite(noise), noise, np.nan)
        if _is_custom(distribution):
            _require_inverse(name, distribution, values, noise)
    return noise


def describe(distribution: Distribution) -> str:
    if isinstance(distribution, Stacked):
        return describe(distribution.parts[0])
    if isinstance(distribution, Either):
        return "that of the distribution which each draw's branch gives it"
    if _is_custom(distribution):
        return f"the push and abduct of {type(distribution).__name__}"
    if distribution.coupling:
        return distribution.coupling
    if isinstance(distribution, Categorical) and distribution.values is not None:
        return f"inverse CDF, in the order {list(distribution.values)}"
    return "inverse CDF, in ascending order"


def recover_each(
    name: Name, distributions: Sequence[Distribution], values: Array, rng: np.random.Generator
) -> Array | None:
    """`recover`, for rows that each have their own distribution.

    Abducting one value costs as much as abducting a thousand, so rows are joined wherever only
    their parameters differ.
    """
    if isinstance(distributions[0], Stacked):
        members = [part for row in distributions if isinstance(row, Stacked) for part in row.parts]
        flat = recover_each(name, members, values.reshape(-1, *values.shape[2:]), rng)
        return None if flat is None else flat.reshape(*values.shape[:2], *flat.shape[1:])
    groups: dict[Hashable, list[int]] = {}
    for row, one in enumerate(distributions):
        key = [
            getattr(value, "shape", ()) if field in one.parameters else static_key(value)
            for field, value in vars(one).items()
        ]
        groups.setdefault((type(one), *key), []).append(row)
    found = []
    for rows in groups.values():
        first, parameters = distributions[rows[0]], {}
        for field, used in first.parameters.items():
            column = np.array([getattr(distributions[row], field) for row in rows])
            missing = values.ndim - len(first.event_shape) + used - column.ndim
            parameters[field] = column.reshape(len(rows), *[1] * missing, *column.shape[1:])
        noise = recover(name, first.with_parameters(parameters), values[rows], rng)
        if noise is None:
            return None
        found.append(noise)
    return np.concatenate(found)[np.argsort(np.concatenate(list(groups.values())))]


def disagree(made: Array, facts: Array) -> Array:
    """Where two columns differ by more than rounding."""
    differ = made != facts
    kinds = {made.dtype.kind, facts.dtype.kind}
    if differ.any() and "f" in kinds and kinds <= set("biuf"):
        tolerance = 1e-4 if np.float32 in (made.dtype, facts.dtype) else 1e-6
        with np.errstate(all="ignore"):
            size = np.abs(np.nan_to_num(facts.astype(float), posinf=0, neginf=0))
            close = np.abs(made - facts) <= tolerance * (size + size.mean(0))
        differ &= ~close & ~(np.isnan(made) & np.isnan(facts))
    return differ


def _is_custom(distribution: Distribution) -> bool:
    return not type(distribution).__module__.startswith("foerster_async.")


def _require_inverse(name: Name, distribution: Distribution, values: Array, noise: Array) -> None:
    possible = ~by_row(np.isnan(noise))
    made = np.asarray(distribution.push(np.nan_to_num(noise)))
    wrong = by_row(disagree(made, values)) & possible
    if wrong.any():
        row = np.argmax(wrong)
        raise UnsupportedError(
            f"The abduct of {type(distribution).__name__} at {name!r} does not invert its push: "
            f"{values[row]} came back as {made[row]}. It must give the standard normal noise that "
            "push turns into the value."
        )
