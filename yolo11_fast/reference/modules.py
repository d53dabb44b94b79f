"""The reference modules, in plain PyTorch. `yolo11_fast.nn` has the same ones over the fused ops."""

from yolo11_fast.reference.blocks import C2PSA, Attention, Conv, PSABlock
from yolo11_fast.reference.head import Detect

__all__ = ["C2PSA", "Attention", "Conv", "Detect", "PSABlock"]
