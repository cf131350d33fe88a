"""16 bits stay away from values that become angles, and from nothing else."""

from unittest import mock

import pytest

from nbperf.speedups import angles

HALF = "bfloat16 autocast"
WAVES = """
import math
rates = torch.linspace(0.1, 1, 32, device=device)[None]
def angle(h): return h.new_full((len(h), 1), 901).float() @ rates
def wave(h): return h + angle(h).sin()
class Wave(nn.Module):
    def forward(self, h): return wave(h)
"""
RARE_SHAPE = """
with torch.no_grad():
    for step in range(60):
        seen.append(model(data.x[: 40 if step > 30 and step % 7 == 0 else 68].to(device)))
"""


def hidden(*lines):
    return WAVES + "def hidden(self, h):\n" + "".join(f"    {line}\n" for line in lines) + "Net.hidden = hidden\n"


def using(twins, outputs):
    return twins.step.replace("model(x.to(device))", outputs.replace("OUT", "model(x.to(device))"))


@pytest.mark.parametrize(
    ("angle", "is_rounded"),
    [("t.to(h.dtype) * rates", True), ("t.type_as(h).float() * rates", True), ("t @ rates[None]", True), ("t * rates", False)],
)  # fmt: skip
def test_16_bits_are_not_used_where_they_would_round_an_angle(twins, angle, is_rounded):
    before = "rates = torch.linspace(0.1, 1, 32, device=device)\n"
    before += (
        f"def forward(self, x, t):\n    h = self.body[0](x)\n    return self.head(h + ({angle}).sin().to(h.dtype))\n"
    )
    cell = "with torch.no_grad():\n    for step in range(40):\n        t = torch.full((68, 1), 0.0 if step < 30 else 901.0)\n"
    cell += "        seen.append(model(data.x.to(device), t.to(device)))"
    result = twins(before + "Net.forward = forward", cell, exact=False)
    assert ("bfloat16 autocast" not in result.names) == ("goes into `sin`" in result.reasons) == is_rounded


def test_16_bits_end_where_a_later_line_takes_an_angle(twins):
    result = twins(
        hidden("if late:", "    h = h % 100.0 * 0 + h", "return h"), twins.loop("late = epoch > 2"), exact=False
    )
    assert HALF in result.names and "goes into `remainder`" in result.reasons


@pytest.mark.parametrize(
    ("lines", "more"),
    [
        (["if len(h) == 40:", "    h = h + angle(h).sin()", "return h"], ""),
        (["return h + torch.sin(angle(h)) if len(h) == 40 else h"], ""),
        (["return wave(h) if len(h) == 40 else h"], ""),
        (["return self.bend(h) if len(h) == 40 else h"], "Net.bend = lambda self, h: wave(h)"),
        (["return self.by_size[len(h) == 40](h)"], "model.by_size = nn.ModuleList([nn.Identity(), Wave()])"),
        (["return wave(h) if late.item() else h"], "late = torch.zeros((), device=device)"),
    ],
)
def test_an_angle_that_only_some_calls_take_is_not_rounded(twins, graphs, lines, more):
    cell = (
        RARE_SHAPE.replace("        seen", "        late.fill_(step == 50)\n        seen")
        if "late" in more
        else RARE_SHAPE
    )
    twins(hidden(*lines) + more, cell, exact=False, tolerance=0.05)


@pytest.mark.parametrize(
    "lines",
    [
        ["if self.is_wavy:", "    h = wave(h)", "return h"],
        ["return h * self.head.frac"],
        ["return h + cos(h, h)[:, None]"],
        ["return h * len(frac)"],
    ],
    ids=["an option that is off", "an attribute", "a similarity", "an array"],
)
def test_a_sine_that_is_never_taken_leaves_16_bits_on(twins, lines):
    assert (
        HALF
        in twins(
            hidden(*lines)
            + "model.is_wavy, model.head.frac, cos, frac = False, 0.5, nn.CosineSimilarity(), np.ones(2)",
            exact=False,
        ).names
    )


def test_a_shape_that_leads_to_unchecked_lines_runs_as_written(twins, graphs):
    before = hidden("if len(h) == 40:", "    h = h + angle(h) % 6.28", "return h")
    assert HALF in twins(before, RARE_SHAPE, exact=False, tolerance=0.05).names


@pytest.mark.parametrize("rare_step", [2, 3])
def test_nor_is_a_line_trusted_that_only_the_audit_has_run(twins, graphs, rare_step):
    before = hidden("if len(h) == 40:", "    h = h + angle(h) % 6.28", "return h")
    twins(before, RARE_SHAPE.replace("step > 30", f"step == {rare_step} or step > 30"), exact=False, tolerance=0.05)


