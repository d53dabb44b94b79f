"""What the losses' rows in the table of cases share."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any, Literal

import torch
from torch import Tensor

from yolo11_fast.reference.detection_loss import label_corners
from yolo11_fast.reference.detection_loss.arguments import Labels
from yolo11_fast.reference.dfl_decode import anchor_grid, dfl_decode
from yolo11_fast.verify.case import Case, Inputs, widened
from yolo11_fast.verify.head_logits import Head

Tag = Literal["tiny", "edge", "model"]
FP32, FP16 = (torch.float32,), (torch.float16,)
# Small rows keep to this head where they can, so that they share the compiled kernels of the detection terms.
SMALL = Head(2, (64, 96), classes=20)


def make_labels(
    head: Head, counts: int | Sequence[int], device: torch.device, *, filling: bool, rotated: bool
) -> Labels:
    """With `filling`, the first label's box is as large as its image."""
    labels = head.labels([counts] * head.batch if isinstance(counts, int) else counts, device, rotated)
    if filling:
        labels.boxes[0, :4] = torch.tensor([0.5, 0.5, 0.99, 0.99])
    return labels


def disputed_rows(case: Case, exact: Tensor, others: Tensor) -> Tensor:
    """The labels of the anchors that any of `others` assigns otherwise than `exact` does. There must be few."""
    disputed = (others != exact).any(0)
    if (count := int(disputed.sum())) > 4 + (exact >= 0).sum() / 1000:
        raise AssertionError(f"{case.id}: {count} anchors are assigned differently, too many for close calls")
    rows = torch.cat((exact[disputed], others[:, disputed].flatten()))
    return rows[rows >= 0]


def _without_close_calls(case: Case, head: Head, inputs: Inputs) -> Inputs:
    """Turn into padding the labels whose result hangs on a rounding. Among thousands, a few always do.

    They have two anchors nearly tied, or a predicted side right next to their own, where CIoU has a kink.
    """
    labels, exact_inputs = inputs["labels"], widened(inputs)
    images, exact_labels = labels.images.clone(), exact_inputs["labels"]
    predicted = dfl_decode(exact_inputs["box_logits"], head.strides, box_format="xyxy")
    corners = label_corners(exact_labels.boxes, *head.size[::-1])
    scales = anchor_grid(head.shapes, head.strides, predicted)[1]
    for _ in range(8):
        exact = case.twin(**exact_inputs | {"labels": exact_labels._replace(images=images)}).assigned
        others = [
            run(**inputs | {"labels": labels._replace(images=images)}).assigned for run in (case.fused, case.twin)
        ]
        kinked = (exact >= 0) & ((corners[exact].transpose(1, 2) - predicted).abs() < 1e-4 * scales).any(1)
        rows = torch.cat((disputed_rows(case, exact, torch.stack(others)), exact[kinked]))
        if not len(rows):
            break
        images[rows] = -1
    return {"labels": labels._replace(images=images)}


def loss_row(
    op: str,
    name: str,
    tag: Tag,
    head: Head,
    counts: int | Sequence[int],
    calls: tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any]],
    more_inputs: Callable[[Labels, torch.dtype, torch.device], Inputs],
    *,
    filling: bool = False,
    more_elements: tuple[int, int] = (0, 0),
    **options: Any,
) -> Case:
    """`calls` are the op, its twin and stock. Each takes `box_logits`, `class_logits`, `labels` and `more_inputs`.

    `more_elements` are those that the forward and the backward pass must move besides the detection loss's.
    """

    def make(dtype: torch.dtype, device: torch.device) -> Inputs:
        box_logits, class_logits = head.logits(dtype, device)
        labels = make_labels(head, counts, device, filling=filling, rotated=op == "oriented_loss")
        return {"box_logits": box_logits, "class_logits": class_logits, "labels": labels} | more_inputs(
            labels, dtype, device
        )

    logits = head.anchors * (4 * head.reg_max + head.classes)
    forward, backward = logits + more_elements[0], logits + head.anchors * head.classes + more_elements[1]
    case: Case = Case(
        op,
        name,
        tag,
        make,
        *calls[:2],
        least_bytes=lambda size: (forward * size, backward * size),
        flops=(12 * logits, 6 * logits),
        peers={"stock": calls[2]} if tag == "model" and find_spec("ultralytics") else {},
        discrete=tag != "edge",
        settle=None if tag == "edge" else lambda inputs: _without_close_calls(case, head, inputs),
        **options,
    )
    return case


def stock(*arguments: Any, **options: Any) -> Tensor:
    from yolo11_fast.verify.stock_losses import stock_loss  # It needs Ultralytics.

    return stock_loss(*arguments, **options)[0]
