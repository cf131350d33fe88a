"""Each test trains twice, as written and graphed, and compares. Without a GPU, graphs are played from a tape."""

import copy
import pickle
import warnings

import pytest
import torch
from support import process_state
from torch import nn

import nbperf
from nbperf.speedups.guard.call_trace import CallTrace
from nbperf.speedups.guard.guard import Guard, Limits

SETUP = """
import random, types, itertools, numpy as np
torch.manual_seed(0); random.seed(0); np.random.seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1, bias=False)).to(device)
model[0].bias.requires_grad_(False)  # Its gradient is rounding noise, which Adam would blow up.
optimizer = {optimizer}
batches = [(torch.randn(6, 8).to(device), torch.randn(6, 1).to(device)) for _ in range(40)]
weight, kept = 1.0, []
{extra}
@wrap
def step(x, y, scale=1.0):
    optimizer.zero_grad()
    loss = F.mse_loss(model(x), y) * scale
    {inside}
    loss.backward()
    optimizer.step()
    return loss
"""
LOOP = "for i, (x, y) in enumerate(batches):\n    {between}\n    kept.append({call})"
ADAM = "torch.optim.AdamW(model.parameters(), 1e-2, fused=True)"


@pytest.fixture
def both(notebook, graph_device):
    def train(setup, loop):
        results = []
        for wrap in ("lambda function: function", "nbperf.graphed"):
            notebook.run(f"device, wrap = '{graph_device}', {wrap}\n{setup}")
            before = process_state()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                notebook.run(loop)
            assert process_state() == before
            results.append(
                ([each.detach() for each in notebook["kept"]], list(notebook["model"].state_dict().values()))
            )
        torch.testing.assert_close(results[1], results[0], rtol=2e-3, atol=2e-4)
        status = notebook["step"].status
        assert [
            str(each.message).partition("graph: ")[2][:-1] for each in caught if "graphed" in str(each.message)
        ] == status.reasons
        return status

    return train


def cells(optimizer=ADAM, extra="", inside="", between="", call="step(x, y)"):
    return SETUP.format(optimizer=optimizer, extra=extra, inside=inside), LOOP.format(between=between, call=call)


@pytest.mark.parametrize(
    ("inside", "call"),
    [("center.add_(0.1)", "step(x, y, center)"), ("scale.add_(0.1); loss = loss * center", "step(x, y, center[...])")],
    ids=["changed as a global", "changed as an argument"],
)
def test_a_tensor_that_is_both_an_argument_and_a_global(both, inside, call):
    setup, loop = cells(extra="center = torch.ones((), device=device)", inside=inside, call=call)
    status = both(setup.replace(" * scale", " * (scale + 0)"), loop + "\nkept.append(center)")
    assert "shares its memory" in status.reasons[0]


def needs_gpu(device):
    if device != "cuda":
        pytest.skip("torch captures this on a GPU only")


def test_the_leftover_gradient_of_a_frozen_weight_is_followed(both):
    extra = "model(batches[0][0]).sum().backward(); frozen = model[0].weight.requires_grad_(False)"
    inside = "loss = loss + nn.utils.clip_grad_norm_([frozen, model[3].weight], 1e3).to(device)"
    optimizer, between = "torch.optim.SGD(model[3].parameters(), 1e-2)", "if i == 20: frozen.grad = 3 * frozen.grad"
    assert both(*cells(optimizer, extra, inside, between)).replays > 20


def test_no_step_is_added_or_lost_and_outputs_stay_valid(both, notebook):
    status = both(*cells(extra="leftover = model(batches[0][0]).sum()"))
    assert (status.graphs, status.replays, status.reasons) == (1, 37, [])
    assert notebook["model"][1].num_batches_tracked == 41 and notebook["model"][0].weight.grad.any()


