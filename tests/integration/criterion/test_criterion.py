import copy
import pickle
import random

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map
from ultralytics.utils import loss as losses
from ultralytics.utils import metrics, tal

from tests.launches import watch
from tests.support import OLDEST, assert_same, causes_of, detection_model, kernel_calls, random_batch
from yolo11_fast.integration import criterion as criteria
from yolo11_fast.integration.criterion import first_batch, forms
from yolo11_fast.integration.criterion.baseline import bare_model
from yolo11_fast.integration.modules.logits import concatenated
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import as_stock
from yolo11_fast.ops import dispatch
from yolo11_fast.verify.graph_safety import forbid_host_sync
from yolo11_fast.verify.head_logits import Head
from yolo11_kernels import detection_loss as kernels

pytestmark = pytest.mark.both_versions
newest = pytest.mark.skipif(OLDEST, reason="Ultralytics 8.3.0 has no such criterion")
HEAD = Head(2, (64, 64), 3, strides=(8, 16))
DECODE = "decode in the loss"
Detection = losses.v8DetectionLoss


@pytest.fixture
def twins():
    with dispatch.twins():
        yield


def model_of(head=HEAD, device="cpu"):
    return bare_model(head.strides, head.classes, head.reg_max, device)


def swapped(criterion, **wanted):
    criteria.accelerate_criterion(criterion, Plan(skip=[name for name in wanted if not wanted[name]]))
    return criterion


def levels(head=HEAD, device="cpu", dtype=torch.float32):
    boxes, scores = head.logits(dtype, device)
    if OLDEST:
        return list(zip(boxes, scores, strict=True))
    return {"boxes": tuple(boxes), "scores": tuple(scores), "feats": [level.detach() for level in boxes]}


def joined(*arguments, **options):
    return concatenated(levels(*arguments, **options))


def outcome(criterion, preds, batch, prepare=lambda preds: preds):
    leaves = [leaf for leaf in tree_leaves(preds) if leaf.requires_grad]
    loss, items = criterion(prepare(preds), batch)
    return loss, items, torch.autograd.grad(loss.sum(), leaves, materialize_grads=True)


def assert_as_stock(criterion, preds=None, batch=None, prepare=concatenated):
    preds, batch = preds or joined(), batch or random_batch()
    with as_stock():
        expected = outcome(criterion, preds, batch, prepare)
    assert_same(outcome(criterion, preds, batch), expected)


def fused_calls(op="detection_loss"):
    return dispatch.calls[op, dispatch.ASKED_FOR_TWIN]


@pytest.mark.parametrize("form", [joined, levels])
def test_kernels_give_stock_results(form, device):
    criterion = swapped(Detection(model_of(device=device)))
    assert criteria.takes_levels(criterion) and criteria.capture_obstacle(criterion) is None
    assert_as_stock(criterion, form(device=device), random_batch((1, 2), device=device))
    assert causes_of(criterion) == {"loss": None}
    assert kernel_calls("detection_loss") == 2  # One is the check of the first batch.


@pytest.mark.virtual_gpu
def test_a_steady_call_is_static_and_at_most_ten_launches(device):
    criterion, traces = swapped(Detection(model_of(device=device))), []
    criterion(levels(device=device), random_batch((1, 0), device=device))
    for counts in ((2, 0), (1, 1)):
        preds, batch = levels(device=device), random_batch(counts, device=device)
        with forbid_host_sync() as trace, watch() as launches:
            loss = criterion(preds, batch)[0]
            torch.autograd.grad(loss, [leaf for leaf in tree_leaves(preds) if leaf.requires_grad], loss.detach())
        traces.append(trace)
    computing = [op for op, _ in trace if op.overloadpacket.__name__ in ("mul", "sum", "bitwise_or_", "cat", "zeros")]
    assert traces[0] == traces[1]
    assert len(launches) + len(computing) <= 10


