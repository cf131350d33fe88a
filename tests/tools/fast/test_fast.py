"""The ways into fast, its report, and what it spends."""

import math
import os
import sys
import textwrap
import threading
import time
import warnings
from unittest import mock

import pytest
import torch
from IPython.core.error import UsageError
from support import MLP, STEP, flat, process_state, python, torchrun

import nbperf
from nbperf.observe.workload import Workload
from nbperf.tools.fast import batch_source, run
from nbperf.tools.fast.ledger import LOADERS, Entries, Ledger

SLOW = """
class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 32
    def __getitem__(self, i):
        time.sleep(0.002)
        return x[i % 8], y[i % 8]
loader = torch.utils.data.DataLoader(Slow(), 4, shuffle=True)
"""
TRAIN = "for epoch in range(6):\n    for a, b in loader:\n" + textwrap.indent(STEP.replace("(x), y", "(a), b"), " " * 8)


def test_the_report_says_what_was_done_and_estimates_what_that_saved(notebook, tmp_path):
    notebook.run(MLP + SLOW)
    report = notebook.magic("fast", TRAIN)
    cache = next(each for each in report.applied if each.name == "sample cache")
    low, high = report.speedup_interval
    assert (report.kind, report.steps, cache.target, report.declined) == ("fast", 48, "Slow[32]", ())
    assert 8 < cache.since_step <= 16 and low < report.speedup < high < math.inf
    assert report._data.saved_s["loaders"] > 4 * 32 * 0.002 * 0.5 and "As written it would have taken" in flat(report)
    loaded = nbperf.load(report.save(tmp_path / "fast.json"))
    assert (str(loaded), loaded.applied, loaded.speedup) == (str(report), report.applied, report.speedup)


@pytest.mark.parametrize(("epochs", "spared"), [(1, False), (4, True)])
def test_the_estimate_has_no_upper_end_where_a_model_on_the_cpu_was_spared_its_workers(notebook, epochs, spared):
    notebook.run(MLP + SLOW.replace("shuffle=True", "num_workers=1"))
    report = notebook.magic("fast", TRAIN.replace("range(6)", f"range({epochs})"))
    assert (math.inf in (report.speedup_interval or ())) is spared and "inf" not in report.headline
    assert report.headline.endswith((" or more.", " or less.")) is spared


def test_a_cell_with_nothing_to_gain_has_no_estimate_and_keeps_its_value(notebook):
    assert notebook.run("%%fast -q -o report\ntotal = 1\ntotal + 1") == 2
    report = notebook["report"]
    assert (report.speedup, report.speedup_interval, report.steps) == (
        None,
        None,
        0,
    ) and "as written" in report.headline


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="exec leaves no variables in a function")
def test_variables_that_exec_has_made_in_a_function_stay(twins):
    before = """
    def train():
        exec("net = model")
        locals()["sums"] = []
        for x, y in [*loader] * 2: locals()["sums"].append(eval("net")(x.to(device)).sum().item())
        seen.extend(eval("sums"))
    """
    assert "CUDA graphs" in twins(before, "train()").names


def test_saving_an_output_brings_no_warning(twins):
    step = twins.step.replace("model(x.to(device))", "out := model(x.to(device))") + "pickle.dumps(out)\n"
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "backward hook")
        assert "CUDA graphs" in twins("", twins.loop(step=step), exact=False).names


def test_what_was_declined_names_the_line_to_change(twins):
    result = twins("def hidden(self, h):\n    return h * h.max().item()\nNet.hidden = hidden")
    (declined,) = result.report.declined
    assert (declined.name, declined.target, declined.where.text) == (
        "CUDA graphs",
        "model",
        "return h * h.max().item()",
    )
    assert "hidden(), line 2" in flat(result.report).replace(str(declined.where.line), "2")


def test_the_block_reports_after_an_error_too():
    before, model = process_state(), torch.nn.Linear(2, 2)
    with pytest.raises(ZeroDivisionError), nbperf.fast(exact=True) as run:
        with pytest.raises(nbperf.NbperfError, match="no report until"):
            run.report  # noqa: B018
        model(torch.ones(2)).sum().backward()
        1 / 0  # noqa: B018
    assert run.report.steps == 1 and "failed" in run.report.headline and process_state() == before


def test_it_is_not_nested(notebook):
    assert "cannot be nested" in notebook.refusal("fast", "%%fast\npass")
    assert "cannot be nested" in notebook.refusal("fast", "with nbperf.fast(): pass")
    assert "T5" in notebook.refusal("fast --gpu T5", "ran = 1") and "ran" not in notebook


