"""BatchNorm, SiLU and a residual add, forward and backward.

    out = silu((x − mean) · scale + bias) + residual        scale = weight / sqrt(variance + eps)

x, residual and out are (batch, channels, height, width), with any strides. A position is one pixel of one image.

Each direction is a reduction over positions and then an elementwise pass. In passes over a tensor of x's size:

    forward     moments: read x                     normalize: read x and the residual, write out       3, or 4
    backward    sums: read x and the gradient       input gradient: read both again, write one          5

Only x and four numbers per channel are saved. The residual's gradient is the incoming one, untouched.

A program owns a few channels and every n-th tile of positions (`tiling`). A reduction leaves one partial result per
program and channel, and every program of the next pass merges those of its own channels (`partials`).
"""

from yolo11_kernels.batch_norm_act.backward import backward
from yolo11_kernels.batch_norm_act.forward import SAVED_ROWS, add_bias, forward
from yolo11_kernels.batch_norm_act.tiling import MAX_POSITIONS

__all__ = ["MAX_POSITIONS", "SAVED_ROWS", "add_bias", "backward", "forward"]
