import copy
import io

import pytest
import torch
from torch import nn

from yolo11_fast.guard import memory

MIB = 2**20


class Hoard:
    """Holds memory as the loader's image cache does."""

    def __init__(self, use=memory.Use.IMAGES):
        self.pixels = torch.empty(200 * MIB, dtype=torch.uint8, device="cuda")
        memory.hold(self, use, self.pixels.nbytes, self.pixels.device)

    def give_back(self):
        self.pixels = None


class Greedy(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient + gradient.new_empty(25 * MIB)[:1].zero_())


@pytest.mark.parametrize("mode", [memory.GivingWay, memory.CallsGiveWay])
def test_a_backward_pass_gets_the_images_memory_and_adds_each_gradient_once(place, room, mode):
    graphs, images = Hoard(memory.Use.GRAPHS), Hoard()
    early, late = (torch.ones(1, device=place, requires_grad=True) for _ in range(2))
    room(20 * MIB)
    with mode():
        (Greedy.apply(early) * late).sum().backward()
        assert (early.grad.item(), late.grad.item(), images.pixels) == (1, 1, None) and graphs.pixels is not None
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(1000 * MIB, device=place)
    assert graphs.pixels is None and not memory.held_bytes()


@pytest.mark.filterwarnings("ignore")
def test_a_callback_exports_the_same_graph_while_calls_give_way():
    onnx = pytest.importorskip("onnx")
    network, files = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Hardsigmoid()).eval(), []
    mode = memory.CallsGiveWay()
    for on in (True, False):
        mode.switch(on)
        files.append(io.BytesIO())
        torch.onnx.export(copy.deepcopy(network), (torch.ones(1, 3, 4, 4),), files[-1], dynamo=False)
    ours, stock = ([node.op_type for node in onnx.load_from_string(file.getvalue()).graph.node] for file in files)
    assert ours == stock == ["Conv", "HardSigmoid"]
