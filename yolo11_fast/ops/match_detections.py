"""Which detections are true positives, for a whole batch and all thresholds at once."""

import torch
from torch import Tensor

from yolo11_fast.ops import dispatch
from yolo11_fast.ops.checks import as_number, check_count, check_device, check_float, check_shape, check_table
from yolo11_fast.ops.compilable import compilable
from yolo11_fast.reference import match_detections as twin
from yolo11_fast.reference.packed_masks import WORD_BITS, PackedMasks
from yolo11_fast.reference.probiou import covariance

if dispatch.HAS_TRITON:
    from yolo11_kernels import match_detections as kernels

    _launch = compilable(
        "match_detections",
        fake=lambda detections, labels, thresholds, *_: detections.new_empty(
            detections.shape[0], thresholds.shape[0], dtype=torch.bool
        ),
    )(kernels.match_detections)


def match_detections(
    detections: Tensor,
    labels: Tensor,
    iou_thresholds: Tensor,
    images: int,
    *,
    rotated: bool = False,
    fall_back: bool = True,
) -> Tensor:
    """Return (detections, thresholds) flags, true where a detection is matched to a label.

    `detections` and `labels` are rows of image, class, x1, y1, x2, y2. If `rotated`, they are rows of image, class, x,
    y, width, height, angle, and the IoU is ProbIoU. Rows whose image is not in `range(images)` are padding.

    At each threshold, each detection in the order given takes the free label of its image and class that it overlaps
    most, the earliest on a tie, if that IoU is above zero and reaches the threshold. Without `fall_back`, it tries only
    the label that it overlaps most, the latest on a tie, and stays unmatched if that one is taken.
    """
    images = _check(detections, labels, iou_thresholds, images, 7 if rotated else 6)
    kind = "gaussians" if rotated else "boxes"
    return _match("match_detections", detections, labels, iou_thresholds, images, kind, [], fall_back)


def match_keypoints(
    detections: Tensor,
    labels: Tensor,
    iou_thresholds: Tensor,
    images: int,
    keypoints: Tensor,
    label_keypoints: Tensor,
    sigmas: Tensor,
    *,
    fall_back: bool = True,
) -> Tensor:
    """`match_detections` by keypoint similarity, whose scale is the area of the label's box.

    `keypoints` is (detections, K, 2 or 3), and `label_keypoints` (labels, K, 3) with a visibility of 0 for those that
    do not count. Both are in the units of the boxes. `sigmas` is (K,).
    """
    images = _check(detections, labels, iou_thresholds, images, 6)
    check_float("keypoints", keypoints, "detections, keypoints, 2 or 3")
    count, values = keypoints.shape[1:]
    for name, tensor, shape in (
        ("keypoints", keypoints, (detections.shape[0], count, 2 if values == 2 else 3)),
        ("label_keypoints", label_keypoints, (labels.shape[0], count, 3)),
        ("sigmas", sigmas, (count,)),
    ):
        check_float(name, tensor)
        check_shape(name, tensor, shape)
        check_device(name, tensor, detections.device)
    extras = [keypoints, label_keypoints, sigmas]
    return _match("match_keypoints", detections, labels, iou_thresholds, images, "keypoints", extras, fall_back)


def match_masks(
    detections: Tensor,
    labels: Tensor,
    iou_thresholds: Tensor,
    images: int,
    masks: PackedMasks,
    label_masks: PackedMasks,
    *,
    fall_back: bool = True,
) -> Tensor:
    """`match_detections` by the IoU of masks, one for each row of the two tables. Their boxes are not used."""
    images = _check(detections, labels, iou_thresholds, images, 6)
    for name, packed, table in (("masks", masks, detections), ("label_masks", label_masks, labels)):
        if not isinstance(packed, PackedMasks):
            raise TypeError(f"{name}: expected PackedMasks, such as pack_masks(dense), got {type(packed).__name__}")
        if (packed.height, packed.width) != (masks.height, masks.width):
            sizes = f"{masks.height}×{masks.width} like the detections', got {packed.height}×{packed.width}"
            raise ValueError(f"{name}: expected masks of {sizes}")
        if packed.bits.dtype != torch.int32:
            raise TypeError(f"{name}.bits: expected torch.int32, got {packed.bits.dtype}")
        check_shape(f"{name}.bits", packed.bits, (table.shape[0], -(-masks.height * masks.width // WORD_BITS)))
        check_device(f"{name}.bits", packed.bits, detections.device)
    extras = [masks.bits, label_masks.bits]
    return _match("match_masks", detections, labels, iou_thresholds, images, "masks", extras, fall_back)


def _check(detections: Tensor, labels: Tensor, iou_thresholds: Tensor, images: int, columns: int) -> int:
    check_table("detections", detections, columns)
    check_table("labels", labels, columns)
    check_float("iou_thresholds", iou_thresholds, "thresholds")
    check_device("labels", labels, detections.device)
    check_device("iou_thresholds", iou_thresholds, detections.device)
    images = as_number(images)
    check_count("images", images, least=0)
    return images


def _as_gaussians(table: Tensor) -> Tensor:
    return torch.column_stack((table[:, :4], *covariance(*table[:, 4:].unbind(1))))


def _match(
    op: str,
    detections: Tensor,
    labels: Tensor,
    thresholds: Tensor,
    images: int,
    kind: str,
    extras: list[Tensor],
    fall_back: bool,
) -> Tensor:
    def too_large() -> str | None:
        if thresholds.shape[0] > kernels.MAX_THRESHOLDS:
            return f"there are more than {kernels.MAX_THRESHOLDS} thresholds"
        rows = max(detections.shape[0], labels.shape[0])
        return f"there are more than {kernels.MAX_ROWS} rows" if rows > kernels.MAX_ROWS else None

    dtype = torch.promote_types(detections.dtype, torch.float32)
    detections, labels, thresholds, *extras = (
        (tensor.detach().to(dtype) if tensor.is_floating_point() else tensor).contiguous()
        for tensor in (detections, labels, thresholds, *extras)
    )
    if kind == "gaussians":
        detections, labels = _as_gaussians(detections), _as_gaussians(labels)
    match = _launch if dispatch.takes_kernel(op, detections, too_large) else twin.match_detections
    return match(detections, labels, thresholds, images, kind, extras, bool(fall_back))
