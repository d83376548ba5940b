"""The boarding school's influenza outbreak, had transmission been halved from day 4.

Each day's transmission rate is a site, so that it can be set. The counterfactual counts keep the
reporting noise that the real ones had.
"""

import argparse

import anyio
import numpy as np
from matplotlib.figure import Figure

import foerster_async as fa
from foerster_async import deterministic, dist, sample

if __package__:
    from examples.influenza import BOYS, DAYS, IN_BED, one_day
else:
    from influenza import BOYS, DAYS, IN_BED, one_day

START = 4
ACTUAL, HALVED = "as it happened", f"transmission halved from day {START}"


async def outbreak():
    beta = yield sample("beta", dist.TruncatedNormal(2, 1, low=0))
    gamma = yield sample("gamma", dist.TruncatedNormal(0.4, 0.5, low=0))
    overdispersion = yield sample("overdispersion", dist.Exponential(rate=5))

    s, i, curve = BOYS - 1.0, 1.0, []
    for day in DAYS:
        rate = yield deterministic(("transmission", day - 1), beta)  # from day - 1 to day
        s, i = one_day(s, i, rate, gamma)
        curve.append(i)
    yield deterministic("ever_infected", BOYS - s)
    infected = yield deterministic("infected", np.array(curve))
    yield sample("in_bed", dist.NegativeBinomial(mean=infected, dispersion=1 / overdispersion))


def draw_worlds(worlds, path):
    figure = Figure(figsize=(11, 4), layout="constrained")
    curves, spared = figure.subplots(1, 2, width_ratios=[2, 1])
    for (name, world), colour in zip(worlds.items(), ["C3", "C0"], strict=True):
        low, median, high = np.quantile(world["infected"], [0.05, 0.5, 0.95], axis=0)
        curves.fill_between(DAYS, low, high, color=colour, alpha=0.2, linewidth=0)
        curves.plot(DAYS, median, color=colour, label=name)
        low, median, high = np.quantile(world["in_bed"], [0.05, 0.5, 0.95], axis=0)
        curves.errorbar(DAYS, median, [median - low, high - median], fmt="o", color=colour)
    curves.axvline(START, color="grey", linestyle=":")
    curves.set(xlabel="day", ylabel="boys", title="Infected (lines) and in bed (dots), 90% ranges")
    curves.legend(frameon=False)
    difference = worlds[ACTUAL]["ever_infected"] - worlds[HALVED]["ever_infected"]
    spared.hist(difference, bins=50, density=True)
    spared.set(xlabel="boys", yticks=[], title=f"Spared by day {DAYS[-1]}, draw by draw")
    figure.savefig(path, dpi=120)


async def main(updates, picture):
    task = await fa.compile(outbreak, targets=["beta", "gamma", "overdispersion"], causal=True)
    fitted = await fa.train(task, budget=fa.Budget(updates=updates))
    posterior = await fa.infer(fitted, {"in_bed": IN_BED}, draws=4000, seed=0)

    halve = fa.do(lambda values: values["beta"] / 2)
    measures = {("transmission", day): halve for day in range(START, len(DAYS))}
    worlds = await fa.worlds(fitted, posterior, {ACTUAL: {}, HALVED: measures}, seed=0)
    for name, world in worlds.items():
        peak, total = world["in_bed"].max(1), world["ever_infected"]
        print(
            f"{name}: at most {peak.mean():.0f} ± {peak.std():.0f} in bed, "
            f"{total.mean():.0f} ± {total.std():.0f} ever infected"
        )
    await anyio.to_thread.run_sync(draw_worlds, worlds, picture)
    print(f"Both worlds are drawn in {picture}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, help="train for fewer updates than the default")
    parser.add_argument("--picture", default="influenza_what_if.png")
    options = parser.parse_args()
    anyio.run(main, options.updates, options.picture)
