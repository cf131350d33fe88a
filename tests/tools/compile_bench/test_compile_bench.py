import gc
import math
import os
import pickle
import subprocess
import sys
import time
import types

import pytest
import torch
from support import BUILDING_CELLS, EXPERIMENT, MLP, QUICK_BENCH, STEP, codes, finding, flat, loop
from torch._inductor import exc

import nbperf
from nbperf._compat import compiler
from nbperf.frontends.output import Output
from nbperf.measure.memory import peak_memory
from nbperf.tools.compile_bench import rules, view
from nbperf.tools.compile_bench.data import BenchData, Variant

P100 = types.SimpleNamespace(name="P100", major=6, minor=0)
BREAKS = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 4)
    def forward(self, tokens):
        out = self.linear(tokens).relu()
        first = out.sum().item()
        out = out.sin() + 1
        second = out.max().item()
        if out.mean() > -5:
            out = out.cos()
        return out
model, x = Net(), torch.randn(8, 16)
"""


def custom(transform):
    """A backend that passes each graph's results through a function."""
    return lambda graph, inputs: lambda *args: [transform(result) for result in graph(*args)]


@pytest.mark.slow
def test_inductor_is_timed_checked_and_explained(notebook):
    notebook.run(MLP)
    report = notebook.magic("compile_bench --mode default,reduce-overhead --budget 1", STEP)
    assert list(report.variants) == ["eager", "default", "reduce-overhead"]
    eager, default = report.variants["eager"], report.variants["default"]
    assert {variant.status for variant in report.variants.values()} == {"ok"}
    assert default.speedup == pytest.approx(eager.median_s / default.median_s)
    assert default.speedup_interval[0] <= default.speedup <= default.speedup_interval[1]
    assert len(default.samples) == len(eager.samples) >= 3 and default.compile_s > 10 * default.median_s
    assert (
        default.cache
        and default.peak_bytes > 0
        and [check.what for check in default.agreement] == ["outputs", "gradients"]
    )
    assert any("relu" in kernel for kernel, _ in default.explanation.fused)
    assert dict(default.explanation.library_calls) == {"addmm": 2, "mm": 3}
    assert any("async_compile" in text for _, text in default.explanation.listings)
    assert "CUDA graphs need CUDA" in flat(report)


@pytest.mark.slow
def test_a_real_gain_has_a_break_even_and_a_line_to_paste(notebook):
    notebook.run(
        MLP + "model[2].register_forward_hook(lambda *_: None if torch.compiler.is_compiling() else time.sleep(0.05))"
    )
    report = notebook.magic("compile_bench --backend aot_eager --dynamic --budget 3", STEP)
    eager, default = report.variants.values()
    assert default.status == "ok", default.reason
    assert default.break_even == math.ceil(default.compile_s / (eager.median_s - default.median_s))
    assert report.headline.startswith("torch.compile pays") and default.fix in str(report)
    assert default.fix.endswith('backend="aot_eager", dynamic=True)')
    keys = list(notebook["model"].state_dict())
    notebook.run(default.fix + STEP)
    assert list(notebook["model"].state_dict()) == keys


@pytest.mark.parametrize(
    ("first", "ending"),
    [
        (Variant("ok", (), 0.8, 1.25, (1.2, 1.3), 30.0, 150), "`default`, so by itself it may take up to 64 steps"),
        (Variant("failed", reason="no memory"), "`default`, so by itself it may take longer to pay."),
        (Variant("ok", (), 0.25, 4.0, (3.9, 4.1), 30.0, 40), None),
    ],
)
def test_a_later_modes_break_even_comes_with_what_it_needs_by_itself(first, ending):
    variants = {
        "eager": Variant("ok", (), 1.0, 1.0, (1.0, 1.0), 0.0),
        "default": first,
        "reduce-overhead": Variant("ok", (), 0.5, 2.0, (1.9, 2.1), 2.0, 4),
        "max-autotune": Variant("ok", (), 0.8, 1.25, (1.2, 1.3), 500.0, 2500),
    }
    headline = view.headline(BenchData(variants, "inductor", ("model",), 1, False))
    if ending:
        assert "pays after 4 steps" in headline and ending in headline
    else:
        assert "pays after 40 steps" in headline and "by itself" not in headline


