"""Runs stock's own `postprocess` with our NMS in place of the one that it calls."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from ultralytics.models.yolo.detect import predict

from yolo11_fast import ops
from yolo11_fast.integration.inference_swap import local_state, obstacle_on
from yolo11_fast.integration.notes import note
from yolo11_fast.integration.swap import runs_as_stock
from yolo11_fast.ops import dispatch

PART = "NMS"
NOT_REACHED = "no batch has reached Ultralytics' NMS"
# One program works through an image's candidates × kept boxes, where stock spreads an image over the whole GPU. By a
# model of both, stock draws level at this `max_det` for each image in the batch.
MOST_DETECTIONS_PER_IMAGE_IN_BATCH = 1000
# Filtering end-to-end output takes a dozen launches for any batch, and stock's loop half as many for each image.
SMALLEST_END2END_BATCH = 4
CHECKED_IMAGES = 2

_SIGNATURE = inspect.signature(ops.non_max_suppression)


@dataclass
class _Checks:
    stock: Callable[..., Any]
    failure: str | None
    # Whether each checked batch had detections. One without any shows little, so the first with some is checked too.
    passed: set[bool] = field(default_factory=set)


def stock_non_max_suppression(prediction: Tensor, **arguments: Any) -> list[Tensor]:
    """For benchmarks. Ultralytics 8.3.0 keeps it in another module, and writes to its input unless told not to."""
    if hasattr(predict, "nms"):
        return predict.nms.non_max_suppression(prediction, **arguments)
    return predict.ops.non_max_suppression(prediction, in_place=False, **arguments)


def with_fast_nms(postprocess: MethodType) -> Callable[..., Any]:
    """The same code with a private copy of its globals, so that nothing changes for any other caller."""
    owner, function = postprocess.__self__, postprocess.__func__
    module = getattr(function, "__globals__", {}).get("nms")
    if not isinstance(function, FunctionType) or not hasattr(module, "non_max_suppression"):
        note(owner, PART, "postprocess has been edited")
        return postprocess
    names = vars(module) | {"non_max_suppression": partial(_suppress, owner, module.non_max_suppression)}
    scope = function.__globals__ | {"nms": SimpleNamespace(**names)}
    rebound = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    rebound.__kwdefaults__ = function.__kwdefaults__
    return MethodType(rebound, owner)


def _suppress(owner: object, stock: Callable[..., Any], prediction: Any, *args: Any, **kwargs: Any) -> Any:
    run_stock = partial(stock, prediction, *args, **kwargs)
    if runs_as_stock():
        return run_stock()
    if isinstance(prediction, (list, tuple)):
        prediction = prediction[0]
    if reason := _input_obstacle(prediction) or _checks_of(owner, stock).failure:
        note(owner, PART, reason)
        return run_stock()

    arguments = _SIGNATURE.bind(prediction, *args, **kwargs).arguments
    if prediction.shape[-1] == 6:  # Exports with NMS inside say so in no other way.
        arguments["end2end"] = True
    reason = _argument_obstacle(arguments)
    note(owner, PART, reason)
    if reason:
        return run_stock()

    checks = _checks_of(owner, stock)
    result = ops.non_max_suppression(**arguments) if len(checks.passed) == 2 else _checked(arguments, checks)
    if checks.failure:
        result = run_stock()  # First, so that bad arguments raise stock's error and are not taken for our failure.
        note(owner, PART, checks.failure, loud=True)
    return result


def _input_obstacle(prediction: Any) -> str | None:
    if not isinstance(prediction, Tensor) or prediction.ndim != 3 or not prediction.is_floating_point():
        return "the network's output is not a batch of predictions"
    return obstacle_on(prediction.device)


def _argument_obstacle(arguments: dict[str, Any]) -> str | None:
    batch = len(arguments["prediction"])
    if arguments.get("rotated"):
        return "the boxes are rotated"
    if dispatch.launches_are_free():
        return None
    if arguments.get("end2end"):
        return "stock filters so few end-to-end outputs as fast" if batch < SMALLEST_END2END_BATCH else None
    if arguments.get("max_det", 0) > batch * MOST_DETECTIONS_PER_IMAGE_IN_BATCH:
        return "stock is as fast with so large a max_det and so small a batch"
    return None


def _checks_of(owner: object, stock: Callable[..., Any]) -> _Checks:
    state = local_state(owner)
    if PART not in state or state[PART].stock is not stock:
        state[PART] = _Checks(stock, None if _agrees_on_probe(stock) else "non_max_suppression has been edited")
    return state[PART]


def _same(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(
        torch.equal(one.nan_to_num(), other.nan_to_num()) for one, other in zip(first, second, strict=True)
    )


def _checked(arguments: dict[str, Any], checks: _Checks) -> Any:
    """Our result, compared with the twin's. Stock is no oracle here: its class offset rounds real coordinates."""

    def rows_of(result: Any) -> list[Tensor]:
        return result[0] if arguments.get("return_idxs") else result

    try:
        result = ops.non_max_suppression(**arguments)
    except Exception as error:
        if checks.passed or isinstance(error, torch.OutOfMemoryError):
            raise
        checks.failure = f"its first call failed ({type(error).__name__}: {error})"
        return None
    rows = rows_of(result)
    found = [image for image, detections in enumerate(rows) if detections.shape[0]]
    if bool(found) not in checks.passed:
        images = slice(first := found[0] if found else 0, first + CHECKED_IMAGES)
        with dispatch.twins():
            expected = ops.non_max_suppression(**arguments | {"prediction": arguments["prediction"][images]})
        if _same(rows[images], rows_of(expected)):
            checks.passed.add(bool(found))
        else:
            checks.failure = "its kernel disagreed with PyTorch on this device"
    return result


def _agrees_on_probe(stock: Callable[..., Any]) -> bool:
    """Crowds of tiny and of larger boxes. Whole coordinates and distinct scores leave no room for rounding."""
    generator, classes, anchors = torch.Generator().manual_seed(0), 3, 96
    boxes = torch.randint(4, 12, (2, 4, anchors), generator=generator) * torch.tensor([1, 8])[:, None, None]
    scores = torch.randperm(2 * classes * anchors, generator=generator).view(2, classes, anchors)
    probe = torch.cat((boxes, scores / scores.numel(), torch.rand(2, 2, anchors, generator=generator)), 1)
    variants: list[dict[str, Any]] = [
        {"conf_thres": 0.5, "classes": [0, 2]},
        {"conf_thres": 0.001, "iou_thres": 0.7, "multi_label": True, "max_det": 40},
        {"iou_thres": 0.45, "agnostic": True},
    ]

    def defaults(signature: inspect.Signature) -> list[tuple[str, Any]]:
        return [(name, parameter.default) for name, parameter in signature.parameters.items()]

    try:
        with dispatch.twins():
            return defaults(inspect.signature(stock)) == defaults(_SIGNATURE) and all(
                _same(
                    stock(probe.clone(), nc=classes, **variant), ops.non_max_suppression(probe, nc=classes, **variant)
                )
                for variant in variants
            )
    except Exception:  # Edited code may fail on the probe in any way.
        return False
