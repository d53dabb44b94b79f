"""Rows for `ops.match_detections`, `ops.match_keypoints` and `ops.match_masks`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from yolo11_fast.ops.match_detections import match_detections, match_keypoints, match_masks
from yolo11_fast.ops.packed_masks import masks_from_prototypes, pack_masks
from yolo11_fast.reference import match_detections as reference
from yolo11_fast.reference.packed_masks import inside_boxes
from yolo11_fast.verify.case import Case, Inputs
from yolo11_fast.verify.cases.non_max_suppression import FP16, FP32, twin_of
from yolo11_fast.verify.cases.packed_masks import on_a_grid
from yolo11_fast.verify.predictions import keypoints_of, labels_and_detections, masks_of, turned

IMAGE_SIZE = (640, 640)


@dataclass(frozen=True)
class Scene:
    """Makes the inputs of one call. `labels` and `detections` are those of one image."""

    images: int
    labels: int
    detections: int
    kind: Literal["boxes", "rotated", "keypoints", "masks"] = "boxes"
    thresholds: int = 10
    fall_back: bool = True
    room: float = 200
    mask_size: tuple[int, int] = (160, 160)

    def __call__(self, dtype: torch.dtype, device: torch.device) -> Inputs:
        labels, detections, stems = labels_and_detections(
            self.images, self.labels, self.detections, device, room=self.room
        )
        own: Inputs = {}
        if self.kind == "rotated":
            (labels, detections), own = turned(labels, detections, stems), {"rotated": True}
        elif self.kind == "keypoints":
            truth, found = keypoints_of(labels, stems, 17)
            own = {"keypoints": found, "label_keypoints": truth, "sigmas": 0.025 + 0.08 * torch.rand(17, device=device)}
        elif self.kind == "masks":
            prototypes, coefficients, masks = masks_of(labels, stems, self.images, self.mask_size, IMAGE_SIZE)
            prototypes = on_a_grid(prototypes).to(dtype, memory_format=torch.channels_last)
            own = {"coefficients": on_a_grid(coefficients), "prototypes": prototypes, "label_masks": masks.float()}
        return own | {
            "detections": detections,
            "labels": labels,
            "iou_thresholds": torch.linspace(0.5, 0.95, self.thresholds, device=device),
            "images": self.images,
            "fall_back": self.fall_back,
        }

    def least_bytes(self, itemsize: int) -> tuple[int, int]:
        rows = self.labels + self.detections
        masks = (32 * itemsize + 4 * self.labels) * self.mask_size[0] * self.mask_size[1] + 128 * self.detections
        extras = {"keypoints": 17 * 12 * rows, "masks": masks}.get(self.kind, 0)
        return self.images * (24 * rows + self.thresholds * self.detections + extras), 0


def _from_prototypes(coefficients: Tensor, prototypes: Tensor, label_masks: Tensor, **arguments: Any) -> Tensor:
    """All that a segmentation validator does between NMS and its statistics."""
    masks = masks_from_prototypes(arguments["detections"], coefficients, prototypes, IMAGE_SIZE)
    return match_masks(masks=masks, label_masks=pack_masks(label_masks), **arguments)


def _with_dense_masks(
    detections: Tensor,
    labels: Tensor,
    iou_thresholds: Tensor,
    images: int,
    coefficients: Tensor,
    prototypes: Tensor,
    label_masks: Tensor,
    fall_back: bool,
) -> Tensor:
    """The same with a float for each pixel of each detection, image by image, as Ultralytics has it."""
    correct = []
    parts = (part.chunk(images) for part in (detections, coefficients, prototypes, labels, label_masks))
    for own, weights, maps, theirs, their_masks in zip(*parts, strict=True):
        logits = (weights @ maps[0].float().flatten(1)).unflatten(1, maps.shape[2:])
        masks = (logits > 0) & inside_boxes(own[:, 2:], maps.shape[2:], IMAGE_SIZE)
        alike = reference.mask_iou(masks.flatten(1).float(), their_masks.flatten(1))
        correct.append(reference.match_image(alike, own[:, 1, None] == theirs[:, 1], iou_thresholds, fall_back))
    return torch.cat(correct)


def _row(name: str, tag: Literal["tiny", "edge", "model"], scene: Scene, **options: Any) -> Case:
    fused: Callable[..., Tensor] = match_detections
    op, options = "match_detections", {"dtypes": FP32, "launches": (3, 0)} | options
    if scene.kind == "keypoints":
        op, fused = "match_keypoints", match_keypoints
    elif scene.kind == "masks":
        op, fused = "match_masks", _from_prototypes
        options |= {"dtypes": FP16, "launches": (5, 0), "peers": {"stock": _with_dense_masks}}
    flops = (14 * scene.images * scene.labels * scene.detections, 0)
    twin = partial(twin_of, fused)
    return Case(op, name, tag, scene, fused, twin, least_bytes=scene.least_bytes, flops=flops, discrete=True, **options)


CASES = [
    _row("duplicates", "tiny", Scene(2, 4, 10)),
    _row("several-tiles", "edge", Scene(1, 70, 70, room=60)),
    _row("no-falling-back", "edge", Scene(2, 40, 50, room=60, fall_back=False)),
    _row("one-of-each", "edge", Scene(1, 1, 1, thresholds=1)),
    _row("rotated", "edge", Scene(2, 20, 30, "rotated")),
    _row("b32", "model", Scene(32, 7, 300), compiled=True),
    _row("b1", "model", Scene(1, 7, 300)),
    # Here a detection overlaps a hundred labels, and many try one after another.
    _row("b3-2000-labels", "model", Scene(3, 2000, 2000)),
    _row("b32-crowds", "model", Scene(32, 500, 300, room=2000)),
    _row("b32-rotated", "model", Scene(32, 100, 300, "rotated", room=800), compiled=True),
    _row("crowd", "tiny", Scene(2, 18, 20, "keypoints")),
    _row("b32", "model", Scene(32, 4, 300, "keypoints"), compiled=True),
    _row("crowd", "tiny", Scene(2, 10, 20, "masks", room=60, mask_size=(30, 40))),
    _row("b32", "model", Scene(32, 7, 300, "masks", room=400), compiled=True),
    _row("b2-1000-labels", "model", Scene(2, 1000, 300, "masks", room=400)),
    _row("b1", "model", Scene(1, 7, 300, "masks", room=400)),
]