def test_other_tools_and_threads_get_the_code_as_written(twins, notebook):
    train = textwrap.indent(twins.loop(), "    ")
    assert not twins("", f"with nbperf.profile_fit():\n{train}").names
    notebook.shell.user_ns["Thread"] = threading.Thread
    assert not twins(f"def train():\n{train}", "thread = Thread(target=train); thread.start(); thread.join()").names


def test_a_graphed_step_keeps_its_own_graph(twins, notebook):
    before = "@nbperf.graphed\ndef step(x, y):\n" + textwrap.indent(twins.step + "return loss", "    ")
    twins(before, twins.loop("pass", "loss = step(x.to(device), y.to(device))\n"))
    assert notebook["step"].status.replays > 30


def test_spending_follows_the_time_that_is_known_and_what_was_saved():
    ledger = Ledger(Workload(), tuple, 0.0, None)
    assert not ledger.affords(100) and ledger.affords(100, horizon_s=1000) and not ledger.affords(100, unsure=True)
    assert not ledger.affords(200)
    ledger.saved_s[LOADERS] = 300
    assert ledger.affords(200)
    with ledger.spending(), ledger.spending():
        time.sleep(0.01)
    assert 0.01 <= ledger.spent_s <= ledger.elapsed_s


def test_a_short_cell_gets_no_guard_and_no_workers(notebook, monkeypatch):
    monkeypatch.setattr(batch_source, "_GUARD_S", 10.0)
    notebook.run(MLP + SLOW)
    assert {each.name for each in notebook.magic("fast", TRAIN).applied} <= {"fused optimizer"}


def test_a_few_slow_samples_are_loaded_once_each(notebook):
    notebook.run("class Volumes(list):\n    def __getitem__(self, i): time.sleep(0.15); return i")
    notebook.run("loader = torch.utils.data.DataLoader(Volumes(range(6)))")
    with (
        mock.patch.object(time, "sleep", wraps=time.sleep) as sleep,
        mock.patch.object(batch_source, "SampleGuard") as guard,
    ):
        notebook.magic("fast", "for _ in loader: pass")
    assert sleep.call_count == 6 and not guard.called


def test_a_cache_that_is_slower_than_loading_is_given_up(notebook, monkeypatch):
    get = batch_source.ColumnCache.get
    monkeypatch.setattr(batch_source.ColumnCache, "get", lambda *args: time.sleep(0.04) or get(*args))
    monkeypatch.setattr(batch_source.BatchSource, "_worth_workers", lambda self: False)
    notebook.run(MLP + SLOW)
    assert "no faster than loading" in flat(notebook.magic("fast", TRAIN))


@pytest.mark.parametrize(
    ("before", "count", "planned"),
    [
        ("def epochs(n):\n    return max(1, round(n * float(os.environ.get('NO_SUCH', '2'))))", "epochs(3)", 6 * 5),
        ("def epochs():\n    calls.append(1)\n    return 4", "epochs()", 5),
        ("", "np.random.randint(4, 5)", 5),
    ],
)
def test_a_loops_length_is_worked_out_only_where_that_has_no_effect(notebook, before, count, planned):
    notebook.shell.user_ns["Ledger"], notebook.shell.user_ns["Workload"] = Ledger, Workload
    notebook.run(f"import os, sys, numpy as np\ncalls = []\n{before}")
    notebook.run(
        f"for _ in range({count}):\n    for _ in 'abcde':\n        found = Ledger(Workload(), tuple, 0, sys._getframe()).planned()"
    )
    assert notebook["found"] == (planned, 0) and len(notebook["calls"]) <= 1


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs the columns of instructions")
@pytest.mark.parametrize(
    ("statement", "planned"),
    [
        ("[plan() for _ in range(n)]", 35),
        ("{k: sum(plan() for _ in range(n)) for k in 'ab'}", 70),
        ("[plan() for _ in 'ab' for _ in range(n)]", 70),
        ("[0 for _ in range(n)], plan()", 5),
        ("[0 for _ in range(plan())]", 5),
        ("[plan() for i in range(n) if i == 0]", 5),
        ("sum(plan() for _ in iter('ab'))", 5),
        ("(lambda: plan())()", 5),
        ("sum(each for each in rows)", 15),
        ("[0 for _ in rows for _ in range(n)]", 15),
        ("{k: [plan() for _ in groups[k]] for k in groups}", 10),
        ("(lambda k: [plan() for _ in groups[k]])(0)", 5),
        ("mean(plan() for _ in range(n))", 35),
    ],
)
def test_a_comprehension_counts_as_a_loop_around_its_items(notebook, statement, planned):
    notebook.shell.user_ns["ledger"] = Ledger(Workload(), tuple, 0, None)
    notebook.run("seen = set()\ndef plan():\n    seen.add(ledger.planned()[0])\n    return 1")
    notebook.run("import collections; groups, k = collections.defaultdict(list, {0: [1], 1: [1]}), 9")
    notebook.run(
        "class Fetching(list):\n    __len__, __iter__ = lambda self: 3, lambda self: iter(plan, 1)\nrows = Fetching()"
    )
    notebook.run("def mean(items, n=100): return sum(items)")
    notebook.run(f"def fit(n):\n    for _ in range(5):\n        {statement}\nfit(7)")
    assert notebook["seen"] == {planned} and len(notebook["groups"]) == 2


