"""The loss of a pose head."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from yolo11_fast.integration.criterion.capture import Batch
from yolo11_fast.integration.criterion.families.detection import Detection, Outputs, Part, gain, plain_cross_entropy
from yolo11_fast.integration.criterion.parts import Facts, require
from yolo11_fast.integration.criterion.samples import noise
from yolo11_fast.integration.plan import Plan
from yolo11_fast.ops.keypoint_loss import keypoint_loss
from yolo11_fast.reference.detection_loss.arguments import DetectionLoss, KeypointSettings, Labels


class Keypoints(Detection):
    op, stock_name, output_names = "keypoint_loss", "v8PoseLoss", ("kpts",)
    parts: ClassVar[Mapping[str, Part]] = {**Detection.parts, "keypoint_loss": Part("a keypoint loss", ("sigmas",))}
    honoured = (*Detection.honoured, "keypoint_loss", "kpt_shape", "bce_pose", "hyp.pose", "hyp.kobj")

    @staticmethod
    def matches(criterion: Any) -> bool:
        return hasattr(type(criterion), "calculate_keypoints_loss")

    def __init__(self, criterion: Any, facts: Facts, plan: Plan) -> None:
        super().__init__(criterion, facts, plan)
        self.padding["keypoints"] = 0
        self.keypoint_settings = KeypointSettings(gain(criterion, "pose"), gain(criterion, "kobj"))
        bce = plain_cross_entropy(criterion, "bce_pose", "mean")
        require(bce.weight is None and bce.pos_weight is None, "its bce_pose has weights")
        self.sigmas = sigmas = criterion.keypoint_loss.sigmas
        is_fixed = isinstance(sigmas, Tensor) and not sigmas.requires_grad
        require(
            is_fixed and sigmas.shape == (criterion.kpt_shape[0],), "its sigmas are not fixed, one for each keypoint"
        )

    def run_op(self, outputs: Outputs, labels: Labels, batch: Batch, **weights: Any) -> DetectionLoss:
        (logits,), (points,) = outputs
        settings = self.settings, self.keypoint_settings
        return keypoint_loss(
            logits, points, self.strides, labels, batch["keypoints"], self.sigmas, *settings, **weights
        )

    @classmethod
    def sample_extras(cls, criterion: Any, levels: Sequence[Tensor]) -> list[Any]:
        count, values = criterion.kpt_shape
        return [[noise(len(level), count * values, *level.shape[2:], seed=3) for level in levels]]

    @classmethod
    def sample_batch(cls, criterion: Any, labels: Batch, images: int, like: Batch) -> Batch:
        count, values = criterion.kpt_shape
        boxes, keypoints = labels["bboxes"][:, None], noise(len(labels["cls"]), count, 3)
        keypoints[..., :2] = boxes[..., :2] + boxes[..., 2:4] * keypoints[..., :2] / 8
        keypoints[..., 2] = (keypoints[..., 2] + 1).round().clamp(0, 2)
        return super().sample_batch(criterion, labels, images, like) | {"keypoints": keypoints[..., :values].clone()}
