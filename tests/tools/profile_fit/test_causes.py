"""Each cause is named by its own line, and the fix that is printed gives the same result."""

import signal
import sys
import textwrap
import time

import pytest
import torch
from support import MLP, STEP, codes, finding, flat, loop

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="lines are sampled on Linux")
DATA = """
import numpy as np, pandas as pd
from torch.utils.data import DataLoader
table = pd.DataFrame({{"a": np.arange(256.0), "b": np.ones(256), "name": "x"}})
np.save("all.npy", np.arange(500_000.0))
class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.table, self.numbers, self.path = table, table[["a", "b"]], "all.npy"
        {once}
    def __len__(self): return 256
    def __getitem__(self, i):
        {line}
        return torch.full((16,), float(np.sum(value)))
loader, seen = DataLoader(Rows(), 16, num_workers={workers}), []
"""
EPOCHS = "for epoch in range({}):\n    for batch in loader:\n        seen.append(batch.sum().item()); model(batch).sum().backward(); optimizer.step()"


@pytest.mark.parametrize(
    ("line", "workers"),
    [
        ("value = self.table.iloc[i][['a', 'b']].to_list()", 0),
        ("value = self.table.iloc[i][['a', 'b']].to_list()", 1),
        ("value = self.table.iloc[i, 0:2].values", 0),
        ("value = np.load(self.path)[i]", 0),
    ],
)
def test_the_line_in_a_data_set_is_named_and_rewritten(notebook, line, workers):
    pytest.importorskip("pandas")
    notebook.run(MLP + DATA.format(once="", line=line, workers=f"{workers}, persistent_workers={bool(workers)}"))
    (found,) = notebook.magic("profile_fit", EPOCHS.format(6)).findings
    assert found.code == "data-bound" and found.where.text == line and "workers" not in found.fix
    expected, (once, new) = notebook["seen"], found.fix.splitlines()
    notebook.run(DATA.format(once=once, line=new, workers=0) + EPOCHS.format(6))
    assert notebook["seen"] == expected


@pytest.mark.parametrize(
    ("start", "line"),
    [
        ("torch.ones(200, 20_000)", "self.all = torch.cat([self.all, row[None]], dim=0)"),
        ("np.ones(4_000_000)", "self.all = np.append(self.all, row.numpy())"),
    ],
)
def test_a_concatenation_that_grows_is_one_finding(notebook, start, line):
    def build(body):
        return f"{MLP}import numpy as np\nclass Log:\n    def note(self, row):\n        {body}\nself = Log(); self.all = {start}\n"

    cell = loop(60, STEP + "self.note(torch.full((20_000,), float(i)))")
    notebook.run(build(line))
    (found,) = notebook.magic("profile_fit", cell).findings
    expected, (before, each, after) = notebook["self"].all, found.fix.splitlines()
    assert found.code == "slow-line" and found.where.text == line
    notebook.run(f"{build(each)}{before}\n{cell}\n{after}")
    assert (notebook["self"].all == expected).all()


def test_an_unknown_call_gets_what_was_measured_and_no_advice(notebook):
    notebook.run(MLP + "def tidy():\n    quick = 1\n    time.sleep(0.02)\ndef helper(): tidy()")
    report = notebook.magic("profile_fit", loop(20, STEP + "helper()"))
    (found,) = report.findings
    assert found.where.text == "time.sleep(0.02)" and "`helper()`" in found.message and not found.fix
    assert flat(report).partition("Next: ")[2].startswith("look at")


def test_a_collection_in_every_step(notebook):
    notebook.run(MLP + "import gc; junk = [[] for _ in range(300_000)]")
    found = finding(notebook.magic("profile_fit", loop(50, STEP + "gc.collect()")), "slow-line")
    assert "garbage" in found.message and found.fix.startswith("pass")


