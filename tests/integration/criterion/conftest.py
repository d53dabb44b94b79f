import pytest

from yolo11_fast.ops import dispatch


@pytest.fixture
def twins():
    with dispatch.twins():
        yield
