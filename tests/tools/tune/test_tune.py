"""tune from end to end. Where a test names the moves, the clock is told that each gains, so no timing decides."""

import dataclasses
import functools
import multiprocessing
import os
import re
import textwrap
import types

import pytest
import torch
from support import BUILDING_CELLS, EXPERIMENT, flat, process_state

import nbperf
from nbperf._compat import compiler
from nbperf.hardware import gpus, machine
from nbperf.measure import rounds, stats
from nbperf.observe import loaders
from nbperf.tools.tune import moves, run, search, trial

pytestmark = [pytest.mark.usefixtures("kept_flags"), pytest.mark.slow]
SETUP = """
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(128, 4)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)
images, labels = torch.randn(100, 3, 6, 6), torch.randint(4, (100,))
loader = DataLoader(TensorDataset(images, labels), 8, shuffle=True)
x, y = images[:8].to(device), labels[:8].to(device)
"""
STEP = "optimizer.zero_grad()\nloss = F.cross_entropy(model(x), y)\nloss.backward()\noptimizer.step()\n"
LOOP = """\
rates = []
for epoch in range(2):
    total, correct = 0.0, 0
    for x, y in loader:
        x, y = x.to(device), y.to(device)
        optimizer.zero_grad()
        # The forward pass.
        logits = model(x)
        loss = F.cross_entropy(logits, y)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # keeps early steps stable
        optimizer.step()
        scheduler.step()
        rates += scheduler.get_last_lr()
        total += loss.item()
        correct += (logits.argmax(1) == y).sum().item()
    summary = total, correct
"""


def statuses(report):
    return {" + ".join(trial.added): (trial.status, trial.reason) for trial in report.trials if trial.added}


@pytest.fixture
def tune(notebook, graph_device, monkeypatch):
    """Gives the report, having checked that the run left no trace."""

    def race(gain, old, new, budget_s, enough):
        assert old.sample() and new.sample()
        ratio = gain ** (len(new.moves) - len(old.moves))
        return trial.Timing(((1.0, 1.0), (1 / ratio, 1 / ratio)), stats.Speedup(ratio, 0.99 * ratio, 1.01 * ratio))

    def drop(self, move, expected_s=0.0, drop=search.Search._drop):
        """Every move gains here, so none is dropped for its time. test_search.py covers that."""
        if self._in_doubt(move):
            drop(self, move, expected_s)

    monkeypatch.setattr(search.Search, "_drop", drop)

    def tuned(cell, *offers, options="", card="A100", extra="", gain=2.0):
        context = run._context
        monkeypatch.setattr(run, "_context", lambda *args: dataclasses.replace(context(*args), gpu=gpus.find(card)))
        monkeypatch.setattr(moves, "MOVES", offers)
        monkeypatch.setattr(run._Tuning, "_time_original", lambda self: None)
        monkeypatch.setattr(trial, "_race", functools.partial(race, gain))
        notebook.run(f"device = '{graph_device}'" + SETUP + textwrap.dedent(extra))
        weights, names = [each.clone() for each in notebook["model"].parameters()], set(notebook.shell.user_ns)
        before, random = process_state(), torch.get_rng_state()
        report = notebook.magic(f"tune {options}", cell)
        assert process_state() == before and torch.equal(random, torch.get_rng_state())
        assert all(map(torch.equal, weights, notebook["model"].parameters())) and not notebook["optimizer"].state
        assert {name for name in notebook.shell.user_ns.keys() - names if name[0] != "_"} <= {"report", "net", "sgd"}
        print(report)
        return report

    return tuned


def same_training(notebook, report, cell, names, extra="", tolerance=1e-3):
    results = []
    for code in (cell, f"{report.setup_code}\n{report.code}"):
        notebook.run(SETUP + textwrap.dedent(extra))
        notebook.run(code)
        results.append(
            [[each.detach().contiguous() for each in notebook["model"].parameters()], *(notebook[n] for n in names)]
        )
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance, check_dtype=False)
    assert [type(each) for each in results[0]] == [type(each) for each in results[1]]


