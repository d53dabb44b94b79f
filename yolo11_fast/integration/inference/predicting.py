"""The swap of a predictor: our NMS, and the network replayed from CUDA graphs."""

from typing import Any

from ultralytics.models.yolo.detect import DetectionPredictor

from yolo11_fast.guard.verdict import NOT_RUN
from yolo11_fast.integration.inference import replay, suppression
from yolo11_fast.integration.inference.owner import swap_around
from yolo11_fast.integration.notes import note
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import Swap

# A script that predicts on a handful of images should not pay for a capture.
CALLS_BEFORE_CAPTURE = 4


class _PredictorSwap(Swap):
    _fast_plan: Plan
    _fast_graph: bool
    _fast_local_nms: suppression.Standing | None = None
    model: Any

    def setup_model(self, *args: Any, **kwargs: Any) -> None:
        replay.announce_thread()
        super().setup_model(*args, **kwargs)  # type: ignore[misc]
        _replay_network(self)

    def setup_source(self, *args: Any, **kwargs: Any) -> None:
        replay.announce_thread()
        super().setup_source(*args, **kwargs)  # type: ignore[misc]


class _FastDetection(DetectionPredictor):
    def postprocess(self, *args: Any, **kwargs: Any) -> Any:
        return suppression.with_fast_nms(super().postprocess)(*args, **kwargs)


def swap_predictor(predictor: Any, graph: bool, plan: Plan) -> None:
    if not isinstance(predictor, _PredictorSwap) or predictor._fast_graph != graph:
        swap_around(predictor, _PredictorSwap, _FastDetection)
        predictor._fast_graph, predictor._fast_plan = graph, plan
        if isinstance(predictor, _FastDetection):
            note(predictor, suppression.PART, NOT_RUN)
        if predictor.model is not None:
            _replay_network(predictor)


def _replay_network(predictor: _PredictorSwap) -> None:
    replay.replay_network(predictor, predictor.model, wanted=predictor._fast_graph, patience=CALLS_BEFORE_CAPTURE)
