"""Finds out on the CPU, with the twins, how much of a criterion the fused ops can stand in for."""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from textwrap import shorten
from typing import Any

import torch
from torch import Tensor

from yolo11_fast.guard.isolate import CPU, on_cpu_twins
from yolo11_fast.integration.criterion.forms import (
    CALL,
    LOSS,
    TERMS,
    Batch,
    Form,
    assigners_of,
    fused_decode,
    fused_loss,
    read_logits,
)
from yolo11_fast.integration.criterion.parts import fingerprint, replica_of
from yolo11_fast.integration.criterion.side_by_side import disagreement
from yolo11_fast.integration.modules.logits import concatenated
from yolo11_fast.reference.head import Logits

IMAGES = 4
# Image, class, centre, size. Image 0 has nested and nearly equal boxes, 1 is empty, 2 has boxes beyond the last bin's
# reach, and 3 has boxes smaller than a cell. None touches the first anchors, where stock's ties at zero fall anyhow.
_LABELS = (
    (0, 0, 0.41, 0.52, 0.33, 0.41),
    (0, 1, 0.43, 0.51, 0.31, 0.44),
    (0, 2, 0.40, 0.55, 0.17, 0.23),
    (0, 3, 0.47, 0.49, 0.22, 0.19),
    (0, 1, 0.44, 0.56, 0.13, 0.18),
    (0, 4, 0.81, 0.31, 0.29, 0.09),
    (0, 0, 0.93, 0.83, 0.13, 0.33),
    (2, 2, 0.51, 0.53, 0.97, 0.91),
    (2, 5, 0.49, 0.63, 0.93, 0.67),
    (3, 1, 0.31, 0.41, 0.021, 0.033),
    (3, 0, 0.63, 0.27, 0.051, 0.071),
    (3, 2, 0.65, 0.29, 0.043, 0.11),
    (3, 1, 0.17, 0.73, 0.024, 0.21),
    (3, 0, 0.77, 0.71, 0.09, 0.13),
)


def probe_batch(classes: int, rows: slice = slice(None)) -> Batch:
    labels = torch.tensor(_LABELS[rows], device=CPU)
    return {"batch_idx": labels[:, 0], "cls": labels[:, 1:2] % classes, "bboxes": labels[:, 2:]}


def probe_logits(criterion: Any, form: Form, seed: int = 0) -> Any:
    """One branch's logits by level. Each image's boxes are of about the size of its labels."""
    generator, finest, coarsest = torch.Generator().manual_seed(seed), min(form.strides), max(form.strides)
    height, width = (math.ceil(cells * finest / coarsest) * coarsest for cells in (24, 32))
    ramp = torch.tensor([-0.25, 0, 0.3, -1.5])[:, None] * torch.arange(criterion.reg_max).repeat(4)
    offset = ramp if criterion.reg_max > 1 else torch.tensor([3.0, 2, 9, 1.5])[:, None]
    pairs = []
    for stride in form.strides:
        shape = round(height / stride), round(width / stride)
        boxes = torch.randn(IMAGES, 4 * criterion.reg_max, *shape, generator=generator) + offset[:, :, None, None]
        pairs.append((boxes, 2 * torch.randn(IMAGES, criterion.nc, *shape, generator=generator) - 2))
    if form.method == CALL:
        return pairs
    logits = Logits(*zip(*pairs, strict=True))
    return logits._asdict() | {"feats": [level[:, :1].clone() for level in logits.boxes]}


def tried(trial: Callable[[], str | None]) -> str | None:
    """The reason that a trial on the CPU gives, or that it raised."""
    try:
        with on_cpu_twins():
            return trial()
    except (
        Exception
    ) as error:  # Unknown code, on inputs that it may not expect: masks, keypoints or angles are missing.
        return f"it takes more than plain boxes and classes (the probe met {shorten(repr(error), 70, placeholder='…')})"


