"""Several processes: gradients are reduced, and workers find the accelerated trainer."""

import copy
import os
import subprocess
import sys
import time
from collections import Counter
from unittest.mock import patch

import pytest
import torch
from torch import distributed, nn
from torch.nn.utils import parameters_to_vector
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from ultralytics import YOLO
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.nn.modules import block
from ultralytics.utils import dist

from tests.support import (
    OLDEST,
    SMALL,
    assert_same,
    forward_and_backward,
    kernel_calls,
    randomise_norms,
    reasons,
    train_arguments,
)
from yolo11_fast import accelerate
from yolo11_fast.integration.trainer import accelerated_trainer


def train_one_rank(data, folder):
    """With the graph and then without it, where DDP is left as Ultralytics builds it. The loader is ours in both."""
    start, ends = distributed.init_process_group, []
    for skip in ([], ["graph"]):
        model, kept = accelerate(YOLO(SMALL), skip=[*skip, "norm", "attention", "pool", "nms"]), []

        class Trainer(DetectionTrainer):
            def optimizer_step(self, kept=kept):
                gradient = next(self.model.parameters()).grad
                super().optimizer_step()
                kept.append((gradient, gradient.clone()))

        store = f"file://{folder}/store{len(skip)}"

        def join(backend, store=store, **options):  # NCCL needs a device for each rank.
            start("gloo", store, **options)

        counter = CountingOperators()
        model.add_callback("on_train_batch_start", counter.start)
        model.add_callback("on_train_batch_end", counter.stop)
        options = {"device": "0,0", "epochs": 2, "batch": 2, "optimizer": "SGD", "warmup_epochs": 0, "lr0": 1e-4}
        with patch.object(distributed, "init_process_group", join):
            model.train(Trainer, **train_arguments(data, folder, **options, name=f"run{len(skip)}", exist_ok=True))
        assert reasons(model, "loader") == {None} and kernel_calls("render_batch")
        assert all(torch.equal(*pair) for pair in kept)
        ends.append(parameters_to_vector(weight.contiguous() for weight in model.trainer.model.parameters()).cpu())
        distributed.all_gather(ranks := [torch.empty_like(ends[-1]) for _ in range(2)], ends[-1].detach())
        assert torch.equal(*ranks)
        if not skip:
            assert reasons(model, "step graph") == {None}
            assert 0 < counter.operators.total() < len(list(model.trainer.model.parameters())), counter.operators
            first = [gradient for gradient, _ in kept]
        else:
            assert_same(first, [gradient for gradient, _ in kept], 2e-2)
        if distributed.is_initialized():
            distributed.destroy_process_group()
    assert_same(*ends)


class CountingOperators(TorchDispatchMode):
    """Those of the last step that only accumulates, views aside."""

    def __init__(self):
        super().__init__()
        self.operators, self._steps = Counter(), 0

    def start(self, trainer):
        self._steps += 1
        if self._steps == 7:
            self.__enter__()

    def stop(self, trainer):
        if self._steps == 7:
            self.__exit__(None, None, None)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_on_device = any(isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in tree_leaves(args))
        self.operators[op.__name__] += is_on_device and not (op.is_view or "empty" in op.__name__)
        return op(*args, **(kwargs or {}))


@pytest.mark.gpu
def test_yolo_train_on_two_ranks_replays_and_reduces_in_a_few_operators(data, tmp_path, pytestconfig):
    script = "import sys, tests.integration.test_ranks as test; test.train_one_rank(*sys.argv[1:])"
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", script, data, tmp_path],
            cwd=pytestconfig.rootpath,
            env=os.environ | {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"},
        )
        for rank in "01"
    ]
    try:
        deadline = time.monotonic() + 600
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.2)  # A rank whose peer has failed would wait for hours.
        assert codes == [0, 0]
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
