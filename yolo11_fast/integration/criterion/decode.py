"""The fused decode of bins, beneath a loss that runs as written."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from yolo11_fast.guard import compare
from yolo11_fast.guard.recognise import Role
from yolo11_fast.guard.verdict import AGREES, Checks, Verdict, agrees, attempt
from yolo11_fast.integration.criterion.check import kernels_agree, like_the_first_images, observe
from yolo11_fast.integration.criterion.families import family_of
from yolo11_fast.integration.criterion.known import branch_examples
from yolo11_fast.integration.criterion.parts import TABLE, has_plain_bins, known_facts, read_code, replica_of, require
from yolo11_fast.integration.criterion.samples import noise
from yolo11_fast.integration.plan import Plan
from yolo11_fast.ops.dfl_decode import dfl_decode

PART = "decode in the loss"


def decode_verdict(criterion: Any, plan: Plan) -> Verdict:
    def read() -> Verdict:
        known_facts(plan, DECODE, criterion)
        require(has_plain_bins(criterion), "its proj is not a fixed 0, 1, 2, …")
        return AGREES

    return plan.wants("decode") and attempt(read)


def check_decode(checks: Checks, logits: Tensor) -> Verdict:
    def trial(seed: int) -> tuple[Callable[[Any], Any], Any]:
        return _distances, like_the_first_images(logits, seed)

    return kernels_agree(checks, PART, logits, trial)


def _distances(logits: Tensor) -> Tensor:
    distances = dfl_decode([logits.transpose(1, 2)[:, :, None]], [1], box_format="ltrb").transpose(1, 2)
    return distances.to(logits.dtype, memory_format=torch.contiguous_format, copy=True)


def fused_decode(criterion: Any, anchors: Tensor, logits: Tensor, *angles: Tensor) -> Tensor:
    """`bbox_decode` of (batch, anchors, 4·reg_max) logits. The criterion itself turns the distances into boxes."""
    distances, use_dfl = _distances(logits), criterion.use_dfl
    criterion.use_dfl = False
    try:
        return criterion.__class__.bbox_decode(criterion, anchors, distances, *angles)
    finally:
        criterion.use_dfl = use_dfl


def _probe(original: Any) -> Verdict:
    criterion, anchors = replica_of(original), 4 * noise(12, 2)
    vars(criterion).update(use_dfl=True, reg_max=16, proj=torch.arange(16.0))
    inputs = [3 * noise(2, 12, width) for width in (64, 1)[: 1 + family_of(criterion).rotated]]
    ours, expected = (
        observe(lambda inputs, decode=decode: decode(anchors, *inputs), inputs)  # type: ignore[misc]
        for decode in (partial(fused_decode, criterion), criterion.bbox_decode)
    )
    switches = read_code(DECODE, original, ("use_dfl", "proj", "reg_max"))["switches"]
    return compare.close(ours, expected, compare.SAME_FORMULA) and agrees(switches=switches)


DECODE = Role("a loss's decode", "decode", TABLE, ("bbox_decode",), _probe, branch_examples, ("dist2bbox", "dist2rbox"))