def test_a_loop_as_people_write_it(tune, notebook, graph_device, tmp_path):
    offers = moves.autocast, moves.channels_last, moves.fused, moves.slices, moves.metrics, moves.graph
    report = tune(LOOP, *offers)
    assert len(report.moves) == 6, report
    assert report.step_code == LOOP.replace(
        LOOP[LOOP.index("        optimizer.zero") : LOOP.index("        scheduler")],
        "        logits, loss = train_step(x, y)\n",
    ).replace("loss.item()", "loss.detach().double()").replace(".sum().item()", ".sum()").replace(
        "    summary", "    total = float(total)\n    correct = int(correct)\n    summary"
    )
    assert (
        """\
@nbperf.graphed
def train_step(x, y):
    optimizer.zero_grad()
    # The forward pass.
    logits = model(x)
    loss = F.cross_entropy(logits, y)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # keeps early steps stable
    optimizer.step()
    return logits, loss
"""
        in report.setup_code
    )
    same_training(notebook, report, LOOP, ["rates", "total"], tolerance=0.02)
    assert "nbperf.autocast(model, torch.bfloat16)" in report.setup_code and notebook["logits"].dtype is torch.float32
    assert notebook["train_step"].status.replays > 15 and type(notebook["correct"]) is int
    assert "cannot prove" in flat(report) and nbperf.load(report.save(tmp_path / "r.json")).code == report.code
    if "NBPERF_KEEP" in os.environ:
        report.save(os.path.join(os.environ["NBPERF_KEEP"], "small-tune.json"))


