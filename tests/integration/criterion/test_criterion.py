"""Unedited criteria of every task."""

import copy
import pickle
import random

import pytest
import torch
from torch.utils._pytree import tree_leaves
from ultralytics.nn import tasks
from ultralytics.utils import loss as losses

from tests.integration.criterion.support import (
    BY_NAME,
    TASKS,
    Detection,
    assert_as_stock,
    fused_calls,
    labels,
    levels,
    model_of,
    outcome,
    swapped,
)
from tests.support import assert_same, causes_of, detection_model, kernel_calls, random_batch
from yolo11_fast import accelerate
from yolo11_fast.integration import criterion as criteria
from yolo11_fast.integration.criterion.assigner import EarliestTies
from yolo11_fast.integration.modules.logits import ByLevel
from yolo11_fast.integration.notes import share_notes
from yolo11_fast.integration.swap import as_stock
from yolo11_fast.ops import dispatch
from yolo11_fast.verify.graph_safety import forbid_host_sync
from yolo11_fast.verify.head_logits import Head
from yolo11_kernels import detection_loss as kernels

weighted_pair = pytest.mark.skipif(not hasattr(losses, "E2ELoss"), reason="this release has no such criterion")


def padded(capture, batch, device="cpu"):
    """The labels as a graph holds them."""
    entries = capture.labels(batch, torch.device(device))
    for name, filler in capture.padding.items():
        entries[name] = torch.cat((entries[name], torch.full_like(entries[name][:2], filler)))
    return entries


@pytest.mark.both_versions
@pytest.mark.parametrize("task", TASKS)
def test_kernels_give_stock_results_with_no_read_on_the_host(task, device):
    (kind, op), preds, batch = TASKS[task], levels(device=device, task=task), labels(task, device=device)
    criterion = swapped(kind(model_of(device=device)))
    assert criteria.takes_levels(criterion)
    for joined in (True, False):
        loss = assert_as_stock(criterion, preds, batch, joined)
    assert causes_of(criterion) == {"loss": None} and kernel_calls(op) >= 3  # One is the check of the kernels.
    entries = padded(criteria.capture_of(criterion), batch, device)
    with forbid_host_sync():
        assert criteria.capture_of(criterion).verdict
        again = outcome(criterion, preds, entries, joined=False)[0]
    assert_same(again.detach(), loss)


@pytest.mark.both_versions
@pytest.mark.parametrize("task", TASKS)
def test_validation_and_batches_without_labels(task, twins):
    (kind, op), preds = TASKS[task], levels(task=task).as_stock()
    criterion = swapped(kind(model_of()))
    for counts in ((0, 0), (0, 4)):
        batch = labels(task, counts)
        with torch.no_grad(), EarliestTies():
            assert_same(criterion((torch.zeros(1), preds), batch), kind(model_of())((torch.zeros(1), preds), batch))
    assert fused_calls(op) == 2


@pytest.mark.both_versions
@pytest.mark.parametrize("counts", [(2, 3), (0, 1)])
def test_masks_without_overlap(counts, twins):
    criterion = swapped(losses.v8SegmentationLoss(model_of()))
    key, criterion.overlap = criteria.capture_of(criterion).key, False
    preds, batch = levels(task="segment"), labels("segment", counts, overlap=False)
    loss = assert_as_stock(criterion, preds, batch)
    if (capture := criteria.capture_of(criterion)).verdict:
        assert capture.key != key and "masks" in capture.padding
        assert_same(criterion(preds, padded(capture, batch))[0].detach(), loss)
    else:
        assert "skips masks" in capture.verdict.cause


@pytest.mark.both_versions
@pytest.mark.parametrize("task", ["segment", "pose", "obb"])
def test_the_heads_of_other_tasks_hand_over_their_levels(task, twins, monkeypatch):
    kind = {"segment": tasks.SegmentationModel, "pose": tasks.PoseModel, "obb": tasks.OBBModel}[task]
    head = {"segment": ["Segment", [8, 4, 8]], "pose": ["Pose", [8, [2, 3]]], "obb": ["OBB", [8, 1]]}[task]
    layers = [[-1, 1, "Conv", [8, 3, 8]], [-1, 1, "Conv", [8, 3, 2]]]
    config = {"nc": 8, "kpt_shape": [2, 3], "backbone": layers, "head": [[[0, 1], 1, *head]]}
    stock, batch = detection_model(config, 8, kind), labels(task)
    ours = accelerate(copy.deepcopy(stock))
    ours.prepare_criterion()
    given, real = [], ours.criterion._fused
    monkeypatch.setattr(ours.criterion, "_fused", lambda *call: given.append(call[1]) or real(*call), raising=False)
    results = []
    for model in (ours, stock):
        with EarliestTies():
            loss, items = model(batch)
        loss.sum().backward()
        gradients = [weight.grad.flatten() for weight in model.parameters() if weight.requires_grad]
        results.append((loss, items, torch.cat(gradients)))
    assert_same(*results, 1e-3)
    assert isinstance(given[0], ByLevel) and fused_calls(TASKS[task][1]) == 1


