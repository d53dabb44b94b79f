"""`accelerate` on a `YOLO` object: train, resume, val, predict, export, and what is saved."""

import copy
import csv
import gc
import os
import pickle
import subprocess
import sys
import weakref
from contextlib import suppress

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from ultralytics import YOLO
from ultralytics.cfg import get_cfg
from ultralytics.models.yolo.detect import DetectionPredictor, DetectionTrainer, DetectionValidator
from ultralytics.nn.modules import Conv
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils import LOGGER

from tests.support import (
    OLDEST,
    SMALL,
    assert_same,
    kernel_calls,
    randomise_norms,
    reasons,
    train_arguments,
)
from yolo11_fast import accelerate, report, restore
from yolo11_fast.cli import main
from yolo11_fast.integration.swap import Swap
from yolo11_fast.ops import dispatch

pytestmark = pytest.mark.both_versions
# Stock's loader, so that both runs see the same batches.
SAME_BATCHES = ["loader"]


def losses(model):
    with model.trainer.csv.open() as file:
        rows = [{name.strip(): float(value) for name, value in row.items()} for row in csv.DictReader(file)]
    return torch.tensor([[value for name, value in row.items() if name.endswith("loss")] for row in rows])


def trained(model, data, folder, **overrides):
    model.train(**train_arguments(data, folder, **overrides))
    return model


def test_training_through_the_kernels_gives_stocks_losses_and_a_stock_checkpoint(data, tmp_path, device):
    options = {"device": device.index or device.type, "optimizer": "SGD"}
    stock = trained(YOLO(SMALL), data, tmp_path, **options)
    ours = trained(accelerate(accelerate(YOLO(SMALL)), skip=SAME_BATCHES), data, tmp_path, **options)
    torch.testing.assert_close(losses(ours), losses(stock), rtol=2e-3, atol=1e-4)
    assert all(kernel_calls(op) for op in ("psa_attention", "dfl_decode", "detection_loss", "conv_bn_act"))
    assert reasons(ours, "attention") == reasons(ours, "decode") == reasons(ours, "loss") == {None}

    without_us = (
        "import sys, numpy; sys.modules['yolo11_fast'] = sys.modules['yolo11_kernels'] = None\n"
        "from ultralytics import YOLO\n"
        "assert len(YOLO(sys.argv[1]).predict(numpy.zeros((64, 64, 3), 'uint8'), conf=1e-6, imgsz=64)[0].boxes)"
    )
    subprocess.run([sys.executable, "-c", without_us, ours.trainer.best], check=True)


class Interrupted(Exception):
    pass


def interrupt(trainer):
    raise Interrupted


@pytest.mark.parametrize("resume_accelerated", [True, False])
def test_interrupted_run_resumes_with_or_without_the_package(resume_accelerated, data, tmp_path):
    model = accelerate(YOLO(SMALL))
    model.add_callback("on_fit_epoch_end", interrupt)
    with dispatch.twins():
        with pytest.raises(Interrupted):
            trained(model, data, tmp_path, epochs=2)
        assert (
            b"yolo11_fast" not in model.trainer.last.read_bytes() and b"_fast_" not in model.trainer.last.read_bytes()
        )
        resumed = YOLO(model.trainer.last)
        (accelerate(resumed) if resume_accelerated else resumed).train(resume=True)
    assert losses(resumed).shape[0] == 2 and losses(resumed).isfinite().all()
    assert isinstance(resumed.trainer.model, Swap) == resume_accelerated


def test_one_seed_gives_bit_equal_weights(data, tmp_path):
    with dispatch.twins():
        first, second = (trained(accelerate(YOLO(SMALL)), data, tmp_path).model.state_dict() for _ in range(2))
    assert_same(dict(first), dict(second), tolerance=0)


def test_accelerate_leaves_the_choice_of_gpu_open(monkeypatch):
    """A backward pass starts CUDA's driver, after which `device=1` would mean the first GPU on older releases."""
    model, passes, engine = YOLO(SMALL), [], torch.autograd._engine_run_backward
    model.model.args = get_cfg()
    model.model.criterion = model.model.init_criterion()  # As in an unfinished run's checkpoint.
    model.model.model[0].__class__ = type("Own", (Conv,), {"forward": lambda self, x: Conv.forward(self, x)})
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(
        torch.autograd, "_engine_run_backward", lambda *args, **kwargs: passes.append(1) or engine(*args, **kwargs)
    )
    assert "when it first runs" in reasons(accelerate(model, trust=["norm"]), "norm: Own").pop()
    assert not passes
    with dispatch.twins():
        model.model(torch.rand(2, 3, 32, 32))
    assert passes and "psa_attention" in str(dispatch.calls) and "first runs" not in str(report(model))


