"""Convolutions of size 1 and 3 in 16-bit, fused with the BatchNorm that follows them.

    raw[position, output] = Σ x[position's neighbour at tap, input] · weight[output, tap, input]

Maps are read and written as matrices with a row for each position, so a slice of channels needs no copy. In passes
over a tensor of raw's size, taking x to be as large:

    forward     convolve: read x, write raw, leave its moments      normalize: read raw, write out          4
    backward    sums: read raw and the gradient                     read both again and x, write x's        6

The last launch forms raw's gradient in registers, and makes both of the convolution's gradients from it. Where that
does not pay, raw's gradient is written out, and the two are separate launches, ours or cuDNN's (`plans`). Without batch
statistics and gradients, the convolution's epilogue does all the rest.

`product` and `backward` run on tensor cores. `depthwise` has nothing to multiply there, and slides down the rows.
"""

from yolo11_kernels.conv_bn_act.launchers import (
    NO_EPILOGUE,
    Epilogue,
    ThroughNorm,
    convolve,
    gradients,
    input_gradient,
    weight_gradient,
)
from yolo11_kernels.conv_bn_act.operands import Geometry, is_matrix, is_vectorised, obstacle

__all__ = [
    "NO_EPILOGUE",
    "Epilogue",
    "Geometry",
    "ThroughNorm",
    "convolve",
    "gradients",
    "input_gradient",
    "is_matrix",
    "is_vectorised",
    "obstacle",
    "weight_gradient",
]
