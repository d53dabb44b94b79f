"""Where `torch.nn.functional.interpolate` reads for a bilinear resize, rounded as its CUDA kernel rounds."""

import triton
import triton.language as tl


@triton.jit
def neighbours(place: tl.tensor, scale: tl.tensor, length: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Along one axis: the two places of the source that bilinear resizing blends, and the share of the second."""
    source = tl.maximum(tl.fma(scale, place.to(tl.float32) + 0.5, -0.5), 0.0)
    first = tl.minimum(source.to(tl.int32), length - 1)
    return first, tl.minimum(first + 1, length - 1), source - first.to(tl.float32)
