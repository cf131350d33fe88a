"""Loops that tempt a graph of the whole step into a wrong result."""

import contextlib
import sys
import textwrap
import time
import traceback
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nbperf._compat import cuda, graphs
from nbperf.observe.usercode import is_notebook_file
from nbperf.speedups.graphs.step_graph import StepGraph
from nbperf.tools.fast import chooser, graph_store, step_trials, steps
from nbperf.tools.fast.trials import Timing

GRAPH, BRANCHES = "step graph", "kernels side by side"
MOVE = "x, y = x.to(device), y.to(device)\n"
STEP = "opt.zero_grad()\nloss = F.mse_loss(model(x), y)\nloss.backward()\nopt.step()\n"
SLOPE = "out = model(x)\nslope, = torch.autograd.grad(out, x, torch.ones_like(out), create_graph=True)\n"
PENALTY = SLOPE + STEP.replace("model(x), y)", "out, y) + slope.square().mean()")
RAW = "w = torch.randn(16, 4, device=device, requires_grad=True)"
BY_HAND = "loss = (x @ w - y).square().mean()\nloss.backward()\nwith torch.no_grad():\n    w -= 0.05 * w.grad\n"
SCALER = "scaler = torch.amp.GradScaler(device)\ndef prepare(): scaler.unscale_(opt)"
SCALED = STEP.replace(
    "loss.backward()\nopt.step()",
    "scaler.scale(loss).backward()\nUNSCALE\nnn.utils.clip_grad_norm_(model.parameters(), 0.1)\nscaler.step(opt)\nscaler.update()",
)


def adding(term):
    return STEP.replace("model(x), y)", f"model(x), y) + {term}")


def after_backward(lines):
    return STEP.replace("opt.step()", f"{lines}\nopt.step()")


