"""Loops of the kinds that public tutorials teach: adversarial, recurrent, reinforcement, fine-tuning and graph."""

import multiprocessing.util
import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from support import QUICK_BENCH, codes, finding, flat, process_state

from nbperf.observe.usercode import is_user_file

DATA = "import random, tempfile, collections\nfrom torch.utils.data import DataLoader, Dataset, TensorDataset\n"
#: The set-up, the cell, and the steps that it makes. Each has a network called `model`.
KINDS = {
    "adversarial": (
        """
model, critic = nn.Linear(4, 64), nn.Sequential(nn.Linear(64, 1), nn.Sigmoid())
forging, judging = (torch.optim.Adam(each.parameters()) for each in (model, critic))
criterion, ones = nn.BCELoss(), torch.ones(8, 1)
""",
        """
for real in torch.randn(6, 8, 64):
    fake = model(torch.randn(8, 4))
    judging.zero_grad()
    criterion(critic(real), ones).backward()
    criterion(critic(fake.detach()), 1 - ones).backward()
    judging.step()
    forging.zero_grad()
    criterion(critic(fake), ones).backward()
    forging.step()
""",
        12,
    ),
    "recurrent": (
        """
model, words = nn.RNNCell(4, 4), [torch.randn(length, 1, 4) for length in (3, 5, 2, 7) * 3]
def learn(word):
    state = None
    for letter in word:
        state = model(letter, state)
    model.zero_grad()
    state.sum().backward()
    for weight in model.parameters():
        weight.data -= 0.01 * weight.grad
""",
        "for word in words:\n    learn(word)",
        12,
    ),
    "reinforcement": (
        """
model, memory, position = nn.Linear(2, 2), collections.deque(maxlen=9), torch.zeros(2)
optimizer = torch.optim.AdamW(model.parameters())
def learn():
    if len(memory) >= 4:
        optimizer.zero_grad()
        model(torch.stack(random.sample(memory, 4))).square().mean().backward()
        optimizer.step()
def plot(): pass
""",
        """
for moment in range(15):
    with torch.no_grad():
        position = position + model(position).sign()
    memory.append(position)
    learn()
    plot()
""",
        12,
    ),
    "fine-tuning": (
        """
model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 2))
optimizer = torch.optim.SGD(model[1].parameters(), 0.1, momentum=0.9)
loaders = {stage: DataLoader(torch.randn(8, 4), 2) for stage in ("fit", "check", "test")}
def fit():
    with tempfile.TemporaryDirectory() as folder:
        torch.save(model.state_dict(), folder + "/best.pt")
        for stage in list(loaders) * 3:
            for x in loaders[stage]:
                with torch.set_grad_enabled(stage == "fit"):
                    loss = model.train(stage == "fit")(x).square().mean()
                if stage == "fit":
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
        model.load_state_dict(torch.load(folder + "/best.pt"))
""",
        "fit()",
        12,
    ),
    "graph": (
        """
class Passing(nn.Linear):
    def forward(self, x, edges):
        edges = edges[:, edges[0] != edges[1]]
        return torch.zeros(9, 2).index_add(0, edges[1], super().forward(x)[edges[0]])
model, nodes, edges = Passing(4, 2), torch.randn(9, 4), torch.randint(9, (2, 30))
optimizer, scores = torch.optim.Adam(model.parameters()), []
""",
        """
for epoch in range(12):
    optimizer.zero_grad()
    model.train()(nodes, edges)[:3].square().mean().backward()
    optimizer.step()
    with torch.no_grad():
        scores.append(model.eval()(nodes, edges).mean().item())
""",
        12,
    ),
}
SLOW = """
class Slow(Dataset):
    def __len__(self): return 4
    def __getitem__(self, index): return time.sleep(0.03) or torch.ones(4)
"""


@pytest.fixture
def prepare(notebook):
    def cell_of(kind, more=""):
        notebook.run(DATA + SLOW + "random.seed(0); torch.manual_seed(0)" + KINDS[kind][0] + more)
        return KINDS[kind][1]

    return cell_of


def weights(notebook):
    return torch.nn.utils.parameters_to_vector(notebook["model"].parameters()).detach()


@pytest.mark.parametrize("magic", ["profile_fit", "tc_check"])
@pytest.mark.parametrize("kind", KINDS)
def test_watching_trains_as_without(notebook, prepare, kind, magic):
    notebook.run(prepare(kind))
    expected = weights(notebook)
    report = notebook.magic(magic, prepare(kind))
    assert torch.equal(weights(notebook), expected)
    assert report.steps == KINDS[kind][2] if magic == "profile_fit" else any(op.backward for op in report.ops)


