"""One steady training step of an Ultralytics model: forward, loss and backward, in fp16.

The network's kernels are launched but not computed, so any size is quick. Only the stock loss is computed, since its
shapes depend on values.
"""

import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from virtual_gpu import launches, stats
from virtual_gpu.build import cache_folder

LABELS_PER_IMAGE = 14  # About what a mosaic of COCO has.
MOST_STEPS_BEFORE_REPLAY = 8
SHAPED_BY_VALUES = ("nonzero", "masked_select", "index")
Batch = dict[str, torch.Tensor]


class Step(NamedTuple):
    counted: list[launches.Launch]
    outside_graphs: list[launches.Launch]  # Of a step that replays.
    host_waits: int
    saved_bytes: int  # What forward and loss leave allocated for the backward pass.


def build_network(name: str, activation: str | None) -> Any:
    from ultralytics import YOLO
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.modules import Conv

    if activation:
        Conv.default_act = getattr(torch.nn, activation)()
    network = YOLO(name).model.cuda().train()
    network.args = get_cfg()
    if getattr(network.args, "channels_last", False) is not False:  # As this release's trainer does by default.
        network.to(memory_format=torch.channels_last)
    return network


def build_batch(network: Any, size: int, image_size: int) -> Batch:
    images = torch.empty(size, 3, image_size, image_size, device="cuda", memory_format=torch.channels_last)
    if network.task == "classify":
        return {"img": images, "cls": torch.zeros(size, dtype=torch.int64, device="cuda")}
    count = size * LABELS_PER_IMAGE
    centres, sides = 0.2 + 0.6 * torch.rand(count, 2), 0.03 + 0.3 * torch.rand(count, 2)
    labels = {
        "batch_idx": torch.arange(size).repeat_interleave(LABELS_PER_IMAGE).float(),
        "cls": torch.zeros(count, 1),
        "bboxes": torch.cat([centres, sides, *([torch.rand(count, 1)] if network.task == "obb" else [])], 1),
    }
    if network.task == "segment":
        labels["masks"] = _overlapping_masks(centres, sides, image_size // network.args.mask_ratio)
    elif network.task == "pose":
        points = centres[:, None] + sides[:, None] * (torch.rand(count, network.model[-1].kpt_shape[0], 2) - 0.5)
        labels["keypoints"] = torch.cat([points, torch.randint(3, (*points.shape[:2], 1))], 2)
    return {"img": images} | {name: tensor.cuda() for name, tensor in labels.items()}


def _overlapping_masks(centres: torch.Tensor, sides: torch.Tensor, side: int) -> torch.Tensor:
    """Each pixel has the number, from one, of the last label of its image whose box holds it."""
    columns, rows = ((torch.linspace(0, 1, side) - centres[..., None]).abs() < sides[..., None] / 2).unbind(1)
    inside = (rows[:, :, None] & columns[:, None]).view(-1, LABELS_PER_IMAGE, side, side)
    return (inside * torch.arange(1, LABELS_PER_IMAGE + 1)[:, None, None]).amax(1).float()


def _bytes_in_use() -> int:
    return torch.cuda.memory_stats()["requested_bytes.all.current"]


def _uncaptured_step(network: Any, forward: Callable[..., Any], batch: Batch) -> Step:
    """As Ultralytics' trainer arranges it for `compile=True`. Without that, the launches are the same."""
    for _ in range(2):  # The first step builds the criterion.
        log: launches.Log = []
        network.zero_grad()
        stats.reset()
        before = _bytes_in_use()
        with torch.autocast("cuda"):
            with launches.logging(log), launches.skipping():
                predictions = forward(batch["img"])
            torch._foreach_zero_([each.data for each in tree_leaves(predictions) if isinstance(each, torch.Tensor)])
            with launches.logging(log):
                loss = network.loss(batch, predictions)[0].sum()
        del predictions
        saved_bytes = _bytes_in_use() - before
        with launches.logging(log), launches.skipping():
            loss.backward()
    return Step([launch for launch, _ in log], [], stats.host_waits, saved_bytes)


def stock(network: Any, batch: Batch) -> Step:
    return _uncaptured_step(network, network, batch)


class _UncompiledKernel:
    """Inductor's kernels are only counted, so Triton need not spend minutes on them."""

    def __init__(self, name: str, *_: Any, **__: Any) -> None:
        self._name = re.sub(r"^(triton_[a-z]+)_.*", r"inductor \1", name)

    def run(self, *arguments: Any, stream: int, **_: Any) -> None:
        launches.submit(launches.Launch(self._name, True, launches.described(arguments), (), list), stream)


def compiled(network: Any, batch: Batch) -> Step:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder() / "counted-inductor")  # Its entries lack kernels.
    from torch._inductor import async_compile, config

    compiler: Any = async_compile.AsyncCompile
    compiler.triton = _UncompiledKernel
    config.compile_threads = 1
    config.shape_padding = False  # It would be decided by timings.
    return _uncaptured_step(network, torch.compile(network, mode="default"), batch)


def _whole_step(network: Any, batch: Batch) -> int:
    """Returns the bytes saved for the backward pass, which only a step without graphs shows."""
    network.zero_grad()
    before = _bytes_in_use()
    with torch.autocast("cuda"):
        loss = network(batch)[0].sum()
    saved_bytes = _bytes_in_use() - before
    loss.backward()
    return saved_bytes


def accelerated(network: Any, batch: Batch) -> Step:
    import yolo11_fast
    from yolo11_fast.ops import dispatch

    yolo11_fast.accelerate(network)
    small = build_batch(network, 2, 64)
    small["img"].uniform_()
    _whole_step(network, small)  # Computed in full, for the swaps that check themselves on their first batch.
    print(yolo11_fast.report(network))
    unchecked = partial(dispatch.switched, dispatch.Mode.CHECKING)  # Skipped launches would fail a block's check.
    with launches.skipping(), dispatch.graphed(), unchecked():
        saved_bytes = [_whole_step(network, batch) for _ in range(2)][-1]
    yolo11_fast.capture_step(network)
    replaying_steps = 0
    for _ in range(MOST_STEPS_BEFORE_REPLAY):
        log: launches.Log = []
        stats.reset()
        with launches.logging(log), launches.skipping(), unchecked():
            _whole_step(network, batch)
        replaying_steps += bool(stats.replays)
        if replaying_steps == 2:  # The first one also checks the graphs.
            inside, outside = ([launch for launch, replayed in log if replayed == wanted] for wanted in (True, False))
            if stats.host_waits and any(launch.name in SHAPED_BY_VALUES for launch in outside):
                raise SystemExit(f"Shapes in the step depend on uncomputed values.\n{yolo11_fast.report(network)}")
            return Step(inside, outside, stats.host_waits, saved_bytes)
    raise SystemExit(f"The step was never replayed.\n{yolo11_fast.report(network)}")
