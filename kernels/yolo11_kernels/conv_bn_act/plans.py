"""Which passes of a convolution are ours, and their tiles. The modelled rule comes first in each list of candidates."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from yolo11_kernels.choices import choose
from yolo11_kernels.conv_bn_act.operands import VECTOR, Geometry
from yolo11_kernels.launch import Gpu, cdiv, gpu_of, next_power_of_2

# Where memory bounds a convolution by a wide margin, a plain kernel is as good as cuDNN's. This is 40% of the FLOPs
# that an H100 does for each byte that it moves.
MOST_FLOPS_PER_BYTE = 110
# With more outputs, one backward kernel took an H100 up to 1.7 times as long as separate launches.
MOST_FUSED_OUTPUTS = 128


class Tile(NamedTuple):
    """For a depthwise kernel, `rows` counts lanes and `columns` channels."""

    rows: int  # Positions.
    columns: int  # Channels of the result.
    depth: int  # Terms of a window.
    warps: int
    stages: int
    programs_per_sm: int


LIBRARY = Tile(0, 0, 0, 0, 0, 0)  # The pass is cuDNN's.


def tile_for(purpose: str, geometry: Geometry, x: Tensor) -> Tile | None:
    """None leaves the pass to cuDNN, or for "backward" to separate launches.

    `purpose` is "forward", "backward", "input_gradient" or "weight_gradient".
    """
    is_slice = x.stride(3) > geometry.inputs  # cuDNN would first copy it.
    key, candidates = _candidates(purpose, geometry, is_slice, gpu_of(x))
    tile = choose(f"conv_{purpose}", x.device.index, key, candidates) if candidates[1:] else candidates[0]
    return None if tile == LIBRARY else tile


@lru_cache(maxsize=4096)
def _candidates(purpose: str, geometry: Geometry, is_slice: bool, gpu: Gpu) -> tuple[tuple[int, ...], tuple[Tile, ...]]:
    key = geometry.positions.bit_length(), geometry.inputs, *geometry[4:], int(is_slice)
    if geometry.is_depthwise:
        tiles = _depthwise_tiles(purpose, geometry)
    elif purpose in ("backward", "weight_gradient"):
        tiles = _gradient_tiles(purpose == "backward", geometry, gpu)
    else:
        tiles = _product_tiles(purpose == "input_gradient", geometry, gpu)
    tiles = list(dict.fromkeys(tiles))
    return key, (*tiles, LIBRARY) if _is_bound_by_memory(purpose, geometry) else (LIBRARY, *tiles)


def _is_bound_by_memory(purpose: str, geometry: Geometry) -> bool:
    """Against the bytes that cuDNN's form moves. A fused pass also spares it one over the result."""
    if purpose == "backward" and not geometry.is_depthwise and geometry.outputs > MOST_FUSED_OUTPUTS:
        return False
    moved = geometry.inputs * geometry.stride**2 + geometry.outputs * (2 if purpose in ("forward", "backward") else 1)
    # A fused backward pass forms the gradient of a whole block of outputs, however few of them there are.
    outputs = next_power_of_2(geometry.outputs) if purpose == "backward" else geometry.outputs
    return geometry.depth * outputs <= MOST_FLOPS_PER_BYTE * moved


