"""The arrays that a model keeps from training, as one flat dictionary.

| Name | Holds |
|---|---|
| `weights/NAME` | a trained parameter, where the optimizer left it |
| `average/NAME` | its running average, which inference uses |
| `fixed/NAME` | a parameter that is not trained |
| `optimizer/PATH` | a leaf of the optimizer's state. Without any, it starts afresh. |
"""

from collections.abc import Mapping

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.networks.contract import FIXED, Parameters

State = Mapping[str, Array]
WEIGHTS, AVERAGE, OPTIMIZER = "weights/", "average/", "optimizer/"
_NEGLIGIBLE = 1e-7


def names_in_state(parameter: str) -> tuple[str, ...]:
    return (
        (parameter,) if parameter.startswith(FIXED) else (WEIGHTS + parameter, AVERAGE + parameter)
    )


def initial_state(parameters: Parameters, dtype: str) -> State:
    return {
        name: np.array(value, dtype)
        for parameter, value in parameters.items()
        for name in names_in_state(parameter)
    }


def section(state: State, prefix: str) -> dict[str, Array]:
    """The arrays whose names start with `prefix`, by the rest of their names."""
    return {n.removeprefix(prefix): array for n, array in state.items() if n.startswith(prefix)}


def fixed_parameters(state: State) -> dict[str, Array]:
    return {name: array for name, array in state.items() if name.startswith(FIXED)}


def averaged(state: State) -> Parameters:
    """The parameters that inference uses.

    The penalty takes unused weights towards zero. They are set to it, since their products would be
    subnormal numbers, on which some processors are a hundred times slower.
    """
    return fixed_parameters(state) | {
        name: np.where(np.abs(array) < _NEGLIGIBLE, 0, array)
        for name, array in section(state, AVERAGE).items()
    }
