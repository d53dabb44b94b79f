import pytest
import torch

from tests.graph.stand_in import recorded_graphs


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def place(request):
    """Each test runs on the stand-in, and on real graphs where there is a GPU."""
    with recorded_graphs():
        yield torch.device(request.param)


@pytest.fixture
def counts():
    with recorded_graphs() as counts:
        yield counts
