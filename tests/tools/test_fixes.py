"""The code that findings print is run, and has to give the result that the cell gave without it."""

import re
import textwrap

import pytest
import torch
from support import MLP, QUICK_BENCH, STEP, codes, finding, flat, loop

pytestmark = pytest.mark.usefixtures("kept_flags")

ATTENTION = """
class Attend(nn.Linear):
    def forward(self, x):
        query = key = value = super().forward(x)
        {}
hidden, bias = torch.ones(256, 256).triu(1).bool(), torch.randn(256, 256)
kept, model, x = ~hidden, Attend(64, 64), torch.randn(4, 8, 256, 64)
"""


@pytest.mark.parametrize(
    "weights",
    [
        "(query @ key.mT).softmax(-1)",
        "(query @ key.mT / 8).masked_fill(hidden, -torch.inf).softmax(-1)",
        "(query @ key.mT * 0.05).masked_fill_(hidden, -1e9).softmax(-1)",
        "torch.where(kept, query @ key.mT / torch.tensor(64.0).sqrt(), -torch.inf).softmax(-1)",
        "(query @ key.mT / 4 + bias).softmax(-1)",
        "F.dropout((query @ key.mT / 8).masked_fill(hidden, -torch.inf).softmax(-1), 0.25, self.training)",
    ],
)
def test_the_fused_attention_is_the_same_attention(notebook, weights):
    def output(code):
        notebook.run("torch.manual_seed(0)" + ATTENTION.format(f"return {code}"))
        return notebook.run("model(x)")

    expected = output(f"{weights} @ value")
    fix = finding(notebook.magic("tc_check --gpu A100", "model(x).sum().backward()"), "slow-attention").fix
    torch.testing.assert_close(output(fix.splitlines()[-1]), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "weights", ["(query @ key.mT).tanh().softmax(-1)", "(query @ key.mT).masked_fill(hidden, 0).softmax(-1)"]
)
def test_attention_that_the_fused_call_would_change_gets_no_code(notebook, weights):
    notebook.run(ATTENTION.format(f"return {weights} @ value"))
    fix = finding(notebook.magic("tc_check --gpu A100", "model(x).sum().backward()"), "slow-attention").fix
    assert all(line.startswith("#") for line in fix.splitlines())


def test_multi_head_attention_keeps_its_mask(notebook):
    notebook.run("attention, x = nn.MultiheadAttention(64, 2), torch.randn(256, 8, 64)\nmask = x[:, :, 0].T > 1")
    cell = "attention(x, x, x, key_padding_mask=mask)[0]"
    fix = finding(notebook.magic("tc_check --gpu A100", cell), "slow-attention").fix
    torch.testing.assert_close(
        notebook.run(fix.replace("...", "x, x, x, key_padding_mask=mask") + "[0]"), notebook.run(cell)
    )


WIDE = "torch.manual_seed(0)\nmodel, x = nn.Linear(1024, 1024), torch.randn(2048, 1025)[:, :1024].clone()\n"


@pytest.mark.filterwarnings("ignore:.*(CUDA is not available|deprecated)")
@pytest.mark.parametrize(
    ("card", "before", "code"),
    [
        ("A100", "", "tf32-off"),
        ("A100", "", "no-autocast"),
        ("T4", "", "no-autocast"),
        ("A100", "torch.set_float32_matmul_precision('high'); x = torch.randn(2048, 1025)[:, 1:]", "misaligned"),
    ],
)
def test_a_fix_of_precision_or_alignment_trains_the_same(notebook, card, before, code):
    forward, update = "loss = model(x).square().mean()\n", "loss.backward()\noptimizer.step()\n"
    start = f"{WIDE}{before}\noptimizer = torch.optim.SGD(model.parameters(), 1.0)\n"
    notebook.run(start)
    fix = finding(notebook.magic(f"tc_check --gpu {card}", forward + update), code).fix
    expected = notebook["model"].weight.detach()
    fixed = (
        re.sub(r"\.\.\..*", forward.strip(), fix) + "\n" + forward * ("..." not in fix) + update * ("scaler" not in fix)
    )
    notebook.run(start + fixed)
    torch.testing.assert_close(notebook["model"].weight, expected, atol=1e-4, rtol=1e-2)
    assert code not in codes(notebook.magic(f"tc_check --gpu {card}", fixed))


