import contextlib
import io
import textwrap

import eager_to_gain
import pytest
import torch
from support import process_state

from nbperf.tools.fast import chooser, trials

SETUP = """
import copy, itertools, os, pickle, random, weakref
import numpy as np
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset
random.seed(0), np.random.seed(0), torch.manual_seed(0)
seen = []

class Points(Dataset):
    def __init__(self):
        self.x = torch.randn(68, 16)
    def __len__(self):
        return len(self.x)
    def __getitem__(self, i):
        return self.sample(torch.as_tensor(self.x[i])), torch.as_tensor(self.x[i, :4]).tanh()
    def sample(self, x):
        return x

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 32, bias=False), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 32))
        self.head = nn.Linear(32, 4)
    def forward(self, x):
        return self.head(self.hidden(self.body(x)))
    def hidden(self, h):
        return h

model, data = Net().to(device), Points()
opt, loader = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5), DataLoader(data, 8, shuffle=True)
"""
STEP = "opt.zero_grad()\nloss = F.mse_loss(model(x.to(device)), y.to(device))\nloss.backward()\nopt.step()\n"


class Twins:
    """Runs a cell as written and under fast, with every speed-up taken, and compares all that the two leave."""

    step = STEP

    def __init__(self, notebook, device):
        self.notebook, self.device = notebook, device

    def loop(self, epoch="pass", step=STEP):
        body = textwrap.indent(f"{step}seen.append(loss.item())\n", " " * 8)
        return f"for epoch in range(6):\n{textwrap.indent(epoch, '    ')}\n    for x, y in loader:\n{body}"

    def outcome(self, line, before, cell):
        notebook, printed = self.notebook, io.StringIO()
        notebook.run(f"device = '{self.device}'{SETUP}{textwrap.dedent(before)}\npass")
        state = process_state()
        with contextlib.redirect_stdout(printed):
            error = notebook.attempt(line + textwrap.dedent(cell).strip("\n") + "\npass").error_in_exec
        assert process_state() == state
        left = notebook.shell.ev(
            "model.state_dict(), opt.state_dict()['state'], [w.grad for w in model.parameters()], seen"
        )
        streams = notebook.shell.ev(
            "random.random(), np.random.rand(), torch.rand(1).item(), torch.rand(1, device=device).item()"
        )
        return (
            left,
            streams,
            (repr(error), printed.getvalue().partition("Traceback")[0], notebook["opt"].state_dict()["param_groups"]),
        )

    def __call__(self, before="", cell=None, exact=True, error="None", options="", tolerance=None):
        cell = cell or self.loop()
        expected = self.outcome("", before, cell)
        found = self.outcome(f"%%fast -q -o report {'--exact' * exact} {options}\n", before, cell)
        print(report := self.notebook["report"])
        tolerance = tolerance or (2e-3 if exact else 0.1)
        torch.testing.assert_close(found[0], expected[0], rtol=tolerance, atol=tolerance / 5)
        assert found[1:] == expected[1:] and found[2][0].startswith(error)
        return Result(report)


class Result:
    def __init__(self, report):
        self.report = report
        self.applied = {(each.name, each.target) for each in report.applied}
        self.names = {each.name for each in report.applied}
        self.reasons = " ".join(each.reason for each in report.declined)


@pytest.fixture
def step_graphs():
    return False


@pytest.fixture
def twins(notebook, graph_device, monkeypatch, kept_flags, step_graphs):
    eager_to_gain.install(monkeypatch, step_graphs)
    torch.backends.cudnn.allow_tf32 = False
    return Twins(notebook, graph_device)


@pytest.fixture(params=[True, False], ids=["replayed", "eager"])
def graphs(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(chooser.Chooser, "_try_graph", lambda *args: None)
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)  # A recipe is then used whatever it gains.
        monkeypatch.setattr(trials.Timing, "gpu_lags", True)
    return request.param
