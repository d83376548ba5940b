"""Hints for errors that come from writing a simulator as another library would have it."""

import inspect
import re

from foerster_async.model import distributions, effects
from foerster_async.model.distributions import Distribution

_BY_KEYWORD = {
    "probs": "A probability is the argument p, and those of labels are weights.",
    "obs": "Give data to fa.infer, or write it in with observe(name, distribution, value).",
    "observed": "Give data to fa.infer, or write it in with observe(name, distribution, value).",
}


def advice(error: Exception) -> str | None:
    """What to write instead, where the error is a misuse of a distribution or an effect."""
    if isinstance(error, AttributeError):
        if isinstance(error.obj, Distribution) and error.name in ("expand", "to_event", "sample"):
            return "To draw, or to draw many: yield sample(name, distribution, shape=3)."
        if getattr(error.obj, "__name__", None) == "foerster_async.dist":
            return "Any frozen scipy.stats distribution will do, such as stats.loguniform(a, b)."
    pattern = r"(\w+)(?:\.__init__)?\(\) got an unexpected keyword argument '(\w+)'"
    if isinstance(error, TypeError) and (match := re.match(pattern, str(error))):
        name, keyword = match.groups()
        called = getattr(distributions, name, None) or getattr(effects, name, None)
        if callable(called):
            parameters = inspect.signature(called).parameters.values()
            names = [p.name for p in parameters if p.kind != p.VAR_POSITIONAL]
            return f"fa's {name} takes {', '.join(names)}. {_BY_KEYWORD.get(keyword, '')}".strip()
        return _BY_KEYWORD.get(keyword)
    return None
