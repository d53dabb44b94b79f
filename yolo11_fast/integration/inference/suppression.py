"""Runs stock's own `postprocess` with our NMS in place of the one that it calls."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from ultralytics.models.yolo.detect import predict

from yolo11_fast import ops
from yolo11_fast.guard.verdict import Kind, Verdict, differs, ran, unless, unsupported
from yolo11_fast.integration.notes import note
from yolo11_fast.integration.swap import obstacle_on, runs_as_stock, with_globals
from yolo11_fast.ops import dispatch

PART = "NMS"
# One program works through an image's candidates × kept boxes, where stock spreads an image over the whole GPU. By a
# model of both, stock draws level at this `max_det` for each image in the batch.
MOST_DETECTIONS_PER_IMAGE_IN_BATCH = 1000
# Filtering end-to-end output takes a dozen launches for any batch, and stock's loop half as many for each image.
SMALLEST_END2END_BATCH = 4
CHECKED_ROWS = 100  # More than one of the kernel's tiles.

# Whether each batch checked on a device had detections. One without shows little, so the first with some follows.
passed_checks: defaultdict[torch.device, set[bool]] = defaultdict(set)


def _defaults_of(function: Callable[..., Any]) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}


_DEFAULTS = _defaults_of(ops.non_max_suppression)


@dataclass
class Standing:
    """Whether ours may stand in for this NMS function."""

    stock: Callable[..., Any]
    verdict: Verdict


def stock_non_max_suppression(prediction: Tensor, **arguments: Any) -> list[Tensor]:
    """For benchmarks. Ultralytics 8.3.0 keeps it in another module, and writes to its input unless told not to."""
    if hasattr(predict, "nms"):
        return predict.nms.non_max_suppression(prediction, **arguments)
    return predict.ops.non_max_suppression(prediction, in_place=False, **arguments)


def with_fast_nms(postprocess: MethodType) -> Callable[..., Any]:
    owner, function = postprocess.__self__, postprocess.__func__
    module: Any = getattr(function, "__globals__", {}).get("nms")
    if not isinstance(function, FunctionType) or not hasattr(module, "non_max_suppression"):
        note(owner, PART, unsupported("postprocess has been edited"))
        return postprocess
    names = vars(module) | {"non_max_suppression": partial(_suppress, owner, module.non_max_suppression)}
    return MethodType(with_globals(function, nms=SimpleNamespace(**names)), owner)


def _suppress(owner: object, stock: Callable[..., Any], prediction: Any, *args: Any, **kwargs: Any) -> Any:
    run_stock = partial(stock, prediction, *args, **kwargs)
    if runs_as_stock():
        return run_stock()
    if isinstance(prediction, (list, tuple)):
        prediction = prediction[0]
    if not (verdict := unless(_input_obstacle(prediction)) and _standing(owner, stock).verdict):
        note(owner, PART, verdict)
        return run_stock()

    arguments = _DEFAULTS | dict(zip(_DEFAULTS, (prediction, *args), strict=False)) | kwargs
    if prediction.shape[-1] == 6:  # Exports with NMS inside say so in no other way.
        arguments["end2end"] = True
    if reason := _argument_obstacle(arguments):
        note(owner, PART, unsupported(reason))
        return run_stock()

    result, verdict = _checked(arguments)
    if verdict.kind is Kind.DIFFERS:
        result = run_stock()  # First, so that bad arguments raise stock's error and are not taken for our failure.
        _standing(owner, stock).verdict = verdict
    note(owner, PART, verdict)
    return result


def _input_obstacle(prediction: Any) -> str | None:
    if not isinstance(prediction, Tensor) or prediction.ndim != 3 or not prediction.is_floating_point():
        return "the network's output is not a batch of predictions"
    return obstacle_on(prediction.device)


def _argument_obstacle(arguments: dict[str, Any]) -> str | None:
    batch = len(arguments["prediction"])
    if arguments["rotated"]:
        return "the boxes are rotated"
    if dispatch.launches_are_free():
        return None
    if arguments["end2end"]:
        return "stock filters so few end-to-end outputs as fast" if batch < SMALLEST_END2END_BATCH else None
    if arguments["max_det"] > batch * MOST_DETECTIONS_PER_IMAGE_IN_BATCH:
        return "stock is as fast with so large a max_det and so small a batch"
    return None


def _standing(owner: Any, stock: Callable[..., Any]) -> Standing:
    if owner._fast_local_nms is None or owner._fast_local_nms.stock is not stock:
        edited = None if _agrees_on_probes(stock) else "non_max_suppression has been edited"
        owner._fast_local_nms = Standing(stock, unless(edited))
    return owner._fast_local_nms


def _same(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(
        torch.equal(one.nan_to_num(), other.nan_to_num()) for one, other in zip(first, second, strict=True)
    )


def _checked(arguments: dict[str, Any]) -> tuple[Any, Verdict]:
    """Our result, and whether it can be used. The oracle is the twin, as stock's class offset rounds boxes."""
    prediction = arguments["prediction"]
    passed = passed_checks[prediction.device]
    try:
        result = ops.non_max_suppression(**arguments)
    except Exception as error:
        if passed or isinstance(error, torch.OutOfMemoryError):
            raise
        return None, differs(f"its first call failed ({type(error).__name__}: {error})")
    verdict = ran("non_max_suppression")
    if True in passed:
        return result, verdict
    rows = result[0] if arguments["return_idxs"] else result
    fullest = max(range(len(rows)), key=lambda image: rows[image].shape[0])
    if (found := bool(rows[fullest].shape[0])) not in passed:
        sample: dict[str, Any] = arguments | {"prediction": prediction[fullest, None], "return_idxs": False}
        sample["max_det"] = min(arguments["max_det"], CHECKED_ROWS)
        with dispatch.twins():
            expected = ops.non_max_suppression(**sample)
        if not _same([rows[fullest][:CHECKED_ROWS]], expected):
            return None, differs("its kernel disagreed with PyTorch on this device")
        passed.add(found)
    return result, verdict


@cache
def _probes() -> list[tuple[Tensor, dict[str, Any], list[Tensor]]]:
    """Predictions, arguments and our result. Whole coordinates and distinct scores leave no room for rounding."""
    generator, classes, anchors = torch.Generator().manual_seed(0), 3, 96
    # A crowd of tiny boxes, and one of larger ones.
    boxes = torch.randint(4, 12, (2, 4, anchors), generator=generator) * torch.tensor([1, 8])[:, None, None]
    scores = torch.randperm(2 * classes * anchors, generator=generator).view(2, classes, anchors)
    probe = torch.cat((boxes, scores / scores.numel(), torch.rand(2, 2, anchors, generator=generator)), 1)
    variants: list[dict[str, Any]] = [
        {"nc": classes, "conf_thres": 0.5, "classes": [0, 2]},
        {"nc": classes, "conf_thres": 0.001, "iou_thres": 0.7, "multi_label": True, "max_det": 40},
        {"nc": classes, "agnostic": True},
    ]
    with dispatch.twins():
        return [(probe, variant, ops.non_max_suppression(probe, **variant)) for variant in variants]


def _agrees_on_probes(stock: Callable[..., Any]) -> bool:
    try:
        return [*_defaults_of(stock).items()] == [*_DEFAULTS.items()] and all(
            _same(stock(probe.clone(), **arguments), expected) for probe, arguments, expected in _probes()
        )
    except Exception:  # Edited code may fail on a probe in any way.
        return False
