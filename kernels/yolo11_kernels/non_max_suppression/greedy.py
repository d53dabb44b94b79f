"""From an image's list of keys to its detections.

One program owns an image. It takes the next chunk of best keys, ranks them, and suppresses a tile at a time, against
the boxes kept so far and then within the tile. It stops when the output is full, so most keys are never sorted, and
most boxes never read or decoded. Threads pass keys and kept boxes through global memory, with a barrier between.
"""

import triton
import triton.language as tl

from yolo11_kernels.levels import (
    Levels,
    Maps,
    Place,
    corners_of,
    decode_distances,
    load_channels,
    load_one_channel,
    locate_anchors,
    scaled,
)
from yolo11_kernels.non_max_suppression.keys import collect, find_floor
from yolo11_kernels.overlap import along, iou_where, load_box
from yolo11_kernels.ranks import ABOVE_ALL, index_of, value_of

CHUNK = tl.constexpr(1024)
TILE = tl.constexpr(64)
LIST_BLOCK = tl.constexpr(2048)
RIVALS = tl.constexpr(8)
FINISH_ROWS, FINISH_COLUMNS = tl.constexpr(128), tl.constexpr(8)
SCORE, CLASS, EXTRAS = tl.constexpr(4), tl.constexpr(5), tl.constexpr(6)  # Columns of a row.


@triton.jit
def _listed_keys(listed: tl.tensor, length: tl.tensor, step: tl.tensor) -> tl.tensor:
    position = step * LIST_BLOCK + tl.arange(0, LIST_BLOCK)
    return tl.load(listed + position, mask=position < length, other=0)


@triton.jit
def _rank(unordered: tl.tensor, count: tl.tensor, ranked: tl.tensor) -> None:
    """A key's place is the number of larger keys. Unlike a sorting network, this costs little when there are few."""
    position = tl.arange(0, CHUNK)
    keys = tl.load(unordered + position, mask=position < count, other=0)
    losses = tl.zeros([RIVALS, CHUNK], tl.int32)
    for start in range(0, count, RIVALS):
        rival = start + tl.arange(0, RIVALS)
        rivals = tl.load(unordered + rival, mask=rival < count, other=0)
        losses += (rivals[:, None] > keys[None, :]).to(tl.int32)
    tl.store(ranked + tl.sum(losses, 0), keys, mask=position < count)


@triton.jit
def _box_of(
    boxes: Maps, place: Place, ROTATED: tl.constexpr, ROUNDED: tl.constexpr, REG_MAX: tl.constexpr, BINS: tl.constexpr
) -> tl.tuple:
    """Corners from logits, or with REG_MAX 0 from centres and sizes. A rotated box keeps its centre and size."""
    if REG_MAX:
        box = scaled(corners_of(place, decode_distances(boxes, place, REG_MAX, BINS)), place.stride)
    else:
        x, y = load_one_channel(boxes, place, 0), load_one_channel(boxes, place, 1)
        width, height = load_one_channel(boxes, place, 2), load_one_channel(boxes, place, 3)
        if ROTATED:
            box = x, y, width, height
        else:
            pointer: tl.tensor = boxes.pointers[0]
            dtype: tl.constexpr = pointer.dtype.element_ty if ROUNDED else tl.float32
            half_width, half_height = _rounded(width * 0.5, dtype), _rounded(height * 0.5, dtype)
            box = (
                _rounded(x - half_width, dtype),
                _rounded(y - half_height, dtype),
                _rounded(x + half_width, dtype),
                _rounded(y + half_height, dtype),
            )
    return box


