"""Rows for `ops.masks_from_prototypes` and `ops.pack_masks`. Those of `match_masks` time them as part of a whole."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from yolo11_fast.ops.packed_masks import masks_from_prototypes, pack_masks
from yolo11_fast.verify.case import Case, Inputs
from yolo11_fast.verify.cases.batch_norm_act import Layout, channels_last, cropped, nchw
from yolo11_fast.verify.cases.non_max_suppression import FP16, FP32, twin_of
from yolo11_fast.verify.predictions import labels_and_detections, masks_of

Tag = Literal["tiny", "edge", "model"]
Size = tuple[int, int]
IMAGE_SIZE = (480, 400)


def on_a_grid(values: Tensor) -> Tensor:
    """Sums of products of sixteenths are exact, so that no pixel hangs on the order of a sum."""
    return values.mul(16).round_().div_(16)


def _row(op: Callable[..., Any], name: str, tag: Tag, make: Callable[..., Inputs], **options: Any) -> Case:
    return Case(op.__name__, name, tag, make, op, partial(twin_of, op), launches=(1, 0), discrete=True, **options)


def _prototypes(images: int, detections: int, size: Size, depth: int, layout: Layout) -> Callable[..., Inputs]:
    def make(dtype: torch.dtype, device: torch.device) -> Inputs:
        labels, found, stems = labels_and_detections(images, 4, detections, device)
        prototypes, coefficients, _ = masks_of(labels, stems, images, size, IMAGE_SIZE, depth)
        found[::7, 0] = -1
        maps = layout(on_a_grid(prototypes).to(dtype))
        return {
            "detections": found,
            "coefficients": on_a_grid(coefficients),
            "prototypes": maps,
            "image_size": IMAGE_SIZE,
        }

    return make


def _maps(images: int, labels: int, own_size: Size, size: Size | None) -> Callable[..., Inputs]:
    def make(dtype: torch.dtype, device: torch.device) -> Inputs:
        coarse = torch.randint(labels + 1, (1, images, 9, 11), device=device).to(dtype)
        owners = torch.randint(-1, images, (images * labels,), device=device).float()
        return {"masks": torch.nn.functional.interpolate(coarse, own_size)[0], "size": size, "images": owners}

    return make


CASES = [
    _row(masks_from_prototypes, "two-images", "tiny", _prototypes(2, 20, (30, 40), 32, channels_last), dtypes=FP16),
    _row(masks_from_prototypes, "nchw-odd-depth", "edge", _prototypes(3, 5, (7, 9), 19, nchw), dtypes=FP32),
    _row(masks_from_prototypes, "cropped", "edge", _prototypes(2, 5, (7, 9), 3, cropped), dtypes=(torch.bfloat16,)),
    _row(masks_from_prototypes, "b8-nchw", "model", _prototypes(8, 300, (168, 120), 32, nchw), dtypes=FP32),
    _row(pack_masks, "maps", "tiny", _maps(2, 5, (30, 41), None), dtypes=FP32),
    _row(pack_masks, "maps-halved", "edge", _maps(2, 5, (30, 42), (15, 21)), dtypes=FP32),
    _row(pack_masks, "b8-maps-to-640", "model", _maps(8, 7, (160, 160), (640, 640)), dtypes=FP32),
]
