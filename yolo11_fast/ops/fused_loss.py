"""The one autograd node behind the losses of boxes, masks, keypoints and rotated boxes.

Their cost on the host is mostly that of their launches and nodes, so each is one node, whatever it adds to the terms.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from yolo11_fast.ops import dispatch
from yolo11_fast.ops.backward import gradients_by_twin, needs_history
from yolo11_fast.ops.compilable import compilable
from yolo11_fast.ops.levels import HeadLogits, as_levels, check_levels
from yolo11_fast.ops.loss_checks import check_kind, check_labels, check_settings, per_class
from yolo11_fast.reference.detection_loss.arguments import AssignerSettings, DetectionLoss, Labels, LossSettings
from yolo11_fast.versions import is_compiling

if dispatch.HAS_TRITON:
    from yolo11_kernels import detection_loss as kernels
    from yolo11_kernels import keypoint_loss, mask_loss
    from yolo11_kernels.launch import on_device_of

    _TASK_KERNELS = {"mask_loss": mask_loss, "keypoint_loss": keypoint_loss}


# Takes the box and class logits by level, and then an op's `outputs`.
Twin = Callable[..., DetectionLoss]


class Branch(NamedTuple):
    """The checked arguments that all the losses have."""

    logits: HeadLogits
    boxes: list[Tensor]  # The logits again, level by level.
    classes: list[Tensor]
    strides: Sequence[float]
    labels: Labels
    settings: LossSettings
    class_weights: Tensor | None
    pos_weight: Tensor | None


def checked_branch(
    logits: HeadLogits,
    strides: Sequence[float],
    labels: Labels,
    settings: LossSettings,
    class_weights: Tensor | None,
    pos_weight: Tensor | None,
    box_values: int = 4,
) -> Branch:
    check_kind("logits", logits, HeadLogits)
    with torch.no_grad():  # These views are only measured, so autograd need not record them.
        boxes, classes = logits.levels()
    check_levels(boxes, classes, strides)
    check_kind("settings", settings, LossSettings)
    check_settings(settings)
    check_labels(labels, box_values, boxes[0].device)
    weights = per_class("class_weights", class_weights, classes), per_class("pos_weight", pos_weight, classes)
    return Branch(logits, boxes, classes, strides, labels, settings, *weights)


def takes_kernel(op: str, tensors: Sequence[Tensor], own_obstacle: str | None = None) -> bool:
    """`tensors` are all that need not share a dtype. An empty batch leaves nothing to launch."""

    def obstacle() -> str | None:
        for tensor in tensors[1:]:
            if tensor.dtype == torch.float64:
                return dispatch.obstacle(tensor)
        return own_obstacle

    return tensors[0].shape[0] > 0 and dispatch.takes_kernel(op, tensors[0], obstacle)


def rules_of(settings: AssignerSettings) -> list[float]:
    """The fields of the kernels' `Rules`."""
    top_ks = settings.top_k, settings.second_top_k or 0
    return [float(number) for number in (*top_ks, settings.alpha, settings.beta, *settings.widening(), settings.eps)]


def fused_loss(
    op: str,
    branch: Branch,
    gains: Sequence[float],
    twin: Twin,
    *,
    outputs: Sequence[Tensor] = (),
    task_labels: Sequence[Tensor] = (),
    options: Sequence[float] = (),
    assign_from: HeadLogits | None = None,
) -> DetectionLoss:
    """Run the kernels of `op`, with one gain for each of its terms.

    `outputs` are the tensors of the head's third output, and after them the prototypes of masks. `options` are those
    of the kernels' `Task` or, for rotated boxes, their `Settings`.
    """
    logits, guide = branch.logits, assign_from or HeadLogits([], "", [])
    plan = (
        *(op, logits.packing, logits.sizes, len(logits.tensors)),
        *([float(number) for number in numbers] for numbers in (branch.strides, gains, options)),
        rules_of(branch.settings.for_assigner(branch.strides)),
    )
    fixed = [*branch.labels, *map(_savable, task_labels)], *map(_savable, (branch.class_weights, branch.pos_weight))
    guide_form = [tensor.detach() for tensor in guide.tensors], guide.packing, guide.sizes
    repeat = None if is_compiling() else twin
    return DetectionLoss(*_Loss.apply(plan, fixed, guide_form, repeat, *logits.tensors, *outputs))


