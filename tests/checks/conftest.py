import dataclasses

import pytest


@pytest.fixture(scope="session")
def biased(gaussian_fitted):
    """The default model, with every draw of z too high by about one posterior sd."""
    codec = gaussian_fitted.codec
    scaling = dataclasses.replace(codec.scaling, centre=codec.scaling.centre + [0.6, 0, 0])  # noqa: RUF005
    return dataclasses.replace(gaussian_fitted, codec=dataclasses.replace(codec, scaling=scaling))
