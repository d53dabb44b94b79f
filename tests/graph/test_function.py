import functools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from yolo11_fast.graph import ReplayedFunction
from yolo11_fast.graph.replayer import REPLAYS_TO_PAY_OFF
from yolo11_fast.guard import memory

MIB = 2**20


def summary(values, *, gain=2.0):
    return {"scaled": [values * gain, values.argmax()], "gain": gain}


def repeat(function, *args, times=2):
    return [function(*args) for _ in range(times)][-1]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_replays_once_a_shape_repeats_and_results_stay_valid(place, mode):
    function, inputs = ReplayedFunction(summary), torch.rand(4, 5, device=place)
    with mode():
        results, reasons = zip(*[(function(values), function.reason) for values in inputs], strict=True)
    torch.testing.assert_close(list(results), [summary(values) for values in inputs], rtol=0, atol=0)
    assert [reason is None for reason in reasons] == [False, True, True, True]


def test_constants_dtypes_and_modes_have_graphs_of_their_own(place):
    def product(matrix, gain):
        return matrix @ matrix * gain

    function, matrix = ReplayedFunction(product), torch.rand(4, 4, device=place)
    for argument, gain, cast in [
        (matrix, 1, False),
        (matrix, 3, False),
        (matrix.double(), 3, False),
        (matrix, 3, True),
    ]:
        with torch.autocast(place.type, torch.bfloat16, cast):
            torch.testing.assert_close(repeat(function, argument, gain, times=4), product(argument, gain))
        assert function.reason is None


def test_follows_weights_under_autocast_and_changes_to_the_module(place):
    module = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.1)).to(place)
    function, values = ReplayedFunction(module, module=module), torch.randn(8, 4, device=place)
    for change in (lambda: None, lambda: module[0].weight.data.neg_(), lambda: setattr(module[1], "negative_slope", 2)):
        change()
        with torch.autocast(place.type, torch.bfloat16):
            torch.testing.assert_close(repeat(function, values, times=6), module(values))
        assert function.reason is None


def test_keeps_alive_what_a_cache_has_dropped(place):
    grid = functools.lru_cache(maxsize=1)(lambda size: torch.arange(size, device=place))
    function = ReplayedFunction(lambda values: values + grid(len(values)))
    repeat(function, torch.zeros(3, device=place))
    function(torch.zeros(2, device=place))
    assert function(torch.ones(3, device=place)).tolist() == [1, 2, 3]
    assert function.reason is None


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda values: values * values.sum().item(), "reads a tensor's value"),
        (lambda values: values[values > 0.5], "reads a tensor's value"),
        (lambda values: values * random.random(), "random numbers on the host"),
        (lambda values: values * np.random.rand(), "random numbers on the host"),
        (lambda values: values.mul_(2), "writes to its arguments"),
        (lambda values: (values + 1, SimpleNamespace()), "returns a SimpleNamespace"),
    ],
)
def test_what_a_graph_would_get_wrong_runs_uncaptured(place, body, reason):
    function, results = ReplayedFunction(body), []
    for run in (function, body):
        random.seed(0)
        np.random.seed(0)
        results.append([run(torch.linspace(0, step, 4, device=place))[0] for step in range(1, 5)])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert reason in function.reason
    assert function.failed


def test_a_module_that_counts_its_calls_runs_uncaptured_and_sees_no_extra_call(place):
    module = nn.Module()
    module.calls = 0

    def count(values):
        module.calls += 1
        return values * module.calls

    function = ReplayedFunction(count, module=module)
    assert [function(torch.ones(1, device=place)).item() for _ in range(4)] == [1, 2, 3, 4]
    assert "every call changes" in function.reason


def test_arguments_that_no_graph_can_take(place, counts):
    function = ReplayedFunction(lambda values, other: values + 1)
    assert repeat(function, torch.zeros(1, device=place), object()).item() == 1
    assert "[1] is neither" in function.reason
    assert repeat(function, torch.zeros(1, device=place), torch.zeros(1, device="meta")).item() == 1
    assert "both cuda:0 and meta" in function.reason
    assert not counts["captures"]


def test_without_a_gpu_it_only_calls():
    function = ReplayedFunction(torch.exp)
    assert repeat(function, torch.zeros(1)).item() == 1
    assert "NVIDIA GPU" in function.reason


def test_graphs_are_limited_and_make_way_when_they_fall_out_of_use(place, counts):
    function = ReplayedFunction(torch.exp, max_graphs=2)
    for size in (9, 8, 7):
        repeat(function, torch.zeros(size, device=place), times=5)
    assert counts["captures"] == 2
    assert "already graphs for 2" in function.reason
    repeat(function, torch.zeros(7, device=place), times=2 * REPLAYS_TO_PAY_OFF + 5)
    assert (counts["captures"], function.reason, len(function._graphs)) == (3, None, 1)


def test_a_larger_shape_takes_the_place_of_the_others(place, counts):
    function = ReplayedFunction(torch.exp)
    for size in (7, 8, 9):
        repeat(function, torch.zeros(size, device=place), times=5)
        assert (function.reason, len(function._graphs)) == (None, 1)


def test_graphs_make_way_only_for_a_call_that_needs_their_memory(place, room):
    function = ReplayedFunction(lambda values: values.repeat(MIB // 4).max())
    repeat(function, torch.zeros(40, device=place))
    room(34 * MIB)
    assert function(torch.ones(30, device=place)) == 1 and function._graphs
    assert function(torch.ones(38, device=place)) == 1 and not function._graphs
    function(torch.ones(38, device=place))
    assert function.verdict == memory.GAVE_WAY


def test_a_replay_leaves_a_swaps_caches_as_the_call_would_and_an_edit_of_them_is_followed(place):
    class Head(nn.Module):
        _fast_unwatched, grid = ("grid",), ()

    head = Head()

    def decode(values):
        if len(vars(head).get("grid", ())) != len(values):
            head.grid = torch.arange(len(values), device=place)
        return values + head.grid

    function = ReplayedFunction(decode, module=head)
    for size in (3, 3, 2, 3):
        function(torch.zeros(size, device=place))
    assert function.verdict and head.grid.tolist() == [0, 1, 2]
    head.grid = head.grid + 5
    assert function(torch.zeros(3, device=place)).tolist() == [5, 6, 7]


def test_captures_that_do_not_pay_off_become_rare(place, counts):
    module = nn.LeakyReLU()
    function = ReplayedFunction(module, module=module)
    for step in range(300):
        module.negative_slope = float(step // 5)
        assert function(-torch.ones(1, device=place)).item() == -(step // 5)
    assert 1 <= counts["captures"] <= 5


@pytest.mark.parametrize("options", [{"max_graphs": 0}, {"patience": 1.5}, {"module": "model"}])
def test_bad_options_are_named(options):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))}: expected"):
        ReplayedFunction(torch.exp, **options)


@pytest.mark.gpu
def test_a_broken_capture_leaves_the_device_usable():
    def synchronise(values):  # No operator shows this, so the real capture meets it.
        torch.cuda.current_stream().synchronize()
        return values + 1

    function, stream = ReplayedFunction(synchronise), torch.cuda.current_stream()
    assert repeat(function, torch.zeros(1, device="cuda"), times=3).item() == 1
    assert "capture failed" in function.reason
    assert torch.cuda.current_stream() == stream
    assert torch.rand(4, device="cuda").isfinite().all()
    torch.cuda.empty_cache()
    healthy = ReplayedFunction(torch.exp)
    assert (repeat(healthy, torch.zeros(1, device="cuda")).item(), healthy.reason) == (1, None)
