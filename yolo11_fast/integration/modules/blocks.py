"""The swaps of YOLO11's blocks. Each says how its module is built, gives examples of it, and names its fused form."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from yolo11_fast import ops
from yolo11_fast.integration import compat
from yolo11_fast.integration.modules.block import BlockSwap
from yolo11_fast.integration.modules.check import Trial
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import stock_class
from yolo11_fast.nn import layers
from yolo11_fast.reference.blocks import psa_heads
from yolo11_fast.wiring import structure
from yolo11_fast.wiring.attachments import attachment
from yolo11_fast.wiring.inbox import exposed
from yolo11_fast.wiring.slots import Slot

_CONV_LAYERS = (
    *((layer, "forward") for layer in (nn.Conv2d, nn.BatchNorm2d, *layers.ACTIVATIONS)),
    (nn.Conv2d, "_conv_forward"),
)


def stock_block(name: str, *arguments: Any) -> Any:
    return compat.find(f"nn.modules.block:{name}")(*arguments)


class ConvSwap(BlockSwap):
    part, children_names = "norm", ("conv", "act")
    replaces, replaces_in_torch = ("forward", "forward_fuse", "__call__"), _CONV_LAYERS

    @staticmethod
    def stock_examples() -> list[nn.Module]:
        return [stock_block("Conv", 4, 6, 3)]

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        is_normalised = "bn" in module._modules or "forward" in vars(module)
        return super().matches(module) and isinstance(module.conv, nn.Conv2d) and is_normalised

    @classmethod
    def trials(cls, module: Any) -> Iterator[Trial]:
        yield from super().trials(module)
        if hasattr(module, "forward_fuse"):
            yield partial(_folded_trial, x=4 * torch.randn(2, module.conv.in_channels, 9, 10))

    def _fuses(self, x: Any) -> bool:
        # The layers ask about their children themselves, and only for inputs that are large enough to fuse.
        return self.takes(x) and x.ndim == 4

    def child_obstacle(self) -> str | None:
        return layers.conv_obstacle(self)

    def forward_fuse(self, x: Tensor) -> Tensor:
        if not self.writes_alone(x):
            return super().forward_fuse(x)
        return exposed(self.recorded(layers.folded_conv_block, self, x, None, None))

    def fused(self, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
        block = layers.folded_conv_block if "forward" in self.__dict__ else layers.conv_block
        return block(self, x, residual, slot)


def _folded_trial(replica: Any, x: Tensor) -> dict[str, Tensor]:
    replica.conv.bias = nn.Parameter(torch.linspace(-1, 1, replica.conv.out_channels))
    with torch.no_grad():
        return {"output after fuse()": replica.forward_fuse(x)}


class AttentionSwap(BlockSwap):
    part, kernel_op, children_names = "attention", "psa_attention", ("qkv", "proj", "pe")
    heads = staticmethod(psa_heads)

    @staticmethod
    def stock_examples() -> list[nn.Module]:
        return [stock_block("Attention", 16, 2)]

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return super().matches(module) and hasattr(module, "area") == (cls is not AttentionSwap)

    @classmethod
    def install(cls, module: Any, plan: Plan) -> None:
        super().install(module, plan)
        plan.recognise(ConvSwap.role, module.pe, probing=False)  # Nothing new is recognised under `torch.compile`.

    def child_obstacle(self) -> str | None:
        if reason := layers.attention_obstacle(self, stock_class(self.pe)):
            return reason
        return None if self._fast_plan.recognise(ConvSwap.role, self.pe) else "pe is not a plain Conv block"

    def fused(self, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
        return layers.attention_block(self, self.heads(self), x, residual, slot)


def pooling_obstacle(block: Any, pool_names: tuple[str, ...], reader_name: str) -> str | None:
    """Why `sppf_pool` may not stand in for a chain of pools and the concatenation of their results, or None."""
    size, reader = getattr(block._modules[pool_names[0]], "kernel_size", None), block._modules[reader_name]
    for name in pool_names:
        if reason := layers.child_obstacle(name, pool := block._modules[name], (nn.MaxPool2d,)):
            return reason
        geometry = pool.kernel_size, pool.stride, 2 * pool.padding, pool.dilation, pool.return_indices
        if not isinstance(size, int) or geometry != (size, 1, size - 1, 1, False):
            return f"{name} is not a square pool of stride 1 and of the block's size"
    # Pruning libraries hook each convolution, and then look for the concatenation before it in autograd's graph.
    attached = attachment(reader._modules.get("conv", reader))
    return attached and f"{reader_name}.conv has {attached}"


class PoolSwap(BlockSwap):
    part, kernel_op, children_names = "pool", "sppf_pool", ("cv1", "cv2", "m")
    replaces_in_torch = ((nn.MaxPool2d, "forward"),)

    @staticmethod
    def stock_examples() -> list[nn.Module]:
        return [stock_block("SPPF", 8, 8)]

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return super().matches(module) and isinstance(module.m, nn.MaxPool2d)

    def child_obstacle(self) -> str | None:
        reads = self.code_verdict().facts.get("reads", ())
        if (getattr(self, "n", 3) != 3 and "n" not in reads) or (getattr(self, "add", False) and "add" not in reads):
            return "it has an `n` or an `add` that its code ignores"
        return pooling_obstacle(self, ("m",), "cv2")

    def fused(self, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
        return structure.sppf(self, x, residual, slot, op=ops.sppf_pool)


class PSABlockSwap(BlockSwap):
    part, children_names = "norm", ("attn", "ffn")
    fused = structure.psa_block

    @staticmethod
    def stock_examples() -> list[nn.Module]:
        return [stock_block("PSABlock", 16, 0.5, 2)]

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return super().matches(module) and hasattr(module, "add")


class C2PSASwap(BlockSwap):
    part, children_names = "norm", ("cv1", "cv2", "m")
    fused = structure.c2psa

    @staticmethod
    def stock_examples() -> list[nn.Module]:
        return [stock_block("C2PSA", 128, 128)]

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return super().matches(module) and not isinstance(module.m, nn.ModuleList) and hasattr(module, "c")


class C2fSwap(BlockSwap):
    part, children_names = "norm", ("cv1", "cv2", "m")
    fused = structure.c2f

    @staticmethod
    def stock_examples() -> list[nn.Module]:
        return [stock_block("C3k2", 8, 8, 2)]

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return super().matches(module) and isinstance(module.m, nn.ModuleList) and not hasattr(module, "gamma")


class C3Swap(BlockSwap):
    part, children_names = "norm", ("cv1", "cv2", "cv3", "m")
    fused = structure.c3

    @staticmethod
    def stock_examples() -> list[nn.Module]:
        return [stock_block("C3k", 8, 8, 2)]


class BottleneckSwap(BlockSwap):
    part, children_names = "norm", ("cv1", "cv2")
    fused = structure.bottleneck

    @staticmethod
    def stock_examples() -> list[nn.Module]:
        return [stock_block("Bottleneck", 8, 8)]

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return super().matches(module) and hasattr(module, "add") and "m" not in module._modules
