"""The reference modules over the fused ops."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from yolo11_fast import ops
from yolo11_fast.nn import layers
from yolo11_fast.reference import modules as reference
from yolo11_fast.reference.blocks import psa_heads
from yolo11_fast.wiring.inbox import exposed
from yolo11_fast.wiring.slots import Slot, Writer


class Conv(Writer, reference.Conv):
    """Convolution, BatchNorm and activation as one op. `act` is a module, or true for SiLU, or false for none."""

    def forward(self, x: Tensor) -> Tensor:
        return exposed(self.write(x))

    def write(self, x: Tensor, residual: Tensor | None = None, slot: Slot | None = None) -> Tensor:
        return layers.conv_block(self, x, residual, slot)


class Bottleneck(reference.Bottleneck):
    __doc__ = reference.Bottleneck.__doc__
    conv_class = Conv


class C3k(reference.C3k):
    __doc__ = reference.C3k.__doc__
    conv_class, bottleneck_class = Conv, Bottleneck


class C3k2(reference.C3k2):
    __doc__ = reference.C3k2.__doc__
    conv_class, bottleneck_class, c3k_class = Conv, Bottleneck, C3k


class SPPF(reference.SPPF):
    __doc__ = reference.SPPF.__doc__
    conv_class, pool = Conv, staticmethod(ops.sppf_pool)


class Attention(reference.Attention):
    """Attention and its positional branch as one op. A branch that is hooked or replaced is called as a module."""

    conv_class = Conv

    def write(self, x: Tensor, residual: Tensor | None = None, slot: Slot | None = None) -> Tensor:
        if layers.attention_obstacle(self, Conv):
            return layers.attention_calling_branch(self, psa_heads(self), x, residual, slot)
        return layers.attention_block(self, psa_heads(self), x, residual, slot)


class PSABlock(reference.PSABlock):
    __doc__ = reference.PSABlock.__doc__
    conv_class, attention_class = Conv, Attention


class C2PSA(reference.C2PSA):
    __doc__ = reference.C2PSA.__doc__
    conv_class, block_class = Conv, PSABlock


class Detect(reference.Detect):
    __doc__ = reference.Detect.__doc__
    conv_class = Conv
    decode = staticmethod(ops.dfl_decode)
    run_branches = staticmethod(layers.head_logits)

    def detect(self, features: Sequence[Tensor], **arguments: Any) -> Any:
        """Final boxes after threshold and NMS, padded, with no host sync. Only anchors over the threshold are decoded.

        Takes the arguments of `ops.detect_from_logits`, and always uses the one-to-many branches.
        """
        boxes, scores = self.run_branches(self.cv2, self.cv3, features[: self.nl])
        return ops.detect_from_logits(boxes, scores, self.strides, **arguments)
