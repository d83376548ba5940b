"""Brings the compiler's stored records from formats 1 and 2, as plain data, to today's."""

from typing import Any

Record = dict[str, Any]


def problem_from_2(problem: Record) -> None:
    """Each `repeat` was a `Trials`, and also the only kind of exchangeable group beside it."""
    if repeats := problem.pop("repeats", None):
        independent = not problem["hidden"]
        problem["plates"] = [{**r, "type": "Plate", "independent": independent} for r in repeats]
        problem["structure"]["exchangeable"] = []


def program_from_2(program: Record) -> None:
    """A site had at most one `repeat`."""
    for site in program["sites"]:
        if "repeat" in site:
            repeat = site.pop("repeat")
            site["plates"] = [] if repeat is None else [[*repeat, False]]
