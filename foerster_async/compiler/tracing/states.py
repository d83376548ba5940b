"""What the state of each scan can be, so that one traced step can stand for all.

The plain runs give a first answer. A trace that finds a further value widens it, and is repeated.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from foerster_async.compiler.expressions import Carry, Node
from foerster_async.compiler.probe import Probe
from foerster_async.compiler.tracing import cells
from foerster_async.compiler.tracing.branches import MAX_PATHS, possible_values
from foerster_async.compiler.tracing.escape import Escape
from foerster_async.compiler.tracing.proxy import is_builtin, typed
from foerster_async.model.names import Name
from foerster_async.model.nests import Path, leaves_by_path, map_leaves
from foerster_async.model.supports import Shape

if TYPE_CHECKING:
    from foerster_async.compiler.tracing.recorder import Recorder

_SAME_FORM = (
    "Give every step's result the same form: a number, an array, a label, or a tuple or dictionary "
    "of those."
)
_CHANGES_FORM = "The state of a scan changes its form.", _SAME_FORM


@dataclass
class StateLeaf:
    """One number, array or label of a state. A label is traced as its position in `labels`."""

    shadow: Any
    """Its value in the first plain run, in a type that holds all its values."""
    builtin: bool = False
    labels: list[Any] | None = None
    values: set[int] | None = None
    """All that a whole number can be, if that is little. It may then index a list."""
    widenings: int = 0

    def node_for(self, value: Any, recorder: "Recorder") -> Node:
        """The expression for a start or a next value."""
        if self.labels is not None:
            if value not in self.labels:
                if len(self.labels) >= MAX_PATHS:
                    raise Escape("The state of a scan has too many labels.", "Use integers.")
                self.labels.append(value)
                self.widenings += 1
            return recorder.expressions.constant(self.labels.index(value))
        node, dtype = recorder.node(value), np.asarray(self.shadow).dtype
        if not np.can_cast(node.dtype, dtype, "same_kind"):
            if node.dtype.kind not in "iuf":
                raise Escape(*_CHANGES_FORM)
            dtype = np.result_type(dtype, node.dtype)
            self.shadow = typed(np.array(self.shadow, dtype)[()], self.builtin)
            self.values, self.widenings = None, self.widenings + 1
        if self.values is not None:
            found = possible_values(node, recorder.domains)
            if found is None or not self.values.issuperset(found):
                # One that grows twice is likely to be a counter.
                self.values = None if found is None or self.widenings else {*self.values, *found}
                self.widenings += 1
        return cells.cast(recorder.expressions, node, dtype.type)


@dataclass
class StateForm:
    """The state of one scan."""

    example: Any
    leaves: dict[Path, StateLeaf]
    starts_otherwise: bool
    """The start has another form, such as None, so the first step is traced as a branch."""

    def leaves_of(self, state: Any) -> list[Any]:
        """In the order of `leaves`."""
        if _form(state) != _form(self.example):
            raise Escape(*_CHANGES_FORM)
        return list(map(leaves_by_path(state).get, self.leaves))

    def filled(self, values: Sequence[Any]) -> Any:
        feed = iter(values)
        return map_leaves(lambda _: next(feed), self.example)


class StateForms:
    """By the name of the scan."""

    def __init__(self, probes: Sequence[Probe]) -> None:
        self._probes = probes
        self._forms: dict[Name, StateForm] = {}

    def __getitem__(self, name: Name) -> StateForm:
        if name not in self._forms:
            self._forms[name] = _form_of([s for probe in self._probes for s in probe.states[name]])
        return self._forms[name]

    @property
    def widenings(self) -> int:
        return sum(leaf.widenings for form in self._forms.values() for leaf in form.leaves.values())


def _is_label(value: Any) -> bool:
    return value is None or issubclass(type(value), str | bytes | enum.Enum)


def _form(state: Any) -> dict[Path, Shape | None]:
    """The shape of each leaf, or None for a label."""
    found = leaves_by_path(state).items()
    return {path: None if _is_label(leaf) else getattr(leaf, "shape", ()) for path, leaf in found}


def _form_of(seen: Sequence[tuple[int, Any]]) -> StateForm:
    """From the states of plain runs, each with the number of steps before it."""
    starts = [state for steps, state in seen if not steps]
    later = [state for steps, state in seen if steps]
    form = _form(later[0])
    if any(_form(state) != form for state in later):
        raise Escape(*_CHANGES_FORM)
    otherwise = any(_form(state) != form for state in starts)
    states = [leaves_by_path(state) for state in (later if otherwise else starts + later)]
    leaves = {path: _leaf([state[path] for state in states]) for path in form}
    return StateForm(later[0], leaves, otherwise)


def _leaf(values: Sequence[Any]) -> StateLeaf:
    if _is_label(values[0]):
        return StateLeaf(0, True, list(dict.fromkeys(values)))
    dtypes = {np.asarray(value).dtype for value in values}
    if any(dtype.kind not in "biuf" for dtype in dtypes):
        raise Escape(f"The state of a scan holds a {type(values[0]).__name__}.", _SAME_FORM)
    first, builtin = np.array(values[0], np.result_type(*dtypes)), is_builtin(values[-1])
    leaf = StateLeaf(typed(first[()], builtin), builtin)
    if first.dtype.kind in "iu" and not first.ndim and len(set(map(int, values))) <= MAX_PATHS:
        leaf.values = set(map(int, values))
    return leaf


def set_carries(states: Sequence[Node], values: Sequence[Node]) -> None:
    """Each of `states` that was traced to the end comes twice: with its start, then its next."""
    starts: dict[Node, Node] = {}
    for state, value in zip(states, values, strict=True):
        if state in starts:
            state.carry = Carry(starts[state], value)
        starts[state] = value
