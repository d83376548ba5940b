"""Writes api.md from the docstrings: `python docs/make_api.py`."""

import ast
import dataclasses
import functools
import inspect
import itertools
import textwrap
from pathlib import Path

import foerster_async as fa

PAGE = Path(__file__).with_name("api.md")
MODULES = [fa, fa.dist, fa.support, fa.backends, fa.checks, fa.plots]
# Users get these from calls, and never make them.
RESULTS = {"Abduction", "Bank", "Draws", "Effect", "Fitted", "Intervention", "Posterior"}
RESULTS |= {"Posteriors", "Progress", "Receipt", "Source", "Summary", "Task", "Worlds"}
# Members that other parts of the library use.
INTERNAL = {"state", "record", "notes", "parameters", "posterior_warnings", "ordered_sites"}
INTERNAL |= {"noise_width", "plan"}
INTERNAL |= {"needs_loop", "unseen_from", "observation", "draws_of", "trials"}


def signature(function):
    found = inspect.signature(function)
    shown = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(found.replace(parameters=shown, return_annotation=found.empty))


def call(name, function):
    return "await " * inspect.iscoroutinefunction(function) + name + signature(function)


def own_doc(thing):
    doc = thing.__doc__ or ""
    made_up = dataclasses.is_dataclass(thing) and doc.startswith(f"{thing.__name__}(")
    return "" if made_up else inspect.cleandoc(doc)


def members(cls):
    """The documented fields, properties and methods, each with its first paragraph."""
    body = ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0].body
    for field, after in itertools.pairwise(body):
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
            yield field.target.id, field.target.id, after.value.value
    for name, member in vars(cls).items():
        if isinstance(member, property | functools.cached_property):
            yield name, name, own_doc(member)
        elif inspect.isroutine(member):
            yield name, call(name, getattr(cls, name)), own_doc(getattr(cls, name))


def entry(prefix, name, thing):
    made = inspect.isfunction(thing) or not (
        name in RESULTS or inspect.isabstract(thing) or issubclass(thing, Exception)
    )
    lines = [f"### `{prefix}{name}`", ""]
    lines += [f"`{call(prefix + name, thing)}`", ""] if made else []
    lines += [own_doc(thing), ""]
    if name in RESULTS or name == "Distribution":
        listed = [
            f"- `{shown}`: {' '.join(doc.split())}"
            for member, shown, doc in members(thing)
            if doc and not member.startswith("_") and member not in INTERNAL
        ]
        lines += [*listed, ""] if listed else []
    return lines


def public(module):
    names = [name for name in module.__all__ if not inspect.ismodule(getattr(module, name))]
    return {
        name: getattr(module, name) for name in sorted(names, key=lambda n: (n[0].isupper(), n))
    }


def page():
    lines = [
        "# API reference",
        "",
        "`python docs/make_api.py` writes this from the docstrings.",
        "",
    ]
    for module in MODULES:
        prefix = module.__name__.replace("foerster_async", "fa")
        lines += [f"## `{prefix}`", ""]
        for name, thing in public(module).items():
            lines += entry(f"{prefix}.", name, thing)
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
