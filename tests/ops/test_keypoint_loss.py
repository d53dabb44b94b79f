import pytest
import torch

from tests.launches import watch
from tests.ops.losses import UPRIGHT, against_stock, assert_gives_stock_result, gradients, padded
from tests.support import assert_same, kernel_calls
from yolo11_fast import ops
from yolo11_fast.ops import HeadLogits, KeypointSettings, Labels, dispatch
from yolo11_fast.reference.dfl_decode import joined
from yolo11_fast.verify.head_logits import Head
from yolo11_fast.verify.loss_rows import SMALL
from yolo11_fast.verify.stock_losses import stock_loss

pytestmark = pytest.mark.usefixtures("strict")
both = pytest.mark.parametrize("mode", [dispatch.strict, dispatch.twins], ids=["kernel", "twin"])


def example(head, counts, device, count=17, values=3):
    """Predictions, labels, keypoints and sigmas."""
    labels = head.labels(counts, device)
    predictions = [*head.logits(torch.float32, device), head.outputs(count * values, torch.float32, device, 0.5)]
    return predictions, labels, head.keypoints(labels, count, values), 0.1 + 0.2 * torch.rand(count, device=device)


def run(head, predictions, labels, keypoints, sigmas):
    logits = HeadLogits.by_level(*predictions[:2])
    return ops.keypoint_loss(logits, predictions[2], head.strides, labels, keypoints, sigmas, UPRIGHT)


def assert_equals_stock(head, predictions, labels, keypoints, sigmas):
    others = {"outputs": predictions[2], "keypoints": keypoints, "sigmas": sigmas}
    stock = stock_loss("keypoint_loss", *predictions[:2], head.strides, labels, **others)
    result = run(head, predictions, labels, keypoints, sigmas)
    assert_gives_stock_result(result, stock, predictions)
    assert kernel_calls("keypoint_loss")
    return result


@against_stock
@pytest.mark.parametrize(("count", "values"), [(17, 3), (1, 2), (35, 3)])
def test_equals_stock(count, values, device):
    head = Head(3, (128, 160), 20)
    assert assert_equals_stock(head, *example(head, (5, 0, 9), device, count, values)).terms[1] > 0


@against_stock
def test_labels_without_a_visible_keypoint_and_sigmas_in_float64_equal_stock(device):
    predictions, labels, keypoints, sigmas = example(SMALL, (3, 2), device)
    keypoints[1::2] = 0
    assert_equals_stock(SMALL, predictions, labels, keypoints, sigmas.double())
    assert not assert_equals_stock(SMALL, predictions, labels, 0 * keypoints, sigmas).terms[1]


@against_stock
def test_1000_instances_in_an_image_equal_stock(device):
    head = Head(2, (160, 192), 20)
    assert_equals_stock(head, *example(head, (2, 1000), device))


@against_stock
def test_no_labels_equal_stock(device):
    predictions, labels, _, sigmas = example(SMALL, (0, 0), device)
    assert (
        not assert_equals_stock(SMALL, predictions, labels, torch.empty(0, 3, device=device), sigmas).terms[1:3].any()
    )


def test_padding_and_the_order_of_labels_change_nothing(device):
    predictions, labels, keypoints, sigmas = example(SMALL, (3, 2), device)
    order = torch.tensor([-1, 3, 2, -1, 1, 4, 0, -1], device=device)
    shuffled = Labels(*(padded(column, order) for column in labels)), padded(keypoints, order, filler=torch.nan)
    results = [run(SMALL, predictions, *given, sigmas) for given in (shuffled, (labels, keypoints))]
    assert torch.equal(results[0].terms, results[1].terms)
    assert all(map(torch.equal, *(gradients(result.terms.sum(), predictions) for result in results)))


def test_concatenated_outputs_give_the_same(device):
    predictions, *given = example(SMALL, (3, 2), device)
    boxes, classes, outputs = map(joined, predictions)
    logits = HeadLogits.joined_anchors(boxes, classes, SMALL.shapes)
    terms = ops.keypoint_loss(logits, outputs, SMALL.strides, *given, UPRIGHT).terms
    expected = run(SMALL, predictions, *given).terms
    assert_same((terms, gradients(terms.sum(), predictions)), (expected, gradients(expected.sum(), predictions)))


@both
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_bad_keypoint_poisons_the_result_and_is_named(mode, value, device):
    predictions, labels, keypoints, sigmas = example(SMALL, (3, 4), device)
    keypoints[6, 16, 1] = value
    with mode(), watch():
        result = run(SMALL, predictions, labels, keypoints, sigmas)
        assert all(tensor.isnan().all() for tensor in (result.terms, *gradients(result.terms.sum(), predictions)[:2]))
    with pytest.raises(ValueError, match="keypoint that is not finite"):
        result.check_labels()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sigmas": torch.ones(5)}, "keypoint_logits: expected 2 or 3 channels for each of the 5 sigmas, got 51"),
        ({"sigmas": torch.ones(17, 1)}, r"sigmas: expected shape \(17,\)"),
        ({"sigmas": torch.ones(17, requires_grad=True)}, "sigmas: expected fixed weights"),
        ({"keypoints": torch.zeros(3, 17, 3)}, r"keypoints: expected shape \(1, 17, 2 or 3\), got \(3, 17, 3\)"),
        ({"keypoints": None}, "keypoints: expected a tensor of numbers"),
        ({"keypoint_settings": KeypointSettings(torch.nan)}, "keypoint_settings.pose_gain: expected a finite number"),
    ],
)
def test_bad_input_is_named(changes, message):
    (boxes, classes, outputs), labels, keypoints, sigmas = example(SMALL, (1, 0), "cpu")
    with pytest.raises((TypeError, ValueError), match=message):
        given = {"keypoints": keypoints, "sigmas": sigmas} | changes
        ops.keypoint_loss(HeadLogits.by_level(boxes, classes), outputs, SMALL.strides, labels, **given)


def test_takes_sigmas_that_were_made_in_inference_mode(device):
    """Validation builds its criterion there."""
    head = Head(3, (128, 160), 20)
    predictions, labels, keypoints, sigmas = example(head, (5, 0, 9), device)
    with torch.inference_mode():
        frozen = sigmas.clone()
    results = [run(head, predictions, labels, keypoints, each).terms for each in (frozen, sigmas)]
    assert torch.equal(*results) and results[0].requires_grad and kernel_calls("keypoint_loss") == 2
