"""The swap of an end-to-end head's pair of losses, whose weights change with the epoch."""

from typing import Any

import torch

from yolo11_fast.integration.criterion.callers import WEIGHTS
from yolo11_fast.integration.swap import StockClass, Swap, swapped_out
from yolo11_fast.ops import dispatch


class WeightedPairSwap(Swap, StockClass):
    """A graph reads the weights from tensors, so that it need not be captured again."""

    _fast_unwatched = WEIGHTS
    _fast_local_weights: tuple[list[float], dict[str, torch.Tensor]] | None = None  # As last sent, and where to.

    @staticmethod
    def matches(criterion: Any) -> bool:
        return all(hasattr(criterion, name) for name in WEIGHTS)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not dispatch.is_on(dispatch.Mode.GRAPHED):
            return super().__call__(*args, **kwargs)
        if not self._fast_local_weights:  # Nobody sends them, so the graph must watch the numbers.
            with swapped_out(self):
                return self(*args, **kwargs)
        numbers = {name: getattr(self, name) for name in WEIGHTS}
        self.__dict__.update(self._fast_local_weights[1])
        try:
            return super().__call__(*args, **kwargs)
        finally:
            self.__dict__.update(numbers)

    def send_weights(self, device: torch.device) -> tuple[int, ...]:
        """Bring the tensors up to date, for a call that is known code. Returns their addresses."""
        numbers = [getattr(self, name) for name in WEIGHTS]
        sent, tensors = self._fast_local_weights or (None, None)
        if tensors is None:
            with torch.inference_mode(False):
                tensors = {name: torch.empty((), dtype=torch.float32, device=device) for name in WEIGHTS}
        if sent != numbers:
            for tensor, number in zip(tensors.values(), numbers, strict=True):
                tensor.fill_(number)
            self._fast_local_weights = numbers, tensors
        return tuple(tensor.data_ptr() for tensor in tensors.values())

    def forget_weights(self) -> None:
        """Code that is not known gets the plain numbers."""
        self._fast_local_weights = None
