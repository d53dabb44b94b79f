"""What the tests of the losses share: labels by hand, and the settings that give the installed Ultralytics' result."""

import inspect

import pytest
import torch
from ultralytics.utils import loss, ops, tal

from tests.support import assert_same
from yolo11_fast.ops import Labels, LossSettings, MaskSettings, OrientedSettings
from yolo11_fast.reference.dfl_decode import joined


def _mentions(code, text):
    return text in inspect.getsource(code)


def _min_side(assigner):
    """For the strides 8, 16 and 32."""
    inside_test = assigner.select_candidates_in_gts
    return (8, 16) if _mentions(inside_test, "< self.stride[0]") else 16 if _mentions(inside_test, "stride_val") else 0


UPRIGHT = LossSettings(min_side=_min_side(tal.TaskAlignedAssigner))
ROTATED = LossSettings(min_side=_min_side(tal.RotatedTaskAlignedAssigner))
MASKS = MaskSettings(
    resize="prototypes" if _mentions(loss.v8SegmentationLoss, "interpolate(proto") else "masks",
    rounded_below=50 if _mentions(ops.crop_mask, "n < 50:") else 0,
)
ORIENTED = OrientedSettings(
    angle_gain=float(hasattr(loss.v8OBBLoss, "calculate_angle_loss")),
    from_logits=True,
    variance_floor=getattr(loss.RotatedBboxLoss, "floor", 0),
    crossed_sizes=_mentions(loss.v8OBBLoss, "targets[:, 4] * imgsz[0]"),
    turned_distances=hasattr(tal, "rbox2dist"),
    widens_targets=_mentions(tal.RotatedTaskAlignedAssigner, "gt_bboxes[..., 2:4] = ")
    or _mentions(loss.v8OBBLoss, "wh.masked_fill_"),
)


def against_stock(test):
    """For every release, on CUDA only. On a CPU, stock breaks ties otherwise, and some releases round crops."""
    return pytest.mark.gpu(pytest.mark.both_versions(test))


def labels_of(rows, size, device):
    """From rows of image, class, x1, y1, x2, y2 in pixels. A rotated box is those corners, turned by a last value."""
    rows = torch.tensor(rows, dtype=torch.float32, device=device)
    boxes = torch.cat(((rows[:, 2:4] + rows[:, 4:6]) / 2, rows[:, 4:6] - rows[:, 2:4]), 1)
    return Labels(rows[:, 0], rows[:, 1], torch.cat((boxes / rows.new_tensor(size[::-1] * 2), rows[:, 6:]), 1))


def padded(tensor, order, filler=-1):
    """The rows of `tensor` at `order`, with `filler` where that is −1."""
    return torch.cat((tensor, torch.full_like(tensor[:1], filler)))[order]


def gradients(total, predictions):
    """One tensor for each of `predictions`, which are tensors or lists of levels."""
    parts = [part if isinstance(part, list) else [part] for part in predictions]
    leaves = [leaf for part in parts for leaf in part]
    results = iter(torch.autograd.grad(total, leaves, materialize_grads=True))
    return [joined([next(results) for _ in part]) for part in parts]


def assert_gives_stock_result(result, stock, predictions):
    """Each term and each gradient, to 1e-4. Terms that only one of the two has must be zero."""
    total, terms = stock
    length = max(len(terms), len(result.terms))
    ours, theirs = (torch.nn.functional.pad(each.detach(), (0, length - len(each))) for each in (result.terms, terms))
    result.check_labels()
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)
    assert_same(gradients(result.terms.sum() * len(result.assigned), predictions), gradients(total, predictions))
