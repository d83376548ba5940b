"""The user's policy: what is never observed, what always is, and which patterns to train on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from foerster_async.compiler.problem import Variable
from foerster_async.errors import InvalidValueError
from foerster_async.model.names import Name, NameIndex
from foerster_async.model.supports import Embedding


@dataclass(frozen=True)
class Roles:
    targets: tuple[Name, ...]
    known_inputs: tuple[Name, ...]
    conditionings: tuple[frozenset[Name], ...] | None


def resolve_roles(
    schema: Mapping[Name, Variable],
    names: NameIndex,
    hidden: Iterable[Name],
    targets: Any,
    known_inputs: Any,
    conditionings: Any,
    given_sites: Sequence[Name] = (),
) -> Roles:
    """`names` also has the hidden and the derived sites. `given_sites` are always known."""
    hidden = set(hidden)

    def expand(given: Any, where: str, observed: bool) -> tuple[Name, ...]:
        found = names.expand(given, where)
        for name in found:
            if name in hidden:
                raise InvalidValueError(f"{name!r} is both hidden and in {where}. Choose one.")
            if observed and name not in schema:
                raise cannot_observe_derived(name)
            if observed and name in wanted:
                raise InvalidValueError(
                    f"{name!r} is both a target, which is never observed, and in {where}. Choose "
                    "one."
                )
        return tuple(name for name in found if name in schema)

    wanted: tuple[Name, ...] = ()
    wanted = expand(() if targets is None else targets, "targets", observed=False)
    for name in wanted:
        if not schema[name].support.drawable:
            kind = "an embedding" if isinstance(schema[name].support, Embedding) else "a sequence"
            raise InvalidValueError(
                f"{name!r} is {kind}, which can only be observed. Take it out of targets=."
            )
    for name in given_sites:
        if name in hidden or name in wanted:
            raise InvalidValueError(
                f"{name!r} comes from given(), so it is always observed. Take it out of "
                f"{'hidden' if name in hidden else 'targets'}=, or draw it with sample()."
            )
    known = tuple(dict.fromkeys([*expand(known_inputs, "known_inputs", True), *given_sites]))
    if all(name in known or not v.support.drawable for name, v in schema.items()):
        raise InvalidValueError(
            "Nothing is left to infer: each site is hidden, known or embedded. Take what you want "
            "to learn out of hidden= or known_inputs=."
        )
    if isinstance(conditionings, str) and conditionings == "any":
        return Roles(wanted, known, None)
    if (
        isinstance(conditionings, str)
        or not isinstance(conditionings, Iterable)
        or not conditionings
    ):
        raise InvalidValueError(
            f"conditionings must be 'any' or a list of sets of names, such as [{{'x'}}, "
            f"{{'x', 'y'}}]; got {conditionings!r}."
        )
    sets = (frozenset((*expand(c, "conditionings", observed=True), *known)) for c in conditionings)
    return Roles(wanted, known, tuple(dict.fromkeys(sets)))


def cannot_observe_derived(name: Name) -> InvalidValueError:
    return InvalidValueError(
        f"{name!r} is computed from the other sites, so it cannot be observed. If it is measured "
        f"with an error, write sample({name!r}, dist.Normal(value, sd)). If it summarises noisy "
        "sites that are never observed, list those in compile(hidden=...). If it has no noise at "
        f"all, make it a variable: compile(schema={{{name!r}: fa.support.Real()}})."
    )
