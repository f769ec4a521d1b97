import pytest

from support.optimizers import OPTIMIZERS


@pytest.fixture(params=OPTIMIZERS)
def make(request):
    """Each optimizer's constructor in turn."""
    return OPTIMIZERS[request.param]
