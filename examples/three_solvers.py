"""One epidemic, simulated three ways: SciPy's solver, diffrax, and Gillespie's exact method.

None of them needs a schema or a mask. `task.compilation` says how each one runs, and why.
"""

import argparse

import anyio
import diffrax
import jax.numpy as jnp
import numpy as np
from scipy.integrate import solve_ivp

import foerster_async as fa
from foerster_async import call, deterministic, dist, rng, sample

PEOPLE, FIRST_CASES = 200, 10
DAYS = np.arange(2.0, 13.0, 2.0)
# Made up, near the curve for beta = 1.0 and gamma = 0.3.
CASES = [31, 63, 69, 55, 37, 24]


def slope(_, state, rates):
    infections = rates[0] * state[0] * state[1] / PEOPLE
    return -infections, infections - rates[1] * state[1]


def scipy_curve(beta, gamma):
    start = [PEOPLE - FIRST_CASES, FIRST_CASES]
    return solve_ivp(slope, (0, DAYS[-1]), start, t_eval=DAYS, args=((beta, gamma),)).y[1]


def diffrax_curve(beta, gamma):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(slope),
        diffrax.Tsit5(),
        t0=0.0,
        t1=float(DAYS[-1]),
        dt0=0.5,
        y0=(float(PEOPLE - FIRST_CASES), float(FIRST_CASES)),
        args=(jnp.asarray(beta), jnp.asarray(gamma)),
        saveat=diffrax.SaveAt(ts=DAYS),
    ).ys[1]


def gillespie_curve(beta, gamma, generator):
    susceptible, infected, now, curve = PEOPLE - FIRST_CASES, FIRST_CASES, 0.0, []
    while len(curve) < len(DAYS):
        infection, recovery = beta * susceptible * infected / PEOPLE, gamma * infected
        now += generator.exponential(1 / (infection + recovery)) if infected else np.inf
        curve += [infected for day in DAYS[len(curve) :] if day < now]
        if generator.random() * (infection + recovery) < infection:
            susceptible, infected = susceptible - 1, infected + 1
        else:
            infected -= 1
    return np.array(curve)


async def rates():
    beta = yield sample("beta", dist.LogNormal(0, 0.4))
    gamma = yield sample("gamma", dist.LogNormal(-1, 0.4))
    yield fa.result((beta, gamma))


async def with_scipy():
    beta, gamma = yield call(rates)
    infected = yield call(scipy_curve, beta, gamma)
    yield sample("cases", dist.Poisson(np.maximum(infected, 0)))


async def with_diffrax():
    beta, gamma = yield call(rates)
    yield sample("cases", dist.Poisson(jnp.maximum(diffrax_curve(beta, gamma), 0)))


async def with_gillespie():
    beta, gamma = yield call(rates)
    yield deterministic("cases", gillespie_curve(beta, gamma, (yield rng())))


async def fit(simulator, simulations=None, updates=None):
    task = await fa.compile(simulator, targets=["beta", "gamma"])
    fitted = await fa.train(task, simulations=simulations, budget=fa.Budget(updates=updates))
    return await fa.infer(fitted, {"cases": CASES}, seed=0)


async def main(simulations, updates):
    for simulator in with_scipy, with_diffrax, with_gillespie:
        posterior = await fit(simulator, simulations, updates)
        print(f"{simulator.__name__}: {posterior.fitted.task.compilation}\n{posterior.summary()}\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulations", type=int)
    parser.add_argument("--updates", type=int)
    options = parser.parse_args()
    anyio.run(main, options.simulations, options.updates)
