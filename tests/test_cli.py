import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from tests.support import SMALL, train_arguments
from yolo11_fast.cli import main
from yolo11_fast.integration.workloads import parse_arguments


def invoke(*words):
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)


@pytest.mark.both_versions
def test_arguments_are_read_as_ultralytics_reads_them():
    words = ["epochs=3", "lr0=1e-3", "classes=[0,2]", "name=007", "cos_lr", "skip=graph,loader"]
    expected = {"epochs": 3, "lr0": 1e-3, "classes": [0, 2], "name": "007", "cos_lr": True, "skip": ["graph", "loader"]}
    assert parse_arguments(words) == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train", "epochz=3"], "is not a valid YOLO argument"),
        (["train", "epochs"], "expected key=value, got 'epochs'"),
        (["train", "epochs=many"], "epochs=many"),
        (["train", "skip=graf"], "skip: expected names from"),
        (["train", "model=no-such-model.yaml"], "model: "),
        (["bench", "batch=-1"], "batch: expected a whole number"),
        (["bench", "device=1"], "CUDA_VISIBLE_DEVICES"),
        (["qualify", "--rehearse", "--match", "no such job"], "no job of"),
        (["converge", "--rehearse", "data=a.yaml"], "--data"),
    ],
)
def test_bad_arguments(words, message):
    result = invoke(*words)
    assert result.exit_code == 2
    assert message in result.output


@pytest.mark.interpreter
@pytest.mark.parametrize("command", ["bench", "qualify", "converge"])
def test_timing_refuses_the_interpreter(command, tmp_path):
    result = invoke(command, "--output", tmp_path / "results")
    assert result.exit_code == 1
    assert "TRITON_INTERPRET is set" in result.output
    assert not (tmp_path / "results").exists()


def test_check():
    result = invoke("check", "--match", "bias_act-folded:")
    assert result.exit_code == 0
    assert "3 of 3 cases are right" in result.output


def test_rehearsal_resumes_and_keeps_no_figure(tmp_path):
    words = ["qualify", "--rehearse", "--part", "ops", "--output", tmp_path, "--match"]
    assert invoke(*words, "bias_act-n-b32-p3: stock").exit_code == 0
    result = invoke(*words, "bias_act", "--resume")
    assert result.exit_code == 0
    assert result.output.count("done op") == 1
    assert "×" not in result.output
    saved = json.loads((tmp_path / "results.json").read_text())
    assert [(row["variant"], row["metrics"], row["series"]) for row in saved["rows"]] == [
        ("stock", {}, {}),
        ("accelerated", {}, {}),
    ]
    assert saved["rehearsal"]
    assert not saved["targets"]
    assert not list(tmp_path.glob("*.png"))


def test_train_runs_kernels_and_reports(data, tmp_path, device):
    arguments = train_arguments(data, tmp_path, model=SMALL, fraction=0.5, device=device, skip="norm,loader,nms")
    result = invoke("train", *(f"{key}={value}" for key, value in arguments.items()))
    assert result.exit_code == 0
    assert "accelerated  attention" in result.output
    assert "it is named in `skip`" in result.output
    assert list(tmp_path.rglob("last.pt"))


def test_works_without_ultralytics_until_it_is_needed():
    script = "import sys; sys.modules['ultralytics'] = None; from yolo11_fast.cli import main; main(['train'])"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install ultralytics" in result.stderr
