"""Muon's orthogonalisation of many small matrices in a few batches.

The iteration takes the same launches for a batch of any size. Rows and columns of zeros stay zero and change nothing
else, and a transposed matrix gives the transposed result, so matrices of different shapes can share a batch.
"""

from collections import defaultdict

import torch
from torch import Tensor

Shape = tuple[int, int]
# Modelled: the iteration moves about 60 bytes an element, so this much padding costs what a batch's launches do.
MOST_PADDING = 4_000_000
# From "Muon: An optimizer for hidden layers in neural networks", Jordan et al., 2024.
LINEAR, CUBIC, QUINTIC, ITERATIONS, EPSILON = 3.4445, -4.7750, 2.0315, 5, 1e-7


def orthogonalise(updates: list[Tensor]) -> list[Tensor]:
    """Each update is a matrix with a row for each output channel. The results are laid out like the updates."""
    by_shape: dict[Shape, list[int]] = defaultdict(list)
    for index, update in enumerate(updates):
        by_shape[len(update), update[0].numel()].append(index)
    results = list(updates)
    for shapes in _batches({shape: len(indices) for shape, indices in by_shape.items()}):
        counts = [len(by_shape[shape]) for shape in shapes]
        batch = updates[0].new_zeros((sum(counts), *_bounds(shapes)), dtype=torch.bfloat16)
        for shape, part in zip(shapes, batch.split(counts), strict=True):
            # The order of the columns does not matter, so they are taken as they lie in memory.
            matrices = [updates[index].as_strided(shape, (shape[1], 1)) for index in by_shape[shape]]
            _unpadded(part, shape).copy_(torch.stack(matrices) if len(matrices) > 1 else matrices[0])
        for shape, part in zip(shapes, _newton_schulz(batch).split(counts), strict=True):
            widened = _unpadded(part, shape).to(torch.float32, memory_format=torch.contiguous_format)
            for index, matrix in zip(by_shape[shape], widened, strict=True):
                results[index] = matrix.as_strided(updates[index].shape, updates[index].stride())
                if (tallness := updates[index].shape[-2] / updates[index].shape[-1]) > 1:
                    results[index].mul_(tallness**0.5)
    return results


def _newton_schulz(wide: Tensor) -> Tensor:
    """Moves each matrix's singular values toward one, by an odd polynomial of the matrix."""
    wide = wide / torch.linalg.vector_norm(wide, dim=(1, 2), keepdim=True).add_(EPSILON)
    for _ in range(ITERATIONS):
        gram = wide.bmm(wide.mT)
        wide = wide.baddbmm(gram.baddbmm(gram, gram, beta=CUBIC, alpha=QUINTIC), wide, beta=LINEAR)
    return wide


def _unpadded(part: Tensor, shape: Shape) -> Tensor:
    """In a batch, every matrix lies with its shorter side as rows."""
    corner = part[:, : min(shape), : max(shape)]
    return corner.mT if shape[0] > shape[1] else corner


def _bounds(shapes: list[Shape]) -> Shape:
    return max(map(min, shapes)), max(map(max, shapes))


def _batches(counts: dict[Shape, int]) -> list[list[Shape]]:
    def padding(shapes: list[Shape]) -> int:
        rows, columns = _bounds(shapes)
        return sum(counts[shape] * (rows * columns - shape[0] * shape[1]) for shape in shapes)

    batches: list[list[Shape]] = []
    for shape in sorted(counts, key=lambda shape: shape[0] * shape[1], reverse=True):
        closest = min(batches, key=lambda batch: padding([*batch, shape]) - padding(batch), default=None)
        if closest is not None and padding([*closest, shape]) <= MOST_PADDING:
            closest.append(shape)
        else:
            batches.append([shape])
    return batches
