"""The check of the kernels against the stock criterion, on a part of the first real batch and on its device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from yolo11_fast.guard.compare import LOSS_ON_DEVICE
from yolo11_fast.guard.isolate import noise_like
from yolo11_fast.integration.criterion.check import IMAGES, decode_disagreement, probe_batch
from yolo11_fast.integration.criterion.forms import (
    CALL,
    TERMS,
    Batch,
    Form,
    fused_loss,
    read_logits,
    with_rows,
)
from yolo11_fast.integration.criterion.parts import replica_of
from yolo11_fast.integration.criterion.side_by_side import disagreement, on_trial
from yolo11_fast.integration.modules.logits import concatenated
from yolo11_fast.ops import dispatch
from yolo11_fast.ops.levels import HeadLogits
from yolo11_fast.reference.detection_loss.arguments import Labels

# Stock needs about 20 bytes for each triple of image, label and anchor.
MAX_TRIPLES = 2**22
# An untrained head ties many anchors, and a tie may fall either way. Noise breaks ties, and a fault outlasts it.
NOISE = (0.0, 0.5, 1.0)


def _checked(device: torch.device, trial: Callable[[], str | None]) -> str | None:
    try:
        with on_trial(device):
            wrong = trial()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Compilers, drivers and the criterion's own code each raise their own types.
        return f"its check on the first batch failed ({type(error).__name__}: {error})"
    return wrong and f"on the first batch, the fused form disagreed with stock in {wrong}"


def _sample(logits: Tensor, noise: float = 0.0) -> Tensor:
    """A finite copy of the first images, in the same layout."""
    part = logits[:IMAGES].detach().clone().nan_to_num_(0, 0, 0)
    return part.add_(noise_like(part), alpha=noise)


def _few_labels(batch: Batch, images: int, classes: int, anchors: int) -> Batch:
    """Labels that stock can take: sound, in the order of their images, and not too many. Never none."""
    for source in (batch, batch | probe_batch(classes)):
        labels = Labels.of(source)
        sound = (labels.images >= 0) & (labels.images < images) & (labels.images == labels.images.long())
        sound &= (labels.classes >= 0) & (labels.classes < classes) & (labels.boxes.abs() < 1e6).all(1)
        if len(rows := sound.nonzero()[: max(1, MAX_TRIPLES // (images * anchors)), 0]):
            break
    return with_rows(source, rows[labels.images[rows].argsort(stable=True)])


def check_loss(criterion: Any, form: Form, preds: Any, logits: HeadLogits, batch: Batch) -> str | None:
    """Why the fused loss must not be used, or None. `logits` are those of the first branch of `preds`."""
    scores = logits.levels()[1]
    device, anchors = scores[0].device, sum(level.shape[2] * level.shape[3] for level in scores)
    if form.method == CALL:
        preds = preds[1] if isinstance(preds, tuple) else preds
    else:  # Of the features, only the sizes count.
        feats = [level[:, :1] for level in preds["feats"]]
        preds = {"boxes": preds["boxes"], "scores": preds["scores"], "feats": feats}
    # The assignment shows in the terms, but for anchors of zero weight, among which stock's ties fall anyhow.
    compared = slice(1 if form.method == TERMS else 0, None)

    def trial() -> str | None:
        replica = replica_of(criterion, device)
        labels = _few_labels(batch, min(IMAGES, len(scores[0])), scores[0].shape[1], anchors)

        def stock(preds: Any, labels: Batch = labels) -> tuple:
            return getattr(replica, form.method)(concatenated(preds), labels)[compared]

        def fused(preds: Any, labels: Batch = labels) -> tuple:
            return fused_loss(replica, form, form.method, read_logits(replica, form, preds) or [], labels)[0][compared]

        def twin(preds: Any) -> tuple:
            with dispatch.twins():
                return fused(preds)

        for noise in NOISE:
            inputs = tree_map_only(Tensor, partial(_sample, noise=noise), preds)
            if not disagreement(stock, fused, inputs, LOSS_ON_DEVICE):
                return None
        # No noise breaks ties at an alignment of zero, and they decide which anchors count as contested. The twin
        # breaks them as the kernel does, and a lone label contests nothing.
        alone = with_rows(labels, torch.tensor([0]))
        return disagreement(twin, fused, inputs, LOSS_ON_DEVICE) or disagreement(
            partial(stock, labels=alone), partial(fused, labels=alone), inputs, LOSS_ON_DEVICE
        )

    return _checked(device, trial)


def check_decode(criterion: Any, anchors: Tensor, inputs: tuple[Tensor, ...]) -> str | None:
    """Why the fused decode must not be used, or None."""

    def trial() -> str | None:
        replica = replica_of(criterion, anchors.device)
        return decode_disagreement(replica, anchors.clone(), [_sample(tensor) for tensor in inputs])

    return _checked(anchors.device, trial)
