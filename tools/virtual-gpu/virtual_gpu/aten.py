"""Replaces each ATen op's CUDA kernel with its CPU kernel, run on the same memory.

Everything above the kernel stays real: autograd, autocast, the caching allocator and the choice of backend.
"""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch._dynamo  # A meta kernel would import it, which PyTorch 2.8 cannot do inside one of our kernels.
from torch import Tensor

from virtual_gpu import launches, runtime
from virtual_gpu.ordering import Access, Layout
from virtual_gpu.stand_ins import STAND_INS

CPU, META = torch.device("cpu"), torch.device("meta")
# Their CUDA forms launch nothing.
LEFT_REAL = {
    "empty", "empty_strided", "resize_", "set_", "record_stream", "is_set_to", "_fused_sdp_choice",
    "_efficientzerotensor",
}  # fmt: skip
# They have no CUDA entry in the dispatcher, and reach CUDA's kernels from C++.
ALSO_REPLACED = {"aten::copy_", "aten::_convolution", "aten::convolution_backward"}
COPIES = {"copy_", "_foreach_copy_"}
INDEXING = {"index", "_index_put_impl_"}
PLAIN = {int, float, bool, str, type(None), torch.dtype}

_guards: Any = torch._C._dynamo.guards
_libraries: list[torch.library.Library] = []


def _map(function: Callable[[Tensor], Any], value: Any, device: torch.device | None = None) -> Any:
    """Like `tree_map`, which would double the cost of a small op. Also moves a `device` argument."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, (list, tuple)):
        items = [each if type(each) in PLAIN else _map(function, each, device) for each in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: _map(function, each, device) for key, each in value.items()}
    if isinstance(value, torch.Generator):
        return None
    return device if device and isinstance(value, torch.device) else value


def _tensors(*values: Any) -> list[Tensor]:
    found: list[Tensor] = []
    for value in values:
        if isinstance(value, (list, tuple)):
            found += _tensors(*value)
        elif type(value) not in PLAIN and isinstance(value, Tensor):
            found.append(value)
    return found


def _blank(like: Tensor, device: torch.device) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)


def _blank_on_device(like: Tensor) -> Tensor:
    """Made past the dispatcher, which in deterministic mode would launch another kernel to fill it."""
    return _guards._empty_strided_cuda(tuple(like.shape), like.stride(), like.dtype)


def _on_host(tensor: Tensor) -> Tensor:
    """The same memory as a CPU tensor, which does not keep it alive."""
    if not tensor.is_cuda:
        return tensor
    if not tensor.numel():
        return _blank(tensor, CPU)
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    alias = _guards._empty_strided_cpu((0,), (1,), tensor.dtype)
    return alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _is_reachable(tensor: Tensor) -> bool:
    return tensor.is_cuda or runtime.allocation_at(tensor.data_ptr()) is not None


def _as_captured(tensor: Tensor) -> Tensor:
    """A launch takes CPU scalars by value."""
    return _on_host(tensor) if _is_reachable(tensor) else tensor.clone()


def _accesses(tensors: list[Tensor], *, writes: bool) -> list[Access]:
    return [Layout.of(tensor).access(writes=writes) for tensor in tensors if tensor.numel() and _is_reachable(tensor)]


class _Kernel:
    def __init__(self, op: Any) -> None:
        self.op, self.name = op, op.overloadpacket.__name__
        self.function = STAND_INS.get(op, op)
        arguments = op._schema.arguments
        self.written_places = [
            (index, argument.name)
            for index, argument in enumerate(arguments)
            if argument.alias_info and argument.alias_info.is_write
        ]
        # BatchNorm's schema does not say that training moves the running statistics.
        self.moves_statistics = self.name in ("native_batch_norm", "cudnn_batch_norm")
        self.has_out = any(argument.is_out for argument in arguments)
        self.is_in_place = self.name.endswith("_") and bool(self.written_places)
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in self.name
        self.reads_on_host = bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags))
        takes_numbers = torch._C._should_allow_numbers_as_tensors(self.name)
        self.tensor_places = [] if takes_numbers else [i for i, a in enumerate(arguments) if str(a.type) == "Tensor"]

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        capturing = torch._C._cuda_isCurrentStreamCapturing()
        args = self._with_numbers_as_tensors(args)
        given, written = _tensors(*args, *kwargs.values()), self._written(args, kwargs)
        self._check_devices(given, capturing)
        waits = self._waits(args, given)
        if waits and capturing:
            torch.cuda.current_stream().synchronize()  # Raises, and breaks the capture.

        # A capture must not compute, and an `out` of the wrong size cannot grow on the host.
        must_foresee = capturing or launches.is_skipping or (self.has_out and not all(map(Tensor.numel, written)))
        if must_foresee:
            values, written_values = self._foresee(args, kwargs)
            for tensor, value in zip(written, written_values, strict=True):
                if tensor.shape != value.shape:
                    tensor.resize_(value.shape)
        host_args, host_kwargs = _map(_as_captured if capturing else _on_host, (args, kwargs), CPU)
        host_written = self._written(host_args, host_kwargs)
        compute: Callable[[], Any] = partial(self._compute, host_args, host_kwargs, kwargs.get("generator"))
        if not must_foresee or not (_tensors(values) or written):
            values, written_values = compute(), host_written
            compute = lambda: values  # noqa: E731  It must not run twice.

        # Results that are not written arguments are made on the device, and filled when the launch runs.
        originals = {id(value): tensor for value, tensor in zip(written_values, written, strict=True)}
        results = _map(
            lambda value: originals[id(value)] if id(value) in originals else _blank_on_device(value), values
        )
        made = [None if any(result is tensor for tensor in written) else result for result in _tensors(results)]
        changed = [*written, *(tensor for tensor in made if tensor is not None)]
        if changed and not any(map(Tensor.numel, changed)):
            return results  # Nothing is launched for empty tensors.
        accesses = _accesses(given, writes=False) + _accesses(changed, writes=True)
        may_skip = self.name not in COPIES or all(tensor.is_cuda for tensor in given)
        run = partial(_fill, compute, _map(_on_host, made), host_written, accesses, may_skip)
        is_read_later = capturing or launches.is_logging()
        arguments, described = (
            map(launches.described, ([*args, *kwargs.values()], results)) if is_read_later else ((), ())
        )
        launches.submit(launches.Launch(self.name, False, arguments, described, run), launches.current_stream())
        if waits:
            torch.cuda.current_stream().synchronize()
        return results

    def _with_numbers_as_tensors(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher hands over C++'s wrapped numbers as Python's, which most ops do not take back."""
        if not any(isinstance(args[index], int | float) for index in self.tensor_places if index < len(args)):
            return args
        return tuple(
            torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device=CPU)
            if index in self.tensor_places and isinstance(value, int | float)
            else value
            for index, value in enumerate(args)
        )

    def _written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        if not (self.written_places or self.moves_statistics):
            return []
        values = [args[index] if index < len(args) else kwargs.get(name) for index, name in self.written_places]
        return _tensors([values, args[3:5] if self.moves_statistics and args[5] else ()])

    def _check_devices(self, given: list[Tensor], capturing: bool) -> None:
        on_cpu = [tensor for tensor in given if not tensor.is_cuda]
        if self.name in COPIES:
            if capturing and any(tensor.numel() and not _is_reachable(tensor) for tensor in on_cpu):
                raise RuntimeError(
                    "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU tensor is pinned"
                )
        elif self.name not in INDEXING and any(tensor.ndim for tensor in on_cpu):
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu ({self.op})")

    def _waits(self, args: tuple[Any, ...], given: list[Tensor]) -> bool:
        """Whether the real kernel makes the host wait for the stream."""
        if self.name in COPIES:
            non_blocking = len(args) > 2 and args[2]
            return not non_blocking and any(tensor.numel() and not tensor.is_cuda for tensor in given)
        if self.name in INDEXING:
            return any(index.dtype == torch.bool or not index.is_cuda for index in _tensors(args[1]))
        return self.reads_on_host

    def _foresee(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Tensor]]:
        """Tensors with the layouts of the results and of the written arguments. No argument changes."""
        if self.is_in_place:
            return args[0] if self.op._schema.returns else None, self._written(args, kwargs)
        try:
            stand_ins = _map(lambda t: _blank(t, META) if t.is_cuda else t, (args, kwargs), META)
            return self.function(*stand_ins[0], **stand_ins[1]), self._written(*stand_ins)
        except (RuntimeError, NotImplementedError):  # It has no meta kernel, or its shapes depend on values.
            stand_ins = _map(lambda tensor: _on_host(tensor).clone(), (args, kwargs), CPU)
            return self.function(*stand_ins[0], **stand_ins[1]), self._written(*stand_ins)

    def _compute(self, args: tuple[Any, ...], kwargs: dict[str, Any], generator: torch.Generator | None) -> Any:
        if not self.is_random:
            return self.function(*args, **kwargs)
        # Draws follow the CUDA generator's seed and offset, in replays too, and leave the CPU's as it was.
        generator = generator or torch.cuda.default_generators[0]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed((generator.initial_seed() * 1000003 + generator.get_offset()) % 2**31)
            generator.set_offset(generator.get_offset() + 4)
            return self.function(*args, **kwargs)


