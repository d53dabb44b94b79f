"""Matches a whole validation batch on the device, and leaves the bookkeeping to stock's `update_metrics`.

That loop waits for the device several times an image. So it runs on host copies of the predictions and labels, with a
stand-in for the validator whose `_process_batch` only notes what it is given, and returns flags that are filled in
afterwards. Each release thus scales and clips its boxes in its own way.

An image's predictions are a dictionary of fields. Before Ultralytics 8.3.154 they are one tensor of rows, the
statistics are tensors in `validator.stats`, and a segmentation validator makes its masks in the loop.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from yolo11_fast import ops
from yolo11_fast.guard.isolate import CPU
from yolo11_fast.integration import compat
from yolo11_fast.integration.inference import masks as batch_masks
from yolo11_fast.integration.swap import definer, stock_class

Fields = dict[str, Tensor]
Facts = Mapping[str, Any]  # "fall_back", and whether it also matches "masks" or "keypoints", or boxes are "rotated".

FILE_WRITERS = ("scale_preds", "pred_to_json", "save_one_txt")
ROWS = "rows"  # The one field of predictions that are a tensor.
MOST_BYTES_JOINED = 1 << 28  # Larger masks are packed image by image, so that no second copy of all is made.


def fields_of(preds: Any, facts: Facts) -> list[Fields]:
    images = preds[0] if makes_masks(preds, facts) else preds
    return [{ROWS: pred} if isinstance(pred, Tensor) else pred for pred in images]


def makes_masks(preds: Any, facts: Facts) -> bool:
    return facts["masks"] and not facts["by_name"] and len(preds) == 2


def obstacle(validator: Any, preds: Any, facts: Facts) -> str | None:
    args, images = validator.args, fields_of(preds, facts)
    if args.plots and args.visualize:
        return "visualize draws each image's matches from device tensors"
    if facts["masks"] and (args.save_json or args.save_txt):
        return "save_json and save_txt take each image's masks at full size"
    names = {"cls", "conf", "bboxes", *(name for name in ("masks", "keypoints") if facts[name])}
    if not images or any(
        not isinstance(pred, dict) or pred.keys() - {"extra"} != (names if facts["by_name"] else {ROWS})
        or any(type(values) is not Tensor for values in pred.values())
        for pred in images
    ):  # fmt: skip
        return "postprocess returns other fields than stock's"
    boxes = images[0]["bboxes" if facts["by_name"] else ROWS]
    if boxes.dtype != torch.float32 and (facts["rotated"] or facts["keypoints"] or facts["masks"]):
        return "stock compares these predictions in another precision than fp32"
    return None if validator.iouv.min() > 0 else "an IoU threshold is 0"


def update_metrics(validator: Any, loop: Callable[..., Any], preds: Any, batch: dict[str, Any], facts: Facts) -> bool:
    """Do what `loop(validator, preds, batch)` does. False, with nothing recorded, if a mask is not zeros and ones."""
    images = fields_of(preds, facts)
    counts = [len(pred["cls" if facts["by_name"] else ROWS]) for pred in images]
    for pred in images if validator.args.single_cls else ():
        (pred["cls"] if facts["by_name"] else pred[ROWS][:, 5]).zero_()  # The plots show this change of stock's.
    joined = {name: torch.cat([pred[name] for pred in images]) for name in images[0] if name != "masks"}
    labels = {name: batch[name] for name in ("batch_idx", "cls", "bboxes", "keypoints")[: 3 + facts["keypoints"]]}
    extras, masks = _matched_masks(validator, preds, batch, joined, counts, facts) if facts["masks"] else ({}, None)
    host_fields, host_labels, host_extras = _to_host(joined, labels, extras)
    if facts["masks"]:
        if not host_extras["is_binary"].all():
            return False
        host_fields["masks"] = torch.empty(sum(counts), 0, 0)
    by_image = zip(*(values.split(counts) for values in host_fields.values()), strict=True)
    host_preds: Any = [
        dict(zip(host_fields, parts, strict=True)) if facts["by_name"] else parts[0] for parts in by_image
    ]

    stand_in = _stand_in(validator, facts)
    recorded: list[dict[str, Any]] = []
    pairs = _Pairs(stand_in, counts, facts, host_extras.get("flags"))
    stand_in._process_batch = pairs.of_fields if facts["by_name"] else pairs.of_rows
    stand_in.metrics = SimpleNamespace(update_stats=recorded.append)
    if makes_masks(preds, facts):  # The loop keeps some of them for its plots.
        shown = (masks.dense() if masks and validator.args.plots else torch.empty(sum(counts), 0, 0)).split(counts)
        stand_in.process, host_preds = lambda image, *_, **__: shown[image], (host_preds, range(len(counts)))
    loop(stand_in, host_preds, batch | host_labels)
    pairs.match(validator)

    validator.seen, tensors_by_name = stand_in.seen, {} if facts["by_name"] else stand_in.stats
    vars(stand_in).clear()  # It refers to itself, and would hold the masks until the next collection.
    for statistics in recorded:
        validator.metrics.update_stats(statistics)
    for name, parts in tensors_by_name.items():
        if parts:
            validator.stats[name] += torch.cat(parts).to(validator.device, non_blocking=True).split([*map(len, parts)])
    return True


def _to_host(*groups: Fields) -> list[Fields]:
    """In one transfer. Each is copied out of it, since the metrics keep some until the end."""
    tensors = [tensor for group in groups for tensor in group.values()]
    parts = iter(torch.cat([tensor.flatten() for tensor in tensors]).cpu().split([*map(Tensor.numel, tensors)]))
    return [
        {name: next(parts).view(like.shape).to(like.dtype, copy=True) for name, like in group.items()}
        for group in groups
    ]


def _stand_in(validator: Any, facts: Facts) -> Any:
    """It shares the validator's lists and files. Code that need not be known gets its tensors on the device."""
    kind = stock_class(validator)
    stand_in: Any = object.__new__(kind)
    vars(stand_in).update(vars(validator), device=CPU)

    def on_device(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        validator.seen = stand_in.seen
        args = tree_map_only(Tensor, lambda tensor: tensor.to(validator.device, non_blocking=True), args)
        return function(*args, **kwargs)

    for name in filter(partial(hasattr, validator), FILE_WRITERS):
        setattr(stand_in, name, partial(on_device, getattr(validator, name)))
    if validator.args.plots:
        count = validator.confusion_matrix.process_batch
        if getattr(count, "__globals__", None) is not vars(compat.MATCHING.get("metrics")):
            stand_in.confusion_matrix = SimpleNamespace(process_batch=partial(on_device, count))
    if not facts["by_name"]:
        stand_in.stats = {name: [] for name in validator.stats}
    if facts["masks"]:  # The labels' masks stay on the device, so only the boxes are left to prepare.
        prepare = definer(kind, "_prepare_batch", "xywh2xyxy")._prepare_batch
        stand_in._prepare_batch = lambda *args: prepare(stand_in, *args) | {"masks": None}
    return stand_in


class _Pairs:
    """What the loop has asked to have matched, as the tables that the ops take."""

    def __init__(self, stand_in: Any, counts: Sequence[int], facts: Facts, mask_flags: Tensor | None) -> None:
        self._progress, self._first_image, self._facts = vars(stand_in), stand_in.seen + 1, facts
        self._starts, self._mask_flags = [0, *accumulate(counts)], mask_flags
        self._flags = torch.zeros(1 + facts["keypoints"], sum(counts), len(stand_in.iouv), dtype=torch.bool)
        self._rows: list[slice] = []
        self._parts: list[Sequence[Tensor]] = []

    def _current_rows(self) -> slice:
        image = self._progress["seen"] - self._first_image
        return slice(self._starts[image], self._starts[image + 1])

    def _note(self, *parts: Tensor) -> Tensor:
        """Classes and boxes of the detections, the same of the labels, and then the keypoints of each."""
        rows = self._current_rows()
        if len(parts[0]) and len(parts[2]):
            self._rows.append(rows)
            self._parts.append(parts)
        return self._flags[:, rows]

    def of_fields(self, pred: Fields, labels: Fields) -> dict[str, Any]:
        points = (pred["keypoints"], labels["keypoints"]) if self._facts["keypoints"] else ()
        flags = self._note(pred["cls"], pred["bboxes"], labels["cls"], labels["bboxes"], *points).numpy()
        masks = {} if self._mask_flags is None else {"tp_m": self._mask_flags[self._current_rows()].numpy()}
        return dict(zip(("tp", "tp_p"), flags, strict=False)) | masks

    def of_rows(self, rows: Tensor, label_boxes: Tensor, classes: Tensor, *points: Any, masks: bool = False) -> Tensor:
        """An image comes twice if it has masks or keypoints, and first without them."""
        if masks and self._mask_flags is not None:
            return self._mask_flags[self._current_rows()]
        if self._facts["keypoints"] and not points:
            return self._flags[0, self._current_rows()]
        boxes = rows[:, [0, 1, 2, 3, -1]] if self._facts["rotated"] else rows[:, :4]
        return self._note(rows[:, 5], boxes, classes, label_boxes, *points)[-1]

    def match(self, validator: Any) -> None:
        upload = partial(Tensor.to, device=validator.device, dtype=torch.float32, non_blocking=True)
        if not self._parts:
            return
        sides = list(zip(*self._parts, strict=True))
        tables = upload(_table(*sides[:2])), upload(_table(*sides[2:4]))
        common, fall_back = (*tables, upload(validator.iouv), len(self._parts)), self._facts["fall_back"]
        flags = [ops.match_detections(*common, rotated=self._facts["rotated"], fall_back=fall_back)]
        if self._facts["keypoints"]:
            sigmas = torch.as_tensor(validator.sigma).flatten().expand(sides[4][0].shape[1])
            points = map(upload, (*map(torch.cat, sides[4:]), sigmas))
            flags.append(ops.match_keypoints(*common, *points, fall_back=fall_back))
        found = torch.stack(flags).cpu().split([rows.stop - rows.start for rows in self._rows], 1)
        for rows, part in zip(self._rows, found, strict=True):
            self._flags[:, rows] = part


def _table(classes: tuple[Tensor, ...], boxes: tuple[Tensor, ...]) -> Tensor:
    images = batch_masks.image_column([*map(len, classes)], CPU)
    return torch.column_stack((images, torch.cat(classes), torch.cat(boxes)))


def _matched_masks(
    validator: Any, preds: Any, batch: dict[str, Any], joined: Fields, counts: list[int], facts: Facts
) -> tuple[Fields, ops.PackedMasks | None]:
    """Masks are not scaled to the original image, so they can be matched before the loop."""
    classes = joined["cls"] if facts["by_name"] else joined[ROWS][:, 5]
    thresholds = validator.iouv.to(classes.device, non_blocking=True)
    if not len(classes):
        return {"flags": classes.new_empty(0, len(thresholds), dtype=torch.bool), "is_binary": classes}, None
    overlaps, given = validator.args.overlap_mask, []
    if facts["by_name"]:
        given = [pred["masks"] for pred in preds if len(pred["masks"])]
        given = [torch.cat(given)] if sum(part.nbytes for part in given) <= MOST_BYTES_JOINED else given
        parts = [ops.pack_masks(part) for part in given]
        masks = parts[0]._replace(bits=torch.cat([part.bits for part in parts])) if len(parts) > 1 else parts[0]
    else:
        size = batch["img"].shape[2:]
        requests = zip(*preds, strict=True)
        masks = batch_masks.packed(
            [batch_masks.Request(maps, rows[:, 6:], rows[:, :4], size) for rows, maps in requests]
        )
    truth = ops.pack_masks(batch["masks"], masks[1:], images=batch["batch_idx"] if overlaps else None)
    owners = (batch_masks.image_column(counts, classes.device), classes), (batch["batch_idx"], batch["cls"])
    tables = [torch.nn.functional.pad(torch.column_stack(columns), (0, 4)) for columns in owners]  # No box is read.
    flags = ops.match_masks(tables[0], tables[1], thresholds, len(counts), masks, truth, fall_back=facts["fall_back"])
    is_binary = [
        part.amax() <= 1 if part.dtype == torch.uint8 else (part == part.bool()).all()
        for part in (given if overlaps else [*given, batch["masks"]])
        if part.numel()
    ]
    return {"flags": flags, "is_binary": torch.stack(is_binary) if is_binary else classes[:0]}, masks
