"""Losses for the progress bar that the host does not wait for."""

import time
from typing import Any

import torch
from torch import Tensor

REFRESH_SECONDS = 0.1  # As often as the bar is drawn.


class ShownLosses(dict[str, Tensor]):
    """The running means. The first call of `values`, which is the bar's, gets `shown` in their place."""

    shown: list[float] | None = None

    def values(self) -> Any:
        shown, self.shown = self.shown, None
        return super().values() if shown is None else shown

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class LossReader:
    """Follows the running means of one epoch, a few steps behind."""

    def __init__(self, steps: int) -> None:
        self._steps_left = steps
        self._latest: list[float] | None = None
        self._arriving: tuple[Tensor, torch.cuda.Event | None] | None = None
        self._asked_at = -REFRESH_SECONDS

    def follow(self, losses: dict[str, Tensor]) -> dict[str, Tensor]:
        self._steps_left -= 1
        if self._arriving and (self._arriving[1] is None or self._arriving[1].query()):
            self._latest, self._arriving = self._arriving[0].tolist(), None
        if self._arriving is None and time.monotonic() - self._asked_at >= REFRESH_SECONDS:
            self._ask(torch.stack([loss.detach().float().reshape(()) for loss in losses.values()]))
        # The first line has nothing older to show, and the last stays on the screen: those two wait.
        if self._latest is None or self._steps_left <= 0 or len(self._latest) != len(losses):
            return losses
        shown = ShownLosses(losses)
        shown.shown = self._latest
        return shown

    def _ask(self, values: Tensor) -> None:
        on_host = values.to("cpu", non_blocking=True)  # Into pinned memory.
        arrival = torch.cuda.current_stream(values.device).record_event() if values.is_cuda else None
        self._arriving, self._asked_at = (on_host, arrival), time.monotonic()
