"""The device loader in Ultralytics' training loop."""

import multiprocessing
import os
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from PIL import Image
from ultralytics import YOLO
from ultralytics.models.yolo.detect import DetectionTrainer

from tests.integration.loader.support import TENSORS, assert_same_batches, copy_of
from tests.support import SMALL, causes_of, train_arguments
from yolo11_fast.integration.loader import DeviceLoading
from yolo11_fast.integration.loader import loader as loader_module
from yolo11_fast.integration.loader.image_cache import ImageCache
from yolo11_fast.integration.loader.loader import RenderedBatch
from yolo11_fast.integration.loader.loading import device_loader_of
from yolo11_fast.integration.plan import Plan
from yolo11_fast.ops import dispatch

PLAN = Plan()


@pytest.fixture
def trainer_for(data, tmp_path):
    """Trainers whose `seen` lists each epoch's batches as the network got them."""
    if torch.cuda.is_available():
        torch.cuda.init()  # Older releases hide the GPU for `device="cpu"`, and then pin their batches all the same.

    def build(base=DetectionTrainer, **overrides):
        arguments = train_arguments(
            overrides.pop("data", data), tmp_path, **{"val": False, "optimizer": "SGD", **overrides}
        )
        trainer = type("Trainer", (DeviceLoading, base), {"acceleration": PLAN})(
            overrides={"model": SMALL, **arguments}
        )
        trainer.seen = []

        def watch(_):
            trainer.model.register_forward_pre_hook(record)

        def record(model, inputs):
            if model is trainer.model:
                trainer.seen[-1].append(inputs[0])

        trainer.add_callback("on_train_start", watch)
        trainer.add_callback("on_train_epoch_start", lambda _: trainer.seen.append([]))
        return trainer

    return build


def served_by_ours(trainer):
    return [[isinstance(batch, RenderedBatch) for batch in epoch] for epoch in trainer.seen]


def at_batch(trainer, number, action):
    """Run `action` once, inside the step of the run's batch `number`."""
    steps = Counter()

    def count(*_):
        steps["taken"] += 1
        if steps["taken"] == number + 1:
            action()

    trainer.add_callback("on_train_start", lambda _: trainer.model.register_forward_pre_hook(count))


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory")


def test_trains_on_the_kernel_with_plots_and_closes_the_mosaic(trainer_for, device):
    trainer = trainer_for(epochs=2, close_mosaic=1, plots=True, device=str(device), scale=0.0, translate=0.0)
    trainer.plot_training_labels = trainer.plot_metrics = lambda: None
    trainer.add_callback("on_train_start", lambda _: setattr(trainer.validator.args, "plots", False))
    trainer.add_callback("on_fit_epoch_end", lambda _: setattr(trainer.args, "plots", False))
    trainer.train()
    assert causes_of(trainer)["loader"] is None
    assert dispatch.calls["render_batch", dispatch.KERNEL] == 4
    assert (trainer.save_dir / "train_batch0.jpg").exists()
    labels = sum(len(label["cls"]) for label in trainer.train_loader.dataset.labels)
    with_mosaic, without = (sum(len(batch["cls"]) for batch in epoch) for epoch in trainer.seen)
    assert with_mosaic != labels == without
    assert device_loader_of(trainer).cache is None


@pytest.mark.gpu
@pytest.mark.parametrize(("amp", "dtype"), [(False, torch.float32), ("bf16", torch.bfloat16)])
def test_images_come_in_the_networks_dtype_and_layout(trainer_for, device, amp, dtype):
    trainer = trainer_for(device=str(device), amp=amp, workers=2)
    trainer.train()
    batch = trainer.seen[0][0]
    assert batch["img"].dtype == dtype
    assert batch["img"].is_contiguous(memory_format=torch.channels_last)
    assert {batch[name].device for name in TENSORS} == {device}


def test_plain_cpu_keeps_stocks_loader(trainer_for, monkeypatch):
    monkeypatch.setattr(dispatch, "INTERPRETING", False)
    trainer = trainer_for()
    trainer.train()
    assert served_by_ours(trainer) == [[False, False]]
    assert "kernels need an NVIDIA GPU" in causes_of(trainer)["loader"]


