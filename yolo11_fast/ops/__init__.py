"""The fused ops. Each checks its arguments, then runs its Triton kernel or its PyTorch twin."""

from yolo11_fast.ops.batch_norm_act import batch_norm_act, batch_norm_act_pays, bias_act
from yolo11_fast.ops.dfl_decode import dfl_decode
from yolo11_fast.ops.psa_attention import psa_attention
from yolo11_fast.ops.render_batch import render_batch
from yolo11_fast.ops.sppf_pool import sppf_pool
from yolo11_fast.reference.norm import BatchNormState

__all__ = [
    "BatchNormState",
    "batch_norm_act",
    "batch_norm_act_pays",
    "bias_act",
    "dfl_decode",
    "psa_attention",
    "render_batch",
    "sppf_pool",
]
