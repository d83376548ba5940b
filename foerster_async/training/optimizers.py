"""`fa.soap`, and the checks of a user's optimizer. Importing this does not import JAX."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeAlias

from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.model.supports import Shape
from foerster_async.networks.contract import FIXED
from foerster_async.runtime.arguments import positive_number
from foerster_async.runtime.jax_settings import standard_jax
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


def require_fitting_optimizer(optimizer: Optimizer, shapes: Mapping[str, Shape]) -> None:
    """Trace one update of parameters with these shapes, so that a fault costs no simulations."""
    import jax
    import optax

    def one_update(parameters: dict[str, jax.Array]) -> None:
        def loss(at: dict[str, jax.Array]) -> jax.Array:
            return optax.tree.norm(at, squared=True)

        extras = {"value": loss(parameters), "grad": parameters, "value_fn": loss}
        full = optax.with_extra_args_support(optimizer)
        change, _ = full.update(parameters, full.init(parameters), parameters, **extras)
        optax.apply_updates(parameters, change)

    trained = {
        name: jax.ShapeDtypeStruct(shape, "float32")
        for name, shape in shapes.items()
        if not name.startswith(FIXED)
    }
    try:
        with standard_jax():
            jax.eval_shape(one_update, trained)
    except Exception as error:
        raise InvalidValueError(
            f"The optimizer cannot update the network's parameters: {str(error)[:300]}\nThey are a "
            f"dictionary of arrays, with names such as {next(iter(trained))!r}. Give an optimizer "
            "that takes them, such as optax.adam(1e-3)."
        ) from error
