"""The swapped predictor gives stock's results, and leaves to stock what is not the same."""

import copy
import functools
import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torchvision
from ultralytics.engine.exporter import Exporter
from ultralytics.models import yolo
from ultralytics.models.yolo.detect import DetectionPredictor
from ultralytics.nn.autobackend import AutoBackend

from tests.integration.inference.support import SAME_LAYOUT, assert_equal, device_argument, network
from tests.support import causes_of, kernel_calls
from yolo11_fast import accelerate, ops
from yolo11_fast.guard import memory
from yolo11_fast.guard.verdict import NOT_RUN, Checks
from yolo11_fast.integration import compat
from yolo11_fast.integration.inference import check
from yolo11_fast.integration.inference.predicting import CALLS_BEFORE_CAPTURE
from yolo11_fast.integration.notes import notes_of
from yolo11_fast.integration.predictor import accelerate_predictor
from yolo11_fast.integration.swap import as_stock, swap_out
from yolo11_fast.ops import dispatch

PREDICTORS = {
    "detect": DetectionPredictor,
    "segment": yolo.segment.SegmentationPredictor,
    "pose": yolo.pose.PosePredictor,
    "obb": yolo.obb.OBBPredictor,
}
GRAPH = "inference graph"


@pytest.fixture
def pair(device, tmp_path):
    """Builds a stock predictor and a swapped one over the same network."""

    def build(task="detect", *, cls=None, model=None, graph=True, **overrides):
        usual = {
            "imgsz": 64,
            "rect": True,
            "save": False,
            "verbose": False,
            "project": str(tmp_path),
            "mode": "predict",
        }
        arguments = usual | SAME_LAYOUT | {"device": device_argument(device), **overrides}
        stock, ours = ((cls or PREDICTORS[task])(overrides=dict(arguments)) for _ in range(2))
        accelerate_predictor(ours, graph=graph)
        accelerate_predictor(ours, graph=graph)
        model = network(task) if model is None else model
        for predictor in (stock, ours):
            predictor.setup_model(copy.deepcopy(model), verbose=False)
        return stock, ours

    return build


@pytest.fixture
def graphs(place):
    with dispatch.twins():
        yield


def picture(height=48, width=64):
    return torch.randint(256, (height, width, 3), dtype=torch.uint8).numpy()


def contents(results):
    return [
        {name: getattr(result, name).data for name in ("boxes", "masks", "keypoints", "obb") if getattr(result, name)}
        for result in results
    ]


def assert_same_results(stock, ours, source):
    got = contents(ours(source))
    assert_equal(got, contents(stock(source)))
    assert all(got)


def replaying(stock, ours, shape=(48, 64), calls=CALLS_BEFORE_CAPTURE + 2):
    for _ in range(calls):
        assert_same_results(stock, ours, picture(*shape))
    return bool(notes_of(ours)[GRAPH])


@pytest.mark.both_versions
@pytest.mark.parametrize(
    ("task", "overrides"),
    [
        ("detect", {}),
        ("detect", {"classes": [0, 2], "agnostic_nms": True, "max_det": 3, "iou": 0.9}),
        ("detect", {"augment": True}),
        ("segment", {}),
        ("pose", {}),
        ("obb", {"iou": 0.5}),
    ],
)
def test_results_are_stocks(task, overrides, pair):
    stock_nms = compat.NMS.get("non_max_suppression")
    stock, ours = pair(task, **overrides)
    assert_same_results(stock, ours, [picture(), picture()])
    assert kernel_calls("non_max_suppression") and notes_of(ours)["NMS"]
    assert compat.NMS.get("non_max_suppression") is stock_nms


def test_end2end_head_follows_its_settings_between_calls(pair, graphs):
    stock, ours = pair(model=network(end2end=True), nms=False, conf=0.01)
    assert ours.model.end2end and replaying(stock, ours)
    for predictor in (stock, ours):
        predictor.args.agnostic_nms = True
    assert not replaying(stock, ours, calls=1)
    assert causes_of(ours)["NMS"] is None