def _fitted(tiles: list[Tile], shared_bytes: Callable[[Tile], tuple[int, int]], gpu: Gpu) -> list[Tile]:
    """Each with as many of its programs on an SM as shared memory holds. Those that keep 8 warps there come first.

    `shared_bytes` gives what a tile needs for each stage, and besides.
    """
    fitted = []
    for tile in tiles:
        staged, other = shared_bytes(tile)
        # Hopper's tensor cores read shared memory while it is still in use by the last stage. Older ones use registers.
        needed = staged * max(tile.stages - (gpu.capability not in range(90, 120)), 1) + other + 1024
        if programs := min(tile.programs_per_sm, gpu.shared_bytes // needed):
            fitted.append(tile._replace(programs_per_sm=programs))
    return sorted(fitted, key=lambda tile: tile.warps * tile.programs_per_sm < 8)


def _product_tiles(turned: bool, geometry: Geometry, gpu: Gpu) -> list[Tile]:
    if turned and geometry.stride == 2 and (geometry.height % 2 or geometry.width % 2):
        return []
    channels, terms = geometry.outputs, geometry.depth
    if turned:
        channels = geometry.inputs * geometry.stride**2
        terms = geometry.outputs * (4 if geometry.stride == 2 else geometry.size**2)
    columns = 64 if channels % 128 == 64 else min(max(next_power_of_2(channels), 16), 128)
    whole, warps, is_hopper = max(next_power_of_2(terms), 32), max(columns // 16, 4), gpu.capability == 90
    tiles = []
    if whole <= 128:
        tall, short = Tile(128, columns, whole, warps, 3, 4 if columns <= 32 else 2), Tile(64, columns, whole, 4, 3, 4)
        short = short._replace(programs_per_sm=2) if columns == 128 else short
        tiles += [short, tall] if whole == 128 or columns == 128 or geometry.inputs < VECTOR else [tall, short]
    if whole <= 32:
        tiles.append(Tile(256, columns, whole, warps, 3, 2))
    else:
        depth = 64 if whole > 64 else 32
        large = Tile(
            128, columns, depth, 4 if is_hopper else warps, 3, {128: 2 if is_hopper else 1, 64: 3}.get(columns, 3)
        )
        small = Tile(64, min(columns, 64), depth, 4, 4, 3 if is_hopper else 2)
        leaves_gpu_idle = cdiv(geometry.positions, 128) * cdiv(channels, columns) < gpu.multiprocessors
        tiles += [small, large] if leaves_gpu_idle else [large, small]
        if columns <= 32:
            tiles += [Tile(128, columns, depth, 4, 1, 4), Tile(256, columns, 32, 4, 3, 3)]
        if whole == 256 and columns > 32:
            tiles.append(Tile(64, columns, 256, warps, 3, 2))

    def shared_bytes(tile: Tile) -> tuple[int, int]:
        windows, weights = 2 * tile.depth * tile.rows, 2 * tile.depth * tile.columns
        if terms > tile.depth:
            return windows + weights, 0
        return windows * (2 if geometry.inputs < VECTOR else 1), weights + tile.rows * tile.columns

    return _fitted(tiles, shared_bytes, gpu)


def _gradient_tiles(fused: bool, geometry: Geometry, gpu: Gpu) -> list[Tile]:
    outputs, terms = max(next_power_of_2(geometry.outputs), 16), max(next_power_of_2(geometry.depth), 32)
    if fused and (outputs > 256 or (geometry.size > 1 and geometry.inputs >= VECTOR)):
        return []
    # The largest block of the weight whose gradient fits in registers, then smaller ones.
    largest = 16384 if gpu.capability == 90 else 8192
    shapes = [(outputs, largest // outputs // part) for part in (1, 2, 4)]
    if not fused:
        shapes = [(min(outputs, 128), largest // 128), (min(outputs, 64), largest // 128), (min(outputs, 64), 64)]
    tiles = []
    for columns, most_depth in shapes:
        depth = min(max(most_depth, 32), terms, 64 if geometry.depth == 192 else 128)
        warps = 8 if columns * depth > 4096 or (fused and columns > 64) else 4
        if columns * depth <= 2048:
            tiles += [
                Tile(64, columns, depth, 4, 3, 4 if gpu.capability == 90 else 3),
                Tile(128, columns, depth, 4, 3, 2),
            ]
        else:
            tiles += [
                Tile(64, columns, depth, warps, 2 if columns == 256 else 3, 8 // warps),
                Tile(32, columns, depth, warps, 4, 8 // warps),
            ]
            tiles += [] if fused else [Tile(64, columns, depth, warps, 3, 12 // warps + warps // 8)]

    def shared_bytes(tile: Tile) -> tuple[int, int]:
        gradients, windows, weights = (
            2 * tile.rows * tile.columns,
            2 * tile.rows * tile.depth,
            2 * tile.columns * tile.depth,
        )
        if not fused:
            return gradients + windows, 0
        return 2 * gradients + windows, weights + (0 if gpu.capability in range(90, 120) else gradients)

    return _fitted(tiles, shared_bytes, gpu)


def _depthwise_tiles(purpose: str, geometry: Geometry) -> list[Tile]:
    channels = 64 if geometry.outputs % 64 == 0 else 16
    if purpose == "forward":
        shapes = (8, 4, 2), (4, 4, 4), (4, 1, 4), (2, 4, 6)
    elif purpose == "input_gradient":  # One kernel makes both gradients.
        return []
    else:
        shapes = (4, 4, 3), (4, 5, 2), (4, 1, 3), (2, 1, 5)
    return [Tile(128 * each // channels, channels, 0, 4, stages, programs) for each, stages, programs in shapes]
