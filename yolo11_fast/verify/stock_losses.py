"""Ultralytics' own losses behind the arguments of ours: the baseline of benchmarks, and the oracle of tests."""

import math
from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from ultralytics.utils import loss as losses
from ultralytics.utils import tal

from yolo11_fast.reference.detection_loss import YOLO11
from yolo11_fast.reference.detection_loss.arguments import AssignerSettings, Labels, LossSettings

CRITERIA = {
    "detection_loss": losses.v8DetectionLoss,
    "mask_loss": losses.v8SegmentationLoss,
    "keypoint_loss": losses.v8PoseLoss,
    "oriented_loss": losses.v8OBBLoss,
}
_OUTPUT_NAMES = {"mask_loss": "mask_coefficient", "keypoint_loss": "kpts", "oriented_loss": "angle"}


def _configure(assigner: Any, settings: AssignerSettings | LossSettings) -> None:
    """All but `min_side`, which stays the installed release's."""
    second_top_k = settings.second_top_k or settings.top_k
    vars(assigner).update(topk=settings.top_k, topk2=second_top_k, alpha=settings.alpha, beta=settings.beta)


@lru_cache(maxsize=1)
def _criterion(op: str, settings: LossSettings, device: torch.device, strides: tuple, *head: Any) -> Any:
    classes, reg_max, keypoint_shape = head
    stride = torch.tensor(strides, dtype=torch.float32, device=device)
    gains = {"box": settings.box_gain, "cls": settings.class_gain, "dfl": settings.dfl_gain}
    model = SimpleNamespace(
        model=[SimpleNamespace(stride=stride, nc=classes, reg_max=reg_max, kpt_shape=list(keypoint_shape))],
        args=SimpleNamespace(**gains, pose=12.0, kobj=1.0, angle=1.0, overlap_mask=True),
        parameters=lambda: iter([stride]),
    )
    criterion = CRITERIA[op](model)
    _configure(criterion.assigner, settings)
    return criterion


def _joined(levels: Sequence[Tensor]) -> Tensor:
    return torch.cat([level.flatten(2) for level in levels], 2)


def stock_loss(
    op: str,
    box_logits: Sequence[Tensor],
    class_logits: Sequence[Tensor],
    strides: Sequence[float],
    labels: Labels,
    settings: LossSettings = YOLO11,
    *,
    outputs: Sequence[Tensor] = (),
    prototypes: Tensor | None = None,
    masks: Tensor | None = None,
    overlap: bool = True,
    keypoints: Tensor | None = None,
    sigmas: Tensor | None = None,
    class_weights: Tensor | None = None,
    pos_weight: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The loss, summed and times the batch size, and its terms. It includes what the head does to its last maps.

    `labels` are in the order of their images and have no padding. `outputs` are the levels of the head's third output,
    angles as logits. The gains of the keypoint and angle terms are the defaults.
    """
    like = box_logits[0]
    keypoint_shape = () if sigmas is None else (len(sigmas), outputs[0].shape[1] // len(sigmas))
    head = class_logits[0].shape[1], like.shape[1] // 4, keypoint_shape
    criterion = _criterion(op, settings, like.device, tuple(strides), *head)
    criterion.bce.weight, criterion.bce.pos_weight, criterion.overlap = class_weights, pos_weight, overlap
    if sigmas is not None:
        criterion.keypoint_loss.sigmas = sigmas
    batch = {"batch_idx": labels.images, "cls": labels.classes, "bboxes": labels.boxes}
    size = [side * strides[0] for side in like.shape[2:]]
    with torch.autocast(like.device.type, like.dtype, enabled=like.element_size() == 2):
        third = [_joined(outputs)] if outputs else []
        third = [(third[0].sigmoid() - 0.25) * math.pi] if op == "oriented_loss" else third
        predictions: Any
        if hasattr(criterion, "parse_output"):
            predictions = {"boxes": _joined(box_logits), "scores": _joined(class_logits), "feats": list(box_logits)}
            predictions |= {"proto": prototypes} | ({_OUTPUT_NAMES[op]: third[0]} if third else {})
        else:
            maps = [torch.cat(pair, 1) for pair in zip(box_logits, class_logits, strict=True)]
            predictions = (maps, *third, *([] if prototypes is None else [prototypes])) if third else maps
        loss, terms = criterion(predictions, batch | {"masks": masks, "keypoints": keypoints, "resized_shape": [size]})
    return loss.sum(), torch.stack(list(terms.values())) if isinstance(terms, dict) else terms


def stock_assign(*arguments: Tensor, settings: AssignerSettings) -> tuple[Tensor, ...]:
    """With the widening that the installed release has for the strides 8, 16 and 32."""
    scores, boxes = arguments[:2]
    kind = tal.RotatedTaskAlignedAssigner if boxes.shape[2] == 5 else tal.TaskAlignedAssigner
    assigner = kind(num_classes=scores.shape[2], eps=settings.eps)
    _configure(assigner, settings)
    with torch.autocast(scores.device.type, scores.dtype, enabled=scores.element_size() == 2):
        return assigner(*arguments)
