"""Fused Triton kernels that make YOLO11 train faster on NVIDIA GPUs."""

from yolo11_fast import nn, ops
from yolo11_fast.integration.api import accelerate, capture_step, restore
from yolo11_fast.integration.plan import SWAPS
from yolo11_fast.integration.report import report

__all__ = ["SWAPS", "accelerate", "capture_step", "nn", "ops", "report", "restore"]
