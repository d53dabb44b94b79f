"""The stand-in must have a CUDA graph's blind spots, or the other tests here prove nothing."""

import pytest
import torch

from tests.graph.stand_in import RecordedPool
from yolo11_fast.graph.pool import POOLS
from yolo11_fast.ops import dispatch


def test_capture_has_no_effect_and_replay_keeps_constants_and_addresses(place):
    total, options = torch.ones(2, device=place), {"step": 1.0, "factor": torch.full((2,), 2.0, device=place)}
    first_factor = options["factor"]
    replay, result = POOLS[place.type](place).capture(lambda: total.add_(options["step"]) * options["factor"])
    assert total.tolist() == [1, 1]
    options.update(step=10.0, factor=torch.zeros(2, device=place))
    first_factor.fill_(3)
    replay()
    assert (total.tolist(), result.tolist()) == ([2, 2], [6, 6])


def test_results_last_only_until_another_graph_replays(counts):
    pool, source = RecordedPool("cpu"), torch.ones(2)
    (first, result), (second, _) = pool.capture(source.exp), pool.capture(source.sin)
    assert result.isnan().all()
    first()
    assert result.isfinite().all()
    second()
    assert result.isnan().all()


def test_freed_memory_is_noticed(counts):
    sources = [torch.ones(2)]
    replay, _ = RecordedPool("cpu").capture(lambda: sources[0] + 1)
    sources.clear()
    with pytest.raises(AssertionError, match="freed"):
        replay()


@pytest.mark.interpreter
def test_triton_launches_are_recorded(counts):
    target = torch.zeros(1, dtype=torch.int32)
    replay, _ = RecordedPool("cpu").capture(lambda: dispatch.launch._store_one[(1,)](target))
    assert target.item() == 0
    replay()
    assert target.item() == 1
