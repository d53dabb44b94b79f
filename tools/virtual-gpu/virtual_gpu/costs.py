"""What a launch costs, by one method for every kind of kernel: the distinct bytes of its tensors, and its FLOPs."""

from collections.abc import Iterator
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from virtual_gpu.launches import Launch, layouts_in
from virtual_gpu.ordering import Layout, merged
from virtual_gpu.stand_ins import cudnn_format

# A model of an H100, and not a measurement.
LAUNCH_SECONDS, BYTES_PER_SECOND, FLOPS_PER_SECOND = 1.5e-6, 2.55e12, 560e12
CONVOLUTION, TRITON, ATEN = "convolution", "triton", "aten"


class Cost(NamedTuple):
    family: str
    name: str
    bytes: int
    flops: int = 0
    flops_depend_on_data: bool = False

    @property
    def modelled_seconds(self) -> float:
        return LAUNCH_SECONDS + max(self.bytes / BYTES_PER_SECOND, self.flops / FLOPS_PER_SECOND)


def distinct_bytes(*values: Any) -> int:
    layouts = sorted({layout for layout in layouts_in(values) if layout.distinct_bytes})
    if all(first.end <= second.address for first, second in pairwise(layouts)):
        return sum(layout.distinct_bytes for layout in layouts)
    return int(np.diff(merged([layout.runs() for layout in layouts])).sum())


def costs_of(launch: Launch) -> Iterator[Cost]:
    if launch.name == "_convolution":
        images, weight, bias = launch.arguments[:3]
        yield from _forward(images, weight, bias, launch.results)
    elif launch.name == "convolution_backward":
        yield from _backward(*launch.arguments[:3], *launch.results)
    else:
        family = TRITON if launch.is_triton else ATEN
        yield Cost(family, launch.name, distinct_bytes(launch.arguments, launch.results), *launch.count_flops())


def _forward(images: Layout, weight: Layout, bias: Layout | None, result: Layout) -> Iterator[Cost]:
    yield from _copy_for_cudnn(images, images, weight)
    yield Cost(CONVOLUTION, "forward", distinct_bytes(images, weight, result), _flops(result, weight))
    if bias:  # PyTorch adds it in a kernel of its own.
        yield Cost(CONVOLUTION, "bias", distinct_bytes(result, bias))


def _backward(gradient: Layout, images: Layout, weight: Layout, *results: Layout | None) -> Iterator[Cost]:
    to_images, to_weight, to_bias = results
    flops = _flops(gradient, weight)
    yield from _copy_for_cudnn(gradient, images, weight)
    if to_images:
        yield Cost(CONVOLUTION, "input gradient", distinct_bytes(gradient, weight, to_images), flops)
    if to_weight:
        yield from _copy_for_cudnn(images, images, weight)
        yield Cost(CONVOLUTION, "weight gradient", distinct_bytes(gradient, images, to_weight), flops)
    if to_bias:
        yield Cost(CONVOLUTION, "bias", distinct_bytes(gradient, to_bias))


def _flops(result: Layout, weight: Layout) -> int:
    return 2 * prod(result.shape) * prod(weight.shape[1:])


def _copy_for_cudnn(operand: Layout, images: Layout, weight: Layout) -> Iterator[Cost]:
    def like(layout: Layout) -> torch.Tensor:
        return torch.empty_strided(layout.shape, layout.strides, device="meta")

    if not like(operand).is_contiguous(memory_format=cudnn_format(like(images), like(weight))):
        yield Cost(CONVOLUTION, "copy for cuDNN", operand.distinct_bytes + prod(operand.shape) * operand.element_size)
