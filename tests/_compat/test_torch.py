"""What nbperf assumes of torch. A failure here names the assumption that a new release has broken."""

import itertools

import pytest
import torch
from torch import nn

from nbperf._compat import autograd, compiler, cuda, dynamo, flags, profiler
from nbperf._compat.dispatch import OperatorMode
from nbperf._compat.patching import Patches
from nbperf.trace import live
from nbperf.trace.events import Kind

TF32_CHANGES = [
    "pass",
    "torch.set_float32_matmul_precision('medium')",
    "torch.backends.cuda.matmul.allow_tf32 = True",
    "torch.backends.cudnn.allow_tf32 = False",
]
TF32_CHANGES += flags.HAS_NEW_TF32_API * [
    "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
    "torch.backends.fp32_precision = 'tf32'",
]


def test_both_tf32_apis_read_as_before_after_any_change():
    original = flags.Flags()
    try:
        for before, change in itertools.product(TF32_CHANGES, repeat=2):
            exec(before)
            saved = flags.Flags()
            exec(change)
            saved.restore()
            assert flags.read_tf32() == saved.tf32, (before, change)
            original.restore()
            assert flags.read_tf32() == original.tf32, (before, change)
    finally:
        original.restore()


@pytest.mark.parametrize("place", [autograd.RUN_BACKWARD, dynamo.CAPTURE_CALL, profiler.PREPARE])
def test_patched_names_exist(place):
    assert callable(getattr(*place))


def test_backward_and_grad_pass_through_one_call():
    calls, x = [], torch.ones(1, requires_grad=True)
    with Patches() as patches:
        patches.wrap(*autograd.RUN_BACKWARD, lambda run: lambda *a, **k: (calls.append(1), run(*a, **k))[1])
        x.sum().backward()
        torch.autograd.grad(x.sum(), x)
    assert len(calls) == 2


def test_a_backward_node_has_its_forwards_number():
    number, seen = autograd.next_sequence_nr(), []
    y = torch.ones(1, requires_grad=True).sin()
    y.grad_fn.register_prehook(lambda _: seen.append(autograd.running_sequence_nr()))
    y.backward()
    assert seen == [number] and autograd.running_sequence_nr() is None


def test_tensor_internals():
    lazy, tensor = nn.LazyLinear(2).weight, torch.ones(2, requires_grad=True)
    tensor.register_hook(print)
    assert autograd.detached(lazy).numel() == 0 and not autograd.is_wrapper_subclass(tensor)
    assert [list(hooks.values()) for hooks in autograd.tensor_hooks(tensor)] == [[print]]
    assert autograd.tensors_in({"a": [tensor, 1]}) == [tensor]


def test_a_dispatch_mode_sees_autocast_and_under_inference_mode_needs_decomposing():
    seen = []
    mode = OperatorMode(
        "mm".__eq__,
        {"linear", "matmul"}.__contains__,
        lambda name, args, kwargs, run: (seen.append(args[0].dtype), run())[1],
    )
    mode.start()
    with torch.inference_mode(), torch.autocast("cpu"):
        nn.functional.linear(torch.ones(2, 2), torch.ones(2, 2))
    mode.stop()
    assert seen == [torch.bfloat16]


def test_a_recording_has_ranges_shapes_and_memory_and_can_be_paused():
    x = torch.ones(4, 4)
    recording = profiler.Recording(shapes=True, memory=True, gpu=False)
    recording.start()
    assert profiler.is_busy()
    with profiler.Range(f"{live.LAYER_PREFIX}3"):
        x @ x
    profiler.listen(False)
    x @ x
    table = live.read(recording.stop())
    assert [table.names[name] for name in table.only(Kind.LAYER)["name"]] == ["3"] and not profiler.is_busy()
    assert table.only(Kind.OPERATOR)["amount"].sum() == 128 and 64 in table.only(Kind.MEMORY)["amount"]


def test_compile_callbacks_fire_and_marked_functions_are_left_alone():
    events = []

    @dynamo.untraced
    def ours(x):
        events.append((dynamo.under_compile_entry(), torch.compiler.is_compiling()))
        return x + 1

    def function(x):
        return ours(x.sin()).cos()

    compiled = torch.compile(function, backend="eager")
    with dynamo.compile_callbacks(lambda *_: events.append("start"), lambda *_: events.append("end")):
        compiled(torch.ones(2))
    assert events[:3] == ["start", "end", (True, False)] and dynamo.uncompiled(compiled) is function
    before = dynamo.guard_failure_counts()
    compiled(torch.ones(2, dtype=torch.float64))
    assert "dtype mismatch" in dynamo.new_guard_failure(before)


def test_ten_variants_all_compile_and_leave_no_cache():
    model, footprint = nn.Linear(2, 2), compiler.Footprint()
    for _ in range(10):
        variant = compiler.Compiler(footprint, "eager", "default", None, False)
        with variant.active():
            variant.compile(model.forward)(torch.ones(2))
        assert (variant.calls, variant.graphs) == (1, [1])
    assert footprint.most_entries() == 1 and footprint.remove()


def test_changing_shapes_do_not_leak_between_variants():
    symbolic = []

    def backend(graph, inputs):
        symbolic.append(any(isinstance(each, torch.SymInt) for each in inputs))
        return graph

    def function(x):
        torch._dynamo.graph_break()
        return x.sin()

    footprint = compiler.Footprint()
    for sizes in ((3, 4), (5,)):
        variant = compiler.Compiler(footprint, backend, "default", None, False)
        compiled = variant.compile(function)
        with variant.active():
            for size in sizes:
                compiled(torch.ones(size))
    footprint.remove()
    assert symbolic == [False, True, False]


def test_compile_method_works_says_whether_it_does():
    graphs, model = [], nn.Sequential(nn.Linear(2, 2))
    model.compile(backend=lambda graph, inputs: (graphs.append(graph), graph)[1])
    model(torch.ones(2))
    assert bool(graphs) == compiler.compile_method_works(model) and dynamo.is_compiled(model)


def test_modes_and_devices():
    assert {"default", "reduce-overhead", "max-autotune"} <= set(
        compiler.modes()
    ) and "aot_eager" in compiler.backends()
    assert compiler.uses_cuda_graphs("reduce-overhead") and not compiler.uses_cuda_graphs("default")
    assert len(cuda.generators()) == torch.cuda.device_count() >= len(cuda.devices_in_use())


def test_builds_that_an_interrupt_has_killed_are_forgotten(notebook):
    from torch._inductor import codecache

    codecache.CppPythonBindingsCodeCache.cache["killed"] = None
    assert isinstance(notebook.attempt("%%compile_bench\nraise KeyboardInterrupt").error_in_exec, KeyboardInterrupt)
    assert "killed" not in codecache.CppPythonBindingsCodeCache.cache


def test_a_power_tells_its_exponent():
    x = torch.ones(2, requires_grad=True)
    assert [autograd.exponent_of(each.grad_fn) for each in (x**0.5, x**x, 2**x, x + 1)] == [0.5, None, None, None]
