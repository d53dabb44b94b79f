"""The training step under Ultralytics: its graph, its optimizer and its progress bar."""

from yolo11_fast.integration.training.captured import CapturedTraining
from yolo11_fast.integration.training.model_step import capture_step

__all__ = ["CapturedTraining", "capture_step"]
