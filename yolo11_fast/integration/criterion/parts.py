"""What a criterion is made of: how to notice that it has changed, and how to copy it for a trial."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from yolo11_fast.guard.isolate import replicate
from yolo11_fast.integration.swap import OURS, swap_out
from yolo11_fast.wiring.attachments import attachment

_PLAIN = (bool, int, float, str, type(None))
# Settings that each call reads afresh, and what stock itself writes as it runs.
_FREE = frozenset({"aux_loss_ratio", "hyp", "o2m", "o2o", "updates", "nc", "no", *vars(nn.Module())})
_FREE_IN_ASSIGNER = _FREE | {"topk", "topk2", "alpha", "beta", "stride_val", "num_classes", "bs", "n_max_boxes"}


def is_branch_loss(criterion: Any) -> bool:
    """Whether it looks like the loss of one pair of box and class branches."""
    return all(hasattr(criterion, name) for name in ("assigner", "bbox_loss", "bbox_decode", "stride", "reg_max"))


def attributes(owner: Any) -> dict[str, Any]:
    free = _FREE_IN_ASSIGNER if hasattr(type(owner), "select_topk_candidates") else _FREE
    own = {name: value for name, value in getattr(owner, "__dict__", {}).items() if name not in free}
    return own | owner._modules | owner._buffers | owner._parameters if isinstance(owner, nn.Module) else own


def branch_losses(criterion: Any) -> dict[str, Any]:
    """Itself, or by name those that it holds, as an end-to-end pair does."""
    if is_branch_loss(criterion):
        return {"": criterion}
    return {name: part for name, part in attributes(criterion).items() if is_branch_loss(part)}


def _parts(criterion: Any) -> Iterator[tuple[str, Any]]:
    yield "criterion", criterion
    for name in ("assigner", "assigner_aux", "bbox_loss", "bce"):
        if (part := getattr(criterion, name, None)) is not None:
            yield name, part
    if (dfl_loss := getattr(getattr(criterion, "bbox_loss", None), "dfl_loss", None)) is not None:
        yield "dfl_loss", dfl_loss


def values_of(owner: Any) -> tuple:
    """Its attributes: numbers by value, the others by identity. Of class weights, only that there are some."""
    return tuple([
        (name, value if isinstance(value, _PLAIN) else name == "class_weights" or id(value))
        for name, value in attributes(owner).items()
        if not name.startswith(OURS)
    ])  # fmt: skip


def fingerprint(criterion: Any) -> tuple:
    """Differs once a part, a method, an unknown setting or the IoU function has been replaced."""
    return tuple([
        (
            values_of(part),
            tuple(map(id, vars(part.__class__).values())),
            id(getattr(sys.modules.get(part.__module__), "bbox_iou", None)),
        )
        for _, part in _parts(criterion)
    ])  # fmt: skip


def attached(criterion: Any) -> str | None:
    """What a user has attached that the fused loss would skip, or None."""
    for name, part in _parts(criterion):
        if isinstance(part, nn.Module) and (found := attachment(part)):
            return f"its {name} has {found}"
        for key, value in attributes(part).items():
            if callable(value) and hasattr(part.__class__, key):
                return f"its {name} has a replaced {key}"
            if getattr(value, "requires_grad", False):
                return f"its {name} learns its {key}"
    return None


def replica_of(criterion: Any, device: torch.device) -> Any:
    """A stock copy on `device`, which can be run without the criterion noticing."""

    def copied(name: str, value: Any) -> Any:
        if is_branch_loss(value):
            return replica_of(value, device)
        if isinstance(value, nn.Module):
            return replicate(value, device=device)
        if isinstance(value, Tensor):
            return value.detach().to(device, copy=True)
        if name == "_modules":
            return {key: copied(key, child) for key, child in value.items()}
        if name == "hyp" or isinstance(value, list | dict | set):
            return copy.copy(value)
        return device if name == "device" else value

    replica = copy.copy(criterion)
    swap_out(replica)
    vars(replica).update({name: copied(name, value) for name, value in vars(replica).items()})
    return replica