MAKER = "maker = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.1)).to(device); other = torch.optim.Adam(maker.parameters())\n"
#: The maker's output is used on both sides of the critic's update.
GAN = """label = torch.full((len(y), 4), 1.0, device=device)
model.zero_grad()
real = F.mse_loss(model(x), label)
real.backward()
fake = maker(torch.randn(len(y), 4, device=device))
label.fill_(0.0)
loss = F.mse_loss(model(fake.detach()), label)
loss.backward()
opt.step()
maker.zero_grad()
label.fill_(1.0)
fooled = F.mse_loss(model(fake), label)
fooled.backward()
other.step()
seen.extend([real.item(), fooled.item(), fake.sum().item(), maker[0].weight.sum().item()])
"""
#: More set-up, what each epoch begins with, and the step.
REPLAYED = {
    "nothing special": ("", "pass", STEP),
    "second derivatives at new points": ("", "pass", "x = torch.rand(len(y), 16, device=device, requires_grad=True)\n" + PENALTY + "seen.append(x.grad.sum().item())\n"),
    "a batch that needs its gradient": ("", "pass", "x = (x + 0).to(device).requires_grad_()\n" + PENALTY + "seen.append(x.grad.sum().item())\n"),
    "raw tensors": (RAW, "pass", BY_HAND + "    w.grad.zero_()\n"),
    "raw tensors with a decaying rate": (RAW, "rate = 0.05 / (1 + epoch // 3)", BY_HAND.replace("0.05", "rate") + "w.grad = None\n"),
    "clipping, with its norm kept": ("", "pass", after_backward("norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)") + "seen.append(norm.item())\n"),
    "a scaler that unscales": (SCALER, "pass", SCALED.replace("UNSCALE", "scaler.unscale_(opt)")),
    "leftover gradients of frozen layers": ("model(data.x.to(device)).sum().backward(); model.body.requires_grad_(False); opt = torch.optim.SGD(model.head.parameters(), 0.02)", "if epoch == 3: model.zero_grad()", after_backward("norm = nn.utils.clip_grad_norm_(model.parameters(), 100)") + "seen.append(norm.item())\n"),
    "gradients cleared while they are frozen": ("maker = nn.Linear(4, 16).to(device)", "pass", "for p in model.parameters(): p.requires_grad = True\n" + STEP.replace("opt.zero_grad()\n", "") + "for p in model.parameters(): p.requires_grad = False\nfooled = model(maker(y)).mean()\nopt.zero_grad()\nmaker.zero_grad()\nfooled.backward()\n"),
    "gradients dropped in mid-step": ("", "pass", "loss = F.mse_loss(model(x), y)\nopt.zero_grad()\nloss.backward()\nopt.step()\n"),
    "under a schedule": ("opt = torch.optim.Adam(model.parameters()); plan = torch.optim.lr_scheduler.OneCycleLR(opt, 0.01, 60)", "pass", "loss = F.mse_loss(model(x), y)\nopt.zero_grad()\nloss.backward()\nopt.step()\nplan.step()\n"),
    "accumulation": ("", "pass", STEP.replace("opt.zero_grad()", "if len(seen) % 2 == 0: opt.zero_grad()")),
    "kept gradients and losses": ("kept = []", "seen += [each.sum().item() for each in kept]", STEP + "kept.extend([model.head.weight.grad, loss])\n"),
    "a gradient under a name": ("", "pass", after_backward("grad = model.head.weight.grad") + "seen.append(grad is model.head.weight.grad)\n"),
    "a target network": ("target = copy.deepcopy(model).eval()", "pass", adding("0.1 * target(x).mean()") + "for old, new in zip(target.parameters(), model.parameters()):\n    old.data.copy_(0.1 * new.data + 0.9 * old.data)\n"),
    "a penalty summed in a loop": ("", "pass", "size = 0\nfor p in model.parameters():\n    size = size + p.square().sum()\n" + adding("1e-3 * size")),
    "an annealed weight": ("", "beta = 1 - epoch // 3 / 2", adding("beta * model(-x).square().mean()")),
    "a helper's global": ("def extra():\n    return gain * model.head.weight.abs().mean()", "globals().update(gain=1 + epoch // 3)", adding("extra()")),
    "a late print": ("def extra():\n    if late: print(1)\n    return 0", "globals().update(late=epoch == 5)", adding("extra()")),
    "dropout": ("Net.hidden = lambda self, h: F.dropout(h, 0.3)", "pass", STEP),
    "unfrozen later": ("model.body.requires_grad_(False)", "if epoch == 3: model.body.requires_grad_(True)", STEP),
    "a hook added later": ("", "if epoch == 4: model.head.weight.register_hook(lambda g: g * 3)", STEP),
    "evaluation between epochs": ("", "model.eval(); seen.append(model(data.x.to(device)).mean().item()); model.train()", STEP),
    "a tensor on the GPU that is changed outside": ("gain = torch.ones((), device=device)", "gain.mul_(0.8)", adding("gain * model(-x).mean()")),
    "the loss as a plain loop has it": ("", "pass", STEP + "seen.append([loss.requires_grad, loss.is_leaf])\n"),
    "a write through data before the backward pass": ("mix = torch.eye(4, device=device)", "pass", "opt.zero_grad()\nloss = F.mse_loss(model(x) @ mix, y)\nseen.append(loss.item())\nmix.data.lerp_(y[:4], 0.1)\nseen.append(0)\nloss.backward()\nopt.step()\n"),
    "a GAN": (MAKER, "pass", GAN),
    "a GAN under a schedule": (MAKER + "opt = torch.optim.SGD(model.parameters(), 0.02, 0.5, nesterov=True, foreach=True); plan = torch.optim.lr_scheduler.StepLR(opt, 9, 0.5)", "pass", GAN + "plan.step()\n"),
    "a GAN that clears all gradients in its middle": (MAKER, "pass", GAN.replace("maker.zero_grad()", "maker.zero_grad(); model.zero_grad()")),
    "a GAN that names a gradient in its middle": (MAKER, "pass", GAN.replace("opt.step()", "grad = model.head.weight.grad\nopt.step()") + "seen.append([grad is model.head.weight.grad, grad.sum().item()])\n"),
    "a GAN whose optimizer gets a hook": (MAKER + "def toggle(*_): model.train(len(seen) % 2 == 0)", "if epoch == 4: opt.register_step_post_hook(toggle)", GAN),
    "a GAN whose optimizer gets another step": (MAKER + "def toggle(): model.train(len(seen) % 2 == 0)", "if epoch == 4: opt.step = toggle", GAN),
    "two updates with an optimizer of the user's": ("class Own(torch.optim.SGD): pass\nopt = Own(model.parameters(), 0.02)", "pass", "goal = y * 2\n" + STEP + adding("(model(x) - goal).mean()")),
    "two updates, of which one has new shapes": ("", "pass", "extra = x[: 1 + len(seen) * 5 % 7].to(device).repeat(2 + len(seen) % 9, 1)\ngoal = y * 2\n" + STEP + adding("goal.mean() * (extra @ model.body[0].weight.T).mean()")),
    "a list of terms": ("", "pass", "terms = [model(x * k).square().mean() for k in (1, 2)]\n" + adding("sum(terms)") + "seen.append(terms.pop().item())\n"),
}  # fmt: skip
DECLINED = {
    "a helper that unscales": (SCALER, "pass", SCALED.replace("UNSCALE", "prepare()")),
    "a draw from Python": ("def noise():\n    return random.random()", "pass", adding("noise() * model(x).mean()")),
    "a counter": ("calls = []\ndef count():\n    calls.append(1)\n    return 1 / len(calls)", "pass", adding("count() * model(x).mean()")),
    "a value read in a helper": ("def scale(y):\n    return 2.0 if y.sum() > 0 else 1.0", "pass", adding("scale(y) * model(x).mean()")),
    "a batch changed in place": ("", "pass", "x.mul_(2)\n" + STEP + "seen.append(x.sum().item())\n"),
    "a view of the batch": ("", "pass", "part = x[:, :2].mul(1)[:1]; row = x[0]\n" + STEP + "seen.append(row.data_ptr() == x.data_ptr())\n"),
    "a graph that is used again": ("", "pass", "other = model(-x).mean()\n" + STEP.replace("opt.step()", "seen.append(other.item()); seen.append(torch.autograd.grad(other, model.head.bias)[0].sum().item())\nopt.step()")),
    "a number that changes in each step": ("", "pass", "weight = float(len(seen)) / 50\n" + adding("weight * model(-x).mean()")),
    "a hook on a gradient": ("model.head.bias.register_hook(lambda g: seen.append(1))", "pass", STEP),
    "an old gradient that is kept": ("model(data.x.to(device)).sum().backward()", "pass", "old = model.head.bias.grad.detach()\n" + STEP + "seen.append(old.sum().item())\n"),
    "a gradient that a name holds": ("", "if epoch == 0: model(data.x.to(device)).sum().backward(); held = model.head.bias.grad", after_backward("size = held.norm()").replace("zero_grad()", "zero_grad(set_to_none=False)") + "seen.append(size.item())\n"),
}  # fmt: skip


