"""`count-step`, on a small model."""

import pytest
import torch

from tests.support import SMALL

pytestmark = pytest.mark.virtual_gpu


def counted(variant, model=SMALL, activation=None):
    from virtual_gpu import count_step, steps  # Importing them loads the virtual runtime.

    network = steps.build_network(model, activation)
    return count_step.tabulate(getattr(steps, variant)(network, steps.build_batch(network, 2, 64)))


def test_the_accelerated_step_is_counted_from_its_graphs_with_its_kernels_flops():
    torch.utils.deterministic.fill_uninitialized_memory = False
    stock, ours = counted("stock"), counted("accelerated")
    assert 0 < ours["total"]["launches"] < stock["total"]["launches"]
    assert 0 < ours["saved_bytes"] < stock["saved_bytes"]
    assert ours["host_waits"] < stock["host_waits"]
    # No convolution escapes its charge, whichever kernel runs it.
    assert ours["total"]["flops"] > stock["families"]["convolution"]["flops"] > 0


@pytest.mark.parametrize("suffix", ["-seg", "-pose", "-obb", "-cls"])
def test_every_task_has_a_batch_that_its_loss_takes(suffix, monkeypatch):
    monkeypatch.setattr("ultralytics.nn.modules.Conv.default_act", torch.nn.SiLU())  # So that it is put back.
    kernels = counted("stock", f"yolo11n{suffix}.yaml", "ReLU")["families"]["aten"]["kernels"]
    assert "threshold_backward" in kernels and "silu" not in kernels
