"""`fa.plots.graph`."""

import itertools
from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from foerster_async.compiler.task import Task
from foerster_async.errors import InvalidValueError
from foerster_async.model.names import Name, label, parts
from foerster_async.plots.canvas import FAINT, grid, plain
from foerster_async.runtime.arguments import instance

if TYPE_CHECKING:
    from matplotlib.figure import Figure

UNFOLDED, MOST_NODES = 24, 100
_COLOURS = {"target": "#a6cee3", "known input": "#d9d9d9", "observable": "white"}
_KEYS = ("blue", "target"), ("grey", "known input")


def graph(task: Task, *, figure: "Figure | None" = None) -> "Figure":
    """The variables, with an arrow from each parent. Targets are blue and known inputs grey.

    In a task of more than 24 variables, the sites of a stem are one node, with a loop if they
    depend on each other. It holds 100 nodes.

    Args:
        task: What `fa.compile` or `fa.boundary` gave.
        figure: A matplotlib figure to draw in.
    """
    schema = instance("task", task, Task, "fa.compile or fa.boundary").schema
    node_of = {name: _node(name, len(schema) > UNFOLDED) for name in schema}
    sizes = Counter(node_of.values())
    if len(sizes) > MOST_NODES:
        raise InvalidValueError(
            f"The picture holds {MOST_NODES} nodes, and this task has {len(sizes):,}. Name "
            "repeated sites by a stem and an index, as in ('state', 3), or read task.parents."
        )
    parents: dict[str, set[str]] = {node: set() for node in sizes}
    for name in schema:
        parents[node_of[name]].update(node_of[p] for p in task.parents[name])
    places = _places(parents)
    roles = {node_of[name]: "known input" for name in task.known_inputs}
    roles |= {node_of[name]: "target" for name in task.targets}

    span = np.ptp(list(places.values()), 0) + 1
    width = 0.5 + 0.085 * max(len(plain(node)) + 6 * (sizes[node] > 1) for node in sizes)
    figure, ((axes,),) = grid(figure, 1, 1, (max(span[0] * max(width, 1.1), 2), 0.8 * span[1]))
    boxes = {}
    for node, place in places.items():
        text = plain(node) + f" \N{MULTIPLICATION SIGN}{sizes[node]:,}" * (sizes[node] > 1)
        text += " \N{CLOCKWISE OPEN CIRCLE ARROW}" * (node in parents[node])
        colour = _COLOURS[roles.get(node, "observable")]
        box = {"boxstyle": "round,pad=0.4", "facecolor": colour, "edgecolor": FAINT}
        boxes[node] = axes.text(*place, text, ha="center", va="center", bbox=box, color="black")
    for node, place in places.items():
        for parent in sorted(parents[node] - {node}):
            # An arrow past other rows, or back up, bends around what lies between.
            bend = 0 if places[parent][1] - place[1] == 1 else 0.3
            arrow = {"arrowstyle": "-|>", "color": FAINT, "connectionstyle": f"arc3,rad={bend}"}
            arrow |= {"patchA": boxes[parent], "patchB": boxes[node]}
            axes.annotate("", place, places[parent], arrowprops=arrow, zorder=2)
    axes.set(xlim=(-span[0] / 2, span[0] / 2), ylim=(0.5 - span[1], 0.5))
    axes.set_axis_off()
    keys = [f"{word}: {role}s" for word, role in _KEYS if role in roles.values()]
    figure.supxlabel("; ".join(keys), color=FAINT, fontsize=8)
    return figure


def _node(name: Name, folded: bool) -> str:
    words = tuple(part for part in parts(name) if isinstance(part, str))
    return label(words if folded and words else name)


def _places(parents: dict[str, set[str]]) -> dict[str, tuple[float, int]]:
    """A row below all earlier parents, and within it the order of those parents."""
    depth: dict[str, int] = {}
    for node, own in parents.items():
        depth[node] = 1 + max((depth[parent] for parent in own if parent in depth), default=-1)
    places: dict[str, tuple[float, int]] = {}

    def pull(node: str) -> float:
        return float(np.mean([places[p][0] for p in parents[node] if p in places] or [0]))

    for row, nodes in itertools.groupby(sorted(depth, key=depth.__getitem__), depth.__getitem__):
        ordered = sorted(nodes, key=pull)
        places |= {node: (i - (len(ordered) - 1) / 2, -row) for i, node in enumerate(ordered)}
    return places
