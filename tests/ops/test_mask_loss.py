import pytest
import torch
import ultralytics

from tests.launches import watch
from tests.ops.losses import MASKS, UPRIGHT, against_stock, assert_gives_stock_result, gradients, labels_of, padded
from tests.support import assert_same, kernel_calls
from yolo11_fast import ops
from yolo11_fast.ops import HeadLogits, Labels, MaskSettings, dispatch
from yolo11_fast.reference.dfl_decode import joined
from yolo11_fast.verify.head_logits import Head
from yolo11_fast.verify.loss_rows import SMALL
from yolo11_fast.verify.stock_losses import stock_loss

pytestmark = pytest.mark.usefixtures("strict")
overlap_on_and_off = pytest.mark.parametrize("overlap", [True, False], ids=["overlapping", "separate"])
both = pytest.mark.parametrize("mode", [dispatch.strict, dispatch.twins], ids=["kernel", "twin"])
HEAD = Head(3, (128, 160), 20)  # Ultralytics 8.4.0 mistakes the prototypes of two images for a pair of outputs.


def predict(head, device, dtype=torch.float32):
    return [*head.logits(dtype, device), head.outputs(32, dtype, device, 0.5), head.prototypes(32, dtype, device)]


def run(head, predictions, labels, masks, overlap=True):
    logits, settings = HeadLogits.by_level(*predictions[:2]), MASKS._replace(overlap=overlap)
    return ops.mask_loss(logits, *predictions[2:], head.strides, labels, masks, UPRIGHT, settings)


def assert_equals_stock(head, labels, masks, overlap):
    predictions = boxes, classes, outputs, prototypes = predict(head, masks.device)
    others = {"outputs": outputs, "prototypes": prototypes, "masks": masks, "overlap": overlap}
    stock = stock_loss("mask_loss", boxes, classes, head.strides, labels, **others)
    result = run(head, predictions, labels, masks, overlap)
    assert_gives_stock_result(result, stock, predictions)
    assert kernel_calls("mask_loss")
    return result


