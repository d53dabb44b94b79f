"""Mosaic, copy-paste, warp, mixup, cutmix, HSV gains, flips and scaling of a whole batch in one launch."""

import torch
from torch import Tensor

from yolo11_fast.ops import dispatch
from yolo11_fast.ops.checks import FLOAT_DTYPES, check_device, check_shape
from yolo11_fast.ops.compilable import compilable
from yolo11_fast.reference import render_batch as reference

if dispatch.HAS_TRITON:
    from yolo11_kernels import render_batch as kernels

TILES, TILE_FIELDS, LAYER_FIELDS, FINISH_FIELDS, PASTE_FIELDS = 4, 6, 14, 10, 7
USUAL_FINISH_FIELDS = 7


def render_batch(
    pool: Tensor,
    tiles: Tensor,
    layers: Tensor,
    finishes: Tensor,
    shape: tuple[int, int, int],
    dtype: torch.dtype = torch.float32,
    memory_format: torch.memory_format = torch.contiguous_format,
    stencils: Tensor | None = None,
    pastes: Tensor | None = None,
) -> Tensor:
    """Render one image of `shape` (channels, height, width) for each recipe: in [0, 1], or in levels for uint8.

    pool: (bytes,) uint8, holding images of height × width × channels, BGR where there are three.
    tiles: (batch, layers, 4, 6) int64. For each tile of a layer's canvas: the byte of its top left pixel, its bytes
        per row, and the left, top, right and bottom that it covers. Elsewhere the canvas is grey.
    layers: (batch, layers, 14) float32. The 3×3 matrix from image to canvas, the opacity, and the left, top, right
        and bottom of the image between which the layer shows.
    finishes: (batch, 7 or 10) float32. Whether to flip x, flip y, swap the first and third channel, and apply HSV; the
        hue shift in whole steps of 2°, and the gains of saturation and value; then perhaps the share of itself that is
        added to the hue, and the levels that are added to saturation and value.
    stencils: (bytes,) uint8, holding rows of bits, the lowest first. Under a set bit a canvas shows its mirror image.
    pastes: (batch, layers, 7) int64. For each layer's stencil: its first byte, its bytes per row, the left, top, right
        and bottom that it covers on the canvas, and the column that is the mirror image of column 0.
    """
    _check(pool, tiles, layers, finishes, shape, dtype)
    if stencils is not None or pastes is not None:
        stencils, pastes = (
            _checked("stencils", stencils, torch.uint8, 1, pool),
            _checked("pastes", pastes, torch.int64, 3, pool),
        )
        check_shape("pastes", pastes, (*tiles.shape[:2], PASTE_FIELDS))
        stencils, pastes = (stencils.contiguous(), pastes.contiguous()) if len(stencils) else (None, None)
    if not dispatch.takes_kernel("render_batch", pool, lambda: _obstacle(len(tiles), dtype)):
        return reference.render_batch(pool, tiles, layers, finishes, shape, dtype, memory_format, stencils, pastes)
    if finishes.shape[1] == USUAL_FINISH_FIELDS:
        finishes = torch.nn.functional.pad(finishes, (0, FINISH_FIELDS - USUAL_FINISH_FIELDS))
    images = torch.empty((len(tiles), *shape), dtype=dtype, device=pool.device, memory_format=memory_format)
    _launch(pool.contiguous(), tiles.contiguous(), layers.contiguous(), finishes.contiguous(), stencils, pastes, images)
    return images


@compilable("render_batch", mutates=["images"])
def _launch(
    pool: Tensor,
    tiles: Tensor,
    layers: Tensor,
    finishes: Tensor,
    stencils: Tensor | None,
    pastes: Tensor | None,
    images: Tensor,
) -> None:
    kernels.render(pool, tiles, layers, finishes, stencils, pastes, images)


def _obstacle(batch: int, dtype: torch.dtype) -> str | None:
    if dtype == torch.float64:
        return "kernels do not write float64"
    return None if 0 < batch <= kernels.MAX_BATCH else f"the batch is not between 1 and {kernels.MAX_BATCH}"


def _checked(name: str, tensor: Tensor | None, dtype: torch.dtype, dimensions: int, pool: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.dtype != dtype:
        came = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"{name}: expected a tensor of {dtype}, got {came}")
    if tensor.ndim != dimensions:
        raise ValueError(f"{name}: expected {dimensions} dimensions, got shape {tuple(tensor.shape)}")
    check_device(name, tensor, pool.device)
    return tensor


def _check(
    pool: Tensor, tiles: Tensor, layers: Tensor, finishes: Tensor, shape: tuple[int, int, int], dtype: torch.dtype
) -> None:
    _checked("pool", pool, torch.uint8, 1, pool)
    _checked("tiles", tiles, torch.int64, 4, pool)
    _checked("layers", layers, torch.float32, 3, pool)
    _checked("finishes", finishes, torch.float32, 2, pool)
    batch, layer_count = tiles.shape[:2]
    check_shape("tiles", tiles, (batch, layer_count, TILES, TILE_FIELDS))
    check_shape("layers", layers, (batch, layer_count, LAYER_FIELDS))
    check_shape(
        "finishes", finishes, (batch, FINISH_FIELDS if finishes.shape[1] > USUAL_FINISH_FIELDS else USUAL_FINISH_FIELDS)
    )
    if len(shape) != 3 or min(shape) < 1 or shape[0] * shape[1] * shape[2] >= 2**31:
        raise ValueError(f"shape: expected positive (channels, height, width) with a product under 2³¹, got {shape}")
    if len(pool) < shape[0]:
        raise ValueError(f"pool: expected at least one pixel of {shape[0]} bytes, got {len(pool)} bytes")
    if dtype != torch.uint8 and dtype not in FLOAT_DTYPES:
        raise TypeError(f"dtype: expected torch.uint8 or a floating-point dtype, got {dtype}")
