"""Neural empirical Bayes (Vandegar, Kagan, Wehenkel and Louppe, 2021)."""

import math

import jax

from foerster_async.networks.contract import Parameters
from foerster_async.source.baselines.generator import SourceGenerator
from foerster_async.source.baselines.objective import Values

_OBSERVATIONS = 48


class MarginalLikelihood(SourceGenerator):
    """Each observation's likelihood is averaged over the whole batch of draws."""

    reads_gaps = True

    @property
    def batch(self) -> int:
        return 512

    def misfit(
        self, likelihood: Parameters, targets: Values, x: Values, seen: Values, key: jax.Array
    ) -> Values:
        x, seen = x[None, :_OBSERVATIONS], seen[None, :_OBSERVATIONS]
        logs = self.surrogate.log_density(likelihood, targets, x, seen)
        marginal = jax.nn.logsumexp(logs, 0) - math.log(len(targets))
        # An observation far from every simulation would otherwise be the whole gradient.
        return -(20 * jax.numpy.arcsinh(marginal / 20)).mean()