@pytest.mark.parametrize(
    "optimizer",
    [ADAM, "torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)", "torch.optim.Adam(model.parameters(), 1e-2)"],
)
@pytest.mark.parametrize("change", ["scheduler.step()", "optimizer.param_groups[0]['lr'] *= 0.9"])
@pytest.mark.filterwarnings("ignore:Detected call")
def test_the_learning_rate_is_followed_and_stays_a_number(both, notebook, graph_device, optimizer, change):
    if "Adam(" in optimizer:
        needs_gpu(graph_device)
    status = both(
        *cells(optimizer, "scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)", between=change)
    )
    group = notebook["optimizer"].param_groups[0]
    assert status.replays >= 35 and type(group["lr"]) is float and not group.get("capturable")


def test_a_rate_that_a_graph_has_built_in_is_recorded_again(both, graph_device):
    needs_gpu(graph_device)
    status = both(
        *cells(
            "torch.optim.RMSprop(model.parameters(), 1e-3)",
            between="optimizer.param_groups[0]['lr'] = 1e-3 / (1 + i // 20)",
        )
    )
    assert status.replays >= 30 and not status.reasons


CHANGES = {
    "a global": ("", "loss = loss * weight", "weight = {}"),
    "an attribute": ("config = types.SimpleNamespace(w=1.0)", "loss = loss * config.w", "config.w = {}"),
    "an item": ("config = {'loss': [1.0]}", "loss = loss * config['loss'][0]", "config['loss'][0] = {}"),
    "a layer's setting": ("", "", "model[1].momentum = {} / 50"),
    "a class's attribute": ("class Config: w = 1.0\nconfig = Config()", "loss = loss * config.w", "Config.w = {}"),
    "a global in a lambda": ("", "loss = (lambda each: each * weight)(loss)", "weight = {}"),
    "a large array": ("table = np.ones(50_000)", "loss = loss * float(table.mean())", "table[:] = {}"),
    "a data set's attribute": (
        "data = torch.utils.data.Dataset(); data.w = 1.0",
        "loss = loss * data.w",
        "data.w = {}",
    ),
    "a library's global": ("import colorsys; colorsys.w = 1.0", "loss = loss * colorsys.w", "colorsys.w = {}"),
    "a module imported inside": (
        "import colorsys; colorsys.w = 1.0",
        "import colorsys as c; loss = loss * c.w",
        "colorsys.w = {}",
    ),
    "an environment variable": (
        "import os; os.environ['W'] = '1.0'",
        "loss = loss * float(os.environ['W'])",
        "os.environ['W'] = str({})",
    ),
    "an item of a long list": (
        "rows = [{'w': 1.0} for _ in range(3000)]",
        "loss = loss * rows[7]['w']",
        "rows[7]['w'] = {}",
    ),
    "a slot": (
        "class Config: __slots__ = ('w',)\nconfig = Config(); config.w = 1.0",
        "loss = loss * config.w",
        "config.w = {}",
    ),
    "a helper's global": ("def weigh(loss): return loss * weight", "loss = weigh(loss)", "weight = {}"),
    "a closure": (
        "def make(w):\n    def put(v):\n        nonlocal w; w = v\n    return put, lambda: w\nput, get = make(1.0)",
        "loss = loss * get()",
        "put({})",
    ),
    "an array": ("table = np.ones(2)", "loss = loss * float(table[0])", "table[0] = {}"),
    "a new tensor": (
        "w = torch.ones(2).to(device)",
        "loss = loss * w[0]",
        "w = w if w[0] == {0} else torch.full((2,), {0}).to(device)",
    ),
    "weight decay": ("", "", "optimizer.param_groups[0]['weight_decay'] = {} / 10"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_value_that_changes_now_and_then_gets_a_new_graph(both, name):
    extra, inside, change = CHANGES[name]
    status = both(*cells(extra=extra, inside=inside, between=change.format("(1.0 + 9 * (i > 25))")))
    assert status.graphs == 1 and status.replays >= 33 and not status.reasons


@pytest.mark.parametrize("name", CHANGES)
def test_a_value_that_changes_in_every_step_is_named(both, name):
    extra, inside, change = CHANGES[name]
    status = both(*cells(extra=extra, inside=inside, between=change.format("(1.0 + i)")))
    assert not status.replays and "changes between steps" in status.reasons[0]


@pytest.mark.parametrize(
    ("extra", "inside", "why"),
    [
        (
            "",
            "if loss > 1: loss = loss / 2",
            "reads a tensor's value on the host, as `.item()`, `print` or an `if` does (step(), line 15: if loss > 1",
        ),
        ("", "loss = loss + x[x > 0].sum()", "shape depends on its values"),
        ("", "loss = loss * random.random()", "Python's `random`"),
        ("", "loss = loss * (2 if np.random.rand() < 0.05 else 1)", "NumPy's random"),
        ("numbers = iter(range(99))", "loss = loss * (1 + (next(numbers) > 20))", "`numbers`"),
        (
            "model.calls = 0",
            "model.calls += 1; loss = loss * (1 + (model.calls > 20))",
            "the step itself changes `model.calls`",
        ),
        ("log = []", "log.append(loss.detach())", "the step itself changes `log`"),
        ("", "loss + time.perf_counter()", "calls `time.perf_counter`, which a replay would not (step(), line 15"),
        ("", "print('step')", "calls `print`"),
        ("", "open('log.txt', 'a').close()", "calls `"),
        ("log = open('log.txt', 'w')", "log.write('step')", "write`"),
        ("", "torch.save(1, 'one.pt')", "calls `torch.serialization.save`"),
        ("", "torch.manual_seed(0)", "manual_seed"),
        ("import logging", "logging.getLogger('mine').error('step')", "it calls"),
        ("", "loss = loss * globals()['weight']", "calls `globals`"),
        ("import IPython", "loss = loss * IPython.get_ipython().user_ns['weight']", ""),
        ("table = np.ones(10**6)", "loss = loss * float(table[0])", "`table`, which is too large to check"),
        (
            "import array; table = array.array('f', [1])",
            "loss = loss * table[0]",
            "reads `table`, which is of type array",
        ),
        ("scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 15)", "scheduler.step()", "changes `scheduler."),
    ],
)
@pytest.mark.filterwarnings("ignore:Detected call")
def test_a_step_that_a_graph_cannot_stand_in_for_runs_as_it_is(both, extra, inside, why):
    status = both(*cells(extra=extra, inside=inside))
    assert not status.replays and why in status.reasons[0]


def test_a_value_in_a_data_frame_is_never_frozen(both):
    pytest.importorskip("pandas")
    extra, inside = "import pandas; frame = pandas.DataFrame({'w': [1.0]})", "loss = loss * float(frame.loc[0, 'w'])"
    assert not both(*cells(extra=extra, inside=inside, between="frame.loc[0, 'w'] = 1.0 + (i > 25)")).replays


@pytest.mark.parametrize(
    "hook",
    [
        "nn.modules.module.register_module_forward_hook(lambda module, inputs, output: 0.9 * output)",
        "model[3].register_forward_hook(lambda module, inputs, output: 0.5 * output)",
        "model[3].weight.register_hook(lambda grad: -grad)",
        "register_optimizer_step_pre_hook(lambda *given: (model[3].weight.grad.neg_(), None)[1])",
    ],
)
def test_a_hook_that_is_added_later_runs(both, hook):
    extra = "from torch.optim.optimizer import register_optimizer_step_pre_hook"
    setup, loop = cells(extra=extra, between=f"handle = {hook} if i == 20 else handle if i else None")
    assert both(setup, loop + "\nhandle.remove()").replays >= 30


def test_a_tensor_is_not_taken_for_another_of_the_same_value(both):
    between = "w[0] = w[0].clone() if i == 10 else w[0]; w[0].fill_(1 + (i > 25))"
    assert both(*cells(extra="w = [torch.ones(1).to(device)]", inside="loss = loss * w[0][0]", between=between)).replays


def test_a_print_that_begins_late_is_not_lost(both, capsys):
    status = both(*cells(extra="loud = False", inside="if loud: print('late')", between="loud = i >= 30"))
    assert capsys.readouterr().out.count("late") == 2 * 10 and status.replays == 27


@pytest.mark.full
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "BertForMaskedLM", "LlamaForCausalLM"])
def test_the_guard_follows_a_hugging_face_model(name):
    transformers = pytest.importorskip("transformers")
    kind, x = getattr(transformers, name), torch.randint(100, (2, 8))
    config = kind.config_class(num_hidden_layers=1, hidden_size=16, num_attention_heads=2, use_cache=False)
    model, trace = kind(config), CallTrace()
    model(input_ids=x, labels=x)
    with trace.active():
        model(input_ids=x, labels=x).loss.backward()
    guard = Guard([("model", model)], Limits(200_000, 2**20, "cpu"), trace)
    model(input_ids=x, labels=x)
    assert (trace.effect, guard.blind_spot, guard.change()) == ("", "", "")
    config.use_cache = True
    assert "use_cache" in guard.change()


