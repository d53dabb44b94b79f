"""Every name and signature of Ultralytics that we use, by feature. A release that moves one costs only that feature.

Ask a feature for its `verdict()` before importing the code that needs it. Each need is one of:

    "utils.ops:xywh2xyxy"                          The module has this name.
    "engine.trainer:BaseTrainer.step(self, ...)"   These are its parameters; `...` stands for any others.
    "engine.trainer:BaseTrainer@tloss"             The class's own code mentions this attribute.
    "utils.nms:nms | utils.ops:nms"                The first of these that holds.
"""

import importlib
import inspect
import re
from functools import reduce
from typing import Any

from yolo11_fast.guard.reads import is_library
from yolo11_fast.guard.source import nested_code
from yolo11_fast.guard.verdict import AGREES, Verdict, unsupported
from yolo11_fast.versions import TORCH_OBSTACLE

FEATURES: list["Feature"] = []
NEED = re.compile(r"(?P<module>[\w.]*):(?P<path>[\w.]+)(?:@(?P<attribute>\w+)|\((?P<parameters>.*)\))?")
_REMEDY = "Another release of Ultralytics or of yolo11_fast may bring it back."


class Feature:
    def __init__(self, *needs: str) -> None:
        self.needs = needs
        FEATURES.append(self)

    def verdict(self) -> Verdict:
        if TORCH_OBSTACLE:
            return unsupported(TORCH_OBSTACLE)
        for need in self.needs:
            if all(faults := [_fault(option) for option in need.split(" | ")]):
                return unsupported(f"in this Ultralytics, {faults[0]}", _REMEDY)
        return AGREES

    def get(self, name: str) -> Any:
        """What the first need that mentions `name` refers to."""
        need = next(need for need in self.needs if re.search(rf"[:.]{name}\b", need))
        return next(find(option) for option in need.split(" | ") if not _fault(option))


def find(need: str) -> Any:
    """Raises ImportError or AttributeError if it is not there."""
    module, path, *_ = NEED.fullmatch(need).groups()  # type: ignore[union-attr]
    return reduce(getattr, path.split("."), importlib.import_module(f"ultralytics.{module}".rstrip(".")))


def _fault(need: str) -> str | None:
    _, path, attribute, parameters = NEED.fullmatch(need).groups()  # type: ignore[union-attr]
    try:
        found = find(need)
    except (ImportError, AttributeError):
        return f"{path} is missing"
    if attribute and attribute not in _names_used_by(found):
        return f"{path} does not use {attribute}"
    if parameters is not None:
        pattern = "".join(r"(\w+,)*" if name == "..." else f"{name}," for name in parameters.split(", "))
        if not (callable(found) and re.fullmatch(pattern, ",".join([*inspect.signature(found).parameters, ""]))):
            return f"{path} takes other arguments"
    return None


def _names_used_by(kind: type) -> set[str]:
    bases = [base for base in kind.__mro__ if not is_library(base.__module__)]
    methods = [inspect.unwrap(value) for base in bases for value in vars(base).values() if inspect.isfunction(value)]
    return {name for method in methods for code in nested_code(method.__code__) for name in code.co_names}


_TRAINER = "engine.trainer:BaseTrainer"
_VALIDATOR = "models.yolo.detect:DetectionValidator"

YOLO_OBJECT = Feature(
    "engine.model:Model._smart_load(self, key)",
    "engine.model:Model.train(self, trainer, ...)",
    "engine.model:Model.val(self, validator, ...)",
)
TRAINING = Feature(
    *(f"{_TRAINER}.{name}" for name in ("setup_model", "get_validator", "optimizer_step", "run_callbacks")),
    f"{_TRAINER}@callbacks",
)
SUMMARY = Feature("utils:LOGGER")

STEP_GRAPH = Feature(f"{_TRAINER}.build_optimizer", f"{_TRAINER}@batch_size", "utils:DEFAULT_CFG")

LOADER = Feature(
    f"{_TRAINER}._do_train",
    "models.yolo.detect:DetectionTrainer.get_dataloader(..., mode)",
    "models.yolo.detect:DetectionTrainer.preprocess_batch(self, batch)",
    "cfg:get_cfg",
    "data:augment.Instances",
    "data:dataset.Instances",
    "data.build:InfiniteDataLoader@iterator",
    "data.dataset:YOLODataset",
    "data.utils:exif_size",
    "utils:instance.Bboxes",
    "utils.instance:Instances",
    "utils.metrics:bbox_ioa",
)

NMS = Feature("utils.nms:non_max_suppression | utils.ops:non_max_suppression")
MATCHING = Feature(
    f"{_VALIDATOR}.update_metrics(self, preds, batch)",
    f"{_VALIDATOR}._prepare_batch(self, si, batch)",
    f"{_VALIDATOR}._prepare_pred",
    f"{_VALIDATOR}._process_batch",
    f"{_VALIDATOR}.match_predictions",
    "utils:DEFAULT_CFG",
    "utils:metrics",
    "utils:ops",
    "utils.ops:process_mask",
)
INFERENCE_GRAPH = Feature(
    "engine.predictor:BasePredictor.setup_model",
    "engine.predictor:BasePredictor.setup_source",
    f"{_VALIDATOR}.init_metrics(self, model)",
    "nn.autobackend:AutoBackend",
    "nn.autobackend:AutoBackend.forward(self, im, ...)",
)
