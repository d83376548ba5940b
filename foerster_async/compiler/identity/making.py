"""Makes a task's `Identity`."""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from foerster_async.compiler.identity.contents import PYTHON, Inspector
from foerster_async.compiler.identity.description import Description, data_digest
from foerster_async.compiler.identity.digests import Digest, digest_of
from foerster_async.compiler.identity.programs import traced
from foerster_async.compiler.identity.record import Identity, KeptRows
from foerster_async.compiler.identity.rows import kept_rows
from foerster_async.compiler.problem import Variable
from foerster_async.compiler.roles import Roles
from foerster_async.model.names import Name

if TYPE_CHECKING:
    from foerster_async.compiler.analysis import Analysis


_GROWN: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()
"""Each simulator's caches. A second `compile` makes the same runs, and so cannot see them grow."""


def option_digests(
    schema: Mapping[Name, Variable], roles: Roles, others: Mapping[str, Any]
) -> dict[str, Digest]:
    inspector = Inspector(None)
    supports = {
        support: data_digest(support, inspector)[0]
        for support in {variable.support for variable in schema.values()}
    }
    options = {
        "being a boundary or compiled": "id=" in others,
        "the names of the variables": [ascii(name) for name in schema],
        "targets=": set(roles.targets),
        "known_inputs=": set(roles.known_inputs),
        "conditionings=": roles.conditionings,
        **others,
    }
    return {
        **{words: data_digest(value, inspector)[0] for words, value in options.items()},
        "a variable's shape or support": digest_of(*(supports[v.support] for v in schema.values())),
    }


class IdentityMaker:
    """Looks at a simulator before `compile` runs it, and again after."""

    def __init__(self, simulator: Callable[..., Any], args: Sequence[Any]) -> None:
        self._inspector = Inspector(simulator)
        self._roots = {"simulator": simulator, **_by_parameter(simulator, args)}
        self._before = Description(self._roots, self._inspector)

    def identity(
        self,
        options: Mapping[str, Digest],
        format_1: tuple[str, ...],
        found: "Analysis",
        ignored: Collection[str],
    ) -> Identity:
        after = Description(self._roots, self._inspector, self._before)
        grown, simulator = after.grown(), self._roots["simulator"]
        with contextlib.suppress(TypeError):  # not every callable can be a weak key
            owner = simulator.__self__ if inspect.ismethod(simulator) else simulator
            grown = _GROWN[owner] = grown | _GROWN.get(owner, set())
        values, code = after.settings(ignored, grown)
        return Identity(
            options,
            format_1,
            traced(found.program, found.compilation.vectorized, self._inspector),
            PYTHON,
            code,
            values,
            KeptRows() if found.compilation.unseeded else kept_rows(found.probes, ignored),
        )


def _by_parameter(simulator: Callable[..., Any], args: Sequence[Any]) -> dict[str, Any]:
    with contextlib.suppress(TypeError, ValueError):
        bound = inspect.signature(simulator).bind(*args).arguments
        return {"args": tuple(bound), **{f"args.{name}": item for name, item in bound.items()}}
    return {"args": tuple(args)}
