from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from triton._C.libtriton import native_specialize_impl
from triton.backends.compiler import BaseBackend

from tests.launches import watch
from tests.ops.losses import UPRIGHT, assert_gives_stock_result, gradients, labels_of
from tests.support import assert_same, kernel_calls
from yolo11_fast import nn, ops
from yolo11_fast.ops import HeadLogits, Labels, LossSettings
from yolo11_fast.reference import detection_loss as reference
from yolo11_fast.reference.detection_loss import assignment
from yolo11_fast.reference.dfl_decode import joined
from yolo11_fast.reference.head import Logits
from yolo11_fast.verify.case import observe
from yolo11_fast.verify.compare import with_levels_joined
from yolo11_fast.verify.head_logits import Head
from yolo11_fast.verify.loss_rows import SMALL as USUAL
from yolo11_fast.verify.stock_losses import stock_loss
from yolo11_kernels.levels import describe_levels, describe_maps, shapes_of

pytestmark = pytest.mark.usefixtures("strict")
both = pytest.mark.parametrize("loss", [ops.detection_loss, reference.detection_loss], ids=["kernel", "twin"])
newest = pytest.mark.skipif(not UPRIGHT.min_side, reason="Ultralytics 8.3 has no such setting")
SMALL = Head(1, (32, 32), 3, strides=(8, 16))


def constant_logits(head, distance, device):
    """Every anchor predicts the same `distance` in cells, and the same scores."""
    boxes, classes = head.logits(torch.float32, device)
    bins = torch.where(torch.arange(head.reg_max, device=device) == distance, 0, -100.0).repeat(4)
    with torch.no_grad():
        for box, score in zip(boxes, classes, strict=True):
            box.copy_(bins[:, None, None]), score.zero_()
    return boxes, classes


def assert_equals_stock(loss, head, labels, settings=UPRIGHT, **weights):
    logits, seen = head.logits(torch.float32, labels.boxes.device), []
    arguments = (*logits, head.strides, labels, settings)
    with torch.nn.modules.module.register_module_forward_hook(lambda module, inputs, output: seen.append(output)):
        stock = stock_loss("detection_loss", *arguments, **weights)
    result = loss(*arguments, **weights)
    assert torch.equal(result.weights > 0, seen[0][2].sum(2) > 0)
    assert_gives_stock_result(result, stock, logits)


@pytest.mark.both_versions
@pytest.mark.parametrize(
    ("head", "counts", "changes"),
    [
        (Head(3, (96, 128), 5), (6, 0, 9), {}),
        (Head(1, (128, 128), 1, 20, (8, 16, 32, 64)), (5,), {"top_k": 13, "alpha": 1.0}),
        (Head(1, (64, 96), 2), (6,), {"top_k": 1, "box_gain": 1.0}),
        pytest.param(Head(1, (64, 96), 2, reg_max=1), (8,), {"top_k": 7, "second_top_k": 1}, marks=newest),
    ],
)
def test_kernel_equals_stock(head, counts, changes, device):
    assert_equals_stock(ops.detection_loss, head, head.labels(counts, device), UPRIGHT._replace(**changes))


@pytest.mark.both_versions
@pytest.mark.parametrize(
    "shapes", [{"class_weights": (20,)}, {"pos_weight": ()}, {"class_weights": (1, 1, 20), "pos_weight": (20,)}]
)
def test_the_weights_of_the_class_term_equal_stock(shapes, device):
    weights = {name: 50 ** torch.rand(shape, device=device) / 2 for name, shape in shapes.items()}
    assert_equals_stock(ops.detection_loss, USUAL, USUAL.labels((4, 2), device), **weights)


@both
@pytest.mark.parametrize(("min_side", "anchors"), [(0, (0, 1)), ((8, 16), (4, 1)), (16, (4, 4))])
def test_each_rule_of_widening(loss, min_side, anchors, device):
    head = Head(1, (64, 64), 2, strides=(8,))
    labels = labels_of([(0, 0, 13, 29, 19, 35), (0, 1, 37, 37, 47, 47)], head.size, device)  # 6 px and 10 px wide.
    assigned = loss(*constant_logits(head, 1, device), head.strides, labels, LossSettings(min_side=min_side)).assigned
    assert ((assigned == 0).sum(), (assigned == 1).sum()) == anchors


