"""The per-level logits of a detection head: how they may be packed, and their argument checks."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from yolo11_fast.ops.checks import check_device, check_float, check_shape

MAX_REG_MAX = 64
MAX_ANCHORS = 2**28  # For each image: kernels count them in 32 bits.


class HeadLogits(NamedTuple):
    """A head's logits in the tensors that it made them in. Their gradients come back packed alike, with no copy."""

    tensors: list[Tensor]
    packing: str
    sizes: list[int]  # What it takes to unpack them.

    @staticmethod
    def by_level(box_logits: Sequence[Tensor], class_logits: Sequence[Tensor]) -> "HeadLogits":
        _check_is_list("box_logits", box_logits)
        _check_is_list("class_logits", class_logits)
        return HeadLogits([*box_logits, *class_logits], "levels", [len(box_logits)])

    @staticmethod
    def joined_anchors(box_logits: Tensor, class_logits: Tensor, shapes: Sequence[Sequence[int]]) -> "HeadLogits":
        """Two (batch, channels, anchors) tensors, and each level's height and width."""
        anchors = sum([height * width for height, width in shapes])
        for name, logits in (("box_logits", box_logits), ("class_logits", class_logits)):
            check_float(name, logits, "batch, channels, anchors")
            check_shape(name, logits, (*logits.shape[:2], anchors))
        return HeadLogits([box_logits, class_logits], "anchors", [side for shape in shapes for side in shape])

    @staticmethod
    def joined_channels(maps: Sequence[Tensor], reg_max: int) -> "HeadLogits":
        """One (batch, 4·reg_max + classes, height, width) tensor for each level."""
        for index, level in enumerate(maps):
            check_float(f"maps[{index}]", level, "batch, channels, height, width")
        return HeadLogits(list(maps), "channels", [4 * reg_max])

    @staticmethod
    def of(branch: Mapping[str, Any]) -> "HeadLogits":
        """From a head's dict of `boxes` and `scores`, by level or joined, and the `feats` that they came from."""
        if isinstance(branch["boxes"], Tensor):
            shapes = [level.shape[2:] for level in branch["feats"]]
            return HeadLogits.joined_anchors(branch["boxes"], branch["scores"], shapes)
        return HeadLogits.by_level(branch["boxes"], branch["scores"])

    def levels(self) -> tuple[list[Tensor], list[Tensor]]:
        """Box logits and class logits, as one view for each level."""
        tensors, packing, sizes = self
        if packing == "levels":
            return tensors[: sizes[0]], tensors[sizes[0] :]
        if packing == "channels":
            return [level[:, : sizes[0]] for level in tensors], [level[:, sizes[0] :] for level in tensors]
        shapes = list(zip(sizes[::2], sizes[1::2], strict=True))
        return split_levels(tensors[0], shapes), split_levels(tensors[1], shapes)


def split_levels(joined: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """A (batch, channels, anchors) tensor as one view for each level."""
    cells = [height * width for height, width in shapes]
    return [level.unflatten(2, shape) for level, shape in zip(joined.split(cells, 2), shapes, strict=True)]


def as_levels(tensors: Sequence[Tensor], box_logits: Sequence[Tensor]) -> list[Tensor]:
    """From what `checked_output` returned."""
    return (
        split_levels(tensors[0], [level.shape[2:] for level in box_logits]) if tensors[0].ndim == 3 else list(tensors)
    )


def checked_output(name: str, output: Tensor | Sequence[Tensor], box_logits: Sequence[Tensor]) -> list[Tensor]:
    """The tensors of one more output of a head: one for each level, or one with the anchors of all."""
    if not isinstance(output, Tensor):
        _check_list(name, output, box_logits)
        return list(output)
    check_float(name, output, "batch, channels, anchors")
    anchors = sum([level.shape[2] * level.shape[3] for level in box_logits])
    check_shape(name, output, (box_logits[0].shape[0], max(output.shape[1], 1), anchors))
    check_device(name, output, box_logits[0].device)
    return [output]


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


def _check_is_list(name: str, levels: Sequence[Tensor]) -> None:
    if not isinstance(levels, list | tuple):
        raise TypeError(f"{name}: expected a list or tuple with one tensor for each level, got {type(levels).__name__}")


def _check_list(name: str, levels: Sequence[Tensor], box_logits: Sequence[Tensor]) -> None:
    _check_is_list(name, levels)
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
