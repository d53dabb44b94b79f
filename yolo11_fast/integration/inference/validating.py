"""The swap of a validator: our NMS, matching for the whole batch, and the network replayed from CUDA graphs."""

from typing import Any

from ultralytics.models.yolo.detect import DetectionValidator

from yolo11_fast.graph.replayer import REPLAYS_TO_PAY_OFF
from yolo11_fast.guard.verdict import NOT_RUN, Verdict, unsupported
from yolo11_fast.integration.inference import matching, replay, suppression
from yolo11_fast.integration.inference.matching import MATCHED, PREPARED, Batch, Predictions
from yolo11_fast.integration.inference.owner import swap_around
from yolo11_fast.integration.notes import note
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import Swap


class _ValidatorSwap(Swap):
    _fast_plan: Plan
    _fast_graph: bool
    _fast_local_nms: suppression.Standing | None = None
    _fast_local_matching: Verdict | None = None
    training: bool

    def init_metrics(self, model: Any) -> None:
        """The only method that is shown the network, which lives no longer than the validation."""
        replay.announce_thread()
        super().init_metrics(model)  # type: ignore[misc]
        if self.training:
            note(self, replay.PART, unsupported("during training, its memory is left to the training step"))
        else:
            replay.replay_network(self, model, wanted=self._fast_graph, patience=REPLAYS_TO_PAY_OFF)


class _FastDetection(DetectionValidator):
    def postprocess(self, *args: Any, **kwargs: Any) -> Any:
        return suppression.with_fast_nms(super().postprocess)(*args, **kwargs)

    def update_metrics(self, preds: Predictions, batch: Batch) -> None:
        super().update_metrics(*matching.matched_if_possible(self, preds, batch))

    def _prepare_batch(self, si: int, batch: Batch) -> Batch:
        return batch[PREPARED][si] if PREPARED in batch else super()._prepare_batch(si, batch)

    def _process_batch(self, preds: Any, batch: Batch) -> dict[str, Any]:
        return {"tp": batch[MATCHED]} if MATCHED in batch else super()._process_batch(preds, batch)


def swap_validator(validator: Any, graph: bool, plan: Plan) -> None:
    if not isinstance(validator, _ValidatorSwap):
        swap_around(validator, _ValidatorSwap, _FastDetection)
        if isinstance(validator, _FastDetection):
            note(validator, suppression.PART, NOT_RUN)
            note(validator, matching.PART, NOT_RUN)
    validator._fast_graph, validator._fast_plan = graph, plan
