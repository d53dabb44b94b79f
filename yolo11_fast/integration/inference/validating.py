"""The swap of a validator: NMS, masks and matching for the whole batch, and the network replayed from CUDA graphs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from yolo11_fast.graph.replayer import REPLAYS_TO_PAY_OFF
from yolo11_fast.guard.verdict import AGREES, RAN_AS_TWIN, Verdict, ran, unless, unsupported
from yolo11_fast.integration import compat
from yolo11_fast.integration.inference import check, masks, matching, replay
from yolo11_fast.integration.inference.owner import NMS, Inner, swap_around
from yolo11_fast.integration.notes import note
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.swap import StockClass, obstacle_on, runs_as_stock, stock_class
from yolo11_fast.ops import dispatch


class _ValidatorSwap(replay.ReplayOwner):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        replay.announce_thread()
        try:
            return super().__call__(*args, **kwargs)
        finally:
            self._fast_local_replay = None  # The validator may outlive the network.

    def init_metrics(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """The only method that is shown the network."""
        result = super().init_metrics(model, *args, **kwargs)
        in_training = "during training, its memory is left to the training step" if self.training else None
        replay.replay_network(self, model, self._fast_graph and unless(in_training), patience=REPLAYS_TO_PAY_OFF)
        return result

    def update_metrics(self, *args: Any, **kwargs: Any) -> Any:
        with self._fast_giving_way():
            return super().update_metrics(*args, **kwargs)


class _FastMasks(StockClass):
    def postprocess(self, *args: Any, **kwargs: Any) -> Any:
        postprocess = partial(super().postprocess, *args, **kwargs)
        if runs_as_stock():
            return postprocess()
        if verdict := MASKS.recognise(check.MASK_LOOP, self, postprocess.func) and _knows_masks(self):
            return masks.postprocess_at_once(self, postprocess, partial(_make_masks, self, verdict.facts["as_bytes"]))
        note(self, MASKS.part, verdict)
        return postprocess()


def _knows_masks(validator: Any) -> Verdict:
    module = compat.MATCHING.get("ops")
    if validator.process is not module.process_mask:
        return unsupported("they are made at full size, as for save_json and save_txt, or by other code than stock's")
    return unless(obstacle_on(validator.device)) and validator._fast_plan.recognise(check.MASKS, module)


def _masks_kernel_verdict(validator: Any, prototypes: Tensor) -> Verdict:
    key = (MASKS.part, prototypes.device, prototypes.dtype, len(prototypes))
    return check.kernels_pass(key, partial(check.compare_masks, compat.MATCHING.get("ops"), prototypes))


def _make_masks(validator: Any, as_bytes: bool, requests: list[masks.Request]) -> Sequence[Tensor]:
    if verdict := _masks_kernel_verdict(validator, requests[0].prototypes):
        made = masks.dense(requests, as_bytes)
    note(validator, MASKS.part, verdict and ran("masks_from_prototypes"))
    return made if verdict else [validator.process(*request) for request in requests]


class _FastMatching(StockClass):
    def update_metrics(self, preds: Any, batch: dict[str, Any]) -> Any:
        loop = super().update_metrics
        if runs_as_stock():
            return loop(preds, batch)
        verdict = unless(obstacle_on(self.device)) and MATCHING.recognise(check.MATCHING_LOOP, self, loop)
        if verdict := verdict and self._fast_plan.recognise(check.MATCHING, self):
            facts = verdict.facts
            verdict = unless(matching.obstacle(self, preds, facts)) and _matching_kernels_verdict(self, preds, facts)
            if verdict and not matching.update_metrics(self, loop.__func__, preds, batch, facts):
                verdict = unsupported("a mask has other values than 0 and 1")
        note(self, MATCHING.part, verdict and (RAN_AS_TWIN if dispatch.is_on(dispatch.Mode.TWINS) else AGREES))
        return None if verdict else loop(preds, batch)


def _matching_kernels_verdict(validator: Any, preds: Any, facts: matching.Facts) -> Verdict:
    verdict = AGREES
    if matching.makes_masks(preds, facts):
        verdict = _knows_masks(validator) and _masks_kernel_verdict(validator, preds[1][0])
    variant = (validator.device, validator.kpt_shape[0] if facts["keypoints"] else 0, validator.args.overlap_mask)
    key = (MATCHING.part, *variant, *(value for name, value in sorted(facts.items()) if name != "reads"))
    return verdict and check.kernels_pass(key, partial(check.compare_matching, stock_class(validator), facts, *variant))


MASKS = Inner("masks", _FastMasks, "postprocess", "process", tasks=())
MATCHING = Inner("matching", _FastMatching, "update_metrics", "_process_batch")


def swap_validator(validator: Any, graph: Verdict, plan: Plan) -> None:
    if not isinstance(validator, _ValidatorSwap):
        if not (verdict := compat.MATCHING.verdict()):
            note(validator, MATCHING.part, verdict)
        swap_around(validator, _ValidatorSwap, [NMS, MASKS, MATCHING] if verdict else [NMS])
    validator._fast_graph, validator._fast_plan = graph, plan
