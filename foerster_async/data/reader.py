"""Observations: tables that hold every known input and no target."""

import difflib
from collections.abc import Collection

import numpy as np

from foerster_async.compiler.problem import Problem
from foerster_async.compiler.roles import cannot_observe_derived
from foerster_async.data.frames import element_label
from foerster_async.data.members import member_of
from foerster_async.data.table_reader import TableReader, for_known_input
from foerster_async.data.tables import Table, row_words
from foerster_async.errors import InvalidValueError, UnknownNameError
from foerster_async.model.names import Name, from_heading, label, parts
from foerster_async.runtime.jobs import Job


def read_observations(
    problem: Problem,
    given: object,
    nan: str,
    job: Job | None,
    many: bool,
    *,
    intervals: bool = False,
    ignored: Collection[Name] = (),
) -> Table:
    """One observation or `many`, in the shapes of `problem.resized(table.lengths)`.

    The keywords are those of `TableReader`.
    """
    where = "The observations" if many else "The observation"
    reader = TableReader(problem, nan, job, where, intervals=intervals, ignored=ignored)
    table = reader.many(given) if many else reader.one(given)
    if reader.derived:
        raise cannot_observe_derived(reader.derived[0])
    if table.unused:
        _require_no_misnamed_column(problem, table, where)
    for name in problem.targets:
        if name in table.bounds or (name in table.present and table.present[name].any()):
            raise InvalidValueError(
                f"{name!r} is a target, so it is never observed. Leave it out, or compile without "
                "it in targets= and train again."
            )
    for name in problem.known_inputs if table.rows else ():
        if (lacking := table.exists(problem, name) > table.present.get(name, np.False_)).any():
            row, *element = np.argwhere(lacking)[0].tolist()
            what, member = name, ""
            if name in table.present and table.present[name][row].any():
                member, depth = member_of(problem, table, name, row, element)
                what = name if depth else element_label(name, tuple(element))
            where = f" in {row_words(row, table.index)}" if many else ""
            raise InvalidValueError(
                f"{what!r} is missing{member}{where}. {for_known_input(problem, name)}"
            )
    return table


def _require_no_misnamed_column(problem: Problem, table: Table, where: str) -> None:
    """A column that names no site is left out, unless it may hold the data of a site with none.

    That is a site with a similar name, or an outcome: a site in a plate on which nothing depends.
    Nor may it look like a scan's name, since that column would have ordered the steps.
    """
    lacking = [n for n in problem.schema if n not in table.values and n not in problem.targets]
    unlabelled = [
        plate.name for plate in problem.plates if plate.ordered and plate.name not in table.labels
    ]
    by_word = {_last_word(name).casefold(): name for name in [*unlabelled, *lacking]}
    for heading in table.unused:
        word = _last_word(heading).casefold()
        for near in difflib.get_close_matches(word, by_word, 1, 0.8):
            raise UnknownNameError(
                f"{where} has the unknown name {heading!r}. Did you mean "
                f"{_last_word(by_word[near])!r}? If it is not data, leave it out."
            )
    observed = {plate.name for name in table.values for plate in problem.plates_of[name]}
    nothing_observed = table.values.keys() <= set(problem.known_inputs)
    for name in reversed(lacking):
        if not (plates := problem.plates_of[name]):
            continue
        needed = name in problem.known_inputs or _is_outcome(problem, name)
        if nothing_observed or (needed and plates[-1].name in observed):
            raise UnknownNameError(
                f"{where} has no values for {name!r}, and has the unknown names "
                f"{[_last_word(heading) for heading in table.unused[:8]]}. If one of those holds "
                f"them, rename it {_last_word(name)!r}. If they are not data, leave them out."
            )


def _last_word(name: Name) -> str:
    """The last part of a name that is no index: `x` for `("trial", "x[0]")`."""
    pieces = [piece for part in parts(name) for piece in parts(from_heading(str(part).strip()))]
    words = [p for p in pieces if isinstance(p, str) and not p.isdecimal()]
    return words[-1] if words else label(name)


def _is_outcome(problem: Problem, name: Name) -> bool:
    """Whether no variable depends on this one. With no graph, whether it is its plate's last."""
    names, parents = list(problem.schema), problem.structure.parents
    position = names.index(name)
    if parents is None:
        return set(problem.plates_of[name][-1].sites).isdisjoint(names[position + 1 :])
    return not any(position in each for each in parents)