@against_stock
@pytest.mark.parametrize(("overlap", "ratio"), [(True, 4), (False, 4), (True, 1), (True, 3), (True, 8)])
def test_equals_stock(overlap, ratio, device):
    labels = HEAD.labels((5, 0, 9), device)
    masks = HEAD.masks(labels, [side // ratio for side in HEAD.size], overlap)
    assert assert_equals_stock(HEAD, labels, masks, overlap).terms[1] > 0


@against_stock
@overlap_on_and_off
def test_one_pixel_masks_and_edges_on_pixels_equal_stock(overlap, device):
    rows = [(0, 0, 42, 66, 46, 70), (0, 1, 64, 80, 112, 120), (2, 3, 98.5, 98.5, 101, 101), (2, 2, -1, 70, 30, 140)]
    labels = labels_of(rows, HEAD.size, device)
    masks = HEAD.masks(labels, (32, 40), overlap)
    masks[0, 17, 11] = 1
    assert assert_equals_stock(HEAD, labels, masks, overlap).assigned.max() == 3


@against_stock
def test_1000_instances_in_an_image_equal_stock(device):
    head = Head(3, (160, 192), 20)
    labels = head.labels((2, 1000, 0), device)
    result = assert_equals_stock(head, labels, head.masks(labels, (40, 48), overlap=True), overlap=True)
    assert (result.assigned[1] >= 0).sum() > 256  # More than one program scans at once.


@against_stock
@overlap_on_and_off
def test_no_labels_equal_stock(overlap, device):
    if ultralytics.__version__ == "8.4.0":
        pytest.skip("Ultralytics 8.4.0 fails on a batch without labels")
    labels = HEAD.labels((0, 0, 0), device)
    assert not assert_equals_stock(HEAD, labels, HEAD.masks(labels, (32, 40), overlap), overlap).terms[1]


@overlap_on_and_off
def test_padding_and_interleaved_images_change_nothing(overlap, device):
    predictions, labels = predict(SMALL, device), SMALL.labels((3, 2), device)
    masks, order = SMALL.masks(labels, (16, 24), overlap), torch.tensor([-1, 3, 0, -1, 1, 4, 2, -1, -1], device=device)
    plain = run(SMALL, predictions, labels, masks, overlap)
    masks = masks if overlap else padded(masks, order[:-2], filler=255)
    result = run(SMALL, predictions, Labels(*(padded(column, order) for column in labels)), masks, overlap)
    assert torch.equal(result.terms, plain.terms)
    assert all(map(torch.equal, *(gradients(each.terms.sum(), predictions) for each in (result, plain))))


@pytest.mark.gpu
def test_a_graph_with_room_for_12_labels_replays_on_fewer_without_clearing_their_masks(device):
    predictions = predict(SMALL, device)
    static, static_masks = SMALL.labels((6, 6), device), torch.full((12, 16, 24), 255, dtype=torch.uint8, device=device)

    def step(labels, masks):
        terms = run(SMALL, predictions, labels, masks, overlap=False).terms
        return terms.detach(), *gradients(terms.sum(), predictions)

    step(static, static_masks)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step(static, static_masks)
    for counts in ((7, 5), (0, 0), (1, 2)):
        labels = SMALL.labels(counts, device)
        masks = SMALL.masks(labels, (16, 24), overlap=False)
        static.images.fill_(-1)
        for buffer, live in zip((*static, static_masks), (*labels, masks), strict=True):
            buffer[: len(live)] = live
        graph.replay()
        assert all(map(torch.equal, replayed, step(labels, masks)))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_the_dtype_of_masks_changes_nothing(dtype, device):
    predictions, labels = predict(SMALL, device), SMALL.labels((3, 2), device)
    masks = SMALL.masks(labels, (16, 24), overlap=False)
    assert torch.equal(*(run(SMALL, predictions, labels, each, False).terms for each in (masks, masks.to(dtype))))


def test_concatenated_outputs_get_concatenated_gradients(device):
    predictions, labels = predict(SMALL, device), SMALL.labels((3, 2), device)
    masks, packed = SMALL.masks(labels, (16, 24), overlap=True), [joined(levels) for levels in predictions[:3]]
    logits = HeadLogits.joined_anchors(*packed[:2], SMALL.shapes)
    terms = ops.mask_loss(logits, packed[2], predictions[3], SMALL.strides, labels, masks, UPRIGHT).terms
    assert {tensor.grad_fn for tensor in packed} < {node for node, _ in terms.grad_fn.next_functions}
    expected = run(SMALL, predictions, labels, masks).terms
    assert_same((terms, gradients(terms.sum(), predictions)), (expected, gradients(expected.sum(), predictions)))


@pytest.mark.parametrize("scale", [1e-9, 1e6])
def test_the_fixed_point_sum_follows_the_size_of_the_prototypes(scale, device):
    predictions, labels = predict(SMALL, device), SMALL.labels((3, 2), device)
    with torch.no_grad():
        predictions[3].mul_(scale), [level.div_(scale) for level in predictions[2]]
    arguments = SMALL, predictions, labels, SMALL.masks(labels, (16, 24), overlap=True)
    total = run(*arguments).terms.sum()
    first = torch.autograd.grad(total, predictions[2], retain_graph=True)
    with dispatch.twins():
        expected = gradients(run(*arguments).terms.sum(), predictions)
    assert_same(again := gradients(total, predictions), expected)
    assert torch.equal(joined(first), again[2])


@both
def test_a_box_without_area_adds_nothing(mode, device):
    predictions, labels = predict(SMALL, device), labels_of([(0, 1, 6, 2, 6, 9)], SMALL.size, device)
    with mode():
        logits, masks = HeadLogits.by_level(*predictions[:2]), torch.ones(2, 16, 24, dtype=torch.uint8, device=device)
        result = ops.mask_loss(logits, *predictions[2:], SMALL.strides, labels, masks)
    assert result.assigned.max() == 0 and result.terms[1] == 0
    assert not any(gradient.any() for gradient in gradients(result.terms.sum(), predictions)[2:])


@both
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("fault", "cause"), [("missing", "mask is missing"), ("nan", "mask"), ("class", "class")])
def test_a_bad_label_poisons_the_result_and_is_named(mode, fault, cause, device):
    predictions, labels = predict(SMALL, device), labels_of([(0, 1, 9, 9, 60, 50)] * 2, SMALL.size, device)
    masks = SMALL.masks(labels, (16, 24), overlap=False).float()
    if fault == "missing":
        masks = masks[:1]
    elif fault == "nan":
        masks[:, 8, 8] = torch.nan
    else:
        labels.classes[1] = 20
    with mode(), watch():
        result = run(SMALL, predictions, labels, masks, overlap=False)
        assert all(tensor.isnan().all() for tensor in (result.terms, *gradients(result.terms.sum(), predictions)[:2]))
    with pytest.raises(ValueError, match=cause):
        result.check_labels()


def test_a_second_backward_pass_gives_the_same_gradients(device):
    predictions = predict(SMALL, device, torch.float16)
    labels = labels_of([(0, 1, 1, 1, 60, 60)], SMALL.size, device)
    masks = SMALL.masks(labels, [side // 4 for side in SMALL.size], overlap=True)
    loss = run(SMALL, predictions, labels, masks).terms.sum()
    first, second = (torch.autograd.grad(loss, predictions[2], retain_graph=True) for _ in range(2))
    assert any(level.any() for level in first) and all(map(torch.equal, first, second))


@pytest.mark.virtual_gpu
def test_the_prototypes_are_read_once_each_way_however_many_anchors_share_them(device):
    head = Head(1, (256, 256), 20)
    predictions = predict(head, device, torch.float16)
    labels = labels_of([(0, 1, 1, 1, 255, 255), (0, 2, 20, 9, 250, 240), (0, 3, 5, 30, 230, 250)], head.size, device)
    masks = head.masks(labels, (64, 64), overlap=True)
    with watch() as launches:
        run(head, predictions, labels, masks).terms.sum().backward()
    passes = [launch for launch in launches if launch.name in ("sum_pixels", "write_pixel_gradients")]
    assert len(passes) == 2 and all(1 <= launch.bytes_loaded / predictions[3].nbytes < 3 for launch in passes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"coefficients": torch.zeros(2, 32, 9)}, r"coefficients: expected shape \(2, 32, 126\), got \(2, 32, 9\)"),
        ({"coefficients": [torch.zeros(2, 32, 8, 12)]}, "coefficients: expected 3 levels, got 1"),
        ({"prototypes": torch.zeros(2, 8, 16, 24)}, r"prototypes: expected shape \(2, 32, 16, 24\)"),
        ({"prototypes": (torch.zeros(1),) * 2}, "prototypes: expected a tensor, got tuple"),
        ({"masks": None}, "masks: expected a tensor of numbers"),
        ({"masks": torch.zeros(1, 16, 24)}, "masks: expected one .* for each of the 2 images, as overlap is on"),
        ({"masks": torch.zeros(2, 0, 24)}, "masks: expected sides of 1 to 8192 pixels, got 0 × 24"),
        ({"mask_settings": MaskSettings(overlap=False)}, "masks: expected one .* each of the 1 labels"),
        ({"mask_settings": MaskSettings(resize="both")}, "mask_settings.resize: expected 'prototypes' or 'masks'"),
        ({"mask_settings": MaskSettings(gain=-1)}, "mask_settings.gain: expected a finite number"),
        ({"logits": []}, "logits: expected HeadLogits, got list"),
    ],
)
def test_bad_input_is_named(changes, message):
    boxes, classes, coefficients, prototypes = predict(SMALL, "cpu")
    arguments = {"logits": HeadLogits.by_level(boxes, classes), "coefficients": coefficients, "prototypes": prototypes}
    arguments |= {"strides": SMALL.strides, "labels": SMALL.labels((1, 0), "cpu"), "masks": torch.zeros(2, 16, 24)}
    with pytest.raises((TypeError, ValueError), match=message):
        ops.mask_loss(**arguments | changes)
