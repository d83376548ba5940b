import pytest

from tests.causal.exact import untraced


@pytest.fixture(params=["batched", "row by row"])
def mode(request):
    """Turns a traceable simulator into one that runs in this mode."""
    return untraced if request.param == "row by row" else lambda simulator: simulator
