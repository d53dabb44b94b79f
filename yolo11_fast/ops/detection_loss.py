"""The detection loss with its task-aligned assigner, from raw logits and a flat list of labels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from yolo11_fast.ops import dispatch
from yolo11_fast.ops.checks import check_device, check_float, check_shape
from yolo11_fast.ops.compilable import compilable
from yolo11_fast.ops.levels import HeadLogits, check_levels
from yolo11_fast.reference import detection_loss as reference
from yolo11_fast.reference.detection_loss import YOLO11
from yolo11_fast.reference.detection_loss.arguments import DetectionLoss, Labels, LossSettings

if dispatch.HAS_TRITON:
    from yolo11_kernels import detection_loss as kernels

MAX_TOP_K = 128


def detection_loss(
    box_logits: Sequence[Tensor],
    class_logits: Sequence[Tensor],
    strides: Sequence[float],
    labels: Labels,
    settings: LossSettings = YOLO11,
    class_weights: Tensor | None = None,
) -> DetectionLoss:
    """The box (CIoU), class (BCE) and DFL terms of one branch, in fp32. With reg_max 1, L1 replaces DFL.

    Each level gives (batch, 4·reg_max, height, width) and (batch, classes, height, width) logits, in any memory layout.
    Nothing is read on the host: a bad label makes the terms and all gradients NaN, and `check_labels` on the result
    names the cause.
    """
    check_levels(box_logits, () if class_logits is None else class_logits, strides)
    return _loss(HeadLogits.by_level(box_logits, class_logits), strides, labels, settings, class_weights)


def packed_detection_loss(
    logits: HeadLogits,
    strides: Sequence[float],
    labels: Labels,
    settings: LossSettings = YOLO11,
    class_weights: Tensor | None = None,
) -> DetectionLoss:
    """`detection_loss` for a head that has concatenated its logits."""
    check_levels(*logits.levels(), strides)
    return _loss(logits, strides, labels, settings, class_weights)


def check_settings(settings: LossSettings) -> None:
    for name, count in (("top_k", settings.top_k), ("second_top_k", settings.second_top_k)):
        if not (isinstance(count, int) and 1 <= count <= MAX_TOP_K) and (name, count) != ("second_top_k", None):
            raise ValueError(f"settings.{name}: expected an integer from 1 to {MAX_TOP_K}, got {count!r}")
    for name in ("alpha", "beta", "min_side", "box_gain", "class_gain", "dfl_gain"):
        value = getattr(settings, name)
        if not (isinstance(value, int | float) and 0 <= value < float("inf")) and (name, value) != ("min_side", None):
            raise ValueError(f"settings.{name}: expected a finite number, zero or more, got {value!r}")


def _check_labels(labels: Labels, device: torch.device) -> None:
    if not isinstance(labels, Labels):
        raise TypeError(f"labels: expected Labels(images, classes, boxes), got {type(labels).__name__}")
    check_float("labels.boxes", labels.boxes, "labels, 4")
    rows = labels.boxes.shape[0]
    for name, column, shape in zip(("images", "classes", "boxes"), labels, ((rows,), (rows,), (rows, 4)), strict=True):
        if not isinstance(column, Tensor) or column.is_complex() or column.dtype == torch.bool:
            raise TypeError(
                f"labels.{name}: expected a tensor of numbers, got {getattr(column, 'dtype', type(column))}"
            )
        check_shape(f"labels.{name}", column, shape)
        check_device(f"labels.{name}", column, device)


def _loss(
    logits: HeadLogits, strides: Sequence[float], labels: Labels, settings: LossSettings, class_weights: Tensor | None
) -> DetectionLoss:
    first, last = logits.tensors[0], logits.tensors[-1]
    check_settings(settings)
    _check_labels(labels, first.device)
    if class_weights is not None:
        check_float("class_weights", class_weights)
        check_shape("class_weights", class_weights, (logits.levels()[1][0].shape[1],))
        check_device("class_weights", class_weights, first.device)
        if class_weights.requires_grad:
            raise ValueError("class_weights: expected fixed weights, got a tensor that requires a gradient")
        class_weights = class_weights.contiguous()
    if not dispatch.takes_kernel("detection_loss", first, lambda: dispatch.obstacle(last)):
        return reference.detection_loss(*logits.levels(), strides, labels, settings, class_weights)
    arguments = (
        (logits.packing, logits.sizes, [float(stride) for stride in strides]),
        [float(settings.box_gain), float(settings.class_gain), float(settings.dfl_gain)],
        [settings.top_k, settings.second_top_k or 0],
        [float(settings.alpha), float(settings.beta), settings.min_side_for(strides)],
    )
    return DetectionLoss(*_Loss.apply(arguments, class_weights, *labels, *logits.tensors))


def _allocate(box_logits: list[Tensor], labels: list[Tensor]) -> tuple[Tensor, Tensor, "kernels.Kept"]:
    like, anchors = box_logits[0], sum([level.shape[2] * level.shape[3] for level in box_logits])
    kept = kernels.allocate_kept(like, like.shape[0], anchors, labels[0].shape[0])
    return like.new_empty(3, dtype=torch.float32), like.new_empty((), dtype=torch.int32), kept


def _empty_results(
    labels: list[Tensor], tensors: list[Tensor], packing: str, sizes: list[int], *_: Any
) -> list[Tensor]:
    terms, label_errors, kept = _allocate(HeadLogits(tensors, packing, sizes).levels()[0], labels)
    return [terms, label_errors, *kept]


@compilable("detection_loss", fake=_empty_results)
def _forward(
    labels: list[Tensor],
    tensors: list[Tensor],
    packing: str,
    sizes: list[int],
    strides: list[float],
    gains: list[float],
    top_ks: list[int],
    rules: list[float],
    class_weights: Tensor | None,
) -> list[Tensor]:
    box_logits, class_logits = HeadLogits(tensors, packing, sizes).levels()
    terms, label_errors, kept = results = _allocate(box_logits, labels)
    (top_k, second_top_k), (alpha, beta, min_side) = top_ks, rules
    kernels.forward(
        *(box_logits, class_logits, strides, labels, class_weights, results),
        top_k=top_k,
        second_top_k=second_top_k,
        alpha=alpha,
        beta=beta,
        min_side=min_side,
        gains=gains,
    )
    return [terms, label_errors, *kept]


def _empty_gradients(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in tensors]


@compilable("detection_loss_backward", fake=_empty_gradients)
def _backward(
    tensors: list[Tensor],
    packing: str,
    sizes: list[int],
    strides: list[float],
    gains: list[float],
    class_weights: Tensor | None,
    kept: list[Tensor],
    term_gradients: Tensor,
) -> list[Tensor]:
    gradients = _empty_gradients(tensors)
    logits, results = (HeadLogits(packed, packing, sizes).levels() for packed in (tensors, gradients))
    kernels.backward(*logits, strides, class_weights, kernels.Kept(*kept), term_gradients, results, gains=gains)
    return gradients


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, arguments: tuple, class_weights: Tensor | None, *inputs: Tensor) -> tuple[Tensor, ...]:
        """`inputs` are the three columns of the labels, then the logits."""
        (packing, sizes, strides), gains, top_ks, rules = arguments
        labels, tensors = list(inputs[:3]), list(inputs[3:])
        terms, label_errors, *kept = _forward(
            labels, tensors, packing, sizes, strides, gains, top_ks, rules, class_weights
        )
        ctx.save_for_backward(class_weights, *tensors, *kept)
        ctx.arguments, ctx.count = arguments, len(tensors)
        ctx.mark_non_differentiable(*kept[:2], label_errors)
        ctx.set_materialize_grads(False)  # Or each output without a gradient would get a launch that fills one.
        return terms, *kept[:2], label_errors

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, term_gradients: Tensor, *unused: None) -> tuple[Tensor | None, ...]:
        class_weights, *saved = ctx.saved_tensors
        tensors, kept = saved[: ctx.count], saved[ctx.count :]
        (packing, sizes, strides), gains, _, _ = ctx.arguments
        gradients = _backward(tensors, packing, sizes, strides, gains, class_weights, kept, term_gradients)
        return None, None, None, None, None, *gradients
