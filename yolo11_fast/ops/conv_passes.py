"""The forward and backward passes of `conv_bn_act`. Each of the convolution's three is a kernel of ours or cuDNN's."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from yolo11_fast.ops import dispatch
from yolo11_fast.ops.backward import gradients_by_twin, needs_history, save_with_layouts, saved_in_their_layouts
from yolo11_fast.ops.batch_norm_act import repeating_twin
from yolo11_fast.ops.side_stream import Gradients, aside
from yolo11_fast.reference.batch_norm_act import bias_act
from yolo11_fast.reference.norm import BatchNormState
from yolo11_fast.wiring.inbox import Inbox, Piece, hand_back, inbox_of, total_of, with_inbox
from yolo11_fast.wiring.slots import Place, Result, fill_copy
from yolo11_kernels import batch_norm_act as norm_kernels
from yolo11_kernels import conv_bn_act as kernels
from yolo11_kernels.conv_bn_act.plans import Tile, tile_for

MAX_POSITIONS = norm_kernels.MAX_POSITIONS


@dataclass
class _Layer:
    """What both directions know of one call. It holds no tensor, since autograd keeps it long after their last use."""

    geometry: kernels.Geometry
    has_kernels: bool
    batch_statistics: bool
    activation: dict[str, Any]
    ending: dict[str, Any]  # The activation again, as the twin takes it.
    eps: float | None  # None without a BatchNorm.
    inbox: Inbox
    x_inbox: Inbox | None
    residual_inbox: Inbox | None

    def tile(self, purpose: str, x: Tensor) -> Tile | None:
        return tile_for(purpose, self.geometry, x) if self.has_kernels else None

    @property
    def only_adds_bias(self) -> bool:
        return self.eps is None and self.ending["activation"] is None

    @property
    def library_arguments(self) -> tuple[Any, ...]:
        geometry = self.geometry
        return [geometry.stride] * 2, [geometry.size // 2] * 2, [1, 1], False, [0, 0], geometry.groups


def run_passes(
    x: Tensor,
    weight: Tensor,
    norm: BatchNormState | None,
    bias: Tensor | None,
    stride: int,
    groups: int,
    result: Result,
    place: Place,
    *,
    activation: str | None,
    negative_slope: float,
    residual: Tensor | None,
) -> Tensor:
    batch, inputs, height, width = x.shape
    geometry = kernels.Geometry(batch, inputs, height, width, len(weight), weight.shape[2], stride, groups)
    weight = weight.to(result.dtype)
    if x.requires_grad or geometry.inputs >= 8:  # An image is converted as it is read.
        x = x.to(result.dtype)
    if norm is None:
        state = norm_kernels.Norm(bias=None if bias is None else bias.to(result.dtype))
    else:
        count, momentum = norm.batches_tracked if norm.training else None, norm.momentum
        state = norm_kernels.Norm(*norm[:4], count, None if momentum is None else float(momentum), float(norm.eps))
    layer = _Layer(
        geometry,
        has_kernels=not kernels.obstacle(geometry, x, weight),
        batch_statistics=norm is not None and norm.uses_batch_statistics,
        activation=norm_kernels.activation_arguments(activation, negative_slope),
        ending={"activation": activation, "negative_slope": negative_slope},
        eps=None if norm is None else float(norm.eps),
        inbox=Inbox(),
        x_inbox=inbox_of(x),
        residual_inbox=inbox_of(residual),
    )
    if dispatch.needs_gradient(x, weight, state.weight, state.bias, residual):
        written = _ConvBlock.apply(x, weight, state.weight, state.bias, residual, layer, state, place)
    else:
        written = _forward(layer, x, weight, state, residual, place, saves=False)[0]
    return with_inbox(written, layer.inbox)


def _new_result(geometry: kernels.Geometry, weight: Tensor) -> Tensor:
    shape = geometry.batch, geometry.outputs, *geometry.out_size
    return torch.empty(shape, dtype=weight.dtype, device=weight.device, memory_format=torch.channels_last)


def _suits_kernels(image: Tensor | None) -> bool:
    return image is None or (kernels.is_matrix(image) if image.shape[1] % 8 else kernels.is_vectorised(image))


def _forward(
    layer: _Layer, x: Tensor, weight: Tensor, norm: Any, residual: Tensor | None, place: Place, saves: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The result, and if it `saves`, the convolution's own result and the BatchNorm's coefficients."""
    geometry, (out, copy) = layer.geometry, place
    tile = layer.tile("forward", x)
    raw = saved = moments = None
    is_one_launch = not saves and not layer.batch_statistics and _suits_kernels(out) and _suits_kernels(residual)
    if tile and is_one_launch:
        result = _new_result(geometry, weight) if out is None else out.data
        kernels.convolve(geometry, tile, x, weight, result, kernels.Epilogue(norm, layer.activation, residual))
    else:
        if tile:
            raw, nothing = _new_result(geometry, weight), kernels.NO_EPILOGUE
            epilogue = None if layer.batch_statistics else nothing
            moments = kernels.convolve(geometry, tile, x, weight, raw, epilogue, norm.batches_tracked)
        else:
            raw = torch.convolution(x.to(weight.dtype), weight, None, *layer.library_arguments)
        result = out.data if out is not None else torch.empty_like(raw) if saves else raw
        options: dict[str, Any] = {"batch_statistics": layer.batch_statistics, "moments": moments, "saves": saves}
        if copy is not None and kernels.is_vectorised(raw) and kernels.is_vectorised(copy):
            options["copy"], copy = copy, None
        saved = norm_kernels.forward(raw, norm, residual, result, layer.activation, **options)
    if copy is not None:
        fill_copy(copy, result)
    return result, raw if saves else None, saved