@pytest.mark.parametrize("rare_step", [2, 3, 30])
def test_a_harmless_line_of_a_rare_shape_leaves_16_bits_on(twins, rare_step):
    cell = RARE_SHAPE.replace("step > 30", f"step == {rare_step} or step > 30")
    result = twins(hidden("if len(h) == 40:", "    h = h * 2", "return h"), cell, exact=False)
    assert HALF in result.names and not result.reasons


@pytest.mark.parametrize("sine", ["torch.sin", "sin", "self.sin"])
def test_16_bits_are_not_used_in_a_child_whose_parent_takes_an_angle(twins, sine):
    result = twins(hidden("print()", f"return h + {sine}(h.detach())") + "sin = model.sin = torch.sin", exact=False)
    assert ("CUDA graphs", "model.body") in result.applied and HALF not in result.names


@pytest.mark.parametrize("outputs", ["(OUT * 8).cos()", "field(OUT)"])
def test_16_bits_are_not_used_for_outputs_that_become_angles(twins, outputs):
    before = """
    class Field(nn.Linear):
        def forward(self, points): return super().forward(points.cos())
    field = Field(4, 4).to(device)
    """
    warm = "for _ in range(12): field(torch.ones(8, 4, device=device, requires_grad=True)).sum().backward()\n"
    result = twins(before, warm + twins.loop(step=using(twins, outputs)), exact=False)
    assert ("CUDA graphs", "model") in result.applied and (HALF, "model") not in result.applied
    assert "goes into `cos`" in result.reasons


def test_nor_for_such_outputs_without_gradients(twins):
    before = "def encode(points): return torch.sin(points * 512)"
    cell = "with torch.no_grad():\n    for step in range(40):\n        seen.append(encode(model(data.x.to(device))))"
    assert HALF not in twins(before, cell, exact=False, tolerance=0.01).names


def test_the_search_for_sines_leaves_data_alone(twins):
    before = "class Rows(list):\n    def __iter__(self): print('read'); return super().__iter__()\nrows = Rows([1])"
    cell = "with torch.no_grad():\n    for step in range(30): seen.append(model(data.x.to(device)) * rows[0])"
    assert HALF in twins(before, cell, exact=False).names


@pytest.mark.parametrize("exact", [True, False])
def test_the_loss_is_searched_once_for_all_outputs(twins, monkeypatch, exact):
    monkeypatch.setattr(angles, "on_the_way", search := mock.Mock(return_value=set()))
    before = "Net.forward = lambda self, x: [h * n for h in [self.head(self.body(x))] for n in range(20)]"
    twins(before, twins.loop(step=twins.step.replace("model(x.to(device))", "sum(model(x.to(device))) / 200")), exact)
    assert search.call_count == 0 if exact else 0 < search.call_count < 5


def test_the_search_keeps_no_variable_alive(twins):
    before = """
    def run():
        for _ in range(20):
            batch = torch.randn(8, 16).to(device)
            kept.append(weakref.ref(extra := torch.zeros(1)))
            with torch.no_grad(): model(batch + len(extra))
        seen.append(sum(each() is not None for each in kept))
    kept = []
    """
    assert HALF in twins(before, "run()", exact=False).names


def test_kept_losses_do_not_keep_a_function_alive(twins):
    before = """
    import gc, nbperf
    def train():
        net, losses = Net().to(device), []
        with nbperf.fast():
            for x, y in [*loader] * 2:
                losses.append(net(x.to(device)).sum())
                losses[-1].backward()
        return weakref.ref(net)
    """
    assert twins.outcome("", before, "net = train(); gc.collect(); seen.append(net() is None)")[0][3] == [True]


def test_a_sine_that_gets_nothing_rounded_leaves_16_bits_on(twins):
    before = (
        WAVES
        + """
class Placed(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("cos", torch.arange(32.0).cos())
    def hidden(self, h): return h * self.cos
    def sample(self, t): return wave(t)
model = Placed().to(device)
opt = torch.optim.SGD(model.parameters(), lr=0.02)
"""
    )
    step = "x = x * torch.cos(torch.ones(1))\n" + twins.step
    assert HALF in twins(before, twins.loop(step=step), exact=False).names
    cell = "with torch.no_grad():\n    for step in range(40):\n        seen.append(model(data.x.to(device) * math.cos(step)))"
    assert HALF in twins(before, cell, exact=False).names
