"""The trainer with its captured step beside the stock trainer, step by step."""

import copy
import random
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.overrides import _get_current_function_mode
from ultralytics.models.yolo.detect import DetectionTrainer

from tests.guard.test_memory import Hoard
from tests.support import SMALL, causes_of, train_arguments
from yolo11_fast.graph.capture import GraphMemory
from yolo11_fast.guard import memory
from yolo11_fast.integration.trainer import accelerated_trainer
from yolo11_fast.integration.training.average import unwrapped

MIB = 2**20
GRAPH, OPTIMIZER = "step graph", "optimizer step"
# The batches must be stock's, and the layers' kernels have their own tests.
SKIPPED = ("loader", "nms", "norm", "attention", "pool")
# Four steps an epoch. In two epochs of warm-up, accumulation grows from 1 to 2.
USUAL = {"epochs": 3, "batch": 2, "nbs": 4, "warmup_epochs": 2, "lr0": 1e-3, "warmup_bias_lr": 1e-3, "val": False}


class Scaled(DetectionTrainer):
    """Stock has no scaler in fp32."""

    def resume_training(self, checkpoint):
        self.scaler = torch.amp.GradScaler(self.device.type, init_scale=256.0)
        super().resume_training(checkpoint)

    def final_eval(self):
        """Would strip the checkpoint."""


class Step(NamedTuple):
    losses: dict
    state: dict
    average: dict
    scale: float
    replayed: bool


class Run:
    def __init__(self, data, folder, *, ours, stock=Scaled, callbacks=None, **options):
        kind = accelerated_trainer(stock, SKIPPED) if ours else stock
        arguments = train_arguments(data, folder, **{"model": SMALL, "device": 0, "optimizer": "SGD"} | USUAL | options)
        self.trainer, self.steps, self._replays = kind(overrides=arguments), [], 0
        # Some releases draw while they first import something, which would give the first run other batches.
        self.trainer.add_callback("on_train_start", lambda _: (random.seed(1), np.random.seed(1)))
        self.trainer.add_callback("on_train_batch_end", self._record)
        for event, callback in (callbacks or {}).items():
            self.trainer.add_callback(event, callback)
        self.trainer.train()
        self.notes = causes_of(self.trainer)
        self.replayed = "".join("+" if step.replayed else "-" for step in self.steps)

    def _record(self, trainer):
        model, step = unwrapped(trainer.model), getattr(trainer, "_captured_step", None)
        losses = dict(trainer.tloss) if isinstance(trainer.tloss, dict) else trainer.tloss.clone()
        seen = (losses, model.state_dict(), trainer.ema.ema.state_dict(), trainer.scaler.get_scale())
        self.steps.append(Step(*copy.deepcopy(seen), replayed=step is not None and step.reason is None))


def assert_same_steps(ours, stock, tolerance=2e-3):
    """Errors are measured against the distance that training has covered."""

    def flat(state):
        return torch.cat([value.flatten().float() for name, value in state.items() if name.endswith(endings)])

    for index, (got, expected) in enumerate(zip(ours.steps, stock.steps, strict=True)):
        torch.testing.assert_close(got.losses, expected.losses, rtol=tolerance, atol=0, equal_nan=True)
        assert got.scale == expected.scale
        for endings in ("weight", "bias", ("mean", "var"), "tracked"):
            for part in ("state", "average"):
                mine, theirs, first = (flat(getattr(step, part)) for step in (got, expected, stock.steps[0]))
                assert torch.equal(mine.isnan(), theirs.isnan())
                error, covered = (mine - theirs).nan_to_num().norm(), (theirs - first).nan_to_num().norm()
                assert error <= tolerance * covered + 1e-6 * first.norm(), (index, part, endings)


def both(data, folder, tolerance=2e-3, callbacks=dict, **options):
    ours, stock = (Run(data, folder / str(side), ours=side, callbacks=callbacks(), **options) for side in (True, False))
    assert_same_steps(ours, stock, tolerance)
    return ours, stock


def at_batch(actions):
    """A callback for the start of a batch, which counts batches through the whole run."""
    counter = iter(range(1000))
    return lambda trainer: actions.get(next(counter), lambda _: None)(trainer)


@pytest.mark.parametrize(
    ("optimizer", "tolerance"),
    [("SGD", 2e-3), ("MuSGD", 5e-2), pytest.param("AdamW", 5e-2, marks=pytest.mark.both_versions)],
)
def test_warm_up_accumulation_and_a_skipped_step(counts, data, tmp_path, optimizer, tolerance):
    def overflow():
        scales = {3: lambda trainer: trainer.scaler.update(3e38), 4: lambda trainer: trainer.scaler.update(256.0)}
        return {"on_train_batch_start": at_batch(scales)}

    ours, _ = both(
        data,
        tmp_path,
        tolerance,
        overflow,
        optimizer=optimizer,
        lr0=1e-3 if "SGD" in optimizer else 1e-5,
        warmup_bias_lr=0,
    )
    assert ours.replayed == "--" + "+" * 10
    assert ours.steps[3].scale == pytest.approx(1.5e38)
    assert torch.equal(*(step.state["model.0.conv.weight"] for step in ours.steps[2:4]))
    assert counts["captures"] == 2 + (optimizer == "MuSGD")
    assert ours.notes[GRAPH] is None
    assert ours.notes.get(OPTIMIZER) is None
    assert "_fast_local_step" not in vars(ours.trainer.model)


