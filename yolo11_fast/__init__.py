"""Fused Triton kernels that make YOLO11 train faster on NVIDIA GPUs."""