def test_stock_runs_without_a_gpu_as_stock_and_after_swap_out(pair, monkeypatch):
    stock, ours = pair()
    with as_stock():
        assert_same_results(stock, ours, picture())
    with monkeypatch.context() as patch:
        patch.setattr(dispatch, "device_obstacle", lambda device: "no GPU")
        assert_same_results(stock, ours, picture())
    assert causes_of(ours) == {"NMS": "no GPU", GRAPH: "no GPU"}
    swap_out(ours)
    assert not replaying(stock, ours)
    assert type(ours) is DetectionPredictor and not dispatch.calls


@pytest.mark.parametrize(
    ("batch", "overrides", "accelerated"),
    [
        (1, {"max_det": 1001}, False),
        (2, {"max_det": 1001}, True),
        (1, {"nms": False}, False),
        (4, {"nms": False}, True),
    ],
)
def test_inputs_that_stock_does_as_fast_are_left_to_it(batch, overrides, accelerated, pair, monkeypatch):
    monkeypatch.setattr(dispatch, "launches_are_free", lambda: False)
    stock, ours = pair(model=network(end2end=True), **overrides)
    assert_same_results(stock, ours, [picture()] * batch)
    assert (causes_of(ours)["NMS"] is None) == accelerated


def test_a_subclass_keeps_its_own_steps(pair):
    class Filtering(DetectionPredictor):
        def postprocess(self, preds, img, orig_imgs):
            return [result[:2] for result in super().postprocess(preds, img, orig_imgs, iou=0.99)]

    class Replacing(DetectionPredictor):
        def postprocess(self, preds, img, orig_imgs):
            return self.construct_results(preds[0].mT[:, :5, :6].clone(), img, orig_imgs)

    for cls in (Filtering, Replacing):
        stock, ours = pair(cls=cls)
        assert_same_results(stock, ours, picture())
        assert causes_of(ours)["NMS"] is None and (notes_of(ours)["NMS"] == NOT_RUN) == (cls is Replacing)


@pytest.mark.parametrize("task", [pytest.param("detect", marks=pytest.mark.both_versions), "segment", "pose", "obb"])
def test_repeated_shapes_replay_and_earlier_results_stay_valid(task, pair, graphs):
    stock, ours = pair(task)
    assert replaying(stock, ours)
    first_picture = picture()
    first = ours(first_picture)
    assert not replaying(stock, ours, (64, 20), calls=1)
    replaying(stock, ours, calls=2)
    assert_equal(contents(first), contents(stock(first_picture)))


def test_nothing_is_captured_while_another_thread_predicts(pair, graphs):
    stock, ours = pair()
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(pair()[1].setup_source, picture()).result()
        assert not replaying(stock, ours)
    assert replaying(stock, ours)


def test_hooks_options_and_new_weights_are_never_skipped(pair, graphs):
    stock, ours = pair()
    assert replaying(stock, ours)
    for predictor in (stock, ours):
        predictor.model.model.model[0].conv.weight.data.neg_()
    assert replaying(stock, ours, calls=1)

    stock.args.embed = ours.args.embed = [2]
    assert_equal(ours(source := picture()), stock(source))
    stock.args.embed = ours.args.embed = None

    seen = []
    ours.model.model.model[1].register_forward_hook(lambda *_: seen.append(1))
    assert not replaying(stock, ours, calls=20)
    assert len(seen) == 20 and "has a hook" in causes_of(ours)[GRAPH]


def test_visualize_sees_the_network_run(pair, graphs):
    stock, ours = pair()
    assert replaying(stock, ours)
    stock.args.visualize = ours.args.visualize = True
    assert not replaying(stock, ours, calls=1)


def test_features_of_kept_anchors_are_stocks(pair, graphs):
    """As tracking with ReID takes them: from a hook on the head, by the indices that NMS returns."""
    stock, ours = pair()
    assert replaying(stock, ours)
    for predictor in (stock, ours):
        predictor.model.model.model[-1].register_forward_pre_hook(
            lambda _, inputs, predictor=predictor: setattr(predictor, "_feats", list(inputs[0]))
        )
    for source in (picture(), picture()):
        assert_equal(ours(source)[0].feats, stock(source)[0].feats)


def test_a_replay_that_misses_some_work_is_found(pair, graphs, caplog):
    model = network()
    model.model[0].act = Unseen()
    stock, ours = pair(model=model)
    assert not replaying(stock, ours)
    assert "first replay disagreed" in caplog.text


