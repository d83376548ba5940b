"""A heading across ±π and a 3 by 3 covariance from 20 rows, against their conjugate posteriors.

Run `python examples/benchmarks/angles_and_matrices.py`. For exact and learned answers to several
data sets, it prints the worst error of a mean, in posterior sds, and that of an sd.
"""

import asyncio
import sys
import time

import numpy as np
from scipy import stats

import foerster_async as fa
from foerster_async import dist, sample

DATA_SETS, DRAWS = 8, 4000


async def heading():
    angle = yield sample("unknown", dist.VonMises(0, 0))
    yield sample("data", dist.VonMises(angle, 4), shape=10)


async def covariance():
    cov = yield sample("unknown", dist.InverseWishart(6, np.eye(3)))
    yield sample("data", dist.MultivariateNormal(np.zeros(3), cov), shape=20)


def heading_case(rng):
    """Data, and a function from draws to their errors, with the true sd of those."""
    data = stats.vonmises(4, np.pi).rvs(10, random_state=rng)
    resultant = 4 * np.exp(1j * data).sum()

    def errors(draws):
        assert (np.abs(draws) <= np.pi).all()
        return np.angle(np.exp(1j * draws) / resultant)

    return data, errors, stats.vonmises(abs(resultant)).std()


def covariance_case(rng):
    cov = stats.invwishart(6, np.eye(3)).rvs(random_state=rng)
    data = rng.multivariate_normal(np.zeros(3), cov, 20)
    truth = stats.invwishart(26, np.eye(3) + data.T @ data)

    def errors(draws):
        assert (np.linalg.eigvalsh(draws) > 0).all()
        return draws - truth.mean()

    return data, errors, np.sqrt(truth.var())


async def measure(simulator, make_case):
    task = await fa.compile(simulator, targets=["unknown"])
    began = time.process_time()
    fitted = await fa.train(task, seed=0)
    print(f"{simulator.__name__}: trained in {time.process_time() - began:.0f} CPU seconds")
    for kind, model, exact in ("exact", task, True), ("learned", fitted, False):
        rng, means, sds = np.random.default_rng(0), [], []
        for _ in range(DATA_SETS):
            data, errors, sd = make_case(rng)
            posterior = await fa.infer(model, {"data": data}, draws=DRAWS, exact=exact, seed=0)
            found = errors(posterior["unknown"])
            means.append(np.abs(found.mean(0) / sd).max())
            sds.append(np.abs(found.std(0) / sd - 1).max())
        print(f"  {kind}: means {np.round(means, 2)}, sds {np.round(sds, 2)}")


async def main(names):
    for simulator, make_case in (heading, heading_case), (covariance, covariance_case):
        if not names or simulator.__name__ in names:
            await measure(simulator, make_case)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
