"""Checks the `priors=` of a call against the model."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from foerster_async.compiler.problem import Variable
from foerster_async.compiler.task import Task
from foerster_async.data.tables import Table
from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.fitted.model import Fitted
from foerster_async.model.distributions import Distribution
from foerster_async.model.handlers import concrete
from foerster_async.model.names import Name, NameIndex
from foerster_async.model.supports import Count, Finite, Interval, Positive, Real, Shape, Support

Priors = Mapping[Name, Distribution]
_NUMBERS = Real, Positive, Interval, Count


def read_priors(model: Fitted | Task, given: Any) -> Priors:
    """One distribution for each site that `given` names, directly or by a stem."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InvalidTypeError(
            "priors must map names to distributions, such as {'mu': dist.Normal(0, 1)}, not "
            f"{given!r}."
        )
    problem, priors = model.problem, {}
    names = NameIndex([*problem.schema, *problem.derived, *problem.hidden])
    for key, each in given.items():
        members = names.members(key, "priors")
        prior = _checked(key, each)
        stack = names.stacked_shape(key) if names.is_stem(key) else ()
        for position, name in enumerate(members):
            if name in priors:
                raise InvalidValueError(f"priors gives {name!r} two distributions. Keep one.")
            shape = _shape_of(model, name)
            priors[name] = _of_member(prior, stack, position, shape)
            _require_fit(name, priors[name], shape, problem.schema.get(name))
    return priors


def require_unobserved(priors: Priors, table: Table) -> None:
    for name in priors:
        if name in table.bounds or (name in table.present and table.present[name].any()):
            raise InvalidValueError(
                f"priors names {name!r}, which is observed. A new distribution for data is another "
                "model: write it in the simulator, and compile that."
            )


def _checked(name: Name, given: Any) -> Distribution:
    prior = concrete(name, given)
    if type(prior).log_prob is Distribution.log_prob:
        raise InvalidValueError(f"The prior of {name!r} has no density. Give one with a log_prob.")
    if not np.all(prior.valid()):
        raise InvalidValueError(
            f"The prior of {name!r} is {prior!r}, but needs {prior.requirement}."
        )
    return prior


def _shape_of(model: Fitted | Task, name: Name) -> Shape:
    """Of one member of the site's plates, which all share its prior."""
    problem, task = model.problem, model if isinstance(model, Task) else model.runnable
    site = task.sites.get(name) if task and not task.boundary else None
    if name in problem.derived or (site and not site.random):
        raise InvalidValueError(
            f"priors names {name!r}, which is computed and not drawn. Name the sites behind it."
        )
    if name in problem.known_inputs:
        raise InvalidValueError(
            f"priors names {name!r}, which is a known input, so no answer depends on its prior. "
            "Leave it out."
        )
    if site:
        return site.shape[len(site.plates) :]
    if name not in problem.schema:
        raise InvalidValueError(
            f"priors names the hidden site {name!r}, which needs the model's task. Load the model "
            "with fa.load(path, task=task)."
        )
    return problem.schema[name].shape[len(problem.plates_of[name]) :]


def _of_member(prior: Distribution, stack: Shape, position: int, shape: Shape) -> Distribution:
    """A stem's prior may have parameters for each of its sites, in the shape of their `stack`."""
    batch = stack + shape[: len(shape) - len(prior.event_shape)]
    if not stack or len(prior.batch_shape) <= len(batch) - len(stack):
        return prior
    own = {}
    for key, axes in prior.parameters.items():
        value = np.asarray(getattr(prior, key))
        try:
            value = np.broadcast_to(value, batch + value.shape[value.ndim - axes :])
        except ValueError:
            return prior  # which does not fit the site either, and is refused for that
        value = value.reshape(math.prod(stack), *value.shape[len(stack) :])[position]
        own[key] = value if value.ndim else value.item()
    return prior.with_parameters(own)


def _require_fit(name: Name, prior: Distribution, shape: Shape, variable: Variable | None) -> None:
    event = prior.event_shape
    drawn = prior.batch_shape + event
    fits = len(drawn) <= len(shape) and shape[len(shape) - len(event) :] == event
    if not fits or any(a not in (1, b) for a, b in zip(drawn[::-1], shape[::-1], strict=False)):
        raise InvalidValueError(
            f"The prior of {name!r} draws values of shape {drawn}, and the site has shape {shape}. "
            "Give it parameters that broadcast to the site's shape."
        )
    new = prior.support(shape)
    if variable is not None and not _same_kind(variable.support, new):
        raise InvalidValueError(
            f"The prior of {name!r} gives {new.describe()}, and the simulator expects "
            f"{variable.support.describe()}. Give a prior for the same kind of value."
        )


def _same_kind(old: Support, new: Support) -> bool:
    """Bounds may differ. Real numbers, whole numbers, labels and matrices may not be mixed up."""
    if isinstance(old, Finite) and isinstance(new, Finite):
        return set(new.values) <= set(old.values)
    if isinstance(old, (*_NUMBERS, Finite)) and isinstance(new, (*_NUMBERS, Finite)):
        return old.dtype.kind == new.dtype.kind
    return type(old) is type(new) or isinstance(old, Real | Interval)
