"""Attention that is written out, under fast."""

from unittest import mock

import pytest

from nbperf.speedups import attention, narrow_layers, recipes
from nbperf.speedups.guard.call_trace import Strayed

ATTENDS = """
Net.hidden = lambda self, h: attend(*h.view(-1, 1, 4, 8).expand(-1, 3, 4, 8).roll(1, 3).unbind(1)).flatten(1) + h
model.register_buffer("future", torch.ones(4, 4, device=device).triu(1))
def attend(q, k, v):
    weights = (q @ k.transpose(1, 2) / 3).masked_fill(model.future == 1, float("-inf")).softmax(-1)
    return {}
"""


@pytest.mark.parametrize("options", ["", "--gpu T4"])
def test_it_is_fused_and_trains_the_same(twins, graphs, options):
    assert ("fused attention", "model") in twins(ATTENDS.format("weights @ v"), exact=False, options=options).applied


def test_it_stays_as_written_under_exact(twins):
    assert "fused attention" not in twins(ATTENDS.format("weights @ v")).names


def test_weights_that_are_used_again_leave_the_rest_of_the_recipe(twins):
    result = twins(ATTENDS.format("weights @ v * weights[..., :1]"), exact=False)
    assert "used elsewhere" in result.reasons
    assert "bfloat16 autocast" in result.names and "fused attention" not in result.names


@pytest.mark.parametrize("options", ["", "--gpu T4"])
def test_a_line_that_only_the_short_batch_runs_gets_its_gradients(twins, graphs, options):
    before = "shift = nn.Parameter(torch.zeros(8, device=device)); opt.add_param_group({'params': [shift]})"
    before += ATTENDS.replace("    return", "    if len(q) < 8:\n        v = v + shift\n    return").format(
        "weights @ v"
    )
    cell = twins.loop(step=twins.step + "print(shift.grad is None)\n")
    assert "fused attention" in twins(before, cell, exact=False, options=options).names


@pytest.mark.parametrize("options", ["", "--gpu T4"])
def test_a_late_second_derivative_is_right(twins, graphs, options):
    penalty = "if epoch == 4: loss = loss + torch.autograd.grad(loss, model.body[0].weight, create_graph=True)[0].square().sum()\n"
    cell = twins.loop("pass", twins.step.replace("loss.back", penalty + "loss.back"))
    before = ATTENDS.format("weights @ v").replace('float("-inf")', "-1e9")  # Too much for float16.
    assert "fused attention" in twins(before, cell, exact=False, options=options).names


def test_weights_that_are_kept_by_a_branch_within_one_line_are_real(twins, graphs):
    before = ATTENDS.replace("    return", "    if len(q) == 2: model.kept = weights\n    return").format("weights @ v")
    cell = twins.loop() + "model(x[:2].to(device)); print(model.kept.dtype, model.kept.device)"
    assert "fused attention" in twins(before, cell, exact=False).names


def test_a_checkpoint_by_a_branch_within_one_line_is_not_fused(twins, graphs):
    before = ATTENDS.format("weights @ v") + "from torch.utils.checkpoint import checkpoint\ninner = attend\n"
    before += (
        "def attend(*qkv): return checkpoint(inner, *qkv, use_reentrant=False) if len(qkv[0]) == 2 else inner(*qkv)"
    )
    cell = twins.loop() + "model(x[:2].to(device)).sum().backward()"
    assert "fused attention" in twins(before, cell, exact=False).names


CHANGES = {
    "nothing": ("", "pass", {True}),
    "the buffer, unseen by torch": ("", "if epoch == 4: model.future.data.copy_(model.future.T.clone())", {True, False}),
    "the batch": ("| (q[:1, :, :4].detach() > 0.5 + 9 * (epoch_now < 4))", "epoch_now = epoch", {False}),
}  # fmt: skip


@pytest.mark.parametrize("name", CHANGES)
def test_a_mask_is_taken_as_causal_only_while_it_is(twins, graphs, monkeypatch, name):
    more, epoch, expected = CHANGES[name]
    kernel = mock.Mock(wraps=attention.functional.scaled_dot_product_attention)
    monkeypatch.setattr(attention.functional, "scaled_dot_product_attention", kernel)
    before = ATTENDS.format("weights @ v * 3")
    before = before.replace('model.future == 1, float("-inf")', f"(model.future == 1) {more}, -3e4")
    assert "fused attention" in twins(before, twins.loop(epoch), exact=False).names
    full_batches = [each.args for each in kernel.call_args_list if len(each.args[0]) == 8]
    assert {args[5] for args in full_batches} == expected


