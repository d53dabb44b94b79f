"""Ways to lay out the values of a (B, C, H, W) tensor in memory."""

import mmap

import torch

from yolo11_fast.verify.cases.batch_norm_act import channel_slice, channels_last, cropped, nchw


def transposed(values):
    return values.mT.contiguous().mT


def every_other(values):
    return values.repeat_interleave(2, 1).repeat_interleave(2, 3)[:, ::2, :, ::2]


def expanded(values):
    """Not the same values: the first row of the first image, repeated by strides of zero."""
    return values[:1, :, :1].expand_as(values)


LAYOUTS = (channels_last, nchw, channel_slice, cropped, transposed, every_other)
GRADIENT_LAYOUTS = (nchw, cropped, expanded)


def far_apart(values):
    """With 2³⁰ elements from one image to the next. Without a real GPU, only the pages that hold them take memory."""
    elements = (len(values) - 1) * 2**30 + values[0].numel()
    if values.is_cuda:
        memory = values.new_empty(0).set_(torch.UntypedStorage(elements * values.element_size(), device=values.device))
    else:
        memory = torch.frombuffer(mmap.mmap(-1, elements * values.element_size()), dtype=values.dtype)
    return memory.as_strided(values.shape, (2**30, *values[0].contiguous().stride())).copy_(values.detach())