class _ConvBlock(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        gain: Tensor | None,
        shift: Tensor | None,
        residual: Tensor | None,
        layer: _Layer,
        norm: Any,
        place: Place,
    ) -> Tensor:
        result, raw, saved = _forward(layer, x, weight, norm, residual, place, saves=not layer.only_adds_bias)
        ctx.set_materialize_grads(False)
        save_with_layouts(ctx, x, weight, gain, shift, raw, saved)
        ctx.layer, ctx.shape = layer, result.shape
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        layer, wanted = ctx.layer, ctx.needs_input_grad
        x, weight, gain, shift, raw, saved = saved_in_their_layouts(ctx)
        if not (pieces := layer.inbox.drain(gradient)):
            return (None,) * len(wanted)
        if needs_history():
            gradient = total_of(pieces, ctx.shape)
            own = gradients_by_twin(partial(_repeat, layer, saved), (x, weight, gain, shift), gradient)
            return *own, gradient if wanted[4] else None, None, None, None
        bias = shift if wanted[3] and layer.only_adds_bias else None
        # The fused kernels make the weight's gradient in any case, and the input's only for some convolutions.
        may_fuse = wanted[1] and (not wanted[0] or layer.geometry.size == 1 or layer.geometry.is_depthwise)
        fused = layer.tile("backward", x) if may_fuse and not (layer.geometry.is_depthwise and raw is None) else None
        pieces = _for_kernels(pieces, ctx.shape, raw, conv_reads_it=bool(fused) or raw is None)
        through = of_gain = of_shift = None
        if raw is None:
            gradient = of_raw = pieces[0][0]
        elif fused:
            arguments = raw, saved, pieces, layer.activation, layer.batch_statistics
            gradient, norm = norm_kernels.gradient_sums(*arguments, "sums")
            through, of_gain, of_shift = kernels.ThroughNorm(raw, norm, layer.activation), norm.of_weight, norm.of_bias
        else:
            arguments = raw, saved, pieces, layer.activation, layer.batch_statistics
            of_raw, of_gain, of_shift, gradient = norm_kernels.backward(*arguments, wanted[2] or wanted[3])
        of_residual = hand_back(layer.residual_inbox, gradient) if wanted[4] else None
        if fused:
            of_x, of_weight, of_bias = _both_gradients(layer, fused, x, weight, bias, gradient, wanted[0], through)
        else:
            of_x, of_weight, of_bias = _separate_gradients(layer, x, weight, bias, of_raw, wanted[0], wanted[1])
        of_x = hand_back(layer.x_inbox, of_x) if wanted[0] and of_x is not None else None
        gradients = of_x, of_weight, of_gain, of_bias if raw is None else of_shift, of_residual
        return tuple(gradients[index] if is_wanted else None for index, is_wanted in enumerate(wanted))