HEADS = """
model.parts = nn.ModuleList(nn.Linear(8, 4, bias={bias}) for _ in range(6)).to(device)
opt = torch.optim.SGD(model.parameters(), 0.02, 0.5, weight_decay=0.5)
def head(index, x):
    q, k, v = model.parts[3 * index : 3 * index + 3]
    queries, keys = q(x), k(x)
    {between}
    values = {value}
    return (queries @ keys.mT).softmax(-1) @ values
def hidden(self, h):
    x = h.view(-1, 4, 8) + 0
    heads = [head(index, x) for index in range({count})]
    return h + torch.cat([{joined}], -1).flatten(1)
Net.hidden = hidden
{more}
"""
USUAL = {"bias": False, "between": "", "value": "v(x)", "count": 2, "joined": "heads[0], heads[-1]", "more": ""}
#: What differs from the usual, and how many layers then run as one.
MERGED = {
    "nothing": ({}, {6}),
    "biases": ({"bias": True}, {6}),
    "a result that is reshaped": ({"value": "v(x).view(-1).view(-1, 4, 4)"}, {6}),
    "an input without its gradient": ({"value": "v(x.detach())"}, {6}),
    "an input that changes": ({"between": "x.data.mul_(0.5)", "more": "model.requires_grad_(False).head.requires_grad_()"}, set()),
    "a frozen layer": ({"more": "model.parts[0].requires_grad_(False)"}, {5}),
    "a layer under no_grad": ({"value": "torch.no_grad()(v)(x)"}, {4}),
    "a head that is dropped": ({"joined": "heads[0], heads[0]"}, set()),
    "a layer that is used twice": ({"value": "(v(x) + v(x))"}, {6}),
    "a layer that is written as a product": ({"value": "x @ v.weight.T"}, {6}),
    "a bias by name": ({"bias": True, "value": "F.linear(x, v.weight, bias=v.bias)"}, {6}),
}  # fmt: skip


@pytest.fixture
def merged(monkeypatch):
    """Gives the sizes of the groups that have run as one."""
    monkeypatch.setattr(narrow_layers, "_as_one", spy := mock.Mock(wraps=narrow_layers._as_one))
    return lambda: {len(each.args[1]) for each in spy.call_args_list}


@pytest.mark.parametrize("name", MERGED)
def test_the_heads_layers_run_as_one_and_train_the_same(twins, graphs, merged, name):
    changes, sizes = MERGED[name]
    assert "fused attention" in twins(HEADS.format(**USUAL | changes), exact=False, tolerance=0.03).names
    assert merged() == sizes


def test_a_model_whose_first_recipe_strays_still_gets_its_graphs(twins, monkeypatch):
    monkeypatch.setattr(recipes, "run_fused", mock.Mock(side_effect=Strayed))
    assert "CUDA graphs" in twins(ATTENDS.format("weights @ v"), exact=False).names


@pytest.mark.parametrize(
    "changes", [{"count": "1 + (len(h) == 8)"}, {"joined": "heads[0], heads[len(h) == 8]"}], ids=["skipped", "dropped"]
)
def test_a_head_that_a_short_batch_does_without_gets_no_gradient(twins, graphs, merged, changes):
    cell = twins.loop(step=twins.step + "print(model.parts[5].weight.grad is None)\n")
    result = twins(HEADS.format(**USUAL | changes), cell, exact=False)
    assert "fused attention" in result.names and not result.reasons and merged() == {6}


def test_a_head_whose_output_is_no_longer_used_gets_no_gradient(twins, graphs, merged):
    more = "def forward(self, x):\n    h = self.body(x).view(-1, 4, 8)\n    return head(0, h), head(1, h)\nNet.forward = forward"
    step = twins.step.replace("model(x.to(device))", "sum(model(x.to(device))[: 1 + (epoch < 5)]).mean(1)")
    cell = twins.loop(step=step + "print(model.parts[5].weight.grad is None)\n")
    assert "fused attention" in twins(HEADS.format(**USUAL | {"more": more}), cell, exact=False).names
    assert merged() == {6}


def test_merged_heads_have_a_second_derivative(twins, graphs, merged):
    penalty = "if epoch == 4: loss = loss + 30 * torch.autograd.grad(loss, model.body[0].weight, create_graph=True)[0].square().sum()\n"
    twins(HEADS.format(**USUAL), twins.loop(step=twins.step.replace("loss.back", penalty + "loss.back")), exact=False)
    assert merged() == {6}
