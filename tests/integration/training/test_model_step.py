"""`capture_step` in a loop of one's own, beside the stock model."""

import copy
import os
import pickle
from functools import partial

import pytest
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from ultralytics.nn import tasks
from ultralytics.nn.modules import Conv
from ultralytics.nn.tasks import DetectionModel, yaml_model_load
from ultralytics.utils.loss import v8DetectionLoss

from tests.integration.criterion.support import labels
from tests.support import SMALL, assert_same, causes_of, detection_model, kernel_calls, random_batch
from yolo11_fast.integration.api import accelerate, capture_step, restore
from yolo11_fast.ops import dispatch
from yolo11_fast.verify.graph_safety import forbid_host_sync

GRAPH, LOSS = "step graph", "loss inside the step graph"
LABEL_COUNTS = [(2, 3), (1, 4), (3, 1), (0, 0), (5, 0), (2, 2)]


def pair(stock=None, device="cpu", skip=("norm", "attention", "pool")):
    """By default without the layers' kernels, which are slow here and have their own tests."""
    stock = (stock or detection_model()).to(device)
    return capture_step(accelerate(copy.deepcopy(stock), skip=skip)), stock


def compare_steps(ours, stock, steps, make_batch=random_batch, tolerance=2e-3):
    """Both take each step from the same weights, with gradients accumulated over two. Returns which were replayed."""
    replayed, network = "", getattr(ours, "module", ours)
    for step in range(steps):
        batch = make_batch(LABEL_COUNTS[step % len(LABEL_COUNTS)], device=next(ours.parameters()).device)
        batch["im_file"], seen = [f"{step}.jpg"] * 2, []
        for model in (ours, stock):
            loss, items = model(dict(batch))
            (loss.sum() * (step + 1)).backward()
            gradients = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])
            seen.append([loss, items, gradients, torch.cat([buffer.flatten() for buffer in model.buffers()])])
        assert_same(*seen, tolerance)
        if step % 2:
            torch.optim.SGD(stock.parameters(), lr=1e-4).step()
            ours.load_state_dict(stock.state_dict())
            ours.zero_grad(), stock.zero_grad()
        replayed += "-" if network._fast_local_step.reason else "+"
    return replayed


def test_replays_the_real_kernels(place):
    layers = [[-1, 1, "Conv", [16, 9, 8]], [-1, 1, "SPPF", [128, 3]], [-1, 1, "C2PSA", [128]]]
    ours, stock = pair(
        detection_model({"nc": 3, "backbone": layers, "head": [[[2], 1, "Detect", ["nc"]]]}), place, skip=()
    )
    with dispatch.switched(dispatch.Mode.CHECKING):  # The blocks' own first-call checks have their tests.
        assert compare_steps(ours, stock, 4, partial(random_batch, size=(32, 32))) == "--++"
    assert causes_of(ours) == {GRAPH: None, LOSS: None}
    assert all(map(kernel_calls, ("conv_bn_act", "psa_attention", "sppf_pool", "detection_loss")))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@dispatch.twins()
def test_under_autocast_a_replay_equals_the_uncaptured_step(place, dtype):
    ours, _ = pair(device=place, skip=())
    uncaptured = copy.deepcopy(ours)
    with torch.autocast(place.type, dtype, cache_enabled=False):
        assert compare_steps(ours, uncaptured, 4, tolerance=2e-2) == "--++"


def test_a_steady_step_issues_a_few_operators_and_reads_nothing(place, counts):
    ours, stock = pair(device=place)
    compare_steps(ours, stock, 3)
    batch, replays = random_batch(device=place), counts["replays"]
    with forbid_host_sync() as trace:
        ours(batch)[0].sum().backward()
    issued = [op for op, _ in trace if not op.is_view and "empty" not in op.__name__]
    assert len(issued) <= 14
    assert counts["replays"] == replays + 2


def test_a_changed_gain_or_criterion_is_followed(place):
    ours, stock = pair(device=place)
    assert compare_steps(ours, stock, 4) == "--++"
    for model in (ours, stock):
        model.criterion.assigner.topk = 3
    assert compare_steps(ours, stock, 6) == "-----+"
    for model in (ours, stock):
        model.args.box, model.criterion = 1.0, None
    assert compare_steps(ours, stock, 2) == "--"


