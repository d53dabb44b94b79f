"""The code between a call of a criterion and the methods that ours replace. It sees whatever form the logits have."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from yolo11_fast.guard.recognise import Role
from yolo11_fast.guard.verdict import AGREES, Verdict, differs
from yolo11_fast.integration import compat
from yolo11_fast.integration.criterion.baseline import bare_model
from yolo11_fast.integration.criterion.forms import LOSS, TERMS
from yolo11_fast.integration.criterion.parts import branch_losses
from yolo11_fast.integration.swap import derived_class

TABLE = Path(__file__).with_name("known.json")


def _probe(criterion: Any) -> Verdict:
    """Each branch's loss must get that branch's logits, and nothing may look into them."""
    received = []

    def record(self: Any, preds: Any, batch: Any) -> Any:
        received.append(preds)
        return torch.ones(3), torch.ones(0)

    def recording(branch: Any) -> Any:
        kind = branch.__class__
        clone: Any = object.__new__(
            derived_class("Recording", (kind,), {LOSS if hasattr(kind, TERMS) else "__call__": record}, record)
        )
        vars(clone).update(vars(branch))
        return clone

    branches = {name: recording(branch) for name, branch in branch_losses(criterion).items()}
    logits = {name: object() for name in branches}
    replica = branches.get("") or object.__new__(criterion.__class__)
    vars(replica).update(vars(criterion) | branches)
    replica(logits.get("", logits), {})
    return AGREES if received == list(logits.values()) else differs("it does not hand each branch its logits")


def _examples(networks: Sequence[nn.Module]) -> Iterator[Any]:
    for name in ("v8DetectionLoss", "E2EDetectLoss", "E2ELoss"):
        with suppress(AttributeError):
            criterion = compat.find(f"utils.loss:{name}")(bare_model((8, 16), 3))
            if hasattr(criterion, TERMS) or "" not in branch_losses(criterion):  # Else ours replaces `__call__` itself.
                yield criterion


LOGITS_ENTRY = Role("a criterion's call", None, TABLE, ("__call__", "parse_output"), _probe, _examples, honours=(LOSS,))
