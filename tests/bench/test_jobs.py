"""Each kind of job, rehearsed in this process."""

from dataclasses import replace

import pytest
import torch

from yolo11_fast.bench import calls, converge, runs
from yolo11_fast.bench.parts import whole_runs
from yolo11_fast.bench.results import OURS, STOCK
from yolo11_fast.bench.scenario import Scenario
from yolo11_fast.bench.tables import METRICS
from yolo11_fast.bench.timer import CannotTimeError, Timer, copy_bytes_per_ms
from yolo11_fast.ops import dispatch

CASE = "batch_norm_act-n-b16-stem"


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    prepared = Scenario(tmp_path_factory.mktemp("bench"), rehearsing=True)
    runs.prepare_data(prepared)
    runs.prepare_weights(prepared)
    return prepared


@pytest.mark.parametrize(
    "cause",
    [
        pytest.param("TRITON_INTERPRET", marks=pytest.mark.interpreter),
        pytest.param("virtual", marks=pytest.mark.virtual_gpu),
    ],
)
def test_only_a_real_gpu_is_timed(cause):
    with pytest.raises(CannotTimeError, match=cause):
        calls.time_op(CASE, torch.float16, OURS, rehearsing=False)


def test_op_is_checked_and_timed_both_ways():
    row = calls.time_op(CASE, torch.float16, OURS, rehearsing=True)
    assert row.metrics.pop("error_ratio") <= 1
    assert {"gpu_ms", "forward_gpu_ms", "host_ms", "bandwidth_share"} <= row.metrics.keys() <= METRICS.keys()


def test_a_wrong_op_is_not_timed(monkeypatch):
    case = calls._case(CASE, rehearsing=True)
    monkeypatch.setattr(calls, "_case", lambda *_: replace(case, fused=lambda **inputs: case.fused(**inputs) * 1.1))
    with pytest.raises(AssertionError, match="the allowed error"):
        calls.time_op(CASE, torch.float16, OURS, rehearsing=True)


def test_module():
    assert calls.time_module("C2PSA", "n", 2, 64, STOCK, rehearsing=True).metrics["wall_ms"] > 0


@pytest.mark.parametrize(
    ("kind", "variant", "metric"),
    [
        ("step", "without norm", "host_ms"),
        ("train", STOCK, "first_images_per_s"),
        ("loader", OURS, "cpu_ms"),
        ("start-up", STOCK, "start_up_s"),
        ("val", STOCK, "images_per_s"),
        ("predict", STOCK, "wall_ms"),
    ],
)
def test_whole_run(scenario, kind, variant, metric):
    [job] = whole_runs(kind, scenario, [variant], "AdamW" if kind == "step" else None)
    row = job.run()
    assert row.metrics[metric] > 0
    assert row.metrics.keys() <= METRICS.keys()
    assert row.series["ms"]
    assert bool(dispatch.calls) == (variant != STOCK)
    assert not dispatch.calls["conv_bn_act", dispatch.KERNEL]


@pytest.mark.parametrize("task", ["segment", "pose", "obb", "classify"])
def test_other_tasks_have_data_weights_and_a_score(task, tmp_path):
    [job] = whole_runs("val", Scenario(tmp_path, rehearsing=True).for_task(task), [STOCK])
    for need in job.needs:
        need.make()
    metrics = job.run().metrics
    assert 0 <= metrics["accuracy" if task == "classify" else "map"] <= 1
    assert metrics.keys() <= METRICS.keys()


def test_an_accelerated_run_without_kernels_is_no_measurement(scenario):
    with dispatch.twins(), pytest.raises(RuntimeError, match="no kernel ran"):
        runs.time_prediction(scenario, OURS)


def test_convergence_run_records_every_epoch(scenario):
    row = converge.learn(scenario, STOCK, seed=1)
    assert len(row.series["map"]) == 2


@pytest.mark.real_gpu
def test_timer_tells_gpu_time_from_host_time_and_counts_syncs(device):
    timer, values = Timer(rehearsing=False), torch.ones(8, device=device)
    with timer.counting_syncs() as syncs:
        values.add_(1).sum().item()
    assert len(syncs) == 1
    assert all(sample > 0 for sample in timer.gpu_times(values.sum, host_ms=0.1))
    assert copy_bytes_per_ms(False) > 0
