"""The fused ops. Each checks its arguments, then runs its Triton kernel or its PyTorch twin."""

from yolo11_fast.ops import calibration as calibration  # Puts the tables of measured choices in use.
from yolo11_fast.ops.batch_norm_act import batch_norm_act, batch_norm_act_pays, bias_act
from yolo11_fast.ops.conv_bn_act import conv_bn_act
from yolo11_fast.ops.detection_loss import detection_loss, packed_detection_loss
from yolo11_fast.ops.dfl_decode import dfl_decode
from yolo11_fast.ops.keypoint_loss import keypoint_loss
from yolo11_fast.ops.levels import HeadLogits
from yolo11_fast.ops.mask_loss import mask_loss
from yolo11_fast.ops.match_detections import match_detections, match_keypoints, match_masks
from yolo11_fast.ops.non_max_suppression import detect_from_logits, non_max_suppression, padded_non_max_suppression
from yolo11_fast.ops.oriented_loss import oriented_loss
from yolo11_fast.ops.packed_masks import masks_from_prototypes, pack_masks
from yolo11_fast.ops.psa_attention import psa_attention
from yolo11_fast.ops.render_batch import render_batch
from yolo11_fast.ops.sppf_pool import sppf_pool
from yolo11_fast.ops.task_aligned_assign import checked_task_aligned_assign, task_aligned_assign
from yolo11_fast.reference.detection_loss.arguments import (
    AssignerSettings,
    Assignment,
    DetectionLoss,
    KeypointSettings,
    Labels,
    LossSettings,
    MaskSettings,
    OrientedSettings,
)
from yolo11_fast.reference.non_max_suppression import Detections
from yolo11_fast.reference.norm import BatchNormState
from yolo11_fast.reference.packed_masks import PackedMasks

__all__ = [
    "AssignerSettings",
    "Assignment",
    "BatchNormState",
    "DetectionLoss",
    "Detections",
    "HeadLogits",
    "KeypointSettings",
    "Labels",
    "LossSettings",
    "MaskSettings",
    "OrientedSettings",
    "PackedMasks",
    "batch_norm_act",
    "batch_norm_act_pays",
    "bias_act",
    "checked_task_aligned_assign",
    "conv_bn_act",
    "detect_from_logits",
    "detection_loss",
    "dfl_decode",
    "keypoint_loss",
    "mask_loss",
    "masks_from_prototypes",
    "match_detections",
    "match_keypoints",
    "match_masks",
    "non_max_suppression",
    "oriented_loss",
    "pack_masks",
    "packed_detection_loss",
    "padded_non_max_suppression",
    "psa_attention",
    "render_batch",
    "sppf_pool",
    "task_aligned_assign",
]