@pytest.mark.slow
@pytest.mark.parametrize("stopping_s", [0, 0.3])
def test_a_new_iterator_for_every_batch(notebook, monkeypatch, stopping_s):
    kind = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
    monkeypatch.setattr(kind, "__del__", lambda self: (time.sleep(stopping_s), self._shutdown_workers()))
    notebook.run(MLP + "loader = torch.utils.data.DataLoader(torch.randn(24, 16), 8, shuffle=True, num_workers=1)")
    (found,) = notebook.magic("profile_fit", loop(10, "x = next(iter(loader))" + STEP)).findings
    *once, line = found.fix.splitlines()
    notebook.run("\n".join(once) + "\n" + loop(10, line + STEP))
    assert found.code == "data-bound" and line == "x = next(batches)"


def test_the_users_own_alarm_rings_on_time_and_no_signal_stays_taken(notebook):
    notebook.run(MLP + "import signal; rung = []")
    cell = "old = signal.signal(signal.SIGVTALRM, lambda *_: rung.append(1))\nbegan = time.perf_counter(); time.sleep(0.1)\n"
    notebook.magic(
        "profile_fit", cell + "slept = time.perf_counter() - began\nsignal.signal(signal.SIGVTALRM, old)" + STEP
    )
    assert notebook["slept"] >= 0.1 and not notebook["rung"] and signal.getsignal(signal.SIGURG) == signal.SIG_DFL


WIDE = "torch.manual_seed(0)\nmodel = nn.Sequential(nn.Sequential(*(nn.Linear(512, 512) for _ in range(3))), nn.Linear(512, 4))\nx, y = torch.randn(256, 512), torch.randint(4, (256,))\n"


@pytest.mark.parametrize(
    ("more", "due"), [("", True), ("for w in model[0].parameters(): w.data -= 0.01 * w.grad", False)]
)
def test_gradients_that_no_optimizer_uses(notebook, more, due):
    start, cell = WIDE + "optimizer = torch.optim.SGD(model[1].parameters(), 0.1)\n", loop(14, STEP + more)
    notebook.run(start)
    report = notebook.magic("profile_fit", cell)
    assert ("unused-gradients" in codes(report)) is due
    if due:
        expected, fix = notebook["model"][1].weight, finding(report, "unused-gradients").fix
        notebook.run(start + fix)
        assert fix == "model[0].requires_grad_(False)" and not notebook.magic("profile_fit", cell).findings
        torch.testing.assert_close(notebook["model"][1].weight, expected)


