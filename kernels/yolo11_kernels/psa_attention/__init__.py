"""PSA attention with its positional branch.

    attended  = softmax(scale · q kᵀ) v                 for each image and head, over N = H·W positions
    convolved = depthwise3x3(v) + stencil_bias          with v as an image of C = heads·head_dim channels
    output    = attended + BatchNorm(convolved)

`qkv` is (B, heads·(2·key_dim + head_dim), H, W), head by head as [q | k | v], and is read in place. One program owns a
tile: up to 128 consecutive positions of one head of one image. Scores exist only in its registers.

    forward   _convolve_values, _merge_statistics       only for batch statistics, which the next launch needs
              _attend                                   online softmax, BatchNorm and the sum
    backward  _query_gradient, _merge_norm_gradient     dq, and the sums over the batch that BatchNorm's gradient needs
              _key_value_gradient                       dk, and dv of both branches
              _merge_stencil_gradient

With U the bytes of the output, and key_dim half of head_dim, inference moves the least possible, 3U. Training moves 7U
forward and 13U backward, where the least is 3U and 5U. At YOLO11's sizes that takes less time than the arithmetic.
dq has its own pass over the scores, because sharing one with dk and dv would take atomics.
"""

from yolo11_kernels.psa_attention.backward import backward
from yolo11_kernels.psa_attention.config import obstacle
from yolo11_kernels.psa_attention.forward import attend, batch_statistics

__all__ = ["attend", "backward", "batch_statistics", "obstacle"]
