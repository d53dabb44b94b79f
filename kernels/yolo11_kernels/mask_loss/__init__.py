"""The mask term, for the anchors that the detection loss has assigned, with nothing of size anchors × mask.

    logit = coefficients[anchor] · prototypes[pixel]
    term = mean over assigned anchors of Σ over the pixels in the label's box of BCE(logit, mask) / (pixels · box area)

coefficients: (B, C, H, W) for each level; prototypes: (B, C, h, w); masks: (B or labels, h', w').

Three launches forward: `number_instances`, `list_positives` and `sum_pixels`. Two backward:
`write_pixel_gradients` and `write_coefficient_gradients`, and a third where the prototypes are resized. Each pass
reads the prototypes of the tiles that a box reaches, once, and the backward writes both gradients once.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from yolo11_kernels.choices import choose
from yolo11_kernels.detection_loss import Kept, Rules, Sums, Task, Upstream
from yolo11_kernels.detection_loss.terms import ASSIGNED_COUNT
from yolo11_kernels.launch import cdiv, gpu_of, next_power_of_2
from yolo11_kernels.levels import describe_maps, describe_tiles, disguised
from yolo11_kernels.mask_loss import pixels, resizing
from yolo11_kernels.mask_loss.pixels import Scene
from yolo11_kernels.mask_loss.positives import FACTS, Positives, list_positives, number_instances
from yolo11_kernels.mask_loss.resizing import Size


class Tile(NamedTuple):
    rows: int
    columns: int
    scan: int  # Entries of the list that a program tests at once.
    warps: int


@cache
def _tiles(row_bytes: int) -> tuple[Tile, ...]:
    """`row_bytes` is what one pixel's prototypes take. A tile of more than 8 KiB would crowd the registers."""
    large = Tile(8, 16, 256, 4), Tile(8, 16, 256, 8), Tile(8, 8, 256, 4), Tile(8, 8, 256, 2), Tile(8, 8, 128, 4)
    fitting = [tile for tile in large if tile.rows * tile.columns * row_bytes <= 8192]
    return (*fitting, Tile(4, 8, 128, 4), Tile(4, 8, 128, 2))


def _padded(task: Task) -> int:
    return max(16, next_power_of_2(task.logits[0].shape[1]))


def _describe(name: str, task: Task, own_kept: Sequence[Tensor]) -> tuple[Scene, tuple[int, int], int, dict[str, Any]]:
    """The kernels' first argument, the height and width of the loss's pixels, the number of programs, and constants."""
    prototypes, (masks,), (overlap, resizes_prototypes, _) = task.prototypes, task.labels, task.options
    assert prototypes is not None
    (batch, channels, *own_shape), padded = prototypes.shape, _padded(task)
    height, width = shape = masks.shape[1:] if resizes_prototypes else prototypes.shape[2:]
    positives = Positives(*own_kept, *disguised([own_kept[3].shape[0]]))  # type: ignore[arg-type]
    scene = Scene(
        describe_maps([prototypes]),
        describe_maps([masks[None]]),
        positives,
        Size.of(shape, shape),
        None if own_shape == [height, width] else Size.of(prototypes.shape[2:], shape),
        Size.of(masks.shape[1:], shape),
        *map(tl.constexpr, (bool(overlap), not overlap and masks.is_floating_point(), channels, padded)),
    )
    element_size = positives.coefficients.element_size()
    key = (batch, height, width, padded, element_size, int(overlap), int(scene.prototype_size is not None))
    rows, columns, scan, warps = choose(name, prototypes.device.index, key, _tiles(padded * element_size))
    constants = {"ROWS": rows, "COLUMNS": columns, "SCAN": scan, "num_warps": warps, "num_stages": 1}
    return scene, (height, width), batch * cdiv(height, rows) * cdiv(width, columns), constants


def allocate_kept(task: Task, kept: Kept, rules: Rules) -> list[Tensor]:
    """The tensors of `Positives`. No more anchors are assigned than labels have picked."""
    assigned, prototypes = kept.assigned, task.prototypes
    assert prototypes is not None
    capacity = torch.sym_min(assigned.numel(), kept.targets.shape[0] * int(rules.top_k))
    dtype = prototypes.dtype if prototypes.dtype == task.logits[0].dtype else torch.float32
    return [
        torch.empty_like(assigned),
        assigned.new_empty(assigned.shape[0] + 1),
        assigned.new_empty((FACTS.value, capacity)),
        kept.weights.new_empty(capacity),
        kept.weights.new_empty((capacity, _padded(task)), dtype=dtype),
        assigned.new_empty(assigned.shape[0]),
        assigned.new_empty((capacity, _padded(task)), dtype=torch.int64),
    ]


def sum_terms(task: Task, own_kept: Sequence[Tensor], sums: Sums) -> Tensor:
    """The term in parts. The task's options are `overlap`, whether prototypes are resized, and `rounded_below`."""
    scene, _, programs, constants = _describe("mask_loss.sums", task, own_kept)
    kept, counts = sums.kept, sums.positives[ASSIGNED_COUNT.value]
    batch, labels = kept.assigned.shape[0], kept.targets.shape[0]
    instances, own_sums = kept.assigned.new_empty(labels), counts.new_empty((1, programs))
    number_instances[(batch,)](
        *(kept.targets, instances, sums.label_errors, labels, task.labels[0].shape[0], int(task.options[0])),
        BLOCK=2048,
        num_warps=8,
    )
    list_positives[counts.shape](
        *(sums.levels, describe_maps(task.logits), kept, sums.settings, scene.positives, counts, instances),
        scene.size[:2],
        task.options[2],
        CHANNELS=scene.channels.value,
        PADDED=scene.padded.value,
        BLOCK=sums.block,
    )
    pixels.sum_pixels[(programs,)](scene, sums.label_errors, own_sums, **constants)
    return own_sums


def backward(task: Task, own_kept: Sequence[Tensor], results: Task, upstream: Upstream) -> None:
    scene, shape, programs, constants = _describe("mask_loss.gradients", task, own_kept)
    gradient, widths = results.prototypes, {"CHANNELS": scene.channels.value, "PADDED": scene.padded.value}
    assert gradient is not None
    batch, channels, height, width = gradient.shape
    resized = gradient if scene.prototype_size is None else gradient.new_empty((batch, *shape, channels)).movedim(3, 1)
    scaling = upstream.term_gradients[1], upstream.gains[1], upstream.kept.normalisers
    if gpu_of(gradient).capability in (86, 89):  # Left to itself, ptxas spills there to fit one more program.
        constants["maxnreg"] = 255
    pixels.write_pixel_gradients[(programs,)](scene, describe_maps([resized]), *scaling, **constants)
    block = 2048 // scene.padded.value  # Two 128-bit stores of fp16 for each thread of four warps.
    levels, maps, tiles = describe_tiles(results.logits, task.strides, block)
    pixels.write_coefficient_gradients[(tiles,)](
        levels, scene.positives, scene.size, maps, *scaling, **widths, TILE=block
    )
    if scene.prototype_size is not None:
        resizing.gather_gradients[(batch * cdiv(height, block // 8) * cdiv(width, 8),)](
            *(describe_maps([resized]), scene.size, describe_maps([gradient]), scene.prototype_size),
            **widths,
            ROWS=block // 8,
            COLUMNS=8,
        )
