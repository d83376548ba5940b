"""sbi's NPE with a spline flow, or its FMPE, with default training. Runs in sbi's environment."""

import numpy as np
import sbi
import torch
from exchange import serve
from sbi.inference import FMPE, NPE
from sbi.neural_nets import posterior_nn
from sbi.neural_nets.embedding_nets import CNNEmbedding
from torch import distributions


def tensor(array):
    return torch.as_tensor(np.asarray(array), dtype=torch.float32)


def prior_of(job):
    """A single round uses the prior only for its support."""
    low, high = tensor(job["low"]), tensor(job["high"])
    if high.isfinite().all():
        each = distributions.Uniform(low, high, validate_args=False)
    else:
        family = distributions.LogNormal if low.isfinite().all() else distributions.Normal
        each = family(torch.zeros_like(low), 1, validate_args=False)
    return distributions.Independent(each, 1)


def train(job):
    torch.manual_seed(int(job["seed"]))
    shape, prior = job["x"].shape[1:], prior_of(job)
    if job["method"] == "fmpe":
        trainer = FMPE(prior, show_progress_bars=False)
    elif job.get("convolve"):
        flow = posterior_nn("nsf", embedding_net=CNNEmbedding(shape), z_score_x="structured")
        trainer = NPE(prior, flow, show_progress_bars=False)
    else:
        trainer = NPE(prior, "nsf", show_progress_bars=False)
    trainer.append_simulations(tensor(job["theta"]), tensor(job["x"])).train()
    posterior = trainer.build_posterior()

    def draw(observation, count):
        given = tensor(observation)[None]
        return posterior.sample((count,), x=given, show_progress_bars=False).numpy()

    return draw


serve(train, f"sbi {sbi.__version__}")
