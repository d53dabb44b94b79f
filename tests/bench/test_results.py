"""Targets, the plain answer, tables and the results file, on made-up figures."""

import csv
import json
import re

import pytest
from rich.console import Console

from yolo11_fast.bench import converge
from yolo11_fast.bench.answer import answer
from yolo11_fast.bench.parts import PARTS, jobs_of
from yolo11_fast.bench.plots import convergence_plot, ratio_plot
from yolo11_fast.bench.profiles import write_table
from yolo11_fast.bench.results import FORMAT, OURS, STOCK, Key, Results, Row
from yolo11_fast.bench.scenario import Scenario
from yolo11_fast.bench.tables import row_tables, target_table
from yolo11_fast.bench.targets import TARGETS, verdicts

NAME = "yolo11n-b16-640px"
MACHINE = {"gpu": "made up"}


def step(wall_ms, host_ms, peak_mib):
    return Row({"wall_ms": wall_ms, "host_ms": host_ms, "peak_mib": peak_mib, "images_per_s": 16000 / wall_ms})


def training(first, later, start_up_s):
    return Row({"first_images_per_s": first, "images_per_s": later, "start_up_s": start_up_s, "peak_mib": 1000})


ROWS = {
    Key("step", f"{NAME}-AdamW", STOCK): step(20, 20, 2000),
    Key("step", f"{NAME}-AdamW", OURS): step(5, 1, 1400),
    Key("step", f"{NAME}-AdamW", "compile"): step(12, 12, 2000),
    Key("step", f"{NAME}-AdamW", "compile reduce-overhead"): step(9, 2, 2000),
    Key("step", f"{NAME}-AdamW", "compile max-autotune"): Row(error="it failed"),
    Key("step", f"{NAME}-AdamW", "without graph"): step(15, 15, 2000),
    Key("train", NAME, STOCK): training(500, 500, 10),
    Key("train", NAME, OURS): training(1000, 3000, 15),
    Key("start-up", NAME, STOCK): Row({"start_up_s": 10}),
    Key("start-up", NAME, "empty cache"): Row({"start_up_s": 80}),
}


def test_ratios_are_against_the_best_baseline_and_beside_their_targets():
    found = {
        (each.target.metric, each.baseline, each.target.bound, round(each.value, 2), each.met)
        for each in verdicts(ROWS)
    }
    assert found == {
        ("wall_ms", STOCK, 4, 4, True),
        ("wall_ms", "compile reduce-overhead", 2, 1.8, False),
        ("peak_mib", STOCK, 1 / 0.75, 1.43, True),
        ("first_images_per_s", STOCK, 2, 2, True),
        ("images_per_s", STOCK, 3, 6, True),
        ("start_up_s", STOCK, 60, 70, False),
    }


def test_an_input_without_a_target_must_not_be_slower():
    [verdict] = verdicts({Key("op", "odd", STOCK): Row({"wall_ms": 1}), Key("op", "odd", OURS): Row({"wall_ms": 2})})
    assert (verdict.value, verdict.target.bound, verdict.met) == (0.5, 1, False)


def test_plain_answer():
    assert answer(ROWS, NAME) == [
        "A step with AdamW runs at 4.00× the speed of stock and 1.80× that of compiled stock, in 30% less memory.",
        "Training runs at 6.00× the speed of stock (2.00× in the first epoch), in 0% less memory, counting the images "
        "that it keeps on the GPU.",
        "The first epoch is now limited by the loader: 1000 images/s, where steps could take 3200.",
        "Later epochs are now limited by the GPU: Python takes 1.0 ms to queue a step of 5.0 ms.",
        "Start-up takes 5.0 s longer in this run, and is won back after 5,000 images: 10 s of stock training.",
        "Start-up takes 70.0 s longer with no kernels cached, and is won back after 70,000 images: 140 s of stock "
        "training.",
        "A step takes 3.00× as long without graph.",
    ]


def test_tables_and_plot_show_each_ratio_with_its_target():
    console, judged = Console(width=160), list(verdicts(ROWS))
    with console.capture() as captured:
        console.print(*row_tables(ROWS), target_table(judged))
    assert re.search(r"compile reduce-overhead +1\.80× +≥ 2× +missed", captured.get())
    assert re.search(r"accelerated +5\.000 +1\.000 +3,200 +1,400", captured.get())
    assert len(ratio_plot(judged, "made up").axes[0].patches) == 5


