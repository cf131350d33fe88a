import json
import multiprocessing
import pstats
import urllib.error
import urllib.request

import delays
import pytest
import torch
from support import MLP, STEP, codes, finding, flat, loop

import nbperf
from nbperf.profiles import series
from nbperf.profiles.phases import PHASES
from nbperf.report import text
from nbperf.tools.profile_fit.live import LiveFigures

LOADER = """
from torch.utils.data import DataLoader, Dataset, default_collate
class Slow(Dataset):
    def __init__(self, pause): self.pause, self.sample = pause, (x[0], y[0])
    def __len__(self): return 56
    def __getitem__(self, i):
        time.sleep(self.pause)
        return self.sample
"""
EPOCH = "for x, y in loader:" + STEP.replace("\n", "\n    ")


def names(call):
    return {call.name}.union(*map(names, call.children))


@pytest.mark.parametrize("name", ["loader", "generator", "slices in a function"])
@pytest.mark.slow
def test_each_delay_lands_in_its_phase(notebook, name):
    report = delays.profiled(notebook, name)
    assert report.headline.startswith("Bound by data") and codes(report) == ["data-bound"]


def test_time_outside_the_model_is_neither_data_nor_forward(notebook):
    notebook.run(MLP + "def batches(): yield from range(12)")
    report = notebook.magic(
        "profile_fit", "time.sleep(0.3)\nfor _ in batches():" + (STEP + "time.sleep(0.05)").replace("\n", "\n    ")
    )
    assert report.phases["startup"] >= 0.3 and report.phases["other"] >= 0.5
    assert report.phases["data"] < report.phases["other"] / 5 and "code outside the model" in report.headline
    slowest = max(report.to_dict()["data"]["listings"][0]["lines"], key=lambda line: line[2])
    assert slowest[:2] == [8, "    time.sleep(0.05)"]


def test_what_the_clock_adds_to_quick_uneven_steps_is_overhead(notebook):
    notebook.run(MLP + "same, counted = nn.Identity(), []")
    rare = "if i % 97 == 0:\n    with torch.no_grad(): time.sleep(0.02); model(x)\n"
    report = notebook.magic(
        "profile_fit --steps 600", loop(999, f"counted.append(i)\nfor _ in range(20 + i % 7): same(x){STEP}{rare}")
    )
    assert report.steps == 600 == sum(each.steps for each in report._data.series) and len(notebook["counted"]) == 601
    assert report.phases["overhead"] > 0.1 * report.wall_s and not any("small calls" in note for note in report.notes)
    assert report.phases["evaluation"] > 0 and report.phases["other"] > 6 * 0.02


@pytest.mark.parametrize(
    ("work", "noted"), [("for _ in range(100 + i % 7): same(x)", True), ("time.sleep(0.03)", False)]
)
def test_inference_that_the_clock_itself_slows_gets_a_note(notebook, work, noted):
    notebook.run(MLP + "same = nn.Identity()")
    report = notebook.magic("profile_fit", loop(600 if noted else 20, work + "\nmodel(x)"))
    assert any("many small calls" in note for note in report.notes) is noted


@pytest.mark.parametrize("options", ["", "--active 1"])
def test_a_step_with_thousands_of_calls_is_recorded_only_if_that_is_asked_for_or_pays(notebook, options):
    notebook.run(MLP + "model = nn.Sequential(model, *(nn.Identity() for _ in range(2100)))")
    report = notebook.magic(f"profile_fit {options}", loop(7))
    assert list(report.recorded_steps) == [5] * bool(options) and ("--active 1" in flat(report)) != bool(options)


def test_evaluation_is_its_own_phase_and_a_teacher_is_not_evaluation(notebook):
    notebook.run(
        MLP
        + (
            "teacher = nn.Linear(16, 4)\nfor net in (teacher, model): net.register_forward_hook(lambda *_: "
            "time.sleep(0.02))"
        )
    )
    body = (
        f"with torch.no_grad(): teacher(x){STEP}if i % 4 == 3:\n    with torch.no_grad():\n        for _ in "
        "range(3): model(x)"
    )
    report = notebook.magic("profile_fit", loop(12, body))
    assert report.steps == 12
    # Without the teacher, forward would have 12 calls and not 24. Recorded steps are estimates, so leave some room.
    assert report.phases["evaluation"] >= 9 * 0.02 and report.phases["forward"] >= 18 * 0.02
    assert report.phases["evaluation"] < report.phases["forward"] and not codes(report)