@pytest.mark.parametrize("kind", ["SGD", "Adam"])
def test_a_dense_gradient_of_a_large_table(notebook, kind):
    start = f"torch.manual_seed(0)\nmodel = nn.Sequential(nn.Embedding(400_000, 32), nn.Linear(32, 4))\nx, y = torch.arange(8), torch.arange(8) % 4\noptimizer = torch.optim.{kind}(model.parameters(), 0.01)\n"
    notebook.run(start)
    (found,) = notebook.magic("profile_fit", loop(14)).findings
    expected, more = (
        notebook["model"][0].weight,
        "table_optimizer.step(); table_optimizer.zero_grad()" * (kind == "Adam"),
    )
    notebook.run(start + found.fix.replace("...", "0.01") + "\n" + loop(14, STEP + more))
    assert found.code == "dense-embedding"
    torch.testing.assert_close(notebook["model"][0].weight, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.full
def test_generation_without_a_cache(notebook):
    notebook.run("""
        from transformers import GPT2Config, GPT2LMHeadModel
        model = GPT2LMHeadModel(GPT2Config(vocab_size=99, n_embd=64, n_layer=2, n_head=2)).eval()
        ids = torch.randint(99, (2, 40))
    """)
    report = notebook.magic("profile_fit", "out = model.generate(ids, max_new_tokens=60, use_cache=False)")
    expected, fix = notebook["out"], finding(report, "no-cache").fix
    cached = notebook.magic("profile_fit", fix)
    assert "no-cache" not in codes(cached) and notebook["out"].equal(expected) and "Prefill" in flat(cached)
    assert cached.tokens_per_s["decoding"] == pytest.approx(2 / cached.step_s, rel=0.3)


def test_a_hand_written_generation_and_a_classifier_on_tokens(notebook):
    notebook.run("model, ids = nn.Sequential(nn.Embedding(9, 9)).eval(), torch.zeros(1, 3, dtype=torch.long)\nmodel.register_forward_hook(lambda *_: time.sleep(0.003))")  # fmt: skip
    growing = "with torch.no_grad(): ids = torch.cat([ids, model(ids[:, -20:])[:, -1:].argmax(-1)], 1)"
    assert "20 tokens" in finding(notebook.magic("profile_fit", loop(30, growing)), "no-cache").message
    report = notebook.magic("profile_fit", loop(30, "with torch.no_grad(): model(ids)"))
    assert not report.findings and not report.tokens_per_s


def test_evaluation_that_takes_most_of_the_run_leads(notebook):
    notebook.run(MLP + "model.register_forward_hook(lambda m, *_: time.sleep(0.02 * (not m.training)))")
    report = notebook.magic("profile_fit", loop(20, STEP + "with torch.no_grad(): model.eval()(x)\nmodel.train()"))
    assert report.headline.startswith("Most time is in evaluation") and codes(report) == ["slow-evaluation"]


@pytest.mark.parametrize(
    ("before", "line", "name", "fix"),
    [
        ("running = 0", "running += loss", "running", "running += loss.item()"),
        ("running = 0", "running = running + 2 * loss", "running", "running = running + (2 * loss).item()"),
        ("losses = []", "losses.append(loss)", "losses", "losses.append(loss.item())"),
        ("class Log:\n    def note(self, out): \n        self.outs.append(out)\nlog = Log(); log.outs = []", "log.note(model(x))", "log.outs", "self.outs.append(out.detach())"),
        ("kept = {}", "kept[i] = bytearray(b'x' * 10**6)", "kept", ""),
    ],
)  # fmt: skip
@pytest.mark.parametrize("inside", [False, True], ids=["cell", "function"])
def test_what_grows_is_named_with_the_line_that_feeds_it(notebook, before, line, name, fix, inside):
    cell = f"{before}\n" + loop(90, f"{STEP}{line}\ntime.sleep(0.002)")
    notebook.run(MLP + f"def train():\n{textwrap.indent(cell, '    ')}" * inside)
    found = finding(notebook.magic("profile_fit", "train()" if inside else cell), "memory-growth")
    assert found.message.startswith(f"`{name}`") and found.fix == fix and found.where.text in cell


def test_a_cache_that_fills_and_then_stays_is_no_leak(notebook):
    notebook.run(MLP + "kept = {}")
    cell = loop(400, STEP + "kept[i % 40] = kept.get(i % 40) or bytearray(b'x' * 10**6); time.sleep(0.003)")
    assert "memory-growth" not in codes(notebook.magic("profile_fit", cell))


def test_a_loss_that_is_summed_for_one_backward_pass_is_no_leak(notebook):
    notebook.run(MLP)
    body = "total = 0\nfor _ in range(1 + i % 30): total = total + model(x).sum()\ntotal.backward(); optimizer.step()"
    assert "memory-growth" not in codes(notebook.magic("profile_fit", loop(60, body)))


@pytest.mark.full
def test_a_slow_progress_bar_is_named_with_its_switch(notebook):
    notebook.run(f"""{MLP}
import functools, lightning as L, tqdm, types
class Module(L.LightningModule):
    def __init__(self): super().__init__(); self.net = model
    def training_step(self, batch): return self.net(x).sum()
    def configure_optimizers(self): return optimizer
screen = types.SimpleNamespace(write=len, flush=functools.partial(time.sleep, 0.02))
class Bar(L.pytorch.callbacks.TQDMProgressBar):
    def init_train_tqdm(self): return tqdm.tqdm(file=screen)
trainer = L.Trainer(max_epochs=1, callbacks=[Bar()], accelerator="cpu", logger=False, enable_checkpointing=False)""")
    found = finding(notebook.magic("profile_fit", "trainer.fit(Module(), list(range(40)))"), "slow-framework")
    assert "progress bar" in found.message and found.fix == "Trainer(..., enable_progress_bar=False)"
