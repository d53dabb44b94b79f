"""The loss of a segmentation head."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from yolo11_fast.integration.criterion.capture import Batch
from yolo11_fast.integration.criterion.families.detection import Detection, Outputs
from yolo11_fast.integration.criterion.parts import Facts, require
from yolo11_fast.integration.criterion.samples import noise
from yolo11_fast.integration.plan import Plan
from yolo11_fast.ops.mask_loss import mask_loss
from yolo11_fast.reference.detection_loss.arguments import DetectionLoss, Labels, MaskSettings


class Masks(Detection):
    op, stock_name, output_names = "mask_loss", "v8SegmentationLoss", ("mask_coefficient", "proto")
    # The last is only for a head with a semantic output, which `read_outputs` refuses.
    honoured = (*Detection.honoured, "overlap", "bcedice_loss")
    variants: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **Detection.variants,
        "resize": ("prototypes", "masks"),
        "rounded_below": (0, 50),
        "separate_masks": (True, False),
    }
    probe_settings: ClassVar[Sequence[Mapping[str, Any]]] = ({"overlap": True}, {"overlap": False})

    @staticmethod
    def matches(criterion: Any) -> bool:
        return hasattr(type(criterion), "calculate_segmentation_loss")

    def __init__(self, criterion: Any, facts: Facts, plan: Plan) -> None:
        super().__init__(criterion, facts, plan)
        if not criterion.overlap:
            obstacle = "with overlap_mask off, this release skips masks in a batch of fewer labels than images"
            require(facts["separate_masks"], obstacle)
            self.padding["masks"] = 0
        rounds = not (facts["asks_for_device"] and torch.device(criterion.device).type == "cuda")
        overlap, rounded_below = bool(criterion.overlap), facts["rounded_below"] * rounds
        self.mask_settings = MaskSettings(self.settings.box_gain, overlap, facts["resize"], rounded_below)

    def entries(self, batch: Batch) -> Batch:
        return super().entries(batch) | {name: batch[name] for name in ("masks",) if name in batch}

    def read_outputs(self, preds: Any, by_name: bool) -> Outputs:
        outputs = super().read_outputs(preds, by_name)
        require(isinstance(outputs.extras[1], Tensor), "YOLO26's semantic term has no fused form yet")
        return outputs

    def run_op(self, outputs: Outputs, labels: Labels, batch: Batch, **weights: Any) -> DetectionLoss:
        (logits,), (coefficients, prototypes) = outputs
        settings = self.settings, self.mask_settings
        return mask_loss(logits, coefficients, prototypes, self.strides, labels, batch["masks"], *settings, **weights)

    @classmethod
    def sample_extras(cls, criterion: Any, levels: Sequence[Tensor]) -> list[Any]:
        images, _, height, width = levels[0].shape
        return [[noise(images, 3, *level.shape[2:], seed=3) for level in levels], noise(images, 3, height, width)]

    @classmethod
    def sample_batch(cls, criterion: Any, labels: Batch, images: int, like: Batch) -> Batch:
        size = like["masks"].shape[1:] if "masks" in like else (36, 48)  # Not the prototypes' size.
        count, highest = (images, 7) if criterion.overlap else (len(labels["cls"]), 1)
        masks = (highest * noise(count, *size).sigmoid()).round()
        return super().sample_batch(criterion, labels, images, like) | {"masks": masks}
