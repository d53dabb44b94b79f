"""The reference modules, in plain PyTorch. `yolo11_fast.nn` has the same ones over the fused ops."""

from yolo11_fast.reference.blocks import C2PSA, SPPF, Attention, Bottleneck, C3k, C3k2, Conv, PSABlock
from yolo11_fast.reference.head import Detect

__all__ = ["C2PSA", "SPPF", "Attention", "Bottleneck", "C3k", "C3k2", "Conv", "Detect", "PSABlock"]
