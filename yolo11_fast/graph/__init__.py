"""CUDA graphs with their bookkeeping: what cannot be captured runs uncaptured, and `reason` says why."""

from yolo11_fast.graph.function import ReplayedFunction

__all__ = ["ReplayedFunction"]