def _savable(constant: Any) -> Any:
    """Autograd saves no tensor that was made in inference mode, as those of a criterion that validation built are."""
    is_saved = constant is not None and torch.is_grad_enabled() and not torch.compiler.is_compiling()
    return constant.clone() if is_saved and constant.is_inference() else constant


class _Plan(NamedTuple):
    """All that is not a tensor. A custom op takes these as separate arguments."""

    op: str
    packing: str
    sizes: list[int]
    logit_count: int  # How many of the tensors are box and class logits.
    strides: list[float]
    gains: list[float]
    options: list[float]
    rules: list[float]

    def unpack(
        self, tensors: list[Tensor], task_labels: list[Tensor], class_weights: Tensor | None, pos_weight: Tensor | None
    ) -> tuple["kernels.Branch", "kernels.Task"]:
        """The head's outputs, or their gradients, as the kernels take them."""
        boxes, classes = HeadLogits(tensors[: self.logit_count], self.packing, self.sizes).levels()
        outputs = tensors[self.logit_count :]
        prototypes = outputs.pop() if self.op == "mask_loss" else None
        third = as_levels(outputs, boxes) if outputs else []
        angles = third if self.op == "oriented_loss" else []
        branch = kernels.Branch(boxes, classes, angles, tuple(self.strides), class_weights, pos_weight)
        return branch, kernels.Task(third, branch.strides, prototypes, task_labels, self.options)

    def settings(self, branch: "kernels.Branch") -> "kernels.Settings":
        height, width, *others = self.options if branch.angles else (0.0, 0.0)
        rows, columns = branch.boxes[0].shape[2:]
        return kernels.Settings(height or rows * self.strides[0], width or columns * self.strides[0], *others)

    def allocate(self, branch: "kernels.Branch", task: "kernels.Task", rows: int) -> list[Tensor]:
        """The terms, the label errors, what the detection loss keeps, and what the task keeps."""
        like, anchors = branch.boxes[0], sum([level.shape[2] * level.shape[3] for level in branch.boxes])
        kept = kernels.allocate_kept(like, anchors, rows, rotated=bool(branch.angles))
        task_kernels = _TASK_KERNELS.get(self.op)
        task_kept = task_kernels.allocate_kept(task, kept, kernels.Rules(*self.rules)) if task_kernels else []
        return [kept.weights.new_empty(len(self.gains)), kept.assigned.new_empty(()), *kept, *task_kept]


def _split_kept(saved: Sequence[Tensor]) -> tuple["kernels.Kept", Sequence[Tensor]]:
    count = len(kernels.Kept._fields)
    return kernels.Kept(*saved[:count]), saved[count:]


def _empty_results(tensors: list[Tensor], labels: list[Tensor], *others: Any) -> list[Tensor]:
    plan = _Plan(*others[-len(_Plan._fields) :])
    return plan.allocate(*plan.unpack(tensors, labels[3:], None, None), labels[0].shape[0])