@pytest.mark.slow
def test_a_slowdown_is_reported_with_the_advice_to_stay_eager():
    report = nbperf.compile_bench(
        torch.relu, torch.ones(4), backend=custom(lambda out: (time.sleep(0.001), out)[1]), budget=3
    )
    assert report.variants["default"].break_even is None and "does not pay" in report.headline
    assert "fixed cost" in finding(report, "slower-compiled").message and "Stay eager" in flat(report)


@pytest.mark.parametrize(
    ("eager_s", "compiled_s", "backend", "on_gpu", "words"),
    [
        (1.68e-3, 2.2e-3, "inductor", True, "too small to earn it back"),
        (2.31e-3, 3.4e-3, "inductor", True, "bound by the host, it is the calls"),  # The same MLP, on a slower host.
        (0.05, 0.06, "inductor", False, "`--backend aot_eager` loses as much"),
        (0.05, 0.06, "aot_eager", False, "Capturing alone costs"),
    ],
)
def test_a_slowdown_is_not_blamed_on_kernels_that_were_not_timed(eager_s, compiled_s, backend, on_gpu, words):
    ratio = eager_s / compiled_s
    variants = {
        "eager": Variant("ok", (), eager_s, 1.0, (1.0, 1.0)),
        "default": Variant("ok", (), compiled_s, ratio, (0.99 * ratio, 1.01 * ratio)),
    }
    data = BenchData(variants, backend, ("model",), 1, False)
    (found,) = rules.findings(rules.Bench(data, None, {}, {}, {}, (), on_gpu=on_gpu))
    assert found.code == "slower-compiled" and words in found.message
    assert found.seconds == pytest.approx(compiled_s - eager_s)


@pytest.mark.parametrize(
    ("transform", "what"),
    [
        (lambda out: out * 1.05, "outputs"),
        (lambda out: out * math.nan, "outputs"),
        (lambda out: 2 * out - out.detach(), "gradients"),
    ],
)
def test_wrong_results_are_caught(transform, what):
    model, x = torch.nn.Linear(4, 4), torch.randn(3, 4)
    report = nbperf.compile_bench(lambda: model(x).sum().backward(), backend=custom(transform), budget=0.2)
    assert report.variants["default"].status == "mismatch" and what in finding(report, "mismatch").message
    assert report.variants["default"].break_even is None and report.headline.startswith("Do not compile")


def test_a_failing_variant_leaves_the_eager_time():
    def backend(graph, inputs):
        raise torch.OutOfMemoryError("no room")

    report = nbperf.compile_bench(torch.nn.Linear(4, 4), torch.ones(4), backend=backend, budget=0.2)
    assert report.variants["eager"].median_s > 0 and report.variants["default"].speedup is None
    assert (
        report.variants["default"].status == "failed" and "out of memory" in finding(report, "compile-failed").message
    )


@pytest.mark.skipif("lite" not in compiler.modes(), reason="this torch has no lite mode")
@pytest.mark.slow
def test_lite_runs_despite_torchs_layout_fault_and_so_does_its_line_to_paste(notebook, graph_device):
    notebook.run(f"""
        import torch
        from torch import nn
        model = nn.Sequential(nn.Conv2d(128, 128, 3), nn.BatchNorm2d(128), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
        model, x = model.to("{graph_device}"), torch.randn(2, 128, 6, 6, device="{graph_device}")
    """)
    step = "model(x).square().sum().backward()"
    report = notebook.magic("compile_bench --mode lite,default --budget 0.1", step)
    lite, default = report.variants["lite"], report.variants["default"]
    assert lite.status == default.status == "ok" and torch._inductor.config.layout_optimization, report
    assert "layout" not in default.fix and ("layout" in lite.fix) == ("layout-fault" in codes(report))
    assert all("`lite`" in each.message for each in report.findings if each.code == "layout-fault")
    try:
        notebook.run(f"{lite.fix}\n{step}")
    finally:  # Not by monkeypatch, whose undoing removes the setting from torch's config.
        torch._inductor.config.layout_optimization = True


