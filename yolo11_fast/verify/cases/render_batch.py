"""Rows for `render_batch`: mosaics of noise, the hardest content for rounding, under random warps."""

from functools import partial
from math import prod
from typing import Any, Literal

import torch

from yolo11_fast.ops.render_batch import render_batch
from yolo11_fast.reference import render_batch as reference
from yolo11_fast.verify.case import ALL_DTYPES, Case, Inputs


def make(
    dtype: torch.dtype,
    device: torch.device,
    *,
    batch: int,
    shape: tuple[int, int, int],
    layer_count: int = 1,
    tilt: float = 0.0,
    pastes: bool = False,
    memory_format: torch.memory_format = torch.channels_last,
) -> Inputs:
    """`tilt` is how far the warps turn, shear and lean; at 0 they only scale and shift, as by default."""
    channels, height, width = shape
    side = max(height, width)
    slot = side * side * channels
    slots = min(4 * batch, 128)
    each_layer = (batch, layer_count)

    centre = torch.randint(side // 2, side * 3 // 2, (*each_layer, 1, 2))
    extent = torch.randint(side // 2, side + 1, (*each_layer, 4, 2))
    corner = centre - extent * torch.tensor([[1, 1], [0, 1], [1, 0], [0, 0]])
    start = torch.randint(slots, (*each_layer, 4, 1)) * slot
    tiles = torch.cat((start, extent[..., :1] * channels, corner, corner + extent), -1)

    matrices = torch.eye(3).repeat(*each_layer, 1, 1)
    matrices[..., :2, :2] /= torch.rand(*each_layer, 1, 1) + 0.5
    matrices[..., :2, :2] += tilt * torch.randn(*each_layer, 2, 2)
    matrices[..., 2, :2] = tilt * torch.randn(*each_layer, 2) / side
    middle = torch.tensor([width / 2, height / 2])
    matrices[..., :2, 2] = side * (0.9 + 0.2 * torch.rand(*each_layer, 2)) - matrices[..., :2, :2] @ middle
    # A base, a mixup that every other sample skips, and a cutmix.
    whole = [0, 0, width, height]
    showing = torch.tensor([[1, *whole], [0.47, *whole], [1, width // 5, height // 3, width // 2, height]])
    layers = torch.cat((matrices.flatten(2), showing[:layer_count].expand(batch, -1, -1)), -1)
    layers[1::2, 1:2, 9] = 0

    switches = torch.rand(batch, 4) < torch.tensor([0.5, 0.5, 0.7, 0.9])
    finishes = torch.cat((switches, torch.randint(-180, 180, (batch, 1)), 0.3 + 1.4 * torch.rand(batch, 2)), 1)
    # Every other sample has its hue stretched and its levels shifted, as older releases of Ultralytics do.
    older = (torch.rand(batch, 3) - 0.5) * torch.tensor([1, 200, 200]) * (torch.arange(batch)[:, None] % 2)
    finishes = torch.cat((finishes, older), 1)
    stencils = {}
    if pastes:  # Noise over the middle of each canvas. The last one runs past the end of the stencils.
        paste = torch.tensor([0, side // 8, side // 2, side // 2, side * 3 // 2, side * 3 // 2, 2 * side - 1])
        places = paste.repeat(*each_layer, 1)
        places[..., 0] = torch.arange(batch * layer_count).view(each_layer) * side
        bits = torch.randint(256, (side * side // 8,), dtype=torch.uint8, device=device)
        stencils = {"stencils": bits, "pastes": places.to(device)}
    return stencils | {
        "pool": torch.randint(256, (slots * slot,), dtype=torch.uint8, device=device),
        "tiles": tiles.to(device),
        "layers": layers.to(device),
        "finishes": finishes.to(device),
        "shape": shape,
        "dtype": dtype,
        "memory_format": memory_format,
    }


def _row(
    name: str, tag: Literal["tiny", "edge", "model"], batch: int, shape: tuple[int, int, int], **options: Any
) -> Case:
    return Case(
        op="render_batch",
        name=name,
        tag=tag,
        dtypes=options.pop("dtypes", ALL_DTYPES),
        compiled=options.pop("compiled", False),
        make=partial(make, batch=batch, shape=shape, **options),
        fused=render_batch,
        twin=reference.render_batch,
        launches=(1, 0),
        least_bytes=lambda element_size: (batch * prod(shape) * (1 + element_size), 0),
        discrete=True,
    )


_FP32 = (torch.float32,)
CASES = [
    _row("mosaic", "tiny", 1, (3, 24, 72)),
    _row("mixed-perspective", "edge", 2, (3, 70, 40), layer_count=3, tilt=0.3, dtypes=_FP32),
    _row("past-the-horizon", "edge", 2, (3, 32, 32), tilt=3.0, dtypes=_FP32),
    _row("levels-nchw", "edge", 3, (3, 20, 28), memory_format=torch.contiguous_format, dtypes=(torch.uint8,)),
    _row("pasted", "edge", 2, (3, 32, 40), layer_count=3, tilt=0.1, pastes=True, dtypes=_FP32),
    _row("grey", "edge", 2, (1, 32, 32), tilt=0.1, dtypes=_FP32),
    _row("4-channels", "edge", 1, (4, 32, 32), layer_count=3, tilt=0.1, dtypes=_FP32),
    _row("10-channels", "edge", 1, (10, 16, 16), dtypes=_FP32),
    _row("b16-640", "model", 16, (3, 640, 640), compiled=True),
    _row("b64-640", "model", 64, (3, 640, 640)),
    _row("b128-320", "model", 128, (3, 320, 320)),
    _row("b1-1280", "model", 1, (3, 1280, 1280)),
    _row("b3-608x352-nchw", "model", 3, (3, 352, 608), memory_format=torch.contiguous_format),
    _row("b16-640-mixed-perspective", "model", 16, (3, 640, 640), layer_count=3, tilt=0.2),
    _row("b16-640-pasted", "model", 16, (3, 640, 640), pastes=True),
    _row("b16-640-grey", "model", 16, (1, 640, 640)),
    _row("b16-640-4-channels", "model", 16, (4, 640, 640)),
]