@pytest.mark.both_versions
def test_a_classification_loss_can_be_captured_until_it_is_edited(monkeypatch):
    criterion, batch = swapped(losses.v8ClassificationLoss()), {"img": None, "cls": torch.tensor([1, 0])}
    capture = criteria.capture_of(criterion)
    assert capture.verdict and not capture.padding and [*capture.labels(batch, torch.device("cpu"))] == ["cls"]
    assert b"yolo11_fast" not in pickle.dumps(criterion) and not causes_of(criterion)
    monkeypatch.setattr(torch.nn.functional, "cross_entropy", lambda *_: 0)
    assert not criteria.capture_of(criterion).verdict


@pytest.mark.skipif(not hasattr(losses, "SegmentLoss26"), reason="this release has no such criterion")
def test_the_assigner_of_yolo26_masks_stays_stock_and_says_why():
    assert "ranks anchors by their masks" in causes_of(swapped(losses.SegmentLoss26(model_of())))["loss"]


@pytest.mark.virtual_gpu
@pytest.mark.parametrize(("task", "most"), [("detect", 10), ("segment", 16)])
def test_a_steady_call_is_static_and_takes_few_launches(task, most, device, monkeypatch):
    from virtual_gpu import stats  # Importing it loads the virtual runtime.

    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    criterion, traces = swapped(TASKS[task][0](model_of(device=device))), []
    criterion(levels(device=device, task=task), labels(task, device=device))
    for counts in ((2, 0), (1, 1)):
        preds, batch = levels(device=device, task=task), labels(task, counts, device)
        stats.reset()
        with forbid_host_sync() as trace:
            loss = criterion(preds, batch)[0]
            torch.autograd.grad(loss, tree_leaves((preds.branches, preds.extras)), loss.detach())
        traces.append(trace)
    assert traces[0] == traces[1]
    assert 0 < stats.triton_launches.total() + stats.aten_kernels.total() <= most


def test_swapping_leaves_random_state_alone_and_can_be_undone(twins):
    criterion, states = Detection(model_of()), (torch.get_rng_state(), random.getstate())
    names = set(vars(criterion))
    assert criteria.accelerate_criterion(swapped(criterion)) is criterion
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    with criterion.bce.register_forward_hook(lambda *_: None):  # So that the assigner is swapped too.
        assert_as_stock(criterion)
    assert b"yolo11_fast" not in pickle.dumps(criterion)
    clone = copy.deepcopy(criterion)
    criteria.restore_criterion(criterion)
    assert type(criterion) is Detection and set(vars(criterion)) == names and not causes_of(criterion)
    assert criteria.takes_levels(clone) and not criteria.takes_levels(criterion)
    assert_as_stock(clone, joined=False)


@pytest.mark.parametrize("criterion", [torch.nn.MSELoss(), lambda preds, batch: 0, None, {}])
def test_an_unknown_criterion_is_left_alone(criterion):
    swapped(criterion)
    criteria.raise_label_errors(criterion)
    assert "not built like" in criteria.capture_of(criterion).verdict.cause and not criteria.takes_levels(criterion)


@pytest.mark.parametrize("skip", [["loss"], ["loss", "decode"]])
def test_the_loss_can_be_skipped(skip, device):
    assert_as_stock(
        swapped(Detection(model_of(device=device)), skip=skip), levels(device=device), labels(device=device)
    )
    assert bool(kernel_calls("dfl_decode")) == ("decode" not in skip)
    assert not kernel_calls("detection_loss") and not kernel_calls("task_aligned_assign")


@pytest.mark.parametrize("fault", ["wrong", "unbuildable"])
def test_a_bad_kernel_is_caught_on_the_first_batch(fault, device, monkeypatch, caplog):
    def backward(branch, results, upstream):
        if fault == "unbuildable":
            raise RuntimeError("no compiler")
        real(branch, results, upstream._replace(gains=(upstream.gains[0] * 1.02, *upstream.gains[1:])))

    real = kernels.backward
    monkeypatch.setattr(kernels, "backward", backward)
    criterion, preds, batch = swapped(Detection(model_of(device=device))), levels(device=device), labels(device=device)
    capture = criteria.capture_of(criterion)
    loss = assert_as_stock(criterion, preds, batch, joined=False)
    assert ("no compiler" if fault == "unbuildable" else "disagreed with plain PyTorch in its gradient") in caplog.text
    assert not criteria.capture_of(criterion).verdict
    with dispatch.graphed():  # The fault may be found while a graph warms up, with its padded labels.
        assert_same(criterion(preds, padded(capture, batch, device))[0].detach(), loss)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_first_batch_may_be_nan_and_in_inference_mode(dtype, device):
    batch = labels(counts=(1, 0), device=device)
    with torch.inference_mode():
        criterion, preds = swapped(Detection(model_of(device=device))), levels(device=device, dtype=dtype)
        preds.branches[0].scores[0].fill_(torch.nan)
        criterion((None, preds.as_stock()), batch)
    assert causes_of(criterion) == {"loss": None} and kernel_calls("detection_loss")
    assert criterion(levels(device=device, dtype=dtype), batch)[0].requires_grad