@pytest.fixture
def step_graphs():
    return True


@pytest.fixture
def replays(monkeypatch):
    found, replay = [], StepGraph.__call__
    monkeypatch.setattr(StepGraph, "__call__", lambda self, one: (found.append(1), replay(self, one))[1])
    return found


def written(twins, where, before, epoch, step):
    """The set-up and the cell. A function may not call `globals`, so it gets a helper for that."""
    before += "\ndef announce(**names):\n    globals().update(names)\n"
    loop = twins.loop(epoch.replace("globals().update", "announce"), MOVE + step)
    if where == "cell":
        return before, loop
    function = f"def train(model, seen{', w' * ('w.grad' in step)}):\n{textwrap.indent(loop, '    ')}"
    return before + function, f"train(model, seen{', w' * ('w.grad' in step)})"


@pytest.mark.parametrize("where", ["cell", "function"])
@pytest.mark.parametrize("name", REPLAYED)
def test_a_replayed_step_does_all_that_the_loop_does(twins, replays, name, where):
    result = twins(*written(twins, where, *REPLAYED[name]))
    assert GRAPH in result.names and len(replays) > 12


@pytest.fixture
def with_branches(twins, monkeypatch):
    monkeypatch.setattr(step_trials, "_branches_may_pay", lambda *args: True)