def test_nan_recovery_updates_the_new_average_and_state(counts, data, tmp_path):
    averages = []

    def spoil():
        poison = {6: lambda trainer: trainer.model.model[0].conv.weight.data.fill_(torch.nan)}
        return {
            "on_train_batch_start": at_batch(poison),
            "on_train_epoch_start": lambda trainer: averages.append(trainer.ema),
        }

    ours, _ = both(data, tmp_path, 1e-2, spoil)
    assert ours.replayed == "--" + "+" * 14
    assert averages[1] is not averages[2]
    assert all(value.isfinite().all() for value in ours.steps[-1].average.values())


def test_resumes_with_and_without_the_package(counts, data, tmp_path):
    def stop(trainer):
        trainer.stop = True

    first = Run(data, tmp_path, ours=True, optimizer="MuSGD", callbacks={"on_train_epoch_end": stop}, epochs=3)
    saved = first.trainer.last.read_bytes()
    assert b"yolo11_fast" not in saved.replace(str(tmp_path).encode(), b"")
    runs = []
    for side in (True, False):
        first.trainer.last.write_bytes(saved)
        runs.append(Run(data, tmp_path, ours=side, resume=str(first.trainer.last), model=str(first.trainer.last)))
    assert_same_steps(*runs, 5e-2)
    assert runs[0].replayed == "--++++++"


def test_freeze_a_short_last_batch_and_changes_by_callbacks(counts, data, tmp_path):
    hooked = []

    def meddle():
        calls, handles = [], []
        hooked.append(calls)
        actions = {
            4: lambda trainer: handles.append(
                trainer.model.model[1].register_forward_hook(lambda *_: calls.append(None))
            ),
            6: lambda _: handles[0].remove(),
        }
        return {"on_train_batch_start": at_batch(actions)}

    ours, _ = both(data, tmp_path, callbacks=meddle, batch=3, nbs=3, freeze=1, epochs=3)
    assert ours.replayed.startswith("---+--")
    assert hooked == [[None, None]] * 2


def test_retry_after_running_out_of_memory_frees_the_graph(counts, data, tmp_path):
    class Tight(Scaled):
        batches = 0

        def preprocess_batch(self, batch):
            self.batches += 1
            if self.batches == 4:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return super().preprocess_batch(batch)

    ours, _ = both(data, tmp_path, stock=Tight, epochs=1, nbs=2, lr0=1e-4)
    assert ours.replayed == "--+" + "--++++++"


def test_multi_scale_keeps_a_graph_for_each_size(counts, data, tmp_path):
    ours, _ = both(
        data, tmp_path, 1e-2, multi_scale=0.2, imgsz=96, batch=2, epochs=6, lr0=1e-4, warmup_bias_lr=1e-4, save=False
    )
    assert counts["captures"] >= 4
    assert "+" in ours.replayed


def test_rect_and_a_data_sets_own_entries_keep_the_graph(counts, data, tmp_path):
    class Numbered(Scaled):
        def preprocess_batch(self, batch):
            return super().preprocess_batch(batch) | {"ids": batch["im_file"]}

    assert both(data, tmp_path, stock=Numbered, rect=True, epochs=1)[0].replayed == "--++"


def test_a_time_limit_keeps_the_graph_from_epoch_to_epoch(counts, data, tmp_path):
    def stop(trainer):
        trainer.stop = trainer.epoch == 1

    ours = Run(data, tmp_path, ours=True, time=10.0, save=False, callbacks={"on_train_epoch_end": stop})
    assert ours.trainer.model.args.epochs != USUAL["epochs"]
    assert ours.replayed == "--++++++"


def test_a_users_optimizer_step_runs_as_written(counts, data, tmp_path):
    class Sparse(Scaled):
        def optimizer_step(self):
            self.scaler.unscale_(self.optimizer)
            gain = self.model.model[0].bn.weight
            gain.grad.add_(gain.detach().sign(), alpha=5)
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 3)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad(set_to_none=False)

    assert both(data, tmp_path, stock=Sparse, epochs=2)[0].replayed == "--++++++"


def test_a_foreign_layer_that_follows_a_global_schedule_is_captured_again_when_that_changes(counts, data, tmp_path):
    schedule = {}

    class Annealed(torch.nn.Module):
        def forward(self, x):
            return x.tanh() * schedule["gain"]

    def anneal():
        return {
            "on_train_start": lambda trainer: setattr(trainer.model.model[0], "act", Annealed()),
            "on_train_epoch_start": lambda trainer: schedule.update(gain=1 / (1 + trainer.epoch)),
        }

    ours, _ = both(data, tmp_path, callbacks=anneal, epochs=2, batch=1, nbs=2)
    assert ours.replayed == "--++++++" + "-----+++"


