"""Launches the kernels with the tiles that `plans` has picked."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import OutOfResources

from yolo11_kernels.activations import activation_arguments
from yolo11_kernels.batch_norm_act.backward import NormGradient
from yolo11_kernels.batch_norm_act.forward import Norm
from yolo11_kernels.batch_norm_act.partials import GROUP, MERGED, MOMENTS, new_reduction
from yolo11_kernels.conv_bn_act.backward import conv_gradients, conv_weight_gradient
from yolo11_kernels.conv_bn_act.depthwise import conv_depthwise, conv_depthwise_gradients
from yolo11_kernels.conv_bn_act.operands import VECTOR, Geometry, matrix, vector_of, window_source
from yolo11_kernels.conv_bn_act.plans import Tile
from yolo11_kernels.conv_bn_act.product import conv_product
from yolo11_kernels.launch import cdiv, gpu_of, on_device_of

NO_ACTIVATION = activation_arguments(None, 0.0)
NO_MOMENTS = {"batches_tracked": None, "partials": None, "grouped": 0}
SHORTEST_STRIP = 4  # Rows. The two rows around a strip are read too.


class Epilogue(NamedTuple):
    """What is applied to the result before it is stored."""

    norm: Norm
    activation: dict[str, Any]
    residual: Tensor | None


NO_EPILOGUE = Epilogue(Norm(), NO_ACTIVATION, None)


class ThroughNorm(NamedTuple):
    """What lies between a convolution's result and the gradient that has come."""

    raw: Tensor
    norm: NormGradient
    activation: dict[str, Any]