def _repeat(
    layer: _Layer, saved: Tensor, x: Tensor, weight: Tensor, gain: Tensor | None, shift: Tensor | None
) -> Tensor:
    """The forward pass in plain PyTorch, without its residual."""
    raw = torch.convolution(x.to(weight.dtype), weight, None, *layer.library_arguments)
    if layer.eps is None:
        return bias_act(raw, shift, **layer.ending)
    return repeating_twin(saved, layer.eps, layer.batch_statistics, **layer.ending)(raw, gain, shift)


def _for_kernels(pieces: list[Piece], shape: torch.Size, raw: Tensor | None, conv_reads_it: bool) -> list[Piece]:
    """The same gradient, in pieces that the BatchNorm's kernel can add up, or else in one."""
    if len(pieces) > 1 or pieces[0][0].shape != shape:
        pieces = sorted(pieces, key=lambda piece: piece[0].shape[2] == shape[2])  # One of twice the size goes first.
        fit = raw is not None and kernels.is_vectorised(raw) and len(pieces) <= norm_kernels.MOST_PIECES
        fit = fit and all(piece.shape[2] == shape[2] for piece, _ in pieces[1:])
        if fit and all(kernels.is_vectorised(piece) and first % 8 == 0 for piece, first in pieces):
            return pieces
    whole = total_of(pieces, shape)
    if conv_reads_it and not _suits_kernels(whole):
        whole = torch.empty_like(whole, memory_format=torch.channels_last).copy_(whole)
    return [(whole, 0)]


def _take_addend(inbox: Inbox | None, x: Tensor) -> Tensor | None:
    """A gradient that another reader of x has left, for our kernel to add to its own."""
    for index, (piece, _) in enumerate(inbox.pieces if inbox is not None and inbox.is_open else ()):
        if piece.shape == x.shape and kernels.is_vectorised(piece):
            return inbox.pieces.pop(index)[0]  # type: ignore[union-attr]
    return None


def _both_gradients(
    layer: _Layer,
    tile: Tile,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gradient: Tensor,
    of_input: bool,
    through: Any = None,
) -> Gradients:
    added = _take_addend(layer.x_inbox, x) if of_input else None
    options = {"through": through, "of_input": of_input, "added": added, "of_bias": bias is not None}
    of_x, shares = kernels.gradients(layer.geometry, tile, x, weight, gradient, **options)
    return of_x, *aside((weight, bias), lambda: kernels.weight_gradient(shares, weight))


def _separate_gradients(
    layer: _Layer, x: Tensor, weight: Tensor, bias: Tensor | None, gradient: Tensor, of_input: bool, of_weight: bool
) -> Gradients:
    geometry, suits = layer.geometry, _suits_kernels(gradient)
    weight_tile = layer.tile("weight_gradient", x) if suits and of_weight else None
    if geometry.is_depthwise and weight_tile and bias is None:
        return _both_gradients(layer, weight_tile, x, weight, None, gradient, of_input)

    def library(x: Tensor, *wanted: bool) -> Gradients:
        arguments = gradient, x, weight, [geometry.outputs], *layer.library_arguments, wanted
        return torch.ops.aten.convolution_backward(*arguments)

    def of_parameters() -> Gradients:
        if weight_tile is None or geometry.is_depthwise:
            return library(x.to(weight.dtype), False, of_weight, bias is not None)[1:]
        shares = kernels.gradients(geometry, weight_tile, x, weight, gradient, of_bias=bias is not None)[1]
        return kernels.weight_gradient(shares, weight)

    parameters: Gradients = (None, None)
    if of_weight or bias is not None:
        parameters = aside((weight if of_weight else None, bias), of_parameters)
    if not of_input:
        return None, *parameters
    if suits and (tile := layer.tile("input_gradient", x)):
        return kernels.input_gradient(geometry, tile, gradient, weight, _take_addend(layer.x_inbox, x)), *parameters
    # cuDNN reads only the shape of x here, but PyTorch would first copy a slice.
    stand_in = torch.empty_like(x) if x.stride(3) > geometry.inputs else x
    return library(stand_in, True, False, False)[0], *parameters
