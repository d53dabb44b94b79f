"""When the training loop may run out of memory that we hold. Steady steps are spared the cost of watching for it."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from yolo11_fast.guard import memory
from yolo11_fast.integration.training.events import TrainingEvents

NEARLY_FULL, AMPLE = 0.05, 0.25  # Shares of the card that are still free.


class TrainingGivesWay(TrainingEvents):
    """Gives way between epochs, in users' callbacks, in a first or a largest step, and on a full card."""

    _gives_way = False
    _is_first_step = True
    _largest_step = (0, 0)  # Pixels and labels.
    _spare_for_validation: int | None = None  # With so many bytes, it has run without asking for ours.

    @cached_property
    def _mode(self) -> memory.CallsGiveWay:
        return memory.CallsGiveWay()

    @cached_property
    def _total_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[1]

    def _give_way(self, wanted: bool) -> None:
        wanted = wanted and self.device.type == "cuda" and bool(memory.held_bytes())
        if wanted != self._gives_way:
            self._gives_way = wanted
            self._mode.switch(wanted)

    def _give_way_in_step(self, wanted: bool) -> None:
        self._give_way(wanted and not getattr(self.args, "compile", False))  # The network would be compiled again.

    def _before_epoch(self) -> None:
        super()._before_epoch()
        self._give_way(False)  # Workers that are forked now would inherit the mode.
        self._is_first_step = True

    def _before_step(self) -> None:
        super()._before_step()
        if self.device.type != "cuda" or not memory.held_bytes():
            return self._give_way(False)
        least = NEARLY_FULL * self._total_bytes  # The first figure is quicker to get, and is never the larger.
        is_full = memory.free_bytes(self.device) < least and memory.spare_bytes(self.device) < least
        if is_full:  # Images are not worth slower steps.
            memory.give_back(memory.Use.IMAGES)
        self._give_way_in_step(is_full or self._is_first_step)
        self._is_first_step = False
        return None

    def preprocess_batch(self, *args: Any, **kwargs: Any) -> Any:
        batch = super().preprocess_batch(*args, **kwargs)
        if isinstance(batch, dict):
            pixels, labels = (_elements(batch.get(name)) for name in ("img", "cls"))
            if pixels > self._largest_step[0] or labels > self._largest_step[1]:
                self._largest_step = max(pixels, self._largest_step[0]), max(labels, self._largest_step[1])
                self._give_way_in_step(True)
        return batch

    def _after_step(self) -> None:
        super()._after_step()
        if self._has_own_step_callbacks():
            self._give_way_in_step(True)

    def _after_epoch(self) -> None:
        super()._after_epoch()
        self._give_way(True)

    def validate(self, *args: Any, **kwargs: Any) -> Any:
        if not self._gives_way:
            return super().validate(*args, **kwargs)
        held, spare = memory.held_bytes(), memory.spare_bytes(self.device)
        # Its needs vary a little with what the network has learnt, so it must also have ample room.
        enough = self._spare_for_validation
        self._give_way(enough is None or spare < max(enough, AMPLE * self._total_bytes))
        try:
            result = super().validate(*args, **kwargs)
        finally:
            self._give_way(True)
        if memory.held_bytes() >= held:
            self._spare_for_validation = min(spare, self._spare_for_validation or spare)
        return result

    def _after_training(self) -> None:
        super()._after_training()
        self._give_way(False)


def _elements(value: object) -> int:
    return value.numel() if isinstance(value, Tensor) else 0