def test_a_number_as_an_argument(both):
    assert "`scale` is new in every call" in both(*cells(call="step(x, y, 1 + i / 10)")).reasons[0]
    assert both(*cells(call="step(x, y=y, scale=1.0 + i % 2)")).graphs == 2


def test_the_number_of_graphs_is_bounded(both):
    status = both(*cells(extra="batches *= 2", call="step(x[: 2 + i % 5], y[: 2 + i % 5])"))
    assert status.graphs == 4 and status.replays > 45 and "has its 4 graphs" in status.reasons[0]


def test_train_and_eval_each_keep_their_graph(both):
    status = both(*cells(between="model.train(i // 5 % 2 == 0)"))
    assert (status.graphs, status.reasons) == (2, []) and status.replays >= 35


def test_freezing_a_layer_and_loading_a_state_are_followed(both):
    between = (
        "i == 15 and model[3].requires_grad_(False); i == 28 and "
        "optimizer.load_state_dict(__import__('copy').deepcopy(optimizer.state_dict()))"
    )
    assert both(*cells(between=between)).replays >= 30


@pytest.mark.parametrize("inside", [True, False], ids=["update inside", "update outside"])
@pytest.mark.parametrize("to_none", [True, False])
def test_gradient_accumulation(both, inside, to_none):
    update = f"optimizer.step(); optimizer.zero_grad({to_none})"
    step = f"""
@wrap
def step(x, y, update):
    loss = F.mse_loss(model(x), y)
    loss.backward()
    if update:
        {update}
    return loss
"""
    loop = (
        f"for i, (x, y) in enumerate(batches):\n    kept.append(step(x, y, {inside} and i % 3 == 2))\n    if "
        f"{not inside} and i % 3 == 2: {update}"
    )
    status = both(cells()[0] + step, loop)
    assert status.replays >= 25 and not status.reasons