def test_what_evaluation_does_without_is_not_said_to_have_ended_for_training():
    ledger = Ledger(Workload(), tuple, 0, None)
    training, evaluation = (Entries(ledger, "model", calls) for calls in ("training", "evaluation"))
    training.decline("TF32", "too sensitive")
    for each in (training, evaluation):
        each.apply("graphs")
    training.apply("16 bits"), evaluation.apply("TF32")
    ledger.updates = 9
    evaluation.decline("16 bits", "no gain")
    for each in (training, evaluation):
        each.decline("graphs", "no room")
    reasons = ["in training, too sensitive", "in evaluation, no gain", "from step 10 on, no room"]
    assert [each.reason for each in ledger.declined] == reasons
    training.decline("16 bits", "a sine")
    reasons.insert(2, "in training, from step 10 on, a sine")
    assert [each.reason for each in ledger.declined] == reasons and len(ledger.applied) == 3


SCRIPT = "import sys, time, torch\nfrom torch import nn\nimport torch.nn.functional as F\n" + MLP + SLOW + TRAIN


@pytest.mark.slow
def test_a_script(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT + "\nprint(sys.argv[1:]); sys.exit(3)")
    done = python("-m", "nbperf", "fast", "--exact", "-o", tmp_path / "r.json", tmp_path / "train.py", "--lr", "1")
    assert (done.returncode, done.stdout) == (3, "['--lr', '1']\n") and "sample cache" in done.stderr
    assert nbperf.load(tmp_path / "r.json").steps == 48


@pytest.mark.slow
def test_ranks_stay_alike(tmp_path):
    wrap = "torch.distributed.init_process_group('gloo'); torch.manual_seed(torch.distributed.get_rank())\nmodel = nn.parallel.DistributedDataParallel(model)\n"
    end = "\nsys.stdout.write(f'{model.module[0].weight.sum().item()}\\n'); torch.distributed.destroy_process_group()"
    (tmp_path / "train.py").write_text(SCRIPT.replace(TRAIN, wrap + TRAIN) + end)
    done = torchrun(2, f"-m nbperf fast {tmp_path / 'train.py'}")
    first, second = done.stdout.split()
    assert done.returncode == 0 and first == second and done.stderr.count("fast: ") == 1, done.stderr


FRAMEWORKS = {
    "lightning": (
        """
        import lightning as L, torchmetrics
        class Lit(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.net, self.error = model, torchmetrics.MeanSquaredError()
            def forward(self, x):
                return self.net(x)
            def training_step(self, batch):
                self.log("loss", loss := F.mse_loss(self(batch[0]), batch[1]))
                return loss
            def validation_step(self, batch):
                self.error(self(batch[0]), batch[1])
                self.log("error", self.error)
            def predict_step(self, batch):
                return self(batch[0])
            def configure_optimizers(self):
                return opt
        trainer = L.Trainer(max_epochs=4, accelerator=device, devices=1, gradient_clip_val=0.5, enable_progress_bar=False, enable_model_summary=False, enable_checkpointing=False, logger=False)
        """,
        "trainer.fit(Lit(), loader, DataLoader(Points(), 8)); seen.append(trainer.callback_metrics['error'].item()); seen += trainer.predict(Lit(), DataLoader(data, 8))",
    ),
    "hugging face": (
        """
        from transformers import GPT2Config, GPT2LMHeadModel, PrinterCallback, Trainer, TrainingArguments
        model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=32, n_positions=8))
        rows = [{"input_ids": each, "labels": each} for each in torch.randint(32, (68, 8))]
        opt = torch.optim.SGD(model.parameters(), 0.1, 0.5)
        arguments = TrainingArguments("out", num_train_epochs=4, use_cpu=device == "cpu", report_to=[], save_strategy="no", disable_tqdm=True)
        trainer = Trainer(model, arguments, train_dataset=rows, optimizers=(opt, None))
        trainer.remove_callback(PrinterCallback)
        """,
        "seen.append(trainer.train().training_loss)",
    ),
    "skorch": (
        "import skorch; net = skorch.NeuralNetRegressor(model, max_epochs=5, batch_size=8, train_split=None, device=device, verbose=0)",
        "seen += net.fit(data.x, data.x[:, :4]).history[:, 'train_loss']; seen.append(net.predict(data.x).sum().item())",
    ),
    "deepchem": (
        "import deepchem as dc; net = dc.models.TorchModel(model, dc.models.losses.L2Loss(), batch_size=8, device=torch.device(device)); rows = dc.data.NumpyDataset(data.x.numpy(), data.x[:, :4].numpy())",
        "seen.append(net.fit(rows, nb_epoch=5)); seen.append(net.predict(rows).sum().item())",
    ),
}  # fmt: skip