def _grid(like: Tensor, tile: Tile, blocks: int, rows: int) -> tuple[int, int]:
    """All programs are resident at once, and have the same number of tiles, give or take one."""
    tiles = cdiv(rows, tile.rows)
    most = min(max(tile.programs_per_sm * gpu_of(like).multiprocessors // blocks, 1), GROUP * MERGED)
    return blocks, cdiv(tiles, cdiv(tiles, most))


def _compiler_options(tile: Tile) -> dict[str, int]:
    registers = min(65536 // (32 * tile.warps * tile.programs_per_sm) // 8 * 8, 255)
    return {"num_warps": tile.warps, "num_stages": tile.stages, "maxnreg": registers}


def _launch(kernel: Callable[..., Any], *arguments: Any, **options: Any) -> None:
    """`plans` only estimates the shared memory that Triton will take. Fewer stages give the same result."""
    try:
        kernel(*arguments, **options)
    except OutOfResources:
        if (stages := options["STAGES"] - 1) < 1:
            raise
        _launch(kernel, *arguments, **options | {"STAGES": stages, "num_stages": stages})


def _added(added: Tensor | None, vector: int) -> dict[str, Any]:
    return {"added": None if added is None else matrix(added, vector)}


def _applying(epilogue: Epilogue | None) -> dict[str, Any]:
    norm, activation, _ = epilogue or (Norm(), {"activation": None, "KIND": None}, None)
    running = {"running_mean": norm.running_mean, "running_var": norm.running_var, "eps": norm.eps}
    return {"gain": norm.weight, "shift": norm.bias, **running, **activation}


def _strips(geometry: Geometry, like: Tensor, tile: Tile) -> tuple[tuple[int, int], tuple[int, ...], dict[str, int]]:
    """Grid, sizes and constants of a depthwise launch. Strips are as long as they can be while the GPU is full."""
    blocks, columns = cdiv(geometry.outputs, tile.columns), geometry.batch * geometry.width
    resident = max(tile.programs_per_sm * gpu_of(like).multiprocessors // blocks, 1)

    def rows_walked(strip: int) -> int:
        return cdiv(cdiv(columns * cdiv(geometry.height, strip), tile.rows), resident) * (strip + 2 + SHORTEST_STRIP)

    strip = min((max(cdiv(geometry.height, count), SHORTEST_STRIP) for count in range(1, 21)), key=rows_walked)
    lanes = columns * cdiv(geometry.height, strip)
    sizes = lanes, geometry.height, geometry.width, strip, geometry.outputs // VECTOR
    constants = {"LANES": tile.rows, "CHANNELS": tile.columns, "STAGES": tile.stages}
    return _grid(like, tile, blocks, lanes), sizes, constants | _compiler_options(tile)


def _window_sizes(geometry: Geometry, source_vector: int, out_vector: int) -> tuple[int, ...]:
    spatial = geometry.positions, *geometry.out_size, geometry.height, geometry.width, geometry.stride
    return *spatial, geometry.inputs // source_vector, geometry.outputs // out_vector


def _product_constants(tile: Tile, terms: int, taps: int, source_vector: int, out_vector: int) -> dict[str, int]:
    shape = {"ROWS": tile.rows, "COLUMNS": tile.columns, "DEPTH": tile.depth, "STAGES": tile.stages}
    shape["WHOLE"] = terms <= tile.depth
    return shape | {"TAPS": taps, "SOURCE_VECTOR": source_vector, "OUT_VECTOR": out_vector} | _compiler_options(tile)


def convolve(
    geometry: Geometry,
    tile: Tile,
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    epilogue: Epilogue | None,
    batches_tracked: Tensor | None = None,
) -> Tensor | None:
    """Fill `out`. Without an epilogue, count the batch and return the result's partial moments."""
    residual = epilogue and epilogue.residual
    source_vector, out_vector = vector_of(x), vector_of(out, out if residual is None else residual)
    if geometry.is_depthwise:
        kernel, (grid, sizes, constants) = conv_depthwise, _strips(geometry, x, tile)
    else:
        kernel, grid = conv_product, _grid(x, tile, cdiv(geometry.outputs, tile.columns), geometry.positions)
        sizes = _window_sizes(geometry, source_vector, out_vector)
        constants = _product_constants(tile, geometry.depth, geometry.size, source_vector, out_vector) | {
            "TURNED": False
        }
    with on_device_of(x):
        if epilogue is None:
            reduction, moments = new_reduction(x, MOMENTS, geometry.outputs, grid, most_parts=2 * MERGED)
            ending = {"batches_tracked": batches_tracked, **reduction, **_applying(None)}
        else:
            ending, moments = _applying(epilogue) | NO_MOMENTS, None
        operands = window_source(x, source_vector), weight, matrix(out, out_vector)
        _launch(kernel[grid], *operands, *sizes, **_added(residual, out_vector), **ending, **constants)
    return moments


def input_gradient(geometry: Geometry, tile: Tile, gradient: Tensor, weight: Tensor, added: Tensor | None) -> Tensor:
    """The gradient of x, plus `added`. At stride 2, x's height and width are even."""
    out = _new_input_gradient(geometry, weight)
    source_vector, out_vector = vector_of(gradient), vector_of(out, out if added is None else added)
    taps, corners = (2, 4) if geometry.stride == 2 else (geometry.size, 1)
    grid = _grid(out, tile, cdiv(corners * geometry.inputs, tile.columns), geometry.positions)
    with on_device_of(out):
        _launch(
            conv_product[grid],
            matrix(gradient, source_vector),
            weight,
            matrix(out, out_vector),
            geometry.positions,
            *geometry.out_size * 2,
            1,
            geometry.outputs // source_vector,
            geometry.inputs // out_vector,
            **_added(added, out_vector),
            **_applying(None),
            **NO_MOMENTS,
            TURNED=True,
            **_product_constants(tile, taps**2 * geometry.outputs, taps, source_vector, out_vector),
        )
    return out


def _new_input_gradient(geometry: Geometry, like: Tensor) -> Tensor:
    return torch.empty(geometry[:4], dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


def gradients(
    geometry: Geometry,
    tile: Tile,
    x: Tensor,
    weight: Tensor,
    gradient: Tensor,
    *,
    through: ThroughNorm | None = None,
    of_input: bool = False,
    added: Tensor | None = None,
    of_bias: bool = False,
) -> tuple[Tensor | None, Tensor]:
    """The gradient of x plus `added`, if asked for, and the shares that `weight_gradient` adds up."""
    x_gradient = _new_input_gradient(geometry, weight) if of_input or geometry.is_depthwise else None
    source_vector, out_vector = vector_of(x), vector_of(gradient)
    if geometry.is_depthwise:
        kernel, (grid, sizes, constants) = conv_depthwise_gradients, _strips(geometry, x, tile)
    else:
        blocks = cdiv(geometry.outputs, tile.columns) * cdiv(geometry.depth, tile.depth)
        kernel, grid = conv_gradients, _grid(x, tile, blocks, geometry.positions)
        sizes = _window_sizes(geometry, source_vector, out_vector)
        constants = {"ROWS": tile.rows, "OUTPUTS": tile.columns, "TERMS": tile.depth, "STAGES": tile.stages}
        constants |= {
            "TAPS": geometry.size,
            "SOURCE_VECTOR": source_vector,
            "OUT_VECTOR": out_vector,
            "BIAS": int(of_bias),
        }
        # Hopper's fastest instruction needs 64 rows, so there the longer side of the weight's block goes first.
        constants |= {"SIDEWAYS": tile.depth > tile.columns and gpu_of(x).capability == 90, **_compiler_options(tile)}
    shares = x.new_empty((grid[1], geometry.outputs * (geometry.depth + of_bias)), dtype=torch.float32)
    with on_device_of(x):
        _launch(
            kernel[grid],
            window_source(x, source_vector),
            weight,
            matrix(gradient, out_vector),
            *sizes,
            shares,
            None if x_gradient is None else matrix(x_gradient, source_vector),
            **_added(added, source_vector),
            raw=through and matrix(through.raw, out_vector),
            norm=through and through.norm,
            parts=len(through.norm.sums) if through else 0,
            **(through.activation if through else NO_ACTIVATION),
            **constants,
        )
    return x_gradient, shares


def weight_gradient(shares: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the weight and of the bias. The second is empty if `shares` has none."""
    splits, elements = shares.shape
    total = weight.new_empty(elements)
    at_once, per_program = (8, 512) if splits <= 16 else (128, 32)
    with on_device_of(weight):
        conv_weight_gradient[(cdiv(elements, per_program),)](
            shares, total, splits, elements, SPLITS=at_once, ELEMENTS=per_program
        )
    return total.as_strided(weight.shape, weight.stride()), total[weight.numel() :]
