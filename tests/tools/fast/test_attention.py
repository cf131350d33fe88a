"""Attention that is written out, under fast."""

from unittest import mock

import pytest

from nbperf.speedups import attention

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
