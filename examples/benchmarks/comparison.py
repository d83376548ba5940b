"""The tables and the picture of the runs that `accuracy` made."""

import numpy as np
from matplotlib.figure import Figure

from examples.benchmarks.references import ALL_SIMULATORS, SIMULATORS
from examples.benchmarks.runs import select

TITLES = {
    "npe": "sbi NPE",
    "fmpe": "sbi FMPE",
    "bayesflow": "BayesFlow",
    "black-box": "Ours, black box",
    "simulator": "Ours, from the simulator",
} | {f"stream-{seconds}": f"{seconds} s" for seconds in (15, 60)}
STREAMS = [method for method in TITLES if method.startswith("stream")]
BANKS = [method for method in TITLES if method not in STREAMS]


def table(title, runs, methods, cell, last=None):
    """`cell` describes one run, and `last` the runs of a method on the first eight tasks."""
    columns = {m: {run["task"]: run for run in select(runs, method=m)} for m in methods}
    columns = {method: column for method, column in columns.items() if column}
    rows = [["Task", *map(TITLES.get, columns)], ["---"] * (1 + len(columns))]
    for name in ALL_SIMULATORS:
        rows.append([name, *(cell(c[name]) if name in c else "" for c in columns.values())])
    if last:
        eights = [[c.get(name) for name in SIMULATORS] for c in columns.values()]
        rows.append(["**First eight**", *(f"**{last(e)}**" if all(e) else "" for e in eights)])
    if columns:
        print(f"\n{title}\n", *(f"| {' | '.join(row)} |" for row in rows), sep="\n")


def score(runs, judge="c2st"):
    return np.mean([np.mean(run[judge]) for run in runs])


def print_tables(runs):
    def both(some):
        return f"{sum(run['seconds'] for run in some):,.0f} / {score(some):.3f}"

    def alone(judge):
        return lambda run: f"{score([run], judge):.3f}", lambda some: f"{score(some, judge):.3f}"

    table("Training seconds / C2ST", runs, BANKS, lambda run: both([run]), both)
    table("C2ST on fresh simulations", runs, STREAMS, *alone("c2st"))
    untuned = [run | {"c2st": run["c2st"][5:]} for run in runs if len(run["c2st"]) > 5]
    table("C2ST on observations 6 to 10", untuned, TITLES, *alone("c2st"))
    judged = [run for run in runs if "published_c2st" in run]
    table("C2ST by the paper's classifier", judged, BANKS, *alone("published_c2st"))
    timed = [*BANKS, STREAMS[0]]
    table("Milliseconds for 1,000 draws", runs, timed, lambda run: f"{run['ms']:,.1f}")
    many = [run for run in runs if "millions_a_second" in run]
    table("Millions of draws a second", many, timed, lambda run: f"{run['millions_a_second']:.2f}")


def draw(runs, path):
    figure = Figure(figsize=(12, 6), layout="constrained")
    handles = {}
    for name, axes in zip(SIMULATORS, figure.subplots(2, 4, sharex=True).flat, strict=True):
        groups = {TITLES[method]: [method] for method in BANKS} | {"Ours, streaming": STREAMS}
        styles = zip(["s", "^", "v", "o", "D", ".-"], [3, 1, 5, 0, 9, 2], strict=True)
        for (title, methods), (marker, colour) in zip(groups.items(), styles, strict=True):
            if own := [run for m in methods for run in select(runs, task=name, method=m)]:
                points = [run["seconds"] for run in own], [score([run]) for run in own]
                (handles[title],) = axes.plot(*points, marker, color=f"C{colour}")
        axes.axhline(0.5, color="grey", linewidth=0.5)
        axes.set(title=name, xscale="log")
    figure.supxlabel("seconds of training, on one core")
    figure.supylabel("C2ST (0.5 is perfect)")
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=6, frameon=False)
    figure.savefig(path, dpi=80)