@pytest.mark.parametrize("steps", [1, 3])
def test_a_very_short_cell_has_operators_and_says_that_overhead_is_included(notebook, steps):
    notebook.run(MLP)
    report = notebook.magic("profile_fit", loop(steps))
    assert {operator.name: operator.calls for operator in report.operators}["aten::addmm"] == 2
    assert list(report.recorded_steps) == [1] and "include the profiler's overhead" in flat(report)
    assert (report.gpu, report.gpu_busy_s, report.kernels) == (None, 0.0, ())


def test_the_window_is_bounded_and_says_which_steps_it_covers(notebook):
    notebook.run(MLP)
    report = notebook.magic("profile_fit --wait 10 --warmup 2 --active 4 --memory", loop(60))
    assert list(report.recorded_steps) == [13, 14, 15, 16] and "steps 13–16" in flat(report)
    addmm = next(operator for operator in report.operators if operator.name == "aten::addmm")
    assert (addmm.calls, addmm.allocated) == (8, 4 * 4 * 8 * (32 + 4))
    assert [(layer.name, layer.calls) for layer in report.layers] == [("model", 4), *((str(i), 4) for i in range(5))]
    assert all(layer.forward_s > 0 and layer.backward_s > 0 for layer in report.layers)
    assert report.to_dict()["data"]["window"]["summary"]["flops"] == 4 * 2 * 8 * (2 * 16 * 32 + 3 * 32 * 4)
    assert report.to_dict()["data"]["samples_per_step"] == 8


@pytest.mark.parametrize(("ending", "words"), [("KeyboardInterrupt", "Interrupted"), ("ValueError", "raised an error")])
def test_what_ran_is_reported_after_an_error(notebook, ending, words):
    notebook.run(MLP + f"error = {ending}()")
    result = notebook.attempt(notebook.cell("profile_fit -o report", loop(20, STEP + "if i == 11: raise error")))
    assert result.error_in_exec is notebook["error"]
    assert notebook["report"].steps == 12 and words in notebook["report"].headline


def test_a_fault_of_ours_does_not_cost_the_run(notebook, monkeypatch):
    monkeypatch.setattr("nbperf.tools.profile_fit.clock.PhaseClock.settle_trained", lambda self: 1 / 0)
    monkeypatch.setattr("nbperf.trace.live.read", lambda result: 1 / 0)
    notebook.run(MLP)
    report = notebook.magic("profile_fit", loop(12))
    assert notebook["i"] == 11 and "figures are incomplete" in flat(report)


COMPILED = {
    "wrapped": ("net = torch.compile(model, backend=backend)", STEP.replace("model(", "net(")),
    "in place, by torch": ("net = Outer(); net.compile(backend=backend)", STEP.replace("model(", "net(")),
    "a layer that overrides __call__": (
        "net = torch.compile(nn.Sequential(Overriding()), backend=backend)",
        STEP.replace("model(", "net("),
    ),
    "in place": ("nbperf.compile(model, backend=backend)", STEP),
    "fullgraph function": (
        "f = torch.compile(lambda x: model(x), backend=backend, fullgraph=True)",
        STEP.replace("model(", "f("),
    ),
    "whole step": ("@torch.compile(backend=backend)\ndef step():" + STEP.replace("\n", "\n    "), "step()"),
}


@pytest.mark.parametrize("name", COMPILED)
@pytest.mark.parametrize("compiled_in_the_cell", [False, True])
@pytest.mark.slow
def test_compiled_code_gets_the_same_graphs_and_keeps_them(notebook, name, compiled_in_the_cell):
    backend = (
        "graphs, calls = [], []\ndef backend(graph, inputs):\n    graphs.append(graph)\n    return lambda *a: "
        "(calls.append(1), graph(*a))[1]\n"
    )
    setup, step = COMPILED[name]
    outer = "class Outer(nn.Module):\n    def forward(self, x): return model(x) + 1\n"
    outer += "class Overriding(Outer):\n    def __call__(self, x): return super().__call__(x)\n"
    fresh = "torch._dynamo.reset()" + MLP + backend + outer
    notebook.run(fresh + setup + "\n" + loop(14, step))
    expected = len(notebook["graphs"]), len(notebook["calls"])
    notebook.run(fresh if compiled_in_the_cell else fresh + setup + "\n" + step)
    report = notebook.magic("profile_fit", (setup + "\n" + loop(13, step)) if compiled_in_the_cell else loop(12, step))
    notebook.run(step)
    assert (len(notebook["graphs"]), len(notebook["calls"])) == expected
    assert report.steps == 12 + compiled_in_the_cell
    assert not compiled_in_the_cell or report.phases["compile"] > 0


