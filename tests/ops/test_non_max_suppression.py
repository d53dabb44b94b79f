"""NMS against torchvision class by class, against Ultralytics, and on the inputs that Ultralytics gets wrong."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.ops import box_convert, nms
from ultralytics.utils.metrics import batch_probiou

from tests.launches import watch
from tests.support import OLDEST, kernel_calls
from yolo11_fast import ops
from yolo11_fast.integration.inference.suppression import stock_non_max_suppression
from yolo11_fast.ops import dispatch
from yolo11_fast.verify.graph_safety import forbid_host_sync
from yolo11_fast.verify.head_logits import Head
from yolo11_fast.verify.predictions import crowded_predictions

CPU = torch.device("cpu")


@pytest.fixture(params=["kernel", "twin"])
def either(request):
    with dispatch.strict() if request.param == "kernel" else dispatch.twins():
        yield


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def rows_of(*arguments, **options):
    return ops.padded_non_max_suppression(*arguments, **options).by_image()[0]


def one_image(*anchors, device):
    """From rows of x, y, width, height and scores."""
    return torch.tensor(anchors, dtype=torch.float32, device=device).T[None]


def by_torchvision(
    image, conf_thres, iou_thres, classes=None, agnostic=False, multi_label=False, max_det=300, max_nms=30000
):
    boxes, scores = box_convert(image[:4].T.float().cpu(), "cxcywh", "xyxy"), image[4:].T.float().cpu()
    pairs = [
        (anchor, label)
        for anchor, row in enumerate(scores.tolist())
        for label in (range(len(row)) if multi_label else [row.index(max(row))])
        if row[label] > conf_thres and (classes is None or label in classes)
    ]
    anchors, labels = torch.tensor(pairs, dtype=torch.int64).view(-1, 2).T
    order = scores[anchors, labels].argsort(descending=True, stable=True)[:max_nms]
    anchors, labels = anchors[order], labels[order]
    is_kept = torch.zeros(len(order), dtype=torch.bool)
    for label in [None] if agnostic else labels.unique():
        ranks = torch.arange(len(order)) if agnostic else (labels == label).nonzero()[:, 0]
        is_kept[ranks[nms(boxes[anchors[ranks]], -ranks.float(), iou_thres)]] = True
    anchors, labels = anchors[is_kept][:max_det], labels[is_kept][:max_det]
    return torch.column_stack((boxes[anchors], scores[anchors, labels], labels)), anchors


def assert_like_torchvision(prediction, **arguments):
    rows, indices = ops.non_max_suppression(prediction, return_idxs=True, **arguments)
    assert_equal(list(zip(rows, indices, strict=True)), [by_torchvision(image, **arguments) for image in prediction])
    return rows


@settings(max_examples=30)
@given(
    seed=st.integers(0, 999),
    anchors=st.sampled_from([100, 65, 7, 1]),
    nc=st.sampled_from([3, 1, 17]),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    score_steps=st.sampled_from([4, 2**20]),
    arguments=st.fixed_dictionaries(
        {
            "conf_thres": st.sampled_from([0.25, 0.0, 0.75]),
            "iou_thres": st.sampled_from([0.5, 0.0, 0.25, 0.7, 1.0]),
            "classes": st.sampled_from([None, [0], [2, 1, 16, 99]]),
            "agnostic": st.booleans(),
            "multi_label": st.booleans(),
            "max_det": st.sampled_from([300, 1, 64]),
            "max_nms": st.sampled_from([200, 1, 30]),
        }
    ),
)
def test_equals_torchvision_class_by_class(device, seed, anchors, nc, dtype, score_steps, arguments):
    """Small whole boxes, some empty, and coarse scores: IoUs meet the threshold exactly, and scores tie."""
    torch.manual_seed(seed)
    scores = torch.randint(score_steps + 1, (1, nc, anchors)) / score_steps
    prediction = torch.cat((torch.randint(9, (1, 4, anchors)), scores), 1).to(device, dtype)
    for mode in (dispatch.strict, dispatch.twins):
        with mode():
            assert_like_torchvision(prediction, **arguments)


@pytest.mark.parametrize("scores", ["spread", "equal"])
def test_selection_is_exact_over_several_chunks_of_an_overflowing_list(scores, device, strict):
    prediction = crowded_predictions(1, 80, 32, 2560, 0.001, device=device)
    if scores == "equal":
        prediction[:, 4:] = 0.5
    (rows,) = assert_like_torchvision(prediction, conf_thres=0.001, iou_thres=0.3, multi_label=True, max_nms=1100)
    assert 32 < len(rows) < 300  # So every one of the 1,100 was looked at.


def test_a_chain_of_overlaps_keeps_every_other_box(device, either):
    """Each box overlaps only its neighbours, so each choice depends on all before it."""
    prediction = one_image(*[(4 * step, 0, 10, 10, 0.9 - step / 200) for step in range(70)], device=device)
    _, (indices,) = ops.non_max_suppression(prediction, iou_thres=0.3, return_idxs=True)
    assert indices.tolist() == list(range(0, 70, 2))


@pytest.mark.both_versions
@pytest.mark.parametrize(
    "arguments",
    [
        {"nc": 4},
        {"nc": 4, "classes": [1, 3], "agnostic": True},
        {"nc": 4, "conf_thres": 0.001, "iou_thres": 0.7, "multi_label": True, "max_det": 20, "max_nms": 50},
    ],
)
def test_equals_ultralytics_and_leaves_its_input_alone(arguments, device, either):
    prediction = crowded_predictions(2, 60, 4, 100, 0.1, extra=3, device=device)
    prediction[:, :4].round_()  # Stock's class offset rounds coordinates.
    prediction[1, 4:8] = 0
    before = prediction.clone()
    got = ops.non_max_suppression((prediction, "the head's other outputs"), **arguments)
    assert_equal(prediction, before)
    assert_equal(got, stock_non_max_suppression(prediction, **arguments))
    assert len(got[0]) > 2


@pytest.mark.skipif(OLDEST, reason="its NMS has neither argument")
@pytest.mark.parametrize("classes", [None, 1, [0, 2], torch.tensor([2]), []], ids=str)
def test_end2end_rows_are_filtered_as_by_ultralytics_without_a_host_read(classes, device):
    rows = torch.rand(3, 20, 8, device=device).half()
    rows[..., 5] = torch.randint(3, (3, 20))
    rows[0, :3, 4], rows[1, :, 4] = torch.nan, 0
    arguments = {"end2end": True, "max_det": 7, "classes": classes.tolist() if torch.is_tensor(classes) else classes}
    expected = stock_non_max_suppression(rows, return_idxs=True, **arguments)
    assert_equal(ops.non_max_suppression(rows, return_idxs=True, **arguments | {"classes": classes}), expected)
    with forbid_host_sync():
        padded = ops.padded_non_max_suppression(rows, **arguments)
    assert not padded.rows[1].any() and (padded.indices[1] == -1).all()


@pytest.mark.both_versions
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_stock_rounding_equals_ultralytics_where_exact_geometry_does_not(dtype, device, either):
    """Small boxes of the last classes lose the most by their offset. One score is 0.2 only after rounding to fp16."""
    prediction = crowded_predictions(1, 200, 80, 200, 0.2, device=device)
    prediction[:, :2], prediction[:, 2:4] = 500 + prediction[:, :2] / 100, prediction[:, 2:4] / 100
    prediction[:, 4:] = 0
    prediction[:, -1] = torch.linspace(0.9, 0.2, 200)
    arguments = {"prediction": prediction.to(dtype), "conf_thres": 0.1999, "iou_thres": 0.7, "multi_label": True}
    expected = stock_non_max_suppression(**arguments)
    assert_equal(rows_of(**arguments, stock_rounding=True), expected)
    assert not torch.equal(ops.non_max_suppression(**arguments)[0], expected[0])


def rotated_predictions(device):
    return crowded_predictions(2, 150, 15, 330, 0.001, extra=1, rotated=True, device=device)


@pytest.mark.both_versions
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "arguments",
    [
        {"iou_thres": 0.7},
        {"iou_thres": 0.05, "agnostic": True},
        {"iou_thres": 0.7, "max_det": 20},
        {"iou_thres": 0.3, "max_nms": 90},
        {"iou_thres": 0.9, "multi_label": False, "classes": list(range(10))},
    ],
    ids=str,
)
def test_rotated_boxes_equal_ultralytics(arguments, device, either):
    """With specks and needles, which overlap what is far away, since their ProbIoU is all rounding."""
    prediction = rotated_predictions(device)
    prediction[1, 2:4, :6], prediction[1, 2, 6:12] = 1e-3, 0.05
    arguments = {"conf_thres": 0.001, "multi_label": True, "nc": 15, "rotated": True} | arguments
    got = rows_of(prediction, **arguments, suppress_equal=OLDEST)
    assert_equal(got, stock_non_max_suppression(prediction, **arguments))
    assert all(4 < len(rows) < 300 for rows in got)


def test_a_suppressed_rotated_box_still_suppresses(device, either):
    """Each box overlaps only its neighbours. Greedy NMS would keep every other one."""
    prediction = rotated_predictions(device)[:1].zero_()
    prediction[0, 0], prediction[0, 2:4], prediction[0, 4] = 4 * torch.arange(150), 10, torch.linspace(0.9, 0.5, 150)
    _, (indices,) = ops.non_max_suppression(prediction, iou_thres=0.4, nc=15, rotated=True, return_idxs=True)
    assert indices.tolist() == [0]


@pytest.mark.parametrize(("suppress_equal", "kept"), [(False, 2), (True, 1)])
def test_an_iou_equal_to_the_threshold(suppress_equal, kept, device, either):
    prediction = one_image((4, 4, 8, 8, 0.9), (4, 2, 8, 4, 0.8), device=device)
    assert len(rows_of(prediction, iou_thres=0.5, suppress_equal=suppress_equal)[0]) == kept


@pytest.mark.real_gpu  # Elsewhere, PyTorch's logarithm and exponential are the CPU's.
def test_rotated_boxes_are_suppressed_at_the_last_bit_of_the_probiou_of_ultralytics(device, strict):
    boxes = torch.tensor([300, 300, 80, 30, 0.7], device=device) * (1 + 0.05 * torch.randn(200, 2, 5, device=device))
    for pair in boxes:
        iou = batch_probiou(pair[:1], pair[1:]).item()
        prediction = torch.column_stack((pair[:, :4], pair.new_tensor([0.9, 0.8]), pair[:, 4])).T[None]
        rules = {"iou_thres": iou, "nc": 1, "rotated": True}
        assert [len(rows_of(prediction, **rules, suppress_equal=on)[0]) for on in (False, True)] == [
            2,
            1,
        ]


def test_thresholds_and_counts_may_be_tensors_or_numpy_numbers(device, either):
    prediction = one_image((4, 4, 8, 8, 0.9), (4, 2, 8, 4, 0.8), (40, 4, 8, 8, 0.7), (80, 4, 8, 8, 0.3), device=device)
    arguments = {
        "conf_thres": torch.tensor(0.5, device=device),
        "iou_thres": np.array([0.4]),
        "max_det": torch.tensor(3),
    }
    assert ops.non_max_suppression(prediction, **arguments, return_idxs=True)[1][0].tolist() == [0, 2]


def test_classes_are_compared_and_not_moved_apart(device, either):
    prediction = one_image((7780, 7780, 40, 40, 0.9, 0), (100, 100, 40, 40, 0, 0.8), device=device)
    assert ops.non_max_suppression(prediction)[0][:, 5].tolist() == [0, 1]


def test_six_anchors_are_not_taken_for_end2end_output(device, either):
    prediction = one_image(*[(50 * (anchor // 2), 0, 40, 40, 0.9, 0.1) for anchor in range(6)], device=device)
    assert ops.non_max_suppression(prediction, return_idxs=True)[1][0].tolist() == [0, 2, 4]


@pytest.mark.parametrize(("iou_thres", "kept"), [(0.9359, 1), (0.9361, 2)])
def test_geometry_of_fp16_boxes_is_fp32(iou_thres, kept, device, either):
    """These areas overflow fp16, and the IoU is 0.9360."""
    prediction = one_image((300, 300, 600, 600, 0.9), (310, 310, 600, 600, 0.8), device=device).half()
    (rows,) = ops.non_max_suppression(prediction, iou_thres=iou_thres)
    assert len(rows) == kept and rows.dtype == torch.float32


@pytest.mark.filterwarnings("ignore:invalid value encountered")
@pytest.mark.parametrize("multi_label", [False, True])
def test_nan_scores_are_dropped_and_broken_boxes_suppress_nothing(multi_label, device, either):
    nan, inf = torch.nan, torch.inf
    prediction = one_image(
        (0, 0, 10, 10, nan, -nan),
        (nan, 0, 10, 10, inf, -inf),
        (0, 0, inf, inf, 0.9, 0),
        (0, 0, -10, -10, 0.8, -1),
        (0, 0, 10, 10, 0.7, nan),
        (0, 0, 10, 10, 0.6, 0),
        device=device,
    )
    assert ops.non_max_suppression(prediction, multi_label=multi_label, return_idxs=True)[1][0].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("shape", "arguments"),
    [((0, 6, 9), {}), ((2, 6, 0), {}), ((2, 6, 9), {"max_det": 0}), ((2, 6, 9), {"conf_thres": 1})],
)
def test_nothing_to_find(shape, arguments, device, either):
    rows = ops.non_max_suppression(torch.ones(shape, device=device), **arguments)
    assert [image.shape for image in rows] == [(0, 6)] * shape[0]


def test_output_is_no_larger_than_the_candidates_could_fill(device, either):
    padded = ops.padded_non_max_suppression(torch.rand(1, 6, 9, device=device), max_det=10**12, max_nms=10**12)
    assert padded.rows.shape == (1, 9, 6)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"conf_thres": 1.5}, ValueError, "conf_thres: expected a number from 0 to 1, got 1.5"),
        ({"iou_thres": -0.1}, ValueError, "iou_thres"),
        ({"iou_thres": torch.nan}, ValueError, "iou_thres"),
        ({"max_det": -1}, ValueError, "max_det"),
        ({"max_nms": 1.5}, ValueError, "max_nms"),
        ({"nc": 3}, ValueError, r"prediction: .* nc=3, got \(1, 6, 5\)"),
        ({"classes": ["person"]}, ValueError, "classes"),
        ({"conf_thres": torch.rand(2)}, ValueError, "conf_thres: expected a number"),
        ({"rotated": True}, ValueError, "nc: expected fewer than 2 classes, since a rotated box has its angle"),
        ({"end2end": True}, ValueError, "prediction: .* end2end"),
        ({"prediction": torch.rand(6, 5)}, ValueError, "prediction: expected shape"),
        ({"prediction": torch.rand(1, 4, 5)}, ValueError, "prediction: expected shape"),
        ({"prediction": torch.ones(1, 6, 5, dtype=torch.int32)}, TypeError, "prediction"),
        ({"prediction": []}, TypeError, "prediction"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        ops.non_max_suppression(**{"prediction": torch.rand(1, 6, 5)} | arguments)


@pytest.mark.virtual_gpu
def test_launches_are_the_same_for_any_batch_and_the_list_form_reads_once(strict, monkeypatch):
    reads, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: reads.append(tensor.shape) or tolist(tensor))
    for batch in (1, 3):
        with watch() as launches:
            ops.non_max_suppression(torch.rand(batch, 7, 9).cuda(), multi_label=True, max_nms=10)
        assert [launch.name for launch in launches] == ["list_candidates", "refill_overflowed", "suppress"]
    assert reads == [(1,), (3,)]


def test_logits_give_what_decode_and_nms_give(device, strict):
    head = Head(2, (64, 64), classes=5)
    boxes, scores = head.logits(torch.float32, device)
    arguments = {"conf_thres": 0.1, "multi_label": True, "classes": [0, 1, 3]}
    got = ops.detect_from_logits(boxes, scores, head.strides, **arguments)
    expected = ops.padded_non_max_suppression(ops.dfl_decode(boxes, head.strides, scores), **arguments)
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-3)
    assert got.counts.min() > 10 and kernel_calls("detect_from_logits")


@pytest.mark.virtual_gpu
def test_logits_of_anchors_under_the_threshold_are_not_decoded(strict):
    head = Head(1, (128, 128), classes=2)
    boxes, scores = head.logits(torch.float32, "cuda")
    with watch() as launches:
        assert 0 < ops.detect_from_logits(boxes, scores, head.strides, conf_thres=0.8).counts < 20
    assert launches[-1].bytes_loaded < sum(level.nbytes for level in boxes) / 10


def test_no_image_is_dropped_however_long_it_takes():
    """As (32, 84, 48384) at 0.001 does to stock's time limit, which here has run out before the first image."""
    prediction = crowded_predictions(1, 500, 4, 2000, 0.001, device=CPU).expand(4, -1, -1)
    with dispatch.twins():
        rows = ops.non_max_suppression(prediction, 0.001, multi_label=True, max_det=10, max_time_img=-10)
    assert [len(image) for image in rows] == [10] * 4


@pytest.mark.real_gpu
def test_every_image_of_a_huge_batch_is_done_in_little_memory(device, strict):
    prediction = crowded_predictions(32, 48384, 80, 80 * 48384, 0.001, device=device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    rows = ops.non_max_suppression(prediction, 0.001, 0.7, multi_label=True)
    assert torch.cuda.max_memory_allocated(device) - before < 32 << 20
    assert [len(image) for image in rows] == [300] * 32
    with dispatch.twins():
        assert_equal(rows[-1:], ops.non_max_suppression(prediction[-1:], 0.001, 0.7, multi_label=True))


@pytest.mark.real_gpu
def test_many_detections_equal_torchvision_in_every_run(device, strict):
    """Long lists, many tiles and many kept rows are where threads of one program could race."""
    prediction = crowded_predictions(2, 8400, 8, 30000, 0.001, device=device)
    arguments = {"conf_thres": 0.001, "iou_thres": 0.7, "multi_label": True, "max_det": 30000}
    rows = assert_like_torchvision(prediction, **arguments)
    for _ in range(10):
        assert_equal(ops.non_max_suppression(prediction, **arguments), rows)
