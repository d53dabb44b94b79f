"""Counts one steady training step of an Ultralytics detector: forward, loss and backward, in fp16 and channels-last.

The network's kernels are launched but not computed, so any size is quick. Only the stock loss is computed, since its
shapes depend on values.
"""

import argparse
import json
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from virtual_gpu import costs, launches
from virtual_gpu.build import cache_folder

LABELS_PER_IMAGE = 14  # About what a mosaic of COCO has.
MOST_STEPS_BEFORE_REPLAY = 8
Batch = dict[str, torch.Tensor]


def build_network(name: str) -> Any:
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel

    network = DetectionModel(name, verbose=False).cuda().train().to(memory_format=torch.channels_last)
    network.args = get_cfg()
    return network


def build_batch(size: int, image_size: int) -> Batch:
    images = torch.empty(size, 3, image_size, image_size, device="cuda", memory_format=torch.channels_last)
    count = size * LABELS_PER_IMAGE
    centres, sides = 0.2 + 0.6 * torch.rand(count, 2), 0.03 + 0.3 * torch.rand(count, 2)
    return {
        "img": images,
        "batch_idx": torch.arange(size).repeat_interleave(LABELS_PER_IMAGE).float().cuda(),
        "cls": torch.zeros(count, 1).cuda(),
        "bboxes": torch.cat([centres, sides], 1).cuda(),
    }


def uncaptured_step(network: Any, forward: Callable[..., Any], batch: Batch) -> list[launches.Launch]:
    """As Ultralytics' trainer arranges it for `compile=True`. Without that, the launches are the same."""
    for _ in range(2):  # The first step builds the criterion.
        log: launches.Log = []
        network.zero_grad()
        with torch.autocast("cuda"):
            with launches.logging(log), launches.skipping():
                predictions = forward(batch["img"])
            for prediction in tree_leaves(predictions):
                if prediction.ndim == 3:  # Boxes and scores. The loss takes only shapes from the feature maps.
                    prediction.data.zero_()
            with launches.logging(log):
                loss = network.loss(batch, predictions)[0].sum()
        with launches.logging(log), launches.skipping():
            loss.backward()
    return [launch for launch, _ in log]


class UncompiledKernel:
    """Inductor's kernels are only counted, so Triton need not spend minutes on them."""

    def __init__(self, name: str) -> None:
        self._name = re.sub(r"^(triton_[a-z]+)_.*", r"inductor \1", name)

    def run(self, *arguments: Any, stream: int, **_: Any) -> None:
        launches.submit(launches.Launch(self._name, True, launches.described(arguments), (), list), stream)


def stock(network: Any, batch: Batch) -> list[launches.Launch]:
    return uncaptured_step(network, network, batch)


def compiled(network: Any, batch: Batch) -> list[launches.Launch]:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder() / "counted-inductor")  # Its entries lack kernels.
    from torch._inductor import async_compile, config

    async_compile.AsyncCompile.triton = lambda self, name, *_, **__: UncompiledKernel(name)  # type: ignore[method-assign]
    config.compile_threads = 1
    config.shape_padding = False  # It would be decided by timings.
    return uncaptured_step(network, torch.compile(network, mode="default"), batch)


def accelerated(network: Any, batch: Batch) -> list[launches.Launch]:
    import yolo11_fast

    yolo11_fast.accelerate(network)
    small = build_batch(2, 64)
    small["img"].uniform_()
    with torch.autocast("cuda"):  # Computed in full, for the swaps that check themselves on their first batch.
        network(small)[0].sum().backward()
    print(yolo11_fast.report(network))
    yolo11_fast.capture_step(network)
    replaying_steps = 0
    for _ in range(MOST_STEPS_BEFORE_REPLAY):
        log: launches.Log = []
        network.zero_grad()
        with launches.logging(log), launches.skipping():
            with torch.autocast("cuda"):
                loss = network(batch)[0].sum()
            loss.backward()
        replayed = [launch for launch, is_replayed in log if is_replayed]
        replaying_steps += bool(replayed)
        if replaying_steps == 2:  # The first one also checks the graphs.
            print(f"Not counted: {len(log) - len(replayed)} launches outside the graphs.")
            return replayed
    raise SystemExit(f"The step was never replayed.\n{yolo11_fast.report(network)}")


def summary(group: list[costs.Cost]) -> dict[str, Any]:
    return {
        "launches": len(group),
        "bytes": sum(cost.bytes for cost in group),
        "flops": sum(cost.flops for cost in group),
        "modelled_ms": 1e3 * sum(cost.modelled_seconds for cost in group),
    }


def tabulate(step: list[launches.Launch]) -> dict[str, Any]:
    every = [cost for launch in step for cost in costs.costs_of(launch)]
    families = {}
    for family in (costs.CONVOLUTION, costs.TRITON, costs.ATEN):
        members, by_name = [cost for cost in every if cost.family == family], defaultdict(list)
        for cost in members:
            by_name[cost.name].append(cost)
        slowest_first = sorted(by_name, key=lambda name: -summary(by_name[name])["modelled_ms"])
        families[family] = summary(members) | {"kernels": {name: summary(by_name[name]) for name in slowest_first}}
    return {"total": summary(every), "families": families}


def print_table(table: dict[str, Any]) -> None:
    def print_row(name: str, row: dict[str, Any]) -> None:
        flops = f"{row['flops'] / 1e9:.1f}" if row["flops"] else ""
        print(f"{name:44}{row['launches']:9}{row['bytes'] / 1e6:11.1f}{flops:>9}{row['modelled_ms']:13.3f}")

    print("{variant} {model}, batch {batch}, {imgsz} px, torch {torch}".format_map(table))
    print(f"{'':44}{'launches':>9}{'MB':>11}{'GFLOP':>9}{'modelled ms':>13}")
    for family, rows in table["families"].items():
        print_row(family, rows)
        for name, row in rows["kernels"].items():
            print_row(f"  {name}", row)
    print_row("total", table["total"])
    print(f"The time is {table['time_model']}.")


def main() -> None:
    variants = {variant.__name__: variant for variant in (stock, compiled, accelerated)}
    parser = argparse.ArgumentParser(prog="count-step", description=__doc__)
    parser.add_argument("--model", default="yolo11n.yaml")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--imgsz", type=int, default=640)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("variant", choices=variants)
    options = parser.parse_args()
    torch.manual_seed(0)
    with redirect_stdout(sys.stderr):
        step = variants[options.variant](build_network(options.model), build_batch(options.batch, options.imgsz))
    time_model = (
        f"modelled, not measured: each launch takes {costs.LAUNCH_SECONDS * 1e6:g} us + "
        f"max(bytes / {costs.BYTES_PER_SECOND / 1e12:g} TB/s, FLOPs / {costs.FLOPS_PER_SECOND / 1e12:g} TFLOP/s)"
    )
    settings = {name: value for name, value in vars(options).items() if name != "json"}
    table = settings | {"torch": torch.__version__, "time_model": time_model} | tabulate(step)
    if options.json:
        print(json.dumps(table, indent=1))
    else:
        print_table(table)


if __name__ == "__main__":
    main()