def test_a_recompile_in_mid_run_names_its_step_and_cause(notebook):
    notebook.run("torch._dynamo.reset()" + MLP + "nbperf.compile(model, backend='eager')")
    report = notebook.magic(
        "profile_fit", loop(14, "model(x[:5] if i == 11 else x).sum().backward()\noptimizer.step()")
    )
    assert "step 12" in finding(report, "recompile").message and "size mismatch" in finding(report, "recompile").message


def test_the_fix_for_a_changed_stride_ends_the_recompile(notebook):
    setup = "torch._dynamo.reset()" + MLP + "nbperf.compile(model, backend='eager')\nwide = torch.ones(8, 20)"
    step = "x = wide[:, :16] if i == 11 else torch.ones(8, 16)\n{}\nmodel(x).sum().backward()\noptimizer.step()"
    notebook.run(setup)
    fix = finding(notebook.magic("profile_fit", loop(14, step.format(""))), "recompile").fix
    notebook.run(setup)
    assert "recompile" not in codes(notebook.magic("profile_fit", loop(14, step.format(fix))))


@pytest.mark.parametrize("before", [False, True], ids=["started in the cell", "already running"])
def test_the_users_own_profiler_keeps_its_events(notebook, before):
    notebook.run(MLP + "own = torch.profiler.profile()" + "\nown.start()" * before)
    report = notebook.magic("profile_fit", "own.start()\n" * (not before) + loop(10) + "\nown.stop()" * (not before))
    notebook.run("own.stop()" * before)
    assert sum(event.name == "aten::addmm" for event in notebook["own"].events()) == 20
    assert report.steps == 10 and "torch profiler" in flat(report)


def test_a_slow_collate_function_is_data_time_and_is_named(notebook):
    notebook.run(
        MLP
        + LOADER
        + (
            "def pad(rows):\n    time.sleep(0.03)\n    return default_collate(rows)\nloader = "
            "DataLoader(Slow(0), 4, collate_fn=pad)"
        )
    )
    report = notebook.magic("profile_fit", EPOCH)
    assert report.phases["data"] >= 13 * 0.03 and "`pad`" in finding(report, "slow-collate").message
    (found,) = report.findings
    assert found.where.text == "time.sleep(0.03)" and "num_workers=" in found.fix


