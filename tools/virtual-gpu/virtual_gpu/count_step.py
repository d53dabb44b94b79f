"""Counts the launches, bytes, FLOPs and host waits of one training step, and models its time on an H100."""

import argparse
import json
import sys
from collections import defaultdict
from contextlib import redirect_stdout
from importlib import import_module
from typing import Any

import torch

from virtual_gpu import costs, steps


def summary(group: list[costs.Cost]) -> dict[str, Any]:
    return {
        "launches": len(group),
        "bytes": sum(cost.bytes for cost in group),
        "flops": sum(cost.flops for cost in group),
        "flops_depend_on_data": any(cost.flops_depend_on_data for cost in group),
        "modelled_ms": 1e3 * sum(cost.modelled_seconds for cost in group),
    }


def tabulate(step: steps.Step) -> dict[str, Any]:
    every = [cost for launch in step.counted for cost in costs.costs_of(launch)]
    families = {}
    for family in (costs.CONVOLUTION, costs.TRITON, costs.ATEN):
        members, by_name = [cost for cost in every if cost.family == family], defaultdict(list)
        for cost in members:
            by_name[cost.name].append(cost)
        slowest_first = sorted(by_name, key=lambda name: -summary(by_name[name])["modelled_ms"])
        families[family] = summary(members) | {"kernels": {name: summary(by_name[name]) for name in slowest_first}}
    outside = [cost for launch in step.outside_graphs for cost in costs.costs_of(launch)]
    totals = {"total": summary(every), "outside_graphs": summary(outside)}
    return totals | {"host_waits": step.host_waits, "saved_bytes": step.saved_bytes, "families": families}


def print_table(table: dict[str, Any]) -> None:
    def print_row(name: str, row: dict[str, Any]) -> None:
        flops = f"{'≥' * row['flops_depend_on_data']}{row['flops'] / 1e9:.1f}" if row["flops"] else ""
        print(f"{name:44}{row['launches']:9}{row['bytes'] / 1e6:11.1f}{flops:>9}{row['modelled_ms']:13.3f}")

    print("{variant} {model}, batch {batch}, {imgsz} px, torch {torch}, Ultralytics {ultralytics}".format_map(table))
    print(f"{'':44}{'launches':>9}{'MB':>11}{'GFLOP':>9}{'modelled ms':>13}")
    for family, rows in table["families"].items():
        print_row(family, rows)
        for name, row in rows["kernels"].items():
            print_row(f"  {name}", row)
    print_row("total", table["total"])
    if table["outside_graphs"]["launches"]:
        print_row("outside the graphs, and not in the total", table["outside_graphs"])
    print(f"The host waits {table['host_waits']} times. The backward pass keeps {table['saved_bytes'] / 1e6:.1f} MB.")
    print(f"The time is {table['time_model']}.")


def main() -> None:
    variants = {variant.__name__: variant for variant in (steps.stock, steps.compiled, steps.accelerated)}
    parser = argparse.ArgumentParser(prog="count-step", description=__doc__)
    parser.add_argument("--model", default="yolo11n.yaml", help="of any task, such as yolo11n-seg.yaml")
    parser.add_argument(
        "--activation", choices=torch.nn.modules.activation.__all__, metavar="NAME", help="such as ReLU"
    )
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--imgsz", type=int, default=640)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("variant", choices=variants)
    options = parser.parse_args()
    torch.manual_seed(0)
    with redirect_stdout(sys.stderr):
        network = steps.build_network(options.model, options.activation)
        step = variants[options.variant](network, steps.build_batch(network, options.batch, options.imgsz))
    time_model = (
        f"modelled, not measured: each launch takes {costs.LAUNCH_SECONDS * 1e6:g} us + "
        f"max(bytes / {costs.BYTES_PER_SECOND / 1e12:g} TB/s, FLOPs / {costs.FLOPS_PER_SECOND / 1e12:g} TFLOP/s)"
    )
    settings = {name: value for name, value in vars(options).items() if name != "json"}
    versions = {name: import_module(name).__version__ for name in ("torch", "triton", "ultralytics")}
    table = settings | versions | {"time_model": time_model} | tabulate(step)
    if options.json:
        print(json.dumps(table, indent=1))
    else:
        print_table(table)


if __name__ == "__main__":
    main()