def test_the_console_gets_one_summary_and_callbacks_get_stocks_frames(data, tmp_path, device, monkeypatch):
    logged, seen = [], []
    monkeypatch.setattr(LOGGER, "info", logged.append)
    monkeypatch.setattr("yolo11_fast.integration.trainer.AcceleratedTraining._steps_to_summary", 1)
    model = accelerate(YOLO(SMALL), skip=["pool", "graph"])
    model.add_callback("on_train_batch_end", lambda _: seen.append(len(sys._getframe(2).f_locals["batch"]["img"])))
    with dispatch.strict():
        trained(model, data, tmp_path, device="cpu" if device.type == "cpu" else 0)
    (summary,) = [str(line).strip() for line in logged if "yolo11_fast:" in str(line)]
    first, *causes = summary.splitlines()
    assert first.startswith("yolo11_fast: accelerated: attention, norm, loss") and "still to run: decode" in first
    assert "  not accelerated: pool, step graph: it is named in `skip`" in causes
    assert seen == [4, 4]


def test_the_networks_of_a_fold_are_freed_with_its_trainer_class(data, tmp_path):
    def fold():
        model = accelerate(YOLO(SMALL))

        class Validator(DetectionValidator):
            owner = model

        class Network(DetectionModel):
            def loss(self, batch, preds=None):
                return model and super().loss(batch, preds)

        class Trainer(DetectionTrainer):
            def get_model(self, *args, **kwargs):
                return Network(SMALL, nc=self.data["nc"], verbose=False)

            def get_validator(self):
                validator = super().get_validator()
                validator.__class__ = Validator
                return validator

        model.add_callback("on_train_batch_end", interrupt)
        with dispatch.twins(), suppress(Interrupted):
            trained(model, data, tmp_path, trainer=Trainer)
        return [weakref.ref(each) for each in (model, model.trainer.model, Trainer, Network)]

    references = fold()
    gc.collect(), gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_tune_starts_each_trial_through_our_command(data, tmp_path, monkeypatch):
    commands = []

    def run(command, **options):  # In this process, which spares the start of another.
        commands.append(command)
        with dispatch.twins():
            assert CliRunner().invoke(main, command[3:], catch_exceptions=False).exit_code == 0
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(
        subprocess,
        "run",
        lambda command, real=subprocess.run, **options: (run if "train" in command else real)(command, **options),
    )
    monkeypatch.setattr("ultralytics.engine.tuner.plot_tune_results", lambda *_: None)
    model = accelerate(YOLO(SMALL), skip=["pool"], trust=["norm"])
    model.tune(iterations=1, **train_arguments(data, tmp_path))
    assert [command[1:6] for command in commands] == [["-m", "yolo11_fast.cli", "train", "skip=pool", "trust=norm"]]
    assert "psa_attention" in str(dispatch.calls) and "sppf_pool" not in str(dispatch.calls)
    assert list(tmp_path.rglob("best_hyperparameters.yaml")) and list(tmp_path.rglob("best.pt"))


def test_ray_gets_an_accelerated_copy_for_its_trials(monkeypatch):
    monkeypatch.setattr("ultralytics.utils.tuner.run_ray_tune", lambda model, **_: pickle.loads(pickle.dumps(model)))
    model = accelerate(YOLO(SMALL), skip=["pool"])
    assert reasons(model.tune(use_ray=True), "pool") == {"it is named in `skip`"}
    assert b"yolo11_fast" not in pickle.dumps(model)


def test_training_starts_without_garbage_for_its_workers_to_inherit(data, tmp_path):
    earlier_run, inherited = torch.nn.Module(), []
    model, garbage = accelerate(YOLO(SMALL)), weakref.ref(earlier_run)
    earlier_run.cycle = [earlier_run]
    model.add_callback("on_pretrain_routine_end", lambda _: inherited.append(garbage()))
    gc.disable()
    try:
        del earlier_run
        with dispatch.twins():
            trained(model, data, tmp_path)
    finally:
        gc.enable()
    assert inherited == [None]


