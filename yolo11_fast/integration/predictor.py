"""`accelerate_predictor`, for a predictor that the user has built."""

from typing import Any

from yolo11_fast.integration import compat
from yolo11_fast.integration.notes import note
from yolo11_fast.integration.plan import Plan


def accelerate_predictor(predictor: Any, *, graph: bool = True, plan: Plan | None = None) -> None:
    """Swap a predictor of any task, in place. `swap_out` undoes it."""
    if verdict := compat.INFERENCE.verdict():
        from yolo11_fast.integration.inference.predicting import swap_predictor

        swap_predictor(predictor, graph, plan or Plan())
    else:
        for part in ("NMS", "inference graph"):
            note(predictor, part, verdict)
