"""The swap of a validator: our NMS, matching for the whole batch, and the network replayed from CUDA graphs."""

from typing import Any

from ultralytics.models.yolo.detect import DetectionValidator

from yolo11_fast.graph.replayer import REPLAYS_TO_PAY_OFF
from yolo11_fast.integration.compat import ENGINE_OBSTACLE
from yolo11_fast.integration.inference import matching, replay, suppression
from yolo11_fast.integration.inference.matching import MATCHED, PREPARED, Batch, Predictions
from yolo11_fast.integration.inference.owner import swap_around
from yolo11_fast.integration.notes import note
from yolo11_fast.integration.swap import Swap


class _ValidatorSwap(Swap):
    _fast_graph: bool
    training: bool

    def init_metrics(self, model: Any) -> None:
        """The only method that is shown the network, which lives no longer than the validation."""
        replay.announce_thread()
        super().init_metrics(model)  # type: ignore[misc]
        if self.training:
            note(self, replay.PART, "during training, its memory is left to the training step")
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


def accelerate_validator(validator: Any, *, graph: bool = True) -> None:
    """Swap a validator of any task, in place. `swap_out` undoes it."""
    if ENGINE_OBSTACLE:
        for part in (suppression.PART, matching.PART, replay.PART):
            note(validator, part, ENGINE_OBSTACLE)
        return
    if not isinstance(validator, _ValidatorSwap):
        swap_around(validator, _ValidatorSwap, _FastDetection)
        if isinstance(validator, _FastDetection):
            note(validator, suppression.PART, suppression.NOT_REACHED)
            note(validator, matching.PART, matching.NOT_REACHED)
    validator._fast_graph = graph
