"""sbi's Simformer with default settings, for a limited time. Runs in sbi's environment."""

import time
import warnings

import numpy as np
import sbi
import torch
from sbi.inference import Simformer


def tensor(array):
    return torch.as_tensor(array, dtype=torch.float32)


def trained(rows, seconds):
    """It ends with the first epoch past `seconds`, if sbi's own rule has not ended it."""
    trainer = Simformer(show_progress_bars=False).append_simulations(tensor(rows)[..., None])
    began, epochs = time.process_time(), 0
    while time.process_time() - began < seconds and not any(trainer.summary["converged"]):
        # In few parts, since each goes back to the best weights so far.
        spent = time.process_time() - began
        epochs = max(epochs + 1, int(np.ceil(epochs * seconds / spent)) if epochs else 1)
        trainer.train(max_num_epochs=epochs, resume_training=epochs > 1)
    return trainer, time.process_time() - began


def draws_for(trainer, parameters, observations):
    """One draw for each row. NaN is a gap, which is drawn along with the parameters."""
    draws = np.empty((len(observations), parameters))
    masks, which = np.unique(np.isfinite(observations), axis=0, return_inverse=True)
    for number, mask in enumerate(masks):
        conditional = trainer.build_conditional([False] * parameters + mask.tolist())
        given = tensor(observations[which == number][:, mask])
        found = conditional.sample_batched((1,), given, show_progress_bars=False)
        draws[which == number] = found[0, :, :parameters]
    return draws


warnings.filterwarnings("ignore", "Maximum number of epochs")
job = dict(np.load("job.npz"))
torch.manual_seed(int(job["seed"]))
trainer, seconds = trained(np.hstack([job["theta"], job["x"]]), job["seconds"])
began = time.process_time()
np.savez(
    "answer.npz",
    draws=draws_for(trainer, job["theta"].shape[1], job["observations"]),
    ms=1e6 * (time.process_time() - began) / len(job["observations"]),
    seconds=seconds,
    epochs=trainer.summary["epochs_trained"][-1],
    version=f"sbi {sbi.__version__}",
)
