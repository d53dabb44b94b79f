"""Losses for the progress bar that the host does not wait for."""

import time
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, distributed
from torch.utils._pytree import tree_map_only

REFRESH_SECONDS = 0.1  # As often as the bar is drawn.


def feeds_a_bar(losses: Any) -> bool:
    """Newer releases keep a dictionary of losses, and older ones a tensor."""
    if distributed.is_available() and distributed.is_initialized() and distributed.get_rank():
        return False
    if isinstance(losses, dict):
        return bool(losses) and all(
            isinstance(loss, Tensor) and loss.is_cuda and loss.numel() == 1 for loss in losses.values()
        )
    return type(losses) is Tensor and losses.is_cuda and losses.ndim <= 1


class ShownTensor(Tensor):
    """The running means. The first iteration or `unsqueeze`, which is the bar's, gets `shown` in their place."""

    plain: Tensor
    shown: Tensor | None = None

    def __iter__(self) -> Any:
        shown, self.shown = self.shown, None
        return iter(self.plain if shown is None else shown)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.unsqueeze and (shown := args[0].shown) is not None:
            args[0].shown, args = None, (shown, *args[1:])
        args, kwargs = tree_map_only(cls, attrgetter("plain"), (args, kwargs or {}))
        return function(*args, **kwargs)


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
        self._latest: Tensor | None = None
        self._arriving: tuple[Tensor, torch.cuda.Event] | None = None
        self._asked_at = -REFRESH_SECONDS

    def follow(self, losses: Any) -> Any:
        self._steps_left -= 1
        is_tensor = isinstance(losses, Tensor)
        if self._arriving and self._arriving[1].query():
            self._latest, self._arriving = self._arriving[0], None
        if self._arriving is None and time.monotonic() - self._asked_at >= REFRESH_SECONDS:
            self._ask(losses if is_tensor else torch.stack([loss.float().reshape(()) for loss in losses.values()]))
        # The first line has nothing older to show, and the last stays on the screen: those two wait.
        shape = losses.shape if is_tensor else (len(losses),)
        if self._latest is None or self._steps_left <= 0 or self._latest.shape != shape:
            return losses
        if is_tensor:
            shown: Any = losses.as_subclass(ShownTensor)
            shown.plain, shown.shown = losses, self._latest
        else:
            shown = ShownLosses(losses)
            shown.shown = self._latest.tolist()
        return shown

    def _ask(self, values: Tensor) -> None:
        on_host = values.detach().to("cpu", non_blocking=True)  # Into pinned memory.
        arrival = torch.cuda.current_stream(values.device).record_event()
        self._arriving, self._asked_at = (on_host, arrival), time.monotonic()
