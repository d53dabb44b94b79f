"""Criteria of every task without a network, their inputs, and their comparison with stock."""

import torch
from torch.utils._pytree import tree_leaves
from ultralytics.utils import loss as losses

from tests.support import assert_same, random_batch
from yolo11_fast.integration import criterion as criteria
from yolo11_fast.integration.criterion.assigner import EarliestTies
from yolo11_fast.integration.criterion.examples import bare_model
from yolo11_fast.integration.modules.logits import ByLevel, as_stock_output
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import as_stock
from yolo11_fast.ops import dispatch
from yolo11_fast.reference.head import Logits
from yolo11_fast.verify.head_logits import Head

Detection = losses.v8DetectionLoss
BY_NAME = hasattr(Detection, "parse_output")
HEAD = Head(2, (64, 64), 8, strides=(8, 16))
TASKS = {
    "detect": (Detection, "detection_loss"),
    "segment": (losses.v8SegmentationLoss, "mask_loss"),
    "pose": (losses.v8PoseLoss, "keypoint_loss"),
    "obb": (losses.v8OBBLoss, "oriented_loss"),
}


def model_of(head=HEAD, device="cpu"):
    return bare_model(head.strides, head.classes, head.reg_max, device)


def swapped(criterion, **plan):
    return criteria.accelerate_criterion(criterion, Plan(**plan))


def levels(head=HEAD, device="cpu", dtype=torch.float32, task="detect"):
    boxes, scores = head.logits(dtype, device)
    third = {"segment": ("mask_coefficient", 4), "pose": ("kpts", 6), "obb": ("angle", 1)}.get(task)
    extras = {third[0]: head.outputs(third[1], dtype, device)} if third else {}
    extras |= {"proto": head.prototypes(4, dtype, device)} if task == "segment" else {}
    return ByLevel([Logits(boxes, scores)], extras, [level.detach() for level in boxes], BY_NAME)


def labels(task="detect", counts=(2, 3), device="cpu", overlap=True, head=HEAD):
    batch = random_batch(counts, head.size, head.classes)
    batch["cls"][:1] = head.classes - 1
    if task == "obb":
        batch["bboxes"] = torch.cat((batch["bboxes"], torch.rand(sum(counts), 1)), 1)
        batch["resized_shape"] = (head.size,) * len(counts)
    if task == "pose":
        batch["keypoints"] = torch.cat((torch.rand(sum(counts), 2, 2), torch.randint(3, (sum(counts), 2, 1))), 2)
    if task == "segment":
        batch["masks"] = torch.randint(4 if overlap else 2, (len(counts) if overlap else sum(counts), 16, 16)).byte()
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}


def outcome(criterion, preds, batch, joined=True):
    """The loss, its items and the gradients, from `ByLevel` logits or a dict of them."""
    branches = preds if isinstance(preds, dict) else {"": preds}
    leaves = tree_leaves([(branch.branches, branch.extras) for branch in branches.values()])
    given = {name: as_stock_output(branch) if joined else branch for name, branch in branches.items()}
    loss, items = criterion(given.get("", given), batch)
    return loss, items, torch.autograd.grad(loss.sum(), leaves, materialize_grads=True)


def assert_as_stock(criterion, preds=None, batch=None, joined=True, stock=None):
    """Returns the loss. `stock` is another criterion to compare with, for one that keeps state."""
    preds, batch = preds or levels(), batch or labels()
    with as_stock(), EarliestTies():
        expected = outcome(stock or criterion, preds, batch)
    with EarliestTies():
        ours = outcome(criterion, preds, batch, joined)
    assert_same(ours, expected)
    return ours[0].detach()


def fused_calls(op="detection_loss"):
    return dispatch.calls[op, dispatch.ASKED_FOR_TWIN]
