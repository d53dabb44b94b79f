"""Every check, over the one table of cases."""

from contextlib import contextmanager

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.launches import watch
from tests.support import assert_same
from yolo11_fast.ops import dispatch
from yolo11_fast.verify.candidates import check_candidates
from yolo11_fast.verify.case import Case, differentiable, named_tensors, observe, output_gradient
from yolo11_fast.verify.cases import all_cases, first_of_each_op
from yolo11_fast.verify.compare import check_case
from yolo11_fast.verify.compilation import compile_case, faults
from yolo11_fast.verify.graph_safety import forbid_host_sync
from yolo11_kernels import choices
from yolo11_kernels.launch import gpu_of

SAMPLE = first_of_each_op(all_cases("tiny"))
LAYOUT_BOUND = ("conv_bn_act", "psa_attention", "sppf_pool")  # The other ops' kernels read any strides.
COMPILED = [case for case in all_cases() if case.compiled]
# sm_90 has the targets, and sm_86 the least shared memory among the GPUs that must be fast.
COMPILATIONS = [(case, target) for case in COMPILED for target in (90, 86)]
COMPILATIONS += [(case, target) for case in first_of_each_op(COMPILED) for target in (75, 100, 120)]


def rows(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.id)


def rows_in_every_dtype(*tags):
    def row(case, dtype):
        marks = [pytest.mark.sample] if case in SAMPLE and dtype == case.usual_dtype else []
        return pytest.param(case, dtype, id=f"{case.id}-{dtype}", marks=marks)

    pairs = [row(case, dtype) for case in all_cases(*tags) for dtype in case.dtypes]
    return pytest.mark.parametrize(("case", "dtype"), pairs)


@contextmanager
def may_decline_below_sm_80(capability):
    try:
        yield
    except dispatch.KernelUnavailableError as error:
        if capability >= 80 or "sm_80" not in str(error):
            raise
        pytest.skip(str(error))


def assert_bit_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


@rows_in_every_dtype("tiny", "edge")
def test_kernel_matches_twin_without_stray_access_or_races(case, dtype, device):
    with watch(), may_decline_below_sm_80(gpu_of(torch.empty(0, device=device)).capability):
        check_case(case, dtype, device)
    assert dispatch.calls[case.op, dispatch.KERNEL]


@pytest.mark.real_gpu
@rows_in_every_dtype("model")
def test_kernel_matches_twin_at_full_size(case, dtype, device):
    check_case(case, dtype, device)
    assert dispatch.calls[case.op, dispatch.KERNEL]


@rows(SAMPLE)
def test_kernel_matches_twin_under_a_sample_of_its_other_launch_configs(case, device):
    """`yolo11-fast check --candidates` takes them all."""
    with watch():
        assert all(ratio <= 1 for ratio in check_candidates(case, case.usual_dtype, device, only_last=True))


def test_a_wrong_launch_config_is_named_even_beneath_another_choice():
    def doubled(x):
        is_split = choices.choose("split", None, (), (False, True))
        return x * (choices.choose("factor", None, (), (2, 2.0000001, 3)) if is_split else 2)

    case = Case("double", "", "tiny", lambda dtype, device: {"x": torch.rand(4)}, doubled, lambda x: x * 2)
    with pytest.raises(AssertionError, match=r"with split=True, factor=3$"):
        list(check_candidates(case, torch.float32, "cpu"))


def test_levels_of_one_input_are_judged_on_one_scale():
    def make(dtype, device):
        return {"levels": [torch.ones(2, dtype=dtype, requires_grad=True) for _ in range(2)]}

    def weighted(*weights):
        return lambda levels: (weights[0] * (levels[0] - 1) + weights[1] * (levels[1] - 1)).sum()

    case = Case("sum", "", "edge", make, weighted(1, 1.001e-18), weighted(1, 1e-18))
    check_case(case, torch.float32, "cpu")
    with pytest.raises(AssertionError, match="gradient of input"):
        check_case(case, torch.float32, "cpu", weighted(1, 1e-4))


