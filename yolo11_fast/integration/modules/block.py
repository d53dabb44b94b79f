"""The base of the swaps of blocks, which take one map and return one."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from yolo11_fast import ops
from yolo11_fast.integration.modules.base import TOO_SMALL, ModuleSwap
from yolo11_fast.integration.modules.check import Trial, check_block, observe_block
from yolo11_fast.versions import autocast_dtype
from yolo11_fast.wiring.inbox import exposed
from yolo11_fast.wiring.slots import Slot, Writer, plus

# No layer of a block writes more than this many times the block's input. YOLO11x's first one comes closest.
MOST_GROWTH = 8
_RANDOM_LAYERS = (nn.modules.dropout._DropoutNd, nn.RReLU)


class BlockSwap(ModuleSwap, Writer):
    def fused(self, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
        raise NotImplementedError

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not self.writes_alone(args[0]):
            return super().forward(*args, **kwargs)
        return exposed(self.recorded(self.fused, args[0], None, None))

    def write(self, x: Tensor, residual: Tensor | None = None, slot: Slot | None = None) -> Tensor:
        """Called by an enclosing block, whose own check has covered this one."""
        return self.recorded(self.fused, x, residual, slot) if self._fuses(x) else plus(self(exposed(x)), residual)

    def runs_only_our_code(self) -> bool:
        return bool(self.code_verdict()) and not self.child_obstacle()

    def _fuses(self, x: Any) -> bool:
        return self.takes(x) and x.ndim == 4 and not self.child_obstacle()

    def writes_alone(self, x: Any) -> bool:
        if not self._fuses(x):
            return False
        compiling = torch.compiler.is_compiling()
        if self.kernel_op is None and not ops.batch_norm_act_pays(x.expand(MOST_GROWTH, -1, -1, -1, -1)):
            if not compiling:
                self._fast_record.outcome = self._fast_record.outcome or TOO_SMALL
            return False  # Stock's code calls any attention or pool inside, which then decides for itself.
        if compiling:
            return True
        gradients, autocast = torch.is_grad_enabled(), autocast_dtype(x.device)
        # Prediction meets too many sizes to check each, so there a check stands for an octave of them.
        size = x.shape if gradients else x.numel().bit_length()
        key = (x.device, x.dtype, autocast, self.training, gradients, self._is_folded(), size)
        return self.passes_check(
            key, x, lambda: check_block(self, x, gradients, autocast, self._has_only_known_layers())
        )

    def _is_folded(self) -> bool:
        first = self
        while "conv" not in first._modules and first._modules:
            first = next(iter(first._modules.values()))
        return "bn" not in first._modules

    def _has_only_known_layers(self) -> bool:
        return all(
            layer.code_verdict()
            if isinstance(layer, ModuleSwap)
            else type(layer).__module__.startswith(("torch.nn.", "yolo11_fast."))
            and not isinstance(layer, _RANDOM_LAYERS)
            for layer in self.modules()
        )

    @classmethod
    def trials(cls, module: Any) -> Iterator[Trial]:
        def trial(replica: nn.Module, x: Tensor, training: bool) -> dict[str, Tensor]:
            return observe_block(replica.train(training), x, 1.0 if training else None)

        # The large input reaches clamps and saturations.
        for training, amplitude in ((True, 1), (False, 1), (False, 8)):
            yield partial(trial, x=amplitude * torch.randn(2, cls.input_width(module), 9, 12), training=training)

    @classmethod
    def input_width(cls, module: Any) -> int:
        return next(layer for layer in module.modules() if isinstance(layer, nn.Conv2d)).in_channels
