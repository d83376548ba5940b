"""Influenza at an English boarding school, 1978: one network, three patterns of missing days.

The counts are from the British Medical Journal of 4 March 1978, and the model is that of
Grinsztajn, Semenova, Margossian and Riou (2021, doi:10.1002/sim.9164).
"""

import argparse

import anyio
import numpy as np
from matplotlib.figure import Figure

import foerster_async as fa
from foerster_async import deterministic, dist, sample

if __package__:
    from examples import counts
else:
    import counts

BOYS = 763
DAYS = range(1, 15)


def read(path):
    """The number in bed on each day, or None."""
    in_bed = counts.read_counts(path, "day", "in_bed")
    if not in_bed.keys() <= set(DAYS):
        raise counts.TableError(f"{path} must have days from 1 to 14, and has {list(in_bed)}.")
    return [in_bed.get(day) for day in DAYS]


def patterns(in_bed):
    by_day = dict(zip(DAYS, in_bed, strict=True))
    return {
        "all days": in_bed,
        "odd days": [n if day % 2 else None for day, n in by_day.items()],
        "all but days 5 to 8": [None if 5 <= day <= 8 else n for day, n in by_day.items()],
    }


IN_BED = read(counts.FOLDER / "influenza.csv")
PATTERNS = patterns(IN_BED)


def one_day(s, i, beta, gamma, steps=4):
    """The SIR equations, by the classical Runge-Kutta method."""

    def slope(s, i):
        infections = beta * s * i / BOYS
        return -infections, infections - gamma * i

    h = 1 / steps
    for _ in range(steps):
        s1, i1 = slope(s, i)
        s2, i2 = slope(s + h / 2 * s1, i + h / 2 * i1)
        s3, i3 = slope(s + h / 2 * s2, i + h / 2 * i2)
        s4, i4 = slope(s + h * s3, i + h * i3)
        s += h / 6 * (s1 + 2 * s2 + 2 * s3 + s4)
        i += h / 6 * (i1 + 2 * i2 + 2 * i3 + i4)
    return s, i


async def outbreak():
    beta = yield sample("beta", dist.TruncatedNormal(2, 1, low=0))
    gamma = yield sample("gamma", dist.TruncatedNormal(0.4, 0.5, low=0))
    overdispersion = yield sample("overdispersion", dist.Exponential(rate=5))
    yield deterministic("R0", beta / gamma)

    s, i, curve = BOYS - 1.0, 1.0, []
    for _ in DAYS:
        s, i = one_day(s, i, beta, gamma)
        curve.append(i)
    infected = yield deterministic("infected", np.array(curve))
    yield sample("in_bed", dist.NegativeBinomial(mean=infected, dispersion=1 / overdispersion))


def draw_fit(posteriors, in_bed, path):
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    for axes, (title, posterior) in zip(
        figure.subplots(1, 3, sharey=True), posteriors.items(), strict=True
    ):
        low, median, high = np.quantile(posterior["infected"], [0.05, 0.5, 0.95], axis=0)
        seen, boys, days = posterior.observed("in_bed"), np.array(in_bed, float), np.array(DAYS)
        axes.fill_between(DAYS, low, high, alpha=0.3, label="infected, 90% band")
        axes.plot(DAYS, median, label="median")
        axes.plot(days[seen], boys[seen], "ko", label="in bed")
        axes.plot(days[~seen], boys[~seen], "ko", markerfacecolor="white", label="withheld")
        axes.set(title=f"Given {title}", xlabel="day")
    figure.axes[0].set_ylabel("boys")
    figure.legend(*figure.axes[-1].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=120)


async def main(updates, picture, in_bed=IN_BED):
    task = await fa.compile(outbreak, targets=["beta", "gamma", "overdispersion"])
    fitted = await fa.train(task, budget=fa.Budget(updates=updates))
    print(f"Trained in {fitted.receipt.seconds:.0f} s: {fitted.outcome}")

    posteriors = {}
    for title, given in patterns(in_bed).items():
        posteriors[title] = await fa.infer(fitted, {"in_bed": given}, draws=4000, seed=0)
        print(f"\nGiven {title}\n{posteriors[title].summary(['beta', 'gamma', 'R0'])}")
    await anyio.to_thread.run_sync(draw_fit, posteriors, in_bed, picture)
    print(f"\nThe fit is drawn in {picture}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, help="train for fewer updates than the default")
    parser.add_argument("--picture", default="influenza.png")
    counts.option(parser, "influenza.csv", read)
    options = parser.parse_args()
    anyio.run(main, options.updates, options.picture, options.data)