@pytest.mark.parametrize("name", REPLAYED)
def test_so_does_one_with_branches(twins, replays, with_branches, name):
    result = twins(*written(twins, "cell", *REPLAYED[name]))
    assert {GRAPH, BRANCHES} <= result.names and len(replays) > 12


UNBRANCHED = {
    "a copy that shares its memory": "def extra(y):\n    return copy.copy(y.sin()).mean()",
    "a subclass under an except": "class Own(nn.Parameter): pass\nown = Own(torch.ones(4, device=device))\ndef extra(y):\n    try:\n        return (y * own).mean()\n    except Exception:\n        return 0",
}


@pytest.mark.parametrize("name", UNBRANCHED)
def test_a_step_keeps_its_graph_where_branches_cannot_be(twins, replays, with_branches, name):
    result = twins(UNBRANCHED[name], twins.loop(step=MOVE + adding("extra(y)")))
    assert BRANCHES not in result.names and len(replays) > 30 and not result.reasons


def test_branches_that_have_not_gained_are_not_tried_again_or_counted(twins, with_branches, monkeypatch):
    @contextlib.contextmanager
    def counting(memory, device):
        yield
        memory.bytes += 10
        counts.append(memory.bytes)

    counts, gains = [], mock.Mock(return_value=False)
    monkeypatch.setattr(step_trials, "_branches_gain", gains)
    monkeypatch.setattr(graph_store.GraphMemory, "counting", counting)
    monkeypatch.setattr(chooser.Chooser, "_try_graph", lambda *args: None)
    result = twins(*written(twins, "cell", *REPLAYED["an annealed weight"]))
    assert BRANCHES not in result.names and gains.call_count == 1 and counts[:3] == [10, 20, 20]


def test_branches_end_with_their_graph(twins, with_branches):
    before, cell = written(twins, "cell", *REPLAYED["a late print"])
    declined = twins(before, cell).report.declined
    assert {each.name for each in declined if each.reason.startswith("from step")} == {GRAPH, BRANCHES}


@pytest.mark.parametrize(
    ("launch_s", "operators", "passes", "are_tried"),
    [(2e-4, 600, 1500, True), (2e-4, 100, 1500, False), (2e-4, 600, 200, False), (7e-4, 600, 1500, False)],
)
def test_branches_are_tried_for_many_waits_for_small_kernels(launch_s, operators, passes, are_tried):
    assert step_trials._branches_may_pay(Timing(1.2e-3, launch_s), operators, passes, cost_s=0.1) is are_tried


@pytest.mark.parametrize(("total_s", "launch_s", "gains"), [(6, 3, True), (9.5, 2, False), (8, 5, False)])
def test_branches_have_to_save_more_than_they_add_to_the_launch(total_s, launch_s, gains):
    assert step_trials._branches_gain(Timing(10, 2), Timing(total_s, launch_s)) is gains


def test_a_gan_is_replayed_around_its_update_and_counts_its_steps_as_ever(twins, replays):
    result = twins(MAKER, twins.loop("pass", MOVE + GAN))
    assert len(replays) > 30 and result.report.steps == 2 * 54 and not result.reasons


def test_an_update_between_two_parts_may_be_that_of_an_input(twins):
    start = "z = torch.zeros(len(y), 16).to(device).requires_grad_()\ninner = torch.optim.Adam([z], 0.1, fused=True)\n"
    inner = "goal = y * 2\nF.mse_loss(model(x + z), goal).backward()\ninner.step()\n"
    step = start + MOVE + inner + STEP.replace("(x), y", "(x + z), goal") + "seen.append(z.abs().sum().item())\n"
    twins("", twins.loop(step=step))


