"""The training step under Ultralytics: its graph, its optimizer and its progress bar."""

from yolo11_fast.integration.step.model_step import capture_step
from yolo11_fast.integration.step.trainer import CapturedTraining

__all__ = ["CapturedTraining", "capture_step"]
