"""Rows for `psa_attention`, and the other ways to compute it that it is timed against."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from yolo11_fast.ops.psa_attention import psa_attention
from yolo11_fast.reference import psa_attention as reference
from yolo11_fast.reference.norm import BatchNormState
from yolo11_fast.verify.case import Case, Inputs
from yolo11_fast.verify.cases.batch_norm_act import Layout, channel_slice, channels_last, cropped, nchw


@dataclass(frozen=True)
class Block:
    """Makes the inputs of one call. Parameters are fp32, as under autocast."""

    batch: int
    heads: int
    size: tuple[int, int]
    key_dim: int = 32
    head_dim: int = 64
    layout: Layout = channels_last
    # "frozen" is eval mode with only `qkv` taking a gradient. "inference" is folded, with nothing taking one.
    mode: Literal["training", "eval", "frozen", "folded", "inference"] = "training"
    momentum: float | None = 0.03
    areas: int = 1
    stencil_size: int = 3

    def __call__(self, dtype: torch.dtype, device: torch.device) -> Inputs:
        channels, trainable = self.heads * self.head_dim, self.mode not in ("frozen", "inference")
        qkv = torch.randn(self.batch, channels + 2 * self.heads * self.key_dim, *self.size, device=device)
        side = self.stencil_size
        # Every dtype holds these weights exactly, so that a twin which rounds them earns no extra tolerance.
        stencil = (torch.randn(channels, 1, side, side, device=device) / side).bfloat16().float()

        def per_channel(takes_gradient: bool = False) -> Tensor:
            return (0.5 + torch.rand(channels, device=device)).requires_grad_(takes_gradient)

        inputs: Inputs = {
            "qkv": self.layout(qkv.add_(0.25).to(dtype)).requires_grad_(self.mode != "inference"),
            "stencil": stencil.requires_grad_(trainable),
            "num_heads": self.heads,
            "key_dim": self.key_dim,
            "areas": self.areas,
        }
        if self.mode in ("folded", "inference"):
            return inputs | {"stencil_bias": per_channel(trainable)}
        affine, running = (per_channel(trainable), per_channel(trainable)), (per_channel(), per_channel())
        counter = torch.full((), 2, device=device)
        return inputs | {
            "norm": BatchNormState(*affine, *running, counter, self.mode == "training", self.momentum, eps=1e-3)
        }

    @property
    def rows(self) -> int:
        return self.batch * self.heads * self.size[0] * self.size[1]

    def least_bytes(self, itemsize: int) -> tuple[int, int]:
        qkv, output = (self.rows * itemsize * width for width in (2 * self.key_dim + self.head_dim, self.head_dim))
        return qkv + output, 0 if self.mode == "inference" else 2 * qkv + output

    @property
    def flops(self) -> tuple[int, int]:
        """Two matrix products forward and four backward. Recomputed scores do not count."""
        forward = 2 * self.rows * self.size[0] * self.size[1] // self.areas * (self.key_dim + self.head_dim)
        return forward, 0 if self.mode == "inference" else 2 * forward


def _unfused(
    mix: Callable[[Tensor, Tensor, Tensor], Tensor],
    qkv: Tensor,
    stencil: Tensor,
    *,
    num_heads: int,
    key_dim: int,
    areas: int,
    stencil_bias: Tensor | None = None,
    norm: BatchNormState | None = None,
) -> Tensor:
    """`mix` maps query, key and value, each (B·areas, heads, channels, N / areas), to a tensor shaped like the last."""
    batch, _, height, width = qkv.shape
    heads = qkv.flatten(2).mT.reshape(batch * areas, height * width // areas, num_heads, -1).permute(0, 2, 3, 1)
    query, key, value = heads.split((key_dim, key_dim, heads.shape[2] - 2 * key_dim), 2)

    def as_image(part: Tensor) -> Tensor:
        return part.unflatten(0, (batch, areas)).permute(0, 2, 3, 1, 4).reshape(batch, -1, height, width)

    return as_image(mix(query, key, value)) + reference.positional_branch(as_image(value), stencil, stencil_bias, norm)


def _with_score_matrix(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    scores = (query * query.shape[2] ** -0.5).mT @ key
    # CUDA's autocast, under which stock trains, gives softmax an fp32 result.
    shares = scores.softmax(
        -1, dtype=torch.promote_types(scores.dtype, torch.float32) if scores.requires_grad else None
    )
    return value @ shares.to(value.dtype).mT


def _with_sdpa(*parts: Tensor) -> Tensor:
    query, key, value = (_dense_rows(part.mT) for part in parts)
    return functional.scaled_dot_product_attention(query, key, value).mT


def _with_padded_sdpa(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """PyTorch's FlashAttention takes only queries and keys that are as wide as the values."""
    padding = (0, value.shape[2] - query.shape[2])
    queries, keys = (_dense_rows(functional.pad(part.mT, padding)) for part in (query, key))
    return functional.scaled_dot_product_attention(queries, keys, _dense_rows(value.mT), scale=key.shape[2] ** -0.5).mT


def _dense_rows(rows: Tensor) -> Tensor:
    return rows if rows.stride(3) == 1 else rows.contiguous()