def test_evaluation_is_no_part_of_a_step_and_a_teacher_is(notebook):
    def flops(extra):
        report = notebook.magic("tc_check --gpu A100", loop(9, STEP + extra))
        return sum(op.flops for op in report.ops), "evaluation" in flat(report)

    notebook.run(MLP + "import copy\nteacher, held = copy.deepcopy(model).eval(), torch.randn(640, 16)")
    plain, _ = flops("")
    assert flops("if i % 4 == 0:\n    with torch.no_grad(): model(held)") == (plain, True)
    assert flops("model.eval(); model(held); model.train()") == (plain, True)
    taught = notebook.magic("tc_check --gpu A100", loop(9, "with torch.no_grad(): teacher(x)" + STEP))
    assert sum(op.flops for op in taught.ops) > plain


DATA = """
import numpy as np
from torch.utils.data import DataLoader, Subset, TensorDataset
torch.manual_seed(0)
model, rng = nn.Linear(4, 1), np.random.default_rng(0)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
class Slow(torch.utils.data.Dataset):
    scale = 1.0
    def __len__(self): return 16
    def __getitem__(self, i):
        time.sleep({pause})
        return [torch.full((4,), {value})]
data = Slow()
"""
EPOCHS = "seen = []\nfor epoch in range(3):\n    {change}\n    for batch in loader:\n"
BODY = "        seen.append(batch[0].tolist()); optimizer.zero_grad(); model(batch[0]).sum().backward(); optimizer.step()\n"


@pytest.mark.parametrize(
    ("value", "change", "workers", "words", "absent"),
    [
        ("self.scale * i", "pass", 0, "persistent_workers=True", "#"),
        ("self.scale * i", "data.scale = 1.0 + epoch", 0, "num_workers", "persistent"),
        ("self.scale * i", "pass", 2, "persistent_workers=True", "#"),
        ("self.scale * i", "data.scale = 1.0 + epoch", 2, "# Use fewer", "persistent"),
        ("rng.normal()", "pass", 0, "# Keep no state", "num_workers"),
    ],
)
def test_advice_on_workers_keeps_the_data(notebook, value, change, workers, words, absent):
    start, cell = DATA.format(pause=0 if workers else 0.004, value=value), EPOCHS.format(change=change) + BODY
    notebook.run(f"{start}loader = DataLoader(data, 2, num_workers={workers})")
    fix = finding(notebook.magic("profile_fit", cell), "worker-restarts" if workers else "data-bound").fix
    expected = notebook["seen"]
    assert words in fix and absent not in fix
    if not fix.startswith("#"):
        notebook.run(f"{start}loader = {fix.replace('...', 'data, 2' + ', num_workers=2' * bool(workers))}\n{cell}")
        assert notebook["seen"] == expected


@pytest.mark.parametrize("look", ["", "next(iter(loader)); data.scale = 2.0"], ids=["at once", "after a look"])
def test_no_workers_are_advised_for_a_data_set_that_changes_within_a_pass(notebook, look):
    notebook.run(DATA.format(pause=0.004, value="self.scale * i") + "loader = DataLoader(data, 2)")
    cell = f"{look}\n{EPOCHS.format(change='pass')}{BODY}        data.scale *= 0.9"
    report = notebook.magic("profile_fit", cell)
    assert "num_workers" not in finding(report, "data-bound").fix and "changes within a pass" in flat(report)


@pytest.mark.parametrize(("after", "is_safe"), [(5, False), (7, True)])
def test_a_change_late_in_a_pass_is_told_from_one_after_its_last_batch(notebook, after, is_safe):
    notebook.run(DATA.format(pause=0.004, value="self.scale * i") + "loader = DataLoader(Subset(data, range(14)), 2)")
    cell = f"{EPOCHS.format(change='pass')}{BODY}        if len(seen) % 7 == {after % 7}: data.scale *= 0.9"
    assert ("num_workers" in finding(notebook.magic("profile_fit", cell), "data-bound").fix) is is_safe


@pytest.mark.parametrize("data", ["rows", "Subset(rows, range(0, 30_000, 2))"])
def test_sliced_batches_are_the_loaders_own(notebook, data):
    start = (
        DATA.format(pause=0, value=0)
        + f"rows = TensorDataset(torch.rand(30_000, 4))\nloader = DataLoader({data}, 999, drop_last=True)\n"
    )
    notebook.run(start)
    cell = EPOCHS.format(change="pass") + BODY.replace(".tolist()", ".sum().item()")
    fix, expected = finding(notebook.magic("profile_fit", cell), "data-bound").fix, notebook["seen"]
    notebook.run(start + cell.replace("    for batch in loader:", textwrap.indent(fix, "    ")))
    assert notebook["seen"] == expected


