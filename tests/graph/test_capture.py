"""`GraphMemory` on real captures."""

import gc

import pytest
import torch

from yolo11_fast.graph.capture import GraphMemory

MIB = 2**20


def test_capture_has_no_effect_and_replay_keeps_constants_and_addresses(place):
    total, options = torch.ones(2, device=place), {"step": 1.0, "factor": torch.full((2,), 2.0, device=place)}
    first_factor = options["factor"]
    replay, result = GraphMemory(place).capture(lambda: total.add_(options["step"]) * options["factor"])
    assert total.tolist() == [1, 1]
    options.update(step=10.0, factor=torch.zeros(2, device=place))
    first_factor.fill_(3)
    replay()
    assert (total.tolist(), result.tolist()) == ([2, 2], [6, 6])


def test_captures_on_a_stream_of_its_own_without_collections_and_counts_its_memory(place):
    def observe():
        return torch.cuda.current_stream(), gc.isenabled(), torch.zeros(16 * MIB, dtype=torch.uint8, device=place)

    memories = [GraphMemory(place) for _ in range(2)]
    streams, collecting, _ = zip(*[shared.capture(observe)[1] for shared in memories], strict=True)
    assert len({*streams, torch.cuda.current_stream()}) == 3
    assert not any(collecting) and gc.isenabled()
    assert 16 * MIB <= memories[1].reserved_bytes <= 20 * MIB


def test_a_broken_capture_is_wound_up_and_the_first_error_is_kept(place):
    def break_and_raise():
        with pytest.raises(RuntimeError, match="captur"):
            torch.ones(1, device=place).item()
        return 1 / 0

    stream = torch.cuda.current_stream()
    with pytest.raises(ZeroDivisionError):
        GraphMemory(place).capture(break_and_raise)
    assert gc.isenabled() and torch.cuda.current_stream() == stream
    assert torch.rand(4, device=place).isfinite().all()
    replay, result = GraphMemory(place).capture(lambda: torch.full((1,), 3, device=place))
    replay()
    assert result.item() == 3
