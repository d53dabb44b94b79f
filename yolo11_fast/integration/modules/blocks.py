"""Swaps of the blocks that take one map and return one."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from yolo11_fast import ops
from yolo11_fast.graph.arguments import autocast_dtype
from yolo11_fast.integration.modules.base import ModuleSwap, Trial
from yolo11_fast.integration.modules.first_call import block_fault, check_once
from yolo11_fast.integration.modules.replica import is_forward_only, observe_block
from yolo11_fast.integration.plan import Plan
from yolo11_fast.nn import layers
from yolo11_fast.wiring import structure
from yolo11_fast.wiring.slots import Slot, Writer, plus

# No layer of a block writes more than this many times the block's input. YOLO11x's first one comes closest.
MOST_GROWTH = 8


class BlockSwap(ModuleSwap, Writer):
    def fused(self, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not self._passes_first_call(x):
            return super().forward(x, *args, **kwargs)
        return self.fused(x, None, None)

    def write(self, x: Tensor, residual: Tensor | None = None, slot: Slot | None = None) -> Tensor:
        """Called by an enclosing block, whose own first call has covered this one."""
        return self.fused(x, residual, slot) if self._fuses(x) else plus(self.forward(x), residual)

    def _fuses(self, x: Any) -> bool:
        return self.takes(x) and x.ndim == 4 and not self.child_obstacle()

    def _passes_first_call(self, x: Any) -> bool:
        if not self._fuses(x):
            return False
        if self.part == "norm" and not ops.batch_norm_act_pays(x.expand(MOST_GROWTH, -1, -1, -1, -1)):
            return False  # Stock's code calls any attention or pool inside, which then decides for itself.
        if not torch.compiler.is_compiling():
            gradients, autocast = torch.is_grad_enabled(), autocast_dtype(x.device)
            key = (self._fast_serial, x.device, x.dtype, autocast, self.training, gradients, self._is_folded())
            if key not in self._fast_plan.passed:
                find_fault = partial(block_fault, self, x, gradients=gradients, autocast=autocast)
                check_once(self._fast_plan, key, type(self).__name__, x, find_fault)
        return not self._fast_plan.failure

    def _is_folded(self) -> bool:
        first = self
        while "conv" not in first._modules and first._modules:
            first = next(iter(first._modules.values()))
        return "bn" not in first._modules

    @classmethod
    def trials(cls, module: Any) -> Iterator[Trial]:
        first = next(layer for layer in module.modules() if isinstance(layer, nn.Conv2d))

        def trial(replica: nn.Module, x: Tensor, training: bool) -> dict[str, Tensor]:
            return observe_block(
                replica.train(training), x, gradients=training and not is_forward_only(), autocast=None
            )

        # The large input reaches clamps and saturations.
        for training, amplitude in ((True, 1), (False, 1), (False, 8)):
            yield partial(trial, x=amplitude * torch.randn(2, first.in_channels, 9, 10), training=training)


class ConvSwap(BlockSwap):
    part, children_names, settings = "norm", ("conv", "act"), ("bn",)
    replaces = ("forward", "forward_fuse")

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return (
            super().matches(module)
            and isinstance(module.conv, nn.Conv2d)
            and ("bn" in module._modules or "forward" in vars(module))
        )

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
        if not self._passes_first_call(x):
            return super().forward_fuse(x)
        return layers.folded_conv_block(self, x, None, None)

    def fused(self, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
        block = layers.folded_conv_block if "forward" in self.__dict__ else layers.conv_block
        return block(self, x, residual, slot)


def _folded_trial(replica: Any, x: Tensor) -> dict[str, Tensor]:
    replica.conv.bias = nn.Parameter(torch.linspace(-1, 1, replica.conv.out_channels))
    with torch.no_grad():
        return {"output after fuse()": replica.forward_fuse(x)}


class AttentionSwap(BlockSwap):
    part, children_names = "attention", ("qkv", "proj", "pe")
    settings = ("num_heads", "key_dim", "head_dim", "scale", "format")

    @classmethod
    def install(cls, module: Any, plan: Plan) -> None:
        super().install(module, plan)
        module._fast_branch_class = module.pe.__class__

    def child_obstacle(self) -> str | None:
        return layers.attention_obstacle(self, self._fast_branch_class)

    def fused(self, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
        return layers.attention_block(self, x, residual, slot)


class PoolSwap(BlockSwap):
    part, children_names, settings = "pool", ("cv1", "cv2", "m"), ("n", "add")

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return super().matches(module) and isinstance(module.m, nn.MaxPool2d)

    def child_obstacle(self) -> str | None:
        pool, size = self.m, getattr(self.m, "kernel_size", None)
        if reason := layers.child_obstacle("m", pool, (nn.MaxPool2d,)):
            return reason
        keeps_size = isinstance(size, int) and (pool.stride, 2 * pool.padding, pool.dilation) == (1, size - 1, 1)
        return None if keeps_size and not pool.return_indices else "m is not a square pool of stride 1"

    def fused(self, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
        return structure.sppf(self, x, residual, slot, op=ops.sppf_pool)


class PSABlockSwap(BlockSwap):
    part, children_names, settings = "norm", ("attn", "ffn"), ("add",)
    fused = structure.psa_block


class C2PSASwap(BlockSwap):
    part, children_names, settings = "norm", ("cv1", "cv2", "m"), ("c",)
    fused = structure.c2psa

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return super().matches(module) and isinstance(module.m, nn.Sequential) and hasattr(module, "c")


class C2fSwap(BlockSwap):
    part, children_names, settings = "norm", ("cv1", "cv2", "m"), ("c",)
    fused = structure.c2f

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return super().matches(module) and isinstance(module.m, nn.ModuleList)


class C3Swap(BlockSwap):
    part, children_names = "norm", ("cv1", "cv2", "cv3", "m")
    fused = structure.c3


class BottleneckSwap(BlockSwap):
    part, children_names, settings = "norm", ("cv1", "cv2"), ("add",)
    fused = structure.bottleneck

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return super().matches(module) and hasattr(module, "add") and "m" not in module._modules


BLOCK_SWAPS = (ConvSwap, AttentionSwap, PoolSwap, PSABlockSwap, C3Swap, C2PSASwap, C2fSwap, BottleneckSwap)
