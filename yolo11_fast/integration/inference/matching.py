"""Matches a validation batch on the device and hands stock's own bookkeeping the result, on the host."""

import copy
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from ultralytics.models.yolo.detect import DetectionValidator
from ultralytics.utils.ops import xywh2xyxy

from yolo11_fast import ops
from yolo11_fast.guard.verdict import AGREES, Verdict, differs, ran, unless, unsupported
from yolo11_fast.integration.notes import note
from yolo11_fast.integration.swap import obstacle_on, runs_as_stock, stock_class
from yolo11_fast.ops import dispatch

Predictions = list[dict[str, Tensor]]
Batch = dict[str, Any]

PART = "matching"
FIELDS = ("cls", "bboxes", "conf", "extra")
# What stock's `update_metrics` calls. Another version of any of them may score differently or expect device tensors.
STEPS = (
    "_prepare_batch",
    "_prepare_pred",
    "_process_batch",
    "match_predictions",
    "scale_preds",
    "pred_to_json",
    "save_one_txt",
)
CHECKED_IMAGES = 2
# Under these keys, what is already known travels through `update_metrics`.
PREPARED, MATCHED = "_fast_prepared", "_fast_matched"


def matched_if_possible(validator: Any, preds: Predictions, batch: Batch) -> tuple[Predictions, Batch]:
    """The arguments for stock's `update_metrics`: these, or host copies that carry the matches."""
    if runs_as_stock():
        return preds, batch
    verdict = unless(_obstacle(validator, preds, batch))
    if verdict and validator._fast_local_matching is None:
        validator._fast_local_matching = _check_first_batch(validator, preds, batch)
    verdict = verdict and validator._fast_local_matching
    arguments = _matched_on_host(validator, preds, batch) if verdict else (preds, batch)
    note(validator, PART, verdict and ran("match_detections"))
    return arguments


def _obstacle(validator: Any, preds: Predictions, batch: Batch) -> str | None:
    for name in STEPS:
        if name in vars(validator) or getattr(stock_class(validator), name) is not getattr(DetectionValidator, name):
            return f"{stock_class(validator).__name__} has its own {name}"
    if reason := obstacle_on(batch["img"].device):
        return reason
    if validator.args.plots and validator.args.visualize:
        return "visualize draws each image's matches from device tensors"
    if not preds or any(pred.keys() != set(FIELDS) for pred in preds):
        return "postprocess returns other fields than stock's"
    return None


def _matched_on_host(validator: Any, preds: Predictions, batch: Batch) -> tuple[Predictions, Batch]:
    """The same predictions on the host, and the batch with each image's labels and matches. One transfer."""
    device, size = batch["img"].device, batch["img"].shape[2:]
    preds = [validator._prepare_pred(pred) for pred in preds]
    counts = [pred["cls"].shape[0] for pred in preds]
    images = torch.repeat_interleave(torch.tensor(counts)).to(device, non_blocking=True)
    detections = torch.column_stack((images, *(torch.cat([pred[name] for pred in preds]) for name in FIELDS)))
    labels = torch.column_stack((batch["batch_idx"], batch["cls"], xywh2xyxy(batch["bboxes"])))
    labels[:, 2::2].mul_(size[1])
    labels[:, 3::2].mul_(size[0])
    thresholds = validator.iouv.to(device, non_blocking=True)
    tables = (detections, labels, ops.match_detections(detections[:, :6], labels, thresholds, len(preds)))

    flat = torch.cat([table.flatten() for table in tables]).cpu().split([table.numel() for table in tables])
    host_detections, host_labels, host_correct = (
        part.view(table.shape).numpy() for part, table in zip(flat, tables, strict=True)
    )
    # The metrics keep these two until the end, so they are copied out of the larger buffer.
    classes, scores = (torch.tensor(host_detections[:, column]).split(counts) for column in (1, 6))
    boxes, extras = (torch.from_numpy(part).split(counts) for part in (host_detections[:, 2:6], host_detections[:, 7:]))
    prepared = []
    for image, matched in enumerate(np.split(host_correct.astype(bool), np.cumsum(counts[:-1], dtype=int))):
        own = host_labels[host_labels[:, 0] == image]
        prepared.append(
            {name: batch[name][image] for name in ("ori_shape", "ratio_pad", "im_file")}
            | {"cls": torch.from_numpy(own[:, 1]), "bboxes": torch.from_numpy(own[:, 2:]), "imgsz": size}
            | {MATCHED: matched}
        )
    host_preds = [dict(zip(FIELDS, values, strict=True)) for values in zip(classes, boxes, scores, extras, strict=True)]
    return host_preds, batch | {PREPARED: prepared}


