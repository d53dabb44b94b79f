"""Sets each part up when the library that needs it is imported, so that other processes pay nothing."""

import os
import sys
from importlib import import_module, metadata
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any


def _load_runtime() -> None:
    import_module("virtual_gpu.runtime")


def _install_in_torch() -> None:
    import_module("virtual_gpu.aten").install("aten")
    import_module("virtual_gpu.launches").install()


def _install_in_torchvision() -> None:
    import_module("virtual_gpu.aten").install("torchvision")


def _install_in_triton() -> None:
    import_module("virtual_gpu.triton_driver").install()


# The runtime must be loaded before PyTorch's own, since the dynamic linker takes the first definition it has met.
BEFORE = {"torch": _load_runtime}
AFTER = {"torch": _install_in_torch, "torchvision": _install_in_torchvision, "triton": _install_in_triton}


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in AFTER or (spec := PathFinder.find_spec(name, path, target)) is None or spec.loader is None:
            return None
        create, execute = spec.loader.create_module, spec.loader.exec_module

        def create_module(spec: ModuleSpec) -> ModuleType | None:
            if name in BEFORE:
                BEFORE[name]()
            return create(spec)

        def exec_module(module: ModuleType) -> None:
            execute(module)
            AFTER[name]()

        vars(spec.loader).update(create_module=create_module, exec_module=exec_module)
        return spec


def install_when_imported() -> None:
    os.environ.setdefault("VIRTUAL_GPU", "sm_90")  # The benchmarks know by it that they must not time.
    # Inductor would launch its kernels through the driver, past Triton.
    os.environ.update(TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER="0", TORCHINDUCTOR_USE_STATIC_TRITON_LAUNCHER="0")
    sys.meta_path.insert(0, _Finder())


def start_in_this_process() -> str | None:
    """Does what `run` does, for this process and its children. Call it before PyTorch is imported.

    VIRTUAL_GPU may name another GPU than sm_90. Returns why the virtual GPU cannot run here, or None.
    """
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return None
    if [*map(int, metadata.version("torch").split(".")[:2])] < [2, 8]:
        return "the virtual GPU needs PyTorch 2.8 or later"
    try:
        import_module("virtual_gpu.build").machine_library()
        _load_runtime()
    except (ImportError, OSError) as error:
        os.environ.pop("VIRTUAL_GPU", None)
        return f"the virtual GPU cannot be built: {error}"
    folders = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    os.environ.update(PYTHONPATH=os.pathsep.join(filter(None, folders)))
    install_when_imported()
    return None
