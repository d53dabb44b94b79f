"""The predicted masks of a whole validation batch, which stock makes image by image."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from yolo11_fast import ops


class Request(NamedTuple):
    """The arguments of one call of Ultralytics' `process_mask`."""

    prototypes: Tensor
    coefficients: Tensor
    boxes: Tensor
    shape: Sequence[int]


def image_column(counts: Sequence[int], device: torch.device) -> Tensor:
    """The image of each row, where image i has `counts[i]` rows."""
    return torch.repeat_interleave(torch.tensor(counts)).float().to(device, non_blocking=True)


def packed(requests: Sequence[Request]) -> ops.PackedMasks:
    prototypes, coefficients, boxes, shapes = zip(*requests, strict=True)
    images = image_column([len(rows) for rows in boxes], boxes[0].device)
    table = torch.column_stack((images, images, torch.cat(boxes)))  # The column of classes is not read.
    return ops.masks_from_prototypes(table, torch.cat(coefficients), torch.stack(prototypes), tuple(shapes[0]))


def dense(requests: Sequence[Request], as_bytes: bool) -> Sequence[Tensor]:
    masks = packed(requests).dense()
    return (masks if as_bytes else masks.float()).split([len(request.boxes) for request in requests])


def postprocess_at_once(
    validator: Any, postprocess: Callable[[], Any], make: Callable[[list[Request]], Sequence[Tensor]]
) -> Any:
    """Run known code that asks `validator.process` for each image's masks, and let `make` answer all together."""
    requests: list[Request] = []

    def put_off(*args: Any, **kwargs: Any) -> Request:
        requests.append(Request(*args, **kwargs))
        return requests[-1]

    process, validator.process = validator.process, put_off
    try:
        preds = postprocess()
    finally:
        validator.process = process
    waiting = [pred for pred in preds if isinstance(pred["masks"], Request)]
    for pred, masks in zip(waiting, make(requests) if requests else (), strict=True):
        pred["masks"] = masks
    return preds
