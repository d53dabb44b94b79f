"""Carries the loss's label errors from the device to the host without ever waiting for the device."""

import torch
from torch import Tensor

from yolo11_fast.ops.dispatch import is_capturing
from yolo11_fast.reference.detection_loss.arguments import raise_for_labels


class LabelFlag:
    """Errors gather here until one is raised, which clears them."""

    def __init__(self, device: torch.device) -> None:
        self.device, on_gpu = device, device.type == "cuda"
        with torch.inference_mode(False):  # Training goes on to update what validation made.
            self._errors = torch.zeros((), dtype=torch.int32, device=device)
            self._copy = torch.zeros((), dtype=torch.int32, device="cpu", pin_memory=on_gpu)
        self._copied_value = self._copy.numpy()
        self._copied = torch.cuda.Event() if on_gpu else None

    @staticmethod
    def noting(flag: "LabelFlag | None", label_errors: Tensor) -> "LabelFlag":
        """`flag`, or a new one on the right device, with `label_errors` added. A CUDA graph replays the addition."""
        if flag is None or flag.device != label_errors.device:
            flag = LabelFlag(label_errors.device)
        flag._errors.bitwise_or_(label_errors)
        return flag

    def poll(self) -> None:
        """Raise if an earlier poll's copy has arrived with an error, and start the next copy."""
        if is_capturing(self.device) or not (self._copied is None or self._copied.query()):
            return
        if self._copied_value:
            self.check()
        self._copy.copy_(self._errors, non_blocking=self._copied is not None)
        if self._copied is not None:
            self._copied.record(torch.cuda.current_stream(self.device))

    def check(self) -> None:
        """Wait for the device, and raise if any label so far was bad."""
        errors = int(self._errors)
        if errors:
            self._errors.zero_()
            self._copy.zero_()
        raise_for_labels(errors)
