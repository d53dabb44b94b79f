"""Which Ultralytics is installed."""

import ultralytics
from torch.torch_version import TorchVersion

# The step graph, the loader, NMS and matching reach into the trainer, validator and predictor of this release on.
ENGINE_VERSION = "8.4.190"
ENGINE_OBSTACLE = (
    None
    if TorchVersion(ultralytics.__version__) >= ENGINE_VERSION
    else f"it needs Ultralytics {ENGINE_VERSION} or later, and this is {ultralytics.__version__}"
)