def test_probing_leaves_random_state_alone_and_swapping_can_be_undone(twins):
    criterion, states = Detection(model_of()), (torch.get_rng_state(), random.getstate())
    names = set(vars(criterion))
    swapped(swapped(criterion))
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    assert_as_stock(criterion)
    assert b"yolo11_fast" not in pickle.dumps(criterion)
    clone = copy.deepcopy(criterion)
    criteria.restore_criterion(criterion)
    assert type(criterion) is Detection and set(vars(criterion)) == names and not causes_of(criterion)
    assert criteria.takes_levels(clone) and not criteria.takes_levels(criterion)
    assert_as_stock(clone, levels())


@pytest.mark.parametrize("criterion", [torch.nn.MSELoss(), lambda preds, batch: 0])
def test_an_unknown_criterion_is_left_alone(criterion):
    swapped(criterion)
    criteria.raise_label_errors(criterion)
    assert "not built like" in causes_of(criterion)["loss"]
    assert criteria.capture_obstacle(criterion) and not criteria.takes_levels(criterion)


def _wrap(patch, owner, name, change):
    stock = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **kwargs: change(stock, *args, **kwargs))


def _diou(first, second, **_):
    return metrics.bbox_iou(first, second, xywh=False, DIoU=True)


def _focal(stock, self, logits, targets):
    return stock(self, logits, targets) * (logits.sigmoid() - targets).abs() ** 0.05


def _picked_overlaps_only(stock, self, picked, overlaps, *rest):
    return stock(*([] if OLDEST else [self]), picked, overlaps * picked, *rest)


def _wider_boxes(stock, self, centres, boxes, *rest):
    tiny = (boxes[..., 2:] - boxes[..., :2]).amax(-1, keepdim=True) < 10
    return stock(*([] if OLDEST else [self]), centres, boxes + tiny * torch.tensor([-14, -14, 14, 14]), *rest)


def _counting(stock, self, *args):
    self.calls = getattr(self, "calls", 0) + 1
    return stock(self, *args)


