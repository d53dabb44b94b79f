"""Applies a plan to a validator or a predictor."""

from typing import Any

from yolo11_fast.integration.notes import note
from yolo11_fast.integration.plan import SKIPPED, Plan
from yolo11_fast.integration.predictor import accelerate_predictor
from yolo11_fast.integration.validator import accelerate_validator


def accelerate_engine(engine: Any, plan: Plan) -> None:
    if "nms" in plan.skip:
        note(engine, "NMS", SKIPPED)
    else:
        accelerate = accelerate_validator if hasattr(engine, "update_metrics") else accelerate_predictor
        accelerate(engine, graph="graph" not in plan.skip, plan=plan)