def test_stock_says_what_is_wrong_with_other_arguments(twins):
    criterion, batch = swapped(Detection(model_of())), labels()
    with pytest.raises(KeyError, match="bboxes"):
        criterion(levels().as_stock(), {name: batch[name] for name in ("batch_idx", "cls")})
    assert not criteria.capture_of(criterion).verdict
    assert_as_stock(criterion)
    assert criteria.capture_of(criterion).verdict


@pytest.mark.parametrize("read", [criteria.raise_label_errors, criteria.poll_label_errors, None])
def test_a_bad_label_raises_soon_after(read, device):
    criterion, preds = swapped(Detection(model_of(device=device))), levels(device=device)
    good = labels(counts=(1, 0), device=device)
    assert criterion(preds, good | {"cls": good["cls"] + 3})[0].isnan().all()
    torch.get_device_module(device).synchronize()
    with pytest.raises(ValueError, match="class index"):
        read(criterion) if read else criterion(preds, good)
    criteria.raise_label_errors(criterion)


@pytest.mark.both_versions
@pytest.mark.parametrize("reg_max", [16, 1])
@pytest.mark.parametrize("name", ["E2EDetectLoss", pytest.param("E2ELoss", marks=weighted_pair)])
def test_end_to_end_pairs(name, reg_max, twins):
    head = Head(2, (64, 64), 8, reg_max, (8, 16))
    criterion, preds = (
        swapped(getattr(losses, name)(model_of(head))),
        {"one2many": levels(head), "one2one": levels(head)},
    )
    assert criteria.takes_levels(criterion) and criteria.capture_of(criterion).verdict
    assert_as_stock(criterion, preds, joined=False)
    share_notes(criterion, keeper := torch.nn.Identity())  # As `capture_step` has the network report for it.
    criterion.one2one.bce.register_forward_hook(lambda *_: None)
    assert_as_stock(criterion, preds, joined=False)
    assert causes_of(keeper)["loss: one2one"] == "its bce has a hook" and not causes_of(keeper)["loss: one2many"]
    criteria.restore_criterion(criterion)
    assert type(criterion.one2one) is Detection


@weighted_pair
def test_branch_weights_reach_a_graph_through_the_same_tensors(twins):
    criterion, preds, batch = swapped(losses.E2ELoss(model_of())), {"one2many": levels(), "one2one": levels()}, labels()
    key, criterion.updates = criteria.capture_of(criterion).key, 50
    criterion.update()
    assert criteria.capture_of(criterion).key == key
    with dispatch.graphed():
        loss = criterion(preds, batch)[0].detach()
    assert_same(loss, assert_as_stock(criterion, preds, batch))
    assert isinstance(criterion.o2o, float) and criterion.o2m < 0.5


@pytest.mark.both_versions
@pytest.mark.skipif(BY_NAME, reason="six-input forks stay on Ultralytics 8.3")
@pytest.mark.parametrize("guided", [True, False])
def test_a_trusted_loss_with_an_auxiliary_branch(guided, twins):
    class SixInputs(Detection):
        def __call__(self, maps, batch):
            def assign_by_main(*arguments):
                return self.assigner_aux(*(seen[0][:2] if guided else arguments[:2]), *arguments[2:])

            seen = []
            with self.assigner.register_forward_pre_hook(lambda _, arguments: seen.append(arguments)):
                loss, items = super().__call__(maps[:2], batch)
            if len(maps) == 2:
                return loss, items
            (other := copy.copy(self)).assigner = assign_by_main
            more, more_items = Detection.__call__(other, maps[2:], batch)
            return loss + self.aux_loss_ratio * more, items + self.aux_loss_ratio * more_items

    criterion, preds = SixInputs(model_of()), levels()
    criterion.assigner_aux, criterion.aux_loss_ratio = Detection(model_of(), 13).assigner, 0.25
    assert_as_stock(swapped(criterion, trust=["loss"]), preds)
    preds.branches.extend(levels().branches)
    criterion.aux_loss_ratio = 0.5
    assert_as_stock(criterion, preds)
    assert criteria.capture_of(criterion).verdict and causes_of(criterion) == {"loss": None}


def test_passes_through_torch_compile(twins):
    criterion, preds, batch = swapped(Detection(model_of())), levels(), labels()
    compiled = torch.compile(lambda preds, batch: criterion(preds, batch), backend="eager")
    with as_stock(), EarliestTies():
        expected = outcome(criterion, preds, batch)
    assert_same(outcome(compiled, preds, batch), expected)
    assert fused_calls()


def test_a_short_training_follows_stock_loss_by_loss(device):
    stock = detection_model().to(device)
    models, curves = (stock, copy.deepcopy(stock)), ([], [])
    models[1].criterion = swapped(stock.init_criterion())
    batches = [random_batch((2, 1), device=device) for _ in range(4)]
    for model, curve in zip(models, curves, strict=True):
        optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9)
        for batch in batches:
            loss, items = model(batch)
            loss.sum().backward()
            optimizer.step(), optimizer.zero_grad()
            curve.append(items)
    assert_same(curves[1], curves[0], 1e-3)
    assert kernel_calls("detection_loss") > len(batches)
