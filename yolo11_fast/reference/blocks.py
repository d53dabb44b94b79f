"""YOLO11's blocks in plain PyTorch. They load Ultralytics' `state_dict`s."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from yolo11_fast.reference.norm import BatchNormState
from yolo11_fast.reference.psa_attention import psa_attention
from yolo11_fast.reference.sppf_pool import sppf_pool
from yolo11_fast.wiring import structure
from yolo11_fast.wiring.inbox import exposed
from yolo11_fast.wiring.slots import Slot, Writer, run

# What a YOLO11 sets on every BatchNorm. A `state_dict` does not carry them.
NORM_EPS, NORM_MOMENTUM = 1e-3, 0.03


class Heads(NamedTuple):
    num_heads: int
    key_dim: int
    scale: float
    areas: int = 1


def psa_heads(block: Any) -> Heads:
    return Heads(block.num_heads, block.key_dim, block.scale)


def attend(op: Callable[..., Tensor], heads: Heads, block: Any, qkv: Tensor) -> Tensor:
    """Call `op`, which is `psa_attention` or its twin, with an attention block's positional branch."""
    conv, norm = block.pe.conv, block.pe._modules.get("bn")
    return op(
        qkv,
        conv.weight,
        **heads._asdict(),
        stencil_bias=conv.bias,
        norm=None if norm is None else BatchNormState.of(norm),
    )


class Conv(nn.Module):
    """Convolution, BatchNorm and an activation. `act` is a module, or true for SiLU, or false for none."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int = 1,
        stride: int = 1,
        *,
        groups: int = 1,
        act: bool | nn.Module = True,
    ) -> None:
        super().__init__()
        if not isinstance(act, bool | int | nn.Module | None):
            raise TypeError(f"act: expected True, False or a module such as torch.nn.ReLU(), got {act!r}")
        self.conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
        self.bn = nn.BatchNorm2d(outputs, NORM_EPS, NORM_MOMENTUM)
        self.act = act if isinstance(act, nn.Module) else nn.SiLU() if act else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.bn(self.conv(x)))


class _Block(Writer, nn.Module):
    conv_class: type[Conv] = Conv

    def forward(self, x: Tensor) -> Tensor:
        return exposed(self.write(x))


class Bottleneck(_Block):
    """Two 3×3 convolutions through the share `e` of the channels, added to the input if `shortcut` and `c1 == c2`."""

    def __init__(
        self, c1: int, c2: int, shortcut: bool = True, *, e: float = 0.5, act: bool | nn.Module = True
    ) -> None:
        super().__init__()
        self.cv1 = self.conv_class(c1, int(c2 * e), 3, act=act)
        self.cv2 = self.conv_class(int(c2 * e), c2, 3, act=act)
        self.add = shortcut and c1 == c2

    def write(self, x: Tensor, residual: Tensor | None = None, slot: Slot | None = None) -> Tensor:
        return structure.bottleneck(self, x, residual, slot)


class C3k(_Block):
    """`n` bottlenecks on half of the channels, beside a 1×1 convolution that makes the other half."""

    bottleneck_class: type[Bottleneck] = Bottleneck

    def __init__(self, c1: int, c2: int, n: int = 1, shortcut: bool = True, *, act: bool | nn.Module = True) -> None:
        super().__init__()
        half = c2 // 2
        self.cv1, self.cv2 = self.conv_class(c1, half, act=act), self.conv_class(c1, half, act=act)
        self.cv3 = self.conv_class(2 * half, c2, act=act)
        self.m = nn.Sequential(*(self.bottleneck_class(half, half, shortcut, e=1.0, act=act) for _ in range(n)))

    def write(self, x: Tensor, residual: Tensor | None = None, slot: Slot | None = None) -> Tensor:
        return structure.c3(self, x, residual, slot)


class C3k2(_Block):
    """A chain of `n` bottlenecks, or `C3k` blocks if `c3k`, on the share `e` of the channels, all joined."""

    bottleneck_class: type[Bottleneck] = Bottleneck
    c3k_class: type[C3k] = C3k

    def __init__(
        self,
        c1: int,
        c2: int,
        n: int = 1,
        c3k: bool = False,
        e: float = 0.5,
        *,
        shortcut: bool = True,
        act: bool | nn.Module = True,
    ) -> None:
        super().__init__()
        self.c = int(c2 * e)
        self.cv1 = self.conv_class(c1, 2 * self.c, act=act)
        self.cv2 = self.conv_class((2 + n) * self.c, c2, act=act)
        link = partial(self.c3k_class, n=2) if c3k else partial(self.bottleneck_class)
        self.m = nn.ModuleList(link(self.c, self.c, shortcut=shortcut, act=act) for _ in range(n))

    def write(self, x: Tensor, residual: Tensor | None = None, slot: Slot | None = None) -> Tensor:
        return structure.c2f(self, x, residual, slot)


class SPPF(_Block):
    """Half of the channels and three chained max-pools of size `k`, joined between two 1×1 convolutions."""

    pool = staticmethod(sppf_pool)

    def __init__(self, c1: int, c2: int, k: int = 5, *, act: bool | nn.Module = True) -> None:
        super().__init__()
        self.cv1 = self.conv_class(c1, c1 // 2, act=act)
        self.cv2 = self.conv_class(4 * (c1 // 2), c2, act=act)
        self.k = k

    def write(self, x: Tensor, residual: Tensor | None = None, slot: Slot | None = None) -> Tensor:
        return run(self.cv2, self.pool(run(self.cv1, x), self.k), residual, slot)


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
        return structure.attention(self, x, residual, slot, op=partial(attend, psa_attention, psa_heads(self)))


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
