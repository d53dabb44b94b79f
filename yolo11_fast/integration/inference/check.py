"""The code that NMS, masks and matching stand in for, and the samples on which stock and fused must agree.

On the CPU, a comparison finds the facts that the table of known code keeps. On a device, it checks the kernels.
"""

import copy
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import torchvision
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from yolo11_fast.guard.compare import DISAGREED
from yolo11_fast.guard.isolate import CPU
from yolo11_fast.guard.recognise import Reading, Role
from yolo11_fast.guard.verdict import AGREES, Checks, Verdict, agrees, attempt, differs, fused_side
from yolo11_fast.integration import compat
from yolo11_fast.integration.inference import masks, matching, suppression
from yolo11_fast.integration.inference.matching import Facts
from yolo11_fast.integration.swap import definer
from yolo11_fast.ops import dispatch
from yolo11_fast.reference.non_max_suppression import corners_of
from yolo11_fast.reference.probiou import covariance, probiou

TABLE = Path(__file__).with_name("known.json")
CHECKED_ROWS, CHECKED_CANDIDATES = 100, 2048  # Each is more than the kernel takes at a time.
HEIGHT, WIDTH = 64, 96
on_devices = Checks()  # A kernel that is wrong is so for the whole process.


def kernels_pass(key: tuple[Any, ...], check: Callable[[], Verdict]) -> Verdict:
    return AGREES if dispatch.is_on(dispatch.Mode.TWINS) else on_devices.verdict(key, check)


def _same(expected: Any, fused: Callable[[], Any]) -> Verdict:
    with fused_side():
        ours, structure = tree_flatten(fused())
    theirs, their_structure = tree_flatten(expected)

    def is_equal(one: Any, other: Any) -> bool:
        if isinstance(other, Tensor) and isinstance(one, Tensor):
            return one.dtype == other.dtype and torch.equal(one.nan_to_num(), other.nan_to_num())
        return type(one) is type(other) and np.array_equal(one, other)

    return AGREES if structure == their_structure and all(map(is_equal, ours, theirs)) else differs(DISAGREED)


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def _prediction(extra: int, classes: int = 3, anchors: int = 96) -> Tensor:
    """A crowd of tiny boxes and one of larger boxes, with distinct scores."""
    draw: Any = {"generator": _generator()}
    boxes = torch.randint(4, 12, (2, 4, anchors), **draw) * torch.tensor([1, 8])[:, None, None]
    scores = torch.randperm(2 * classes * anchors, **draw).view(2, classes, anchors)
    return torch.cat((boxes, scores / scores.numel(), torch.randint(-4, 5, (2, extra, anchors), **draw) / 4), 1)


def _probe_nms(module: ModuleType) -> Verdict:
    stock, crowd = module.non_max_suppression, _prediction(extra=2)
    indexed = {"return_idxs": True} if "return_idxs" in inspect.signature(stock).parameters else {}
    rows = torch.cat((crowd[:, :5], crowd[:, 5:8].argmax(1, keepdim=True)), 1).mT

    def compare(prediction: Tensor, **options: Any) -> Verdict:
        mine, theirs = prediction.clone(), prediction.clone()
        arguments = suppression.named_arguments(stock, mine, **options)
        return _same((stock(theirs, **options), theirs), lambda: (suppression.suppress(arguments, facts), mine))

    pair, written = torch.tensor([[8.0, 8, 6, 4, 0.9, 0.5], [9, 8, 6, 4, 0.8, 0.5]]), crowd.clone()
    overlap = probiou(*torch.column_stack((pair[:, :2], *covariance(*pair[:, [2, 3, 5]].T)))).item()
    stock(written, nc=3)
    facts = {
        "writes_corners": not torch.equal(written, crowd),
        "suppresses_equal": len(stock(pair.T[None], 0.25, overlap, nc=1, rotated=True)[0]) == 1,
        "end2end_in_fp32": stock(rows.half())[0].dtype == torch.float32,
    }
    facts["filters_end2end_first"] = bool(attempt(partial(compare, rows, classes=[1], max_det=9, **indexed)))
    return (
        compare(crowd, nc=3, conf_thres=0.5, classes=[0, 2], **indexed)
        and compare(crowd.half(), nc=3, conf_thres=0.001, iou_thres=0.7, multi_label=True, max_det=40)
        and compare(crowd, nc=3, agnostic=True, max_nms=50)
        and compare(crowd, nc=3, iou_thres=0.7, multi_label=True, rotated=True)
        and compare(rows.half(), max_det=9)
        and agrees(**facts)
    )


def check_nms(arguments: suppression.Arguments, facts: Facts) -> Verdict:
    """The kernel takes the real batch, with a threshold that lets some of the first image's scores pass."""
    prediction = arguments["prediction"]
    best = prediction[:1, 4 : 4 + (arguments["nc"] or prediction.shape[1])].nan_to_num(0, 0, 0).max().item()
    sample = arguments | {
        "conf_thres": min(arguments["conf_thres"], max(best, 0) / 2),
        "max_det": min(arguments["max_det"], CHECKED_ROWS),
        "max_nms": min(arguments["max_nms"], CHECKED_CANDIDATES),
    }
    with dispatch.twins():
        expected = list(suppression.padded(sample | {"prediction": prediction[:1]}, facts))
    return _same(expected, lambda: [part[:1] for part in suppression.padded(sample, facts)])


