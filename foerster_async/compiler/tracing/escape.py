"""Why tracing stopped."""

from foerster_async.model.effects import Location

USE_CALL = (
    "Write it in simpler NumPy or jax.numpy operations, or move this step into "
    "`yield call(function, *values)`, which keeps the graph exact."
)
USE_RNG = "Draw from `generator = yield rng()`, or make the draw a site with sample()."


class Escape(BaseException):
    """The trace cannot follow. Not an `Exception`, so that the user's handlers let it through.

    The code that comes after may branch in ways that no trace has seen, so each later site has to
    be taken to depend on every earlier one.
    """

    def __init__(self, reason: str, repair: str = USE_CALL, *, random: bool = False) -> None:
        super().__init__(reason)
        self.reason = reason
        self.repair = repair
        self.random = random
        self.location: Location | None = None


class Unseeded(Escape):
    def __init__(self, source: str) -> None:
        super().__init__(
            f"{source} is randomness that seed= does not control.", USE_RNG, random=True
        )


class MeetsJax(Escape):
    def __init__(self) -> None:
        super().__init__("A sampled value meets a JAX array.")


class UsesLabels(Escape):
    def __init__(self) -> None:
        super().__init__(
            "Computing with an array of labels is not traced.", "Sample integers and look them up."
        )


class ChangedSites(Escape):
    def __init__(self) -> None:
        super().__init__(
            "The sites, their order or their shapes may depend on a branch.",
            "Yield the same sites in the same order, and branch only on their parameters.",
        )