EDITS = {
    "IoU of the loss": lambda patch: patch.setattr(losses, "bbox_iou", _diou),
    "IoU of the assigner": lambda patch: patch.setattr(tal, "bbox_iou", _diou),
    "class loss": lambda patch: _wrap(patch, torch.nn.BCEWithLogitsLoss, "forward", _focal),
    "contests": lambda patch: _wrap(patch, tal.TaskAlignedAssigner, "select_highest_overlaps", _picked_overlaps_only),
    "tiny boxes": lambda patch: _wrap(patch, tal.TaskAlignedAssigner, "select_candidates_in_gts", _wider_boxes),
    "last bin": lambda patch: _wrap(patch, losses, "bbox2dist", lambda stock, *args: stock(*args).clamp(max=14.5)),
    "only the gradient": lambda patch: _wrap(
        patch,
        losses,
        "bbox_iou",
        lambda stock, *args, **kwargs: (iou := stock(*args, **kwargs)).lerp(iou.detach(), 0.1),
    ),
    "state": lambda patch: _wrap(patch, losses.BboxLoss, "forward", _counting),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_fork_keeps_its_loss_and_gets_the_decode(edit, monkeypatch, twins):
    EDITS[edit](monkeypatch)
    criterion = swapped(Detection(model_of()))
    assert causes_of(criterion)["loss"].startswith("it keeps state" if edit == "state" else "it differs")
    assert causes_of(criterion)[DECODE] is None and not criteria.takes_levels(criterion)
    dispatch.calls.clear()
    assert_as_stock(criterion)
    assert fused_calls("dfl_decode") and not fused_calls()


def test_an_edited_decode_is_kept(twins):
    class Sharper(Detection):
        def bbox_decode(self, anchors, logits):
            return super().bbox_decode(anchors, 1.01 * logits)

    notes = causes_of(criterion := swapped(Sharper(model_of())))
    assert "differs" in notes["loss"] and "differs" in notes[DECODE]
    assert_as_stock(criterion)


@pytest.mark.parametrize("decode", [True, False])
def test_the_loss_can_be_skipped(decode, device):
    criterion = swapped(Detection(model_of(device=device)), loss=False, decode=decode)
    assert_as_stock(criterion, joined(device=device), random_batch(device=device))
    assert bool(kernel_calls("dfl_decode")) == decode and not kernel_calls("detection_loss")


def test_later_settings_are_honoured(twins):
    criterion = swapped(Detection(model_of()))
    changes = [(criterion.hyp, "cls", 2), (criterion.assigner, "topk", 4), (criterion.assigner, "beta", 2)]
    changes += [] if OLDEST else [(criterion, "class_weights", torch.rand(1, 1, 3))]
    keys = {criteria.capture_key(criterion)}
    for change in changes:
        setattr(*change)
        assert_as_stock(criterion)
        assert criteria.capture_obstacle(criterion) is None and causes_of(criterion)["loss"] is None
        keys.add(criteria.capture_key(criterion))
    assert len(keys) == len(changes) + 1 and criteria.capture_key(criterion) in keys


@pytest.mark.parametrize(
    "change",
    [
        lambda criterion, _: criterion.bbox_loss.register_forward_hook(lambda _, __, terms: (2 * terms[0], terms[1])),
        lambda criterion, _: setattr(criterion, "bce", torch.nn.MSELoss(reduction="none")),
        lambda criterion, _: setattr(criterion.bce, "pos_weight", torch.full((3,), 4.0)),
        lambda criterion, _: setattr(criterion.assigner, "iou_calculation", lambda *boxes: _diou(*boxes)[:, 0].relu()),
        lambda criterion, _: setattr(criterion.assigner, "eps", 0.1),
        lambda criterion, _: setattr(criterion.hyp, "box", torch.tensor(3.0)),
        lambda criterion, _: setattr(criterion.bbox_loss, "scale", torch.nn.Parameter(torch.ones(()))),
        lambda _, patch: patch.setattr(losses, "bbox_iou", _diou),
    ],
)
def test_what_is_attached_later_is_never_skipped(change, monkeypatch, twins, caplog):
    criterion = swapped(Detection(model_of()))
    criterion(joined(), random_batch())
    change(criterion, monkeypatch)
    assert_as_stock(criterion, levels())
    assert causes_of(criterion)["loss"] in caplog.text
    assert criteria.capture_obstacle(criterion) and not criteria.takes_levels(criterion)


def test_the_fused_loss_returns_when_a_hook_is_removed(twins):
    criterion = swapped(Detection(model_of()))
    with criterion.assigner.register_forward_hook(lambda *_: None):
        criterion(joined(), random_batch())
        assert causes_of(criterion)["loss"] == "its assigner has a hook"
    criterion(joined(), random_batch())
    assert causes_of(criterion)["loss"] is None


@pytest.mark.parametrize("fault", ["wrong", "unbuildable"])
def test_a_bad_kernel_is_caught_on_the_first_batch(fault, device, monkeypatch, caplog):
    def backward(stock, branch, results, upstream):
        if fault == "unbuildable":
            raise RuntimeError("no compiler")
        stock(branch, results, upstream._replace(gains=(upstream.gains[0] * 1.02, *upstream.gains[1:])))

    _wrap(monkeypatch, kernels, "backward", backward)
    criterion, batch = swapped(Detection(model_of(device=device))), random_batch((1, 0), device=device)
    assert_as_stock(criterion, levels(device=device), batch)
    assert ("no compiler" if fault == "unbuildable" else "disagreed with stock in its gradients") in caplog.text
    assert not criteria.takes_levels(criterion)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_first_batch_may_be_all_ties_and_in_inference_mode(dtype, device):
    with torch.inference_mode():
        criterion = swapped(Detection(model_of(device=device)))
        preds = tree_map(torch.zeros_like, joined(device=device, dtype=dtype))
        batch = random_batch((1, 0), device=device) | {"bboxes": torch.tensor([[0.5, 0.5, 1, 1]], device=device)}
        criterion((None, preds), batch)
    assert causes_of(criterion)["loss"] is None
    assert criterion(joined(device=device, dtype=dtype), batch)[0].requires_grad


@pytest.mark.parametrize("seed", [43, 84, 115])
def test_ties_at_zero_alignment_raise_no_false_alarm(seed, twins):
    torch.manual_seed(seed)  # With these, the CPU's `topk` contests other anchors than we do.
    head = Head(4, (64, 64), 3)
    criterion = swapped(Detection(model_of(head)))
    batch = random_batch((6,) * 4) | {"bboxes": torch.rand(24, 4) * torch.tensor([1, 1, 0.7, 0.7])}
    criterion(tree_map(torch.zeros_like, joined(head)), batch)
    assert causes_of(criterion)["loss"] is None


def test_the_first_batch_check_gives_stock_a_bounded_part(monkeypatch, twins):
    criterion, sizes = swapped(Detection(model_of())), []
    monkeypatch.setattr(first_batch, "MAX_TRIPLES", 4 * 80 * 20)
    _wrap(
        monkeypatch, first_batch, "with_rows", lambda stock, batch, rows: sizes.append(len(rows)) or stock(batch, rows)
    )
    criterion(joined(Head(6, (64, 64), 3, strides=(8, 16))), random_batch((300,) * 6))
    assert sizes == [20] and causes_of(criterion)["loss"] is None


def test_padding_is_ignored_by_both(twins):
    criterion, preds, batch = swapped(Detection(model_of())), joined(), random_batch()
    padded = {name: batch[name][[0, 0, 1, 2, 3, 4, 4]] for name in forms.LABEL_KEYS}
    padded["batch_idx"][[1, 6]] = -1
    assert_same(criterion(preds, padded), Detection(model_of())(preds, batch))
    assert_as_stock(criterion, preds, padded)


@pytest.mark.parametrize("read", [criteria.raise_label_errors, criteria.poll_label_errors, None])
def test_a_bad_label_raises_soon_after(read, device):
    criterion, preds = swapped(Detection(model_of(device=device))), joined(device=device)
    good = random_batch((1, 0), device=device)
    assert criterion(preds, good | {"cls": good["cls"] + 3})[0].isnan().all()
    torch.get_device_module(device).synchronize()
    with pytest.raises(ValueError, match="class index"):
        read(criterion) if read else criterion(preds, good)
    criteria.raise_label_errors(criterion)


def _concatenated_pair(preds):
    return {name: concatenated(branch) for name, branch in preds.items()}


@pytest.mark.parametrize("reg_max", [16, 1])
@pytest.mark.parametrize("name", ["E2EDetectLoss", pytest.param("E2ELoss", marks=newest)])
def test_end_to_end_pairs(name, reg_max, twins):
    head = Head(2, (64, 64), 3, reg_max, (8, 16))
    criterion = swapped(getattr(losses, name)(model_of(head)))
    assert criteria.takes_levels(criterion) and criteria.capture_obstacle(criterion) is None
    assert_as_stock(criterion, {"one2many": levels(head), "one2one": levels(head)}, prepare=_concatenated_pair)
    criterion.one2one.bce.register_forward_hook(lambda *_: None)
    assert_as_stock(criterion, {"one2many": levels(head), "one2one": levels(head)}, prepare=_concatenated_pair)
    assert causes_of(criterion)["loss"] == "its bce has a hook"
    criteria.restore_criterion(criterion)
    assert type(criterion.one2one) is Detection


@newest
def test_branch_weights_reach_a_graph_through_the_same_tensors(twins):
    criterion = swapped(losses.E2ELoss(model_of()))
    key, weights = criteria.capture_key(criterion), criterion.send_weights()
    criterion.update()
    assert weights["o2m"].item() == pytest.approx(criterion.o2m) and criterion.o2m < 0.8
    assert_as_stock(criterion, {"one2many": levels(), "one2one": levels()}, prepare=_concatenated_pair)
    assert criteria.capture_key(criterion) == key and isinstance(criterion.o2o, float)


@pytest.mark.skipif(not OLDEST, reason="six-input forks stay on Ultralytics 8.3")
@pytest.mark.parametrize("agrees", [True, False])
def test_a_six_input_fork_is_swapped_only_if_it_agrees(agrees, twins):
    class SixInputs(Detection):
        def __call__(self, maps, batch):
            loss, items = super().__call__(maps[:2], batch)
            if len(maps) == 2:
                return loss, items
            auxiliary = Detection(model_of())
            auxiliary.hyp, auxiliary.assigner = self.hyp, self.assigner_aux if agrees else self.assigner
            more, more_items = auxiliary(maps[2:], batch)
            return loss + self.aux_loss_ratio * more, items + self.aux_loss_ratio * more_items

    criterion = SixInputs(model_of())
    criterion.assigner_aux, criterion.aux_loss_ratio = Detection(model_of(), 13).assigner, 0.25
    assert (causes_of(swapped(criterion))["loss"] is None) == agrees
    assert_as_stock(criterion, joined() + joined())
    assert_as_stock(criterion, joined())


def _task_inputs(task, model, batch):
    def noise(channels):
        return torch.randn(2, channels, HEAD.anchors // 2, requires_grad=True)

    if task == "OBB":
        batch["bboxes"] = torch.cat((batch["bboxes"], torch.rand(5, 1)), 1)
        return {"angle": noise(1)}
    if task == "Pose":
        model.model[-1].kpt_shape, model.args.pose, model.args.kobj = [2, 3], 12.0, 1.0
        batch["keypoints"] = torch.rand(5, 2, 3)
        return {"kpts": noise(6)}
    batch["masks"] = torch.randint(4, (2, 16, 16))
    return {"mask_coefficient": noise(4), "proto": torch.randn(2, 4, 16, 16, requires_grad=True)}


@pytest.mark.parametrize("task", ["Segmentation", "Pose", "OBB"])
def test_other_tasks_keep_their_own_terms(task, twins):
    model, batch = model_of(), random_batch()
    model.args.overlap_mask, model.args.angle = True, 1.0
    extras, preds = _task_inputs(task, model, batch), joined()
    criterion = swapped(getattr(losses, f"v8{task}Loss")(model))
    dispatch.calls.clear()
    assert_as_stock(criterion, (preds, *extras.values()) if OLDEST else preds | extras, batch)
    shares_the_loss = task != "OBB" and not OLDEST
    assert (causes_of(criterion)["loss"] is None) == shares_the_loss == bool(fused_calls())
    assert fused_calls("dfl_decode") or shares_the_loss
    assert criteria.capture_obstacle(criterion) and not criteria.takes_levels(criterion)


@newest
def test_the_mask_loss_counts_anchors_of_zero_weight(device):
    head = Head(2, (192, 192), 3, strides=(8, 16))
    model, batch = model_of(head, device), random_batch((1, 1), device=device)
    model.args.overlap_mask = True
    batch["bboxes"][0] = torch.tensor([0.12, 0.02, 0.2, 0.03])  # Over the first anchors.
    batch["masks"] = torch.randint(2, (2, 8, 8), device=device)
    preds = joined(head, device)
    preds["boxes"].data[0, ::16] = 50  # Empty boxes. With some overlap, stock's choice among zeros differs on a CPU.
    extras = {"mask_coefficient": (2, 4, head.anchors // 2), "proto": (2, 4, 8, 8)}
    preds |= {name: torch.randn(shape, device=device) for name, shape in extras.items()}
    criterion = swapped(losses.v8SegmentationLoss(model))
    assert_as_stock(criterion, preds, batch)
    assert criterion.get_assigned_targets_and_loss(preds, batch)[0][0][0].nonzero().flatten().tolist() == [*range(5)]
    assert kernel_calls("detection_loss")


def test_passes_through_torch_compile(twins):
    criterion, preds, batch = swapped(Detection(model_of())), joined(), random_batch()
    compiled = torch.compile(lambda preds, batch: criterion(preds, batch), backend="eager")
    dispatch.calls.clear()
    assert_same(outcome(compiled, preds, batch), outcome(Detection(model_of()), preds, batch))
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