def test_a_failed_capture_says_so_once_and_trains_on(counts, data, tmp_path, monkeypatch, caplog):
    def fail(shared, function):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(GraphMemory, "capture", fail)
    ours, _ = both(data, tmp_path, epochs=2)
    assert "+" not in ours.replayed
    assert "not permitted" in ours.notes[GRAPH]
    assert caplog.text.count("not permitted") == 1


@pytest.mark.parametrize("event", ["on_train_epoch_end", "on_val_batch_end", "on_train_batch_end"])
def test_work_that_needs_our_memory_gets_it_once_and_images_go_before_graphs(room, data, tmp_path, event):
    hoards, needs = [], []

    def need(caller):
        if hoards and not needs:
            room(20 * MIB)
            needs.append(torch.empty(100 * MIB, dtype=torch.uint8, device="cuda"))

    def hoard(trainer):
        hoards.extend([Hoard()] * trainer.epoch)

    ours = Run(data, tmp_path, ours=True, epochs=2, val=True, callbacks={"on_train_epoch_start": hoard, event: need})
    assert needs and hoards[0].pixels is None
    assert ours.replayed == "--++++++"
    assert _get_current_function_mode() is None


@pytest.mark.parametrize("event", ["on_train_batch_start", "on_train_batch_end"])
def test_a_callback_in_the_middle_of_an_epoch_gets_our_memory(room, data, tmp_path, event):
    hoard, calls = Hoard(), []

    def need(trainer):
        calls.append(None)
        if len(calls) == 7:
            room(20 * MIB)
            torch.empty(100 * MIB, dtype=torch.uint8, device="cuda")

    assert Run(data, tmp_path, ours=True, epochs=2, callbacks={event: need}).replayed == "--++++++"
    assert hoard.pixels is None and _get_current_function_mode() is None


def test_graphs_stay_through_validation_until_it_needs_their_memory(room, data, tmp_path):
    held = []

    def need(validator):
        if len(held) == 1:
            room(MIB)
            blocks = []
            while memory.held_bytes():
                blocks.append(torch.empty(MIB, dtype=torch.uint8, device="cuda"))
            room(1024 * MIB)

    callbacks = {
        "on_train_epoch_end": lambda _: room(64 * MIB),
        "on_val_start": need,
        "on_fit_epoch_end": lambda trainer: held.append(len(trainer._captured_step._graphs)),
    }
    assert Run(data, tmp_path, ours=True, epochs=2, val=True, callbacks=callbacks).replayed == "--++++++"
    assert held == [1, 0]


def test_with_compile_the_report_says_why_there_is_no_graph(counts, data, tmp_path, monkeypatch):
    monkeypatch.setattr("ultralytics.engine.trainer.attempt_compile", lambda model, **_: model)
    ours = Run(data, tmp_path, ours=True, epochs=1, compile=True)
    assert "torch.compile" in ours.notes[GRAPH]
    assert (ours.notes[OPTIMIZER], counts["captures"]) == (None, 0)


@pytest.mark.both_versions
def test_the_bar_lags_but_ends_right_and_callbacks_see_the_true_losses(counts, data, tmp_path, monkeypatch):
    lines, true = [], []
    monkeypatch.setattr(
        "ultralytics.engine.trainer.TQDM.set_description", lambda _, text: lines.append(text.split()[2:5])
    )
    monkeypatch.setattr("yolo11_fast.integration.training.progress.REFRESH_SECONDS", 0)

    def record(trainer):
        losses = trainer.tloss
        true.append([f"{loss:.4g}" for loss in (losses.values() if isinstance(losses, dict) else losses)])

    Run(data, tmp_path, ours=True, epochs=1, callbacks={"on_train_batch_end": record})
    assert len({tuple(line) for line in true}) == 4
    assert lines[:4] == [true[0], true[0], true[1], true[3]]


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", ["AdamW", "MuSGD"])
def test_a_steady_step_on_a_gpu_replays_and_never_waits(data, tmp_path, optimizer):
    kind = accelerated_trainer(Scaled, frozenset({"loader", "nms"}))
    options = USUAL | {"model": SMALL, "device": 0, "amp": "bf16", "optimizer": optimizer}
    trainer = kind(overrides=train_arguments(data, tmp_path, **options))
    modes = {9: lambda _: torch.cuda.set_sync_debug_mode("error"), 11: lambda _: torch.cuda.set_sync_debug_mode(0)}
    trainer.add_callback("on_train_batch_start", at_batch(modes))
    try:
        trainer.train()
    finally:
        torch.cuda.set_sync_debug_mode(0)
    assert causes_of(trainer)[GRAPH] is None
    assert trainer.loss.isfinite()
