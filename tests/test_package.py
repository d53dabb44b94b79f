"""The package as users install it."""

import os
import shutil
import zipfile
from importlib import metadata

from tests.launches import VIRTUAL
from tests.support import SMALL, python


def test_wheel_trains_and_checks_outside_the_checkout(tmp_path, data, pytestconfig):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(pytestconfig.rootpath, source, ignore=shutil.ignore_patterns(".*", "build", "runs", "*.egg-info"))
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"yolo11_fast", "yolo11_kernels"}
    tables = {path.relative_to(source).as_posix() for path in source.glob("yolo11_fast/**/*.json")}
    assert tables and {"yolo11_fast/py.typed", "yolo11_kernels/py.typed", *tables} <= set(names)
    assert any(name.endswith("LICENSE") for name in names)
    # With a bound on torch or NumPy, or with a library that has one, pip would replace the user's.
    (installed,) = metadata.distributions(path=[str(wheel)])
    needs = [need for need in installed.requires if "extra" not in need]
    assert needs == [
        "torch",
        "numpy",
        "click>=8.0",
        "rich>=12.0",
    ]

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
