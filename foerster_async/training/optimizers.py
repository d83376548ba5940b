"""`fa.soap`, and the check of a user's optimizer. Importing this does not import JAX."""

from typing import TYPE_CHECKING, TypeAlias

from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.runtime.arguments import positive_number
from foerster_async.training.budget import Budget

if TYPE_CHECKING:
    import optax

Optimizer: TypeAlias = "optax.GradientTransformation"


def soap(
    learning_rate: "float | optax.Schedule" = 0.003, *, weight_decay: float = 0.0
) -> "optax.GradientTransformation":
    """SOAP, the method that `train` uses by default, as an optax optimizer for any parameters.

    It runs Adam in the eigenbases of each matrix's gradients, and plain Adam on the other leaves.

    Args:
        learning_rate: A number, or an optax schedule of the number of updates made.
        weight_decay: Matrices shrink by this times the learning rate at each update.
    """
    if not callable(learning_rate):
        positive_number("learning_rate", learning_rate)
    if weight_decay != 0:
        positive_number("weight_decay", weight_decay)
    import optax

    from foerster_async.training.soap import scale_tree_by_soap

    return optax.chain(
        scale_tree_by_soap(weight_decay), optax.scale_by_learning_rate(learning_rate)
    )


def require_usable_optimizer(optimizer: object, budget: Budget) -> None:
    if optimizer is None:
        return
    if isinstance(optimizer, type) or not all(
        callable(getattr(optimizer, method, None)) for method in ("init", "update")
    ):
        raise InvalidTypeError(
            "optimizer must be an optax.GradientTransformation, such as optax.adam(1e-3) with its "
            f"learning rate, not {optimizer!r}."
        )
    if budget.stages:
        raise InvalidValueError(
            "A budget's stages set the learning rate, and so does your optimizer. Give "
            "Budget(updates=), and put the rates in the optimizer as a schedule, such as "
            "optax.adam(optax.piecewise_constant_schedule(1e-3, {500: 0.1}))."
        )
