"""CUDA graphs with their bookkeeping: what cannot be captured runs uncaptured, and `reason` says why."""

from yolo11_fast.graph.function import ReplayedFunction
from yolo11_fast.graph.step import CapturedStep
from yolo11_fast.guard.memory import CallsGiveWay

__all__ = ["CallsGiveWay", "CapturedStep", "ReplayedFunction"]