@pytest.mark.virtual_gpu
@rows(all_cases("tiny"))
def test_launch_count(case, device, strict):
    inputs = case.inputs(case.usual_dtype, device)
    with watch() as launches:
        outputs = differentiable(case.fused(**inputs))
        forward = len(launches)
        torch.autograd.backward(outputs, [output_gradient(output) for output in outputs])
    assert 1 <= forward <= case.launches[0]
    assert bool(outputs) <= len(launches) - forward <= case.launches[1]


@rows(all_cases("tiny"))
def test_result_does_not_depend_on_the_order_of_programs(case, device, strict):
    first = observe(case.fused, case.inputs(case.usual_dtype, device))
    with watch(reverse=True):
        assert_bit_equal(observe(case.fused, case.inputs(case.usual_dtype, device)), first)


@rows([case for case in SAMPLE if case.launches[1]])
def test_a_second_derivative_is_the_twins(case, device):
    def derivatives(function):
        inputs = case.inputs(torch.float32 if torch.float32 in case.dtypes else case.usual_dtype, device)
        outputs, leaves = differentiable(function(**inputs)), differentiable(inputs)
        loss = sum((output.float().square() * output_gradient(output)).mean() for output in outputs)
        first = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
        second = torch.autograd.grad(sum(slope.float().norm() for slope in first), leaves, materialize_grads=True)
        return [torch.cat([part.detach().float().flatten() for part in parts]) for parts in (first, second)]

    with dispatch.strict():
        got = derivatives(case.fused)
    with sdpa_kernel(SDPBackend.MATH):
        assert_same(got, derivatives(case.twin), 1e-3 if torch.float32 in case.dtypes else 2e-2)


@rows([case for case in all_cases("tiny") if case.launches[1] and case.op in LAYOUT_BOUND])
def test_saved_tensors_may_come_back_contiguous_and_serve_twice(case, device, strict):
    def gradients(times):
        inputs = case.inputs(case.usual_dtype, device)
        outputs = differentiable(case.fused(**inputs))
        arguments = outputs, differentiable(inputs), [output_gradient(output) for output in outputs]
        return [torch.autograd.grad(*arguments, retain_graph=True, materialize_grads=True) for _ in range(times)]

    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().contiguous(), lambda tensor: tensor):
        got = gradients(2)
    assert_same(got, 2 * gradients(1), 2e-3)


@rows(all_cases("tiny"))
def test_no_host_read_and_the_same_operations_for_any_values(case, device, strict):
    assert not dispatch.device_obstacle(device)  # A GPU's trial launch belongs in neither trace.
    traces = []
    for seed in (0, 1):
        inputs = case.inputs(case.usual_dtype, device, seed)
        with forbid_host_sync() as trace:
            observe(case.fused, inputs)
        traces.append(trace)
    assert traces[0] == traces[1]


@rows(all_cases("tiny"))
def test_passes_through_torch_compile_whole(case, device):
    torch.compiler.reset()
    backend = "aot_eager" if dispatch.INTERPRETING else "inductor"
    with watch() as launches:
        check_case(case, case.usual_dtype, device, torch.compile(case.fused, fullgraph=True, backend=backend))
    assert launches != []


@pytest.mark.gpu
@rows(all_cases("tiny"))
def test_replays_in_a_cuda_graph_on_new_values(case, device, strict):
    dtype = case.usual_dtype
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


@pytest.mark.gpu  # Triton compiles nothing while it interprets.
@pytest.mark.parametrize(("case", "target"), COMPILATIONS, ids=[f"{case.id}-sm_{sm}" for case, sm in COMPILATIONS])
def test_compiles_without_faults(case, target):
    """`python -m yolo11_fast.verify.compilation` takes every row for every target."""
    with may_decline_below_sm_80(target):
        assert faults(case, compile_case(case, case.usual_dtype, target), target) == []
