"""Networks that find something, for the tests of predictors and validators."""

from pathlib import Path

import torch
import yaml
from ultralytics.nn import tasks
from ultralytics.utils import DEFAULT_CFG_DICT

from tests.support import SMALL, randomise_norms

# The same convolutions on both sides, so that results can be compared exactly.
SAME_LAYOUT = {"channels_last": False} if "channels_last" in DEFAULT_CFG_DICT else {}
HALF = {"quantize": 16} if "quantize" in DEFAULT_CFG_DICT else {"half": True}
HEADS = {
    "detect": (tasks.DetectionModel, "Detect", ["nc"]),
    "segment": (tasks.SegmentationModel, "Segment", ["nc", 8, 16]),
    "pose": (tasks.PoseModel, "Pose", ["nc", [5, 3]]),
    "obb": (tasks.OBBModel, "OBB", ["nc", 1]),
}


def network(task="detect", **settings):
    """Its scores are spread over (0, 1), and its boxes depend on the image."""
    model_class, head, arguments = HEADS[task]
    config = yaml.safe_load(Path(SMALL).read_text()) | {"scale": "n", "kpt_shape": [5, 3], **settings}
    config["head"][-1][2:] = head, arguments
    model = model_class(config, verbose=False)
    model.kpt_shape = config["kpt_shape"]  # As a trainer sets it.
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 4 and "dfl" not in name:
                torch.nn.init.kaiming_normal_(parameter)
            elif "cv3" in name and name.endswith("2.bias"):
                parameter.fill_(-1)
    return randomise_norms(model).eval()


def device_argument(device):
    return "cpu" if device.type == "cpu" else device.index


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