@pytest.mark.both_versions
def test_edges_exactly_on_anchors_are_treated_as_in_stock(device):
    rows = [(0, 0, 12, 20, 36, 44), (0, 1, 60, 12, 92, 28), (0, 1, 41, 49, 47, 55), (0, 0, 68, 36, 76, 60)]
    head = Head(1, (96, 160), 2)
    assert_equals_stock(ops.detection_loss, head, labels_of(rows, head.size, device), UPRIGHT._replace(top_k=13))


@both
@pytest.mark.gpu
@pytest.mark.both_versions
@pytest.mark.parametrize("counts", [(1, 0, 2000, 3), (5000,)])
def test_crowded_images_equal_stock(loss, counts, device, monkeypatch):
    monkeypatch.setattr(assignment, "PAIRS_AT_ONCE", 2**18)  # So that the twin takes them in several parts.
    head = Head(len(counts), (160, 192), 20)
    assert_equals_stock(loss, head, head.labels(counts, device))


@settings(max_examples=4)
@given(
    st.builds(
        Head,
        batch=st.integers(1, 2),
        size=st.tuples(st.integers(9, 70), st.integers(9, 70)),
        classes=st.integers(1, 20),
        reg_max=st.sampled_from([1, 5, 16]),
        strides=st.sampled_from([(8,), (8, 16), (6, 20)]),
        layout=st.sampled_from(["channels_last", "nchw", "joined", "cropped"]),
    ),
    st.tuples(st.integers(1, 40), st.none() | st.integers(1, 4), *map(st.sampled_from, ([0, 0.5], [0, 6], [None, 0]))),
)
def test_any_shape_layout_and_top_k(device, head, rules):
    torch.manual_seed(0)
    settings = LossSettings(*rules)
    names = "box_logits", "class_logits"
    inputs = dict(zip(names, head.logits(torch.float32, device), strict=True))
    arguments = {"strides": head.strides, "labels": head.labels([3] * head.batch, device), "settings": settings}
    ours, twin = (observe(partial(run, **arguments), inputs) for run in (ops.detection_loss, reference.detection_loss))
    assert_same(with_levels_joined(ours), with_levels_joined(twin))


@both
def test_ties_go_to_the_first_anchor_and_the_first_label(loss, device):
    head = Head(1, (64, 64), 2, strides=(8,))
    labels = labels_of([(0, 1, 16, 16, 48, 48), (0, 0, 16, 16, 48, 48)], head.size, device)
    result = loss(*constant_logits(head, 2, device), head.strides, labels, LossSettings(top_k=3))
    assert (result.assigned[0] + 1).nonzero().flatten().tolist() == [27, 28, 35]  # The fourth of the centre is 36.
    assert result.assigned.max() == 0


@both
def test_a_contested_anchor_goes_to_the_closest_label_even_if_that_did_not_pick_it(loss, device):
    head = Head(1, (64, 64), 2, strides=(8,))
    boxes, classes = constant_logits(head, 2, device)
    with torch.no_grad():
        classes[0][0, 1, 3, 3] = -30  # The label of class 1 fits anchor 27 best, but picks another.
    labels = labels_of([(0, 0, 14, 14, 42, 42), (0, 0, 15, 15, 41, 41), (0, 1, 12, 12, 44, 45)], head.size, device)
    result = loss(boxes, classes, head.strides, labels, LossSettings(top_k=1))
    assert result.assigned[0, 27] == 2
    assert result.assigned[result.assigned >= 0].tolist() == [2, 2]