@compilable("fused_loss", fake=_empty_results)
def _forward(
    tensors: list[Tensor],
    labels: list[Tensor],
    class_weights: Tensor | None,
    pos_weight: Tensor | None,
    guide_tensors: list[Tensor],
    guide_packing: str,
    guide_sizes: list[int],
    op: str,
    packing: str,
    sizes: list[int],
    logit_count: int,
    strides: list[float],
    gains: list[float],
    options: list[float],
    rules: list[float],
) -> list[Tensor]:
    plan = _Plan(op, packing, sizes, logit_count, strides, gains, options, rules)
    branch, task = plan.unpack(tensors, labels[3:], class_weights, pos_weight)
    guide = HeadLogits(guide_tensors, guide_packing, guide_sizes).levels() if guide_tensors else None
    terms, label_errors, *saved = results = plan.allocate(branch, task, labels[0].shape[0])
    kept, task_kept = _split_kept(saved)
    with on_device_of(terms):
        sums = kernels.sum_terms(
            branch, guide, labels[:3], kernels.Rules(*rules), plan.settings(branch), kept, label_errors
        )
        task_sums = _TASK_KERNELS[op].sum_terms(task, task_kept, sums) if op in _TASK_KERNELS else None
        kernels.finish(sums, task_sums, gains, terms)
    return results


def _empty_gradients(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in tensors]


@compilable("fused_loss_backward", fake=_empty_gradients)
def _backward(
    tensors: list[Tensor],
    task_labels: list[Tensor],
    class_weights: Tensor | None,
    pos_weight: Tensor | None,
    saved: list[Tensor],
    term_gradients: Tensor,
    op: str,
    packing: str,
    sizes: list[int],
    logit_count: int,
    strides: list[float],
    gains: list[float],
    options: list[float],
    rules: list[float],
) -> list[Tensor]:
    plan = _Plan(op, packing, sizes, logit_count, strides, gains, options, rules)
    gradients, (kept, task_kept) = _empty_gradients(tensors), _split_kept(saved)
    branch, task = plan.unpack(tensors, task_labels, class_weights, pos_weight)
    branch_results, task_results = plan.unpack(gradients, task_labels, None, None)
    upstream = kernels.Upstream(plan.settings(branch), kept, term_gradients, tuple(gains))
    with on_device_of(term_gradients):
        kernels.backward(branch, branch_results, upstream)
        if op in _TASK_KERNELS:
            _TASK_KERNELS[op].backward(task, task_kept, task_results, upstream)
    return gradients


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: tuple, fixed: tuple, guide: tuple, twin: Twin | None, *tensors: Tensor) -> Any:
        labels, class_weights, pos_weight = fixed
        terms, label_errors, *saved = _forward(list(tensors), labels, class_weights, pos_weight, *guide, *plan)
        ctx.save_for_backward(class_weights, pos_weight, *tensors, *labels[3:], *saved)
        ctx.plan, ctx.twin, ctx.counts = plan, twin, (len(tensors), len(labels) - 3)
        ctx.mark_non_differentiable(*saved[:2], label_errors)
        ctx.set_materialize_grads(False)  # Or each output without a gradient would get a launch that fills one.
        return terms, *saved[:2], label_errors

    @staticmethod
    def backward(ctx: Any, term_gradients: Tensor, *unused: None) -> tuple[Tensor | None, ...]:
        class_weights, pos_weight, *rest = ctx.saved_tensors
        tensor_count, label_count = ctx.counts
        tensors, rest = rest[:tensor_count], rest[tensor_count:]
        labels, saved = rest[:label_count], rest[label_count:]
        if needs_history():
            gradients = gradients_by_twin(partial(_repeat, ctx.twin, _Plan(*ctx.plan)), tensors, term_gradients)
        else:
            gradients = list(_backward(tensors, labels, class_weights, pos_weight, saved, term_gradients, *ctx.plan))
            if ctx.twin is not None and not torch._C._autograd._get_current_graph_task_keep_graph():
                ctx.twin = None  # A loss that is kept must not keep its labels.
        return None, None, None, None, *gradients


def _repeat(twin: Twin, plan: _Plan, *tensors: Tensor) -> Tensor:
    logits = HeadLogits(list(tensors[: plan.logit_count]), plan.packing, plan.sizes)
    return twin(*logits.levels(), *tensors[plan.logit_count :]).terms