@dispatch.twins()
def test_replacing_code_that_a_swap_stands_in_for_drops_the_graph(place, monkeypatch):
    ours, stock = pair(device=place, skip=())
    assert compare_steps(ours, stock, 4) == "--++"
    monkeypatch.setattr(nn.functional, "silu", lambda x, inplace: x.tanh())
    assert compare_steps(ours, stock, 1) == "-"


def test_end_to_end_weights_follow_their_schedule(place):
    ours, stock = pair(detection_model(yaml_model_load(SMALL) | {"end2end": True}), place)
    assert compare_steps(ours, stock, 4) == "--++"
    for model in (ours, stock):
        model.criterion.updates = 50
        model.criterion.update()
    assert compare_steps(ours, stock, 6).endswith("+")


def test_with_an_edited_loss_the_network_alone_is_captured(place):
    class Edited(v8DetectionLoss):
        def loss(self, preds, batch):
            loss, items = super().loss(preds, batch)
            return loss * (1 + int(batch["im_file"][0][0])), items

    stock = detection_model().to(place)
    ours, _ = pair(stock, place)
    ours.criterion, stock.criterion = Edited(ours), Edited(stock)
    assert compare_steps(ours, stock, 4) == "--++"
    assert causes_of(ours)[GRAPH] is None
    assert causes_of(ours)[LOSS]


def test_under_a_models_own_loss_the_network_is_captured_and_the_loss_sees_stocks_batch(place):
    class Own(DetectionModel):
        calls = 0

        def loss(self, batch, preds=None):
            self.calls += 1
            loss, items = super().loss(batch, preds)
            return loss * self.calls / (1 + len(batch["cls"])), items

    ours, stock = pair(detection_model(model_class=Own), place)
    assert compare_steps(ours, stock, 5) == "--+++"
    assert causes_of(ours) == {GRAPH: None, LOSS: "the model has a loss method of its own"}


@pytest.mark.both_versions
def test_a_criterion_that_the_loop_calls_itself_is_fused_beside_a_graph(place, counts):
    stock = detection_model().to(place)
    ours = copy.deepcopy(stock)
    criteria = v8DetectionLoss(ours), v8DetectionLoss(stock)
    capture_step(ours, criteria[0])
    for step in range(4):
        batch, seen = random_batch(LABEL_COUNTS[step], device=place), []
        for network, criterion in zip((ours, stock), criteria, strict=True):
            network.zero_grad()
            (loss := criterion(network(batch["img"]), batch)[0].sum()).backward()
            seen.append((loss, network.model[0].conv.weight.grad))
        assert_same(*seen, 2e-3)
    assert ours._fast_local_step.verdict and counts["captures"] == 2 and kernel_calls("detection_loss") >= 4


TASK_HEADS = {
    "segment": (tasks.SegmentationModel, [[0, 1], 1, "Segment", [8, 4, 8]]),
    "pose": (tasks.PoseModel, [[0, 1], 1, "Pose", [8, [2, 3]]]),
    "obb": (tasks.OBBModel, [[0, 1], 1, "OBB", [8, 1]]),
    "classify": (tasks.ClassificationModel, [-1, 1, "Classify", [8]]),
}


@pytest.mark.parametrize(
    ("task", "overlap"),
    [*(pytest.param(task, True, marks=pytest.mark.both_versions) for task in TASK_HEADS), ("segment", False)],
)
def test_each_tasks_whole_step_replays_and_reads_nothing(place, counts, task, overlap):
    def make_batch(counts, device):
        if task == "classify":
            return random_batch(device=device) | {"cls": torch.randint(8, (2,), device=device)}
        return labels(task, counts, device, overlap)

    kind, head = TASK_HEADS[task]
    layers = [[-1, 1, "Conv", [8, 3, 8]], [-1, 1, "Conv", [8, 3, 2]]]
    stock = detection_model({"nc": 8, "kpt_shape": [2, 3], "backbone": layers, "head": [head]}, 8, kind)
    stock.args.overlap_mask = overlap
    ours, _ = pair(stock, place, skip=())
    uncaptured = copy.deepcopy(ours)  # The losses' own tests compare them with stock.
    with dispatch.switched(dispatch.Mode.CHECKING):
        assert compare_steps(ours, uncaptured, 5, make_batch) == "--+++"
        batch = make_batch((1, 1), place)
        with forbid_host_sync() as trace:
            ours(batch)[0].sum().backward()
    assert causes_of(ours) == {GRAPH: None, LOSS: None} and counts["captures"] == 2
    assert sum(not op.is_view and "empty" not in op.__name__ for op, _ in trace) <= 18


