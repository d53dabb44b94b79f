"""The loss of upright boxes and classes. Every other family is a subclass, which adds a term or changes the boxes."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from yolo11_fast.integration.criterion.assigner import number, read_assigner
from yolo11_fast.integration.criterion.capture import Batch
from yolo11_fast.integration.criterion.parts import Facts, has_plain_bins, require, require_bare, values_of
from yolo11_fast.integration.modules.logits import ByLevel
from yolo11_fast.integration.plan import Plan
from yolo11_fast.ops.detection_loss import packed_detection_loss
from yolo11_fast.ops.levels import HeadLogits
from yolo11_fast.ops.loss_checks import check_amount, per_class
from yolo11_fast.reference.detection_loss.arguments import AssignerSettings, DetectionLoss, Labels, LossSettings


class Outputs(NamedTuple):
    """What a head gave, whatever structure it came in."""

    branches: list[HeadLogits]  # The main one, and perhaps an auxiliary one.
    extras: list[Any]  # One for each of the family's `output_names`: a list of levels, or one tensor.


class Part(NamedTuple):
    """An object within a criterion whose code the fused loss stands in for too."""

    role: str
    honoured: tuple[str, ...]  # Its attributes that the fused loss reads.
    facts: tuple[str, ...] = ()  # Those of the family's `variants` that this code decides.


class Detection:
    """A criterion's settings at one moment. Making one raises `Declined` for any that the op does not have."""

    op: ClassVar[str] = "detection_loss"
    stock_name: ClassVar[str] = "v8DetectionLoss"
    output_names: ClassVar[tuple[str, ...]] = ()  # What it takes from the head besides box and class logits.
    rotated: ClassVar[bool] = False
    parts: ClassVar[Mapping[str, Part]] = {
        "bbox_loss": Part("a box loss", ("dfl_loss", "floor"), ("l1", "rotated", "turned_distances")),
        "bbox_loss.dfl_loss": Part("a loss of bins", ("reg_max",)),
    }
    # The criterion's attributes that are read here, or that cannot change the result. Any other is a switch.
    honoured: ClassVar[tuple[str, ...]] = (
        *("assigner", "bbox_loss", "bce", "class_weights", "device", "loss_names", "nc", "no", "proj", "reg_max"),
        *("stride", "use_dfl", "hyp", "hyp.box", "hyp.cls", "hyp.dfl", "assigner_aux", "aux_loss_ratio"),
        "fpn_strides",  # A fork gives these only to an assigner of its own.
    )
    # The ways in which releases differ, the newest first. A probe finds which one some code has, for its table.
    variants: ClassVar[Mapping[str, tuple[Any, ...]]] = {"l1": (True, False), "rotated": (False,)}
    # Changes to the criterion under which a probe runs it.
    probe_settings: ClassVar[Sequence[Mapping[str, Any]]] = ({},)

    @staticmethod
    def matches(criterion: Any) -> bool:
        return True

    def __init__(self, criterion: Any, facts: Facts, plan: Plan) -> None:
        reads = facts["reads"]
        # A filler for each entry of the batch that has a row for each label.
        self.padding: dict[str, float] = {"batch_idx": -1, "cls": 0, "bboxes": 0}
        self.strides, self.classes, self.reg_max = values_of(criterion, "stride"), criterion.nc, criterion.reg_max
        self.summed, self.term_count = facts["summed"], facts["terms"]
        self.names = tuple(criterion.loss_names) if "loss_names" in reads else None
        self._check_bins(criterion)
        require(facts["rotated"] == self.rotated, "its box loss is for another kind of box")
        has_third_term = self.reg_max > 1 or facts["l1"]
        gains = gain(criterion, "box"), gain(criterion, "cls"), gain(criterion, "dfl") * has_third_term
        self.settings, self.widens_targets = self._read_assigner(criterion, "assigner", plan, gains)
        self.auxiliary = None
        if "assigner_aux" in reads and hasattr(criterion, "assigner_aux"):
            require(facts.get("guided") is not None, "it has not been tested with an auxiliary branch")
            settings = self._read_assigner(criterion, "assigner_aux", plan, gains)[0]
            self.auxiliary = settings, amount("aux_loss_ratio", criterion.aux_loss_ratio), facts["guided"]
        bce = plain_cross_entropy(criterion, "bce", "none")
        given = {"class_weights": criterion.class_weights if "class_weights" in reads else None}
        self.class_weights, self.weight, self.pos_weight = (
            self._per_class(name, weights)
            for name, weights in (given | {"bce.weight": bce.weight, "bce.pos_weight": bce.pos_weight}).items()
        )

    def _check_bins(self, criterion: Any) -> None:
        bins, has_bins = criterion.bbox_loss.dfl_loss, self.reg_max > 1
        is_even = bool(criterion.use_dfl) == bool(bins) == has_bins and (not bins or bins.reg_max == self.reg_max)
        require(
            is_even and criterion.no == self.classes + 4 * self.reg_max, "its parts count bins or classes differently"
        )
        require(not has_bins or has_plain_bins(criterion), "its proj is not a fixed 0, 1, 2, …")

    def _read_assigner(self, criterion: Any, name: str, plan: Plan, gains: tuple) -> tuple[LossSettings, bool]:
        require_bare(name, assigner := getattr(criterion, name))
        settings, facts = read_assigner(plan, assigner)
        require(facts["rotated"] == self.rotated, f"its {name} is for another kind of box")
        require(assigner.num_classes == self.classes, f"its {name} has another number of classes")
        require(settings.eps == AssignerSettings().eps, f"its {name} has an eps of its own")
        return LossSettings(*settings[:5], *gains), facts["widens_targets"]

    def _per_class(self, name: str, weights: Any) -> Tensor | None:
        if weights is not None:
            require(isinstance(weights, Tensor) and not weights.requires_grad, f"its {name} is not a fixed tensor")
            is_by_class = weights.numel() == 1 or weights.numel() == self.classes == weights.shape[-1]
            require(is_by_class and weights.ndim <= 3, f"its {name} is not one number for each class")
        return weights

    def key(self) -> Hashable:
        """Equal for settings under which one graph serves. A graph reads a tensor's values afresh."""

        def described(value: Any) -> Hashable:
            if isinstance(value, Tensor):
                return value.data_ptr(), value.dtype, value.shape, value.stride()
            return tuple(value.items()) if isinstance(value, dict) else value

        return self.op, *map(described, vars(self).values())

    def entries(self, batch: Batch) -> Batch:
        """Those that the loss reads."""
        return {name: batch[name] for name in self.padding if name in batch}

    def read_outputs(self, preds: Any, by_name: bool) -> Outputs:
        """Raises LookupError, TypeError or ValueError for any but the structures that stock's heads give."""
        if isinstance(preds, ByLevel):
            branches = [HeadLogits.by_level(*logits) for logits in preds.branches]
            extras = [preds.extras[name] for name in self.output_names]
        elif by_name:
            branches, extras = [HeadLogits.of(preds)], [preds[name] for name in self.output_names]
        else:  # In validation, the decoded predictions come first.
            if self.output_names:
                maps, *extras = preds if isinstance(preds[0], list) else preds[1]
            else:
                maps, extras = preds[1] if isinstance(preds, tuple) else preds, []
            count = len(self.strides)
            branches = [
                HeadLogits.joined_channels(maps[at : at + count], self.reg_max) for at in range(0, len(maps), count)
            ]
        if not 1 <= len(branches) <= 1 + bool(self.auxiliary) or len(extras) != len(self.output_names):
            raise ValueError("expected as many outputs as the criterion has terms for")
        with torch.no_grad():
            channels = [levels[0].shape[1] for levels in branches[0].levels()]
        if channels != [4 * self.reg_max, self.classes]:
            raise ValueError(f"expected {4 * self.reg_max} box and {self.classes} class channels, got {channels}")
        return Outputs(branches, extras)

    def loss(self, outputs: Outputs, batch: Batch) -> DetectionLoss:
        """`batch` is on the device of `outputs`."""
        like = outputs.branches[0].tensors[0].new_empty(0, self.classes)
        class_weights, weight = (per_class("class weights", one, [like]) for one in (self.class_weights, self.weight))
        if weight is not None:
            class_weights = weight if class_weights is None else class_weights * weight
        return self.run_op(outputs, Labels.of(batch), batch, class_weights=class_weights, pos_weight=self.pos_weight)

    def run_op(self, outputs: Outputs, labels: Labels, batch: Batch, **weights: Any) -> DetectionLoss:
        main, *others = outputs.branches
        loss = packed_detection_loss(main, self.strides, labels, self.settings, **weights)
        if not (others and self.auxiliary):
            return loss
        settings, ratio, guided = self.auxiliary
        guide = main if guided else None
        more = packed_detection_loss(others[0], self.strides, labels, settings, **weights, assign_from=guide)
        return loss._replace(terms=loss.terms.add(more.terms, alpha=ratio))

    def items(self, terms: Tensor) -> Any:
        """The terms as the trainer shows them."""
        return terms.detach() if self.names is None else dict(zip(self.names, terms.detach(), strict=False))

    def result(self, loss: DetectionLoss, images: int) -> tuple[Tensor, Any]:
        """What the criterion returns. Some releases have a last term that is always zero, or lack our last."""
        terms = loss.terms
        if (missing := self.term_count - len(terms)) != 0:
            # The flag is zero unless the terms are NaN anyway, and reading it saves the launch that would fill a zero.
            zero = loss.label_errors.view(torch.float32)
            terms = torch.cat((terms, zero.expand(missing))) if missing > 0 else terms[:missing]
        return (terms.sum() if self.summed else terms) * images, self.items(terms)

    @classmethod
    def sample_extras(cls, criterion: Any, levels: Sequence[Tensor]) -> list[Any]:
        """For a probe: the outputs named in `output_names`, given the box logits."""
        return []

    @classmethod
    def sample_batch(cls, criterion: Any, labels: Batch, images: int, like: Batch) -> Batch:
        """All that the loss reads, from `sample_labels`. Sizes follow the real batch `like`, which a probe lacks."""
        return labels | {"bboxes": labels["bboxes"][:, : 4 + cls.rotated].contiguous()}


def amount(name: str, value: Any) -> float:
    try:
        check_amount(name, value := number(value))
    except ValueError:
        require(False, f"its {name} is not a plain number of zero or more")
    return value


def gain(criterion: Any, name: str) -> float:
    return amount(f"gain {name}", getattr(criterion.hyp, name))


def plain_cross_entropy(criterion: Any, name: str, reduction: str) -> Any:
    require_bare(name, bce := getattr(criterion, name))
    require(type(bce) is nn.BCEWithLogitsLoss, f"its {name} is a {type(bce).__name__}, which has no fused form")
    require(bce.reduction == reduction, f"its {name} has the reduction {bce.reduction!r}")
    return bce