def _fill(
    compute: Callable[[], Any], made: list[Tensor | None], written: list[Tensor], accesses: list[Access], may_skip: bool
) -> list[Access]:
    changed = _tensors([made, written])
    if launches.is_skipping and may_skip and any(tensor.is_floating_point() for tensor in changed):
        for tensor in changed:
            if tensor.nbytes <= launches.LARGEST_ZEROED_BYTES:
                tensor.zero_()
    else:
        for target, value in zip(made, _tensors(compute()), strict=True):
            if target is not None:
                target.copy_(value)
    return accesses


def _cuda_kernel(op: Any) -> Callable[..., Any]:
    kernel = cache(partial(_Kernel, op))  # Most ops are never called.

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return kernel()(args, kwargs)

    return call


def install(namespace: str) -> None:
    library = torch.library.Library(namespace, "IMPL")
    _libraries.append(library)
    for full_name in torch._C._dispatch_get_all_op_names():
        if not full_name.startswith(f"{namespace}::"):
            continue
        if full_name in ALSO_REPLACED or torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA"):
            name, _, overload = full_name.partition("::")[2].partition(".")
            op = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
            if name not in LEFT_REAL and not op.is_view:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # That a kernel is overridden.
                    library.impl(op, _cuda_kernel(op), "CUDA", allow_override=True)