def _masked(result: tuple) -> tuple:
    """What stock says of unassigned anchors is arbitrary."""
    (assigned, places, corners, *grid), *terms = result
    return (assigned, places * assigned, corners * assigned[..., None], *grid), *terms


def _loss_fault(criterion: Any, form: Form) -> str | None:
    replica = replica_of(criterion, CPU)
    replica.hyp.box, replica.hyp.cls, replica.hyp.dfl = 1.7, 0.3, 2.9  # A gain of zero would hide its term.
    before, tidy = fingerprint(replica), _masked if form.method == TERMS else tuple
    branches = [concatenated(probe_logits(replica, form, seed)) for seed in range(form.branch_counts[0])]
    preds = [level for branch in branches for level in branch] if form.method == CALL else branches[0]

    def stock(preds: Any, batch: Batch) -> tuple:
        return tidy(getattr(replica, form.method)(preds, batch))

    def fused(preds: Any, batch: Batch) -> tuple:
        return tidy(fused_loss(replica, form, form.method, read_logits(replica, form, preds) or [], batch)[0])

    # With only the smallest box, the target scores sum to less than 1.
    for batch in (probe_batch(replica.nc), probe_batch(replica.nc, slice(9, 10))):
        if wrong := disagreement(partial(stock, batch=batch), partial(fused, batch=batch), preds):
            return f"it differs from YOLO11's loss in {wrong}"
    return None if fingerprint(replica) == before else "it keeps state from call to call"


def _definer(criterion: Any, method: str) -> type | None:
    return next((base for base in criterion.__class__.__mro__ if method in vars(base)), None)


def probe_loss(criterion: Any) -> tuple[Form | None, str | None]:
    """The form in which the fused loss agrees with the criterion, or None and why."""
    try:
        strides, branch_count = tuple(map(float, criterion.stride)), len(assigners_of(criterion))
    except (AttributeError, TypeError, ValueError) as error:
        return None, f"its settings cannot be read ({error})"

    def fault(form: Form) -> str | None:
        return tried(partial(_loss_fault, criterion, form))

    if hasattr(criterion, TERMS):
        terms, whole = Form(TERMS, strides), Form(LOSS, strides)
        if reason := fault(terms):
            return None, reason
        # A subclass's `loss` may add terms for entries of the batch that the probe does not have.
        plain = _definer(criterion, LOSS) is _definer(criterion, TERMS) and not fault(whole)
        return whole if plain else terms, None
    reasons = []
    for summed in (True, False):
        forms = [Form(CALL, strides, False, summed, (count + 1,)) for count in range(branch_count)]
        faults = [fault(form) for form in forms]
        if not faults[-1]:  # Training passes every branch.
            counts = tuple(count + 1 for count, reason in enumerate(faults) if not reason)
            return replace(forms[0], branch_counts=counts), None
        reasons.append(faults[-1])
    return None, next((reason for reason in reasons if "the form of" not in reason), reasons[0])


def probe_decode(criterion: Any) -> str | None:
    """Why the fused decode cannot serve in `bbox_decode`, or None."""
    if not getattr(criterion, "use_dfl", False):
        return "it has no bins to decode"

    def trial() -> str | None:
        replica, generator = replica_of(criterion, CPU), torch.Generator().manual_seed(0)
        anchors = 9 * torch.rand(12, 2, generator=generator)
        # Oriented boxes take their angles too.
        widths = [4 * replica.reg_max] + [1] * (len(inspect.signature(replica.bbox_decode).parameters) - 2)
        inputs: list[Tensor] = [3 * torch.randn(2, 12, width, generator=generator) for width in widths]
        wrong = decode_disagreement(replica, anchors, inputs)
        return wrong and f"it differs from YOLO11's decode in {wrong}"

    return tried(trial)


def decode_disagreement(replica: Any, anchors: Tensor, inputs: list[Tensor]) -> str | None:
    return disagreement(
        lambda inputs: replica.bbox_decode(anchors.float(), *inputs),
        lambda inputs: fused_decode(replica, anchors, *inputs),
        inputs,
    )
