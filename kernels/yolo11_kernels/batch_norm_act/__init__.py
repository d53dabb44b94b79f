"""BatchNorm, an activation and a residual add, forward and backward.

    out = activation((x − mean) · scale + bias) + residual        scale = weight / sqrt(variance + eps)

x, residual and out are (batch, channels, height, width), with any strides. A position is one pixel of one image.

Each direction is a reduction over positions and then an elementwise pass. In passes over a tensor of x's size:

    forward     moments: read x                     normalize: read x and the residual, write out       3, or 4
    backward    sums: read x and the gradient       input gradient: read both again, write one          5

Only x and four numbers per channel are saved. The residual's gradient is the incoming one, untouched.

A program owns a few channels and every n-th tile of positions (`tiling`). A reduction leaves one partial result per
program and channel, and every program of the next pass merges those of its own channels (`partials`). On a small
tensor a program owns its channels whole, and one launch makes both passes.
"""

from yolo11_kernels.activations import activation_arguments
from yolo11_kernels.batch_norm_act.backward import MOST_PIECES, backward, gradient_sums
from yolo11_kernels.batch_norm_act.forward import SAVED_ROWS, Norm, forward
from yolo11_kernels.batch_norm_act.tiling import MAX_POSITIONS

__all__ = [
    "MAX_POSITIONS",
    "MOST_PIECES",
    "SAVED_ROWS",
    "Norm",
    "activation_arguments",
    "backward",
    "forward",
    "gradient_sums",
]