@pytest.mark.parametrize(
    ("before", "step", "code", "apply"),
    [
        ("", STEP + "model.eval(); kept = model(x); model.train()", "eval-with-grad", lambda fix, cell: cell.replace("model.eval(); kept = model(x); model.train()", fix.replace("...", "    model.eval(); kept = model(x); model.train()"))),
        ("torch.autograd.set_detect_anomaly(True)", STEP, "anomaly-mode", lambda fix, cell: f"{fix}\n{cell}"),
        ("model.spare = nn.Parameter(torch.ones(10**7)); model.spare.grad = torch.ones(10**7); optimizer = torch.optim.AdamW(model.parameters())", STEP.replace("optimizer.zero_grad()", "model[0].zero_grad()"), "unfused-optimizer", lambda fix, cell: f"optimizer = {fix.replace('...', 'model.parameters()')}\n{cell}"),
    ],
    ids=["no_grad", "anomaly mode", "fused"],
)  # fmt: skip
def test_a_fix_of_the_loop_trains_the_same_and_ends_its_finding(notebook, before, step, code, apply):
    start, cell = f"torch.manual_seed(0){MLP}{before}\npass", loop(6, step)
    notebook.run(start)
    fix, expected = finding(notebook.magic("profile_fit", cell), code).fix, notebook["model"][4].weight.detach()
    notebook.run(start)
    assert code not in codes(notebook.magic("profile_fit", apply(fix, cell)))
    torch.testing.assert_close(notebook["model"][4].weight, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.full
@pytest.mark.parametrize("clips", [False, True])
def test_lightning_is_told_to_fuse_only_where_it_can(notebook, clips):
    notebook.run(f"""
        import lightning as L
        class Lit(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.table = nn.Linear(4000, 2000)
            def training_step(self, batch):
                return self.table.weight[0, :9].square().sum()
            def configure_optimizers(self):
                return eval(build)
        def fit():
            options = dict(precision="bf16-mixed", gradient_clip_val={1.0 if clips else None}, enable_checkpointing=False)
            L.Trainer(max_steps=6, accelerator="cpu", logger=False, **options).fit(Lit(), torch.utils.data.DataLoader(range(9)))
        build = "torch.optim.AdamW(self.parameters(), amsgrad=True)"
    """)
    fixes = [each.fix for each in notebook.magic("profile_fit", "fit()").findings if each.code == "unfused-optimizer"]
    assert len(fixes) == (not clips)
    for fix in fixes:
        notebook.run(f"build = {fix.replace('...', 'self.parameters()')!r}\nfit()")


BREAKS = {
    "a branch": ("if out.sum() > 0: y = out + 1\nelse: y = out - 1", "condition, a, b = out.sum() > 0, out + 1, out - 1\n{fix}"),
    "a value": ("y = out * out.sum().item()", ""),
    "a selection": ("y = out * out[out > 0].sum()", ""),
    "a print": ("print('step')\ny = out + 1", "{fix}\ny = out + 1"),
}  # fmt: skip


@pytest.mark.parametrize("name", BREAKS)
def test_a_fix_of_a_graph_break_computes_the_same_in_one_graph(notebook, name):
    def build(body):
        forward = textwrap.indent(f"out = F.linear(x, self.weight)\n{body}\nreturn y", " " * 8)
        notebook.run(f"class Net(nn.Linear):\n    def forward(self, x):\n{forward}")
        return notebook.run("torch.manual_seed(0); model, x = Net(4, 4), torch.ones(4); model(x)")

    body, mended = BREAKS[name]
    expected = build(body)
    fix = finding(notebook.magic(QUICK_BENCH, "model(x);"), "graph-break").fix
    with torch._dynamo.config.patch(capture_scalar_outputs=False, capture_dynamic_output_shape_ops=False):
        notebook.run("pass" if mended else fix)
        assert build(mended.format(fix=fix) if mended else body).equal(expected)
        report = notebook.magic(QUICK_BENCH, "model(x);")
    assert "graph-break" not in codes(report) and report.variants["default"].status == "ok"