def test_a_bad_label_in_a_replayed_step_is_named(place):
    ours, stock = pair(device=place)
    compare_steps(ours, stock, 3)
    batch = random_batch(device=place)
    batch["cls"][0] = 7
    with pytest.raises(ValueError, match="class"):
        for _ in range(200):
            ours(batch)[0].sum().backward()


@dispatch.twins()
def test_a_fused_step_that_disagrees_with_stock_gives_way_to_stock(place, monkeypatch, caplog):
    ours, stock = pair(device=place, skip=())
    swapped = type(ours.model[1])
    fused = swapped.fused
    assert isinstance(ours.model[1], Conv)
    monkeypatch.setattr(swapped, "fused", lambda block, *args: fused(block, *args).flip(3))
    for _ in range(3):
        ours(random_batch(device=place))
    ours.load_state_dict(stock.state_dict())
    assert compare_steps(ours, stock, 2, tolerance=1e-6) == "--"
    assert "disagreed with stock" in causes_of(ours)[GRAPH]
    assert caplog.text.count("disagreed with stock") == 1


def test_copies_pickles_evaluation_and_restore_have_no_graph(place, counts):
    ours, stock = pair(device=place)
    compare_steps(ours, stock, 4)
    replays = counts["replays"]
    copy.deepcopy(ours)(random_batch(device=place))
    assert b"yolo11_fast" not in pickle.dumps(ours)
    with torch.no_grad():
        ours(random_batch(device=place))
    restore(ours)(random_batch(device=place))
    assert counts["replays"] == replays


def test_on_a_cpu_and_for_other_models_it_says_why_not():
    ours, stock = pair()
    with dispatch.twins():
        ours(random_batch())
    assert "NVIDIA GPU" in causes_of(ours)[GRAPH]
    with pytest.raises(TypeError, match=r"model: expected an Ultralytics network .*, got Sequential"):
        capture_step(stock.model)


def train_one_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    stock = detection_model()
    stock.spare = nn.Linear(1, 1)  # No rank uses it.
    with dispatch.graphed():
        ours, stock = (
            DistributedDataParallel(model, find_unused_parameters=True, broadcast_buffers=False)
            for model in pair(stock, "cuda")
        )
        torch.manual_seed(rank)
        assert compare_steps(ours, stock, 2) == "--"
        if rank:  # This rank captures later than the other, and has no labels.
            ours.module._fast_local_step.release()
        replayed = compare_steps(
            ours, stock, 6, lambda counts, **options: random_batch((0, 0) if rank else counts, **options)
        )
        assert replayed == ("-----+" if rank else "++++++")
        synchronised = capture_step(nn.SyncBatchNorm.convert_sync_batchnorm(accelerate(detection_model().cuda())))
        for norm in synchronised.modules():
            if isinstance(norm, nn.SyncBatchNorm):  # The virtual GPU lacks its kernels.
                norm.__class__ = type(
                    "Local", (nn.SyncBatchNorm,), {"forward": nn.modules.batchnorm._BatchNorm.forward}
                )
        for _ in range(3):
            synchronised(random_batch(device="cuda"))
        assert "SyncBatchNorm" in causes_of(synchronised)[GRAPH]
    distributed.destroy_process_group()


@pytest.mark.gpu
def test_two_ranks_reduce_every_gradient(tmp_path):
    torch.multiprocessing.spawn(train_one_rank, (tmp_path / "store",), nprocs=2)