@pytest.mark.full
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_frameworks_fit_trains_the_same(twins, name):
    pytest.importorskip({"hugging face": "transformers"}.get(name, name))
    result = twins(*FRAMEWORKS[name])
    assert {"CUDA graphs", "fused optimizer"} <= result.names and result.report.steps >= 36


def test_fast_on_speeds_up_each_later_cell_until_fast_off(notebook, capsys):
    before = process_state()
    notebook.run("%fast on --exact")
    assert notebook.run(MLP + SLOW + "7") == 7 and "fast:" not in capsys.readouterr().out
    notebook.run(TRAIN)
    assert "sample cache" in capsys.readouterr().out and process_state() == before
    assert isinstance(notebook.attempt(TRAIN + "1 / 0").error_in_exec, ZeroDivisionError)
    assert "fast: The cell failed" in capsys.readouterr().out and process_state() == before
    assert (
        notebook.magic("profile_fit", TRAIN).phases["data"] > 6 * 32 * 0.002 and notebook.magic("fast", TRAIN).applied
    )
    notebook.run(
        "step = lambda: [model(a) for a, _ in loader]\nbench = nbperf.compile_bench(step, backend='eager', budget=0.1)"
    )
    assert notebook["bench"].variants["eager"].median_s > 4 * 0.002
    for switch in ("%fast on", "%fast off"):
        notebook.run(switch)
    notebook.run(TRAIN)
    assert "fast:" not in capsys.readouterr().out and process_state() == before


@pytest.mark.parametrize(
    "cell", ["%fast", "%fast sideways", "%fast on -o report", "%%fast on\npass", "%fast on --gpu T5"]
)
def test_a_misused_switch_is_refused(notebook, cell):
    assert isinstance(notebook.attempt(cell).error_in_exec, UsageError)


def test_a_mistyped_switch_leaves_fast_on(notebook, capsys):
    for cell in (MLP + SLOW, "%fast on --gpu RTX 3090", "%fast on --gpu T5", TRAIN, "%fast off"):
        notebook.attempt(cell)
    assert "RTX 3090" in capsys.readouterr().out
    with pytest.raises(nbperf.NbperfError, match="card's name"), nbperf.fast(gpu=4):
        pass


def test_a_block_takes_over_under_fast_on(notebook):
    before = process_state()
    notebook.run(MLP + SLOW + "def train():\n with nbperf.fast() as run:\n" + textwrap.indent(TRAIN, "  ") + "\n return run")  # fmt: skip
    for cell in ("%fast on", "run = train()", "%fast off"):
        notebook.run(cell)
    assert notebook["run"].report.steps == 48 and process_state() == before


@pytest.mark.parametrize("cell", ["model(x[:, :1])", "model(x); model(x[:, :1])", "model(x).backward()"])
def test_a_traceback_under_fast_on_has_no_frame_of_ours(notebook, capsys, cell):
    for each in (MLP, "%fast on -q", cell, "%fast off"):
        notebook.attempt(each)
    shown = capsys.readouterr().out
    assert "RuntimeError" in shown and os.path.dirname(nbperf.__file__) not in shown


def test_fast_on_sees_every_call_and_remembers_the_cell(twins):
    notebook = twins.notebook
    twins.outcome("", "", "pass")
    for cell in ("%fast on -q", "torch.fx.symbolic_trace(model)\n" + twins.loop(), "%fast off"):
        notebook.run(cell)
    assert list(run.HISTORY.calls.values()) == [54]


def test_the_gpus_driver_is_left_for_the_cell_to_start(notebook, monkeypatch):
    """It reads CUDA_VISIBLE_DEVICES only once."""
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", asked := mock.Mock(return_value=0), raising=False)
    for cell in (MLP, "%fast on", "for _ in range(3): model(x)", "%fast off", "%%fast\nmodel(x)"):
        notebook.run(cell)
    assert not asked.called
