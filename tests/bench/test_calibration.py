"""Calibration keeps the fastest right candidate, and its table is used whole or not at all."""

import json
import math

import pytest
import torch
from click.testing import CliRunner

from tests.support import detection_model, random_batch
from yolo11_fast import accelerate
from yolo11_fast.bench.examination import Examiner, OpCall, Stopwatch, seeing_op_calls
from yolo11_fast.cli import main
from yolo11_fast.ops import calibration, dispatch
from yolo11_fast.ops.calibration import Table, describe_gpu, own_table_path, read_table
from yolo11_kernels.choices import Question, choose
from yolo11_kernels.conv_bn_act import Geometry, plans
from yolo11_kernels.launch import Gpu

pytestmark = pytest.mark.gpu
SPLIT, FACTOR = Question("split", ()), Question("factor", (7,))


def doubled(x):
    """The factor 3 is wrong, and is offered only beneath another choice."""
    if dispatch.is_on(dispatch.Mode.TWINS):
        return 2 * x
    return x * (choose("factor", None, (7,), (2, 3, 2.0000001)) if choose("split", None, (), (False, True)) else 2)


class Scripted:
    """A stopwatch whose times follow from the choices in force."""

    def __init__(self, by_factor):
        self.by_factor = by_factor

    def microseconds(self, work):
        is_split = choose("split", None, (), (False, True))
        return self.by_factor[choose("factor", None, (7,), (2, 3, 2.0000001))] if is_split else 10


@pytest.mark.parametrize(
    ("times", "winners"),
    [
        ({2: 9, 3: 1, 2.0000001: 5}, {SPLIT: True, FACTOR: 2.0000001}),
        ({2: 9.9, 3: 1, 2.0000001: 9.85}, {SPLIT: False, FACTOR: 2}),
    ],
    ids=["clear winner", "within the noise"],
)
def test_the_fastest_right_candidate_wins(times, winners, device):
    examiner, call = Examiner(), OpCall(doubled, {"x": torch.randn(8, device=device, requires_grad=True)}, None)
    examiner.check(call, math.inf)
    examiner.measure(call, Scripted(times))
    assert examiner.winners == winners and list(examiner.rejected) == [(FACTOR, 3)]


def test_nothing_unchecked_is_timed(device):
    examiner, call = Examiner(), OpCall(doubled, {"x": torch.randn(8, device=device)}, None)
    examiner.check(call, deadline=0)
    examiner.measure(call, Scripted({2: 1}))
    assert examiner.winners == {SPLIT: False} and not examiner.microseconds[SPLIT]


def test_each_op_of_a_model_can_be_called_again_and_timed(device):
    model, batch, calls = accelerate(detection_model().to(device)), random_batch(device=device), {}
    with dispatch.twins():
        model(batch)
        with seeing_op_calls(lambda call: calls.setdefault(call.function.__name__, call)):
            model(batch)
        assert all(call.both_ways() for call in calls.values())
    assert set(calls) == {"write_conv_block", "sppf_pool", "psa_attention", "packed_detection_loss"}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), dispatch.strict():
        calls["sppf_pool"]()
        assert Stopwatch().microseconds(calls["sppf_pool"]) > 0


@pytest.fixture
def own_table(monkeypatch, tmp_path):
    monkeypatch.setenv("YOLO11_FAST_CALIBRATION", str(tmp_path))
    monkeypatch.setattr(calibration, "SHIPPED", tmp_path / "shipped")
    calibration.measured_choices.cache_clear()
    yield own_table_path(describe_gpu()[0])
    calibration.measured_choices.cache_clear()


def test_ones_own_table_comes_first_then_the_shipped_one_then_the_rule(own_table):
    gpu, capability = describe_gpu()
    shipped = {Question("a", (1,)): (2, 2), Question("b", ()): (2, 2), Question("gone", ()): (9, 9)}
    Table("a sibling", capability, shipped).save(calibration.SHIPPED / f"sm_{capability}.json")
    Table(gpu, capability, {Question("a", (1,)): (3, 3)}).save(own_table)
    asked = [("a", (1,)), ("b", ()), ("gone", ()), ("a", (2,))]
    assert [choose(name, 0, key, [(1, 1), (2, 2), (3, 3)])[0] for name, key in asked] == [3, 2, 1, 1]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:-9], "is damaged"),
        (lambda text: "[]", "is damaged"),
        (lambda text: json.dumps(json.loads(text) | {"format": 2}), "has format 2"),
        (lambda text: json.dumps(json.loads(text) | {"gpu": "GTX 1080"}), "another GPU"),
    ],
)
def test_a_table_that_cannot_be_used_is_named_and_the_defaults_run(spoil, message, own_table):
    Table(*describe_gpu(), {Question("a", ()): 2}).save(own_table)
    own_table.write_text(spoil(own_table.read_text()))
    with pytest.warns(RuntimeWarning, match=message):
        assert choose("a", 0, (), (1, 2)) == 1


def test_calibrate_does_not_write_over_a_table_that_it_cannot_read(tmp_path, forkserver):
    (table := tmp_path / "table.json").write_text('{"format": 2}')
    result = CliRunner().invoke(main, ["calibrate", "--table", str(table), "--output", str(tmp_path)])
    assert result.exit_code == 2 and "has format 2" in result.output and table.read_text() == '{"format": 2}'


def test_format_1_stays_readable(tmp_path):
    text = (
        '{"format": 1, "gpu": "G", "capability": 90, "choices": [["tile", [17, "x"], [64, true]], ["on", [], false]]}'
    )
    (path := tmp_path / "table.json").write_text(text)
    assert read_table(path, 90).answers == {Question("tile", (17, "x")): (64, True), Question("on", ()): False}


def test_the_shipped_table_still_names_candidates_of_the_convolutions():
    """A change of their keys or tiles would void it without a word."""
    answers = read_table(calibration.SHIPPED / "sm_90.json", 90).answers
    convolutions = {question: answer for question, answer in answers.items() if question.name.startswith("conv_")}
    for (name, key), answer in convolutions.items():
        bits, inputs, outputs, size, stride, groups, is_slice = key
        side = stride * 20 * 2 ** ((bits - 13) // 2)
        geometry = Geometry(16, inputs, side, side, outputs, size, stride, groups)
        found, candidates = plans._candidates(name.removeprefix("conv_"), geometry, bool(is_slice), Gpu(90, 132))
        assert found == key and answer in candidates
    assert len(convolutions) > 500