def test_an_error_between_two_parts_has_its_own_line_and_this_steps_variables(twins, replays, notebook):
    loop = twins.loop("if epoch == 4: opt.param_groups[0]['lr'] = 'high'", MOVE + GAN)
    left = []
    for line in ("", "%%fast -q --exact\n"):
        twins.outcome("", MAKER, "pass")
        lines = traceback.extract_tb(notebook.attempt(line + loop).error_in_exec.__traceback__)
        assert [each.line for each in lines if is_notebook_file(each.filename)][-1] == "opt.step()"
        left.append([notebook[name].detach() for name in ("loss", "fake", "label")])
    torch.testing.assert_close(*left, rtol=2e-3, atol=1e-3)
    assert len(replays) > 12


@pytest.mark.parametrize("step_graphs", [True, False])
def test_a_gradient_that_is_kept_does_not_keep_the_others(twins, notebook):
    twins("kept = []", twins.loop(step=MOVE + STEP + "kept.append(model.head.bias.grad)\n"))
    assert sum(each.untyped_storage().nbytes() > each.nbytes for each in notebook["kept"]) <= 8


@pytest.mark.parametrize("where", ["cell", "function"])
@pytest.mark.parametrize("name", DECLINED)
def test_a_step_that_a_graph_cannot_stand_for_runs_as_it_is(twins, name, where):
    assert GRAPH not in twins(*written(twins, where, *DECLINED[name])).names


@pytest.mark.parametrize("where", ["cell", "function"])
@pytest.mark.parametrize("reads_batch", [False, True])
def test_a_batch_that_is_moved_inside_the_step_stays_where_it_was(twins, replays, notebook, where, reads_batch):
    before = "data.x = data.x.double()\ndef extra(): return " + ("x.element_size()" if reads_batch else "1")
    step = "loss = F.mse_loss(model(x.to(device, torch.float32)), target=y.to(device, torch.float32)) / extra()\n"
    loop = twins.loop(step=f"opt.zero_grad()\n{step}loss.backward()\nopt.step()\nprint(x.dtype, x.device)\n")
    if where == "function":
        before, loop = f"{before}\nx = data.x\ndef train():\n{textwrap.indent(loop, '    ')}", "train()"
    twins(before, loop)
    assert (len(replays) > 12) is not (reads_batch and where == "cell")
    assert not [name for name in notebook.shell.user_ns if "gpu" in name]


def test_a_batch_is_not_moved_before_the_step_has_changed_it(twins):
    step = "x.clamp_(-0.1, 0.1)\n" + STEP.replace("model(x)", "model(x.to(device, torch.float32))")
    twins("data.x = data.x.double()", twins.loop(step="x, y = x.to(device), y.to(device).float()\n" + step))


def test_a_helper_that_reads_the_cells_variables_sees_the_new_ones(twins):
    before = "def error():\n    return F.mse_loss(out, y)"
    twins(
        before, twins.loop(step=MOVE + "opt.zero_grad()\nout = model(x)\nloss = error()\nloss.backward()\nopt.step()\n")
    )


def test_a_closure_sees_the_functions_new_variables(twins):
    loop = twins.loop("error = lambda: F.mse_loss(out, y)", MOVE + "opt.zero_grad()\nout = model(x)\nloss = error()\nloss.backward()\nopt.step()\n")  # fmt: skip
    twins(f"def train():\n{textwrap.indent(loop, '    ')}", "train()")


AGENT = f"""
class Agent:
    def __init__(self):
        self.net, self.steps = model, 0

    def learn(self, x, y):
        self.steps += 1
{textwrap.indent(MOVE + STEP.replace("model", "self.net"), " " * 8)}
        return loss
agent = Agent()
code = Agent.learn.__code__
"""


def test_a_method_is_replayed_and_gets_its_code_back(twins):
    result = twins(AGENT, twins.loop(step="loss = agent.learn(x, y)\n"))
    assert (GRAPH, "learn()") in result.applied
    assert twins.notebook.shell.ev("Agent.learn.__code__ is code and agent.steps == 54")


def test_an_error_in_a_replayed_step_names_its_own_line(twins):
    result = twins(AGENT, twins.loop(step="loss = agent.learn(x[:, : 16 - (epoch == 4)], y)\n"), error="RuntimeError")
    assert GRAPH in result.names and twins.notebook.shell.ev("Agent.learn.__code__ is code")


