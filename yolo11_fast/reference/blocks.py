"""YOLO11's Conv and attention blocks in plain PyTorch. They load Ultralytics' `state_dict`s."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from yolo11_fast.reference.norm import BatchNormState
from yolo11_fast.reference.psa_attention import psa_attention
from yolo11_fast.wiring import structure
from yolo11_fast.wiring.slots import Slot, Writer

# What a YOLO11 sets on every BatchNorm. A `state_dict` does not carry them.
NORM_EPS, NORM_MOMENTUM = 1e-3, 0.03


def attend(op: Callable[..., Tensor], block: Any, qkv: Tensor) -> Tensor:
    """Call `op`, which is `psa_attention` or its twin, with an attention block's settings and positional branch."""
    conv, norm = block.pe.conv, block.pe._modules.get("bn")
    return op(
        qkv,
        conv.weight,
        num_heads=block.num_heads,
        key_dim=block.key_dim,
        scale=block.scale,
        stencil_bias=conv.bias,
        norm=None if norm is None else BatchNormState.of(norm),
    )


class Conv(nn.Module):
    """Convolution, BatchNorm and, unless `act` is false, SiLU."""

    def __init__(self, inputs: int, outputs: int, size: int = 1, *, groups: int = 1, act: bool = True) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, groups=groups, bias=False)
        self.bn = nn.BatchNorm2d(outputs, NORM_EPS, NORM_MOMENTUM)
        self.act = nn.SiLU() if act else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.bn(self.conv(x)))


class _Block(Writer, nn.Module):
    conv_class: type[Conv] = Conv

    def forward(self, x: Tensor) -> Tensor:
        return self.write(x)


class Attention(_Block):
    """Multi-head self-attention over the positions of a map, plus a depthwise 3×3 positional branch."""

    def __init__(self, dim: int, num_heads: int = 8, attn_ratio: float = 0.5) -> None:
        super().__init__()
        if num_heads < 1 or dim % num_heads:
            raise ValueError(f"num_heads: expected a divisor of dim={dim}, got {num_heads}")
        self.num_heads, self.head_dim = num_heads, dim // num_heads
        self.key_dim = int(self.head_dim * attn_ratio)
        if self.key_dim < 1:
            raise ValueError(f"attn_ratio: expected at least 1/{self.head_dim}, got {attn_ratio}")
        self.scale = self.key_dim**-0.5
        self.qkv = self.conv_class(dim, dim + 2 * num_heads * self.key_dim, act=False)
        self.proj = self.conv_class(dim, dim, act=False)
        self.pe = self.conv_class(dim, dim, 3, groups=dim, act=False)

    def write(self, x: Tensor, residual: Tensor | None = None, slot: Slot | None = None) -> Tensor:
        return structure.attention(self, x, residual, slot, op=partial(attend, psa_attention))


class PSABlock(_Block):
    """Attention, then a two-layer 1×1 feed-forward, each added to its input if `shortcut`."""

    attention_class: type[Attention] = Attention

    def __init__(self, c: int, attn_ratio: float = 0.5, num_heads: int = 4, shortcut: bool = True) -> None:
        super().__init__()
        self.attn = self.attention_class(c, num_heads, attn_ratio)
        self.ffn = nn.Sequential(self.conv_class(c, 2 * c), self.conv_class(2 * c, c, act=False))
        self.add = shortcut

    def write(self, x: Tensor, residual: Tensor | None = None, slot: Slot | None = None) -> Tensor:
        return structure.psa_block(self, x, residual, slot)


class C2PSA(_Block):
    """`n` PSA blocks on the share `e` of the channels, between two 1×1 convolutions."""

    block_class: type[PSABlock] = PSABlock

    def __init__(self, c1: int, c2: int, n: int = 1, e: float = 0.5) -> None:
        super().__init__()
        if c1 != c2:
            raise ValueError(f"c2: expected as many channels as c1={c1}, got {c2}")
        self.c = int(c1 * e)
        self.cv1 = self.conv_class(c1, 2 * self.c)
        self.cv2 = self.conv_class(2 * self.c, c2)
        self.m = nn.Sequential(*(self.block_class(self.c, num_heads=max(1, self.c // 64)) for _ in range(n)))

    def write(self, x: Tensor, residual: Tensor | None = None, slot: Slot | None = None) -> Tensor:
        return structure.c2psa(self, x, residual, slot)
