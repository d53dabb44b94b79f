"""Moments in the training loop, taken from Ultralytics' callbacks, which every release and fork has.

Overriding `run_callbacks` would add a frame, and some callbacks read the variables of their caller's caller.
"""

from typing import Any

from yolo11_fast.integration.swap import StockClass


class _Relay:
    """A callback that calls a method of ours. The lists are shared with the `YOLO` object, so it holds no trainer."""

    def __init__(self, method: str) -> None:
        self._method = method

    def __call__(self, trainer: Any) -> None:
        if isinstance(trainer, TrainingEvents):
            getattr(trainer, self._method)()


# The event, our callback, and whether it comes before the user's.
_RELAYS = (
    ("on_train_epoch_start", _Relay("_before_epoch"), False),
    ("on_train_batch_start", _Relay("_before_step"), False),
    ("on_train_batch_end", _Relay("_after_step"), True),
    ("on_train_epoch_end", _Relay("_after_epoch"), True),
)


class TrainingEvents(StockClass):
    def _before_epoch(self) -> None:
        """Comes after the user's callbacks, which may replace the model, the optimizer or the loader."""

    def _before_step(self) -> None:
        """Comes when the batch has been fetched, after the user's callbacks."""

    def _after_step(self) -> None:
        """Comes before the user's callbacks."""

    def _has_own_step_callbacks(self) -> bool:
        """Whether code of the user's runs between two steps."""
        callbacks = (*self.callbacks.get("on_train_batch_end", ()), *self.callbacks.get("on_train_batch_start", ()))
        homes = (getattr(callback, "__module__", None) or "" for callback in callbacks)
        return not all(home.startswith((__name__, "ultralytics.utils.callbacks.")) for home in homes)

    def _after_epoch(self) -> None:
        """Comes before the user's callbacks and validation."""

    def _after_training(self) -> None:
        """Comes however the run ends."""

    def setup_model(self, *args: Any, **kwargs: Any) -> Any:
        """Only a process that trains comes here. One that starts DDP's workers sends them its callbacks."""
        self._remove_relays()
        for event, relay, is_first in _RELAYS:
            callbacks = self.callbacks.setdefault(event, [])
            callbacks.insert(0 if is_first else len(callbacks), relay)
        return super().setup_model(*args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:
            self._remove_relays()
            self._after_training()

    def _remove_relays(self) -> None:
        for event, relay, _ in _RELAYS:
            if relay in self.callbacks.get(event, ()):
                self.callbacks[event].remove(relay)
