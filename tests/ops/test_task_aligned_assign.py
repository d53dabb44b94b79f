import copy

import pytest
import torch

from tests.launches import watch
from tests.ops.losses import ROTATED, UPRIGHT, against_stock
from tests.support import assert_same, kernel_calls
from yolo11_fast import nn, ops
from yolo11_fast.ops import AssignerSettings, dispatch
from yolo11_fast.verify.cases.task_aligned_assign import assigner_inputs
from yolo11_fast.verify.head_logits import Head
from yolo11_fast.verify.loss_rows import SMALL
from yolo11_fast.verify.stock_losses import stock_assign

pytestmark = pytest.mark.usefixtures("strict")
both = pytest.mark.parametrize("mode", [dispatch.strict, dispatch.twins], ids=["kernel", "twin"])
both_kinds = pytest.mark.parametrize("rotated", [False, True], ids=["upright", "rotated"])
HEAD = Head(3, (128, 160), 20)


def assert_equals_stock(inputs, rotated, **changes):
    settings = AssignerSettings(min_side=(ROTATED if rotated else UPRIGHT).min_side, **changes)
    theirs = stock_assign(*inputs.values(), settings=settings)  # First, as some releases widen `gt_bboxes` in place.
    ours = ops.task_aligned_assign(**inputs, settings=settings)
    assert [(result.dtype, result.shape) for result in ours] == [(result.dtype, result.shape) for result in theirs]
    assert_same(ours.target_scores, theirs[2])
    assert all(torch.equal(ours[index], theirs[index]) for index in (0, 1, 3, 4))
    assert kernel_calls("task_aligned_assign")


@against_stock
@both_kinds
@pytest.mark.parametrize("counts", [(5, 0, 9), (2, 1000, 0)])
def test_equals_stock(rotated, counts, device):
    assert_equals_stock(assigner_inputs(HEAD, counts, rotated, torch.float32, device), rotated)


@against_stock
@both_kinds
def test_points_in_no_grid_and_other_settings_equal_stock(rotated, device):
    inputs, order = assigner_inputs(HEAD, (5, 0, 9), rotated, torch.float32, device), torch.randperm(420).to(device)
    inputs["pd_scores"], inputs["pd_bboxes"] = inputs["pd_scores"][:, order], inputs["pd_bboxes"][:, order]
    inputs["anc_points"] = inputs["anc_points"][order] + torch.rand(420, 2, device=device)
    inputs["mask_gt"][0, 1] = 0
    assert_equals_stock(inputs, rotated, top_k=13, alpha=1.0, beta=2.0, eps=1e-3)


@against_stock
def test_no_rows_give_stock_results(device):
    inputs = assigner_inputs(SMALL, 0, False, torch.float32, device)
    ours, theirs = ops.task_aligned_assign(**inputs), stock_assign(*inputs.values(), settings=AssignerSettings())
    assert all(torch.equal(own.float(), other.float()) for own, other in zip(ours, theirs, strict=True))


def test_it_assigns_as_the_loss_does_whatever_the_dtypes_of_the_labels(device):
    inputs = assigner_inputs(SMALL, (4, 2), False, torch.float32, device)
    torch.manual_seed(0)
    loss = ops.detection_loss(*SMALL.logits(torch.float32, device), SMALL.strides, SMALL.labels((4, 2), device))
    inputs |= {"gt_labels": inputs["gt_labels"].long(), "mask_gt": inputs["mask_gt"].bool()}
    result = ops.task_aligned_assign(**inputs | {"pd_scores": inputs["pd_scores"].requires_grad_()})
    assert torch.equal(result.fg_mask, loss.assigned >= 0) and not result.target_scores.requires_grad
    assert_same(result.target_scores.sum(2), loss.weights)


@both
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [("gt_labels", 20, "class index"), ("gt_labels", -1, "class index"), ("gt_bboxes", torch.inf, "not finite")],
)
def test_a_bad_label_poisons_the_scores_and_is_named_unless_it_is_masked(mode, name, value, cause, device):
    inputs, assigner = assigner_inputs(SMALL, (4, 2), False, torch.float32, device), nn.TaskAlignedAssigner()
    with mode(), watch():
        inputs[name][1, 3] = value
        assert assigner(**inputs).target_scores.isfinite().all()
        copy.deepcopy(assigner).check_labels()
        inputs[name][1, 1] = value
        assert assigner(**inputs).target_scores.isnan().all()
    with pytest.raises(ValueError, match=cause):
        assigner.check_labels()


@pytest.mark.gpu
def test_memory_does_not_grow_with_boxes_times_anchors(device):
    def extra_bytes(count):
        inputs = assigner_inputs(HEAD, count, False, torch.float32, device)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        ops.task_aligned_assign(**inputs)
        return torch.cuda.max_memory_allocated() - before

    assert extra_bytes(110) - extra_bytes(10) < 300 * 160  # One byte for each pair would be 420 a box.


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pd_bboxes": torch.zeros(2, 126, 6)}, "pd_bboxes: expected 4 values for each box, or 5 for a rotated one"),
        ({"pd_bboxes": torch.zeros(2, 126, 5)}, r"gt_bboxes: expected shape \(2, 1, 5\), got \(2, 1, 4\)"),
        ({"anc_points": torch.zeros(2, 126)}, r"anc_points: expected shape \(126, 2\)"),
        ({"mask_gt": torch.zeros(2, 1)}, r"mask_gt: expected shape \(2, 1, 1\)"),
        ({"settings": AssignerSettings(min_side=(8, -1))}, "settings.min_side: expected a finite number"),
        ({"settings": AssignerSettings(min_side=None)}, "settings.min_side: expected a finite number"),
        ({"settings": UPRIGHT}, "settings: expected AssignerSettings, got LossSettings"),
    ],
)
def test_bad_input_is_named(changes, message):
    inputs = assigner_inputs(SMALL, 1, False, torch.float32, "cpu")
    with pytest.raises((TypeError, ValueError), match=message):
        ops.task_aligned_assign(**inputs | changes)


@both
@pytest.mark.parametrize(
    "result", [lambda sizes: -sizes, lambda sizes: sizes * torch.nan, lambda sizes: sizes[:, None]]
)
def test_an_overlap_that_cannot_be_ranked_is_refused(result, mode, device):
    inputs = assigner_inputs(SMALL, (4, 2), False, torch.float32, device)
    with mode(), pytest.raises(ValueError, match="overlap: expected it to return"):
        nn.TaskAlignedAssigner(overlap=lambda labelled, _: result(labelled[:, 2]))(**inputs)


@both
def test_an_overlap_of_ones_own_may_get_no_pairs(mode, device):
    inputs = assigner_inputs(SMALL, (4, 2), False, torch.float32, device)
    with mode():
        result = ops.task_aligned_assign(
            **inputs | {"mask_gt": 0 * inputs["mask_gt"]}, overlap=lambda boxes, _: boxes[:, 0]
        )
    assert not result.fg_mask.any() and not result.target_scores.any()
