"""The speed and memory targets, all for an H100 in fp16, and how measured rows compare with them."""

import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from yolo11_fast.bench.results import OURS, STOCK, Key, Rows

HIGHER_IS_BETTER = ("images_per_s", "first_images_per_s")
ANY_COMPILED = "compile.*"


@dataclass(frozen=True)
class Target:
    """`names` and `against` are regular expressions for a row's whole name and variant.

    "×" bounds from below how many times better ours is than the best of `against`. "+" bounds from above how much more
    ours takes than that. "≥" and "≤" bound ours alone.
    """

    kind: str
    names: str
    metric: str
    bound: float
    against: str = STOCK
    how: Literal["×", "+", "≥", "≤"] = "×"
    variant: str = OURS

    def applies_to(self, key: Key) -> bool:
        return key.kind == self.kind and bool(re.fullmatch(self.names, key.name))


ATTENTION = r"psa_attention-[nsx]-b(16|64)-(640|1280)px"
AREA_ATTENTION = r"psa_attention-12[nsx]-p[45]-b16-(640|1280)px"
DECODE = r"dfl_decode-b(16|64)-(640|1280)(-gradient)?"
LOSS = r"detection_loss-b(16|64)-(640|1280)-(14|100|2000)-boxes"
TASK_LOSSES = r"(mask|keypoint|oriented)_loss-b16-640-(14-boxes|joined)"
LARGE_NORM = r"batch_norm_act-(n-b(16|64)-stem|s-b16-p3|x-b16-p2)"
BATCHED_NMS = r"non_max_suppression-b32-(predict|validate)"
STEP = r"yolo11({})-640px-(AdamW|MuSGD)"
STEP_RATIOS = {"n-b16": (4, 2), "s-b16": (2.5, 2), "n-b64|m-b16|x-b16": (1.5, 1.5)}  # Against stock and compiled.
EPOCH_RATIOS = {"n": (2, 3), "s": (1.7, 2), "m": (1.4, 1.5)}  # In the first epoch, and once the set is cached.
NANO = r"yolo11n-b\d+-640px"
DETECTOR = r"(?!.*-(seg|pose|obb|cls)-).*-640px"
TASK = r"yolo11n-({})-b16-640px"
LABELLED_TASK = TASK.format("seg|pose|obb")
TASK_LOADER_RATIOS = {"pose|obb": (3, 10), "seg": (2, 4)}  # Less CPU while decoding, and once the set is cached.