@pytest.mark.slow
def test_a_retried_compile_counts_the_try_that_started_the_compiler(monkeypatch):
    def faulty_at_first(self, graph, inputs):
        if self.config.get("layout_optimization") is False:
            return graph
        time.sleep(2)
        raise AssertionError("stride 1==9 at dim=1\nError in op: torch.ops.aten.convolution.default")

    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", faulty_at_first)
    report = nbperf.compile_bench(torch.nn.Linear(2, 2), torch.ones(2), budget=0.1)
    assert report.variants["default"].status == "ok" and report.variants["default"].compile_s >= 2
    assert "both tries" in finding(report, "layout-fault").message


def test_a_layout_fault_that_the_setting_does_not_mend_is_tried_twice_and_fails(monkeypatch):
    tries = []

    def faulty(self, graph, inputs):
        tries.append(self.config.get("layout_optimization"))
        raise AssertionError("stride 1==9 at dim=1\nError in op: torch.ops.aten.convolution.default")

    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", faulty)
    report = nbperf.compile_bench(torch.nn.Linear(2, 2), torch.ones(2), budget=0.1)
    assert tries == [None, False] and report.variants["default"].status == "failed"
    assert list(codes(report)) == ["compile-failed"]


@pytest.mark.parametrize(
    ("interval", "said"), [((0.7, 1.4), "0.70–1.40"), ((0.5, 2e3), "0.50 or more"), ((1e-4, 1e4), "any value")]
)
def test_a_noisy_verdict_gives_its_range_however_wide(interval, said):
    variants = {"eager": Variant("ok", median_s=1.0), "default": Variant("ok", (), 1.0, 1.0, interval)}
    headline = view.headline(BenchData(variants, "inductor", ("model",), 1, False))
    assert headline.startswith(f"Too noisy to tell: the speed-up could be {said} (")


