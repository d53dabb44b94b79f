"""A release of Ultralytics that moves something we use costs that feature and a line in the report, never a crash."""

import ast
import importlib
import sys
from pathlib import Path
from types import CodeType, FunctionType
from unittest.mock import patch

import pytest
import torch
from ultralytics import YOLO
from ultralytics.models.yolo.detect import DetectionPredictor, DetectionTrainer, DetectionValidator

from tests.support import SMALL, causes_of, detection_model, reasons, train_arguments
from yolo11_fast import accelerate, capture_step, integration, report
from yolo11_fast.integration import compat
from yolo11_fast.integration.engine import accelerate_engine
from yolo11_fast.integration.plan import Plan
from yolo11_fast.integration.trainer import accelerated_trainer
from yolo11_fast.ops import dispatch

NEEDS = sorted({need for feature in compat.FEATURES for need in feature.needs})
OPTIONS = [compat.NEED.fullmatch(option) for need in NEEDS for option in need.split(" | ")]
LAZY = tuple(f"yolo11_fast.integration.{part}" for part in ("training.captured", "loader", "inference"))
SOURCES = {path: ast.parse(path.read_text()) for path in Path(integration.__path__[0]).rglob("*.py")}


def renamed_in(code, name):
    constants = tuple(renamed_in(one, name) if isinstance(one, CodeType) else one for one in code.co_consts)
    return code.replace(
        co_names=tuple(f"{one}_moved" if one == name else one for one in code.co_names), co_consts=constants
    )


def rename(monkeypatch, name, owners):
    """As a later release would: in these modules or classes, and in all of their code."""
    for owner in owners:
        if name in vars(owner):
            monkeypatch.setattr(owner, f"{name}_moved", vars(owner)[name], raising=False)
            monkeypatch.delattr(owner, name)
        for value in list(vars(owner).values()):
            while isinstance(value := getattr(value, "__func__", value), FunctionType):
                if value.__globals__["__name__"].startswith("ultralytics"):
                    monkeypatch.setattr(value, "__code__", renamed_in(value.__code__, name))
                value = getattr(value, "__wrapped__", None)


def remove(monkeypatch, need, *, only_the_signature):
    for option in (compat.NEED.fullmatch(option) for option in need.split(" | ") if not compat._fault(option)):
        *outer, name = option["path"].split(".")
        module = importlib.import_module(f"ultralytics.{option['module']}")
        owner = compat.find(f"{option['module']}:{'.'.join(outer)}") if outer else module
        if option["attribute"]:
            rename(monkeypatch, option["attribute"], getattr(owner, name).__mro__)
        elif only_the_signature:
            monkeypatch.setattr(owner, name, lambda unheard_of: None)
        else:
            for holder in getattr(owner, "__mro__", [owner]):
                if name in vars(holder):
                    monkeypatch.delattr(holder, name)


@pytest.fixture(scope="module")
def network():
    return accelerate(detection_model())


@pytest.mark.parametrize(
    ("need", "only_the_signature"), [(need, False) for need in NEEDS] + [(need, True) for need in NEEDS if "(" in need]
)
def test_without_any_one_need_its_features_are_left_out_and_nothing_raises(
    need, only_the_signature, network, monkeypatch
):
    users = [feature for feature in compat.FEATURES if need in feature.needs]
    assert all(feature.verdict() for feature in users)
    remove(monkeypatch, need, only_the_signature=only_the_signature)
    assert all("in this Ultralytics" in feature.verdict().cause for feature in users)
    # Whatever is imported lazily is imported again, as in a process that has only ever seen this release.
    lazy = [name for name in sys.modules if name.startswith(LAZY)]
    with patch.dict(sys.modules), patch.dict(vars(integration)), patch.object(compat, "FEATURES", []):
        for name in lazy:
            del sys.modules[name]
            vars(integration).pop(name.removeprefix("yolo11_fast.integration."), None)
        with patch.dict("yolo11_fast.guard.recognise.ROLES"):
            accelerated_trainer(DetectionTrainer), capture_step(network)
            for kind in (DetectionPredictor, DetectionValidator):
                engine = object.__new__(kind)
                engine.model = None
                accelerate_engine(engine, Plan())
                assert causes_of(engine)


def test_a_run_goes_on_when_every_private_name_has_moved(data, tmp_path, monkeypatch):
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("ultralytics")]
    classes = {value for module in modules for value in vars(module).values() if isinstance(value, type)}
    classes = [kind for kind in classes if kind.__module__.startswith("ultralytics")]
    private = {name for option in OPTIONS if (name := option["attribute"] or option["path"].split(".")[-1])[0] == "_"}
    for name in private - {"_smart_load"}:  # Without that one, training is all stock.
        rename(monkeypatch, name, [*modules, *classes])
    assert not hasattr(DetectionValidator, "_process_batch")
    model = accelerate(YOLO(SMALL))
    with dispatch.twins():
        model.train(**train_arguments(data, tmp_path))
    assert {"detection_loss", "psa_attention"} <= {op for op, _ in dispatch.calls}
    assert "in this Ultralytics" in reasons(model, "matching").pop()
    assert "is missing" in report(model).summary()


def test_all_that_is_imported_or_overridden_is_declared():
    declared = {name for option in OPTIONS for name in (*option["path"].split("."), option["attribute"])}
    private = {name for kind in (YOLO, DetectionTrainer, DetectionValidator, DetectionPredictor) for name in dir(kind)}
    private = {name for name in private - {*dir(torch.nn.Module())} if name.startswith("_") and not name.endswith("__")}
    for path, tree in SOURCES.items():
        if path.name != "workloads.py":  # It serves the command line and the benchmarks, and no swap.
            for node in ast.walk(tree):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("ultralytics"):
                    assert {alias.name for alias in node.names} <= declared, path
                name = getattr(node, "attr", None) or getattr(node, "name", None)
                assert name not in private - declared, path
