"""An edit to the loss takes effect whenever it is made, and costs only the piece that was edited."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from ultralytics.utils import loss as losses
from ultralytics.utils import metrics, tal

from tests.integration.criterion.support import (
    BY_NAME,
    HEAD,
    TASKS,
    Detection,
    assert_as_stock,
    fused_calls,
    labels,
    levels,
    model_of,
    swapped,
)
from tests.support import assert_same, causes_of, kernel_calls
from yolo11_fast.graph import CapturedStep
from yolo11_fast.integration import criterion as criteria
from yolo11_fast.integration.criterion.assigner import EarliestTies
from yolo11_fast.integration.notes import notes_of
from yolo11_fast.ops import dispatch
from yolo11_fast.verify.head_logits import Head

DECODE, ASSIGNER = "decode in the loss", "assigner in the loss"
EPOCH = 0
by_name = pytest.mark.skipif(not BY_NAME, reason="this release's loss is one method")


def assert_runs_as_written(criterion):
    assert not criteria.capture_of(criterion).verdict and not criteria.takes_levels(criterion)
    assert causes_of(criterion)["loss"]


class Scheduled(losses.BboxLoss):
    """Triples its box term once `is_late` says so."""

    def __init__(self, is_late, hyp):
        super().__init__(16)
        self.is_late, self.hyp, self.state, self.updates = is_late, hyp, {"epoch": 0}, 0
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, *arguments):
        self.calls += 1
        self.updates += 1
        box, dfl = super().forward(*arguments)
        return box * (3 if self.is_late(self) else 1), dfl


SCHEDULES = {
    "a global": lambda _: EPOCH >= 2,
    "a dict": lambda loss: loss.state["epoch"] >= 2,
    "hyp": lambda loss: loss.hyp.epoch >= 2,
    "a buffer": lambda loss: loss.calls > 2,
    "updates": lambda loss: loss.updates > 2,
}


@pytest.mark.parametrize("first_epoch", [-1, 1], ids=["from the start", "put in later"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_box_loss_that_changes_with_the_epoch(schedule, first_epoch, monkeypatch, twins):
    ours, stock, preds, batch, seen = Detection(model_of()), Detection(model_of()), levels(), labels(), []
    for epoch in range(-1, 4):
        monkeypatch.setitem(globals(), "EPOCH", epoch)
        for criterion in (ours, stock):
            if epoch == first_epoch:
                criterion.bbox_loss = Scheduled(SCHEDULES[schedule], criterion.hyp)
            criterion.hyp.epoch = getattr(criterion.bbox_loss, "state", {})["epoch"] = epoch
        seen.append(assert_as_stock(ours, preds, batch, stock=stock).sum() if epoch >= 0 else swapped(ours))
    assert seen[-1] > seen[1] + 1
    assert_runs_as_written(ours)
    assert causes_of(ours)[ASSIGNER] is None and causes_of(ours)[DECODE] is None


@pytest.mark.parametrize(("side", "is_special"), [(0.9, lambda w: w > 256), (0.01, lambda w: w < 4)])
def test_an_edit_for_boxes_of_one_size(side, is_special, monkeypatch, twins):
    def forward(self, bins, boxes, anchors, targets, scores, *rest):
        widths = (targets[..., 2] - targets[..., 0]) * torch.tensor([16.0] * 400 + [32.0] * 100)
        return stock(self, bins, boxes, anchors, targets, scores * (1 + 2 * is_special(widths))[..., None], *rest)

    head, stock = Head(1, (320, 320), 8, strides=(16, 32)), losses.BboxLoss.forward
    criterion, preds, batch = swapped(Detection(model_of(head))), levels(head), labels(counts=(1,), head=head)
    batch["bboxes"] = torch.tensor([[0.525, 0.525, side, 0.4]])
    if side < 0.1:  # Only narrow predictions overlap a narrow box.
        preds.branches[0].boxes[0].data[:, [0, 32]] += 6
    before = assert_as_stock(criterion, preds, batch)
    monkeypatch.setattr(losses.BboxLoss, "forward", forward)
    assert assert_as_stock(criterion, preds, batch).sum() > before.sum() + 1e-2


@pytest.mark.both_versions
@pytest.mark.parametrize("owners", [(losses,), (losses, tal)], ids=["the loss's", "the assigner's too"])
def test_a_wrapped_iou_whose_term_ramps_up_from_zero(owners, monkeypatch, twins):
    def bbox_iou(first, second, **options):
        return metrics.bbox_iou(first, second, **options) - ramp * (first - second).abs().mean(-1, keepdim=True)

    ramp = 0
    for owner in owners:
        monkeypatch.setattr(owner, "bbox_iou", bbox_iou)
    criterion, preds, batch, seen = swapped(Detection(model_of())), levels(), labels(), set()
    for ramp in (0, 0.01):  # noqa: B007
        seen.add(assert_as_stock(criterion, preds, batch).sum().item())
    assert len(seen) == 2 and fused_calls("task_aligned_assign") == 2
    assert causes_of(criterion)["loss"].endswith("bbox_iou is not known code")


@pytest.mark.both_versions
@pytest.mark.parametrize("task", TASKS)
def test_class_weights_are_fused_at_any_step(task, twins):
    (kind, op), preds, batch = TASKS[task], levels(task=task), labels(task)
    criterion, heavy = swapped(kind(model_of())), torch.ones(8).index_fill(0, torch.tensor(7), 50)
    seen = [assert_as_stock(criterion, preds, batch).sum()]
    criterion.bce = nn.BCEWithLogitsLoss(reduction="none", pos_weight=heavy)
    seen.append(assert_as_stock(criterion, preds, batch).sum())
    criterion.bce.weight, criterion.class_weights = heavy.flip(0), torch.rand(1, 1, 8)
    assert_as_stock(criterion, preds, batch)
    assert seen[1] > seen[0] + 1 and fused_calls(op) == 3 and criteria.capture_of(criterion).verdict


def test_later_settings_are_honoured_and_change_the_key(twins):
    criterion = swapped(Detection(model_of()))
    changes = [(criterion.hyp, "cls", 2), (criterion.assigner, "topk", 14), (criterion.assigner, "beta", 2)]
    changes += [(criterion.bce, "pos_weight", torch.rand(8)), (criterion, "stride", torch.tensor([8.0, 14.0]))]
    keys = {criteria.capture_of(criterion).key}
    for change in changes:
        setattr(*change)
        assert_as_stock(criterion)
        keys.add(criteria.capture_of(criterion).key)
    criterion.stride[1] = 16
    assert_as_stock(criterion)
    assert len(keys) == len(changes) + 1 and criteria.capture_of(criterion).key in keys
    assert fused_calls() == len(changes) + 1


def _diou(first, second, **_):
    return metrics.bbox_iou(first, second, xywh=False, DIoU=True)


def _doubled(owner, name):
    def edit(_, patch):
        stock = getattr(owner, name)
        patch.setattr(owner, name, lambda *args, **kwargs: 2 * stock(*args, **kwargs))

    return edit


def _set(path, value):
    *owners, name = path.split(".")

    def edit(criterion, patch):
        for owner in owners:
            criterion = type(criterion) if owner == "type" else getattr(criterion, owner)
        patch.setattr(criterion, name, value, raising=False)

    return edit


# Each edit, and whether the fused assigner can stay beneath it.
EDITS = {
    "a hook": (lambda one, _: one.bbox_loss.register_forward_hook(lambda _, __, terms: (2 * terms[0], terms[1])), True),
    "a hook on the assigner": (lambda one, _: one.assigner.register_forward_hook(lambda *_: None), True),
    "another class loss": (_set("bce", nn.MSELoss(reduction="none")), True),
    "a mean": (_set("bce.reduction", "mean"), True),
    "weights by anchor": (_set("bce.weight", torch.rand(HEAD.anchors // 2, 1)), True),
    "PyTorch's cross-entropy": (_doubled(nn.functional, "binary_cross_entropy_with_logits"), True),
    "the loss of bins": (_doubled(losses.DFLoss, "__call__"), True),
    "no loss of bins": (lambda one, _: setattr(one.bbox_loss.dfl_loss, "__class__", NoBins), True),
    "the bins' values": (lambda one, _: one.proj.mul_(1.1), True),
    "a gain in a tensor": (_set("hyp.box", torch.tensor(3.0)), True),
    "a negative gain": (_set("hyp.dfl", -1), True),
    "eps": (_set("assigner.eps", 0.1), True),
    "the assigner's IoU": (_set("assigner.iou_calculation", lambda *boxes: _diou(*boxes)[:, 0].relu()), True),
    "an IoU below zero": (_set("assigner.iou_calculation", lambda *boxes: _diou(*boxes)[:, 0] - 0.3), False),
    "the assigner's picks": (_doubled(tal.TaskAlignedAssigner, "select_topk_candidates"), False),
    "the type of the criterion": (_set("type.bbox_decode", lambda *given: Detection.bbox_decode(*given) + 1), True),
}


class NoBins(losses.DFLoss):
    def __call__(self, logits, targets):
        return targets[:, :1] * 0


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_during_the_run(edit, monkeypatch, twins, caplog):
    criterion, (change, keeps_assigner) = swapped(Detection(model_of())), EDITS[edit]
    assert_as_stock(criterion)
    change(criterion, monkeypatch)
    dispatch.calls.clear()
    assert_as_stock(criterion, joined=False)
    assert_runs_as_written(criterion)
    assert not fused_calls() and (causes_of(criterion)[ASSIGNER] is None) == keeps_assigner
    assert caplog.text.count(causes_of(criterion)["loss"]) == 1


def test_the_fused_loss_returns_when_an_edit_is_undone(twins):
    criterion = swapped(Detection(model_of()))
    with criterion.assigner.register_forward_hook(lambda *_: None):
        assert_as_stock(criterion)
        assert causes_of(criterion)["loss"] == "its assigner has a hook"
    assert_as_stock(criterion)
    assert causes_of(criterion)["loss"] is None and fused_calls() == 1


@by_name
def test_a_subclass_gets_stocks_logits_and_assignment_over_the_fused_terms(twins):
    class Regularised(Detection):
        strength = 0

        def loss(self, preds, batch):
            (_, places, corners, *_), terms, items = self.get_assigned_targets_and_loss(preds, batch)
            terms[0] *= 2
            return terms + self.strength * (preds["scores"].mean() + corners.mean() + places.float().mean()), items

    head = Head(3, (64, 64), 8, strides=(8, 16))
    criterion = swapped(Regularised(model_of()))
    for criterion.strength in (0, 1):
        assert_as_stock(criterion, levels(head), labels(counts=(2, 0, 3)))
    assert_runs_as_written(criterion)
    assert fused_calls() == 2 and causes_of(criterion)["box and class terms in the loss"] is None


@by_name
def test_a_subclass_that_only_looks_keeps_the_whole_loss(twins):
    class Looking(Detection):
        def __call__(self, preds, batch):
            return super().__call__(preds | {"scores": 2 * preds["scores"]}, batch)

    assert_as_stock(criterion := swapped(Looking(model_of())))
    assert fused_calls() and not criteria.takes_levels(criterion) and not criteria.capture_of(criterion).verdict


def test_a_cuda_tensor_of_strides_is_read_again_after_a_write(place):
    criterion = swapped(Detection(model_of(device=place)))
    key = criteria.capture_of(criterion).key
    criterion.stride[1] = 14
    assert criteria.capture_of(criterion).key != key


def test_an_edited_decode_is_kept(twins):
    class Sharper(Detection):
        def bbox_decode(self, anchors, logits):
            return super().bbox_decode(anchors, 1.01 * logits)

    assert_as_stock(criterion := swapped(Sharper(model_of())))
    assert causes_of(criterion)[DECODE] == causes_of(criterion)["loss"] == "Sharper.bbox_decode is not known code"


class Switched(losses.BboxLoss):
    tripled = False

    def forward(self, *arguments):
        box, dfl = super().forward(*arguments)
        return box * 3 if self.tripled else box, dfl


@pytest.mark.both_versions
@pytest.mark.parametrize("tripled", [False, True])
def test_trust_lets_the_probe_decide_and_switches_are_still_watched(tripled, twins):
    criterion = Detection(model_of())
    criterion.bbox_loss = Switched(16)
    criterion.bbox_loss.tripled = tripled
    assert "is not known code" in causes_of(swapped(copy.deepcopy(criterion)))["loss"]
    assert_as_stock(swapped(criterion, trust=["loss"]))
    assert (causes_of(criterion)["loss"] is None) == (not tripled)
    criterion.bbox_loss.tripled = True
    assert_as_stock(criterion)
    assert_runs_as_written(criterion)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.elements = max(self.elements, result.numel() if torch.is_tensor(result) else 0)
        return result


@pytest.mark.both_versions
@pytest.mark.parametrize("owners", [(losses,), (losses, tal)], ids=["the loss's", "the assigner's too"])
@pytest.mark.parametrize("task", ["detect", "obb"])
def test_an_iou_of_ones_own_builds_nothing_of_boxes_times_anchors(task, owners, device, monkeypatch):
    for owner in owners:
        monkeypatch.setattr(owner, "bbox_iou", _diou)
        monkeypatch.setattr(owner, "probiou", lambda *boxes, **_: metrics.probiou(*boxes) ** 2)
    criterion, boxes = swapped(TASKS[task][0](model_of(device=device))), 100
    preds, batch = levels(device=device, task=task), labels(task, (boxes, 1), device)
    assert_as_stock(criterion, preds, batch)
    with Largest() as largest:
        criterion(preds.as_stock(), batch)
    assert kernel_calls("task_aligned_assign") and largest.elements < boxes * HEAD.anchors
    assert [part for part, verdict in notes_of(criterion).items() if verdict] == [DECODE, ASSIGNER]


def test_an_iou_of_the_assigners_own_gets_stocks_pairs_once_a_step(device):
    class Recording(tal.TaskAlignedAssigner):
        def iou_calculation(self, labelled, predicted):
            self.calls.append((labelled, predicted, torch.tensor(self.bs)))
            return super().iou_calculation(labelled, predicted).sqrt()

    ours, stock = Detection(model_of(device=device)), Detection(model_of(device=device))
    for criterion in (ours, stock):
        criterion.assigner.__class__, criterion.assigner.calls = Recording, []
    assert_as_stock(swapped(ours), levels(device=device), labels(device=device), stock=stock)
    assert_same(ours.assigner.calls, stock.assigner.calls)
    assert kernel_calls("task_aligned_assign") and len(ours.assigner.calls) == 1


def test_the_assigner_of_any_criterion_is_swapped(twins):
    class Own:
        def __init__(self):
            self.matcher = tal.TaskAlignedAssigner(num_classes=8)

    criterion, boxes = swapped(Own()), torch.tensor([[[2.0, 3, 30, 40]]])
    inputs = torch.rand(1, 20, 8), boxes + torch.rand(1, 20, 4), 40 * torch.rand(20, 2), boxes[..., :1], boxes
    with EarliestTies():
        torch.testing.assert_close(*(one.matcher(*inputs, torch.ones(1, 1, 1)) for one in (criterion, Own())))
    assert fused_calls("task_aligned_assign") == 1 and criterion.matcher.n_max_boxes == 1
    criteria.restore_criterion(criterion)
    assert type(criterion.matcher) is tal.TaskAlignedAssigner


@pytest.mark.parametrize("pair", [False, pytest.param(True, marks=by_name)], ids=["a gain", "a branch's weight"])
def test_a_graph_of_ones_own_follows_the_criterion_inside_it(pair, place, counts):
    criterion = swapped((losses.E2ELoss if pair else Detection)(model_of(device=place)))
    scale, logits, batch = nn.Linear(1, 1, device=place), levels(device=place), labels(device=place)
    for part in logits.branches[0]:
        part[:] = [level.detach() for level in part]
    preds = {"one2many": logits, "one2one": logits} if pair else logits

    def loss_of(batch):
        return criterion(preds, batch)[0].sum() * scale.weight.sum()

    step = CapturedStep(loss_of, scale)
    for value in (1.0, 1.0, 1.0, 1.0, 5.0):
        setattr(*((criterion, "o2m") if pair else (criterion.hyp, "box")), value)
        (loss := step(batch)).backward()
        assert_same(loss, loss_of(batch))
    assert counts["replays"]
