"""Compiling beside the training, and what one run leaves for the next."""

import os
import subprocess
import sys
import types
from unittest import mock

import psutil
import pytest
import torch

from nbperf._compat import inductor
from nbperf.speedups import narrow_layers
from nbperf.speedups.compiled.job import CompiledCall
from nbperf.tools.fast import call_rate, candidates, run, trials

COMPILED = "compiled kernels"
MODEL = """
Net.hidden = lambda self, h: F.dropout(h, 0.2) + self.frozen(h)
Net.frozen = torch.no_grad()(lambda self, h: h.tanh())
"""


@pytest.fixture
def jobs(twins, monkeypatch):
    if not inductor.can_compile_apart():
        pytest.skip("needs torch 2.9")
    found, start = [], CompiledCall.__init__
    monkeypatch.setattr(CompiledCall, "__init__", lambda self, *args: found.append(self) or start(self, *args))
    monkeypatch.setattr(candidates, "_COMPILING_S", 0)
    monkeypatch.setattr(candidates, "_HOST_BYTES", 0)
    monkeypatch.setattr(candidates.Candidates, "_matters", lambda *args: True)
    monkeypatch.setattr(candidates, "_CHANGE_OVER_S", 0)
    # In float32 the run can be compared with the plain one, dropout included.
    monkeypatch.setattr(run.Session, "_precisions", lambda *args: (None, False))
    twins.notebook.shell.user_ns["wait"] = lambda: [each._process.wait() for each in found]
    return found


@pytest.mark.slow
def test_compiled_code_takes_over_and_trains_the_same(twins, jobs, monkeypatch, graphs):
    if graphs and twins.device == "cpu":
        pytest.skip("a tape cannot record compiled kernels")
    penalty = (
        "if len(seen) == 50: loss = loss + torch.autograd.grad(loss, model.head.bias, create_graph=True)[0].sum()\n"
    )
    step = twins.step.replace("loss.back", penalty + "loss.back")
    step = step.replace("loss = F", "loss = (model(x[:4].to(device)).mean() if len(seen) > 30 else 0) + F")
    calls, call = [], CompiledCall.__call__
    monkeypatch.setattr(CompiledCall, "__call__", lambda *args: calls.append(1) or call(*args))
    result = twins(MODEL, twins.loop("if epoch == 2: wait()", step), exact=False, tolerance=2e-3)
    assert (COMPILED, "model") in result.applied and calls and "failed" not in result.reasons


@pytest.mark.slow
@pytest.mark.parametrize("graphs", [False], indirect=True)
def test_heads_whose_layers_run_as_one_are_compiled(twins, jobs, monkeypatch, graphs):
    monkeypatch.setattr(run.Session, "_precisions", lambda *args: (torch.bfloat16, False))
    before = """
    model.parts = nn.ModuleList(nn.Linear(8, 4) for _ in range(4)).to(device)
    def hidden(self, h):
        x = h.view(-1, 4, 8)
        q, k, v, w = [each(x) for each in self.parts]
        return h + torch.cat([(q @ k.mT).softmax(-1) @ v, w], -1).flatten(1)
    Net.hidden = hidden
    """
    monkeypatch.setattr(narrow_layers, "_as_one", merged := mock.Mock(wraps=narrow_layers._as_one))
    assert COMPILED in twins(before, twins.loop("if epoch == 2: wait()"), exact=False).names and merged.called


def test_the_compiler_ends_with_the_cell(twins, jobs):
    assert COMPILED not in twins(MODEL, exact=False).names
    assert jobs and not any(psutil.pid_exists(each._process.pid) or each._log.exists() for each in jobs)


@pytest.mark.slow
def test_the_compiler_ends_with_a_kernel_that_is_killed(tmp_path):
    (folder := tmp_path / "job").mkdir()
    (ended := subprocess.Popen([sys.executable, "-c", ""])).wait()
    os.mkfifo(folder / "program")  # Reading it never ends.
    command = [sys.executable, "-m", "nbperf.speedups.compiled.worker", folder / "program", "result", str(ended.pid)]
    assert subprocess.run(command, timeout=120, check=False).returncode == 1 and not folder.exists()


def test_a_compiler_that_dies_costs_the_run_nothing(twins, jobs):
    twins.notebook.shell.user_ns["kill"] = lambda: [each._process.kill() for each in jobs]
    result = twins(MODEL, twins.loop("if epoch == 2: kill(); wait()"), exact=False)
    assert "compiling failed (it was stopped)" in result.reasons and "CUDA graphs" in result.names


@pytest.mark.parametrize(
    ("fault", "what"),
    [
        (lambda call: 1.1 * call.run(), "outputs"),
        (lambda call: call.run() + 0 * call.module.body[1].running_var.mul_(2).sum(), "buffers"),
    ],
)
def test_compiled_code_that_differs_is_not_used(twins, jobs, monkeypatch, fault, what):
    monkeypatch.setattr(CompiledCall, "is_compiling", False)
    monkeypatch.setattr(CompiledCall, "load", lambda self: self.cancel())
    monkeypatch.setattr(CompiledCall, "__call__", lambda self, call: fault(call))
    monkeypatch.setattr("torch.nn.BatchNorm1d.forward", _without_saved_statistics)
    result = twins(exact=False)
    assert COMPILED not in result.names and f"its {what} were off" in result.reasons


def _without_saved_statistics(self, x):
    self.running_var.add_(x.detach().var(0))
    return x


def test_a_cell_that_runs_again_begins_with_what_gained(twins, monkeypatch):
    tried, check = [], trials.Trials.recipe_disagreement
    monkeypatch.setattr(trials.Trials, "recipe_disagreement", lambda *args: tried.append(args[1]) or check(*args))
    monkeypatch.setattr(run.Session, "_precisions", lambda *args: (twins.notebook["torch"].bfloat16, True))
    known, begin = [], call_rate.CallRate.__init__
    monkeypatch.setattr(call_rate.CallRate, "__init__", lambda *args: known.append(args[2]) or begin(*args))
    for _ in range(2):
        twins(exact=False)
    assert [each.names[0] for each in tried] == ["TF32", "bfloat16 autocast", "bfloat16 autocast"]
    assert known == [0, 54]


@pytest.mark.parametrize(
    ("planned", "earlier", "left"), [(100, 0, 10), (0, 0, 90), (50, 0, 90), (0, 400, 310), (100, 400, 310)]
)
def test_what_is_left_after_ninety_calls(planned, earlier, left):
    own = call_rate.CallRate(types.SimpleNamespace(spent_s=0.0, planned=lambda: (planned, 0)), earlier)
    own.plan()
    for _ in range(90):
        own.count(shape=())
    assert own.calls_left == left


def test_a_size_that_is_not_compiled_gets_the_gradients_of_its_own_lines(twins, jobs, graphs, monkeypatch):
    monkeypatch.setattr(CompiledCall, "is_compiling", False)
    monkeypatch.setattr(CompiledCall, "load", lambda self: self.cancel())
    monkeypatch.setattr(CompiledCall, "__call__", lambda self, call: call.run())
    before = """
        shift = nn.Parameter(torch.zeros(32, device=device))
        def hidden(self, h):
            if len(h) == 3:
                h = h + shift
            return h
        Net.hidden = hidden
    """
    step = twins.step + "if len(seen) == 40: model(x[:3].to(device)).sum().backward(); print(shift.grad is None)\n"
    assert COMPILED in twins(before, twins.loop(step=step), exact=False).names
