"""The code between a call of a criterion and its branches' losses, and the loss of a classifier.

None of it is replaced. But it sees whatever form the logits have, and a graph would replay it, so both need it known.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from yolo11_fast.guard import compare
from yolo11_fast.guard.recognise import Role
from yolo11_fast.guard.verdict import Verdict, agrees, differs
from yolo11_fast.integration import compat
from yolo11_fast.integration.criterion.examples import stock_criterion
from yolo11_fast.integration.criterion.known import LOSS, branch_examples, whole_method
from yolo11_fast.integration.criterion.parts import TABLE, branch_losses, read_code
from yolo11_fast.integration.criterion.samples import noise
from yolo11_fast.integration.swap import derived_class

BRANCHES, WEIGHTS = ("one2many", "one2one"), ("o2m", "o2o")


def _probe_handing_on(criterion: Any) -> Verdict:
    """Each branch's loss must get that branch's logits, and nothing may look into them."""
    received = []

    def record(self: Any, preds: Any, batch: Any) -> Any:
        received.append(preds)
        return torch.ones(3), torch.ones(0)

    def recording(branch: Any) -> Any:
        clone: Any = object.__new__(
            derived_class("Recording", (branch.__class__,), {whole_method(branch): record}, record)
        )
        vars(clone).update(vars(branch))
        return clone

    branches = {name: recording(branch) for name, branch in branch_losses(criterion).items()}
    logits = {name: object() for name in branches}
    replica = branches.get("") or object.__new__(criterion.__class__)
    vars(replica).update(vars(criterion) | branches)
    replica(logits.get("", logits), {})
    if received != list(logits.values()):
        return differs("it does not hand each branch its logits")
    return agrees(switches=read_code(ENTRY if "" in branches else PAIR, criterion, BRANCHES + WEIGHTS)["switches"])


def _entries(networks: Sequence[nn.Module]) -> Iterator[Any]:
    return (criterion for criterion in branch_examples(networks) if whole_method(criterion) == LOSS)


def _pairs(networks: Sequence[nn.Module]) -> Iterator[Any]:
    for name in ("E2EDetectLoss", "E2ELoss"):
        with suppress(AttributeError):
            yield stock_criterion(name)


def _probe_classification(criterion: Any) -> Verdict:
    logits, classes = noise(5, 3), torch.tensor([0, 2, 1, 1, 0])
    loss, expected = criterion(logits, {"cls": classes})[0], functional.cross_entropy(logits, classes)
    switches = read_code(CLASSIFICATION, criterion, ())["switches"]
    return compare.close({"loss": expected}, {"loss": loss}, compare.SAME_FORMULA) and agrees(switches=switches)


def _classifications(networks: Sequence[nn.Module]) -> list[Any]:
    return [compat.find("utils.loss:v8ClassificationLoss")()]


# There is no fused form of these to compare a sample with, so a user cannot vouch for them.
ENTRY = Role("a loss's call", None, TABLE, ("__call__", "parse_output"), _probe_handing_on, _entries, honours=(LOSS,))
PAIR = Role("a pair of losses", None, TABLE, ("__call__",), _probe_handing_on, _pairs)
CLASSIFICATION = Role("a classification loss", None, TABLE, ("__call__",), _probe_classification, _classifications)
