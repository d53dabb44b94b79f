"""The loss of `Detect`, for all its branches."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from yolo11_fast.ops.detection_loss import packed_detection_loss
from yolo11_fast.ops.label_flag import LabelFlag
from yolo11_fast.ops.levels import HeadLogits
from yolo11_fast.reference.detection_loss.arguments import Labels, LossSettings
from yolo11_fast.reference.head import Logits


class Branch(NamedTuple):
    settings: LossSettings
    weight: float = 1.0


BRANCHES = {
    "one2many": Branch(LossSettings()),
    "one2one": Branch(LossSettings(top_k=7, second_top_k=1)),
    "auxiliary": Branch(LossSettings(top_k=13), weight=0.25),
}


class DetectLoss:
    """Calls the fused loss once for each branch of a head. `branches` replaces the defaults of the same name."""

    def __init__(
        self,
        strides: Sequence[float],
        branches: Mapping[str, Branch] | None = None,
        class_weights: Tensor | None = None,
    ) -> None:
        self.strides, self.branches, self.class_weights = (
            tuple(strides),
            {**BRANCHES, **(branches or {})},
            class_weights,
        )
        self._flag: LabelFlag | None = None

    def __call__(self, outputs: Mapping[str, Any], labels: Labels) -> Tensor:
        """The weighted sum of the branches' box, class and DFL terms, (3,).

        `outputs` is what `Detect` returns in training or, with nothing concatenated, what `Detect.logits` does.
        A bad label makes the terms NaN, and raises in a later call.
        """
        outputs = {"one2many": outputs} if "boxes" in outputs else outputs
        if not outputs or outputs.keys() - self.branches.keys():
            raise ValueError(f"outputs: expected branches among {list(self.branches)}, got {list(outputs)}")
        terms = []
        for name, output in outputs.items():
            settings, weight = self.branches[name]
            logits = HeadLogits.by_level(*output) if isinstance(output, Logits) else HeadLogits.of(output)
            loss = packed_detection_loss(logits, self.strides, labels, settings, self.class_weights)
            terms.append(loss.terms if weight == 1 else loss.terms * weight)
        self._flag = LabelFlag.noting(self._flag, loss.label_errors)
        self._flag.poll()
        return sum(terms[1:], terms[0])

    def check_labels(self) -> None:
        """Wait for the device, and raise if any label so far was bad."""
        if self._flag is not None:
            self._flag.check()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_flag": None}  # A CUDA event can be neither copied nor saved.