@pytest.mark.usefixtures("twins")
class TestOnTwins:
    def test_an_interrupted_run_leaves_nothing_behind_and_resumes_on_the_same_batches(self, trainer_for):
        whole = trainer_for(epochs=3, close_mosaic=1)
        whole.train()
        interrupted = trainer_for(epochs=3, close_mosaic=1)
        interrupted.args.workers = 2  # On CPU the trainer has set it to 0.
        at_batch(interrupted, 3, lambda: signal.default_int_handler(signal.SIGINT, None))
        with pytest.raises(KeyboardInterrupt):
            interrupted.train()
        assert not multiprocessing.active_children()
        resumed = trainer_for(resume=str(interrupted.last), model=str(interrupted.last), epochs=3)
        resumed.train()
        for ours, expected in zip(interrupted.seen[:1] + resumed.seen, whole.seen, strict=True):
            assert_same_batches(ours, expected)

    def test_a_worker_that_dies_ends_the_run(self, trainer_for):
        trainer = trainer_for(epochs=50)
        trainer.args.workers = 1
        at_batch(
            trainer,
            2,
            lambda: os.kill(device_loader_of(trainer)._workers.loader._iterator._workers[0].pid, signal.SIGKILL),
        )
        with pytest.raises(RuntimeError, match=r"DataLoader worker \(pid.*(killed by signal|exited unexpectedly)"):
            trainer.train()
        assert torch.load(trainer.last, weights_only=False)["epoch"] >= 0

    def test_multi_scale(self, trainer_for):
        trainer = trainer_for(multi_scale=0.5, imgsz=128, batch=2)
        trainer.train()
        images = [batch["img"] for batch in trainer.seen[0]]
        assert served_by_ours(trainer) == [[True] * 4]
        assert len({image.shape for image in images}) > 1
        assert all(image.dtype == torch.float32 and 0.4 < image.max() <= 1.001 for image in images)

    def test_a_callback_that_looks_into_the_loader_gets_stocks_batch(self, trainer_for):
        trainer, looks = trainer_for(), []
        for event in ("on_train_epoch_start", "on_train_batch_end"):
            trainer.add_callback(event, lambda _: looks.append(next(iter(trainer.train_loader))["img"].dtype))
        trainer.train()
        assert looks == [torch.uint8] * 3
        assert served_by_ours(trainer) == [[True, True]]

    def test_a_transform_that_a_callback_adds_is_applied(self, trainer_for, caplog):
        def add_blackout(trainer):
            trainer.train_loader.dataset.transforms.append(lambda labels: labels | {"img": labels["img"] * 0})

        trainer = trainer_for(epochs=2)
        trainer.add_callback("on_train_epoch_end", add_blackout)
        trainer.train()
        assert served_by_ours(trainer) == [[True, True], [False, False]]
        assert not any(batch["img"].any() for batch in trainer.seen[1])
        assert "not stock's list" in causes_of(trainer)["loader"]
        assert "loader runs as stock" in caplog.text

    def test_ones_own_get_dataloader_and_build_dataset_are_used(self, trainer_for):
        class Own(DetectionTrainer):
            def build_dataset(self, img_path, mode="train", batch=None):
                dataset = super().build_dataset(img_path, mode, batch)
                for label in dataset.labels:
                    label["cls"][:] = 2
                return dataset

            def get_dataloader(self, dataset_path, batch_size, rank, mode):
                return super().get_dataloader(dataset_path, 3, rank, mode)

        trainer = trainer_for(Own)
        trainer.train()
        assert served_by_ours(trainer) == [[True] * 3]
        assert all((batch["cls"] == 2).all() for batch in trainer.seen[0])

    @pytest.mark.parametrize("where", ["subclass", "instance", "fork"])
    def test_ones_own_preprocess_batch_is_used(self, trainer_for, monkeypatch, where):
        def centred(self, batch):
            return batch | {"img": batch["img"] / 255 - 1}

        if where == "fork":
            monkeypatch.setattr(DetectionTrainer, "preprocess_batch", centred)
        trainer = trainer_for(
            type("Own", (DetectionTrainer,), {"preprocess_batch": centred} if where == "subclass" else {})
        )
        if where == "instance":
            trainer.add_callback(
                "on_train_start", lambda _: setattr(trainer, "preprocess_batch", centred.__get__(trainer))
            )
        trainer.train()
        assert all(-0.9 < batch["img"].mean() < 0 for batch in trainer.seen[0])
        assert "preprocess_batch" in causes_of(trainer)["loader"]

    def test_a_loop_that_scales_the_images_itself_gets_stocks_batches(self, trainer_for):
        class Own(DetectionTrainer):
            def _do_train(self):
                self._setup_train()
                self.batches = list(self.train_loader)

        trainer = trainer_for(Own)
        trainer.train()
        assert [(type(batch), batch["img"].dtype) for batch in trainer.batches] == [(dict, torch.uint8)] * 2

    def test_a_callback_finds_stocks_batch_in_the_loop_and_may_edit_it(self, trainer_for):
        def paint(_):
            images = sys._getframe(2).f_locals["batch"]["img"]
            assert images.dtype == torch.uint8
            images.fill_(51)

        trainer = trainer_for()
        trainer.add_callback("on_train_batch_start", paint)
        trainer.train()
        assert served_by_ours(trainer) == [[True, True]]
        assert all((batch["img"] == 0.2).all() for batch in trainer.seen[0])

    @pytest.mark.both_versions
    def test_new_images_labels_and_sampler_hold_after_a_reset(self, trainer_for, data, tmp_path):
        def regenerate(trainer):
            loader, dataset = trainer.train_loader, trainer.train_loader.dataset
            for file, label in zip(dataset.im_files, dataset.labels, strict=True):
                stamp = Path(file).stat()
                Image.new("RGB", Image.open(file).size).save(file)
                os.truncate(file, stamp.st_size), os.utime(file, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
                label["cls"][:] = 2
            dataset.ims[:] = [None] * len(dataset)
            loader.batch_sampler.sampler.sampler = [3] * 8
            loader.reset()

        (own := copy_of(data.parent, tmp_path / "own") / "data.yaml").write_text(
            data.read_text().replace(str(data.parent), str(tmp_path / "own"))
        )
        trainer = trainer_for(data=own, epochs=2, hsv_v=0.0, close_mosaic=0)
        trainer.add_callback("on_train_epoch_end", regenerate)
        trainer.train()
        assert served_by_ours(trainer) == [[True, True]] * 2
        assert all(batch["img"].max() > 0.5 for batch in trainer.seen[0])
        for batch in trainer.seen[1]:
            assert batch["img"].max() < 0.5 and (batch["cls"] == 2).all()
            assert set(batch["im_file"]) == {trainer.train_loader.dataset.im_files[3]}

    @pytest.mark.both_versions
    def test_a_collate_function_that_a_callback_sets_holds_after_a_reset(self, trainer_for):
        def set_collate(trainer):
            stock = trainer.train_loader.dataset.collate_fn
            trainer.train_loader.collate_fn = lambda samples: stock(samples) | {"is_own": True}
            trainer.train_loader.reset()

        trainer = trainer_for(epochs=2, batch=2)
        at_batch(trainer, 1, lambda: set_collate(trainer))
        trainer.train()
        assert [["is_own" in batch for batch in epoch] for epoch in trainer.seen] == [
            [False, False, True, True],
            [True] * 4,
        ]
        assert "collate function of its own" in causes_of(trainer)["loader"]

    @pytest.mark.parametrize("task", ["segment", "pose", "obb"])
    def test_other_tasks_train_on_it(self, trainer_for, data_for, task):
        base = YOLO(SMALL).task_map[task]["trainer"]
        trainer = trainer_for(base, data=data_for(task), model=f"yolo11n-{task.replace('segment', 'seg')}.yaml")
        trainer.final_eval = trainer.validate = lambda: ({}, 0.0)
        trainer.save_model = lambda: False
        trainer.train()
        assert served_by_ours(trainer) == [[True, True]]
        assert trainer.loss.isfinite()

    @pytest.mark.parametrize(
        ("owner", "name", "fault", "reason"),
        [
            (loader_module, "render_batch", lambda *_: 1 / 0, "fused form failed (ZeroDivisionError"),
            (loader_module, "render_batch", lambda *_: torch.zeros(4, 3, 64, 64), "disagrees with its twin"),
            (ImageCache, "_hold", run_out_of_memory, "other work needed its memory"),
        ],
    )
    def test_stock_takes_over_from_a_fault_at_the_start(self, trainer_for, monkeypatch, owner, name, fault, reason):
        monkeypatch.setattr(owner, name, fault)
        trainer = trainer_for()
        trainer.train()
        assert served_by_ours(trainer) == [[False, False]]
        assert reason in causes_of(trainer)["loader"]

    @pytest.mark.both_versions
    @pytest.mark.parametrize("workers", [0, 1])
    def test_stock_takes_over_in_the_middle_of_an_epoch(self, trainer_for, monkeypatch, workers):
        trainer = trainer_for(batch=2, epochs=2)
        trainer.args.workers = workers
        at_batch(trainer, 0, lambda: monkeypatch.setattr(loader_module, "render_batch", run_out_of_memory))
        trainer.train()
        assert served_by_ours(trainer) == [[True, False, False, False], [False] * 4]
        assert [len({file for batch in epoch for file in batch["im_file"]}) for epoch in trainer.seen] == [8, 8]

    def test_stock_takes_over_once_even_the_ring_has_given_its_memory_back(self, trainer_for):
        trainer = trainer_for(batch=2)
        at_batch(trainer, 1, lambda: device_loader_of(trainer).cache.give_back())
        trainer.train()
        assert served_by_ours(trainer) == [[True, True, False, False]]
        assert "other work needed its memory" in causes_of(trainer)["loader"]

    def test_an_epoch_repeated_after_a_nan_has_other_batches(self, trainer_for):
        def spoil_once(trainer):
            if len(trainer.seen) == 2:
                trainer.loss = torch.tensor(torch.nan)
                trainer.save_model = lambda: False  # Recovery copies this test's hook into what is saved.

        trainer = trainer_for(epochs=2)
        trainer.add_callback("on_train_epoch_end", spoil_once)
        trainer.train()
        assert served_by_ours(trainer) == [[True, True]] * 3
        assert not torch.equal(trainer.seen[1][0]["img"], trainer.seen[2][0]["img"])
