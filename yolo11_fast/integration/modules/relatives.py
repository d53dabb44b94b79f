"""The swaps of the blocks that YOLOv8, v9, v10 and 12 have and YOLO11 has not."""

from typing import Any

from torch import Tensor, nn

from yolo11_fast import ops
from yolo11_fast.integration import compat
from yolo11_fast.integration.modules.block import BlockSwap
from yolo11_fast.integration.modules.blocks import AttentionSwap, C2PSASwap, pooling_obstacle, stock_block
from yolo11_fast.reference.blocks import Heads
from yolo11_fast.wiring import structure
from yolo11_fast.wiring.slots import Slot


def _yolo12_blocks() -> list[nn.Module]:
    has_them = hasattr(compat.find("nn.modules:block"), "A2C2f")
    return [stock_block("A2C2f", 64, 64, 1, True, 2, True)] if has_them else []


class AreaAttentionSwap(AttentionSwap):
    @staticmethod
    def stock_examples() -> list[nn.Module]:
        return _yolo12_blocks()

    @staticmethod
    def heads(block: Any) -> Heads:
        return Heads(block.num_heads, block.head_dim, block.head_dim**-0.5, max(block.area, 1))


class AreaBlockSwap(BlockSwap):
    part, children_names = "norm", ("attn", "mlp")
    fused = structure.area_block
    stock_examples = staticmethod(_yolo12_blocks)


class A2C2fSwap(BlockSwap):
    part, children_names = "norm", ("cv1", "cv2", "m")
    fused = structure.a2c2f
    stock_examples = staticmethod(_yolo12_blocks)

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return super().matches(module) and isinstance(module.m, nn.ModuleList) and hasattr(module, "gamma")


class C2Swap(C2PSASwap):
    fused = structure.c2

    @staticmethod
    def stock_examples() -> list[nn.Module]:
        return [stock_block("C2", 8, 8)]


class SPPElanSwap(BlockSwap):
    part, kernel_op, children_names = "pool", "sppf_pool", ("cv1", "cv2", "cv3", "cv4", "cv5")
    replaces_in_torch = ((nn.MaxPool2d, "forward"),)

    @staticmethod
    def stock_examples() -> list[nn.Module]:
        return [stock_block("SPPELAN", 8, 8, 4)]

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return super().matches(module) and isinstance(module.cv2, nn.MaxPool2d)

    def child_obstacle(self) -> str | None:
        return pooling_obstacle(self, ("cv2", "cv3", "cv4"), "cv5")

    def fused(self, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
        return structure.spp_elan(self, x, residual, slot, op=ops.sppf_pool)


class ElanSwap(BlockSwap):
    part, children_names = "norm", ("cv1", "cv2", "cv3", "cv4")
    fused = structure.elan

    @staticmethod
    def stock_examples() -> list[nn.Module]:
        return [stock_block("RepNCSPELAN4", 8, 8, 8, 4)]

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return tuple(module._modules) == cls.children_names and hasattr(module, "c")


class ADownSwap(BlockSwap):
    part, children_names = "norm", ("cv1", "cv2")
    fused = structure.adown

    @staticmethod
    def stock_examples() -> list[nn.Module]:
        return [stock_block("ADown", 8, 8)]

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return tuple(module._modules) == cls.children_names and hasattr(module, "c")

    @classmethod
    def input_width(cls, module: Any) -> int:
        return 2 * super().input_width(module)


class PSASwap(BlockSwap):
    part, children_names = "norm", ("cv1", "cv2", "attn", "ffn")
    fused = structure.psa

    @staticmethod
    def stock_examples() -> list[nn.Module]:
        return [stock_block("PSA", 128, 128)]


class CIBSwap(BlockSwap):
    part, children_names = "norm", ("cv1",)
    fused = structure.cib

    @staticmethod
    def stock_examples() -> list[nn.Module]:
        return [stock_block("CIB", 8, 8)]

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return tuple(module._modules) == cls.children_names and hasattr(module, "add")
