"""PSA attention with its positional branch.

    attended  = softmax(scale · q kᵀ) v                 for each image and head, over N = H·W positions
    convolved = depthwise3x3(v) + stencil_bias          with v as an image of C = heads·head_dim channels
    output    = attended + BatchNorm(convolved)

`qkv` is (B, heads·(2·key_dim + head_dim), H, W), head by head as [q | k | v], and is read in place. One program owns a
tile: up to 128 consecutive positions of one head of one image. Scores exist only in its registers.

    attention_stencil               `convolved` and each tile's moments; only for batch statistics
    attention_statistics            merges those, and moves the running statistics
    attention_forward               online softmax, BatchNorm and the sum

    attention_query_gradient        dq, and each tile's part of the sums that BatchNorm's gradient needs
    attention_norm_gradient         merges those
    attention_key_value_gradient    dk, dv of both branches, and each tile's part of the stencil's gradient
    attention_stencil_gradient      merges those

With U the bytes of the output, and key_dim half of head_dim, inference moves the least possible, 3U. Training moves 7U
forward and 11U backward, where the least is 3U and 5U. At YOLO11's sizes that takes less time than the arithmetic.
dq has its own pass over the scores, because sharing one with dk and dv would take atomics.
"""

from yolo11_kernels.psa_attention.backward import backward
from yolo11_kernels.psa_attention.config import obstacle
from yolo11_kernels.psa_attention.forward import attend, batch_statistics

__all__ = ["attend", "backward", "batch_statistics", "obstacle"]
