"""Modules over the fused ops, for networks of one's own. They load Ultralytics' `state_dict`s."""

from yolo11_fast.nn.loss import Branch, DetectLoss, TaskAlignedAssigner
from yolo11_fast.nn.modules import C2PSA, Attention, Conv, Detect, PSABlock

__all__ = ["C2PSA", "Attention", "Branch", "Conv", "Detect", "DetectLoss", "PSABlock", "TaskAlignedAssigner"]
