"""Exact answers for groups and series, beside NumPyro's NUTS. Run it on one core.

python -m examples.benchmarks.real_plates folder/for/results

Times are processor seconds for 1,000 effective draws of the worst quantity, with the code already
compiled. NUTS's results are kept in the folder, since its long reference runs take minutes.
"""

import argparse
import json
import time
from pathlib import Path

import anyio
import numpy as np

from examples.benchmarks.real import errors
from examples.benchmarks.real_plates_data import CASES, TARGETS

NUTS_RUNS, REFERENCE_DRAWS = 2, 8000


def by_nuts(case):
    """Its warm time with its defaults, and each quantity's mean and sd from a long run."""
    from examples.benchmarks import real_peers

    model, table = CASES[case][0], CASES[case][1]()
    y, names = table.get("conc", table.get("y")), TARGETS[model]
    run, times = real_peers.sampler(model, (table,), y), []
    run(0)
    for seed in range(1, 1 + NUTS_RUNS):
        began = time.process_time()
        draws, steps = run(seed)
        took, ess = time.process_time() - began, real_peers.fewest_effective(draws, names)
        sampling = steps[1] / sum(steps)
        times.append(took * (1 - sampling + sampling * 1000 / ess))
    draws, _ = real_peers.sampler(model, (table,), y, REFERENCE_DRAWS)(0)
    moments = {n: [draws[n].mean(0).tolist(), draws[n].std(0).tolist()] for n in names}
    return {"warm": float(np.mean(times)), "moments": moments}


async def compare(folder, cases, seeds):
    import pandas as pd

    import foerster_async as fa
    from examples.benchmarks.real_plates_models import task_of

    tasks = {model: await task_of(model) for model in {CASES[case][0] for case in cases}}
    print(f"Errors are the worst over {seeds} seeds, and the warm time is their median.")
    print("| Data | Exact | Mean | Sd | First call, s | Warm, s | NUTS | Ratio |")
    for case in cases:
        model, table = CASES[case][0], pd.DataFrame(CASES[case][1]())
        peer = json.loads(path_of(folder, case).read_text())
        reference = {TARGETS[model][name]: known for name, known in peer["moments"].items()}
        posteriors, times = [], []
        for seed in range(seeds + 1):
            began = time.process_time()
            posteriors.append(posterior := await fa.infer(tasks[model], table, seed=seed))
            shortfall = max(1000 / max(posterior.diagnostics["ess"], 1), 1)
            times.append((time.process_time() - began) * shortfall)
        mean, sd = np.max([errors(posterior, reference) for posterior in posteriors[1:]], 0)
        exact, warm = all(posterior.exact for posterior in posteriors), np.median(times[1:])
        print(
            f"| {case} | {exact} | {mean:.2f} | {sd:.0%} | {times[0]:.1f} | {warm:.2f} "
            f"| {peer['warm']:.2f} | {peer['warm'] / warm:.1f} |",
            flush=True,
        )


def path_of(folder, case):
    return folder / f"{case}.json"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for case in options.cases:
        if not (path := path_of(options.folder, case)).exists():
            path.write_text(json.dumps(by_nuts(case)))
    anyio.run(compare, options.folder, options.cases, options.seeds)


if __name__ == "__main__":
    main()
