"""The detection loss with its assigner: five launches forward (six with a second top-k) and one backward.

box_logits: (B, 4·reg_max, H, W) for each level; class_logits: (B, nc, H, W); labels: a flat list, in any order.
The forward reads every logit once. The backward reads the class logits again and writes every gradient once. The rest
grows with the anchors and with the cells that boxes cover.
"""

from collections.abc import Sequence

from torch import Tensor

from yolo11_kernels.detection_loss import assignment, gradients, terms
from yolo11_kernels.detection_loss.work import ANCHOR_BLOCK, Kept, allocate_kept, allocate_scratch
from yolo11_kernels.launch import cdiv, next_power_of_2, on_device_of
from yolo11_kernels.levels import (
    Levels,
    Maps,
    Tiling,
    describe_levels,
    describe_maps,
    runs_along_cells,
    shapes_of,
    tiling,
)

__all__ = ["Kept", "allocate_kept", "backward", "forward"]

# A box that fills a 640 px image covers 8,400 cells, and its program is the last to end. Most boxes need one round.
_COVER_BLOCK = 512


def _describe(
    box_logits: Sequence[Tensor], class_logits: Sequence[Tensor], strides: Sequence[float]
) -> tuple[tuple[Levels, Maps, Maps], Tiling]:
    shapes, reg_max = shapes_of(box_logits), box_logits[0].shape[1] // 4
    boxes, classes = describe_maps(box_logits), describe_maps(class_logits)
    levels = describe_levels(shapes, tuple(strides), reg_max, runs_along_cells(boxes))
    return (levels, boxes, classes), tiling(shapes, reg_max, class_logits[0].shape[1])


def _slots(top_k: int) -> int:
    return max(16, next_power_of_2(top_k))


def forward(
    box_logits: Sequence[Tensor],
    class_logits: Sequence[Tensor],
    strides: Sequence[float],
    labels: Sequence[Tensor],
    class_weights: Tensor | None,
    results: tuple[Tensor, Tensor, Kept],
    *,
    top_k: int,
    second_top_k: int,
    alpha: float,
    beta: float,
    min_side: float,
    gains: Sequence[float],
) -> None:
    """Fill `results`: the three terms, the label errors and what the backward needs.

    `labels` are image indices, classes and normalised xywh boxes. A `second_top_k` of 0 means none.
    """
    loss_terms, label_errors, kept = results
    head, (tiles, constants) = _describe(box_logits, class_logits, strides)
    levels, _, class_maps = head
    (batch, anchors), rows = kept.assigned.shape, labels[0].shape[0]
    blocks = batch * cdiv(anchors, ANCHOR_BLOCK)
    scratch = allocate_scratch(kept, label_errors)
    background_sums = kept.weights.new_empty(batch * tiles)
    sums = kept.weights.new_empty((blocks, terms.SUM_COLUMNS.value))
    if not batch:
        label_errors.zero_()  # Otherwise the first program of `survey` does.
    with on_device_of(loss_terms):
        terms.survey[(batch * tiles,)](*head, class_weights, kept, scratch, background_sums, **constants)
        assignment.pick[(rows,)](
            *(levels, class_maps, kept, scratch, *labels),
            *(labels[0].stride(0), labels[1].stride(0), *labels[2].stride()),
            *(batch, constants["CLASSES"], top_k, alpha, beta, min_side),
            SLOTS=_slots(top_k),
            BLOCK=_COVER_BLOCK,
            enable_fp_fusion=False,  # A fused multiply-add would move an edge that lies exactly on an anchor.
        )
        assignment.resolve[(blocks,)](levels, class_maps, kept, scratch, alpha, beta, BLOCK=ANCHOR_BLOCK)
        if second_top_k:
            assignment.trim[(rows,)](
                *(levels, kept, scratch, second_top_k, min_side),
                SLOTS=_slots(second_top_k),
                BLOCK=_COVER_BLOCK,
                enable_fp_fusion=False,
            )
        terms.sum_positives[(blocks,)](
            *head, class_weights, kept, scratch, sums, REG_MAX=constants["REG_MAX"], BLOCK=ANCHOR_BLOCK
        )
        terms.finish[(1,)](
            *(background_sums, sums, label_errors, loss_terms, kept.normaliser, batch * tiles, blocks, *gains),
            BLOCK=1024,
            num_warps=8,
        )


def backward(
    box_logits: Sequence[Tensor],
    class_logits: Sequence[Tensor],
    strides: Sequence[float],
    class_weights: Tensor | None,
    kept: Kept,
    term_gradients: Tensor,
    results: tuple[Sequence[Tensor], Sequence[Tensor]],
    *,
    gains: Sequence[float],
) -> None:
    """Fill `results`: the gradients of the box levels and of the class levels."""
    head, (tiles, constants) = _describe(box_logits, class_logits, strides)
    with on_device_of(term_gradients):
        gradients.write_gradients[(kept.assigned.shape[0] * tiles,)](
            *(*head, class_weights, kept, *map(describe_maps, results)),
            *(term_gradients, term_gradients.stride(0), *gains),
            **constants,
        )
