"""What it takes to build one of Ultralytics' own criteria without a network."""

from collections.abc import Sequence
from types import SimpleNamespace

import torch

from yolo11_fast.reference.detection_loss.arguments import LossSettings


def bare_model(
    strides: Sequence[float], classes: int, reg_max: int = 16, device: torch.device | str = "cpu"
) -> SimpleNamespace:
    """All that a criterion's constructor reads of a model."""
    stride, defaults = torch.tensor(strides, dtype=torch.float32, device=device), LossSettings()
    return SimpleNamespace(
        model=[SimpleNamespace(stride=stride, nc=classes, reg_max=reg_max)],
        args=SimpleNamespace(box=defaults.box_gain, cls=defaults.class_gain, dfl=defaults.dfl_gain, epochs=100),
        parameters=lambda: iter([stride]),
    )