def test_an_output_that_still_needs_backward_is_not_graphed(both):
    loop = (
        "for x, y in batches:\n    kept.append(step(x)); kept[-1].sum().backward(); optimizer.step(); "
        "optimizer.zero_grad()"
    )
    assert "still need a backward" in both(cells()[0] + "step = wrap(lambda x: model(x))", loop).reasons[0]


def test_nested_arguments_and_results_and_an_input_changed_in_place(both):
    step = (
        "model.eval()\nstep = wrap(torch.no_grad()(lambda batch: {'out': model(batch['x'].mul_(2)), 'kind': 'logits'}))"
    )
    loop = (
        "for x, y in batches:\n    result = step({'x': x}); kept += [result['out'], x]; assert result['kind'] == "
        "'logits'"
    )
    assert both(cells()[0] + step, loop).replays == 37


def test_an_attribute_is_not_taken_for_the_variable_of_its_name(both):
    setup, loop = cells(inside="loss = types.SimpleNamespace(loss=loss, i=1).loss", call="loss := step(x, y)")
    assert both(setup + "loss = None", loop).replays == 37


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_attention_and_its_seed_on_the_host(both, graph_device, dropout):
    needs_gpu(graph_device)
    attend = (
        f"q = model[0](x)[None, None]; loss = loss + F.scaled_dot_product_attention(q, q, q, None, {dropout}).mean()"
    )
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        assert both(*cells(inside=attend)).replays == 37


