"""One row of the table of cases, and how a row is run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils import _pytree as pytree  # PyTorch 2.2 lacks some of its names.

Inputs = dict[str, Any]
ALL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Case:
    """`tiny` rows are typical inputs, small enough for the interpreter, and take every check. `edge` rows are odd
    inputs, as small. `model` rows have YOLO11's real sizes: they are compiled anywhere, and run and timed on a GPU."""

    op: str
    name: str
    tag: Literal["tiny", "edge", "model"]
    # Keyword arguments of `fused` and `twin`, from torch's global generator. Those that need gradients get them.
    make: Callable[[torch.dtype, torch.device], Inputs]
    fused: Callable[..., Any]
    twin: Callable[..., Any]
    dtypes: tuple[torch.dtype, ...] = ALL_DTYPES
    # The most Triton launches allowed, forward and backward.
    launches: tuple[int, int] = (1, 1)
    # The least bytes that any implementation moves, forward and backward, for a given element size.
    least_bytes: Callable[[int], tuple[int, int]] | None = None
    flops: tuple[int, int] = (0, 0)
    # Other ways to the same result, timed beside ours. "stock" stands in for the twin as the eager baseline.
    peers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    # The op makes choices at thresholds, so float64 is no oracle: compare with the twin in the same dtype.
    discrete: bool = False
    # Given the inputs, replacements for some of them that leave no such choice hanging on a rounding.
    # Float64 is then an oracle after all.
    settle: Callable[[Inputs], Inputs] | None = None
    # Whether this row is compiled for every GPU by the tests, and which of its kernels must then show what.
    compiled: bool = False
    tensor_cores: tuple[str, ...] = ()
    wide_loads: tuple[str, ...] = ()

    @property
    def id(self) -> str:
        return f"{self.op}-{self.name}"

    @property
    def usual_dtype(self) -> torch.dtype:
        return torch.float16 if torch.float16 in self.dtypes else self.dtypes[0]

    def inputs(self, dtype: torch.dtype, device: torch.device | str, seed: int = 0) -> Inputs:
        device = torch.device(device)
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(seed)
            return self.make(dtype, device)


def widened(inputs: Inputs) -> Inputs:
    """The same values in float64."""

    def widen(tensor: Tensor) -> Tensor:
        dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(dtype, copy=True).requires_grad_(tensor.requires_grad)

    return pytree.tree_map_only(Tensor, widen, inputs)


def differentiable(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.requires_grad]


def output_gradient(output: Tensor) -> Tensor:
    """A fixed gradient laid out like `output`. Every dtype holds its values exactly, so all runs get the same one."""
    generator = torch.Generator(output.device).manual_seed(1)
    sixteenths = torch.randint(-24, 40, output.shape, generator=generator, device=output.device, dtype=torch.int8)
    return torch.empty_like(output).copy_(sixteenths * 2 + 1).div_(32)


def named_tensors(prefix: str, tree: Any) -> dict[str, Tensor]:
    leaves = pytree.tree_flatten_with_path(tree)[0]
    return {prefix + pytree.keystr(path): leaf for path, leaf in leaves if isinstance(leaf, Tensor)}


def observe(function: Callable[..., Any], inputs: Inputs) -> dict[str, Tensor]:
    """Run forward and backward. Return by name the outputs, the gradients, and the inputs as the call left them."""
    result = function(**inputs)
    arguments = named_tensors("input", inputs)
    seen = named_tensors("output", result) | arguments
    if outputs := differentiable(result):
        leaves = {name: tensor for name, tensor in arguments.items() if tensor.requires_grad}
        gradients = torch.autograd.grad(
            outputs, list(leaves.values()), [output_gradient(output) for output in outputs], materialize_grads=True
        )
        seen |= {f"gradient of {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return {name: tensor.detach() for name, tensor in seen.items()}