def test_workers_are_not_advised_where_they_could_not_import_the_dataset(notebook, monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")
    notebook.run(MLP + LOADER + "loader = DataLoader(Slow(0.005), 4)")
    assert "could not import `Slow`" in finding(notebook.magic("profile_fit", EPOCH), "data-bound").message


@pytest.mark.skipif(
    multiprocessing.get_all_start_methods()[0] != "fork", reason="workers must see the notebook's classes"
)
def test_workers_that_restart_every_epoch_are_noticed(notebook):
    notebook.run(
        MLP + LOADER + "loader = DataLoader(Slow(0), 28, num_workers=1, worker_init_fn=lambda _: time.sleep(0.1))"
    )
    report = notebook.magic("profile_fit", loop(6, EPOCH))
    assert "5 restarts" in finding(report, "worker-restarts").message and report.steps == 12


HEAVY = (
    "model = nn.Sequential(nn.Linear(16, 512), nn.ReLU(), nn.Linear(512, 512), nn.Linear(512, 4))\nx, y = "
    "x.repeat(200, 1), y.repeat(200)\noptimizer = torch.optim.AdamW(model.parameters())"
)


@pytest.mark.parametrize(
    ("setup", "body", "expected"),
    [
        (HEAVY, loop(30), []),
        (HEAVY, loop(10) + "\nmodel.eval()\nmodel(x);", ["eval-with-grad"]),
        (HEAVY, loop(10) + "\nmodel.eval()\nwith torch.no_grad(): model(x)", []),
        (HEAVY + "\nmodel.eval()", loop(10), []),
        (
            HEAVY,
            "with torch.autograd.set_detect_anomaly(True):\n    " + loop(5).replace("\n", "\n    "),
            ["anomaly-mode"],
        ),
        (HEAVY + "\nkept = []", loop(40, STEP + "kept.append(bytearray(b'1') * 4_000_000)"), ["memory-growth"]),
        (
            "model, every = nn.Embedding(100_000, 64), torch.arange(0, 100_000, 8)\noptimizer = torch.optim.Adam(model.parameters())",
            loop(10, "optimizer.zero_grad()\nmodel(every).sum().backward()\noptimizer.step()"),
            ["unfused-optimizer"],
        ),
    ],
    ids=["healthy", "eval with grad", "eval", "training in eval mode", "anomaly", "leak", "optimizer"],
)
@pytest.mark.slow
def test_findings_appear_only_where_they_are_due(notebook, setup, body, expected):
    notebook.run(MLP + setup)
    assert codes(notebook.magic("profile_fit", body)) == expected


def test_the_call_tree_is_inline_and_exports_open_in_other_tools(notebook, tmp_path):
    notebook.run(
        MLP + "def log(): time.sleep(0.01)\ndef train():\n    " + loop(12, STEP + "log()").replace("\n", "\n    ")
    )
    report = notebook.magic("profile_fit", "train()")
    tree = report._data.python.tree
    assert (tree.name, tree.children[0].name) == ("the cell", "train") and {"log", "time.sleep"} <= names(tree)
    assert not any("marked" in name for name in names(tree)) and 'data-view="CallTree"' in report._repr_html_()
    stats = pstats.Stats(str(report.export_prof(tmp_path / "fit.prof"))).get_stats_profile().func_profiles
    assert stats["log"].ncalls == "2" and stats["train"].cumtime >= 0.02
    events = json.loads(report.export_trace(tmp_path / "trace.json").read_text())["traceEvents"]
    assert [e["name"] for e in events if e["name"].startswith("ProfilerStep")] == [
        f"ProfilerStep#{n}" for n in (5, 6, 7)
    ]
    assert sum(event["name"] == "aten::addmm" for event in events) == 6
    with pytest.raises(nbperf.NbperfError, match="keeps only its summary"):
        nbperf.load(report.save(tmp_path / "report.json")).export_prof(tmp_path / "other.prof")


def test_snakeviz_serves_on_loopback_until_stopped_and_is_inline_on_colab(notebook, monkeypatch):
    notebook.run(MLP)
    report = notebook.magic("profile_fit", loop(12))
    server = report.snakeviz()
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    try:
        assert server.url.startswith("http://127.0.0.1:") and b"run_backward" in fetch(server.url).read()
    finally:
        server.stop()
    with pytest.raises(urllib.error.URLError):
        fetch(server.url)
    monkeypatch.setenv("COLAB_RELEASE_TAG", "any")
    assert report.snakeviz().url is None and 'data-view="CallTree"' in report.snakeviz()._repr_html_()


def test_the_explorer_answers_for_a_step_range_and_a_module(notebook):
    notebook.run(MLP)
    steps, step_view, layer, operator_view = notebook.magic("profile_fit", loop(30)).explore().children
    steps.value = (12, 20)
    assert "Steps 12 to 20" in step_view.value and "aten::addmm" in operator_view.value
    layer.label = "1 (BatchNorm1d)"
    assert "native_batch_norm_backward" in operator_view.value and "aten::addmm" not in operator_view.value


def test_with_block():
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with nbperf.profile_fit(steps=12) as profile:
        with pytest.raises(nbperf.NbperfError, match="no report until"):
            _ = profile.report
        while True:
            model(torch.ones(2, 4)).sum().backward()
            optimizer.step()
    assert profile.report.steps == 12 and profile.report.ranks == (profile.report,)
    assert "optimizer.step()" in profile.report._repr_html_()


@pytest.mark.parametrize("call", ["linear(torch.ones(8))", "lstm(torch.ones(10, 4, 8))[0]"])
def test_no_sample_rate_where_the_first_dimension_is_not_the_batch(notebook, call):
    notebook.run("linear, lstm = nn.Linear(8, 2), nn.LSTM(8, 2)")
    report = notebook.magic("profile_fit", loop(5, f"{call}.sum().backward()"))
    assert report.steps == 5 and "Samples a second" not in flat(report)


def test_the_live_figures_follow_the_latest_warm_steps():
    steps, figures = series.StepSeries(), LiveFigures()

    def shown(count, data_s, recorded=False):
        for _ in range(count):
            steps.append([{"data": data_s, "forward": 0.01}.get(phase, 0.0) for phase in PHASES], recorded)
        page = figures.page(steps, len(steps.rows()), trained=True)
        return page and flat(text.render(page))

    assert shown(1, 5.0) is None and shown(3, 1.0, recorded=True) is None
    first = shown(10, 0.03)
    assert "Step 14" in first and "Step time: 40.0 ms" in first and "data 300 ms 75%" in first and "GPU b" not in first
    figures.gpu_step_s = 0.005
    *_, last = (shown(10, 0.01) for _ in range(200))
    assert "Step time: 20.0 ms" in last and "GPU busy: about 25%" in last and "data 20.3 s 50%" in last