@pytest.mark.slow
def test_a_missing_cpp_compiler_is_said_in_a_line(tmp_path):
    script = "import torch, nbperf; print(nbperf.compile_bench(lambda x: x.sin() + 1, torch.ones(4), budget=0.2))"
    environment = {**os.environ, "CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    text = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    ).stdout
    assert "[missing-compiler] `default` cannot run: there is no C++ compiler" in text and "An eager step takes" in text


def test_graph_breaks_are_grouped_by_cause_on_the_users_lines_in_every_run(notebook):
    notebook.run(BREAKS)
    for _ in range(2):
        names = set(notebook.shell.user_ns)
        report = notebook.magic(QUICK_BENCH, "model(x)")
        reads, branch = (each for each in report.findings if each.code == "graph-break")
        assert reads.where.text == "first = out.sum().item()" and "line 9" in reads.message
        assert "capture_scalar_outputs" in reads.fix and branch.where.text == "if out.mean() > -5:"
        assert not {
            name for name in set(notebook.shell.user_ns) - names if name.strip("_0123456789") not in ("", "report")
        }
    failed = notebook.magic(QUICK_BENCH + " --fullgraph", "model(x)")
    assert failed.variants["default"].status == "failed"


@pytest.mark.parametrize("line", ["if h.max() > 0: h = h + 1", "h = torch.split(h, [sizes[0], sizes[1]])[0]"])
def test_a_break_is_placed_once_and_never_inside_the_compiler(notebook, line):
    notebook.run(f"def work(x, sizes):\n    h = x.sin()\n    {line}\n    return h * 2\nsizes = torch.tensor([1, 2])")
    report = notebook.magic(QUICK_BENCH, "work(torch.ones(3), sizes)")
    found = finding(report, "graph-break")
    assert str(found.where) == f"work(), line 3: {line}" and "Also at" not in found.message
    assert report.headline.startswith("torch.compile captured ") and "Stay eager" not in flat(report)


def test_measuring_memory_prints_nothing_of_its_own(notebook, capfd):
    notebook.run(MLP + "import os\nkept = [torch.ones(99) for _ in range(1500)]")
    with peak_memory(torch.device("cpu")) as peak:
        notebook.run("new = torch.ones(1000); kept.clear(); os.write(2, b'from C');")
    written = capfd.readouterr().err  # Kineto logs too, where another profiler was this process's first.
    assert "from C" in written and "Memory block" not in written and peak.bytes == 4000


def test_a_changed_dimension_is_named_and_kept_out_of_the_step_time(notebook):
    notebook.run(MLP)
    report = notebook.magic(QUICK_BENCH, "for n in (8, 5, 6): model(x[:n])")
    assert "dimension 0 of `input` changed from 8 to 5" in finding(report, "recompile").message
    assert all(report.variants["default"].samples)


def test_passing_the_recompile_limit_marks_the_timing_as_partly_eager(notebook):
    notebook.run("def scale(x, mode): return x * len(mode)\nx = torch.ones(3)")
    report = notebook.magic(QUICK_BENCH, "for n in range(12): scale(x, 'a' * n)")
    assert report.variants["default"].partly_eager and "partly eager" in flat(report)
    assert (
        "`scale`" in finding(report, "recompile-limit").message and "mode" in finding(report, "recompile-limit").message
    )


@pytest.mark.parametrize(
    ("setup", "cell", "fix"),
    [
        ("", "model.forward(x)", 'model.forward = torch.compile(model.forward, backend="eager")'),
        ("nets = {'main': model}", "nets['main'](x)", "nets['main']"),
        ("def f(x): return x.sin()", "f(x)", 'f = torch.compile(f, backend="eager")'),
        ("", "def f(x): return x.sin()\nf(x)", 'f = torch.compile(f, backend="eager")'),
        ("", "z = x.sin()\nz + 1", "@torch.compile"),
        (
            "model.generate = lambda x: [model(x) for _ in range(3)]\nnet = torch.compile(model)",
            "net.generate(x)",
            ".compile(",
        ),
        ("", "model = nn.Linear(16, 2); model(x)", "compile("),
        ("import copy", "for _ in range(3): model(x); best = copy.deepcopy(model.state_dict())", "compile("),
        ("import copy", STEP + "best = copy.deepcopy(model)", "compile("),
        (
            "import copy",
            "best = copy.deepcopy(model)\n" + loop(3, STEP + "best = copy.deepcopy(model)"),
            "compile(",
        ),
    ],
)
def test_what_is_really_called_gets_compiled(notebook, setup, cell, fix):
    notebook.run(MLP + setup)
    variant = notebook.magic(QUICK_BENCH, cell).variants["default"]
    assert variant.status == "ok" and fix in variant.fix, variant.reason


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize(
    "cell", ["for _ in range(5): act(x)", "act(x); act(x);", "a = x.sin()\nprint(a.sum())\nb = a.cos()", "noisy();"]
)
def test_code_without_a_model_is_compiled_and_makes_one_step(notebook, backend, cell):
    notebook.run(MLP + "def act(x): return (x + 1).relu()\ndef noisy(): print(x.sin().sum()); return x.cos()")
    report = notebook.magic(f"compile_bench --backend {backend} --budget 0.2", cell)
    assert report.variants["default"].status == "ok", report.variants["default"].reason
    assert report._data.steps == 1 and ("graph-break" in codes(report)) == ("act" not in cell)


@pytest.mark.parametrize(
    ("names", "cell", "why"), [("unused", "model(x)", "never calls"), ("", "sum(range(5))", "no tensor operations")]
)
def test_there_is_no_ratio_for_code_that_was_not_compiled(notebook, names, cell, why):
    notebook.run(MLP + "unused = nn.Linear(2, 2)")
    report = notebook.magic(f"{QUICK_BENCH} {names}", cell)
    assert (report.variants["default"].status, report.variants["default"].speedup) == ("not_compiled", None)
    assert codes(report) == ["not-compiled"] and why in flat(report)


def test_a_cell_that_only_builds_says_so(notebook):
    assert "only builds" in notebook.refusal(QUICK_BENCH, "net = nn.Linear(16, 2)")


@pytest.mark.parametrize("cell", BUILDING_CELLS)
def test_a_model_that_is_built_in_a_loop_or_a_helper_is_compiled_once(notebook, cell):
    notebook.run(MLP + EXPERIMENT)
    model, graphs = notebook["model"], []
    torch._dynamo.register_backend(lambda graph, inputs: graphs.append(graph) or graph.forward, f"count{id(graphs)}")
    report = notebook.magic(f"compile_bench --backend count{id(graphs)} --budget 0.05", cell)
    variant = report.variants["default"]
    assert variant.status == "ok" and {each.what for each in variant.agreement} == {"outputs", "gradients"}
    assert len(graphs) == 1 and "compile(" in variant.fix and "net" in variant.fix
    assert notebook["model"] is model and "net" not in notebook


def test_a_wrong_compile_of_a_model_that_the_cell_builds_is_noticed(notebook):
    notebook.run(MLP + EXPERIMENT)

    @torch._dynamo.register_backend
    def doubling(graph, inputs):
        return lambda *args: [2 * each for each in graph(*args)]

    report = notebook.magic("compile_bench --backend doubling --budget 0.05", BUILDING_CELLS[0])
    assert report.variants["default"].status == "mismatch"


@pytest.mark.parametrize(
    "setup",
    [
        "run = torch.compile(model, backend=backend)",
        "model.compile(backend=backend); run = model",
        "run = torch.compile(lambda x: model(x), backend=backend)",
    ],
)
def test_the_users_own_compiled_code_is_set_aside_and_stays_compiled(notebook, setup):
    notebook.run(
        BREAKS
        + (
            "graphs, calls = [], []\ndef backend(g, _):\n    graphs.append(g)\n    return lambda *a: "
            "(calls.append(1), g(*a))[1]\n"
        )
        + setup
        + "\nrun(x);"
    )
    graphs, calls = len(notebook["graphs"]), len(notebook["calls"])
    report = notebook.magic(QUICK_BENCH, "run(x)")
    assert report.variants["default"].status == "ok" and len(notebook["calls"]) == calls
    notebook.run("run(x);")
    assert (len(notebook["graphs"]), len(notebook["calls"])) == (graphs, 2 * calls)


@pytest.mark.slow
def test_more_runs_than_the_recompile_limit_all_compile_and_keep_no_tensor(notebook):
    notebook.run(BREAKS)
    counts = []
    for _ in range(getattr(torch._dynamo.config, compiler.LIMIT_SETTING) + 2):
        variant = notebook.magic("compile_bench --backend eager --budget 0.01", "model(x).sum().backward()").variants[
            "default"
        ]
        assert variant.status == "ok" and not variant.partly_eager and variant.explanation.graphs >= 3
        gc.collect()
        counts.append(sum(type(each) in (torch.Tensor, torch.nn.Parameter) for each in gc.get_objects()))
    assert counts[-1] <= counts[2]


@pytest.mark.slow
def test_an_endless_loop_is_timed_by_its_steps(notebook):
    notebook.run(MLP)
    report = notebook.magic(QUICK_BENCH, "while True:" + (STEP + "time.sleep(0.02)").replace("\n", "\n    "))
    assert report.variants["eager"].median_s >= 0.02 and "stopped there" in flat(report)
    assert not notebook["optimizer"].state


@pytest.mark.slow
def test_a_shape_fix_is_judged_by_its_time_and_not_by_its_recompiles(notebook):
    notebook.run("model, x = nn.Sequential(nn.Linear(512, 512), nn.Tanh()), torch.randn(2048, 512)")
    ragged = notebook.magic(QUICK_BENCH, "for n in (2, 3, 5): model(x[:n])")
    padded = notebook.magic(QUICK_BENCH, "for n in (2, 3, 5): model(x)")
    assert "judge either by its step time" in finding(ragged, "recompile").fix and "recompile" not in codes(padded)
    assert ragged.variants["default"].median_s < padded.variants["default"].median_s


@pytest.mark.slow
def test_cold_compiles_afresh_and_leaves_the_cache_as_it_was(notebook, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    notebook.run("a = torch.ones(4, 4)")

    def cache(options=""):
        return notebook.magic(f"compile_bench --budget 0.1 {options}", "a @ a").variants["default"].cache

    assert (cache(), cache()) == ("cold", "cached")
    files = set((tmp_path / "cache").rglob("*"))
    assert cache("--cold") == "cold" and set((tmp_path / "cache").rglob("*")) == files
    assert cache() == "cached"


def test_a_graph_that_repeats_in_one_run_is_not_called_cached(notebook, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    notebook.run("""
def square(a): return a @ a
def twin(a): return a @ a
def cube(a): return a @ a @ a
a = torch.ones(4, 4)
""")

    def cache(cell):
        return notebook.magic("compile_bench --budget 0.1", cell).variants["default"].cache

    assert [cache("square(a), twin(a)"), cache("square(a), cube(a)")] == ["cold", "partly cached"]


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (lambda: exc.TritonMissing(None), "Triton is not installed"),
        (lambda: exc.GPUTooOldForTriton(P100, None), "too old for Triton"),
    ],
)
def test_no_triton_and_an_old_gpu_are_told_apart(error, words):
    def backend(graph, inputs):
        raise error()

    report = nbperf.compile_bench(torch.nn.Linear(4, 4), torch.ones(4), backend=backend, budget=0.1)
    assert words in finding(report, "missing-compiler").message and report.variants["eager"].median_s > 0


@pytest.mark.parametrize("model", [torch.nn.Embedding(3, 2), torch.nn.ModuleDict({"table": torch.nn.Embedding(3, 2)})])
def test_compile_works_in_place_and_copies_are_their_own(model):
    calls, keys = [], list(model.state_dict())
    nbperf.compile(model, backend=custom(lambda out: (calls.append(1), out)[1]))
    table = model["table"] if isinstance(model, torch.nn.ModuleDict) else model
    twin = pickle.loads(pickle.dumps(table))
    twin.weight.data.zero_()
    assert table(torch.tensor(1)).any() and not twin(torch.tensor(1)).any()
    assert len(calls) == 1 and list(model.state_dict()) == keys


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [(len, {}, "use torch.compile"), (torch.nn.Linear(1, 1), {"mode": "x"}, "Unknown mode")],
)
def test_compile_names_its_misuse(model, options, cause):
    with pytest.raises(nbperf.NbperfError, match=cause):
        nbperf.compile(model, **options)


@pytest.mark.parametrize("stage", ["Compiling: reduce-overhead", "Timing, round 1"])
def test_an_interrupt_keeps_what_has_been_compiled(notebook, monkeypatch, stage):
    def progress(output, text, done=None):
        if text == stage:
            raise KeyboardInterrupt

    monkeypatch.setattr(Output, "progress", progress)
    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", lambda self, graph, inputs: graph.forward)
    notebook.run(MLP)
    with pytest.raises(KeyboardInterrupt, match="were put back"):
        notebook.magic("compile_bench --mode default,reduce-overhead", STEP)
    report = notebook["report"]
    first, second = report.variants["default"], report.variants["reduce-overhead"]
    assert report.headline == "Interrupted before a compiled step was timed." and "not timed" in flat(report)
    assert first.status == second.status == "interrupted" and first.compile_s and first.speedup is None
    assert (second.compile_s is None) == stage.startswith("Compiling")
    assert nbperf.load(report.save("saved.json")) == report
