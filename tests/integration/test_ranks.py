"""Several processes: gradients are reduced, and workers find the accelerated trainer."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.nn.modules import block
from ultralytics.utils import dist

from tests.support import (
    OLDEST,
    SMALL,
    assert_same,
    detection_model,
    forward_and_backward,
    kernel_calls,
    random_batch,
    randomise_norms,
    reasons,
    train_arguments,
)
from yolo11_fast import accelerate
from yolo11_fast.integration.trainer import accelerated_trainer


def train_one_rank(rank, store):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    stock = detection_model().cuda()
    ours = accelerate(copy.deepcopy(stock), skip=["norm"])
    torch.manual_seed(rank)
    batch = random_batch((0, 0) if rank else (2, 3), device="cuda")  # One rank has no labels.
    gradients = []
    for model in (ours, stock):
        parallel = DistributedDataParallel(model, find_unused_parameters=True, broadcast_buffers=False)
        parallel(batch)[0].sum().backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad]))
    assert_same(*gradients, 1e-3)
    assert kernel_calls("psa_attention") and kernel_calls("detection_loss")
    distributed.destroy_process_group()


@pytest.mark.gpu
def test_two_ranks_reduce_stocks_gradients(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    script = "import sys, tests.integration.test_ranks as test; test.train_one_rank(int(sys.argv[1]), sys.argv[2])"
    commands = [[sys.executable, "-c", script, str(rank), tmp_path / "store"] for rank in range(2)]
    ranks = [subprocess.Popen(command, cwd=pytestconfig.rootpath) for command in commands]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_sync_batch_norm_runs_as_itself_beside_the_attention_kernel(device, monkeypatch):
    stock = nn.SyncBatchNorm.convert_sync_batchnorm(randomise_norms(block.C2PSA(16, 16))).to(device)
    ours, called = accelerate(copy.deepcopy(stock)), set()
    real = nn.SyncBatchNorm.forward
    monkeypatch.setattr(nn.SyncBatchNorm, "forward", lambda norm, x: called.add(norm) or real(norm, x))
    x = torch.randn(2, 16, 4, 5, device=device)
    assert_same(forward_and_backward(ours, x), forward_and_backward(stock, x))
    assert called >= {norm for norm in ours.modules() if isinstance(norm, nn.SyncBatchNorm)}
    assert kernel_calls("psa_attention") and reasons(ours, "norm: Conv") == {"bn is a SyncBatchNorm"}


@pytest.mark.both_versions
@pytest.mark.parametrize("own", [False] if OLDEST else [False, True])
def test_worker_script_builds_the_accelerated_trainer(own, data, tmp_path, monkeypatch):
    class Own(DetectionTrainer):
        pass

    monkeypatch.setattr(dist, "USER_CONFIG_DIR", tmp_path)
    trainer_class = accelerated_trainer(Own if own else DetectionTrainer, ["pool"], ["norm"])
    trainer = trainer_class(overrides=train_arguments(data, tmp_path, model=SMALL, exist_ok=True, val=False))
    trainer.hub_session = None
    script = (
        "import runpy, sys, yolo11_fast\n"
        "with yolo11_fast.ops.dispatch.twins():\n"
        "    trainer = runpy.run_path(sys.argv[1], run_name='__main__')['trainer']\n"
        "print(yolo11_fast.report(trainer), trainer.acceleration.trust)"
    )
    worker = subprocess.run(
        [sys.executable, "-c", script, dist.generate_ddp_file(trainer)], capture_output=True, text=True
    )
    assert worker.returncode == 0, worker.stderr
    assert all(text in worker.stdout for text in ("attention: Attention", "stock        pool", "{'norm'}"))
