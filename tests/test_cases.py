"""Every check, over the one table of cases."""

import os
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch

from yolo11_fast.ops import dispatch
from yolo11_fast.verify.case import Case, differentiable, named_tensors, observe, output_gradient
from yolo11_fast.verify.cases import all_cases
from yolo11_fast.verify.compare import check_case
from yolo11_fast.verify.graph_safety import forbid_host_sync
from yolo11_fast.verify.interpreter_watch import watch_interpreter


def rows(*tags):
    return pytest.mark.parametrize("case", all_cases(*tags), ids=lambda case: case.id)


def rows_in_every_dtype(*tags):
    pairs = [(case, dtype) for case in all_cases(*tags) for dtype in case.dtypes]
    return pytest.mark.parametrize(("case", "dtype"), pairs, ids=[f"{case.id}-{dtype}" for case, dtype in pairs])


def assert_bit_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


@rows_in_every_dtype("tiny", "edge")
def test_kernel_matches_twin_without_stray_access_or_races(case, dtype, device):
    with watch_interpreter() if dispatch.INTERPRETING else nullcontext():
        check_case(case, dtype, device)
    assert dispatch.calls[case.op, dispatch.KERNEL]


@pytest.mark.gpu
@rows_in_every_dtype("model")
def test_kernel_matches_twin_at_full_size(case, dtype, device):
    check_case(case, dtype, device)
    assert dispatch.calls[case.op, dispatch.KERNEL]


def test_levels_of_one_input_are_judged_on_one_scale():
    def make(dtype, device):
        return {"levels": [torch.ones(2, dtype=dtype, requires_grad=True) for _ in range(2)]}

    def weighted(*weights):
        return lambda levels: (weights[0] * (levels[0] - 1) + weights[1] * (levels[1] - 1)).sum()

    case = Case("sum", "", "edge", make, weighted(1, 1.001e-18), weighted(1, 1e-18))
    check_case(case, torch.float32, "cpu")
    with pytest.raises(AssertionError, match="gradient of input"):
        check_case(case, torch.float32, "cpu", weighted(1, 1e-4))


@pytest.mark.interpreter
@rows("tiny")
def test_launch_count(case, device, strict):
    inputs = case.inputs(case.dtypes[0], device)
    with watch_interpreter(races=False) as launches:
        outputs = differentiable(case.fused(**inputs))
        forward = len(launches)
        torch.autograd.backward(outputs, [output_gradient(output) for output in outputs])
    assert 1 <= forward <= case.launches[0]
    assert bool(outputs) <= len(launches) - forward <= case.launches[1]


@rows("tiny")
def test_result_does_not_depend_on_the_order_of_programs(case, device, strict):
    first = observe(case.fused, case.inputs(case.dtypes[0], device))
    with watch_interpreter(races=False, reverse=True) if dispatch.INTERPRETING else nullcontext():
        assert_bit_equal(observe(case.fused, case.inputs(case.dtypes[0], device)), first)


@rows("tiny")
def test_no_host_read_and_the_same_operations_for_any_values(case, device, strict):
    assert not dispatch.device_obstacle(device)  # A GPU's trial launch belongs in neither trace.
    traces = []
    for seed in (0, 1):
        inputs = case.inputs(case.dtypes[0], device, seed)
        with forbid_host_sync() as trace:
            observe(case.fused, inputs)
        traces.append(trace)
    assert traces[0] == traces[1]


@rows("tiny")
def test_passes_through_torch_compile_whole(case, device):
    torch.compiler.reset()
    backend = "aot_eager" if dispatch.INTERPRETING else "inductor"
    with watch_interpreter(races=False) if dispatch.INTERPRETING else nullcontext([None]) as launches:
        check_case(case, case.dtypes[0], device, torch.compile(case.fused, fullgraph=True, backend=backend))
    assert launches


@pytest.mark.gpu
@rows("tiny")
def test_replays_in_a_cuda_graph_on_new_values(case, device, strict):
    dtype = case.dtypes[0]
    expected = observe(case.fused, case.inputs(dtype, device, seed=1))
    static, graph = case.inputs(dtype, device), torch.cuda.CUDAGraph()
    gradients = [output_gradient(output) for output in differentiable(case.fused(**case.inputs(dtype, device)))]
    with torch.cuda.graph(graph):
        result = case.fused(**static)
        torch.autograd.backward(differentiable(result), gradients)
    arguments = named_tensors("input", static)
    for name, tensor in named_tensors("input", case.inputs(dtype, device, seed=1)).items():
        arguments[name].detach().copy_(tensor)
    graph.replay()
    replayed = named_tensors("output", result)
    replayed |= {f"gradient of {name}": tensor.grad for name, tensor in arguments.items() if tensor.grad is not None}
    assert_bit_equal(replayed, {name: expected[name] for name in replayed})


@pytest.mark.parametrize("target", [75, 80, 86, 90, 100, 120])
def test_compiles_for_every_gpu(target):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "yolo11_fast.verify.compilation", "--target", str(target)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "registers=" in result.stdout
