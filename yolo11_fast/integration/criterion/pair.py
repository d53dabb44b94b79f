"""The swap of a criterion that holds a loss for each branch, as an end-to-end head's does."""

from typing import Any

import torch

from yolo11_fast.guard.verdict import Kind
from yolo11_fast.integration.criterion.branch import DECODE_PART, LOSS_PART, BranchSwap, Standing
from yolo11_fast.integration.criterion.check import CPU, probe_batch, probe_logits
from yolo11_fast.integration.criterion.parts import branch_losses, fingerprint, replica_of, values_of
from yolo11_fast.integration.criterion.side_by_side import disagreement
from yolo11_fast.integration.modules.logits import concatenated
from yolo11_fast.integration.notes import note, notes_of
from yolo11_fast.integration.swap import StockClass, Swap, runs_as_stock, swap_in
from yolo11_fast.ops.dispatch import is_capturing

WEIGHTS = ("o2m", "o2o")


class PairSwap(Swap, StockClass):
    @staticmethod
    def install(criterion: Any) -> None:
        weighted = all(hasattr(criterion, name) for name in (*WEIGHTS, "update"))
        swap_in(criterion, WeightedPairSwap if weighted else PairSwap)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = super().__call__(*args, **kwargs)
        if not torch.compiler.is_compiling():
            self.gather_notes()
        return result

    def gather_notes(self) -> None:
        for part in (LOSS_PART, DECODE_PART):
            if verdicts := [notes_of(loss)[part] for loss in branch_losses(self).values() if part in notes_of(loss)]:
                note(self, part, min(verdicts, key=lambda verdict: (bool(verdict), verdict.kind is Kind.UNCHECKED)))


class WeightedPairSwap(PairSwap):
    """Its branch weights change with the epoch, so a graph reads them from tensors."""

    _fast_unwatched = WEIGHTS
    _fast_local_weights: tuple[list[float], dict[str, torch.Tensor]] | None = None  # As last sent, and where to.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or runs_as_stock() or not (tensors := self.send_weights()):
            return super().__call__(*args, **kwargs)
        numbers = {name: getattr(self, name) for name in WEIGHTS}
        self.__dict__.update(tensors)
        try:
            return super().__call__(*args, **kwargs)
        finally:
            self.__dict__.update(numbers)

    def update(self, *args: Any, **kwargs: Any) -> Any:
        result = super().update(*args, **kwargs)
        self.send_weights()
        return result

    def send_weights(self) -> dict[str, torch.Tensor]:
        """The weights on the device, brought up to date. Empty unless a probe has shown that they may be tensors."""
        numbers = [getattr(self, name) for name in WEIGHTS]
        if not self.__dict__.get("_fast_plain") or not all(isinstance(number, int | float) for number in numbers):
            return {}
        device = torch.device(next(iter(branch_losses(self).values())).device)
        sent, tensors = self._fast_local_weights or (None, None)
        if tensors is None:
            with torch.inference_mode(False):
                tensors = {name: torch.empty((), dtype=torch.float32, device=device) for name in WEIGHTS}
        if sent is None or (sent != numbers and not is_capturing(device)):
            for tensor, number in zip(tensors.values(), numbers, strict=True):
                tensor.fill_(number)
            self._fast_local_weights = numbers, tensors
        return tensors


def plain_sum_fault(criterion: Any) -> str | None:
    """What goes wrong when the code around the branches' losses gets logits by level and weights as tensors."""
    stock, fused, logits = replica_of(criterion, CPU), replica_of(criterion, CPU), {}
    for seed, (name, original) in enumerate(branch_losses(criterion).items()):
        branch, form = branch_losses(fused)[name], original._fast_form
        BranchSwap.install(branch, decode=False, loss=True)
        known = Standing(probed=fingerprint(branch), checked={(CPU, torch.float32)})
        vars(branch).update(_fast_form=form, _fast_loss=known)
        logits[name] = probe_logits(branch, form, seed)
        if max(form.branch_counts) > 1:
            logits[name] += probe_logits(branch, form, seed + 1)
    if not isinstance(fused, BranchSwap):
        PairSwap.install(fused)
        vars(fused)["_fast_plain"] = True
    batch, before = probe_batch(branch.nc), values_of(stock)

    def call(replica: Any, logits: dict[str, Any]) -> Any:
        return replica(logits.get("", logits), batch)

    return disagreement(
        lambda logits: call(stock, {name: concatenated(preds) for name, preds in logits.items()}),
        lambda logits: call(fused, logits),
        logits,
    ) or (None if values_of(stock) == before else "its state")
