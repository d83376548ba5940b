"""The models of real data in NumPyro, as an expert would write them.

Discrete sites are summed out, series are scanned, and hierarchies are centred or not as suits them.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as nd
from numpyro import deterministic, factor, sample
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import NUTS, init_to_median

from examples.benchmarks.real_plates_data import TYPICAL, concentration

numpyro.enable_x64()
WARMUP = 1000


def kidiq(iq, y):
    b = sample("b", nd.Normal(0, 100).expand([2]))
    sample("y", nd.Normal(b[0] + b[1] * iq, sample("sigma", nd.HalfCauchy(2.5))), obs=y)


def kilpisjarvi(year, y):
    a, b = sample("a", nd.Normal(9.3, 100)), sample("b", nd.Normal(0, 1 / 30))
    sample("y", nd.Normal(a + b * year, sample("sigma", nd.HalfCauchy(2.5))), obs=y)


def wells(distance, arsenic, y):
    b = sample("b", nd.Normal(0, 2.5).expand([3]))
    sample("y", nd.Bernoulli(logits=b[0] + b[1] * distance / 100 + b[2] * arsenic), obs=y)


def diamonds(x, y):
    b = sample("b", nd.Normal(0, 10).expand([x.shape[1]]))
    sample("y", nd.Normal(x @ b, sample("sigma", nd.HalfCauchy(2.5))), obs=y)


def garch(_, y):
    mu, a0 = sample("mu", nd.Normal(0, 10)), sample("a0", nd.HalfNormal(10))
    a1 = sample("a1", nd.Beta(1, 2))
    b1 = sample("b1", nd.Uniform(0, 1 - a1))

    def step(variance, today):
        return a0 + a1 * (today - mu) ** 2 + b1 * variance, variance

    sample("y", nd.Normal(mu, jnp.sqrt(jax.lax.scan(step, 0.25, y)[1])), obs=y)


def hmm(_, y):
    stay = sample("stay", nd.Uniform(0, 1).expand([2]))
    level = sample("level", nd.Normal(jnp.array([3.0, 10.0]), 1))
    moves = jnp.log(jnp.array([[stay[0], 1 - stay[0]], [1 - stay[1], stay[1]]]))
    emitted = nd.Normal(level, 1).log_prob(y[:, None])

    def step(logs, own):
        return jax.nn.logsumexp(logs[:, None] + moves, 0) + own, None

    factor("y", jax.nn.logsumexp(jax.lax.scan(step, jnp.log(0.5) + emitted[0], emitted[1:])[0]))


def mixture(_, y):
    low = sample("low", nd.Normal(0, np.sqrt(2)))
    high = sample("high", nd.TruncatedNormal(0, 2, low=low))
    sigma, share = sample("sigma", nd.HalfNormal(2).expand([2])), sample("share", nd.Beta(5, 5))
    first = jnp.log(share) + nd.Normal(low, sigma[0]).log_prob(y)
    factor("y", jnp.logaddexp(first, jnp.log1p(-share) + nd.Normal(high, sigma[1]).log_prob(y)))


def radon(county, floor, y):
    mu, beta = sample("mu", nd.Normal(0, 10)), sample("beta", nd.Normal(0, 10))
    tau, sigma = sample("tau", nd.HalfNormal(1)), sample("sigma", nd.HalfNormal(1))
    alpha = deterministic("alpha", mu + tau * sample("z", nd.Normal().expand([county.max() + 1])))
    sample("y", nd.Normal(alpha[county] + beta * floor, sigma), obs=y)


def irt(items, people, y):
    s, mu = sample("s", nd.HalfNormal(1)), sample("mu", nd.Normal(0, 5))
    tau = sample("tau", nd.HalfCauchy(2))
    ability = sample("ability", nd.Normal().expand([people]))
    slope = deterministic("slope", jnp.exp(s * sample("z", nd.Normal().expand([items]))))
    difficulty = sample("difficulty", nd.Normal(mu, tau).expand([items]))
    sample("y", nd.Bernoulli(logits=slope[:, None] * (ability - difficulty[:, None])), obs=y)


def theophylline(table, y):
    who = np.unique(table["subject"], return_inverse=True)[1]
    mu = sample("mu", nd.Normal(TYPICAL, 0.5))
    omega = sample("omega", nd.HalfNormal(0.5).expand([3]))
    sigma, shape = sample("sigma", nd.LogNormal(-0.4, 0.5)), (who.max() + 1, 3)
    level = sample("level", nd.Normal(mu, omega).expand(shape))
    mean = concentration(jnp, level[who].T, table["dose"], table["weight"], table["time"])
    sample("y", nd.Normal(mean, sigma), obs=y)


def volatility(_, y):
    mu, phi = sample("mu", nd.Normal(0, 1)), sample("phi", nd.Uniform(0.7, 0.99))
    s, z = sample("s", nd.Uniform(0.1, 1.2)), sample("z", nd.Normal().expand(y.shape))
    shocks = (s * jnp.sqrt(1 - phi**2) * z).at[0].set(s * z[0])
    away = jax.lax.scan(lambda last, shock: (phi * last + shock,) * 2, 0.0, shocks)[1]
    sample("y", nd.Normal(0, jnp.exp(deterministic("h", mu + away) / 2)), obs=y)


MODELS = {
    model.__name__: model
    for model in (kidiq, kilpisjarvi, wells, diamonds, garch, hmm, mixture, radon, irt)
} | {"theophylline": theophylline, "volatility": volatility}


def sampler(name, args, y, draws=1000, **options):
    """A function of a seed, which compiles only at its first call.

    It gives the draws of one chain, and its numbers of gradients in warm-up and afterwards.
    """
    if name == "theophylline":  # from the default start, absorption and elimination may swap
        options["init_strategy"] = init_to_median
    kernel = NUTS(lambda: MODELS[name](*args, jnp.asarray(y)), **options)

    @jax.jit
    def run(key):
        def step(state, _):
            state = kernel.sample(state, (), {})
            return state, (state.z, state.num_steps)

        start = kernel.init(key, WARMUP, None, (), {})
        points, steps = jax.lax.scan(step, start, length=WARMUP + draws)[1]
        kept = jax.tree.map(lambda column: column[WARMUP:], points)
        values = jax.vmap(kernel.postprocess_fn((), {}))(kept)
        return values, (steps[:WARMUP].sum(), steps[WARMUP:].sum())

    return lambda seed: jax.device_get(run(jax.random.key(seed)))


def fewest_effective(draws, names):
    return min(float(np.min(effective_sample_size(draws[name][None]))) for name in names)
