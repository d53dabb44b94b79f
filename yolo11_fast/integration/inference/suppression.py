"""Our NMS behind the signature of Ultralytics', with the habits of the release that it stands in for."""

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from yolo11_fast import ops
from yolo11_fast.integration import compat
from yolo11_fast.ops import dispatch
from yolo11_fast.reference.non_max_suppression import DETECTION_COLUMNS, STOCK_CLASS_OFFSET

Arguments = dict[str, Any]

# One program works through an image's candidates × kept boxes, where stock spreads an image over the whole GPU. By a
# model of both, stock draws level at this `max_det` for each image in the batch.
MOST_DETECTIONS_PER_IMAGE_IN_BATCH = 1000
# Filtering end-to-end output takes a dozen launches for any batch, and stock's loop half as many for each image.
SMALLEST_END2END_BATCH = 4

_OF_THE_OP = ("conf_thres", "iou_thres", "classes", "agnostic", "multi_label", "max_det", "nc", "max_nms", "rotated")
_UNDERSTOOD = {*_OF_THE_OP, "prediction", "end2end", "return_idxs", "labels", "max_wh", "max_time_img", "in_place"}
_signature = lru_cache(maxsize=8)(inspect.signature)


def stock_non_max_suppression(prediction: Tensor, **arguments: Any) -> list[Tensor]:
    """For benchmarks. Older releases write to their input."""
    stock = compat.NMS.get("non_max_suppression")
    return stock(prediction.clone() if "labels" in _signature(stock).parameters else prediction, **arguments)


def named_arguments(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Arguments:
    """All that `stock` would receive in this call. Under "unknown" are the given ones that we have no use for."""
    bound = _signature(stock).bind(*args, **kwargs)
    unknown = sorted(bound.arguments.keys() - _UNDERSTOOD)
    bound.apply_defaults()
    arguments = {"end2end": False, "return_idxs": False, "labels": (), **bound.arguments, "unknown": unknown}
    if isinstance(prediction := arguments["prediction"], list | tuple):
        prediction = arguments["prediction"] = prediction[0]
    # An export with NMS inside says so only by its shape.
    arguments["end2end"] = arguments["end2end"] or getattr(prediction, "shape", ())[-1:] == (DETECTION_COLUMNS,)
    return arguments


def obstacle(arguments: Arguments, facts: Mapping[str, Any]) -> str | None:
    """Why stock's NMS must, or had better, take this call."""
    prediction = arguments["prediction"]
    if type(prediction) is not Tensor or prediction.ndim != 3 or not prediction.is_floating_point():
        return "the network's output is not a batch of predictions"
    if arguments["unknown"]:
        return f"it is given {arguments['unknown'][0]}, which has no fused form"
    if arguments["labels"] or prediction.requires_grad or arguments["max_det"] < 0:
        return "it is given labels to add, a prediction with a gradient, or a negative max_det"
    is_free = dispatch.launches_are_free()
    if arguments["end2end"]:
        if not facts["filters_end2end_first"] and (arguments["classes"] is not None or arguments["return_idxs"]):
            return "this Ultralytics filters end-to-end output by class in another way"
        return None if is_free or len(prediction) >= SMALLEST_END2END_BATCH else "stock is as fast on so few outputs"
    if arguments["max_wh"] != STOCK_CLASS_OFFSET:
        return "max_wh is not the usual one"
    if arguments["rotated"]:
        return None if arguments["nc"] and arguments["iou_thres"] else "rotated boxes need nc and an iou above 0"
    if not is_free and arguments["max_det"] > len(prediction) * MOST_DETECTIONS_PER_IMAGE_IN_BATCH:
        return "stock is as fast with so large a max_det and so small a batch"
    return None


def padded(arguments: Arguments, facts: Mapping[str, Any]) -> ops.Detections:
    return ops.padded_non_max_suppression(
        arguments["prediction"],
        **{name: arguments[name] for name in (*_OF_THE_OP, "end2end")},
        suppress_equal=arguments["rotated"] and facts["suppresses_equal"],
        stock_rounding=True,
    )


def suppress(arguments: Arguments, facts: Mapping[str, Any]) -> Any:
    prediction, found = arguments["prediction"], padded(arguments, facts)
    if arguments["end2end"]:
        found = found if facts["end2end_in_fp32"] else found._replace(rows=found.rows.to(prediction.dtype))
    elif facts["writes_corners"] and arguments.get("in_place", True) and not arguments["rotated"]:
        # Code that takes the scores of all classes from the prediction afterwards finds its rows by these.
        centres, halves = prediction[:, :2], prediction[:, 2:4] / 2
        torch.add(centres, halves, out=prediction[:, 2:4])
        centres.sub_(halves)
    rows, indices = found.by_image()
    return (rows, indices) if arguments["return_idxs"] else rows
