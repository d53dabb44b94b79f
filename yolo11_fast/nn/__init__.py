"""Modules over the fused ops, for networks of one's own. They load Ultralytics' `state_dict`s."""

from yolo11_fast.nn.loss import Branch, DetectLoss, TaskAlignedAssigner
from yolo11_fast.nn.modules import C2PSA, SPPF, Attention, Bottleneck, C3k, C3k2, Conv, Detect, PSABlock

__all__ = [
    "C2PSA",
    "SPPF",
    "Attention",
    "Bottleneck",
    "Branch",
    "C3k",
    "C3k2",
    "Conv",
    "Detect",
    "DetectLoss",
    "PSABlock",
    "TaskAlignedAssigner",
]
