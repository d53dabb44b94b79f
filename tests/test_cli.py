import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from tests.launches import VIRTUAL
from tests.support import SMALL, train_arguments
from yolo11_fast.cli import main
from yolo11_fast.integration.workloads import parse_arguments

pytestmark = pytest.mark.usefixtures("forkserver")


def invoke(*words):
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)


@pytest.mark.both_versions
def test_arguments_are_read_as_ultralytics_reads_them():
    words = ["pose", "epochs=3", "lr0=1e-3", "classes=[0,2]", "name=007", "cos_lr", "skip=graph,loader"]
    expected = {"epochs": 3, "lr0": 1e-3, "classes": [0, 2], "name": "007", "cos_lr": True, "skip": ["graph", "loader"]}
    assert parse_arguments(words) == expected | {"task": "pose"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train", "epochz=3"], "is not a valid YOLO argument"),
        (["train", "epochs"], "expected key=value, got 'epochs'"),
        (["train", "epochs=many"], "epochs=many"),
        (["train", "skip=graf"], "skip: expected names from"),
        (["train", "model=no-such-model.yaml"], "no-such-model.yaml"),
        (["detect", "train", "epochz=3"], "is not a valid YOLO argument"),
        (["detect", "epochs=3"], "No such command 'detect'"),
        (["predict", f"model={SMALL}", "source=no-such-image.jpg"], "no-such-image.jpg"),
        (["bench", "model=no-such-model.yaml"], "no-such-model.yaml"),
        (["converge", "--rehearse", "--task", "all", "--data", "a.yaml"], "only one --task"),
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


def test_help_cuts_no_line_off():
    commands = " ".join(invoke("--help").output.partition("Commands:")[2].split())
    assert "..." not in commands
    assert "Times stock, compiled and accelerated, and ends with a plain answer." in commands


def test_check():
    result = invoke("check", "--match", "bias_act-folded:", "--candidates")
    assert result.exit_code == 0
    assert "4 of 4 cases are right" in result.output


def test_rehearsal_resumes_and_keeps_no_figure(tmp_path):
    """On the virtual GPU it need not be asked for."""
    words = ["qualify", *["--rehearse"] * (not VIRTUAL), "--part", "ops", "--output", tmp_path, "--match"]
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


def test_trains_validates_and_predicts_as_yolo_is_called(data, tmp_path, device):
    arguments = train_arguments(data, tmp_path, model=SMALL, fraction=0.5, device=device, skip="norm,loader,nms")
    result = invoke("detect", "train", *(f"{key}={value}" for key, value in arguments.items()))
    assert result.exit_code == 0
    assert "accelerated  attention" in result.output
    assert "it is named in `skip`" in result.output
    usual = [f"model={next(tmp_path.rglob('last.pt'))}", f"project={tmp_path}", f"device={device}", "conf=0.0001"]

    result = invoke("segment", *usual, "mode=val", "plots=False", "workers=0")
    assert "Ignoring the task segment" in result.output
    assert "accelerated  NMS" in result.output

    result = invoke("predict", *usual, "name=pictures", f"source={data.parent / 'images' / 'val'}")
    assert "accelerated  NMS" in result.output
    assert len(list((tmp_path / "pictures").glob("*.jpg"))) == 4


def test_works_without_ultralytics_until_it_is_needed():
    script = "import sys; sys.modules['ultralytics'] = None; from yolo11_fast.cli import main; main(['train'])"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install ultralytics" in result.stderr