def _statistics(validator: Any, preds: Predictions, batch: Batch, *, batched: bool) -> list[dict[str, Any]]:
    """What `update_metrics` would record, without touching the validator, its files or the predictions."""
    recorded: list[dict[str, Any]] = []
    scratch = copy.copy(validator)
    scratch.args, scratch.metrics = copy.copy(validator.args), SimpleNamespace(update_stats=recorded.append)
    scratch.args.plots = scratch.args.save_json = scratch.args.save_txt = False
    scratch.is_custom_json = scratch.build_gdict = False
    preds = [{name: values.clone() for name, values in pred.items()} for pred in preds]
    DetectionValidator.update_metrics(
        scratch, *(_matched_on_host(scratch, preds, batch) if batched else (preds, batch))
    )
    return recorded


def _disagreement(validator: Any, preds: Predictions, batch: Batch, *, kernel: bool) -> str | None:
    try:
        with nullcontext() if kernel else dispatch.twins():
            ours = _statistics(validator, preds, batch, batched=True)
        stock = _statistics(validator, preds, batch, batched=False)
        same = [sorted(image) for image in ours] == [sorted(image) for image in stock] and all(
            np.array_equal(one[name], other[name]) for one, other in zip(ours, stock, strict=True) for name in one
        )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Edited code, or a kernel that does not build, may fail in any way.
        return f"{type(error).__name__}: {error}"
    return None if same else "the statistics differ"


def _check_first_batch(validator: Any, preds: Predictions, batch: Batch) -> Verdict:
    """The twin tells an edited validator, which is no fault, from a kernel that is wrong on this device."""
    for sample in (_probe(batch["img"].device), (preds[:CHECKED_IMAGES], batch)):
        if found := _disagreement(validator, *sample, kernel=True):
            if _disagreement(validator, *sample, kernel=False):
                return unsupported(f"this validator matches by other rules ({found})")
            return differs(f"it failed its check on this device ({found})")
    return AGREES


def _probe(device: torch.device) -> tuple[Predictions, Batch]:
    """Crowded labels, tiny in one image and large in the next, each with near misses. The third image has none."""
    generator, per_image, height, width = torch.Generator().manual_seed(0), 6, 96, 128
    labels = 1 + 0.4 * torch.rand(2, per_image, 4, generator=generator)
    labels *= torch.tensor([0.03, 0.35])[:, None, None]
    boxes = xywh2xyxy(labels[[0, 1, 1]].repeat(1, 2, 1) * (0.93 + 0.14 * torch.rand(3, 12, 4, generator=generator)))
    boxes *= torch.tensor([width, height, width, height])
    classes = (torch.rand(3, 2 * per_image, generator=generator) < 0.2).float()
    scores = torch.linspace(0.9, 0.002, 2 * per_image).expand(3, -1)
    fields = [values.to(device) for values in (classes, boxes, scores, boxes[..., :0])]
    batch = {
        "img": torch.empty(3, 0, height, width, device=device),
        "batch_idx": torch.arange(2.0, device=device).repeat_interleave(per_image),
        "cls": classes[:2, :per_image].reshape(-1, 1).to(device),
        "bboxes": labels.flatten(0, 1).to(device),
        "ori_shape": [(height, width)] * 3,
        "ratio_pad": [((1.0, 1.0), (0, 0))] * 3,
        "im_file": ["probe.jpg"] * 3,
    }
    return [dict(zip(FIELDS, values, strict=True)) for values in zip(*fields, strict=True)], batch
