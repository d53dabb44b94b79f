"""The package as users install it."""

import os
import shutil
import subprocess
import sys
import zipfile

from tests.launches import VIRTUAL
from tests.support import SMALL


def python(*arguments, **options):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_works_without_triton_and_ultralytics():
    python(
        "-c",
        "import sys; sys.modules['triton'] = sys.modules['ultralytics'] = None\n"
        "import torch, yolo11_fast\n"
        "block = yolo11_fast.accelerate(yolo11_fast.nn.C2PSA(16, 16))\n"
        "block(torch.rand(2, 16, 4, 4)).sum().backward()\n"
        "assert block.cv1.conv.weight.grad.isfinite().all()",
    )


def test_wheel_trains_and_checks_outside_the_checkout(tmp_path, data, pytestconfig):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(pytestconfig.rootpath, source, ignore=shutil.ignore_patterns(".*", "build", "runs", "*.egg-info"))
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"yolo11_fast", "yolo11_kernels"}
    assert {"yolo11_fast/py.typed", "yolo11_kernels/py.typed", "yolo11_fast/integration/modules/known.json"} <= set(
        names
    )
    assert any(name.endswith("LICENSE") for name in names)

    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    paths = [site, *([pytestconfig.rootpath / "tools" / "virtual-gpu"] if VIRTUAL else [])]
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}}
    where = python("-c", "import yolo11_fast, yolo11_kernels; print(yolo11_fast, yolo11_kernels)", **outside)
    assert where.count(str(site)) == 2
    command = site / "bin" / "yolo11-fast"
    options = [
        f"model={SMALL}",
        f"data={data}",
        f"project={tmp_path}",
        "epochs=1",
        "imgsz=64",
        "plots=False",
        "amp=False",
    ]
    assert "psa_attention" in python(command, "train", *options, **outside)
    assert "dfl_decode" in python(command, "check", "--match", "dfl_decode.*: float16", **outside)
