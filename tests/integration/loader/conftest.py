import pytest

from yolo11_fast.ops import dispatch
from yolo11_fast.verify.shapes_dataset import generate_dataset


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """The folder of a data set of 60 images: at batch 2, more than the ring holds."""
    return generate_dataset(tmp_path_factory.mktemp("sixty"), train=60, val=2, size=80).parent


@pytest.fixture
def twins():
    with dispatch.twins():
        yield
