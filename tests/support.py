"""Models, batches and arguments that the tests of the integration share."""

from pathlib import Path

import torch
import ultralytics
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel

SMALL = str(Path(__file__).with_name("small.yaml"))
OLDEST = ultralytics.__version__ == "8.3.0"


def detection_model(config=SMALL, classes=3, model_class=DetectionModel, **options):
    model = model_class(config, nc=classes, verbose=False, **options)
    model.args = get_cfg()
    return model


def random_batch(counts=(2, 3), size=(64, 64), classes=3, device="cpu", channels=3):
    """A preprocessed training batch with `counts[i]` boxes in image i."""
    boxes = sum(counts)
    batch = {
        "img": torch.rand(len(counts), channels, *size),
        "batch_idx": torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)).float(),
        "cls": torch.randint(classes, (boxes, 1)).float(),
        "bboxes": torch.cat((0.3 + 0.4 * torch.rand(boxes, 2), 0.2 + 0.4 * torch.rand(boxes, 2)), 1),
    }
    return {name: tensor.to(device) for name, tensor in batch.items()}


def train_arguments(data, folder, **overrides):
    """For the shortest `YOLO.train` that still takes steps, validates and saves."""
    usual = {"epochs": 1, "batch": 4, "nbs": 4, "imgsz": 64, "workers": 0, "plots": False, "amp": False}
    return {"data": str(data), "project": str(folder), "device": "cpu", **usual, **overrides}