class Unseen(torch.nn.Module):
    """Stands for an extension that launches on a stream of its own, where a capture does not look."""

    def forward(self, x):
        return x if torch.cuda.is_current_stream_capturing() else x * 3


def test_graphs_are_freed_with_the_predictor_and_can_be_declined(pair, graphs):
    stock, ours = pair(graph=False)
    assert not replaying(stock, ours)
    accelerate_predictor(ours)
    assert replaying(stock, ours)
    function = weakref.ref(ours._fast_local_replay.function)
    gc.collect()
    del ours
    assert function() is None


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_an_exported_network_gets_the_nms_only(pair, tmp_path):
    model = network()
    model.pt_path, model.task = str(tmp_path / "small.pt"), "detect"
    stock, ours = pair(model=Exporter(overrides={"format": "torchscript", "imgsz": 64, "batch": 1})(model=model))
    assert_same_results(stock, ours, picture())
    assert causes_of(ours)["NMS"] is None and "not a PyTorch one" in causes_of(ours)[GRAPH]


class ViewsAsNchw(torch.nn.Module):
    def forward(self, x):
        return x.view(-1).view(x.shape)


@pytest.mark.parametrize("allows_it", [True, False])
def test_network_goes_channels_last_if_it_can(allows_it, pair, graphs, device):
    model = network()
    model.model[0].act = torch.nn.Identity() if allows_it else ViewsAsNchw()
    _, ours = pair(model=model, channels_last=False)
    ours._fast_local_replay.wants_channels_last = True  # As on a GPU with tensor cores.
    assert len(ours(picture())[0].boxes)
    weight = ours.model.model.model[1].conv.weight
    assert weight.is_contiguous(memory_format=torch.channels_last) == allows_it and not weight.is_inference()


@pytest.mark.gpu
@pytest.mark.parametrize("quantize", [None, 16])
def test_real_graph_in_the_default_layout_follows_its_input(quantize, pair):
    stock, ours = pair(quantize=quantize, channels_last=None)
    for _ in range(CALLS_BEFORE_CAPTURE + 3):
        image = torch.rand(1, 3, 64, 64, device=ours.device)
        ours(image), stock(image)
        with torch.inference_mode():
            got, expected = (predictor.inference(ours.preprocess(image))[0][:, 4:] for predictor in (ours, stock))
        torch.testing.assert_close(got, expected, rtol=0, atol=0.05)
    assert causes_of(ours) == {"NMS": None, GRAPH: None}


def stricter(original):
    """It agrees with `original` on any sample of two images."""

    @functools.wraps(original)
    def edited(prediction, conf_thres=0.25, iou_thres=0.45, *args, **kwargs):
        return original(prediction, conf_thres, 0.1 if len(prediction[0]) == 1 else iou_thres, *args, **kwargs)

    return edited


@pytest.mark.both_versions
@pytest.mark.parametrize("edited", ["non_max_suppression", "xywh2xyxy", "nms"])
def test_an_edit_to_nms_or_to_what_it_calls_takes_effect_at_the_next_call(edited, pair, monkeypatch):
    stock, ours = pair()
    before = contents(ours(source := picture()))
    module = sys.modules[compat.NMS.get("non_max_suppression").__module__]
    owner = torchvision.ops if edited == "nms" else module
    original = getattr(owner, edited)
    edits = {"xywh2xyxy": lambda boxes: original(boxes) + 1, "nms": lambda *args: original(*args)[:2]}
    with monkeypatch.context() as patch:
        patch.setattr(owner, edited, edits.get(edited) or stricter(original))
        assert_same_results(stock, ours, source)
        assert not torch.equal(contents(ours(source))[0]["boxes"], before[0]["boxes"])
        assert edited in causes_of(ours)["NMS"]
    assert_same_results(stock, ours, source)
    assert notes_of(ours)["NMS"]


non_max_suppression = compat.NMS.get("non_max_suppression")
frames = 0


class OwnPostprocess(DetectionPredictor):
    """Reads the prediction after NMS, which older releases have written corners into."""

    def postprocess(self, preds, *_):
        return [SimpleNamespace(rows=rows, after=preds[0].clone()) for rows in non_max_suppression(preds, 0.3)]

    def write_results(self, *_):
        return ""


