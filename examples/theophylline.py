"""Theophylline: how twelve people absorb and clear one dose, and what another dose would have done.

Subjects and their readings are two nested plates, read from one long table. The answer is exact and
needs no training. The data are from Boeckmann, Sheiner and Beal, NONMEM Users Guide, part V (1994),
without the readings at time zero.
"""

import argparse
from pathlib import Path

import anyio
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import foerster_async as fa
from foerster_async import deterministic, dist, repeat, sample

TABLE = pd.read_csv(Path(__file__).with_name("data") / "theophylline.csv")
USUAL = {"absorption, per hour": 1.5, "clearance, litres an hour": 2.8, "volume, litres": 32}
"""For a person of 70 kg."""
HOURS = np.linspace(0, 25, 101)
OTHER_DOSE = 3.0
CURVE, CONC = ("subject", "reading", "curve"), ("subject", "reading", "conc")


def concentration(logs, weight, dose, hours):
    """One compartment, with first-order absorption. The dose is in mg for each kg."""
    absorption, clearance, volume = np.exp(logs)
    volume = volume * weight / 70
    elimination = clearance * (weight / 70) ** 0.75 / volume
    shape = np.exp(-elimination * hours) - np.exp(-absorption * hours)
    return dose * weight * absorption * shape / (volume * (absorption - elimination))


async def reading(logs, weight, dose, noise):
    hours = yield fa.given("time")
    curve = yield deterministic("curve", concentration(logs, weight, dose, hours))
    yield sample("conc", dist.Normal(curve, noise))


async def subject(typical, spread, noise):
    weight = yield fa.given("weight")
    dose = yield fa.given("dose")
    logs = yield sample("logs", dist.Normal(typical, spread))
    yield repeat("reading", reading, logs, weight, dose, noise, count=range(1, 16))


async def study():
    typical = yield sample("typical", dist.Normal(np.log(list(USUAL.values())), 0.5))
    spread = yield sample("spread", dist.HalfNormal(0.5), shape=3)
    noise = yield sample("noise", dist.LogNormal(-0.4, 0.5))
    yield repeat("subject", subject, typical, spread, noise, count=range(2, 201))


def draw_fit(curves, other_curves, path):
    figure = Figure(figsize=(11, 6), layout="constrained")
    panels = figure.subplots(3, 4, sharex=True, sharey=True).flat
    for place, (name, axes) in enumerate(zip(curves.labels["subject"], panels, strict=True)):
        for prediction, legend in (curves, "as dosed"), (other_curves, f"{OTHER_DOSE:g} mg a kg"):
            band = np.quantile(prediction[CURVE][:, place], [0.05, 0.95], axis=0)
            axes.fill_between(HOURS, *band, alpha=0.4, label=legend)
        axes.plot("time", "conc", "k.", data=TABLE[TABLE["subject"] == name], label="readings")
        axes.set_title(f"Subject {name}")
    axes.legend(frameon=False)
    figure.supxlabel("hours after the dose")
    figure.supylabel("mg a litre, with 90% intervals")
    figure.savefig(path, dpi=120)


async def main(picture, seed=0):
    targets = ["typical", "spread", "noise", ("subject", "logs")]
    task = await fa.compile(study, targets=targets, design=TABLE, causal=True)
    posterior = await fa.infer(task, TABLE, draws=2000, seed=seed)
    print(posterior.summary(["typical", "spread", "noise"]), end="\n\n")
    for name, logs in zip(USUAL, posterior["typical"].T, strict=True):
        low, middle, high = np.exp(np.quantile(logs, [0.05, 0.5, 0.95]))
        print(f"Typical {name}: {middle:.3g} (90% between {low:.3g} and {high:.3g})")

    # The same people and the same errors of measurement, under another dose.
    worlds = await fa.worlds(task, posterior, {"other": {"dose": fa.do(OTHER_DOSE)}}, seed=seed)
    print(f"\nThe highest reading, as it was and had the dose been {OTHER_DOSE:g} mg a kg:")
    peaks = (world[CONC].max(2).mean(0) for world in (worlds.factual, worlds["other"]))
    for name, was, would_be in zip(worlds.labels["subject"], *peaks, strict=True):
        print(f"  subject {name:2}: {was:5.2f} {would_be:5.2f}")

    curves = await fa.predictive(posterior, given={"time": HOURS}, targets=[CURVE])
    other = await fa.predictive(
        posterior, given={"time": HOURS, "dose": OTHER_DOSE}, targets=[CURVE]
    )
    await anyio.to_thread.run_sync(draw_fit, curves, other, picture)
    print(f"\nThe curves are drawn in {picture}")
    return posterior, worlds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", default="theophylline.png")
    options = parser.parse_args()
    anyio.run(main, options.picture, options.seed)