@both
def test_ties_at_zero_assign_only_the_first_anchors_and_give_them_no_weight(loss, device):
    head = Head(2, (64, 64), 1, strides=(8,))
    rows = [(0, 0, 50, 50, 54, 54), (1, 0, 50, 50, 54, 54), (1, 0, 0, 0, 24, 16), (1, 0, 16, 0, 40, 7)]
    result = loss(*constant_logits(head, 0, device), head.strides, labels_of(rows, head.size, device), LossSettings(4))
    assert result.assigned[1, :5].tolist() == [2, 2, 1, 3, -1]  # The contested one goes to its image's first label.
    assert (result.assigned >= 0).sum() == 4
    assert not result.weights.any()


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("rules", [UPRIGHT, LossSettings(1), LossSettings(30, 12), LossSettings(128, 128)])
def test_boxes_over_many_rounds_are_assigned_alike_in_any_order(rules, reverse, device):
    head = Head(1, (192, 192), 20)
    labels = labels_of([(0, 1, 1, 1, 190, 191), (0, 2, 30, 9, 180, 170), (0, 3, 0, 0, 150, 99)], head.size, device)
    arguments = (*head.logits(torch.float32, device), head.strides, labels, rules)
    with watch(reverse=reverse):
        assert_same(ops.detection_loss(*arguments), reference.detection_loss(*arguments))


@both
@pytest.mark.parametrize(("second_top_k", "kept"), [(None, [1, 2, 3, 70]), (3, [1, 70]), (1, [70])])
def test_a_large_box_fills_its_picks_up_with_the_first_anchors_inside_it(loss, second_top_k, kept, device):
    head = Head(1, (128, 128), 2, strides=(8,))
    boxes, classes = constant_logits(head, 6, device)
    with torch.no_grad():
        classes[0].fill_(-torch.inf)[0, 0, 4, 6] = 0  # Only anchor 70 has an alignment. Anchor 0 lies outside.
    labels = labels_of([(0, 0, 9, 0, 128, 128)], head.size, device)
    result = loss(boxes, classes, head.strides, labels, LossSettings(5, second_top_k))
    assert (result.assigned[0] == 0).nonzero().flatten().tolist() == kept


def test_padding_and_the_order_and_dtype_of_labels_change_nothing(device):
    head = Head(2, (32, 32), 3)
    logits, labels = head.logits(torch.float32, device), head.labels((2, 2), device)
    order = torch.tensor([4, 3, 0, 4, 2, 1], device=device)
    images, classes, boxes = (torch.cat((column, torch.full_like(column[:1], -1)))[order] for column in labels)
    plain = ops.detection_loss(*logits, head.strides, labels)
    padded = ops.detection_loss(*logits, head.strides, Labels(images.long(), classes.short(), boxes.T.contiguous().T))
    assert torch.equal(padded.terms, plain.terms)
    assert torch.equal(order[padded.assigned].where(padded.assigned >= 0, -1), plain.assigned.long())


@pytest.mark.parametrize("packing", ["anchors", "channels"])
def test_packed_logits_get_one_packed_gradient(packing, device):
    logits, labels = SMALL.logits(torch.float32, device), SMALL.labels([2], device)
    if packing == "anchors":
        packed = HeadLogits.joined_anchors(*map(joined, logits), SMALL.shapes)
    else:
        packed = HeadLogits.joined_channels([torch.cat(pair, 1) for pair in zip(*logits, strict=True)], 16)
    terms = ops.packed_detection_loss(packed, SMALL.strides, labels).terms
    assert {node for node, _ in terms.grad_fn.next_functions if node} == {tensor.grad_fn for tensor in packed.tensors}
    expected = reference.detection_loss(*logits, SMALL.strides, labels).terms
    assert_same(gradients(terms.sum(), logits), gradients(expected.sum(), logits))


@both
def test_fp16_logits_and_a_600_px_box(loss, device):
    head = Head(1, (640, 640), 1, reg_max=1, strides=(640,))
    boxes = torch.tensor([320, 320, 280, 280], device=device).view(1, 4, 1, 1).div(640).half()
    labels = labels_of([(0, 0, 10, 10, 610, 610)], head.size, device)
    result = loss([boxes], [torch.zeros_like(boxes[:, :1])], head.strides, labels)
    assert result.weights.item() == pytest.approx(
        0.9360 - 200 / (2 * 610**2), abs=1e-4
    )  # IoU, less CIoU's offset term.


