"""Argument checks for the per-level logits of a detection head."""

from collections.abc import Sequence

from torch import Tensor

from yolo11_fast.ops.checks import check_device, check_float, check_shape

MAX_REG_MAX = 64
MAX_ANCHORS = 2**28  # For each image: kernels count them in 32 bits.


def check_levels(box_logits: Sequence[Tensor], class_logits: Sequence[Tensor] | None, strides: Sequence[float]) -> None:
    _check_list("box_logits", box_logits, box_logits)
    channels = box_logits[0].shape[1]
    if channels % 4 or channels > 4 * MAX_REG_MAX:
        raise ValueError(f"box_logits: expected 4·reg_max channels with reg_max up to {MAX_REG_MAX}, got {channels}")
    if (anchors := sum([level.shape[2] * level.shape[3] for level in box_logits])) > MAX_ANCHORS:
        raise ValueError(f"box_logits: expected at most {MAX_ANCHORS} anchors for each image, got {anchors}")
    if class_logits is not None:
        _check_list("class_logits", class_logits, box_logits)
    if not isinstance(strides, list | tuple):  # Reading a tensor of strides would wait for its device.
        raise TypeError(f"strides: expected a list or tuple of numbers, got {type(strides).__name__}")
    if len(strides) != len(box_logits):
        raise ValueError(f"strides: expected one for each of the {len(box_logits)} levels, got {len(strides)}")
    for stride in strides:
        if not (isinstance(stride, int | float) and 0 < stride < float("inf")):
            raise ValueError(f"strides: expected positive, finite numbers, got {strides}")


def _check_list(name: str, levels: Sequence[Tensor], box_logits: Sequence[Tensor]) -> None:
    if not isinstance(levels, list | tuple):
        raise TypeError(f"{name}: expected a list or tuple with one tensor for each level, got {type(levels).__name__}")
    if not levels or len(levels) != len(box_logits):
        raise ValueError(f"{name}: expected {len(box_logits) or 'one or more'} levels, got {len(levels)}")
    for index, (level, boxes) in enumerate(zip(levels, box_logits, strict=True)):
        item = f"{name}[{index}]"
        check_float(item, level, "batch, channels, height, width")
        check_device(item, level, box_logits[0].device)
        check_shape(item, level, (box_logits[0].shape[0], levels[0].shape[1], *boxes.shape[2:]))
        if level.dtype != levels[0].dtype:
            raise TypeError(f"{item}: expected {levels[0].dtype}, like the first level, got {level.dtype}")
        if not (level.shape[1] and level.shape[2] and level.shape[3]):
            raise ValueError(f"{item}: expected at least one channel and one cell, got shape {tuple(level.shape)}")
