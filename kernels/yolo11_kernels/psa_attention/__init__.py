"""PSA attention and area attention, with their positional branch.

    attended  = softmax(scale · q kᵀ) v                 for each image, head and area of the N = H·W positions
    convolved = depthwise(v) + stencil_bias             with v as an image of C = heads·head_dim channels
    output    = attended + BatchNorm(convolved)

`qkv` is (B, heads·(2·key_dim + head_dim), H, W), head by head as [q | k | v], and is read in place. An area is a run of
consecutive positions. One program of attention owns a tile: up to 128 consecutive positions of one area of one head.
Scores exist only in its registers. `stencil` says what a program of the convolution owns.

    attention_stencil               `convolved` and each program's moments
    attention_statistics            merges those, and moves the running statistics
    attention_forward               online softmax, BatchNorm and the sum

    attention_query_gradient        dq, and each tile's part of the sums that BatchNorm's gradient needs
    attention_norm_gradient         merges those
    attention_stencil_gradient      the convolution's part of dv, and each program's part of the stencil's gradient
    attention_key_value_gradient    dk and the rest of dv; its first programs merge the stencil's gradient

Without batch statistics, `attention_forward` can apply a 3×3 stencil itself, and then moves the least possible: 3U,
with U the bytes of the output and key_dim half of head_dim. Training moves 7U forward and 14U backward, where the least
is 3U and 5U. At YOLO's sizes that takes less time than the arithmetic. dq has its own pass over the scores, because
sharing one with dk and dv would take atomics.
"""

from yolo11_kernels.psa_attention.backward import backward
from yolo11_kernels.psa_attention.config import obstacle
from yolo11_kernels.psa_attention.forward import forward

__all__ = ["backward", "forward", "obstacle"]
