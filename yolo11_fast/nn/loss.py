"""The loss of `Detect`, for all its branches, and the assigner for a loss of one's own."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from yolo11_fast.ops.detection_loss import packed_detection_loss
from yolo11_fast.ops.label_flag import LabelFlag
from yolo11_fast.ops.levels import HeadLogits
from yolo11_fast.ops.task_aligned_assign import checked_task_aligned_assign
from yolo11_fast.reference.detection_loss.arguments import AssignerSettings, Assignment, Labels, LossSettings
from yolo11_fast.reference.head import Logits
from yolo11_fast.reference.task_aligned_assign import YOLO11_ASSIGNER, Overlap


class Branch(NamedTuple):
    settings: LossSettings
    weight: float = 1.0
    # The branch whose predictions decide this one's targets. None is "one2many" for "auxiliary", and otherwise itself.
    assigned_by: str | None = None


BRANCHES = {
    "one2many": Branch(LossSettings()),
    "one2one": Branch(LossSettings(top_k=7, second_top_k=1)),
    "auxiliary": Branch(LossSettings(top_k=13), weight=0.25),
}


class _WatchesLabels:
    """Raises for a bad label in a later call, without ever waiting for the device."""

    _flag: LabelFlag | None = None

    def _note(self, label_errors: Tensor) -> None:
        self._flag = LabelFlag.noting(self._flag, label_errors)
        self._flag.poll()

    def check_labels(self) -> None:
        """Wait for the device, and raise if any label so far was bad."""
        if self._flag is not None:
            self._flag.check()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_flag": None}  # A CUDA event can be neither copied nor saved.


class DetectLoss(_WatchesLabels):
    """Calls the fused loss once for each branch of a head. `branches` replaces the defaults of the same name."""

    pos_weight: Tensor | None = None  # For one that was saved without it.

    def __init__(
        self,
        strides: Sequence[float],
        branches: Mapping[str, Branch] | None = None,
        class_weights: Tensor | None = None,
        pos_weight: Tensor | None = None,
    ) -> None:
        self.strides, self.branches = tuple(strides), {**BRANCHES, **(branches or {})}
        self.class_weights, self.pos_weight = class_weights, pos_weight

    def __call__(self, outputs: Mapping[str, Any], labels: Labels) -> Tensor:
        """The weighted sum of the branches' box, class and DFL terms, (3,).

        `outputs` is what `Detect` returns in training or, with nothing concatenated, what `Detect.logits` does.
        A bad label makes the terms NaN, and raises in a later call.
        """
        outputs = {"one2many": outputs} if "boxes" in outputs else outputs
        if not outputs or outputs.keys() - self.branches.keys():
            raise ValueError(f"outputs: expected branches among {list(self.branches)}, got {list(outputs)}")
        logits = {
            name: HeadLogits.by_level(*output) if isinstance(output, Logits) else HeadLogits.of(output)
            for name, output in outputs.items()
        }
        terms = []
        for name in logits:
            settings, weight, guide = self.branches[name]
            guide = guide or ("one2many" if name == "auxiliary" else name)
            if guide not in logits:
                raise ValueError(f"outputs: expected the branch {guide!r}, which assigns {name!r}, got {list(logits)}")
            loss = packed_detection_loss(
                *(logits[name], self.strides, labels, settings, self.class_weights),
                pos_weight=self.pos_weight,
                assign_from=None if guide == name else logits[guide],
            )
            terms.append(loss.terms if weight == 1 else loss.terms * weight)
        self._note(loss.label_errors)
        return sum(terms[1:], terms[0])


class TaskAlignedAssigner(_WatchesLabels):
    """`ops.task_aligned_assign` with fixed settings. A bad label makes the scores NaN, and raises in a later call."""

    overlap: Overlap | None = None  # For one that was saved without it.

    def __init__(self, settings: AssignerSettings = YOLO11_ASSIGNER, overlap: Overlap | None = None) -> None:
        self.settings, self.overlap = settings, overlap

    def __call__(
        self,
        pd_scores: Tensor,
        pd_bboxes: Tensor,
        anc_points: Tensor,
        gt_labels: Tensor,
        gt_bboxes: Tensor,
        mask_gt: Tensor,
    ) -> Assignment:
        arguments = pd_scores, pd_bboxes, anc_points, gt_labels, gt_bboxes, mask_gt
        assignment, label_errors = checked_task_aligned_assign(*arguments, self.settings, overlap=self.overlap)
        self._note(label_errors)
        return assignment