@both
@pytest.mark.parametrize("corners", [(4, 4, 20, 20), (12, 4, 12, 20), (4, 12, 20, 12), (12, 12, 12, 12)])
def test_exact_and_degenerate_targets_stay_finite(loss, corners, device):
    logits = constant_logits(SMALL, 1, device)
    result = loss(*logits, SMALL.strides, labels_of([(0, 1, *corners)], SMALL.size, device))
    assert all(tensor.isfinite().all() for tensor in (result.terms, *gradients(result.terms.sum(), logits)))


@both
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("part", "value"),
    [(0, torch.nan), (1, torch.nan), (0, torch.inf), (0, -torch.inf), (1, torch.inf), (1, -torch.inf)],
)
def test_logits_that_are_not_finite(loss, part, value, device):
    logits = constant_logits(SMALL, 1, device)
    with torch.no_grad():
        logits[part][0][0, 2, 1, 1] = value
    with watch():
        terms = loss(*logits, SMALL.strides, labels_of([(0, 2, 2, 2, 24, 24)], SMALL.size, device)).terms
        finite = all(gradient.isfinite().all() for gradient in gradients(terms.sum(), logits))
    assert finite == (value == -torch.inf or (part, value) == (1, torch.inf))


@both
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [
        *((0, value, "image index") for value in (1, -2, 0.5, torch.nan)),
        *((1, value, "class index") for value in (3, -1, torch.nan)),
        *((2, value, "box that is not finite") for value in (torch.nan, torch.inf, 1e38)),
    ],
)
def test_a_bad_label_poisons_the_result_and_is_named(loss, column, value, cause, device):
    head = Head(1, (16, 16), 3, strides=(8,))
    logits, labels = head.logits(torch.float32, device), head.labels([2], device)
    labels[column][1] = value
    with watch():
        result = loss(*logits, head.strides, labels)
        assert all(tensor.isnan().all() for tensor in (result.terms, *gradients(result.terms.sum(), logits)))
    with pytest.raises(ValueError, match=cause):
        result.check_labels()


@both
@pytest.mark.parametrize("batch", [0, 1])
def test_no_labels_still_give_every_logit_a_gradient(loss, batch, device):
    head = Head(batch, (32, 32), 3)
    logits = head.logits(torch.float32, device)
    result = loss(*logits, head.strides, head.labels([0] * batch, device))
    of_boxes, of_classes = gradients(result.terms.sum(), logits)
    result.check_labels()
    assert not of_boxes.any() and not result.terms[::2].any()
    torch.testing.assert_close(of_classes, 0.5 * joined(logits[1]).sigmoid())


@pytest.mark.virtual_gpu
def test_bytes_grow_with_anchors_plus_covered_cells():
    def bytes_moved(side, count):
        head = Head(1, (side, side))
        labels = labels_of([(0, 0, 20, 20, 50, 50)] * count, head.size, "cuda")
        with watch() as launches:
            ops.detection_loss(*head.logits(torch.float16, "cuda"), head.strides, labels).terms.sum().backward()
        return sum(launch.bytes_loaded + launch.bytes_stored for launch in launches)

    few = bytes_moved(128, 2)
    assert bytes_moved(128, 5) - few == pytest.approx(bytes_moved(64, 5) - bytes_moved(64, 2), rel=0.1)
    assert few < 1.2 * 336 * (2 * 144 + 80) * 2


