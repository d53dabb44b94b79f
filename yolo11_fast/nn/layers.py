"""The layers of a Conv or attention block as fused ops, for any module that has Ultralytics' child names.

An op stands in for several children without calling them. So each has a function that says when it may not.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from yolo11_fast import ops
from yolo11_fast.reference.blocks import attend
from yolo11_fast.reference.norm import BatchNormState
from yolo11_fast.wiring import structure
from yolo11_fast.wiring.attachments import attachment
from yolo11_fast.wiring.slots import Slot, plus, run

_NORMS = (nn.BatchNorm2d,)
_ACTIVATIONS = (nn.SiLU, nn.Identity)


def child_obstacle(name: str, child: nn.Module | None, expected: tuple[type, ...]) -> str | None:
    """Why an op may not stand in for `child`, or None."""
    if child is None:
        return f"it has no {name}"
    if getattr(type(child), "stock_class", type(child)) not in expected:  # A swapped module is of a subclass.
        return f"{name} is a {type(child).__name__}"
    attached = attachment(child)
    return attached and f"{name} has {attached}"


def conv_obstacle(block: Any) -> str | None:
    children = block._modules
    skipped = ("bn", children["bn"], _NORMS) if "bn" in children else ("conv", children["conv"], (nn.Conv2d,))
    return child_obstacle(*skipped) or child_obstacle("act", children.get("act"), _ACTIVATIONS)


def conv_block(block: Any, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
    """Convolution, BatchNorm, activation and residual. The last three are one op where that pays."""
    conv, norm, act = block._modules["conv"], block._modules["bn"], block._modules["act"]
    raw = conv(x)
    if not ops.batch_norm_act_pays(raw) or conv_obstacle(block):
        return plus(act(norm(raw)), residual)
    return _finish(ops.batch_norm_act, raw, BatchNormState.of(norm), act, residual, slot)


def folded_conv_block(block: Any, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
    """The same after BatchNorm is folded into the convolution. PyTorch would add the bias in a pass of its own."""
    conv, act = block._modules["conv"], block._modules["act"]
    if not ops.batch_norm_act_pays(x) or conv_obstacle(block) or conv.bias is None or torch.is_grad_enabled():
        return plus(act(conv(x)), residual)
    return _finish(ops.bias_act, conv._conv_forward(x, conv.weight, None), conv.bias, act, residual, slot)


def _finish(
    op: Any, raw: Tensor, parameters: Any, act: nn.Module, residual: Tensor | None, slot: Slot | None
) -> Tensor:
    activation = "silu" if type(act) is nn.SiLU else None
    if residual is not None and (residual.dtype != raw.dtype or residual.shape != raw.shape):
        return residual + op(raw, parameters, activation=activation)  # The sum is promoted or broadcast.
    return op(raw, parameters, activation=activation, residual=residual, out=None if slot is None else slot(raw))


def attention_obstacle(block: Any, branch_class: type) -> str | None:
    """`branch_class` is the class that the positional branch is known to be right with."""
    if reason := child_obstacle("pe", block.pe, (branch_class,)):
        return reason
    conv, norm, act = (block.pe._modules.get(name) for name in ("conv", "bn", "act"))
    reason = child_obstacle("pe.conv", conv, (nn.Conv2d,)) or child_obstacle("pe.act", act, (nn.Identity,))
    if reason or (norm is not None and (reason := child_obstacle("pe.bn", norm, (*_NORMS, nn.SyncBatchNorm)))):
        return reason
    geometry = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.padding_mode, conv.weight.shape[1])
    if geometry != ((3, 3), (1, 1), (1, 1), (1, 1), "zeros", 1) or conv.in_channels != conv.out_channels:
        return "pe.conv is not a depthwise 3×3 convolution"
    return None


def attention_block(block: Any, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
    if isinstance(block.pe._modules.get("bn"), nn.SyncBatchNorm):  # Its statistics span the ranks.
        return attention_calling_branch(block, x, residual, slot)
    return structure.attention(block, x, residual, slot, op=partial(attend, ops.psa_attention))


def attention_calling_branch(block: Any, x: Tensor, residual: Tensor | None, slot: Slot | None) -> Tensor:
    """The attention kernel with an empty stencil, plus the positional branch as a module."""
    qkv = run(block.qkv, x)
    values = qkv.unflatten(1, (block.num_heads, -1))[:, :, 2 * block.key_dim :].flatten(1, 2)
    stencil = qkv.new_zeros(values.shape[1], 1, 3, 3)
    attended = ops.psa_attention(qkv, stencil, num_heads=block.num_heads, key_dim=block.key_dim, scale=block.scale)
    return run(block.proj, attended + block.pe(values), residual, slot)
