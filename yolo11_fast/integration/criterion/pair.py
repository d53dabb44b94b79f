"""The swap of a criterion that holds a loss for each branch, as an end-to-end head's does."""

from typing import Any

import torch

from yolo11_fast.integration.criterion.branch import DECODE_PART, LOSS_PART
from yolo11_fast.integration.criterion.parts import branch_losses
from yolo11_fast.integration.modules.base import StockModule
from yolo11_fast.integration.notes import note, notes_of
from yolo11_fast.integration.swap import Swap, runs_as_stock, swap_in
from yolo11_fast.ops.label_flag import is_capturing

WEIGHTS = ("o2m", "o2o")


class PairSwap(Swap, StockModule):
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
            reasons = [notes_of(loss).get(part) for loss in branch_losses(self).values()]
            note(self, part, next(filter(None, reasons), None))


class WeightedPairSwap(PairSwap):
    """Its branch weights change with the epoch, so a graph reads them from the tensors in `_fast_local`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or runs_as_stock() or not (tensors := self.send_weights()):
            return super().__call__(*args, **kwargs)
        numbers = {name: getattr(self, name) for name in WEIGHTS}
        vars(self).update(tensors)
        try:
            return super().__call__(*args, **kwargs)
        finally:
            vars(self).update(numbers)

    def update(self, *args: Any, **kwargs: Any) -> Any:
        result = super().update(*args, **kwargs)
        self.send_weights()
        return result

    def send_weights(self) -> dict[str, torch.Tensor]:
        """The weights on the device, brought up to date. Empty unless a probe has shown that they may be tensors."""
        numbers = [getattr(self, name) for name in WEIGHTS]
        if not vars(self).get("_fast_plain") or not all(isinstance(number, int | float) for number in numbers):
            return {}
        device = torch.device(next(iter(branch_losses(self).values())).device)
        sent, tensors = vars(self).get("_fast_local", (None, None))
        if tensors is None:
            with torch.inference_mode(False):
                tensors = {name: torch.empty((), dtype=torch.float32, device=device) for name in WEIGHTS}
        if sent is None or (sent != numbers and not is_capturing(device)):
            for tensor, number in zip(tensors.values(), numbers, strict=True):
                tensor.fill_(number)
            vars(self)["_fast_local"] = numbers, tensors
        return tensors
