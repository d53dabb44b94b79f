"""The loss of a head for rotated boxes."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from yolo11_fast.integration.criterion.assigner import number
from yolo11_fast.integration.criterion.capture import Batch
from yolo11_fast.integration.criterion.families.detection import Detection, Outputs, amount, gain
from yolo11_fast.integration.criterion.parts import Facts, require
from yolo11_fast.integration.criterion.samples import noise
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import stock_class
from yolo11_fast.ops.oriented_loss import oriented_loss
from yolo11_fast.reference.detection_loss.arguments import DetectionLoss, Labels, OrientedSettings


class Oriented(Detection):
    op, stock_name, output_names, rotated = "oriented_loss", "v8OBBLoss", ("angle",), True
    honoured = (*Detection.honoured, "hyp.angle")
    variants: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **Detection.variants,
        "rotated": (True,),
        "turned_distances": (True, False),
        "sized_by_batch": (False, True),
        "widens_first": (False, True),
        "crossed_sizes": (False, True),
    }

    @staticmethod
    def matches(criterion: Any) -> bool:
        """Its decode takes the angles too."""
        code = getattr(stock_class(criterion).bbox_decode, "__code__", None)  # type: ignore[attr-defined]
        return code is not None and code.co_argcount == 4

    def __init__(self, criterion: Any, facts: Facts, plan: Plan) -> None:
        super().__init__(criterion, facts, plan)
        if facts["widens_first"]:
            narrow = self.settings.for_assigner(self.strides).widening()[0]
            require(narrow == self.strides[0], "its assigner has strides of its own")
        self.sized_by_batch = facts["sized_by_batch"]
        self.oriented_settings = OrientedSettings(
            angle_gain=gain(criterion, "angle") if self.term_count == 4 else 0,
            variance_floor=amount("floor", criterion.bbox_loss.floor) if "floor" in facts["reads"] else 0,
            crossed_sizes=facts["crossed_sizes"],
            turned_distances=facts["turned_distances"],
            widens_targets=self.widens_targets or facts["widens_first"],
        )

    def entries(self, batch: Batch) -> Batch:
        if self.sized_by_batch and "resized_shape" in batch:
            return super().entries(batch) | {"resized_shape": [tuple(map(number, batch["resized_shape"][0]))]}
        return super().entries(batch)

    def run_op(self, outputs: Outputs, labels: Labels, batch: Batch, **weights: Any) -> DetectionLoss:
        (logits,), (angles,) = outputs
        own = self.oriented_settings._replace(
            from_logits=not isinstance(angles, Tensor),  # The head turns them into radians as it joins the levels.
            image_size=batch["resized_shape"][0] if self.sized_by_batch else None,
        )
        return oriented_loss(logits, angles, self.strides, labels, self.settings, own, **weights)

    @classmethod
    def sample_extras(cls, criterion: Any, levels: Sequence[Tensor]) -> list[Any]:
        return [[noise(len(level), 1, *level.shape[2:], seed=3) for level in levels]]

    @classmethod
    def sample_batch(cls, criterion: Any, labels: Batch, images: int, like: Batch) -> Batch:
        sizes = {"resized_shape": like.get("resized_shape", [(180, 240)])}  # Not the size of a probe's images.
        return super().sample_batch(criterion, labels, images, like) | sizes
