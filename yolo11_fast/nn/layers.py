"""The layers of a Conv or attention block as fused ops, for any module that has Ultralytics' child names.

An op stands in for several children without calling them. So each has a function that says when it may not.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from yolo11_fast import ops
from yolo11_fast.ops.conv_bn_act import result_of, result_pays, write_conv_block
from yolo11_fast.reference.blocks import Heads, attend
from yolo11_fast.reference.head import Logits
from yolo11_fast.reference.norm import BatchNormState
from yolo11_fast.versions import autocast_dtype
from yolo11_fast.wiring import structure
from yolo11_fast.wiring.attachments import attachment
from yolo11_fast.wiring.forks import for_each_level
from yolo11_fast.wiring.inbox import exposed
from yolo11_fast.wiring.layout import memory_format_of
from yolo11_fast.wiring.slots import Result, Slot, Writer, is_plain_sequence, plus, run, writes

_NORMS = (nn.BatchNorm2d,)
ACTIVATIONS: dict[type, str | None] = {
    nn.Identity: None,
    nn.SiLU: "silu",
    nn.ReLU: "relu",
    nn.ReLU6: "relu6",
    nn.LeakyReLU: "leaky_relu",
    nn.Hardswish: "hardswish",
    nn.Mish: "mish",
    nn.GELU: "gelu",
}


def child_obstacle(name: str, child: nn.Module | None, expected: tuple[type, ...]) -> str | None:
    """Why an op may not stand in for `child`, or None."""
    if child is None:
        return f"it has no {name}"
    if getattr(type(child), "stock_class", type(child)) not in expected:  # A swapped module is of a subclass.
        return f"{name} is a {type(child).__name__}"
    attached = attachment(child)
    return attached and f"{name} has {attached}"


def conv_obstacle(block: Any) -> str | None:
    """Why no op stands in for any child of a Conv block, or None."""
    children = block._modules
    return (
        child_obstacle("bn", children["bn"], _NORMS)
        if "bn" in children
        else child_obstacle("conv", children["conv"], (nn.Conv2d,))
    )


def _activation_of(act: Any) -> dict[str, Any] | None:
    """As keywords of an op, or None if the module must be called."""
    kind = type(act)
    if kind not in ACTIVATIONS or attachment(act) or (kind is nn.ReLU6 and (act.min_val, act.max_val) != (0, 6)):
        return None
    if kind is nn.GELU and act.approximate != "none":
        return {"activation": "gelu_tanh", "negative_slope": 0.0} if act.approximate == "tanh" else None
    slope = act.negative_slope if kind is nn.LeakyReLU else 0.0
    return {"activation": ACTIVATIONS[kind], "negative_slope": slope} if isinstance(slope, int | float) else None


def _is_plain_convolution(conv: Any, x: Tensor) -> bool:
    """Whether `conv_bn_act` computes what `conv(x)` would. Of a bad input, the module says what is wrong."""
    if type(conv) is not nn.Conv2d or attachment(conv) or "_conv_forward" in vars(conv):
        return False
    weight, stride = conv.weight, conv.stride
    size = weight.shape[2]
    return (
        (weight.shape[3], conv.padding, conv.dilation, conv.padding_mode) == (size, (size // 2,) * 2, (1, 1), "zeros")
        and size % 2 == 1
        and stride == (stride[0],) * 2
        and type(weight) in (nn.Parameter, Tensor)
        and x.ndim == 4
        and (x.shape[1], x.device) == (weight.shape[1] * conv.groups, weight.device)
        and (x.dtype == weight.dtype or autocast_dtype(x.device) is not None)
    )


def _layer(conv: Any, norm: Any, act: Any, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
    """`act(norm(conv(x))) + residual`. Ops stand in for as much of that as they know, where they pay."""
    raw = None
    if _is_plain_convolution(conv, x):
        result = result_of(x, conv.weight, conv.stride[0])
    else:
        raw = conv(exposed(x))
        result = Result(raw.shape, raw.dtype, raw.device, memory_format_of(raw))
    is_known = raw is None if norm is None else not child_obstacle("bn", norm, _NORMS)
    if not is_known or len(result.shape) != 4 or not result_pays(result):
        raw = conv(x) if raw is None else raw
        raw = raw if norm is None else norm(raw)
        return plus(raw if act is None else act(raw), residual)

    ending = None if act is None else _activation_of(act)
    calls_act = act is not None and ending is None
    # The sum may be promoted or broadcast.
    adds_later = calls_act or (residual is not None and (residual.shape, residual.dtype) != result[:2])
    ending = (ending or {"activation": None, "negative_slope": 0.0}) | {"residual": None if adds_later else residual}
    state, slot = None if norm is None else BatchNormState.of(norm), None if adds_later else slot
    if raw is None:
        written = write_conv_block(x, conv.weight, state, conv.bias, conv.stride[0], conv.groups, slot, **ending)
    else:
        assert state is not None
        written = ops.batch_norm_act(raw, state, out=slot and slot(result).out, **ending)
    return plus(act(exposed(written)) if calls_act else written, residual) if adds_later else written


def conv_block(block: Any, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
    return _layer(block.conv, block.bn, block.act, x, residual, slot)


def folded_conv_block(block: Any, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
    """The same after BatchNorm is folded into the convolution."""
    return _layer(block.conv, None, block.act, x, residual, slot)


def head_logits(box_branch: Any, class_branch: Any, features: Sequence[Tensor]) -> Logits:
    """Like `Logits.of`, with the last convolutions fused too."""

    def both(index: int, level: Tensor) -> tuple[Tensor, Tensor]:
        if not (is_plain_sequence(box_branch[index]) and writes(box_branch[index][0])):  # It may write to the map.
            return head_branch(box_branch[index], level), head_branch(class_branch[index], level)
        # The backward pass then reaches the depthwise convolution last, whose kernel adds the other's gradient.
        scores = head_branch(class_branch[index], level)
        return head_branch(box_branch[index], level), scores

    if len(features) != len(box_branch):
        raise ValueError(f"features: expected {len(box_branch)} maps, got {len(features)}")
    may_fork = partial(_are_independent, [*box_branch, *class_branch])
    return Logits(*zip(*for_each_level(both, features, may_fork), strict=True))


def _are_independent(branches: list[nn.Module]) -> bool:
    """Whether they run only code of ours, and move no statistics in common."""
    parts = [part for branch in branches for part in branch.modules()]
    norms = [part for part in parts if type(part) in _NORMS]
    known = (nn.Sequential, nn.Conv2d, *_NORMS, *ACTIVATIONS)
    return len(set(norms)) == len(norms) and all(isinstance(part, Writer) or type(part) in known for part in parts)


def head_branch(branch: Any, x: Tensor) -> Tensor:
    """`branch(x)`, for Conv blocks that end in a bare convolution."""
    if not is_plain_sequence(branch) or type(branch[-1]) is not nn.Conv2d:
        return exposed(run(branch, x))
    *blocks, last = branch
    for block in blocks:
        x = run(block, x)
    return exposed(_layer(last, None, None, x, None, None))


def attention_obstacle(block: Any, branch_class: type) -> str | None:
    """`branch_class` is the class that the positional branch is known to be right with."""
    if reason := child_obstacle("pe", block.pe, (branch_class,)):
        return reason
    conv, norm, act = (block.pe._modules.get(name) for name in ("conv", "bn", "act"))
    reason = child_obstacle("pe.conv", conv, (nn.Conv2d,)) or child_obstacle("pe.act", act, (nn.Identity,))
    if reason or (norm is not None and (reason := child_obstacle("pe.bn", norm, (*_NORMS, nn.SyncBatchNorm)))):
        return reason
    size = conv.weight.shape[2]
    geometry = (*conv.weight.shape[1:], conv.stride, conv.padding, conv.dilation, conv.padding_mode, conv.in_channels)
    if size % 2 == 0 or geometry != (1, size, size, (1, 1), (size // 2,) * 2, (1, 1), "zeros", conv.out_channels):
        return "pe.conv is not a square depthwise convolution that keeps the size"
    return None


def attention_block(block: Any, heads: Heads, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
    if isinstance(block.pe._modules.get("bn"), nn.SyncBatchNorm):  # Its statistics span the ranks.
        return attention_calling_branch(block, heads, x, residual, slot)
    return structure.attention(block, x, residual, slot, op=partial(attend, ops.psa_attention, heads))


def attention_calling_branch(block: Any, heads: Heads, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
    """The attention kernel with an empty stencil, plus the positional branch as a module."""
    qkv = run(block.qkv, x)
    values = qkv.unflatten(1, (heads.num_heads, -1))[:, :, 2 * heads.key_dim :].flatten(1, 2)
    stencil = qkv.new_zeros(values.shape[1], 1, 3, 3)
    attended = ops.psa_attention(qkv, stencil, **heads._asdict())
    return run(block.proj, attended + block.pe(values), residual, slot)