TARGETS = (
    Target("op", ATTENTION, "gpu_ms", 4),
    Target("op", ATTENTION, "gpu_ms", 2, against=f".*sdpa|{ANY_COMPILED}"),
    Target("op", AREA_ATTENTION, "gpu_ms", 4),
    Target("op", DECODE, "gpu_ms", 5),
    Target("op", r"dfl_decode-b64-(640|1280)(-gradient)?", "bandwidth_share", 0.8, how="≥"),
    Target("op", r"psa_attention-n-b1-(640px|inference)|dfl_decode-b1-640", "wall_ms", 1),
    Target("op", LOSS, "wall_ms", 10),
    Target("op", LOSS, "wall_ms", 3, against=ANY_COMPILED),
    # With few boxes, the passes over the class logits are nearly all of the op.
    Target("op", r"detection_loss-b64-(640|1280)-14-boxes", "bandwidth_share", 0.8, how="≥"),
    Target("op", LOSS, "syncs", 0, how="≤"),
    Target("op", r"detection_loss-.*-500-boxes", "extra_mib", 20),
    Target("op", TASK_LOSSES, "wall_ms", 10),
    Target("op", r"(mask|keypoint|oriented)_loss-.*|task_aligned_assign-.*", "syncs", 0, how="≤"),
    Target("op", r"mask_loss-b16-640-.*", "extra_mib", 10),
    Target("op", LARGE_NORM, "bandwidth_share", 0.8, how="≥"),
    Target("op", BATCHED_NMS, "wall_ms", 10),
    Target("op", BATCHED_NMS, "wall_ms", 3, against="batched_nms"),
    Target("op", r"non_max_suppression-b32-rotated-(predict|validate)", "wall_ms", 10),
    Target("op", r"match_(detections|keypoints|masks)-(b32.*|b3-2000-labels)", "wall_ms", 10),
    Target("op", r"non_max_suppression-b1-predict", "wall_ms", 2),
    Target("op", r"non_max_suppression-b32-30000-candidates", "extra_mib", 256, how="≤"),
    Target("op", r"render_batch-b16-640", "gpu_ms", 16 / 50, how="≤"),  # 50,000 images a second.
    Target("op", r"render_batch-b64-640", "gpu_ms", 64 / 50, how="≤"),
    *(Target("step", STEP.format(sizes), "wall_ms", eager) for sizes, (eager, _) in STEP_RATIOS.items()),
    *(Target("step", STEP.format(sizes), "wall_ms", ratio, ANY_COMPILED) for sizes, (_, ratio) in STEP_RATIOS.items()),
    Target("step", STEP.format("|".join(STEP_RATIOS)), "peak_mib", 1 / 0.75),
    Target("step", STEP.format("|".join(STEP_RATIOS)), "syncs", 0, how="≤"),
    *(
        Target("train", f"yolo11{scale}-b16-640px", metric, ratio)
        for scale, ratios in EPOCH_RATIOS.items()
        for metric, ratio in zip(("first_images_per_s", "images_per_s"), ratios, strict=True)
    ),
    Target("start-up", ".*", "start_up_s", 60, how="+", variant="empty cache"),
    Target("start-up", ".*", "start_up_s", 10, how="+", variant="warm cache"),
    Target("val", NANO, "images_per_s", 3),
    Target("predict", NANO, "wall_ms", 2),
    # The first epoch decodes every image, as every epoch does for a set that does not fit.
    Target("loader", DETECTOR, "first_images_per_s", 3),
    Target("loader", DETECTOR, "images_per_s", 10),
    Target("loader", DETECTOR, "first_cpu_ms", 3),
    Target("loader", DETECTOR, "cpu_ms", 30),
    Target("step", f"{LABELLED_TASK}-(AdamW|MuSGD)", "wall_ms", 3),
    Target("step", f"{LABELLED_TASK}-(AdamW|MuSGD)", "syncs", 0, how="≤"),
    Target("train", LABELLED_TASK, "images_per_s", 2),
    Target("val", LABELLED_TASK, "images_per_s", 3),
    *(
        Target("loader", TASK.format(tasks), metric, ratio)
        for tasks, ratios in TASK_LOADER_RATIOS.items()
        for metric, ratio in zip(("first_cpu_ms", "cpu_ms"), ratios, strict=True)
    ),
)
# By kind, the metric that must be no worse than stock's, for any input.
NEVER_SLOWER = {
    "op": "wall_ms",
    "module": "wall_ms",
    "step": "wall_ms",
    "train": "images_per_s",
    "val": "images_per_s",
    "predict": "wall_ms",
    "loader": "images_per_s",
}


@dataclass(frozen=True)
class Verdict:
    target: Target
    name: str
    baseline: str | None
    value: float

    @property
    def met(self) -> bool:
        return (operator.ge if self.target.how in "×≥" else operator.le)(self.value, self.target.bound)

    def as_json(self) -> dict[str, Any]:
        described = {name: getattr(self.target, name) for name in ("kind", "variant", "metric", "how", "bound")}
        return described | {"name": self.name, "against": self.baseline, "value": self.value, "met": self.met}


def gain(metric: str, ours: float, theirs: float) -> float:
    """How many times better `ours` is."""
    better, worse = (ours, theirs) if metric in HIGHER_IS_BETTER else (theirs, ours)
    return better / worse if worse else 1.0 if not better else float("inf")


def targets_for(key: Key) -> list[Target]:
    return [target for target in TARGETS if target.applies_to(key)]


def verdicts(rows: Rows) -> Iterator[Verdict]:
    """One for each target whose rows have been measured."""
    for key, row in rows.items():
        targets = targets_for(key)
        usual = NEVER_SLOWER.get(key.kind)
        if usual and not any((each.metric, each.against, each.how) == (usual, STOCK, "×") for each in targets):
            targets.append(Target(key.kind, ".*", usual, 1))
        for target in targets:
            if key.variant != target.variant:
                continue
            if target.how in "≥≤":
                if target.metric in row.metrics:
                    yield Verdict(target, key.name, None, row.metrics[target.metric])
            elif compared := _compared(target, key, rows):
                baseline = (min if target.how == "×" else max)(compared, key=compared.__getitem__)
                yield Verdict(target, key.name, baseline, compared[baseline])


def _compared(target: Target, key: Key, rows: Rows) -> dict[str, float]:
    compared = {}
    for other, row in rows.items():
        if other[:2] == key[:2] and re.fullmatch(target.against, other.variant):
            # A baseline that waits for the GPU has no GPU time of its own.
            metric = "wall_ms" if target.metric == "gpu_ms" and "gpu_ms" not in row.metrics else target.metric
            ours, theirs = rows[key].metrics.get(metric), row.metrics.get(metric)
            if ours is not None and theirs is not None:
                compared[other.variant] = gain(metric, ours, theirs) if target.how == "×" else ours - theirs
    return compared
