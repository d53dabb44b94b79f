"""Rows for `ops.task_aligned_assign`. Scores have the row's dtype and boxes are in fp32, as under autocast."""

from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from yolo11_fast.ops import AssignerSettings, Assignment, task_aligned_assign
from yolo11_fast.reference import task_aligned_assign as reference
from yolo11_fast.reference.detection_loss import label_corners
from yolo11_fast.reference.dfl_decode import anchor_grid, dfl_decode
from yolo11_fast.reference.task_aligned_assign import YOLO11_ASSIGNER, Overlap
from yolo11_fast.verify.case import Case, Inputs, widened
from yolo11_fast.verify.head_logits import Head
from yolo11_fast.verify.loss_rows import FP16, FP32, SMALL, Tag, disputed_rows, make_labels


@torch.no_grad()
def assigner_inputs(
    head: Head, counts: int | Sequence[int], rotated: bool, dtype: torch.dtype, device: torch.device
) -> Inputs:
    """As Ultralytics' criterion passes them: the labels' classes and boxes are views of one padded tensor."""
    box_logits, class_logits = head.logits(torch.float32, device)
    decoded = dfl_decode(box_logits, head.strides, class_logits, box_format="xywh" if rotated else "xyxy").mT
    centres, scales = anchor_grid(head.shapes, head.strides, decoded)
    labels, (height, width) = make_labels(head, counts, device, filling=False, rotated=rotated), head.size
    if rotated:
        predicted = torch.cat((decoded[..., :4], torch.randn_like(decoded[..., :1])), 2)
        boxes = labels.boxes * labels.boxes.new_tensor((width, height, width, height, 1))
    else:
        predicted, boxes = decoded[..., :4].contiguous(), label_corners(labels.boxes, width, height)
    rows = torch.cat((labels.classes[:, None], boxes), 1)
    padded = pad_sequence([rows[labels.images == image] for image in range(head.batch)], batch_first=True)
    return {
        "pd_scores": decoded[..., 4:].to(dtype).contiguous(),
        "pd_bboxes": predicted,
        "anc_points": (centres * scales).T.contiguous(),
        "gt_labels": padded[..., :1],
        "gt_bboxes": padded[..., 1:],
        "mask_gt": padded[..., 1:].sum(2, keepdim=True).gt_(0),
    }


def _without_close_calls(case: Case, inputs: Inputs) -> Inputs:
    """Mask the labels for which two anchors are so nearly tied that a rounding decides."""
    mask, exact_inputs = inputs["mask_gt"].clone(), widened(inputs)
    first_rows = torch.arange(len(mask), device=mask.device)[:, None] * mask.shape[1]

    def assigned(run: Any, arguments: Inputs) -> Tensor:
        result = run(**arguments | {"mask_gt": mask})
        return (result.target_gt_idx + first_rows).where(result.fg_mask, -1)

    for _ in range(8):
        others = torch.stack([assigned(run, inputs) for run in (case.fused, case.twin)])
        if not len(rows := disputed_rows(case, assigned(case.twin, exact_inputs), others)):
            break
        mask.view(-1)[rows] = 0
    return {"mask_gt": mask}


def _row(
    name: str,
    tag: Tag,
    head: Head,
    counts: int | Sequence[int],
    settings: AssignerSettings = YOLO11_ASSIGNER,
    *,
    rotated: bool = False,
    overlap: Overlap | None = None,
    **options: Any,
) -> Case:
    def fused(**inputs: Tensor) -> Assignment:
        return task_aligned_assign(**inputs, settings=settings, overlap=overlap)

    def twin(**inputs: Tensor) -> Assignment:
        return reference.checked_task_aligned_assign(**inputs, settings=settings, overlap=overlap)[0]

    def peer(**inputs: Tensor) -> Any:
        from yolo11_fast.verify.stock_losses import stock_assign  # It needs Ultralytics.

        return stock_assign(*inputs.values(), settings=settings)

    case: Case = Case(
        "task_aligned_assign",
        name,
        tag,
        partial(assigner_inputs, head, counts, rotated),
        fused,
        twin,
        launches=(4 + bool(settings.second_top_k) + 2 * bool(overlap), 0),
        least_bytes=lambda size: (head.anchors * (4 * head.classes + 8 * (4 + rotated) + 17), 0),
        peers={"stock": peer} if tag == "model" and find_spec("ultralytics") else {},
        discrete=tag != "edge",
        settle=None if tag == "edge" else lambda inputs: _without_close_calls(case, inputs),
        **options,
    )
    return case


def _nearness(labelled: Tensor, predicted: Tensor) -> Tensor:
    return (1 - (labelled - predicted).abs().mean(1) / 32).clamp(min=0)


CASES = [
    _row("upright", "tiny", SMALL, (4, 2), dtypes=FP32 + FP16),
    _row("crowded-second-top-2", "edge", Head(3, (96, 96), 20), (1, 0, 24), AssignerSettings(13, 2), dtypes=FP32),
    _row("rotated", "edge", Head(2, (96, 96), 20), (2, 7), rotated=True, dtypes=FP32),
    _row("own-overlap", "edge", Head(3, (192, 160), 20), (1, 0, 24), overlap=_nearness, dtypes=FP32),
    _row("b16-640-14-boxes", "model", Head(16, (640, 640)), 14, dtypes=FP16, compiled=True),
    _row("b16-640-500-boxes", "model", Head(16, (640, 640)), 500, dtypes=FP16),
    _row("b16-1024-100-rotated", "model", Head(16, (1024, 1024), 15), 100, rotated=True, dtypes=FP16),
    _row("b4-640-uneven", "model", Head(4, (640, 640)), (1, 0, 2000, 3), dtypes=FP16),
]
