"""Cells that tempt a graph into a wrong result. Without a GPU, graphs are played from a tape."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nbperf._compat import graphs
from nbperf.hardware import machine
from nbperf.speedups.graphs.module_graph import ModuleGraph
from nbperf.speedups.guard.saved_values import SavedValues
from nbperf.tools.fast import drift, graph_store, ledger, run, trials

STEP = "opt.zero_grad()\nloss = F.mse_loss(model(x.to(device)), y.to(device))\nloss.backward()\nopt.step()\n"
GRAPHS = "CUDA graphs"


def hidden(*lines):
    return "def hidden(self, h):\n" + "".join(f"    {line}\n" for line in lines) + "Net.hidden = hidden\n"


def calling(expression):
    return STEP.replace("model(x.to(device))", expression)


def returning(expression):
    return f"def forward(self, x):\n    h = self.body(x); y = self.head(h)\n    return {expression}\nNet.forward = forward\n"


PENALTY = "x = x.to(device).requires_grad_()\n" + calling("out := model(x)").replace("loss.back", "if epoch >= 4: loss = loss + torch.autograd.grad(out.square().sum(), x, create_graph=True)[0].square().mean()\nloss.back")  # fmt: skip
#: More set-up, what each epoch begins with, and the step. The whole model is replayed.
FOLLOWED = {
    "nothing special": ("", "pass", STEP),
    "an annealed global": (hidden("return h * beta"), "beta = 1 - epoch // 3 / 5", STEP),
    "a number made a tensor": (hidden("return h * torch.tensor(beta, device=h.device) + torch.tensor(2, device=device) // 3"), "beta = 1 - epoch // 3 / 5", STEP),
    "an environment variable": (hidden("return h * float(os.getenv('GAIN', 1))"), "if epoch == 3: os.environ['GAIN'] = '0.5'\nif epoch == 5: del os.environ['GAIN']", STEP),
    "a context variable": ("import contextvars; gain = contextvars.ContextVar('gain')\n" + hidden("return h * gain.get()"), "gain.set(1 - epoch // 3 / 2)", STEP),
    "a cache that is cleared": ("import functools\n@functools.cache\ndef gain(): return 1 - epoch / 8\n" + hidden("return h * gain()"), "if epoch == 4: gain.cache_clear(); gain()", STEP),
    "a cached tensor that is replaced": ("import functools\n@functools.lru_cache(1)\ndef mask(key): return torch.full((32,), 1 - epoch / 8, device=device)\n" + hidden("return h * mask(0)"), "if epoch == 4: mask(1)", STEP),
    "a class's attribute that is set late": (hidden("return h * getattr(Points, 'gain', 1)"), "if epoch == 4: Points.gain = 0.5", STEP),
    "a class's attribute by a computed name": ("Points.gain_1 = 1\n" + hidden("return h * getattr(Points, f'gain_{h.dim() - 1}')"), "if epoch == 4: Points.gain_1 = 0.5", STEP),
    "a layer's class replaced": ("", "if epoch == 4: model.body[2].__class__ = nn.Sigmoid", STEP),
    "layers in another order": ("", "if epoch == 4: model.body._modules['2'] = model.body._modules.pop('2')", STEP),
    "a layer's function replaced": ("tanh = torch.tanh", "torch.tanh = torch.sigmoid if epoch == 4 else tanh", STEP),
    "the default dtype": (hidden("return h + torch.full((), 1e8, device=device).add(1).sub(1e8).float()"), "torch.set_default_dtype(torch.float64 if epoch == 4 else torch.float32)", STEP),
    "a bias changed before the backward pass": ("", "pass", STEP.replace("loss.back", "with torch.no_grad(): model.head.bias.mul_(0.9)\nloss.back")),
    "one head updated before the other's backward pass": ("model.critic = nn.Linear(32, 1).to(device); own = torch.optim.SGD(model.critic.parameters(), 0.02)\n" + returning("y, self.critic(h)"), "pass", "out = model(x.to(device))\nown.zero_grad(); out[1].square().mean().backward(retain_graph=True); own.step()\n" + calling("out[0]")),
    "a short batch's cached tensor that is replaced": ("import functools\n@functools.lru_cache(2)\ndef mask(rows): return torch.full((rows, 32), 1 - epoch / 8, device=device)\n" + hidden("return h * mask(len(h))"), "if epoch == 4: mask(8), mask(1), mask(4)", STEP),
    "a cache that never hits": ("import functools\n@functools.lru_cache(1)\ndef mask(like): return torch.ones_like(like)\n" + hidden("return h * mask(h.detach())"), "pass", STEP),
    "a class's list that the model does not read": ("Net.log = []\n" + hidden("return h * getattr(self, 'gain', 1)"), "pass", STEP + "Net.log.append(1)\n"),
    "a late print": (hidden("if epoch == 4: print(h.shape)", "return h"), "pass", STEP),
    "an effect of the short batch alone": ("short = []\n" + hidden("if len(h) < 8: short.append(1)", "return h"), "seen.append(len(short))", STEP),
    "an activation kept for the short batch alone": (hidden("if len(h) < 8: self.kept = h.mean()", "return h"), "pass", STEP.replace("loss.back", "if len(x) < 8: loss = loss + model.kept\nloss.back")),
    "a hook added later": ("", "if epoch == 4: model.head.register_forward_hook(lambda m, i, o: o * 0.5)", STEP),
    "a gradient's hook added later": ("", "if epoch == 4: model.head.weight.register_hook(lambda g: g * 3)", STEP),
    "unfrozen later": ("model.body.requires_grad_(False)", "if epoch == 4: model.body.requires_grad_(True)", STEP),
    "a weight replaced": ("", "if epoch == 4: model.head.weight.data = model.head.weight.data * 0.1", STEP),
    "a layer replaced": ("", "if epoch == 4: model.body[2] = nn.ReLU()", STEP),
    "statistics frozen later": ("", "if epoch == 4: model.body[1].eval()", STEP),
    "two calls, one backward": ("", "pass", calling("model(x.to(device)) - 0.5 * model(-x.to(device))")),
    "a call on its own output": ("", "pass", calling("model(model(x.to(device)).repeat(1, 4))")),
    "one call, two backwards": ("", "pass", STEP.replace("loss.backward()", "loss.backward(retain_graph=True)\n(0.5 * loss).backward()")),
    "gradients by autograd.grad": ("", "pass", calling("model(x.to(device)) + model(-x.to(device))").replace("loss.backward()", "for w, g in zip(model.parameters(), torch.autograd.grad(loss, list(model.parameters()))): w.grad = g")),
    "accumulation": ("", "pass", STEP.replace("opt.zero_grad()", "if len(seen) % 3 == 0: opt.zero_grad(set_to_none=False)")),
    "kept gradients and outputs": ("kept = []", "seen += [float(each.sum()) for each in kept]", calling("out := model(x.to(device))") + "kept += model.head.weight.grad, out.detach()\n"),
    "a late gradient penalty": ("", "pass", PENALTY),
    "a late gradient penalty with dropout": (hidden("return F.dropout(h, 0.3)"), "pass", PENALTY),
    "an output used late": (returning("h, y"), "pass", calling("(out := model(x.to(device)))[1]").replace("loss.back", "if epoch >= 4: loss = out[0].square().mean()\nloss.back")),
    "an output made from another": (returning("{'y': y, 'size': y.square().mean(), 'n': len(x)}"), "pass", calling("(out := model(x=x.to(device)))['y']").replace("loss.back", "loss = loss + out['size'] / out['n']\nloss.back")),
    "a cell that runs several times": ("def forward(self, x, s):\n    h = self.body(x) + s\n    return self.head(h), h.tanh()\nNet.forward = forward", "pass", "state = torch.zeros(len(x), 32, device=device, requires_grad=True)\nfirst, state = model(x.to(device), state)\n" + calling("first + model(-x.to(device), state)[0]")),
    "gradients by the batch": ("", "pass", "x = x.to(device).requires_grad_()\n" + calling("out := model(x)").replace("loss.back", "if epoch == 4: seen.append(torch.autograd.grad(out, x, torch.ones(3, *out.shape, device=device), is_grads_batched=True, retain_graph=True)[0].abs().sum().item())\nloss.back")),
    "a value changed before a late penalty": (hidden("return h * self.gain"), "model.gain = 1.0", PENALTY.replace("if epoch >= 4: loss", "if epoch >= 4: model.gain = 2.0; loss")),
    "an attribute of a weight": (hidden("return h * self.head.weight.scale"), "model.head.weight.scale = 1 - epoch // 3 / 2", STEP),
    "a buffer cut short": ("model.register_buffer('b', torch.rand(9, device=device))\n" + hidden("return h * self.b.mean()"), "if epoch == 4: model.b.data = model.b.data[:2]", STEP),
    "a result of the user's own class, kept": ("class Out:\n    def __init__(self, y): self.y = y\n" + returning("Out(y)"), "pass", calling("(out := model(x.to(device))).y")),
    "a distribution": (returning("torch.distributions.Normal(y, 1 + y.square(), validate_args=False)"), "pass", calling("model(x.to(device)).rsample()")),
    "an unused layer": ("model.spare = nn.Linear(2, 2).to(device); opt = torch.optim.AdamW(model.parameters(), weight_decay=1)", "pass", STEP),
    "copies and pickles": ("", "twin = copy.deepcopy(model).eval(); nn.init.zeros_(twin.head.weight); seen.append(twin(data.x.to(device)).mean().item()); pickle.loads(pickle.dumps((model, opt)))", STEP),
    "dropout": (hidden("return F.dropout(h, 0.2)"), "seen.append(torch.rand(1, device=device).item())", STEP),
    "spectral norm": ("nn.utils.parametrizations.spectral_norm(model.head)", "pass", STEP),
    "an update by hand": ("", "pass", STEP.replace("opt.step()", "for w in model.parameters(): w.data -= 0.01 * w.grad")),
    "evaluation in between": ("", "model.eval()\nwith torch.inference_mode(): seen += [model(x.to(device)).sum().item() for x in data.x[:64].split(8)]\nmodel.train()", STEP),
    "the user's autocast": ("", "pass", STEP.replace("loss = ", "with torch.autocast(device, torch.bfloat16): loss = ").replace("y.to(device))", "y.to(device)) / 1000")),
    "a recurrent layer": ("model.rnn = nn.GRU(4, 4, batch_first=True).to(device); opt.add_param_group({'params': model.rnn.parameters()})\n" + hidden("return self.rnn(h.view(-1, 8, 4))[0].flatten(1)"), "pass", STEP),
}  # fmt: skip
#: With why the model is not replayed. Its body still is.
DECLINED = {
    "a counter": ("model.n = 0\n" + hidden("self.n += 1", "return h * (1 if self.n < 40 else 0.5)"), STEP, "changes `Net.n`"),
    "Python's random": (hidden("return h * random.uniform(0.5, 1)"), STEP, "random"),
    "a look for a file": (hidden("return h * (1 + os.path.exists('flag'))"), STEP, "`os.stat`"),
    "a kept activation": (hidden("self.kept = h.square().mean()", "return h"), STEP.replace("loss.back", "loss = loss + model.kept\nloss.back"), "`Net.kept`"),
    "a value for each step": (hidden("return h * (1 - len(seen) / 100)"), STEP, "`seen` keeps changing"),
    "a branch on a value": (hidden("return h if h.mean() > 0 else -h"), STEP, "reads a tensor's value"),
    "a hook on an activation": (hidden("h.register_hook(lambda g: print('g'))", "return h"), STEP, "hook"),
    "a custom backward": ("class Flip(torch.autograd.Function):\n    forward = staticmethod(lambda c, h: h.clone())\n    backward = staticmethod(lambda c, g: g * (1 - epoch / 3))\n" + hidden("return Flip.apply(h)"), STEP, "backward pass runs Python"),
    "a tensor from outside": ("scale = nn.Parameter(torch.ones(1, device=device))\n" + hidden("return h * doubled"), "doubled = 2 * scale\n" + STEP + "seen.append(scale.grad.item())\n", "doubled"),
    "outputs with a backward pass each": ("model.other = nn.Linear(16, 4).to(device)\n" + returning("y, self.other(x)"), calling("(out := model(x.to(device)))[0]") + "out[1].sum().backward()\n", "apart from each other"),
    "a late hook on a returned feature": (returning("y, h"), calling("(out := model(x.to(device)))[0]").replace("loss.back", "if epoch == 4: out[1].register_hook(lambda g: g * 5)\nloss.back"), "several outputs"),
    "outputs that share memory": (returning("y, y[:, :2]"), calling("(out := model(x.to(device)))[0].mul_(2)") + "seen.append(out[1].sum().item())\n", "shares its memory"),
    "a generator of its own": ("own = torch.Generator(device).manual_seed(1)\n" + hidden("return h * torch.rand(1, generator=own, device=device)"), STEP, "draws from `own`"),
    "dropout in a recurrent layer": ("model.rnn = nn.LSTM(4, 4, 2, dropout=0.3, batch_first=True).to(device)\n" + hidden("return self.rnn(h.view(-1, 8, 4))[0].flatten(1)"), STEP, "recurrent layer has dropout"),
    "an input changed in place": ("Net.forward = lambda self, x: self.head(self.body(x.mul_(0.5)))", "x = x.to(device)\n" + STEP + "seen.append(x.sum().item())\n", "changes its arguments"),
}  # fmt: skip


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_replayed_model_trains_the_same(twins, monkeypatch, name):
    before, epoch, step = FOLLOWED[name]
    plays, play = [], ModuleGraph.play
    monkeypatch.setattr(ModuleGraph, "play", lambda *args: plays.append(1) or play(*args))
    result = twins(before, twins.loop(epoch, step))
    assert (GRAPHS, "model") in result.applied and len(plays) > 15 and "failed" not in result.reasons


@pytest.mark.parametrize("name", DECLINED)
def test_a_model_that_cannot_be_replayed_gives_way_to_its_children(twins, name):
    before, step, why = DECLINED[name]
    result = twins(before, twins.loop("pass", step))
    assert (GRAPHS, "model.body") in result.applied and (GRAPHS, "model") not in result.applied
    assert why in result.reasons or name == "a tensor from outside"


CHANGES = [
    "beta *= 0.8",
    "model.gain = model.gain + 0.1",
    "weights[0] += 0.1",
    "model.head.register_forward_hook(lambda m, i, o: o * 0.9)",
    "model.body[0].weight.requires_grad = not model.body[0].weight.requires_grad",
    "model.train(not model.training)",
    "model.head.bias.data = model.head.bias.data + 0.1",
    "model.load_state_dict({name: each.clone() for name, each in model.state_dict().items()})",
    "opt.load_state_dict(copy.deepcopy(opt.state_dict()))",
    "opt.param_groups[0]['lr'] *= 0.5",
    "data.x[::2] *= 0.5",
    "data.x.numpy()[1::2] += 0.5",
    "data.shift += 0.3",
    "seen.append(next(iter(loader))[0].sum().item())",
    "torch.manual_seed(len(seen))",
]


@pytest.mark.slow
@settings(max_examples=12, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(st.integers(0, 53), st.sampled_from(CHANGES), min_size=2, max_size=6))
def test_any_changes_at_any_steps_are_followed(twins, changes):
    before = "beta, model.gain, weights, data.shift = 1.0, 1.0, np.ones(2), 0.0\nPoints.sample = lambda self, x: x + self.shift\n"
    lines = "".join(f"if step == {step}: {line}\n" for step, line in changes.items())
    model = hidden("return F.dropout(h, 0.1, self.training) * beta * self.gain * float(weights[0])")
    twins(before + model + "step = -1", twins.loop("pass", f"{STEP}step += 1\n{lines}"))


@pytest.mark.parametrize(
    "call",
    [
        "torch.utils.checkpoint.checkpoint(model, x.to(device), use_reentrant=False)",
        "torch.utils.checkpoint.checkpoint(model, x.to(device).requires_grad_(), use_reentrant=True)",
        "torch.func.functional_call(model, {'head.bias': 2 * model.head.bias}, x.to(device))",
        "compiled(x.to(device))",
        "torch.compile(lambda x: model(x), backend='eager')(x.to(device))",
    ],
)
def test_what_the_user_has_wrapped_the_model_in_keeps_working(twins, call):
    before = "import torch.utils.checkpoint\ncompiled = torch.compile(model, backend='eager')\n" + hidden(
        "return F.dropout(h, 0.2)"
    )
    twins(before, twins.loop("pass", calling(call)))


def test_the_users_loss_scaling_keeps_working(twins):
    step = STEP.replace(
        "loss.backward()\nopt.step()", "scaler.scale(loss).backward()\nscaler.step(opt)\nscaler.update()"
    )
    assert GRAPHS in twins("scaler = torch.amp.GradScaler(device, growth_interval=5)", twins.loop("pass", step)).names


CONVOLUTIONS = "model.body = nn.Sequential(nn.Unflatten(1, (4, 2, 2)), nn.Conv2d(4, 8, 3, padding=1)).to(device)\nmodel.body[0] = nn.Identity()\nopt = torch.optim.SGD(model.parameters(), 0.02)\n"


@pytest.mark.parametrize("flatten", ["h.flatten(1)", "h.view(len(h), -1)"])
def test_lower_precision_and_channels_last_do_not_show(twins, flatten):
    step = (
        calling("out := model(x.to(device).view(-1, 4, 2, 2))")
        + "print(out.dtype, model.body[1].weight.grad.stride(), model.body[1].weight.view(-1).shape)\n"
    )
    result = twins(CONVOLUTIONS + hidden(f"return {flatten}"), twins.loop("pass", step), exact=False)
    assert "bfloat16 autocast" in result.names and ("channels_last" in result.names) is (flatten == "h.flatten(1)")


def test_a_model_that_waits_for_the_gpu_gets_16_bits_without_a_graph(twins, monkeypatch):
    monkeypatch.setattr(trials.Timing, "gpu_bound", True)
    result = twins(hidden("return h if h.isfinite().all() else -h"), exact=False)
    assert ("bfloat16 autocast", "model") in result.applied and GRAPHS not in result.names


@pytest.mark.parametrize(
    ("before", "step"),
    [
        ("model.body[3].bias.data += 300\n" + hidden("return h - 300"), STEP),
        (returning("y.sigmoid()"), STEP),
        (returning("y.sigmoid().T.clamp(0, 1).T, (h + 1).square().mean().sqrt()"), calling("model(x.to(device))[0]")),
        (returning("(1.001 - y.sigmoid()).log()"), STEP),
        (returning("(1.001 - y.tanh().square()).log()"), STEP),
        ("", PENALTY.replace("epoch >= 4", "True")),
    ],
    ids=[
        "a large offset",
        "a sigmoid",
        "an early sigmoid",
        "its logarithm",
        "a tanh's logarithm",
        "second derivatives",
    ],
)
def test_16_bits_are_not_used_where_they_would_harm(twins, before, step):
    assert "bfloat16 autocast" not in twins(before, twins.loop("pass", step), exact=False).names


@pytest.mark.parametrize("output", ["y * y.sigmoid()", "self.head(h.sigmoid())", "y.tanh()"])
def test_a_sigmoid_inside_the_model_does_not_rule_out_16_bits(twins, output):
    assert "bfloat16 autocast" in twins(returning(output), exact=False).names


def test_indices_are_checked_where_a_model_returns_nothing_else(twins):
    before = returning(
        "(x.square().sum(1, True) + self.body[0].weight.square().sum(1) - 2 * self.body[0](x)).argmin(1)"
    )
    cell = "with torch.no_grad():\n    for _ in range(40): seen.append(model(data.x.to(device) + 10))"
    assert (
        "outputs were off"
        in twins(before + "model.body[0].weight.data += 10", cell, exact=False, tolerance=1e-6).reasons
    )


def test_16_bits_end_once_the_outputs_have_a_large_offset(twins, graphs, monkeypatch):
    monkeypatch.setattr(drift, "_EVERY", 4)
    cell = "with torch.no_grad():\n    for step in range(60):\n        if step == 30: model.head.bias += 1000\n"
    cell += "        out = model(data.x.to(device))\nseen.append(out - 1000)"
    result = twins("", cell, exact=False, tolerance=0.01)
    assert "bfloat16 autocast" in result.names and "outputs were off" in result.reasons


def test_16_bits_are_checked_again_before_a_far_longer_sequence(twins, graphs):
    places = "torch.arange(x.shape[1], device=x.device).float()[:, None]"
    before = f"Net.forward = lambda self, x: self.head(self.body[0](x) * (1 + {places} @ torch.ones(1, 32, device=x.device) - {places}))"
    cell = "with torch.no_grad():\n    for step in range(40):\n"
    cell += "        out = model(torch.randn(1, 8 if step < 30 else 1024, 16).to(device))\n        seen += [out] * (step >= 30)"
    assert "bfloat16 autocast" in twins(before, cell, exact=False, tolerance=0.01).names


@pytest.mark.filterwarnings("ignore:.*backward hook")
def test_a_backward_hook_of_the_old_kind_runs_in_every_step(twins):
    twins("model.body[2].register_backward_hook(lambda layer, into, out: seen.append(out[0].norm()))")


def test_16_bits_end_where_a_later_line_takes_the_logarithm_of_a_sigmoid(twins):
    before = hidden("if late:", "    h = h + 0.1 * (1 - h.sigmoid()).log()", "return h")
    result = twins(before, twins.loop("late = epoch > 2"), exact=False)
    assert "bfloat16 autocast" in result.names and "round a probability" in result.reasons


def test_a_cache_of_parametrized_weights_is_left_to_the_loop(twins):
    step = STEP.replace("loss =", "with nn.utils.parametrize.cached(): loss =")
    twins("nn.utils.parametrizations.weight_norm(model.head)", twins.loop(step=step))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_that_drops_its_padding_is_not_replayed(twins):
    before = (
        "model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 2).to(device).eval()"
    )
    cell = "with torch.no_grad():\n    for step in range(30):\n        unused = torch.arange(6) > torch.randint(1, 6, (3, 1))\n"
    cell += "        seen.append(model(torch.randn(3, 6, 16).to(device), src_key_padding_mask=unused.to(device)))"
    assert "depends on its values" in twins(before, cell).reasons


def test_predictions_under_inference_mode_follow_their_batch(twins):
    cell = "with torch.inference_mode():\n    for step in range(30): seen.append(model(torch.randn(68, 16).to(device)))"
    assert {GRAPHS, "bfloat16 autocast"} <= twins("", cell, exact=False).names


def test_a_model_that_takes_two_branches_in_turn_is_replayed_whole(twins):
    before = "def forward(self, x, task):\n    if task:\n        x = x * 2\n    else:\n        x = -x\n    return self.head(self.body(x))\n"
    result = twins(before + "Net.forward = forward", twins.loop(step=calling("model(x.to(device), len(seen) % 2)")))
    assert (GRAPHS, "model") in result.applied


def test_a_function_keeps_its_variables_for_eval(twins):
    before = "def train():\n    for x, y in [*loader] * 3:\n        x, y = x.to(device), y.to(device)\n"
    before += "        seen.append(eval('F.mse_loss(model(x), y)').item())"
    twins(before, "train()", exact=False)


def test_a_model_can_be_traced(twins):
    twins("model.eval()", "print(torch.jit.trace(model, data.x.to(device)).inlined_graph.str().count('aten::'))")


def test_16_bits_that_could_not_be_checked_are_tried_again_later(twins, monkeypatch):
    verdicts = iter([trials.SENSITIVE])
    monkeypatch.setattr(trials.Trials, "too_sensitive", lambda *args: next(verdicts, ""))
    twins.notebook.shell.user_ns["later"] = lambda: monkeypatch.setattr(ledger.Ledger, "elapsed_s", 30.0)
    report = twins("", twins.loop("if epoch == 3 and hasattr(DataLoader.__iter__, '__wrapped__'): later()"), exact=False).report  # fmt: skip
    assert [each.since_step > 27 for each in report.applied if each.name == "bfloat16 autocast"] == [True]
    assert not report.declined


@pytest.mark.parametrize("gain", [1, 2])
def test_the_timed_check_is_of_the_graph_in_use(twins, monkeypatch, gain):
    """A guard that sees nothing stands for a change that it cannot see."""
    monkeypatch.setattr(SavedValues, "hold", lambda self: True)
    monkeypatch.setattr(graph_store, "_MOST_GRAPHS", 1)
    recorded, replayed, finish, play = [], [], ModuleGraph.finish, ModuleGraph.play
    monkeypatch.setattr(ModuleGraph, "play", lambda *args: replayed.append(twins.notebook["step"]) or play(*args))
    monkeypatch.setattr(ModuleGraph, "finish", lambda *args: recorded.append(1) or finish(*args))
    twins.notebook.shell.user_ns["later"] = lambda: monkeypatch.setattr(ledger.Ledger, "elapsed_s", 30.0)
    cell = f"with torch.no_grad():\n    for step in range(30):\n        if step == 20: gain = {gain}\n"
    cell += "        if step == 20 and hasattr(DataLoader.__iter__, '__wrapped__'): later()\n"
    cell += "        out = model(data.x.to(device))\nseen.append(out)"
    result = twins(hidden("return gain * h") + "gain = 1", cell)
    assert len(recorded) == 1 and ("in a replay its outputs were off" in result.reasons) is (gain == 2)
    assert (max(replayed) == 29) is (gain == 1)


def test_a_network_that_amplifies_rounding_is_not_run_in_16_bits(twins, monkeypatch):
    before = "deep = nn.Sequential(*(layer for _ in range(20) for layer in (nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU())))\n"
    before += "model.body.append(deep.to(device)); opt = torch.optim.SGD(model.parameters(), 0.0)"
    result = twins(before, exact=False)
    assert "sensitive to rounding" in result.reasons and "bfloat16 autocast" not in result.names


def test_exact_keeps_the_precision(twins):
    assert twins().names == {GRAPHS, "fused optimizer", "sample cache"}


@pytest.mark.parametrize("error", ["ZeroDivisionError", "KeyboardInterrupt"])
@pytest.mark.parametrize("at", [2, 3, 4, 30])
def test_an_error_inside_the_model_leaves_it_as_the_plain_cell_would(twins, error, at):
    before = "late = False\n" + hidden(f"if late: raise {error}", "return h")
    result = twins(before, twins.loop("pass", f"late = len(seen) == {at}\n{STEP}"), error=error)
    assert result.report.steps == at and result.report.headline.startswith(("Interrupted", "The cell failed"))


def test_a_second_backward_pass_raises_as_ever(twins):
    twins("", twins.loop("pass", STEP + "if epoch == 4: out = model(x.to(device)); out.sum().backward(); out.sum().backward()\n"), error="RuntimeError('Trying to backward")  # fmt: skip


@pytest.mark.parametrize("fault", [RuntimeError, torch.OutOfMemoryError])
@pytest.mark.parametrize("after", [0, 1, 2, 3])
def test_a_refused_recording_loses_no_step(twins, monkeypatch, fault, after):
    record, count = graphs.record, iter(range(99))

    def refusing(*args):
        result = record(*args)
        if next(count) == after:
            raise fault("refused")
        return result

    monkeypatch.setattr(graphs, "record", refusing)
    assert "refused" in twins().reasons


def test_a_fault_in_a_trial_costs_the_run_nothing(twins, monkeypatch):
    monkeypatch.setattr(trials.Trials, "_disagreement", lambda *args: 1 / 0)
    assert "ZeroDivisionError" in twins().reasons


def test_graphs_go_when_memory_runs_short(twins, monkeypatch, notebook):
    monkeypatch.setattr(run, "_POLL_S", 0)
    monkeypatch.setattr(
        machine, "gpu_room", lambda device: (10**9 * (9 if len(notebook["seen"]) < 30 else 0.1), 10**10)
    )
    result = twins()
    assert GRAPHS in result.names and "from step 31 on, the GPU's memory ran short" in result.reasons


def test_graphs_leave_room_for_a_call_that_runs_as_written(twins, monkeypatch):
    timing = trials.Trials.timing
    monkeypatch.setattr(machine, "gpu_room", lambda device: (10**10, 10**10))
    for plain_gb, fits in ((7, True), (9, False)):
        sizes = {None: plain_gb * 10**9, torch.bfloat16: 2 * 10**9}
        monkeypatch.setattr(trials.Trials, "timing", lambda *a, s=sizes: timing(*a)._replace(bytes=s[a[1].dtype]))
        monkeypatch.setattr(trials.Timing, "gpu_lags", True)
        monkeypatch.setattr(run.Session, "_precisions", lambda *args: (torch.bfloat16, False))
        assert (GRAPHS in twins(exact=False).names) is fits


def test_a_model_that_the_cell_has_dropped_is_freed_before_the_next_is_built(twins):
    fold = "model = opt = loss = None\nmodel = Net().to(device); opt = torch.optim.Adam(model.parameters())\nseen.append(old() is None); old = weakref.ref(model.body)"
    assert (
        GRAPHS
        in twins(
            "old = lambda: None", twins.loop(fold.replace("seen.append(", "__import__('gc').collect(); seen.append("))
        ).names
    )


def test_a_number_too_large_for_its_type_is_infinite(twins):
    twins(hidden("return h.clamp(max=torch.tensor(1e39, device=h.device))"))