def test_every_target_has_the_jobs_that_it_compares(tmp_path):
    keys = [job.key for job in jobs_of(PARTS, Scenario(tmp_path))]
    for target in TARGETS:
        names = {key.name for key in keys if target.applies_to(key) and key.variant == target.variant}
        baselines = {key.name for key in keys if target.applies_to(key) and re.fullmatch(target.against, key.variant)}
        assert names, target
        assert names <= baselines, target


def test_results_file_is_added_to_only_by_the_same_machine(tmp_path):
    path = tmp_path / "results.json"
    results = Results(path, MACHINE, {}, rehearsal=False)
    results.rows.update(ROWS)
    results.save([verdict.as_json() for verdict in verdicts(ROWS)])
    assert json.loads(path.read_text())["format"] == FORMAT
    assert Results(path, MACHINE, {}, rehearsal=False).rows == ROWS
    with pytest.raises(ValueError, match=r"its machine is .*made up.*Choose another folder"):
        Results(path, {"gpu": "another"}, {}, rehearsal=False)
    path.write_text("{")
    with pytest.raises(ValueError, match="cannot add to"):
        Results(path, MACHINE, {}, rehearsal=False)


@pytest.mark.parametrize("figure", [None, "n/a"])
def test_a_figure_that_is_no_number_is_named(figure, tmp_path):
    results = Results(tmp_path / "results.json", {}, {}, False)
    results.rows[Key("op", "pool", OURS)] = Row({"wall_ms": figure})
    results.save([])
    with pytest.raises(ValueError, match="op pool: accelerated has a figure that is no number"):
        Results(results.path, {}, {}, False)


def test_format_1_still_loads(tmp_path):
    path = tmp_path / "results.json"
    path.write_text(
        """{"format": 1, "rehearsal": false, "machine": {"gpu": "made up"}, "arguments": {"model": "a-seg.yaml"},
        "rows": [{"kind": "val", "name": "a", "variant": "stock", "metrics": {"map": 0.5}, "series": {"ms": [1]},
        "notes": [], "error": null}], "targets": []}"""
    )
    rows = Results(path, MACHINE, {"model": "a-seg.yaml"}, rehearsal=False).rows
    assert rows == {Key("val", "a", STOCK): Row({"map": 0.5}, {"ms": [1]})}


def test_a_kernels_name_stays_text_in_a_spreadsheet(tmp_path):
    write_table(tmp_path / "profile.csv", {"=1+1": [1, 1], 'sum<a, "b">': [6]}, steps=2)
    rows = list(csv.reader((tmp_path / "profile.csv").read_text().splitlines()))
    assert rows[1:] == [["3.0", "0.5", 'sum<a, "b">'], ["1.0", "1", "'=1+1"]]


def test_a_classifier_that_guesses_has_not_learnt():
    rows = {
        Key("converge", "set", f"{variant} seed {seed}"): Row({"accuracy": 0.34}, {"accuracy": [0.34]})
        for variant in (STOCK, OURS)
        for seed in range(2)
    }
    [(passed, sentence)] = converge.judge(rows)
    assert not passed and "final accuracy" in sentence
    assert convergence_plot(rows).axes[0].get_ylabel() == "accuracy"


@pytest.mark.parametrize(
    ("stock", "ours", "passes", "words"),
    [
        ((0.50, 0.52, 0.54), (0.46, 0.48, 0.50), True, "as accurate as stock"),
        ((0.50, 0.52, 0.54), (0.44, 0.46, 0.48), False, "more than 3 standard errors below"),
        ((0.0, 0.0, 0.01), (0.0, 0.0, 0.01), False, "stock has not learnt"),
        ((0.5, 0.5, 0.5), (0.5,), False, "fewer than two finished seeds"),
    ],
)
def test_convergence_verdict(stock, ours, passes, words):
    rows = {
        Key("converge", "set", f"{variant} seed {seed}"): Row({"map": final}, {"map": [0, final]})
        for variant, finals in ((STOCK, stock), (OURS, ours))
        for seed, final in enumerate(finals)
    }
    [(passed, sentence)] = converge.judge(rows)
    assert passed == passes
    assert words in sentence
    assert len(convergence_plot(rows).axes[0].lines) == len(rows)