def _prototypes(images: int, channels: int) -> Tensor:
    """Whole numbers, so that no order of a sum can change its sign."""
    return torch.randint(-2, 4, (images, channels, HEIGHT // 4, WIDTH // 4), generator=_generator()).float()


def compare_masks(module: ModuleType, like: Tensor | None = None) -> Verdict:
    """On the device of `like`, an image's prototypes, and with its dtype and channels."""
    like = torch.empty(8) if like is None else like
    # On the CPU, some releases crop fewer than 50 masks in another way.
    boxes = corners_of(0.9 * _prediction(extra=0)[1, :4].T).to(like.device)
    coefficients = _prediction(extra=len(like))[:, -len(like) :].mT.to(like.device)
    prototypes = _prototypes(2, len(like)).to(like)
    requests = [masks.Request(*pair, boxes, (HEIGHT, WIDTH)) for pair in zip(prototypes, coefficients, strict=True)]
    expected = [module.process_mask(*request) for request in requests]
    as_bytes = expected[0].dtype == torch.uint8
    return _same(expected, lambda: list(masks.dense(requests, as_bytes))) and agrees(as_bytes=as_bytes)


def _shell(kind: type, device: torch.device, keypoints: int = 1, **options: Any) -> Any:
    """A validator of three classes that has no data set and writes nothing."""
    shell, statistics = object.__new__(kind), []  # type: ignore[var-annotated]
    shell.args = copy.copy(compat.MATCHING.get("DEFAULT_CFG"))
    vars(shell.args).update(conf=0.25, task="segment", plots=False, save_json=False, save_txt=False, **options)
    shell.metrics = SimpleNamespace(update_stats=statistics.append, recorded=statistics)
    vars(shell).update(
        device=device, iouv=torch.linspace(0.5, 0.95, 10), niou=10, nc=3, seen=0, lb=(), end2end=False,
        is_custom_json=False, build_gdict=False, sigma=np.full(keypoints, 0.1),
        process=compat.MATCHING.get("process_mask"),
    )  # fmt: skip
    return shell


def _probe_mask_loop(kind: Any) -> Verdict:
    shell = _shell(kind, CPU)

    def postprocess() -> Any:
        return kind.postprocess(shell, [_prediction(extra=8), _prototypes(2, 8)])

    def one_by_one(requests: list[masks.Request]) -> list[Tensor]:
        return [shell.process(*request) for request in requests]

    return _same(postprocess(), lambda: masks.postprocess_at_once(shell, postprocess, one_by_one))


def _sample(facts: Facts, keypoints: int, overlap_mask: bool) -> tuple[Any, dict[str, Any]]:
    """Crowded labels, small in one image and large in the next, each with near misses. The third image has none."""
    rand, per_image = partial(torch.rand, generator=_generator()), 6
    labels = torch.cat((1 + 0.3 * rand(2, per_image, 4), rand(2, per_image, 1 + 2 * keypoints)), 2)
    labels[..., :4] *= torch.tensor([0.15, 0.4])[:, None, None]
    near = labels[[0, 1, 1]].repeat(1, 2, 1)
    near *= 0.95 + 0.1 * rand(near.shape)
    pixels, classes = torch.tensor([WIDTH, HEIGHT]), (rand(3, 2 * per_image) < 0.2).float()
    boxes, scores = near[..., :4] * pixels.repeat(2), torch.linspace(0.9, 0.002, 2 * per_image).expand(3, -1)
    boxes = boxes if facts["rotated"] else corners_of(boxes.flatten(0, 1)).view_as(boxes)
    batch: dict[str, Any] = {
        "img": torch.empty(3, 0, HEIGHT, WIDTH),
        "batch_idx": torch.arange(2.0).repeat_interleave(per_image),
        "cls": classes[:2, :per_image].reshape(-1, 1),
        "bboxes": labels[..., : 4 + facts["rotated"]].flatten(0, 1),
        "ori_shape": [(2 * HEIGHT - 16, 2 * WIDTH)] * 3,
        "ratio_pad": [((0.5, 0.5), (0, 4))] * 3,
        "im_file": ["probe.jpg"] * 3,
    }
    fields, extra = {"cls": classes, "conf": scores, "bboxes": boxes}, near[..., 4 : 4 + facts["rotated"]]
    if facts["rotated"]:
        fields["bboxes"] = torch.cat((boxes, extra), 2)
    if facts["keypoints"]:
        points, visible = labels[..., 5:].reshape(-1, keypoints, 2), rand(2 * per_image, keypoints, 1) < 0.8
        batch["keypoints"] = torch.cat((points, visible), 2)
        fields["keypoints"] = near[..., 5:].unflatten(2, (keypoints, 2)) * pixels
        extra = fields["keypoints"].flatten(2)
    if facts["masks"]:  # A prototype is 1 on a label's mask, which the detections' boxes then crop.
        maps = torch.randint(per_image + 1, (3, HEIGHT // 4, WIDTH // 4), generator=_generator())
        prototypes = (maps[:, None] == torch.arange(1, per_image + 1)[:, None, None]).float()
        extra, boxes = torch.eye(per_image).repeat(3, 2, 1), boxes * torch.tensor([0.3, 0.3, 1, 1]) * 2
        boxes[0, :, 2:] *= 2
        batch["masks"] = maps.float() if overlap_mask else prototypes[:2].flatten(0, 1)
        process = compat.MATCHING.get("process_mask")
        images = zip(prototypes, extra, boxes, strict=True)
        fields["masks"] = torch.stack([process(*image, (HEIGHT, WIDTH)) for image in images])
    if facts["by_name"]:
        return [dict(zip(fields, parts, strict=True)) for parts in zip(*fields.values(), strict=True)], batch
    rows = list(torch.cat((boxes, scores[..., None], classes[..., None], extra), 2))
    return (rows, prototypes) if facts["masks"] else rows, batch


def compare_matching(
    kind: type, facts: Facts, device: torch.device = CPU, keypoints: int = 5, overlap_mask: bool = True
) -> Verdict:
    loop = definer(kind, "update_metrics", "_process_batch").update_metrics
    names = ("tp", "conf", "pred_cls", "target_cls", "target_img", *("tp_m",) * facts["masks"])

    def statistics(update: Callable[..., Any]) -> Any:
        shell = _shell(kind, device, keypoints, overlap_mask=overlap_mask)
        shell.stats = {name: [] for name in (*names, *("tp_p",) * facts["keypoints"])}
        update(shell, *tree_map_only(Tensor, lambda part: part.to(device), _sample(facts, keypoints, overlap_mask)))
        return shell.seen, shell.stats, [sorted(image.items()) for image in shell.metrics.recorded]

    def fused(shell: Any, preds: Any, batch: dict[str, Any]) -> bool:
        return matching.update_metrics(shell, loop, preds, batch, facts)

    return _same(statistics(loop), partial(statistics, fused))


def _probe_matching(owner: Any) -> Verdict:
    kind: Any = Reading.holder_of(owner)
    overlaps = {"masks": "mask_iou", "keypoints": "kpt_iou", "rotated": "batch_probiou"}
    facts = {fact: definer(kind, "_process_batch", overlap) is not None for fact, overlap in overlaps.items()}
    facts["by_name"] = len(inspect.signature(kind._process_batch).parameters) == 3
    # Both detections overlap the first label most. A rule that falls back gives the later one the second label.
    contested = (torch.zeros(2), torch.zeros(2), torch.tensor([[0.9, 0.8], [0.0, 0.7]]))
    facts["fall_back"] = bool(_shell(kind, CPU).match_predictions(*contested)[1, 0])
    return compare_matching(kind, facts) and compare_matching(kind, facts, overlap_mask=False) and agrees(**facts)


def _probe_loop(kind: type) -> Verdict:
    return (verdict := _probe_matching(kind)) and agrees(by_name=verdict.facts["by_name"])


def _validators(_: Sequence[Any]) -> Iterator[type]:
    for task, name in (("detect", "Detection"), ("segment", "Segmentation"), ("pose", "Pose"), ("obb", "OBB")):
        yield compat.find(f"models.yolo.{task}:{name}Validator")


def _definers(method: str, callee: str, networks: Sequence[Any]) -> Iterator[type]:
    return filter(None, (definer(kind, method, callee) for kind in _validators(networks)))


NMS = Role(
    "NMS",
    "nms",
    TABLE,
    ("non_max_suppression",),
    _probe_nms,
    lambda _: [sys.modules[compat.NMS.get("non_max_suppression").__module__]],
    library=((torchvision.ops, "nms"),),
)
MASKS = Role("masks", "nms", TABLE, ("process_mask",), compare_masks, lambda _: [compat.MATCHING.get("ops")])
MASK_LOOP = Role(
    "the loop that makes masks",
    None,  # It is handed something else than masks, which no sample can show to be harmless.
    TABLE,
    ("postprocess",),
    _probe_mask_loop,
    partial(_definers, "postprocess", "process"),
    honours=("postprocess", "process_mask_native"),
)
_STEPS = ("_process_batch", "_prepare_batch", "_prepare_pred")
_SCALING = ("scale_boxes", "scale_coords", "scale_image", "xyxy2ltwh")  # These run as written, on the host.
MATCHING = Role(
    "matching",
    "nms",
    TABLE,
    _STEPS,
    _probe_matching,
    _validators,
    honours=(*_SCALING, "process_mask_native", "linear_sum_assignment"),
)
MATCHING_LOOP = Role(
    "the loop that matches",
    "nms",
    TABLE,
    ("update_metrics",),
    _probe_loop,
    partial(_definers, "update_metrics", "_process_batch"),
    honours=(*_STEPS, *_SCALING, *matching.FILE_WRITERS),
)
