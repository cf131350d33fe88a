import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from nbperf.speedups import attention, narrow_layers
from nbperf.speedups.calls import Call
from nbperf.speedups.causal_masks import CausalMasks

#: From q, k and v, with `s` as the scaled scores. `hide` hides all of one row, and `future` none.
FUSED = {
    "no mask": "s.softmax(-1) @ v",
    "a causal mask": "torch.matmul(F.softmax(s.masked_fill(future, -math.inf), dim=-1), v)",
    "a hidden row": "s.masked_fill(hide, -3e4).softmax(-1) @ v",
    "a hidden row of NaN": "(s.masked_fill(hide, -math.inf).softmax(-1) @ v.detach()).detach().nan_to_num(7) + v",
    "a mask in place": "s.mul_(2).masked_fill_(future, torch.finfo(s.dtype).min); s.softmax(s.dim() - 1) @ v",
    "a bias": "s += future * -1e4 + k[0, 0, :, 0].detach(); s.softmax(-1) @ v",
    "casts": "F.softmax(s.float(), -1, dtype=torch.float32).to(v.dtype).type_as(q) @ v",
    "a scale that is learned": "(s / v.abs().mean()).softmax(-1) @ v",
    "dropout in evaluation": "F.dropout(s.softmax(-1), 0.5, training=False) @ v",
    "three dimensions": "torch.bmm((0.3 * q[0].bmm(k[0].mT)).masked_fill(future, -3e4).softmax(2), v[0])",
    "a scale after the mask": "(s.masked_fill(future, -math.inf) / numpy.float32(2)).softmax(-1) @ v",
    "two masks": "s.masked_fill(future, -3e4).masked_fill(hide, -3e4).softmax(-1) @ v",
    "the mask first": "(future * -1e4 + s).float().softmax(-1).type_as(s) @ v",
    "einsum": "torch.einsum('b h i j, b h j d -> b h i d', torch.einsum('bhid,bhjd->bhij', q, k).mul(0.3).softmax(-1), v)",
    "shapes and devices": "(s + torch.ones(s.shape[-1], device=s.device).cumsum(0)).softmax(-1) @ v / s.size(1)",
}
#: Beside attention that is fused, so that the call goes through.
AS_WRITTEN = {
    "another dimension": "s.softmax(-2) @ v",
    "no softmax": "s.relu() @ v",
    "a mild fill": "s.masked_fill(future, -1.0).softmax(-1) @ v",
    "a scale after the softmax": "(s.softmax(-1) * 2) @ v",
    "a fill that a scale makes mild": "(s.masked_fill(future, -1e4) * 1e-4).softmax(-1) @ v",
    "another einsum": "torch.einsum('bhij,bhid->bhjd', s.softmax(-1), v) + torch.einsum('bhii,bhid->bhid', s, v)",
    "a learned bias": "(s + k[..., :5]).softmax(-1) @ v",
    "a key changed afterwards": "k = k.detach().clone(); s = q.detach() @ k.mT; k.zero_(); s.softmax(-1) @ v",
    "a mask changed afterwards": "s = s.detach().masked_fill(future, -3e4); future.fill_(False); s.softmax(-1) @ v",
    "scores changed afterwards": "p = s.softmax(-1); s.mul_(0); p @ v + s.sum()",
    "a row set by hand": "s[..., 0] = 3; s.softmax(-1) @ v",
    "a product without gradients": "torch.set_grad_enabled(False); s = q @ k.mT; torch.set_grad_enabled(True); s.softmax(-1) @ v",
    "the scores as a result": "torch.stack([s, s.softmax(-1)])",
    "an input changed between projections": "x = v.detach().clone(); y = F.linear(x, q[0, 0].detach()); x += 1; (y + F.linear(x, q[0, 0].detach())) * k[..., :1]",
}  # fmt: skip


