"""For kernels whose result must equal PyTorch's bit for bit. They are also launched with `enable_fp_fusion=False`."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from yolo11_kernels.launch import INTERPRETING

_INTERPRETING = tl.constexpr(INTERPRETING)


@triton.jit
def rounded_product(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """A product that is rounded before anything is added to it, at the cost of a plain one.

    On sm_100, the assembler in Triton 3.6 fuses a pair of plain products into the next sums even when told not to.
    """
    return tl.fma(first, second, 0.0)


@triton.jit
def rounded_exp(value: tl.tensor) -> tl.tensor:
    """CUDA's `expf`, which PyTorch calls. `tl.exp` is less exact, except in the interpreter, which has no libdevice."""
    return tl.exp(value) if _INTERPRETING else libdevice.exp(value)