def test_a_method_is_not_held_up_by_attributes_that_it_never_reads(both):
    trainer = """
class Trainer:
    def __init__(self):
        self.net, self.optimizer, self.seen = model, optimizer, 0
    @wrap
    def step(self, x, y):
        self.optimizer.zero_grad()
        loss = F.mse_loss(self.net(x), y)
        loss.backward()
        self.optimizer.step()
        return loss
trainer, step = Trainer(), Trainer.step
"""
    assert both(cells()[0] + trainer, cells(between="trainer.seen += 1", call="trainer.step(x, y)")[1]).replays == 37


def test_an_overflowed_step_is_skipped(both, notebook):
    step = """
scaler = torch.amp.GradScaler(device, init_scale=64)
batches[20][1][0] = 1e9
@wrap
def step(x, y):
    optimizer.zero_grad()
    with torch.autocast(device, torch.float16):
        loss = F.mse_loss(model(x), y)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    return loss
"""
    assert both(cells()[0] + step, cells()[1]).replays >= 36
    assert notebook["scaler"].get_scale() == 32 and {
        float(s["step"]) for s in notebook["optimizer"].state.values()
    } == {39}


@pytest.mark.parametrize("magic", ["profile_fit", "tc_check", "compile_bench --backend eager --budget 0.2"])
def test_the_other_tools_see_through_it(notebook, graph_device, magic):
    setup, loop = cells()
    notebook.run(f"device, wrap = '{graph_device}', nbperf.graphed\n{setup}\n{loop}")
    before = notebook["model"][1].num_batches_tracked.item()
    report = notebook.magic(magic, loop)
    assert notebook["model"][1].num_batches_tracked == before + 40 * (report.kind != "compile_bench")
    assert report.kind != "profile_fit" or report.steps == 40
    assert report.kind != "tc_check" or {op.module for op in report.ops} == {"0", "3"}


def test_without_cuda_it_just_calls_the_function():
    step = nbperf.graphed(max_graphs=1)(lambda x, *, by: x * by)
    assert [step(torch.ones(1), by=i).item() for i in range(9)] == list(range(9)) and step.status.replays == 0
    for misuse in ({"fn": 3}, {"max_graphs": 0}):
        with pytest.raises(nbperf.NbperfError):
            nbperf.graphed(**misuse)


@pytest.mark.parametrize("build", [lambda w: torch.optim.AdamW(w, 1e-2), lambda w: torch.optim.SGD(w, 0.1, 0.9)])
def test_fuse_keeps_state_and_scheduler_across_a_change_of_layout(build):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    first, x, results = nn.Conv2d(3, 4, 3).to(device).double(), torch.randn(2, 3, 5, 5).to(device).double(), []
    for fuses in (False, True):
        model = copy.deepcopy(first)
        optimizer = build(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for i in range(6):
            if fuses and i in (2, 3):
                model.to(memory_format=torch.channels_last)
                nbperf.fuse(optimizer)
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            scheduler.step()
        results.append(model.weight.detach())
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6)
    assert pickle.loads(pickle.dumps(optimizer.state_dict()))["param_groups"][0]["fused"]
    with pytest.raises(nbperf.NbperfError, match="Cannot fuse this RMSprop"):
        nbperf.fuse(torch.optim.RMSprop(model.parameters()))
    with pytest.warns(UserWarning, match="duplicate"), pytest.raises(nbperf.NbperfError, match="listed once"):
        nbperf.fuse(torch.optim.Adam([model.weight] * 2))