PEERS: dict[str, Callable[..., Tensor]] = {
    "stock": partial(_unfused, _with_score_matrix),
    "sdpa": partial(_unfused, _with_sdpa),
    "padded sdpa": partial(_unfused, _with_padded_sdpa),
    # The twin keeps channels-last tensors so, where the two above copy them to NCHW as stock does.
    "channels-last sdpa": reference.psa_attention,
}


def _row(tag: Literal["tiny", "edge", "model"], name: str, block: Block, **options: Any) -> Case:
    launches = (3 if block.mode == "training" else 1 + (block.stencil_size > 3), 4 * (block.mode != "inference"))
    options |= {"launches": launches, "least_bytes": block.least_bytes, "flops": block.flops, "peers": PEERS}
    return Case("psa_attention", name, tag, block, psa_attention, reference.psa_attention, **options)


FP32, FP16 = {"dtypes": (torch.float32,)}, {"dtypes": (torch.float16,)}
PRODUCTS = ("attention_forward", "attention_query_gradient", "attention_key_value_gradient")
HEADS = {"n": 2, "s": 4, "x": 6}
# By scale and level of YOLO12: heads, areas and stride.
AREA_LEVELS = {
    "n-p4": (2, 4, 16),
    "n-p5": (4, 1, 32),
    "s-p4": (4, 4, 16),
    "s-p5": (8, 1, 32),
    "x-p4": (12, 4, 16),
    "x-p5": (12, 1, 32),
}
AreaBlock = partial(Block, head_dim=32, stencil_size=7)

CASES = [
    _row("tiny", "training", Block(1, 2, (7, 10))),
    _row("tiny", "eval", Block(2, 1, (3, 5), mode="eval"), **FP32),
    _row("tiny", "inference", Block(1, 2, (7, 10), mode="inference")),
    _row("tiny", "areas", AreaBlock(2, 2, (12, 14), areas=2), **FP16),
    _row("edge", "areas-that-split-rows", AreaBlock(1, 1, (4, 6), areas=3, mode="inference"), **FP16),
    _row(
        "edge", "areas-nchw-5x5", AreaBlock(1, 1, (4, 8), areas=2, stencil_size=5, layout=nchw, mode="folded"), **FP16
    ),
    _row("edge", "frozen", Block(1, 2, (3, 5), mode="frozen"), **FP16),
    _row("edge", "folded", Block(2, 1, (3, 5), mode="folded"), **FP32),
    _row("edge", "cumulative-average", Block(2, 1, (3, 5), momentum=None), **FP32),
    _row("edge", "pruned", Block(2, 2, (5, 4), key_dim=25, head_dim=50), dtypes=(torch.float32, torch.float16)),
    _row("edge", "widest", Block(1, 1, (6, 7), key_dim=128, head_dim=128), **FP16),
    _row("edge", "one-channel-heads", Block(1, 3, (3, 4), key_dim=1, head_dim=1), **FP32),
    _row("edge", "one-position", Block(3, 1, (1, 1), mode="eval"), **FP32),
    _row("edge", "one-column", Block(1, 1, (9, 1)), **FP32),
    _row("edge", "whole-tiles", Block(1, 1, (2, 64), key_dim=8, head_dim=16), **FP32),
    _row("edge", "nchw", Block(2, 1, (5, 4), layout=nchw), **FP16),
    _row("edge", "channel-slice", Block(1, 2, (5, 4), layout=channel_slice), **FP32),
    _row("edge", "cropped", Block(2, 1, (5, 4), layout=cropped), **FP32),
    _row("model", "n-b16-640px", Block(16, 2, (20, 20)), compiled=True, tensor_cores=PRODUCTS, wide_loads=PRODUCTS),
    *(
        _row("model", f"{scale}-b{batch}-{pixels}px", Block(batch, heads, (pixels // 32, pixels // 32)))
        for scale, heads in HEADS.items()
        for batch in (16, 64)
        for pixels in (640, 1280)
        if (scale, batch, pixels) != ("n", 16, 640)
    ),
    _row("model", "12n-p4-b3-608x352", AreaBlock(3, 2, (22, 38), areas=4), compiled=True, tensor_cores=PRODUCTS),
    _row("model", "12n-p4-b16-nchw", AreaBlock(16, 2, (40, 40), areas=4, layout=nchw)),
    _row("model", "12n-p4-b1-inference", AreaBlock(1, 2, (40, 40), areas=4, mode="inference")),
    _row("model", "n-b1-640px", Block(1, 2, (20, 20))),
    _row("model", "n-b3-608x352", Block(3, 2, (11, 19))),
    _row("model", "n-b128-320px", Block(128, 2, (10, 10))),
    _row("model", "n-b16-nchw", Block(16, 2, (20, 20), layout=nchw)),
    _row("model", "n-b3-608x352-nchw", Block(3, 2, (11, 19), layout=nchw)),
    _row("model", "pruned-b16", Block(16, 2, (20, 20), key_dim=25, head_dim=50)),
    _row("model", "head-128-b16", Block(16, 2, (20, 20), key_dim=64, head_dim=128)),
    _row("model", "n-b1-inference", Block(1, 2, (20, 20), mode="inference")),
    _row("model", "x-b32-inference", Block(32, 6, (20, 20), mode="inference")),
    *(
        _row("model", f"12{level}-b16-{pixels}px", AreaBlock(16, heads, (pixels // stride,) * 2, areas=areas))
        for level, (heads, areas, stride) in AREA_LEVELS.items()
        for pixels in (640, 1280)
    ),
]
