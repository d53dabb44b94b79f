import math

import pytest
import torch

from tests.launches import watch
from tests.ops.losses import ORIENTED, ROTATED, against_stock, assert_gives_stock_result, gradients, labels_of, padded
from tests.support import assert_same, kernel_calls
from yolo11_fast import ops
from yolo11_fast.ops import HeadLogits, Labels, OrientedSettings, dispatch
from yolo11_fast.reference.dfl_decode import joined
from yolo11_fast.verify.head_logits import Head
from yolo11_fast.verify.loss_rows import SMALL
from yolo11_fast.verify.stock_losses import stock_loss

pytestmark = pytest.mark.usefixtures("strict")
both = pytest.mark.parametrize("mode", [dispatch.strict, dispatch.twins], ids=["kernel", "twin"])
HEAD = Head(3, (128, 192), 20)


def predict(head, device):
    return [*head.logits(torch.float32, device), head.outputs(1, torch.float32, device)]


def run(head, predictions, labels, own=ORIENTED):
    return ops.oriented_loss(HeadLogits.by_level(*predictions[:2]), predictions[2], head.strides, labels, ROTATED, own)


def assert_equals_stock(head, labels):
    predictions = predict(head, labels.boxes.device)
    stock = stock_loss("oriented_loss", *predictions[:2], head.strides, labels, outputs=predictions[2])
    result = run(head, predictions, labels)
    assert_gives_stock_result(result, stock, predictions)
    assert kernel_calls("oriented_loss")
    return result


@against_stock
@pytest.mark.parametrize("counts", [(5, 0, 9), (0, 0, 0), (2, 1000, 0)])
def test_equals_stock(counts, device):
    assert_equals_stock(HEAD, HEAD.labels(counts, device, rotated=True))


@against_stock
def test_square_thin_and_zero_width_boxes_equal_stock(device):
    rows = [
        (0, 0, 40, 40, 80, 80, 0.7),
        (0, 1, 100, 20, 100, 90, 0.3),  # No width.
        (0, 2, 120, 60, 120, 60, 0.0),  # A point.
        (1, 3, 20, 60, 150, 63, -0.4),
        (1, 4, 75, 70, 77.5, 120, 0.0),  # Kept or dropped by which of the image's sides measures it.
        (1, 5, 100, 99.2, 160, 100.8, 0.0),
        (2, 6, 36, 44, 84, 76, 0.0),  # Its edges lie on anchors.
        (2, 7, 110, 50, 150, 90, math.pi / 4),
        (2, 8, 100, 90, 130, 110, -20.0),
    ]
    assigned = assert_equals_stock(HEAD, labels_of(rows, HEAD.size, device)).assigned.unique().tolist()
    assert {0, 3, 6, 7, 8} <= set(assigned) and not {1, 2} & set(assigned)


@both
def test_zero_width_boxes_stay_finite_where_none_is_dropped(mode, device):
    predictions, rows = predict(SMALL, device), [(0, 1, 28, 20, 28, 50, 0.0), (1, 2, 44, 36, 44, 36, 1.0)]
    with mode():
        own = OrientedSettings(min_size=0, variance_floor=0)
        terms = run(SMALL, predictions, labels_of(rows, SMALL.size, device), own).terms
    assert all(tensor.isfinite().all() for tensor in (terms, *gradients(terms.sum(), predictions)))


@both
def test_a_given_image_size_scales_the_labels(mode, device):
    predictions, labels = predict(SMALL, device), SMALL.labels((3, 2), device, rotated=True)
    halved = labels._replace(boxes=labels.boxes * labels.boxes.new_tensor([1, 0.5, 1, 0.5, 1]))
    with mode():
        resized = run(SMALL, predictions, labels, ORIENTED._replace(image_size=(32, 96), crossed_sizes=False))
        assert torch.equal(resized.terms, run(SMALL, predictions, halved, ORIENTED._replace(crossed_sizes=False)).terms)


def test_padding_and_concatenated_radians_give_the_same(device):
    predictions, labels = predict(SMALL, device), SMALL.labels((3, 2), device, rotated=True)
    order = torch.tensor([-1, 3, 2, -1, 1, 4, 0, -1], device=device)
    boxes, classes, angles = map(joined, predictions)
    terms = ops.oriented_loss(
        *(HeadLogits.joined_anchors(boxes, classes, SMALL.shapes), (angles.sigmoid() - 0.25) * math.pi, SMALL.strides),
        *(Labels(*(padded(column, order) for column in labels)), ROTATED, ORIENTED._replace(from_logits=False)),
    ).terms
    expected = run(SMALL, predictions, labels).terms
    assert_same((terms, gradients(terms.sum(), predictions)), (expected, gradients(expected.sum(), predictions)))


@both
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("column", [2, 4])
def test_a_bad_box_poisons_the_result_and_is_named(mode, column, device):
    predictions, labels = predict(SMALL, device), SMALL.labels((3, 2), device, rotated=True)
    labels.boxes[1, column] = torch.nan
    with mode(), watch():
        result = run(SMALL, predictions, labels)
        assert all(tensor.isnan().all() for tensor in (result.terms, *gradients(result.terms.sum(), predictions)[1:]))
    with pytest.raises(ValueError, match="box that is not finite"):
        result.check_labels()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": SMALL.labels((1, 0), "cpu")}, r"labels.boxes: expected shape \(1, 5\), got \(1, 4\)"),
        ({"angles": torch.zeros(2, 2, 126)}, "angles: expected one channel, got 2"),
        ({"oriented_settings": OrientedSettings(aspect_scale=0)}, "aspect_scale: expected more than zero"),
        ({"oriented_settings": OrientedSettings(image_size=(0, 9))}, "image_size: expected a positive height"),
        ({"oriented_settings": ROTATED}, "oriented_settings: expected OrientedSettings, got LossSettings"),
    ],
)
def test_bad_input_is_named(changes, message):
    boxes, classes, angles = predict(SMALL, "cpu")
    arguments = {"angles": angles, "strides": SMALL.strides, "labels": SMALL.labels((1, 0), "cpu", rotated=True)}
    with pytest.raises((TypeError, ValueError), match=message):
        ops.oriented_loss(HeadLogits.by_level(boxes, classes), **arguments | changes)
