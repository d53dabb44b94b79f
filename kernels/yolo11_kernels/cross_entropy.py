"""The part of binary cross-entropy that does not depend on the target: BCE(x, t) = softplus(x) − x·t."""

import triton
import triton.language as tl

from yolo11_kernels.exponentials import fast_exp


@triton.jit
def softplus(logits: tl.tensor) -> tl.tensor:
    """log(1 + e) is e times a polynomial fitted on [0, 1], to 2e-7 of its value.

    A logarithm would cost more than the load, and 1 + e loses most digits of the usual e of 1e-5.
    """
    small = fast_exp(-tl.abs(logits))
    series = ((-0.008574884 * small + 0.044215256) * small - 0.107855699) * small + 0.177572108
    series = (((series * small - 0.244997014) * small + 0.332761982) * small - 0.499974516) * small + 0.999999811
    return series * small + tl.maximum(logits, 0.0)
