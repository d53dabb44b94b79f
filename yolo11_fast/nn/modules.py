"""The reference modules over the fused ops."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from yolo11_fast import ops
from yolo11_fast.nn import layers
from yolo11_fast.reference import modules as reference
from yolo11_fast.reference.head import Logits
from yolo11_fast.wiring.slots import Slot, Writer


class Conv(Writer, reference.Conv):
    """Convolution, then BatchNorm and SiLU as one op."""

    def forward(self, x: Tensor) -> Tensor:
        return self.write(x)

    def write(self, x: Tensor, residual: Tensor | None = None, slot: Slot | None = None) -> Tensor:
        return layers.conv_block(self, x, residual, slot)


class Attention(reference.Attention):
    """Attention and its positional branch as one op. A branch that is hooked or replaced is called as a module."""

    conv_class = Conv

    def write(self, x: Tensor, residual: Tensor | None = None, slot: Slot | None = None) -> Tensor:
        if layers.attention_obstacle(self, Conv):
            return layers.attention_calling_branch(self, x, residual, slot)
        return layers.attention_block(self, x, residual, slot)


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

    def detect(self, features: Sequence[Tensor], **arguments: Any) -> Any:
        """Final boxes after threshold and NMS, padded, with no host sync. Only anchors over the threshold are decoded.

        Takes the arguments of `ops.detect_from_logits`, and always uses the one-to-many branches.
        """
        boxes, scores = Logits.of(self.cv2, self.cv3, features[: self.nl])
        return ops.detect_from_logits(boxes, scores, self.strides, **arguments)