FUNCTION = """
def train(model, loader, optimizer, epochs=2):
    losses = []
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad(); loss = F.cross_entropy(model(batch[0].to(device)), batch[1].to(device))
            losses.append(loss.item())
            loss.backward()
            optimizer.step()
    return losses
"""
SHAPES = {
    "one step": ("", STEP, ["loss"]),
    "one line": (
        "",
        "for i in range(12): optimizer.zero_grad(); F.cross_entropy(model(x), y).backward(); optimizer.step()\n",
        [],
    ),
    "an earlier function": (FUNCTION, "losses = train(model, loader, optimizer)\n", ["losses"]),
    "a function in the cell": ("", FUNCTION + "losses = train(model, loader, optimizer)\n", ["losses"]),
    "a function for each step": (
        "def step(x, y):\n" + textwrap.indent(STEP, "    ") + "    return loss.item()\n",
        "losses = [step(x.to(device), y.to(device)) for x, y in loader]\n",
        ["losses"],
    ),
    "slices and a magic": (
        "images, labels = images.to(device), labels.to(device)",
        "%pwd\nfor i in range(0, 96, 8):\n    loss = F.cross_entropy(model(images[i : i + 8]), labels[i : i + 8])\n"
        "    loss.backward()\n    optimizer.step()\n    optimizer.zero_grad()\n",
        ["loss"],
    ),
    "accumulation": (
        "",
        "for _ in range(3):\n  for i, (x, y) in enumerate(loader):\n    loss = "
        "F.cross_entropy(model(x.to(device)), y.to(device)) / 3\n"
        "    loss.backward()\n    if i % 3 == 2:\n      optimizer.step()\n      optimizer.zero_grad()\n",
        ["loss"],
    ),
    "metrics of every kind": (
        "seen, stats = torch.zeros(13), {'n': 0}",
        "masked, hits, kept = 0, 0, []\nfor i, (x, y) in enumerate(loader):\n    optimizer.zero_grad()\n"
        "    logits = model(x.to(device))\n    loss = F.cross_entropy(logits, y.to(device))\n"
        "    seen[i] = loss.item()\n    stats['n'] += 1\n    loss.backward()\n    optimizer.step()\n"
        "    masked += (logits.abs() * (logits > -9)).sum().item() / 99\n    masked += (0.3 * (y >= 0)).sum().item()\n"
        "    hits += (y == 1).sum().item()\n    kept.append(f'{masked:.0f}'.isdigit() and hits)\n",
        ["seen", "stats", "masked", "hits", "kept"],
    ),
    "phases in one block": (
        "",
        "for phase in 'train', 'val':\n  model.train(phase == 'train')\n  for x, y in loader:\n    "
        "optimizer.zero_grad()\n"
        "    with torch.set_grad_enabled(phase == 'train'):\n      loss = F.cross_entropy(model(x.to(device)), "
        "y.to(device))\n"
        "      if phase == 'val':\n        kind = 0\n      elif phase:\n        kind = 1\n      else:\n        "
        "kind = 2\n"
        "      if phase == 'train':\n        loss.backward()\n        optimizer.step()\n",
        ["loss", "kind"],
    ),
    "inference": ("", "with torch.no_grad():\n    out = model(x)\n", ["out"]),
    "set-up in the cell": (
        "",
        "net = model\nsgd = torch.optim.SGD(net.parameters(), 0.1)  # plain\n\n" + STEP.replace("optimizer", "sgd"),
        ["loss"],
    ),
    "an optimizer of the function's own": (
        FUNCTION.replace("optimizer, epochs=2):", "epochs=3):\n    optimizer = torch.optim.Adam(model.parameters())"),
        "losses = train(model, loader)\n",
        ["losses"],
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_of_cell_is_rewritten_and_trains_the_same(tune, notebook, monkeypatch, shape):
    monkeypatch.setattr(search.Search, "_drop", lambda *args: None)
    extra, cell, names = SHAPES[shape]
    report = tune(cell, moves.autocast, moves.fused, moves.metrics, moves.graph, extra=extra)
    assert {"bfloat16 autocast", "CUDA graph"} <= set(report.moves), report
    assert ("fused optimizer" in report.moves) is (shape != "inference") and all(
        comment in report.code for comment in re.findall("#.*|%pwd", cell)
    )
    same_training(notebook, report, cell, names, extra, tolerance=0.03)


@pytest.mark.parametrize("cell", BUILDING_CELLS)
def test_a_model_that_is_built_in_a_loop_or_a_helper(tune, cell):
    def spoil(context):
        yield moves.Move(
            "spoil", moves._lines("F = types.SimpleNamespace(cross_entropy=lambda a, b: a.square().mean())")
        )

    extra = "import types\nx = x.flatten(1)[:, :16]" + EXPERIMENT
    report = tune(cell, moves.fused, moves.autocast, spoil, extra=extra)
    assert report.moves == (moves.FUSED,) and "fused=True" in report.setup_code
    assert statuses(report)["spoil"][0] == "rejected" and "%%fast" in flat(report)
    assert {each.what for each in report._data.sameness.measures} == {"losses", "gradients", "updates"}


@pytest.mark.full
def test_an_optimizer_inside_accelerates_wrapper_is_fused(tune):
    extra = "import accelerate\naccelerator = accelerate.Accelerator()\nmodel, optimizer = accelerator.prepare(model, optimizer)"
    report = tune(STEP.replace("loss.backward()", "accelerator.backward(loss)"), moves.fused, extra=extra)
    assert report.moves == (moves.FUSED,) and "nbperf.fuse(optimizer)" in report.setup_code


@pytest.mark.full
def test_an_accelerator_that_trials_have_made_leaves_no_settings(tune):
    state = pytest.importorskip("accelerate.state")
    state.AcceleratorState._reset_state(True)
    tune("import accelerate\naccelerator = accelerate.Accelerator()\n" + STEP, moves.fused)
    assert not state.AcceleratorState._shared_state and not state.PartialState._shared_state


def test_two_optimizers_that_take_turns(tune):
    extra = "critic = nn.Linear(4, 1).to(device)\nother = torch.optim.Adam(critic.parameters())"
    cell = """
        for _ in range(20):
            other.zero_grad()
            fake = model(x)
            critic(fake.detach()).mean().backward()
            other.step()
            optimizer.zero_grad()
            fooled = -critic(fake).mean()
            fooled.backward()
            optimizer.step()
    """
    report = tune(cell, moves.autocast, moves.fused, moves.graph, extra=extra)
    assert len(report.moves) == 3 and report.code.count("nbperf.autocast") == report.code.count("nbperf.fuse") == 2, (
        report
    )


def test_a_t4_gets_float16_with_loss_scaling_in_a_graph(tune, notebook):
    report = tune(LOOP, moves.tf32, moves.autocast, moves.fused, moves.graph, card="T4")
    assert report.moves == ("float16 autocast with loss scaling", "fused optimizer", "CUDA graph"), report
    assert re.search(
        r"scale\(loss\).backward\(\)\s+scaler.unscale_\(optimizer\)\s+torch.nn.utils.clip.*\s+scaler.step\(optimizer\)\s+scaler.update\(\)\s+return",
        report.code,
    )
    same_training(notebook, report, LOOP, ["rates", "total"], tolerance=0.01)


def test_a_model_that_ends_in_a_sigmoid_keeps_its_precision(tune):
    extra = "critic = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()).to(device)"
    report = tune(
        STEP.replace("F.cross_entropy(model(x), y)", "-critic(model(x)).log().mean()"), moves.autocast, extra=extra
    )
    assert "autocast(model" in report.setup_code and "critic" not in report.setup_code
    report = tune(STEP, moves.autocast, extra="model.append(nn.Sigmoid())")
    assert not report.moves and "sigmoid" in statuses(report)["bfloat16 autocast"][1]


def test_the_loss_scale_is_lowered_until_no_step_is_lost(tune):
    report = tune(STEP.replace("loss = ", "loss = 100 * "), moves.autocast, moves.fused, card="T4")
    assert "init_scale=256" in report.setup_code, report


@pytest.mark.parametrize("factor", [1, 100], ids=["the first scale", "a lowered scale"])
def test_another_cards_float16_stays_though_it_is_slower_here(tune, monkeypatch, factor):
    def race(self, old, new, left_s):
        before, after = (1.0 + any(move.scales_loss for move in each.moves) for each in (old, new))
        return trial.Timing(((before,), (after,)), stats.Speedup(*[before / after] * 3))

    real = run._context
    monkeypatch.setattr(run, "_context", lambda *args: dataclasses.replace(real(*args), other_card=True))
    monkeypatch.setattr(trial.TrialRunner, "race", race)
    report = tune(STEP.replace("loss = ", f"loss = {factor} * "), moves.autocast, moves.fused, card="T4")
    assert "float16 autocast with loss scaling" in report.moves and ("4096" in report.code) is (factor == 1)


def test_a_model_that_overflows_in_float16(tune):
    report = tune(STEP, moves.autocast, card="T4", extra="x = x * 1e6")
    status, why = statuses(report)["float16 autocast with loss scaling"]
    assert status == "rejected" and "overflows in float16" in why and report.code == STEP and report.speedup == 1


def test_a_model_that_bfloat16_ruins_is_rejected_and_exact_never_tries_it(tune):
    extra = "x += 1000\nmodel[0].register_forward_pre_hook(lambda _, args: (args[0] @ torch.eye(6).to(device)) - 1000)"
    status, why = statuses(tune(STEP, moves.autocast, extra=extra))["bfloat16 autocast"]
    assert status == "rejected" and "where rounding explains" in why
    assert tune(STEP, moves.tf32, moves.autocast, moves.fused, options="--exact").moves == ("fused optimizer",)


@pytest.mark.parametrize(("depth", "kept"), [(0, ("bfloat16 autocast",)), (20, ())])
def test_bfloat16_must_gain_more_in_a_deep_network_with_batch_norm(tune, depth, kept):
    extra = f"""
        blocks = [each for _ in range({depth}) for each in (nn.Linear(108, 108), nn.BatchNorm1d(108), nn.ReLU())]
        model = nn.Sequential(nn.Flatten(), *blocks, nn.Linear(108, 4)).to(device)
        optimizer, x, y = torch.optim.AdamW(model.parameters(), 1e-4), images.to(device), labels.to(device)
    """
    report = tune(STEP, moves.autocast, moves.fused, extra=extra, gain=1.05)
    assert report.moves == (*kept, "fused optimizer"), report
    assert ("Left out bfloat16 autocast: it gains only 5%" in str(report)) == (not kept)


def test_a_move_that_changes_the_training_is_rejected(tune):
    def faster_rate(context):
        yield moves.Move("a higher rate", lambda draft: draft.setup.append("optimizer.param_groups[0]['lr'] = 1.2e-3"))

    report = tune(STEP, faster_rate, moves.fused, options="--budget 3600")  # Room for float64 on a busy machine.
    assert statuses(report)["a higher rate"][0] == "rejected" and report.moves == ("fused optimizer",)
    assert "the original in float64" in flat(report)


@pytest.mark.parametrize(
    ("cell", "why"),
    [
        (
            "for i in range(30):\n    beta = min(1.0, i / 100)\n"
            + textwrap.indent(STEP.replace("loss = ", "loss = beta * "), "    "),
            "`beta` is new in every call",
        ),
        (
            "model.beta *= 0.99\n" + STEP.replace("loss = ", "loss = model.beta * "),
            "`model.beta` changes between steps",
        ),
        (STEP.replace("loss.back", "if loss > 0.1: loss = loss * 2\nloss.back"), "if loss > 0.1"),
        (
            "for i in range(30):\n    a, b = x[: 1 + i % 7], y[: 1 + i % 7]\n"
            + textwrap.indent(STEP.replace("(x), y", "(a), b"), "    "),
            "7 shapes",
        ),
        (STEP.replace("loss.back", "if model.beta > 0.5:\n    extra = loss.detach()\nloss.back"), "only under an `if`"),
    ],
    ids=[
        "an annealed weight",
        "an annealed attribute",
        "a branch on a value",
        "batches of varying length",
        "an unset name",
    ],
)
def test_what_a_graph_would_freeze_is_not_graphed(tune, cell, why):
    report = tune(cell, moves.fused, moves.graph, extra="model.beta = 1.0")
    assert report.moves == ("fused optimizer",) and why in statuses(report)["CUDA graph"][1], report


def test_dropout_and_batches_drawn_at_random(tune):
    extra = "model.insert(2, nn.Dropout(0.2))\nimages, labels = images.to(device), labels.to(device)"
    cell = (
        "for _ in range(30):\n    rows = torch.randint(100, (8,))\n    x, y = images[rows], labels[rows]\n"
        + textwrap.indent(STEP, "    ")
    )
    assert len(tune(cell, moves.autocast, moves.channels_last, moves.fused, extra=extra).moves) == 3


PLANTED = {
    "no dropout": "model[4].eval()",
    "less dropout": "model[4].p /= 2",
    "a lower rate": "optimizer.param_groups[0]['lr'] *= 0.3",
    "frozen statistics": "model[2].momentum = 0.0",
}


@pytest.mark.parametrize("dropout", [0, 0.1, 0.3])
@pytest.mark.parametrize("real", [(moves.fused,), (moves.autocast, moves.fused)], ids=["float32", "bfloat16"])
def test_dropout_hides_no_change_of_the_training(tune, dropout, real):
    planted = {name: line for name, line in PLANTED.items() if dropout or "dropout" not in name}

    def wrong(context):
        for name, line in planted.items():
            yield moves.Move(name, lambda draft, line=line: draft.setup.append(line), stake=-1)

    extra = f"""
        layers = nn.Linear(108, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout({dropout}), nn.Linear(64, 4)
        model = nn.Sequential(nn.Flatten(), *layers).to(device)
        optimizer, x, y = torch.optim.AdamW(model.parameters(), 1e-3), images.to(device), labels.to(device)
    """
    report = tune(STEP, *real, wrong, extra=extra)
    assert len(report.moves) == len(real) and {statuses(report)[name][0] for name in planted} == {"rejected"}, report


@pytest.mark.parametrize(
    ("layer", "off"),
    [
        ("nn.TransformerEncoderLayer(36, 2, 16, 0.2, batch_first=True)", "model.layer.self_attn.dropout = 0.0"),
        ("nn.LSTM(36, 36, 2, dropout=0.2, batch_first=True)", "model.layer.dropout = 0.0"),
    ],
    ids=["attention", "recurrent"],
)
def test_dropout_inside_a_layer(tune, layer, off):
    extra = f"""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer, self.head = {layer}, nn.Linear(36, 4)
            def forward(self, x):
                h = self.layer(x.flatten(2))
                return self.head((h[0] if isinstance(h, tuple) else h)[:, -1])
        model = Net().to(device)
        optimizer = torch.optim.AdamW(model.parameters())
    """
    report = tune(
        STEP, moves.fused, lambda context: [moves.Move("off", lambda d: d.setup.append(off), -1)], extra=extra
    )
    assert report.moves == ("fused optimizer",) and statuses(report)["off"][0] == "rejected", report


def test_a_model_too_large_for_a_second_copy_on_the_gpu(tune, monkeypatch, graph_device):
    monkeypatch.setattr(machine, "free_gpu_memory", lambda device: 1000)
    if graph_device == "cpu":  # Room for snapshots, and none for a float64 run.
        monkeypatch.setattr(machine, "free_host_memory", lambda: 2 * 10**8)
    report = tune(
        STEP,
        moves.fused,
        extra="model.spare = nn.Parameter(torch.ones(6 * 10**6, device=device))"
        + "\nmodel.forward = lambda x, f=model.forward: f(x)",
    )
    assert report.moves == ("fused optimizer",) and "float64" not in flat(report)


def test_a_candidate_that_runs_out_of_memory_stops_nothing(tune):
    def greedy(context):
        yield moves.Move("greedy", lambda draft: draft.setup.append("raise torch.OutOfMemoryError()"), stake=1)

    report = tune(STEP, greedy, moves.fused)
    assert statuses(report)["greedy"] == (
        "failed",
        "it ran out of memory, at `raise torch.OutOfMemoryError()`",
    ) and report.moves == ("fused optimizer",)


def test_an_interrupt_gives_the_best_so_far(tune, notebook):
    def interrupt(context):
        yield moves.Move("interrupt", lambda draft: draft.setup.append("raise KeyboardInterrupt"), stake=-1)

    with pytest.raises(KeyboardInterrupt, match="were put back"):
        tune(STEP, moves.fused, interrupt)
    report = notebook["report"]
    assert (
        report.headline.startswith("Interrupted. The best")
        and "nbperf.fuse(optimizer)" in report.code
        and report.speedup == 2
    )


def test_a_compile_that_would_not_finish_is_not_started(tune):
    status, why = statuses(tune(STEP, moves.compiling, options="--budget 8"))["compile"]
    assert status == "skipped" and "the budget had" in why


def test_compiling_the_model_and_the_loss(tune, notebook):
    def both(context):
        yield from (dataclasses.replace(move, slot="", compile_cost=0) for move in list(moves.compiling(context))[:2])

    extra = (
        "model, x = nn.Linear(4, 4).to(device), x[:, 0, 0, :4].clone()\noptimizer = torch.optim.SGD(model.parameters())"
    )
    report = tune(STEP, both, extra=extra)
    assert report.moves == ("compile", "compile, with the loss"), report
    assert "@torch.compile\ndef forward_pass(x, y):" in report.setup_code


def test_a_one_time_cost_that_the_compile_cache_lowered_says_so(tune, tmp_path):
    """The second step compiles the same graph again, and finds what the first has left. That is still a cold run."""

    def quick(context):
        yield dataclasses.replace(next(moves.compiling(context)), compile_cost=0.01)

    extra = """
    class Flagged(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight) if self.used else F.linear(x, self.weight)
    model, x = Flagged(6, 4, bias=False).to(device), x[:, 0, 0].clone()
    model.used, optimizer = False, torch.optim.SGD(model.parameters())
    """
    with compiler.without_caches(str(tmp_path)):
        cold, warm = (tune(STEP + "model.used = True\n", quick, extra=extra) for _ in range(2))
    assert cold.moves == warm.moves == ("compile",)
    assert "came from torch's cache" in flat(warm) and "cache" not in flat(cold)


def fails_on_short_batches(context):
    hook = "model.register_forward_hook(lambda module, x, y: y.view(8, 4))"
    yield moves.Move("whole batches only", lambda draft: draft.setup.append(hook))


@pytest.mark.parametrize("before", [(), (moves.slices,)], ids=["as written", "sliced"])
def test_a_short_last_batch_is_checked_however_far_off(tune, before):
    long = "loader = DataLoader(TensorDataset(images.repeat(201, 1, 1, 1), labels.repeat(201)), 8, shuffle=True)"
    report = tune(LOOP, *before, fails_on_short_batches, moves.fused, extra=long)
    status, why = statuses(report)["whole batches only"]
    assert status == "failed" and "size 16" in why and len(report.moves) == 1 + len(before)


def test_a_loop_that_never_reaches_its_short_batch_need_not_cope_with_it(tune):
    cell = LOOP.replace("in loader", "in itertools.islice(loader, 12)").replace("model(x)", "model(x).view(8, 4)")
    report = tune(cell, fails_on_short_batches, extra="import itertools")
    assert report.moves == ("whole batches only",)


def test_a_stream_of_unknown_length(tune):
    stream = """
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self): return zip(images, labels)
    loader = DataLoader(Stream(), 8)
    """
    assert tune(LOOP, moves.fused, extra=stream).moves == ("fused optimizer",)


SLICING = "for start in range(0, 100, 8):\n    x, y = images[start:][:8].to(device), labels[start:][:8].to(device)\n"
ODD = "model = nn.Sequential(nn.Flatten(), nn.Linear(108, 40001)).to(device)\n"


@pytest.mark.parametrize(
    ("cell", "extra", "name", "arguments"),
    [
        (LOOP, "", "compile", "dynamic=False)"),
        (LOOP, "", "compile, with the loss", "@torch.compile(dynamic=False)"),
        (LOOP, "loader = DataLoader(loader.dataset, 8, drop_last=True)", "compile", ""),
        (SLICING + textwrap.indent(STEP, "    "), "", "compile", "dynamic=False)"),
        (
            STEP,
            ODD + "optimizer = torch.optim.SGD(model.parameters())",
            "compile, with padded products",
            'pad": True})',
        ),
    ],
    ids=["a short batch", "with the loss", "whole batches", "slices", "an odd size"],
)
def test_what_is_asked_of_the_compiler(tune, monkeypatch, cell, extra, name, arguments):
    def one(context):
        yield from (dataclasses.replace(move, compile_cost=0) for move in moves.compiling(context) if move.name == name)

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: real(*args, **kwargs | {"backend": "eager"}))
    report = tune(cell, one, extra=extra)
    assert report.moves == (name,) and arguments in report.setup_code, report
    assert ("dynamic" in report.setup_code) == ("dynamic" in arguments)


SLOW = """
class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 100
    def __getitem__(self, i):
        time.sleep(0.002)
        return images[i] + {noise} * torch.randn(3, 6, 6), labels[i]
loader = DataLoader(Slow(), 8, shuffle=True)
"""
SHORT_LOOP = "for x, y in loader:\n    x, y = x.to(device), y.to(device)\n" + textwrap.indent(STEP, "    ")


@pytest.mark.parametrize("noise", [0, 1], ids=["plain", "augmented"])
@pytest.mark.parametrize("built_here", [False, True])
def test_a_slow_dataset_gets_its_workers(tune, notebook, noise, built_here):
    cell = "loader = DataLoader(\n    Slow(),\n    8,\n    shuffle=True,\n)\n" * built_here + SHORT_LOOP
    report = tune(cell, moves.workers, extra=SLOW.format(noise=noise))
    assert report.moves == ("loader workers",) and not multiprocessing.active_children(), report
    assert not built_here or re.search(
        r"keep_workers\(DataLoader\(\n.*\n.*\n    shuffle=True,\n    num_workers=\d,\n\)\)", report.step_code
    )
    notebook.run(f"{report.setup_code}\n{report.code}")
    assert notebook["loader"].num_workers >= 2 and len(notebook["loader"]) == 13


@pytest.mark.parametrize(
    ("sample", "after_step", "why"),
    [
        ("images[i] * min(1, step / 30)", "step += 1", "`step` changes within a pass"),
        ("images[i] * gains[i % 4]", "gains *= 0.9", "`gains` changes within a pass"),
        ("torch.tensor(archive['x'][i])", "pass", "changes `archive"),
    ],
    ids=["a global", "a table", "an open archive"],
)
def test_no_workers_for_a_data_set_that_changes_within_a_pass(tune, sample, after_step, why):
    extra = "import numpy as np\nnp.savez('a', x=images); step, gains, archive = 0, torch.ones(4), np.load('a.npz')"
    extra += SLOW.format(noise=0).replace("images[i] +", f"{sample} +")
    status, reason = statuses(tune(f"{SHORT_LOOP}    {after_step}", moves.workers, extra=extra))["loader workers"]
    assert status == "skipped" and why in reason


@pytest.mark.parametrize(
    ("loader", "is_sliced"),
    [
        ("DataLoader(Subset(TensorDataset(images, labels), range(81)), 8)", True),
        ("DataLoader(Subset(TensorDataset(images, labels), torch.arange(81)), 8)", False),
        ("DataLoader(TensorDataset(images, labels), 8, sampler=SubsetRandomSampler(torch.arange(81)))", False),
    ],
    ids=["numbers", "a subset's tensor", "a sampler's tensor"],
)
def test_indices_that_are_tensors_are_not_sliced_by(notebook, loader, is_sliced):
    notebook.run(f"device = 'cpu'{SETUP}from torch.utils.data import Subset, SubsetRandomSampler\nloader = {loader}")
    assert loaders.has_int_indices(notebook["loader"]) == is_sliced


def test_a_tensor_that_the_step_reads_stays_a_global_beside_a_list_of_losses(tune):
    cell = SHORT_LOOP.replace("model(x)", "model(x) - center") + "    kept.append(loss.item())\n"
    report = tune(cell, moves.metrics, moves.graph, extra="kept, center = [], torch.zeros(4, device=device)")
    assert "finally:" in report.code and "train_step(x, y)" in report.code


def test_a_list_that_a_helper_reads_keeps_its_numbers(tune):
    cell = f"{SHORT_LOOP}    shown.append(loss.item())\n    kept.append(loss.item())\n    if len(labels) < 0: plot()\n"
    report = tune(cell, moves.metrics, extra="shown, kept = [], []\ndef plot(): print(shown)")
    assert "shown.append(loss.item())" in report.code and "kept.append(loss.detach())" in report.code


def test_more_workers_are_not_rejected_for_their_other_random_numbers(tune):
    extra = SLOW.format(noise=1) + "\nloader = DataLoader(Slow(), 8, shuffle=True, num_workers=1)"
    assert tune(SHORT_LOOP, moves.workers, extra=extra).moves == ("loader workers",)


def test_sliced_batches_follow_a_size_that_the_cell_sets(tune, notebook):
    head = "loader = DataLoader(TensorDataset(images, labels), 10)\nsgd = torch.optim.SGD(model.parameters(), 0.1)\n"
    report = tune(head + SHORT_LOOP.replace("optimizer", "sgd"), moves.slices)
    notebook.run(report.code.replace("labels), 10)", "labels), 20)"))
    assert report.moves == ("sliced batches",) and len(notebook["loader"]) == 5


@pytest.mark.parametrize(("variable", "names"), [("", ["4 threads"]), ("1", [])])
def test_no_more_threads_are_tried_than_omp_num_threads_allows(monkeypatch, variable, names):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    context = types.SimpleNamespace(device=torch.device("cpu"), cores=4, step_s=1.0)
    assert [move.name for move in moves.threads(context)] == names


def test_workers_that_could_not_import_the_dataset_are_not_tried(tune, monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")
    status, why = statuses(tune(SHORT_LOOP, moves.workers, extra=SLOW.format(noise=0)))["loader workers"]
    assert status == "skipped" and "could not import `Slow`" in why


@pytest.mark.full
@pytest.mark.parametrize("earlier", [False, True])
def test_a_lightning_fit_is_not_wrapped(tune, graph_device, earlier):
    extra = """
        import lightning as L
        class Lit(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = model
            def training_step(self, batch):
                return F.cross_entropy(self.net(batch[0]), batch[1])
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)
        lit = Lit()
    """
    trainer = "trainer = L.Trainer(max_epochs=2, accelerator=device, devices=1)\n"
    report = tune(
        trainer * (not earlier) + "trainer.fit(lit, loader)\n",
        moves.autocast,
        moves.channels_last,
        moves.graph,
        extra=textwrap.dedent(extra) + trainer * earlier,
    )
    assert report.moves == ("bfloat16 autocast", "channels_last"), report
    assert "nbperf.autocast(lit" in report.setup_code and report.step_code.endswith(
        "\ntrainer.fit(lit, loader)\n"[earlier:]
    )


@pytest.mark.full
@pytest.mark.parametrize("earlier", [False, True])
def test_hugging_face_is_tuned_by_its_own_switches(tune, notebook, earlier):
    extra = """
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=32)).to(device)
        rows = [{"input_ids": each, "labels": each} for each in torch.randint(32, (96, 8))]
    """
    trainer = (
        'args = TrainingArguments("out", num_train_epochs=1, optim="adamw_torch", use_cpu=device == "cpu", '
        "report_to=[])\n"
        "trainer = Trainer(model, args, train_dataset=rows)\n"
    )
    report = tune(
        trainer * (not earlier) + "trainer.train()\n",
        moves.autocast,
        moves.fused,
        extra=textwrap.dedent(extra) + trainer * earlier,
    )
    assert report.moves == ("bfloat16 autocast", "fused optimizer"), report
    assert 'optim="adamw_torch_fused"' in report.code and "bf16=True" in report.code
    notebook.run(trainer * (not earlier) + "trainer.train()")
    assert notebook["trainer"].state.global_step == 12 and notebook["trainer"].accelerator.mixed_precision == "no"


def test_a_function_is_tuned_from_outside(tune, graph_device):
    tune(STEP, moves.autocast, moves.fused, moves.graph)  # Sets the moves and the clock.
    net, batch = torch.nn.Linear(4, 4).to(graph_device), torch.ones(2, 4).to(graph_device)
    adam = torch.optim.Adam(net.parameters())

    def step(x):
        adam.zero_grad()
        net(x).square().mean().backward()
        adam.step()

    report = nbperf.tune(step, batch)
    assert (
        len(report.moves) == 3
        and "nbperf.fuse(adam)" in report.code
        and "step(batch)" in report.code
        and not adam.state
    ), report
    exec(report.code, {"step": step, "batch": batch, "adam": adam, "net": net})
    assert adam.param_groups[0]["fused"] and len(adam.state) == 2


def test_with_a_real_clock_the_cell_changes_only_for_a_confirmed_gain(notebook, monkeypatch):
    notebook.run("device = 'cpu'" + SETUP + SLOW.format(noise=0))
    monkeypatch.setattr(moves, "MOVES", (moves.workers,))
    monkeypatch.setattr(run, "_MOST_WHOLE_RUNS", 1)
    monkeypatch.setattr(rounds, "_MOST_ROUNDS", 5)
    report = notebook.magic("tune --budget 3600", SHORT_LOOP)
    trial, *later = report.trials
    # Only the run of the whole cell may add one, by taking back what was kept.
    assert [(trial.status, each.status, "whole cell" in each.reason) for each in later] in (
        [],
        [("kept", "rejected", True)],
    )
    assert trial.status in ("kept", "no gain", "unclear") and min(map(len, trial.samples)) >= 3, report
    assert (report.code != SHORT_LOOP) is (report.speedup_interval[0] > 1)


def test_where_there_is_nothing_to_tune_the_cell_comes_back_as_it_is(notebook):
    report = notebook.magic("tune", "total = torch.ones(3).sum()  # no model")
    assert (report.setup_code, report.code, report.speedup) == ("", "total = torch.ones(3).sum()  # no model\n", 1.0)
    assert "positive number" in notebook.refusal("tune --budget 0", "pass") and "total" not in notebook
    assert isinstance(notebook.attempt("%%tune\n1 / 0").error_in_exec, ZeroDivisionError)
