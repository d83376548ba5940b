"""Motor insurance: how claim rates vary between 9,461 policy holders, from one year's claims.

The counts are table 6.1 of Efron and Hastie, Computer Age Statistical Inference (2016).
"""

import argparse

import anyio
import numpy as np
import scipy.stats
from matplotlib.figure import Figure

import foerster_async as fa
from foerster_async import dist, sample

if __package__:
    from examples import counts
else:
    import counts

MOST_CLAIMS = 50


def read(path):
    """How many holders made 0, 1, 2 and more claims."""
    holders = counts.read_counts(path, "claims", "holders")
    if None in holders.values() or not any(holders.values()) or max(holders) > MOST_CLAIMS:
        raise counts.TableError(
            f"{path} needs a number of holders in every row, and at most {MOST_CLAIMS} claims."
        )
    return np.array([holders.get(claims, 0) for claims in range(max(holders) + 1)])


HOLDERS = read(counts.FOLDER / "insurance.csv")
BEST_LOG_LIKELIHOOD = -5340.8
"""The maximum over all distributions of the rate."""


async def holder():
    rate = yield sample("rate", dist.LogNormal(0, 1.5))
    yield sample("claims", dist.Poisson(rate))


def show_round(now):
    if now.phase == "round" and not now.final:
        print(f"Round {now.done}: C2ST {now.loss:.3f}")


def draw_fit(holders, rates, shares, posteriors, path):
    claims = np.arange(len(holders))
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    source, fit, expected = figure.subplots(1, 3)
    grid = np.linspace(-3, 1.5, 91)
    source.hist(np.log10(rates), grid, density=True, label="estimated")
    source.plot(grid, scipy.stats.norm.pdf(grid, 0, 1.5 / np.log(10)), "k:", label="initial")
    source.set(title="The source", xlabel="claims a year", ylabel="density of log rate")
    source.set_xticks(range(-3, 2), ["0.001", "0.01", "0.1", "1", "10"])

    fit.plot(claims, holders.sum() * shares, label="from the source")
    fit.plot(claims, holders, "ko", label="observed")
    fit.set(title="The fit", xlabel="claims", ylabel="policy holders", yscale="log")

    robbins = claims[1:] * holders[1:] / np.where(holders[:-1], holders[:-1], np.nan)
    low, high = np.transpose([np.quantile(each["rate"], [0.05, 0.95]) for each in posteriors])
    expected.fill_between(claims, low, high, alpha=0.2, label="90% interval")
    expected.plot(claims, [each["rate"].mean() for each in posteriors], label="posterior mean")
    expected.plot(claims[:-1], robbins, "ko", label="Robbins")
    expected.set(title="A holder's rate, given the claims", xlabel="claims", ylabel="claims a year")
    for axes in figure.axes:
        axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


async def main(picture, rounds=None, seed=0, holders=HOLDERS):
    claims = np.arange(len(holders))
    task = await fa.compile(holder, targets=["rate"])
    observations = {"claims": np.repeat(claims, holders)}
    source = await fa.estimate_source(
        task, observations, rounds=rounds, on_progress=show_round, seed=seed
    )
    print(source, *source.warnings, sep="\n")

    rates = (await source.sample(200_000, seed=0))["rate"]
    shares = scipy.stats.poisson.pmf(claims[:, None], rates).mean(1)
    log_likelihood = holders @ np.log(shares)
    best = f"; no source can beat {BEST_LOG_LIKELIHOOD}" * np.array_equal(holders, HOLDERS)
    print(f"\nLog likelihood {log_likelihood:.1f}{best}\n")
    posteriors = await fa.infer_many(source.fitted, {"claims": claims}, draws=20_000, seed=0)
    expected = [posterior["rate"].mean() for posterior in posteriors]
    print("claims  holders   fitted  expected rate")
    for row in zip(claims, holders, holders.sum() * shares, expected, strict=True):
        print("{:6d} {:8d} {:8.1f} {:14.3f}".format(*row))
    await anyio.to_thread.run_sync(draw_fit, holders, rates, shares, posteriors, picture)
    print(f"\nThe fit is drawn in {picture}")
    return log_likelihood, expected


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, help="so many plain rounds, rather than to the end")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", default="insurance.png")
    counts.option(parser, "insurance.csv", read)
    options = parser.parse_args()
    anyio.run(main, options.picture, options.rounds, options.seed, options.data)
