"""Models, batches and arguments that the tests of the integration share."""

import subprocess
import sys
from pathlib import Path

import torch
import ultralytics
from torch.utils._pytree import tree_leaves, tree_map, tree_structure
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel

import yolo11_fast
from yolo11_fast.guard.verdict import NOT_RUN, RAN_AS_TWIN
from yolo11_fast.integration.notes import notes_of
from yolo11_fast.ops import dispatch

SMALL = str(Path(__file__).with_name("small.yaml"))
OLDEST = ultralytics.__version__ == "8.3.0"


def python(*arguments, **options):
    """What a new Python process prints, which must succeed."""
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def detection_model(config=SMALL, classes=3, model_class=DetectionModel, **options):
    model = model_class(config, nc=classes, verbose=False, **options)
    model.args = get_cfg()
    return model


def random_batch(counts=(2, 3), size=(64, 64), classes=3, device="cpu", channels=3):
    """A preprocessed training batch with `counts[i]` boxes in image i."""
    boxes = sum(counts)
    batch = {
        "img": torch.rand(len(counts), channels, *size),
        "batch_idx": torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)).float(),
        "cls": torch.randint(classes, (boxes, 1)).float(),
        "bboxes": torch.cat((0.3 + 0.4 * torch.rand(boxes, 2), 0.2 + 0.4 * torch.rand(boxes, 2)), 1),
    }
    return {name: tensor.to(device) for name, tensor in batch.items()}


def train_arguments(data, folder, **overrides):
    """For the shortest `YOLO.train` that still takes steps, validates and saves."""
    usual = {"epochs": 1, "batch": 4, "nbs": 4, "imgsz": 64, "workers": 0, "plots": False, "amp": False}
    return {"data": str(data), "project": str(folder), "device": "cpu", **usual, **overrides}


def randomise_norms(module):
    """Fresh BatchNorms are the identity, which hides mistakes."""
    for norm in module.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.eps, norm.momentum = 1e-3, 0.03
            with torch.no_grad():
                norm.weight.uniform_(0.5, 1.5), norm.bias.normal_(0, 0.3)
                norm.running_mean.normal_(0, 0.3), norm.running_var.uniform_(0.5, 1.5)
    return module


def forward_and_backward(module, inputs):
    """Outputs, all gradients and all buffers, after one call on a tensor or a list of them."""
    inputs = tree_map(lambda tensor: tensor.clone().requires_grad_(), inputs)
    leaves = tree_leaves(inputs)
    outputs = [leaf for leaf in tree_leaves(module(inputs)) if isinstance(leaf, torch.Tensor)]
    sum((output * output.detach().cos()).sum() for output in outputs).backward()
    gradients = [leaf.grad for _, leaf in sorted(module.named_parameters()) if leaf.grad is not None]
    return {
        "outputs": outputs,
        "input gradients": [leaf.grad for leaf in leaves if leaf.grad is not None],
        "weight gradients": [torch.cat([gradient.flatten() for gradient in gradients])] if gradients else [],
        "buffers": [buffer for _, buffer in sorted(module.named_buffers())],
    }


def assert_same(got, expected, tolerance=1e-4):
    """Each tensor agrees to `tolerance` of its largest value."""
    assert tree_structure(got) == tree_structure(expected)
    for ours, theirs in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * theirs.abs().max().item())


def kernel_calls(op):
    return dispatch.calls[op, dispatch.KERNEL]


def cause(verdict):
    return None if verdict or verdict in (NOT_RUN, RAN_AS_TWIN) else verdict.cause


def causes_of(owner):
    return {part: cause(verdict) for part, verdict in notes_of(owner).items()}


def reasons(model, part):
    """What `report` says of the parts whose name starts with `part`: None if nothing is in their way, or what is."""
    return {cause(entry.verdict) for entry in yolo11_fast.report(model).entries if entry.part.startswith(part)}