class Attention(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.statements, _, self.result = code.rpartition("; ")

    def forward(self, q, k, v):
        future = torch.ones(5, 5, device=q.device).triu(1).bool()
        hide = future | (torch.arange(5, device=q.device) == 2)[:, None]
        names = {
            "math": math,
            "numpy": np,
            "torch": torch,
            "F": functional,
            "q": q,
            "k": k,
            "v": v,
            "future": future,
            "hide": hide,
            "s": q @ k.transpose(-2, -1) / 3,
        }
        exec(self.statements, names)
        return eval(self.result, names), (q @ k.mT).softmax(-1) @ v


def fused(call):
    return attention.run_fused(call, CausalMasks(()), {})


def outcome(code, device, run):
    torch.manual_seed(0)
    inputs = [torch.randn(2, 3, 5, 8, device=device, requires_grad=True) for _ in range(3)]
    with torch.autocast(device, torch.float16):
        value = run(Call.of(nn.Module.__call__, Attention(code), tuple(inputs), {}))[0]
    return value, torch.autograd.grad(value.float().square().sum(), inputs, allow_unused=True)


@pytest.fixture
def fusions(monkeypatch):
    found, kernel = [], attention._Attention.fused
    monkeypatch.setattr(attention._Attention, "fused", lambda *args: found.append(1) or kernel(*args))
    return found


@pytest.mark.parametrize("name", FUSED | AS_WRITTEN)
def test_outputs_and_gradients_are_those_of_the_code_as_written(graph_device, fusions, name):
    code = (FUSED | AS_WRITTEN)[name]
    found, expected = (outcome(code, graph_device, run) for run in (fused, Call.run))
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.03)
    assert len(fusions) == 1 + (name in FUSED)


def test_a_row_that_the_lowest_float16_hides_is_lost_as_in_float32(graph_device, fusions):
    code = "(s + hide.to(s.dtype) * torch.finfo(s.dtype).min).softmax(-1) @ v"
    found = outcome(code, graph_device, fused)[0]
    expected = outcome(code, graph_device, torch.autocast(graph_device, enabled=False)(Call.run))[0]
    torch.testing.assert_close(found.float(), expected, rtol=0.02, atol=0.03)
    assert len(fusions) == 2


#: What a call does with four layers, of which the first starts their one product.
WITH_LAYERS = {
    "all": "sum(layer(index, x) * index for index in range(4))",
    "some": "layer(0, x) * layer(2, x)",
    "one that is changed in place": "layer(0, x) * layer(1, x).view(-1).relu_().view(3, 5, 2) * layer(2, x)",
    "an input that changes": "layer(0, y := x * 1).detach() * layer(1, y.mul_(2))",
    "an input of 16 bits that changes": "layer(0, y := x.half()).detach() * layer(1, y.mul_(2))",
    "another autocast": "(layer(0, y := x.half()), torch.autocast(x.device.type, torch.bfloat16)(layer)(1, y))[1]",
    "one without gradients": "layer(0, y := x.half()) * torch.no_grad()(layer)(1, y)",
    "another bias": "layer(0, x) * F.linear(x, layers[1].weight, layers[2].bias)",
    "a single row": "layer(0, x[0, 0]) * layer(1, x[0, 0])",
    "a transposed input": "layer(0, y := x.transpose(0, 1)) * layer(3, y)",
}


@pytest.mark.parametrize("name", WITH_LAYERS)
def test_merged_layers_give_what_they_give_singly(graph_device, name):
    x, *leaves = (
        torch.randn(shape, device=graph_device, requires_grad=True) for shape in [(3, 5, 8), *[(2, 8), 2] * 4]
    )
    layers = list(map(narrow_layers.Layer, leaves[::2], leaves[1::2]))

    def forward(module, x):
        names = {"torch": torch, "F": functional, "x": x, "layers": layers}
        names["layer"] = lambda index, given: functional.linear(given, *layers[index])
        return eval(WITH_LAYERS[name], names), (x @ x.mT).softmax(-1) @ x

    def outcome(run):
        with torch.autocast(graph_device, torch.float16, cache_enabled=False):
            value = run(Call.of(forward, None, (x,), {}))[0]
        return value, torch.autograd.grad(value.float().sum(), [x, *leaves], allow_unused=True)

    merged = outcome(lambda call: attention.run_fused(call, CausalMasks(()), {id(leaves[0]): layers}))
    torch.testing.assert_close(merged, outcome(Call.run), rtol=0.02, atol=0.1)


def test_dropout_keeps_its_rate(graph_device, fusions):
    code = "F.dropout((s * 1e-9).softmax(-1), 0.25) @ torch.eye(5, device=v.device).expand(2, 3, 5, 5) + 0 * v.sum()"
    weights = outcome(code, graph_device, fused)[0]
    assert len(fusions) == 2 and 0.15 < (weights == 0).float().mean() < 0.35
    assert weights.max().item() == pytest.approx(0.2 / 0.75, rel=0.01)


def test_weights_that_are_fused_cannot_be_used_again(graph_device):
    with pytest.raises(attention.NotFused, match="used elsewhere"):
        outcome("p = s.softmax(-1); p @ v + p.sum()", graph_device, fused)
