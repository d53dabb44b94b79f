"""Argument checks that the losses and their assigner share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from yolo11_fast.ops.checks import check_device, check_float, check_shape
from yolo11_fast.reference.detection_loss.arguments import AssignerSettings, Labels, LossSettings

MAX_TOP_K = 128


def check_kind(name: str, settings: Any, kind: type) -> None:
    if not isinstance(settings, kind):
        raise TypeError(f"{name}: expected {kind.__name__}, got {type(settings).__name__}")


def check_amount(name: str, value: Any) -> None:
    if not (isinstance(value, int | float) and 0 <= value < float("inf")):
        raise ValueError(f"{name}: expected a finite number, zero or more, got {value!r}")


def check_settings(settings: LossSettings | AssignerSettings) -> None:
    for name, value in zip(settings._fields, settings, strict=True):
        if value is None and (name == "second_top_k" or (name == "min_side" and isinstance(settings, LossSettings))):
            continue
        if name.endswith("top_k"):
            if not (isinstance(value, int) and 1 <= value <= MAX_TOP_K):
                raise ValueError(f"settings.{name}: expected an integer from 1 to {MAX_TOP_K}, got {value!r}")
        else:
            for number in value if name == "min_side" and isinstance(value, tuple) and len(value) == 2 else [value]:
                check_amount(f"settings.{name}", number)


def check_numbers(name: str, tensor: Tensor, device: torch.device, *, or_booleans: bool = False) -> None:
    if not isinstance(tensor, Tensor) or tensor.is_complex() or (tensor.dtype == torch.bool and not or_booleans):
        raise TypeError(f"{name}: expected a tensor of numbers, got {getattr(tensor, 'dtype', type(tensor))}")
    check_device(name, tensor, device)


def check_labels(labels: Labels, values: int, device: torch.device) -> None:
    """`values` is how many numbers a box has."""
    if not isinstance(labels, Labels):
        raise TypeError(f"labels: expected Labels(images, classes, boxes), got {type(labels).__name__}")
    check_float("labels.boxes", labels.boxes, f"labels, {values}")
    rows = labels.boxes.shape[0]
    for name, column, shape in zip(Labels._fields, labels, ((rows,), (rows,), (rows, values)), strict=True):
        check_numbers(f"labels.{name}", column, device)
        check_shape(f"labels.{name}", column, shape)


def check_fixed(name: str, tensor: Tensor, device: torch.device) -> None:
    check_numbers(name, tensor, device)
    if tensor.requires_grad:
        raise ValueError(f"{name}: expected fixed weights, got a tensor that requires a gradient")


def per_class(name: str, weights: Tensor | None, class_logits: Sequence[Tensor]) -> Tensor | None:
    """One weight for each class, from any shape that `BCEWithLogitsLoss` would spread over the last axis alone."""
    if weights is None:
        return None
    classes = class_logits[0].shape[1]
    check_fixed(name, weights, class_logits[0].device)
    if weights.numel() != 1 and not (weights.numel() == classes == weights.shape[-1]):
        raise ValueError(f"{name}: expected shape ({classes},), got {tuple(weights.shape)}")
    return weights.reshape(-1).expand(classes).contiguous()