class Counting(OwnPostprocess):
    def postprocess(self, preds, *_):
        global frames
        frames += 1
        return [SimpleNamespace(rows=rows, after=0) for rows in non_max_suppression(preds, 0.3)]


@pytest.mark.both_versions
@pytest.mark.parametrize("cls", [OwnPostprocess, Counting])
def test_a_postprocess_of_ones_own_gets_our_nms_unless_it_sets_a_global(cls, pair):
    stock, ours = pair(cls=cls)
    source, frames_before = picture(), frames
    (got,), (expected,) = ours(source), stock(source)
    assert_equal((got.rows, got.after), (expected.rows, expected.after))
    assert len(got.rows) and bool(notes_of(ours)["NMS"]) == (cls is OwnPostprocess)
    assert frames - frames_before == (2 if cls is Counting else 0)


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_a_faulty_kernel_is_found_even_on_a_batch_without_detections(fault, pair, monkeypatch, caplog):
    real = ops.padded_non_max_suppression

    def faulty(*args, **kwargs):
        found = real(*args, **kwargs)
        if dispatch.is_on(dispatch.Mode.TWINS):
            return found
        if fault == "raises":
            raise RuntimeError("no compiler")
        return found._replace(rows=found.rows * 2)

    monkeypatch.setattr(ops, "padded_non_max_suppression", faulty)
    monkeypatch.setattr(check, "on_devices", Checks())
    stock, ours = pair(conf=1.0)
    assert not ours(picture())[0].boxes
    ours.args.conf = stock.args.conf = 0.25
    assert_same_results(stock, ours, picture())
    assert caplog.text.count("NMS runs as stock") == 1


@pytest.mark.both_versions
def test_a_copy_of_the_backend_is_one_and_runs_its_own_network(pair, graphs):
    stock, ours = pair()
    assert replaying(stock, ours)
    clone, image = copy.deepcopy(ours.model), torch.rand(1, 3, 64, 64, device=ours.device)
    assert isinstance(clone, AutoBackend) and clone.model is not ours.model.model
    with torch.inference_mode():
        assert_equal(clone(image)[0], stock.model(image)[0])
    assert type(pickle.loads(pickle.dumps(ours.model))) is AutoBackend


@pytest.mark.both_versions
@pytest.mark.parametrize("task", ["detect", "pose"])
def test_a_replay_leaves_the_heads_grid_as_a_call_would_and_follows_an_edit_to_it(task, pair, graphs):
    stock, ours = pair(task, model=accelerate(network(task)))
    heads = [predictor.model.model.model[-1] for predictor in (stock, ours)]
    assert replaying(stock, ours)
    for _ in range(2):
        assert not replaying(stock, ours, (64, 20), calls=1)
        assert replaying(stock, ours, calls=1)
        assert_equal(*((head.anchors, head.strides, tuple(head.shape)) for head in heads))
    bins = torch.randn(1, 64, heads[0].anchors.shape[1], device=ours.device)
    with torch.inference_mode():
        assert_equal(*(head.decode_bboxes(head.dfl(bins), head.anchors[None]) * head.strides for head in heads))
    for head in heads:
        head.anchors = head.anchors + 0.25
    assert not replaying(stock, ours, calls=1)
    assert "edited" in (replaying(stock, ours, calls=2) or causes_of(ours)[GRAPH])


class Hungry(torch.nn.Module):
    def forward(self, x):
        return x + x.new_zeros(10 << 20)[0]  # 40 MiB.


def test_graphs_give_their_memory_to_a_postprocess_that_needs_it(pair, graphs, room):
    class Greedy(DetectionPredictor):
        floats = 1

        def postprocess(self, preds, img, orig_imgs):
            img.new_empty(self.floats)
            return super().postprocess(preds, img, orig_imgs)

    model = network()
    model.model[0].act = Hungry()
    stock, ours = pair(cls=Greedy, model=model)
    assert replaying(stock, ours)
    room(20 << 20)
    assert len(ours(picture())[0].boxes) and notes_of(ours)[GRAPH]
    Greedy.floats = 10 << 20
    assert_same_results(stock, ours, picture())
    assert not replaying(stock, ours, calls=1) and notes_of(ours)[GRAPH] == memory.GAVE_WAY
