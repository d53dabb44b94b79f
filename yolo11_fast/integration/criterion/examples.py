"""Ultralytics' own criteria, built without a network."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from yolo11_fast.integration import compat


def bare_model(
    strides: Sequence[float] = (8, 16),
    classes: int = 3,
    reg_max: int = 16,
    device: torch.device | str = "cpu",
    keypoints: Sequence[int] = (2, 3),
) -> SimpleNamespace:
    """All that the constructor of any task's criterion reads of a model."""
    stride = torch.tensor(strides, dtype=torch.float32, device=device)
    gains = {"box": 7.5, "cls": 0.5, "dfl": 1.5, "pose": 12.0, "kobj": 1.0, "angle": 1.0}
    return SimpleNamespace(
        model=[SimpleNamespace(stride=stride, nc=classes, reg_max=reg_max, kpt_shape=list(keypoints))],
        args=SimpleNamespace(**gains, overlap_mask=True, epochs=100),
        parameters=lambda: iter([stride]),
    )


def stock_criterion(name: str) -> Any:
    model = bare_model()
    model.model[-1].dfl_aux = None  # Six-input forks then give their criterion its auxiliary branch.
    return compat.find(f"utils.loss:{name}")(model)


def criteria_of(networks: Sequence[Any]) -> list[Any]:
    for network in networks:
        network.args = SimpleNamespace(**vars(bare_model().args) | getattr(network.args, "__dict__", network.args))
    return [network.init_criterion() for network in networks]
