"""What the package does where kernels cannot run. `make test-installs` runs this under real old PyTorches."""

import subprocess
import sys

import pytest
import torch

from tests.support import SMALL, python, train_arguments
from yolo11_fast import versions
from yolo11_fast.verify.case import differentiable
from yolo11_fast.verify.cases import all_cases, first_of_each_op

UPGRADE = 'pip install --upgrade "torch>=2.8" torchvision'
# Under a new PyTorch, the package is imported as if under 2.2.
AS_IF_OLD = """
import torch, torch._dynamo
from unittest.mock import patch
with patch.dict(vars(torch)), patch.dict(vars(torch.library)), patch.dict(vars(torch.utils._pytree)):
    torch.__version__ = "2.2.0+cu121"
    del torch.OutOfMemoryError, torch.library.custom_op
    del torch.utils._pytree.keystr, torch.utils._pytree.tree_flatten_with_path
    import yolo11_fast.cli
"""


def on_old_torch(script, *arguments):
    script = script if versions.TORCH_OBSTACLE else AS_IF_OLD + script
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_on_an_old_torch_one_message_says_what_to_upgrade_and_training_is_stocks(data, tmp_path):
    script = f"""
import sys, torch, yolo11_fast
from ultralytics import YOLO
from yolo11_fast.cli import main
models = [YOLO({SMALL!r}), yolo11_fast.accelerate(YOLO({SMALL!r}))]
yolo11_fast.capture_step(models[1].model)
for model in models:
    model.train(**{train_arguments(data, tmp_path)!r})
torch.testing.assert_close(models[1].model.state_dict(), models[0].model.state_dict(), rtol=0, atol=0)
assert type(models[1]) is YOLO and type(models[1].trainer) is type(models[0].trainer)
assert "yolo11_kernels.launch" not in sys.modules and "is too old" in str(yolo11_fast.report(models[1]))
print("trained", flush=True)
main(["check"])
"""
    result = on_old_torch(script)
    training, has_trained, checking = result.stdout.partition("\ntrained\n")
    assert has_trained, training
    assert training.count("yolo11_fast: ") == training.count(UPGRADE) == 1
    assert result.returncode == 1 and checking.startswith("Error: PyTorch 2.") and UPGRADE in checking


def test_a_network_of_ones_own_trains_with_only_what_the_package_requires():
    python(
        "-c",
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['triton', 'ultralytics', 'torchvision', 'matplotlib', 'PIL', 'cv2']))\n"
        "import torch, yolo11_fast.cli\n"
        "from yolo11_fast import accelerate, nn\n"
        "block, head = accelerate(nn.C2PSA(16, 16)), nn.Detect(3, [16], strides=[8])\n"
        "head([block(torch.rand(2, 16, 4, 4))])['scores'].sum().backward()\n"
        "assert block.cv1.conv.weight.grad.isfinite().all()\n"
        "assert head.eval()([torch.rand(2, 16, 4, 4)])[0].shape == (2, 7, 16)",
    )


@pytest.mark.skipif(not versions.KERNEL_OBSTACLE, reason="the table of cases has tests of its own where kernels run")
@pytest.mark.parametrize("case", first_of_each_op(all_cases("tiny")), ids=lambda case: case.id)
def test_each_op_runs_its_twin(case):
    dtype = torch.float32 if torch.float32 in case.dtypes else case.usual_dtype
    inputs = case.inputs(dtype, "cpu")
    got, expected = case.fused(**inputs), case.twin(**case.inputs(dtype, "cpu"))
    torch.testing.assert_close(got, expected, equal_nan=True)
    if outputs := differentiable(got):
        sum(output.sum() for output in outputs).backward()
        assert any(tensor.grad is not None for tensor in differentiable(inputs))


@pytest.mark.parametrize(
    ("source", "obstacle"),
    [
        ("__version__ = '3.2.0'", "Triton 3.2.0 is too old"),
        ("__version__ = '3.4.0+git11ec6354'", None),
        ("__version__ = '3.10.0'", None),
        ("import a_library_that_it_needs", "Triton cannot be imported (No module named 'a_library_that_it_needs')"),
        ("raise ModuleNotFoundError(name='triton')", "Triton is not installed"),
    ],
)
def test_an_unusable_triton_is_named(source, obstacle, tmp_path, monkeypatch):
    (tmp_path / "triton.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "triton", None)  # Afterwards this puts back whatever was there.
    del sys.modules["triton"]
    found = versions._triton_obstacle()
    assert found is None if obstacle is None else found.startswith(obstacle)


@pytest.mark.parametrize(("version", "is_old"), [("2.7.1+cu126", True), ("2.8.0a0+5228986", False), ("2.10.0", False)])
def test_which_torch_is_too_old(version, is_old, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    assert bool(versions._torch_obstacle()) == is_old
