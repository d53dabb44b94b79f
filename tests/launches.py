"""The virtual GPU's closer checks of Triton launches, for tests that also run elsewhere."""

from contextlib import nullcontext

from yolo11_fast.bench.timer import is_virtual

VIRTUAL = is_virtual()


def watch(*, reverse=False):
    """On the virtual GPU, `virtual_gpu.watching.watch`. A test that reads the launches needs the mark `virtual_gpu`."""
    if not VIRTUAL:
        return nullcontext()
    from virtual_gpu import watching  # Importing it loads the virtual runtime.

    return watching.watch(reverse=reverse)