@pytest.fixture
def temporary(monkeypatch):
    """Not under tmp_path: loader workers put a socket here, and hang if its path is over 108 characters."""
    multiprocessing.util.get_temp_dir()  # This process keeps that folder, so it must not be inside ours.
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder)


@pytest.mark.parametrize("magic", [QUICK_BENCH, "tune --budget 2"], ids=["compile_bench", "tune"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_trials_leave_nothing_behind(notebook, prepare, temporary, kind, magic):
    cell = prepare(kind)
    before, state = weights(notebook), process_state()
    report = notebook.magic(magic, cell)
    assert torch.equal(weights(notebook), before) and process_state() == state
    assert not notebook.shell.user_ns.get("memory") and not notebook.shell.user_ns.get("scores")
    assert not list(temporary.glob("tmp*")) and "deleting checkpoints" not in flat(report)
    if report.kind == "tune":
        notebook.run(report.code)
    else:
        assert report.variants["default"].status == "ok", report


def test_the_autocast_fix_keeps_bce_outside(notebook, prepare):
    fix = finding(notebook.magic("tc_check --gpu T4", prepare("adversarial")), "no-autocast").fix
    assert "\nloss = criterion(output.float(), target)" in fix and "scaler.step(optimizer)" in fix
    plain = finding(notebook.magic("tc_check --gpu T4", prepare("graph")), "no-autocast")
    assert "BCELoss" not in plain.fix and plain.message.endswith("next to nothing.")


def test_a_slow_line_outside_the_model_is_named(notebook, prepare):
    cell = prepare("reinforcement", "def plot(): time.sleep(0.04)")
    found = finding(notebook.magic("profile_fit", "time.sleep(0.8)" + cell), "slow-line")
    assert found.where.file == "plot()" and "`time.sleep`" in found.message and found.seconds > 0.4


def test_a_run_that_never_trained_says_so(notebook, prepare):
    report = notebook.magic("profile_fit", prepare("reinforcement", "memory = collections.deque(maxlen=2)"))
    assert "no backward pass ran" in flat(report) and "ten steps" not in flat(report)


def test_evaluations_batches_are_data_but_no_part_of_a_step(notebook, prepare):
    report = notebook.magic("profile_fit", prepare("fine-tuning", "loaders['check'] = DataLoader(Slow())"))
    data = report.to_dict()["data"]
    assert report.phases["data"] > 0.3 and data["step_phases"]["data"] < 0.01 and data["samples_per_step"] == 2
    assert finding(report, "data-bound").message.startswith("Evaluation waits")
    assert "`data` outside the steps" in report.headline


def test_several_loaders_with_workers_get_one_finding_each_kind(notebook, prepare):
    cell = prepare("fine-tuning", "loaders = {stage: DataLoader(Slow(), num_workers=1) for stage in loaders}")
    report = notebook.magic("profile_fit", cell)
    assert codes(report).count("worker-restarts") == 1 and "3 loaders start" in flat(report)
    assert (
        "Batches are made in the loop" not in flat(report)
        and finding(report, "data-bound").where.file == "__getitem__()"
    )


def test_workers_are_not_advised_for_batches_that_cost_less_than_their_hand_over(notebook, prepare):
    prepare("graph", "loader, tiny = DataLoader([torch.ones(1)] * 12_000, collate_fn=lambda rows: rows[0]), nn.Tanh()")
    found = finding(notebook.magic("profile_fit", "for x in loader: tiny(x)"), "data-bound")
    assert "num_workers" not in found.fix and "would cost more" in found.message


def test_recompiles_get_the_advice_for_their_cause(notebook, prepare):
    found = finding(notebook.magic(QUICK_BENCH, prepare("adversarial")), "recompile")
    assert "the `requires_grad` of `input` changed" in found.message and "Inputs with and without" in found.fix
    report = notebook.magic(f"{QUICK_BENCH} --dynamic", "for rows in (3, 1): critic(torch.ones(rows, 64))")
    assert "--dynamic" not in finding(report, "recompile").fix


def test_a_library_in_a_folder_of_any_name_is_not_the_users_code(tmp_path, monkeypatch):
    (tmp_path / "plots-1.0.dist-info").mkdir()
    (tmp_path / "plots-1.0.dist-info" / "RECORD").write_text("plots/__init__.py,,\nsingle.py,,\n")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    names = "plots/pyplot.py", "single.py", "train.py", "plots_of_mine/a.py"
    assert [is_user_file(os.path.join(tmp_path, name)) for name in names] == [False, False, True, True]