def test_users_own_trainer_is_kept_and_accelerated(data, tmp_path):
    steps = []

    class Counting(DetectionTrainer):
        def optimizer_step(self):
            steps.append(isinstance(self.model, Swap))
            super().optimizer_step()

    with dispatch.twins():
        trained(accelerate(YOLO(SMALL)), data, tmp_path, trainer=Counting)
    assert steps == [True, True]


@pytest.mark.skipif(OLDEST, reason="distill_model is newer than this release")
def test_distillation_sees_its_features(data, tmp_path):
    teacher = YOLO(SMALL)
    randomise_norms(teacher.model)
    teacher.save(tmp_path / "teacher.pt")
    options = {"distill_model": str(tmp_path / "teacher.pt"), "optimizer": "SGD"}
    with dispatch.twins():
        stock, ours = (
            trained(model, data, tmp_path, **options)
            for model in (YOLO(SMALL), accelerate(YOLO(SMALL), skip=SAME_BATCHES))
        )
    assert losses(stock).shape[1] == 8
    torch.testing.assert_close(losses(ours), losses(stock), rtol=2e-3, atol=1e-4)


@pytest.fixture
def pair():
    stock = YOLO(SMALL)
    randomise_norms(stock.model)
    for branch in stock.model.model[-1].cv3:
        torch.nn.init.normal_(branch[-1].weight)
    return accelerate(copy.deepcopy(stock)), stock


IMAGE = np.random.default_rng(0).integers(0, 256, (48, 64, 3), dtype=np.uint8)


def boxes(model, **options):
    return model.predict(IMAGE, imgsz=64, conf=1e-4, max_det=5, **options)[0].boxes.data


def test_predict_after_deepcopy_and_fuse_and_restore(pair, device):
    ours, stock = pair
    expected = boxes(stock)
    assert len(expected) == 5
    ours = copy.deepcopy(ours)
    with torch.no_grad():  # Ultralytics 8.3.0 would record the folding.
        ours.fuse()
    assert_same(boxes(ours), expected)
    assert kernel_calls("psa_attention") and kernel_calls("dfl_decode")
    dispatch.calls.clear()
    assert torch.equal(boxes(restore(ours)), expected)
    assert not dispatch.calls and type(ours) is YOLO


@pytest.mark.skipif(OLDEST, reason="its tracker needs another build of lap")
def test_tracking_follows_the_same_boxes(pair):
    pytest.importorskip("lap")
    tracks = []
    for model in pair:
        for branch in model.model.model[-1].cv3:
            torch.nn.init.constant_(branch[-1].bias, -2)
        with dispatch.switched(dispatch.Mode.TWINS, dispatch.INTERPRETING):
            frames = [model.track(IMAGE, imgsz=64, max_det=5, persist=True, tracker="bytetrack.yaml") for _ in range(3)]
        assert frames[-1][0].boxes.is_track
        tracks.append(frames[-1][0].boxes.data)
    assert_same(*tracks)
    assert reasons(pair[0], "NMS") == {None}


@pytest.mark.skipif(OLDEST, reason="takes an instance there")
def test_users_own_predictor_is_built_once(pair):
    class Own(DetectionPredictor):
        pass

    ours = pair[0]
    with dispatch.twins():
        boxes(ours, predictor=Own)
        first = ours.predictor
        boxes(ours, predictor=Own)
    assert ours.predictor is first and isinstance(first, Own)


def test_export_gives_the_stock_graph(pair, tmp_path, monkeypatch):
    onnx = pytest.importorskip("onnx")
    monkeypatch.chdir(tmp_path)
    if OLDEST:  # Its exporter predates the default of `dynamo`.
        export = torch.onnx.export
        monkeypatch.setattr(torch.onnx, "export", lambda *args, **kwargs: export(*args, **kwargs, dynamo=False))
    graphs = []
    for model in pair:
        model.model.pt_path = os.fspath(tmp_path / "small.pt")
        graphs.append(onnx.load(model.export(format="onnx", imgsz=64, simplify=False, opset=18)).graph)
    assert graphs[0] == graphs[1]
    assert reasons(pair[0], "attention") == {None}
