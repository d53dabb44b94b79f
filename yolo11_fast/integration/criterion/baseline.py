"""Ultralytics' own loss behind the signature of `ops.detection_loss`: the baseline of benchmarks and tests."""

from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from ultralytics.utils.loss import v8DetectionLoss

from yolo11_fast.integration.criterion.forms import LABEL_KEYS, TERMS
from yolo11_fast.integration.modules.logits import concatenated
from yolo11_fast.reference.detection_loss.arguments import Labels, LossSettings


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


@lru_cache(maxsize=1)
def _criterion(settings: LossSettings, *head: Any) -> Any:
    criterion = v8DetectionLoss(bare_model(*head), settings.top_k)
    criterion.hyp.box, criterion.hyp.cls, criterion.hyp.dfl = settings[-3:]
    vars(criterion.assigner).update(
        topk2=settings.second_top_k or settings.top_k, alpha=settings.alpha, beta=settings.beta
    )
    return criterion


def stock_loss(
    box_logits: Sequence[Tensor],
    class_logits: Sequence[Tensor],
    strides: Sequence[float],
    labels: Labels,
    settings: LossSettings,
    class_weights: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """The loss, summed and times the batch size, and the criterion. It includes the head's concatenation.

    `labels` are in the order of their images and have no padding. `min_side` is the installed version's.
    """
    like = box_logits[0]
    criterion = _criterion(settings, tuple(strides), class_logits[0].shape[1], like.shape[1] // 4, like.device)
    criterion.class_weights = class_weights
    by_level = {"boxes": tuple(box_logits), "scores": tuple(class_logits), "feats": list(box_logits)}
    preds = by_level if hasattr(criterion, TERMS) else list(zip(box_logits, class_logits, strict=True))
    with torch.autocast(like.device.type, like.dtype, enabled=like.element_size() == 2):
        return criterion(concatenated(preds), dict(zip(LABEL_KEYS, labels, strict=True)))[0].sum(), criterion
