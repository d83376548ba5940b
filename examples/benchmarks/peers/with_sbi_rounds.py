"""sbi's truncated NPE or sequential NLE, with default training. Runs in sbi's environment.

It reads a job as a line of JSON. It then writes each round's parameters as a line, reads their
data, and ends with a line that holds its draws.
"""

import json
import sys
import time

import torch
from sbi.inference import NLE, NPE
from sbi.inference.posteriors.posterior_parameters import MCMCPosteriorParameters
from sbi.utils import BoxUniform, RestrictedPrior, get_density_thresholder
from torch import distributions

channel, sys.stdout = sys.stdout, sys.stderr  # sbi prints as it trains
QUIET = {"show_progress_bars": False}


def tell(**message):
    print(json.dumps(message), file=channel, flush=True)


def simulate(theta):
    tell(theta=theta.tolist())
    return torch.tensor(json.loads(input()), dtype=torch.float32)


def prior_of(family, *arguments):
    first, second = map(torch.tensor, arguments)
    if family == "lognormal":
        return distributions.Independent(distributions.LogNormal(first, second), 1)
    return (BoxUniform if family == "uniform" else distributions.MultivariateNormal)(first, second)


def tsnpe(prior, observed, size, rounds):
    """Deistler and others (2022). Rejection could take hours under a wide prior, so it resamples.

    sbi's defaults take a million draws for the threshold and 1,024 for each run. Fewer are quicker.
    """
    trainer, theta = NPE(prior, "nsf", **QUIET), prior.sample((size,))
    for left in reversed(range(rounds)):
        trainer.append_simulations(theta, simulate(theta)).train(force_first_round_loss=True)
        posterior = trainer.build_posterior().set_default_x(observed)
        if left:
            inside = get_density_thresholder(posterior, 1e-4, 20_000)
            truncated = RestrictedPrior(prior, inside, posterior, "sir")
            theta = truncated.sample((size,), oversampling_factor=256)
    return posterior


def snle(prior, observed, size, rounds):
    """Papamakarios and others (2019). Many chains keep the modes, and are quicker than sbi's 20."""
    trainer, theta = NLE(prior, **QUIET), prior.sample((size,))
    chains = MCMCPosteriorParameters(num_chains=100, warmup_steps=50)
    for left in reversed(range(rounds)):
        trainer.append_simulations(theta, simulate(theta)).train()
        posterior = trainer.build_posterior(posterior_parameters=chains).set_default_x(observed)
        if left:
            theta = posterior.sample((size,), **QUIET)
    return posterior


job = json.loads(input())
torch.manual_seed(job["seed"])
method, began = {"tsnpe": tsnpe, "snle": snle}[job["method"]], time.process_time()
size = job["simulations"] // job["rounds"]
posterior = method(prior_of(*job["prior"]), torch.tensor([job["observed"]]), size, job["rounds"])
seconds = time.process_time() - began
draws = posterior.sample((job["draws"],), **QUIET)
tell(draws=draws.tolist(), seconds=seconds)
