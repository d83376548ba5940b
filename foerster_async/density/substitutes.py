"""Distributions that stand in for a site's own in the density.

A new prior replaces a site's law. The other substitutes keep it, and are only easier to work with.
A chance that is a sigmoid is scored by its log odds, which stay exact where it rounds to 0 or 1.
SciPy's common families are scored by our own formulas, which have a gradient.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from foerster_async.compiler.expressions import Expressions, Law, Node, Rule
from foerster_async.compiler.tracing.guards import apply
from foerster_async.model import distributions as dist
from foerster_async.model.distributions.scipy_univariate import ScipyUnivariate

_LOCATED = {"loc": "loc", "scale": "scale"}
_TWINS: Mapping[str, tuple[Callable[..., dist.Distribution], Mapping[str, str]]] = {
    "bernoulli": (dist.Bernoulli, {"p": "p"}),
    "beta": (dist.Beta, {"a": "a", "b": "b"}),
    "binom": (dist.Binomial, {"n": "n", "p": "p"}),
    "cauchy": (dist.Cauchy, _LOCATED),
    "chi2": (dist.ChiSquared, {"df": "df"}),
    "expon": (dist.Exponential, {"scale": "scale"}),
    "gamma": (dist.Gamma, {"a": "shape", "scale": "scale"}),
    "halfcauchy": (dist.HalfCauchy, {"scale": "scale"}),
    "halfnorm": (dist.HalfNormal, {"scale": "sd"}),
    "invgamma": (dist.InverseGamma, {"a": "shape", "scale": "scale"}),
    "laplace": (dist.Laplace, _LOCATED),
    "logistic": (dist.Logistic, _LOCATED),
    "lognorm": (dist.LogNormal, {"s": "sigma", "scale": "mu"}),
    "norm": (dist.Normal, {"loc": "mean", "scale": "sd"}),
    "poisson": (dist.Poisson, {"mu": "rate"}),
    "t": (dist.StudentT, {"df": "df", **_LOCATED}),
    "uniform": (dist.Uniform, {"loc": "low", "scale": "high"}),
    "weibull_min": (dist.Weibull, {"c": "shape", "scale": "scale"}),
}
"""By SciPy's name: our family, and the parameter that each of SciPy's becomes."""
_DEFAULTS = {"loc": 0.0, "scale": 1.0}


def with_priors(
    expressions: Expressions, rules: Sequence[Rule], priors: Mapping[int, dist.Distribution]
) -> tuple[Expressions, Sequence[Rule]]:
    """The rules with those of some sites replaced, by index; and the expressions of them all."""
    if not priors:
        return expressions, rules
    extended = _extensible(expressions)

    def law(index: int) -> Law:
        prior = priors[index]
        nodes = {key: extended.constant(getattr(prior, key)) for key in prior.parameters}
        return Law(("prior", index), prior, nodes)

    return extended, [law(i) if i in priors else rule for i, rule in enumerate(rules)]


def _extensible(expressions: Expressions) -> Expressions:
    """A copy to add to. The task's own expressions must stay as they are."""
    extended = copy.copy(expressions)
    vars(extended).update({name: copy.copy(part) for name, part in vars(expressions).items()})
    return extended


def with_built_in_families(
    expressions: Expressions, rules: Sequence[Rule]
) -> tuple[Expressions, Sequence[Rule]]:
    """The rules with SciPy's families replaced where they can be, and the expressions of those."""
    if not any(map(_scipy_name, rules)):
        return expressions, rules
    extended = _extensible(expressions)
    return extended, [_twin(extended, rule) for rule in rules]


def _scipy_name(rule: Rule) -> str | None:
    """Only SciPy's own family counts, and no subclass that has its name."""
    if not (isinstance(rule, Law) and isinstance(rule.template, ScipyUnivariate)):
        return None
    from scipy import stats  # slow to import, but the simulator has done so

    family = rule.template.family
    name = getattr(family, "name", "")
    if name not in _TWINS or type(family) is not type(own := getattr(stats, name)):
        return None
    return name if (family.a, family.b) == (own.a, own.b) else None


@np.errstate(all="ignore")
def _twin(expressions: Expressions, rule: Rule) -> Rule:
    if not (isinstance(rule, Law) and (name := _scipy_name(rule))):
        return rule
    family, names = _TWINS[name]
    given = {key: expressions.constant(value) for key, value in _DEFAULTS.items()}
    given |= rule.parameters
    for key in given.keys() - names.keys():
        if not (
            given[key].constant and not given[key].shape and given[key].shadow == _DEFAULTS[key]
        ):
            return rule
    if name == "lognorm":
        given["scale"] = _computed(expressions, np.log, given["scale"])
    elif name == "uniform":
        given["scale"] = _computed(expressions, np.add, given["loc"], given["scale"])
    nodes = {ours: given[theirs] for theirs, ours in names.items()}
    template = family(**{key: node.shadow for key, node in nodes.items()})
    return Law((family, rule.key), template, {key: nodes[key] for key in template.parameters})


def _computed(expressions: Expressions, ufunc: Any, *inputs: Node) -> Node:
    node = apply(expressions, ufunc, *inputs)
    return expressions.constant(node.shadow) if all(each.constant for each in inputs) else node


def with_logits(
    expressions: Expressions, rules: Sequence[Rule]
) -> tuple[Expressions, Sequence[Rule]]:
    """The rules with each flip or binomial whose chance is a sigmoid given by its logits."""
    kinds, extended, changed = (dist.Bernoulli, dist.Flip, dist.Binomial), expressions, list(rules)
    for index, rule in enumerate(rules):
        if not isinstance(rule, Law) or type(rule.template) not in kinds:
            continue
        nodes = dict(rule.parameters)
        if "p" not in nodes or (found := _log_odds(nodes.pop("p"))) is None:
            continue
        nodes["logits"], sign = found
        if sign < 0:
            extended = _extensible(expressions) if extended is expressions else extended
            nodes["logits"] = _computed(extended, np.negative, nodes["logits"])
        family: Callable[..., dist.Distribution] = type(rule.template)  # type: ignore[assignment]
        template = family(**{key: node.shadow for key, node in nodes.items()})
        changed[index] = Law(("logits", rule.key), template, nodes)
    return extended, changed


def is_flip_by_logits(distribution: dist.Distribution | None) -> bool:
    """Both values of such a site are possible, and its log mass has a finite gradient."""
    return isinstance(distribution, dist.Bernoulli | dist.Flip) and distribution.logits is not None


def _log_odds(chance: Node) -> tuple[Node, int] | None:
    """The x and the sign of `expit(x)`, or of `1 / (1 + exp(x))`."""

    def beside_one(node: Node, name: str) -> Node | None:
        if node.operation.name != name:
            return None
        first, second = node.inputs
        for one, other in [(first, second), (second, first)][: 1 if name == "divide" else 2]:
            if one.constant and not one.shape and np.all(one.shadow == 1):
                return other
        return None

    if chance.operation.name == "expit":
        return chance.inputs[0], 1
    total = beside_one(chance, "divide")
    power = total and beside_one(total, "add")
    return (power.inputs[0], -1) if power and power.operation.name == "exp" else None
