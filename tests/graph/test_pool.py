"""The order of `CudaPool`'s calls, against a mock of CUDA. The tests marked `gpu` show what they do."""

import gc
from unittest.mock import MagicMock, create_autospec

import pytest
import torch

from yolo11_fast.graph import pool
from yolo11_fast.graph.pool import CudaPool


@pytest.fixture
def cuda(monkeypatch):
    mock = MagicMock()
    mock.attach_mock(create_autospec(torch.cuda.CUDAGraph, instance=True), "graph")
    mock.CUDAGraph.side_effect = lambda: mock.graph
    mock.Stream.side_effect = ["first", "first", "second"]
    mock.memory_reserved.side_effect = [100, 400, 1000]
    mock.memory_allocated.return_value, mock.mem_get_info.return_value = 200, (50, 2000)
    for manager in (mock.device, mock.stream):
        manager.return_value.__exit__.return_value = False
    monkeypatch.setattr(torch, "cuda", mock)
    monkeypatch.setattr(pool, "_live_pools", set())
    monkeypatch.setattr(pool, "_broken_graphs", [])
    for name in ("_cuda_endAllocateToPool", "_cuda_releasePool"):
        monkeypatch.setattr(torch._C, name, getattr(mock, name), raising=False)
    return mock


def graph_calls(cuda):
    return [name.removeprefix("graph.") for name, *_ in cuda.mock_calls if name.startswith(("graph.", "_cuda"))]


def test_captures_on_a_stream_of_its_own_and_counts_its_memory(cuda):
    pools = [CudaPool(torch.device("cpu")) for _ in range(2)]
    assert pools[1].capture(gc.isenabled) == (cuda.graph.replay, False)
    cuda.stream.assert_called_once_with("second")
    cuda.graph.capture_begin.assert_called_once_with(pool=cuda.graph_pool_handle(), capture_error_mode="thread_local")
    assert (pools[1].reserved_bytes, pools[1].spare_bytes(), gc.isenabled()) == (300, 550, True)


@pytest.mark.parametrize("cleans_up_itself", [False, True])
def test_a_broken_capture_is_wound_up_and_the_first_error_is_kept(cuda, cleans_up_itself):
    cuda.graph.capture_end.side_effect = [RuntimeError("a previous error during capture"), None]
    cuda._cuda_endAllocateToPool.side_effect = RuntimeError("not recording") if cleans_up_itself else None
    with pytest.raises(ZeroDivisionError):
        CudaPool(torch.device("cpu")).capture(lambda: 1 / 0)
    released = [] if cleans_up_itself else ["_cuda_releasePool"]
    whole = ["capture_begin", "capture_end"]
    assert graph_calls(cuda) == [*whole, "reset", "_cuda_endAllocateToPool", *released, *whole]
    cuda.stream.return_value.__exit__.assert_called_once()
    assert gc.isenabled()
