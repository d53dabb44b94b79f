"""The swap of a predictor: our NMS, and the network replayed from CUDA graphs."""

from typing import Any

from yolo11_fast.guard.verdict import Verdict
from yolo11_fast.integration.inference import replay
from yolo11_fast.integration.inference.owner import NMS, swap_around
from yolo11_fast.integration.plan import Plan

# A script that predicts on a handful of images should not pay for a capture.
CALLS_BEFORE_CAPTURE = 4


class _PredictorSwap(replay.ReplayOwner):
    def setup_model(self, *args: Any, **kwargs: Any) -> Any:
        replay.announce_thread()
        result = super().setup_model(*args, **kwargs)
        replay.replay_network(self, self.model, self._fast_graph, patience=CALLS_BEFORE_CAPTURE)
        return result

    def setup_source(self, *args: Any, **kwargs: Any) -> Any:
        replay.announce_thread()
        return super().setup_source(*args, **kwargs)


def swap_predictor(predictor: Any, graph: Verdict, plan: Plan) -> None:
    if not isinstance(predictor, _PredictorSwap) or predictor._fast_graph != graph:
        swap_around(predictor, _PredictorSwap, [NMS])
        predictor._fast_graph, predictor._fast_plan = graph, plan
        if predictor.model is not None:
            replay.replay_network(predictor, predictor.model, graph, patience=CALLS_BEFORE_CAPTURE)