def test_a_function_whose_file_has_changed_stays_as_it_is(twins, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = "import torch.nn.functional as F\ndef learn(model, opt, x, y):\n" + textwrap.indent(
        STEP + "return loss", " "
    )
    (tmp_path / "learning.py").write_text(source)
    cell = twins.loop(step=MOVE + "loss = learning.learn(model, opt, x, y)\n")
    assert GRAPH in twins("import learning", cell).names
    (tmp_path / "learning.py").write_text(source.replace("mse_loss", "l1_loss"))
    assert GRAPH not in twins("import learning, linecache; linecache.checkcache()", cell).names


@pytest.mark.parametrize("form", ["always", "block"])
def test_the_other_forms_replay_a_step(twins, form):
    twins.outcome("", AGENT, "pass")
    notebook, loop = twins.notebook, twins.loop(step=MOVE + STEP)
    if form == "block":
        loop = twins.loop(step="loss = agent.learn(x, y)\n")
        notebook.run(f"with nbperf.fast() as run:\n{textwrap.indent(loop, '    ')}")
        assert GRAPH in {each.name for each in notebook["run"].report.applied}
        return
    shown = []
    notebook.shell.display_pub.publish = lambda data, *args, **options: shown.append(data.get("text/plain", ""))
    for cell in ("%fast on", loop, "%fast off"):
        notebook.run(cell)
    assert GRAPH in "".join(shown) and "run_code" not in vars(notebook.shell)


@pytest.mark.parametrize(("waits", "is_replayed"), [(2, True), (3, False)])
def test_a_step_is_left_to_the_gpu_only_if_that_lags_several_times(twins, monkeypatch, waits, is_replayed):
    late, now = iter([1e4] * waits), []
    monkeypatch.setattr(steps, "clock", lambda: time.perf_counter() + sum(now))
    monkeypatch.setattr(steps, "machine", mock.Mock(synchronize=lambda: now.append(next(late, 0))))
    monkeypatch.setattr(steps, "_MOST_WAIT", 1e3)
    assert (GRAPH in twins(cell=twins.loop(step=MOVE + STEP)).names) is is_replayed


def test_second_derivatives_are_timed_on_the_thread_that_they_would_have(twins, monkeypatch):
    monkeypatch.setattr(cuda, "devices_in_use", lambda: [0] * (sys._getframe(1).f_code.co_name == "_on_this_thread"))
    step = "x.requires_grad_()\n" + PENALTY.replace("loss.back", "loss.register_hook(note)\nloss.back")
    before = "threads = []\ndef note(_): threads.append(torch.autograd.is_multithreading_enabled())"
    twins(before, twins.loop(step=MOVE + step))
    assert twins.notebook["threads"][1:4] == [True] * 3 and not twins.notebook["threads"][-1]


def test_a_refused_recording_costs_no_step(twins, monkeypatch):
    record = graphs.record

    def refuse(device, run, pool=None):
        record(device, run, pool)
        raise RuntimeError("refused")

    monkeypatch.setattr(graphs, "record", refuse)
    result = twins(cell=twins.loop(step=MOVE + STEP))
    assert GRAPH not in result.names and "refused" in result.reasons


CHANGES = [
    "gain = 0.5",
    "model.eval()",
    "model.train()",
    "model.head.bias.requires_grad_(False)",
    "model.head.weight.data = model.head.weight.data * 0.5",
    "model.body[2] = nn.ReLU()",
    "torch.manual_seed(1)",
    "opt.param_groups[0]['lr'] = 0.01",
    "model.head.register_forward_hook(lambda m, i, o: o * 0.9)",
]


@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(changes=st.dictionaries(st.integers(6, 50), st.sampled_from(CHANGES), max_size=4))
def test_changes_at_random_steps_are_followed(twins, changes):
    lines = "".join(f"if len(seen) == {step}: {change}\n" for step, change in changes.items())
    twins("gain = 1.0", twins.loop(step=lines + MOVE + adding("gain * F.dropout(model(-x), 0.2).square().mean()")))
