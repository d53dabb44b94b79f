import re
import runpy
from pathlib import Path

import pytest

from tests.support import SMALL
from yolo11_fast.ops import dispatch

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ultralytics.engine.trainer.get_save_dir", lambda _: tmp_path)

    def run(name, *arguments):
        with dispatch.switched(dispatch.Mode.TWINS, dispatch.INTERPRETING):  # The interpreter would take minutes.
            runpy.run_path(str(EXAMPLES / name))["main"](*arguments)
        return capsys.readouterr().out

    return run


def test_ultralytics_script(run, data, tmp_path):
    printed = run("ultralytics_script.py", str(data), SMALL, "1", "64")
    assert "accelerated  attention" in printed and "accelerated  loader" in printed
    assert {"psa_attention", "render_batch"} <= {op for op, _ in dispatch.calls}
    assert list(tmp_path.rglob("best.pt"))


def test_own_loop(run):
    printed = run("own_loop.py", SMALL, "20", "128")
    first, *_, last = map(float, re.findall(r"loss (\d\S+)", printed))
    assert last < 0.8 * first and "accelerated  loss" in printed


def test_edited_attention(run):
    printed = run("edited_attention.py")
    assert "stock        attention: GatedAttention (model.10.m.0.attn): GatedAttention.forward is not" in printed
    assert "norm: Conv ×75" in printed
