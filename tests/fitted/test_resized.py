"""A model with room for other numbers of members."""

import pickle

import pytest

import foerster_async as fa
from tests.fitted.released import models
from tests.inference.untrained import untrained


@pytest.mark.parametrize("loaded", [False, True])
async def test_a_resized_model_is_a_view_of_the_same_one(loaded):
    fitted = await untrained(models.trials, targets=["slope"])
    fitted = fa.thaw(fa.freeze(fitted)) if loaded else fitted
    short = fitted.resized({"trial": 5})
    assert (
        short is fitted.resized({"trial": 5}) is fitted.resized({"trial": 9}).resized({"trial": 5})
    )
    assert fitted.resized({}) is fitted is short.resized({"trial": 24})
    assert (
        short.problem.schema["trial", "x"].shape
        == short.runnable.schema["trial", "x"].shape
        == (5,)
    )
    assert all(array is fitted.parameters[name] for name, array in short.parameters.items())
    assert fa.freeze(short) == fa.freeze(fitted)
    if loaded:
        assert pickle.loads(pickle.dumps(short)).runnable.schema["trial", "x"].shape == (5,)