@pytest.mark.parametrize("classes", [3, 80, 600])
def test_image_size_does_not_specialise_the_kernels(classes):
    def specialisation(head):
        levels = [torch.empty(head.batch, *shape, classes).permute(0, 3, 1, 2) for shape in head.shapes]
        arguments = describe_levels(shapes_of(levels), head.strides), describe_maps(levels)
        return native_specialize_impl(BaseBackend, arguments, False, True, True)

    first, *others = (specialisation(Head(*sizes)) for sizes in ((1, (32, 32)), (16, (128, 128)), (3, (96, 160))))
    assert others == [first, first]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": (torch.zeros(1),) * 3}, r"labels: expected Labels\(images, classes, boxes\), got tuple"),
        ({"images": torch.zeros(2)}, r"labels.images: expected shape \(1,\), got \(2,\)"),
        ({"classes": [0]}, "labels.classes: expected a tensor of numbers"),
        ({"classes": torch.zeros(1, device="meta")}, "labels.classes: expected a tensor on cpu"),
        ({"boxes": torch.zeros(1, 5)}, r"labels.boxes: expected shape \(1, 4\), got \(1, 5\)"),
        ({"boxes": torch.zeros(1, 4).long()}, "labels.boxes: expected a floating-point tensor"),
        ({"settings": LossSettings(129)}, "settings.top_k: expected an integer from 1 to 128, got 129"),
        ({"settings": LossSettings(second_top_k=0)}, "settings.second_top_k: expected an integer"),
        (
            {"settings": LossSettings(alpha=torch.nan)},
            "settings.alpha: expected a finite number, zero or more, got nan",
        ),
        ({"class_weights": torch.ones(4)}, r"class_weights: expected shape \(3,\), got \(4,\)"),
        ({"class_weights": torch.ones(3, requires_grad=True)}, "class_weights: expected fixed weights"),
        ({"pos_weight": torch.ones(3, 1)}, r"pos_weight: expected shape \(3,\), got \(3, 1\)"),
        (
            {"assign_from": HeadLogits.by_level(*SMALL.logits(torch.float32, "cpu")[:1] * 2)},
            "assign_from: expected shape",
        ),
        ({"class_logits": None}, "class_logits: expected 2 levels, got 0"),
        ({"strides": (8,)}, "strides: expected one for each of the 2 levels, got 1"),
    ],
)
def test_bad_input_is_named(changes, message):
    boxes, classes = SMALL.logits(torch.float32, "cpu")
    labels = SMALL.labels([1], "cpu")._replace(**{name: changes[name] for name in Labels._fields if name in changes})
    arguments = {"box_logits": boxes, "class_logits": classes, "strides": SMALL.strides, "labels": labels}
    with pytest.raises((TypeError, ValueError), match=message):
        ops.detection_loss(**arguments | {name: changes[name] for name in changes if name not in Labels._fields})
    assert not kernel_calls("detection_loss")


@pytest.mark.both_versions
@pytest.mark.parametrize("assigned_by", [None, "auxiliary"])
def test_a_six_input_head_trains_as_stock_losses_whose_assigner_sees_the_chosen_branch(assigned_by, device):
    logits = {name: Logits(*USUAL.logits(torch.float32, device)) for name in ("one2many", "auxiliary")}
    labels, seen = USUAL.labels((4, 2), device), []
    branches = {"one2many": nn.Branch(UPRIGHT), "auxiliary": nn.Branch(UPRIGHT._replace(top_k=13), 0.25, assigned_by)}

    def show_the_first_predictions(module, inputs):
        if not hasattr(module, "topk") or assigned_by:
            return inputs
        seen.append(inputs)
        return seen[0]

    with torch.nn.modules.module.register_module_forward_pre_hook(show_the_first_predictions):
        main, auxiliary = (
            stock_loss("detection_loss", *logits[name], USUAL.strides, labels, branches[name].settings)[0]
            for name in logits
        )
    loss, expected = nn.DetectLoss(USUAL.strides, branches), (main + 0.25 * auxiliary) / USUAL.batch
    predictions = [levels for pair in logits.values() for levels in pair]
    expected = expected, gradients(expected, predictions)
    for outputs in (logits, {name: pair.concatenated() | {"feats": pair.boxes} for name, pair in logits.items()}):
        total = loss(outputs, labels).sum()
        assert_same((total, gradients(total, predictions)), expected)
    assert kernel_calls("detection_loss") == 4
    assert loss(logits, labels._replace(classes=labels.classes + 20)).isnan().all()
    with pytest.raises(ValueError, match="class index"):
        loss.check_labels()


@pytest.mark.real_gpu
def test_20000_boxes_take_megabytes(device):
    head = Head(1, (1280, 1280))
    logits, labels = head.logits(torch.float16, device), head.labels([20000], device)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    assert ops.detection_loss(*logits, head.strides, labels).terms.isfinite().all()
    assert torch.cuda.max_memory_allocated() - before < 5 * 2**20
