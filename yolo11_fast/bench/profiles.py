"""Where the GPU's time goes in a few training steps."""

import csv
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

NAME_LENGTH = 120  # PyTorch's templates go on for pages.
FORMULA_STARTS = tuple("=+-@\t\r")  # A spreadsheet would run such a name, unless an apostrophe comes first.


@contextmanager
def profiling(stem: Path, steps: int) -> Iterator[None]:
    """Write each kernel's share of a step to `stem`.csv, and a trace that Perfetto opens to `stem`.json.gz."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        yield
        torch.cuda.synchronize()
    durations: dict[str, list[float]] = defaultdict(list)
    for event in profiler.events():
        if event.device_type == DeviceType.CUDA:
            durations[event.name.removeprefix("void ")[:NAME_LENGTH]].append(event.device_time)
    stem.parent.mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(f"{stem}.json.gz")
    write_table(Path(f"{stem}.csv"), durations, steps)


def write_table(path: Path, durations: Mapping[str, Sequence[float]], steps: int) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(("microseconds a step", "launches a step", "kernel"))
        for name, own in sorted(durations.items(), key=lambda item: -sum(item[1])):
            text = f"'{name}" if name.startswith(FORMULA_STARTS) else name
            table.writerow((f"{sum(own) / steps:.1f}", f"{len(own) / steps:g}", text))