@triton.jit
def _rounded(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return value.to(dtype).to(tl.float32)


@triton.jit
def _store_rows(row: tl.tensor, box: tl.tuple, keys: tl.tensor, label: tl.tensor, mask: tl.tensor) -> None:
    for coordinate in tl.static_range(4):
        tl.store(row + coordinate, box[coordinate], mask=mask)
    tl.store(row + SCORE, value_of(keys), mask=mask)
    tl.store(row + CLASS, label, mask=mask)


@triton.jit
def _load_rows(row: tl.tensor, mask: tl.tensor, class_offset: tl.tensor) -> tuple[tl.tuple, tl.tensor]:
    """Boxes as they are compared, and classes."""
    box, label = load_box(row, mask), tl.load(row + CLASS, mask=mask, other=0.0)
    offset = label * class_offset
    return (box[0] + offset, box[1] + offset, box[2] + offset, box[3] + offset), label


@triton.jit
def _beats(row: tl.tensor, is_row: tl.tensor, box: tl.tuple, label: tl.tensor, rule: tl.tuple) -> tl.tensor:
    """For each row in memory and each box: whether the row, if it is kept, suppresses the box."""
    iou_threshold, class_offset, agnostic = rule
    row_box, row_label = _load_rows(row, is_row, class_offset)
    rivalry = (row_label[:, None] == label) | (agnostic != 0)
    return iou_where(rivalry, along(row_box, 0), box, 0.0) > iou_threshold


@triton.jit
def _survivors(
    tile: tl.tensor, count: tl.tensor, rows: tl.tensor, kept: tl.tensor, rule: tl.tuple, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Which of the `count` ranked rows at `tile` greedy NMS keeps, after the `kept` ones at `rows`."""
    lane = tl.arange(0, TILE)
    own_row, is_own = tile + lane * EXTRAS, lane < count
    box, label = _load_rows(own_row[None, :], is_own[None, :], rule[1])
    beaten = tl.zeros([TILE, TILE], tl.int1)
    for start in range(0, kept, TILE):
        row = rows + tl.cast(start, tl.int64) * COLUMNS + lane * COLUMNS
        beaten |= _beats(row, start + lane < kept, box, label, rule)
    free = tl.where(is_own, 1 - tl.max(beaten.to(tl.int32), 0), 0)

    beats = (lane[:, None] < lane[None, :]) & _beats(own_row, is_own, box, label, rule)
    # After n rounds the first n are settled, and the only fixed point is the greedy result. A few rounds are usual.
    keeps, changed = free, tl.max(free)
    while changed > 0:
        updated = free * (1 - tl.max(tl.where(beats, keeps[:, None], 0), 0))
        changed = tl.max(updated ^ keeps)
        keeps = updated
    return keeps


@triton.jit
def _finish(
    levels: Levels,
    boxes: Maps,
    image: tl.tensor,
    rows: tl.tensor,
    indices: tl.tensor,
    kept: tl.tensor,
    slots: tl.tensor,
    CLASSES: tl.constexpr,
    EXTRA: tl.constexpr,
) -> None:
    """Pad the output, and copy the extra columns of the kept anchors."""
    columns = tl.arange(0, FINISH_COLUMNS)
    for start in range(0, slots, FINISH_ROWS):
        slot = start + tl.arange(0, FINISH_ROWS)
        row, is_padding = rows + slot.to(tl.int64)[:, None] * (EXTRAS + EXTRA), (slot >= kept) & (slot < slots)
        tl.store(indices + slot, -1, mask=is_padding)
        tl.store(row + columns[None, :], 0.0, mask=is_padding[:, None] & (columns < EXTRAS)[None, :])
        if EXTRA:
            anchor = tl.load(indices + slot, mask=slot < kept, other=0).to(tl.int32)
            place = locate_anchors(levels, image, anchor, slot < kept)
            for first in range(0, EXTRA, FINISH_COLUMNS):
                extra = first + columns
                values = load_channels(boxes, place, 4 + CLASSES + extra, extra < EXTRA)
                tl.store(row + EXTRAS + extra[None, :], values, mask=(slot < slots)[:, None] & (extra < EXTRA)[None, :])


@triton.jit(do_not_specialize=["list_stride", "max_nms", "slots", "agnostic"])
def suppress(
    levels: Levels,
    boxes: Maps,
    lists: tl.tensor,
    rows: tl.tensor,
    counts: tl.tensor,
    indices: tl.tensor,
    list_stride: tl.tensor,
    max_nms: tl.tensor,
    slots: tl.tensor,
    iou_threshold: tl.tensor,
    class_offset: tl.tensor,
    agnostic: tl.tensor,
    CLASSES: tl.constexpr,
    EXTRA: tl.constexpr,
    ROTATED: tl.constexpr,
    ROUNDED: tl.constexpr,
    REG_MAX: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    """`counts` holds the lengths of the lists before, and the numbers of detections after."""
    image = tl.program_id(0).to(tl.int64)
    rows += image * slots * (EXTRAS + EXTRA)
    indices += image * slots
    listed, length = lists + image * list_stride, tl.load(counts + image)
    unordered, ranked = listed + list_stride - 2 * CHUNK, listed + list_stride - CHUNK
    # A tile's boxes pass through memory, from which each thread loads what its pairs need. Else each would decode them.
    tile = unordered.to(tl.pointer_type(tl.float32))
    steps = tl.cdiv(length, LIST_BLOCK)

    kept, done, ceiling = tl.zeros([], tl.int32), tl.zeros([], tl.int32), tl.full([], ABOVE_ALL, tl.int64)
    while (done < tl.minimum(length, max_nms)) & (kept < slots):
        floor = tl.full([], 1, tl.int64)
        if length - done > CHUNK:
            floor = find_floor(_listed_keys, listed, length, steps, ceiling, CHUNK // 2, CHUNK)
        count = collect(_listed_keys, listed, length, steps, floor, ceiling, unordered, CHUNK)
        tl.debug_barrier()
        _rank(unordered, count, ranked)
        tl.debug_barrier()

        start, end = tl.zeros([], tl.int32), tl.minimum(count, max_nms - done)
        while (start < end) & (kept < slots):
            position = start + tl.arange(0, TILE)
            keys = tl.load(ranked + position, mask=position < end, other=0)
            anchor, label = index_of(keys) // CLASSES, (index_of(keys) % CLASSES).to(tl.float32)
            box = _box_of(boxes, locate_anchors(levels, image, anchor, keys > 0), ROTATED, ROUNDED, REG_MAX, BINS)
            if ROTATED:  # Only survivors are listed.
                keeps = (keys > 0).to(tl.int32)
            else:
                _store_rows(tile + tl.arange(0, TILE) * EXTRAS, box, keys, label, keys > 0)
                tl.debug_barrier()
                rule = (iou_threshold, class_offset, agnostic)
                keeps = _survivors(tile, end - start, rows, kept, rule, EXTRAS + EXTRA)

            slot = kept + tl.cumsum(keeps, 0) - 1
            is_written = (keeps > 0) & (slot < slots)
            _store_rows(rows + slot.to(tl.int64) * (EXTRAS + EXTRA), box, keys, label, is_written)
            tl.store(indices + slot, anchor, mask=is_written)
            tl.debug_barrier()
            kept = tl.minimum(kept + tl.sum(keeps), slots)
            start += TILE
        done += tl.maximum(count, 1)  # It ends even if the lists were written over.
        ceiling = floor

    _finish(levels, boxes, image, rows, indices, kept, slots, CLASSES, EXTRA)
    tl.store(counts + image, kept)
