"""`accelerate_predictor`, for a predictor that the user has built."""

from typing import Any

from yolo11_fast.integration.plan import Plan


def accelerate_predictor(predictor: Any, *, graph: bool = True, plan: Plan | None = None) -> None:
    """Swap a predictor of any task, in place. `swap_out` undoes it."""
    from yolo11_fast.integration.inference import (  # These need torchvision, which Ultralytics brings.
        predicting,
        replay,
    )

    predicting.swap_predictor(predictor, replay.graph_verdict(graph), plan or Plan())
