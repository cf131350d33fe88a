"""Loops that live on small differences between calls keep all digits."""

import pytest

HALF = "bfloat16 autocast"
CURVE = """
model = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)).to(device)
opt, X = torch.optim.SGD(model.parameters(), 0.01), torch.linspace(-1, 1, 256, device=device)[:, None]
def closure():
    opt.zero_grad()
    loss = F.mse_loss(model(X), X**3 - X**2)
    loss.backward()
    return loss
"""
SCIPY = """
from scipy.optimize import minimize
def at(values):
    for weight, part in zip(model.parameters(), torch.tensor(values).split([each.numel() for each in model.parameters()])):
        weight.data.copy_(part.view_as(weight))
    return closure().item(), torch.cat([each.grad.flatten() for each in model.parameters()]).double().cpu().numpy()
minimize(at, nn.utils.parameters_to_vector(model.parameters()).tolist(), jac=True, method="L-BFGS-B")
"""
LBFGS = "solver = torch.optim.LBFGS(model.parameters(), line_search_fn='strong_wolfe')\nfor _ in range(10): solver.step(closure)\n"


@pytest.mark.parametrize("first", [0, 20])
@pytest.mark.parametrize("solving", [LBFGS, SCIPY], ids=["torch", "scipy"])
def test_a_solver_gets_as_far(twins, first, solving):
    if solving is SCIPY:
        pytest.importorskip("scipy")
    cell = f"for _ in range({first}): opt.step(closure)\n{solving}seen.append(closure().item())"
    (loss,) = twins.outcome("%%fast -q -o report\n", CURVE, cell)[0][3]
    report = twins.notebook["report"]
    assert loss < 4e-5 and "needs all digits" in str(report)
    assert (HALF in {each.name for each in report.applied}) == bool(first)


@pytest.mark.parametrize(
    "slope",
    ["(model(X + 1e-3) - model(X - 1e-3)) / 2e-3", "(model(X + 1e-3) - torch.no_grad()(model)(X)) / 1e-3"],
    ids=["central", "one side without gradients"],
)
def test_finite_differences(twins, slope):
    step = f"opt.zero_grad(); edge = model(X[:1] * 0); slope = {slope}; seen.append(slope.detach())\n"
    step += "    (1e-3 * slope.square().mean() + edge.sum()).backward(); opt.step()"
    result = twins(CURVE, f"for _ in range(20):\n    {step}", exact=False, tolerance=0.01)
    assert "CUDA graphs" in result.names and "nearly the same inputs" in result.reasons


@pytest.mark.parametrize("other", ["x", "x.flip(0)", "x + 0.3 * torch.randn_like(x)"])
def test_other_pairs_of_calls_keep_16_bits(twins, other):
    step = twins.step.replace("model(x.to(device))", f"(model(x.to(device)) + model(({other}).to(device))) / 2")
    assert HALF in twins("", twins.loop(step=step), exact=False).names


@pytest.mark.parametrize("points", ["X", "torch.rand_like(X)"])
def test_finite_differences_from_one_line_without_gradients(twins, points):
    cell = f"with torch.no_grad():\n    for _ in range(20):\n        x = {points}\n"
    cell += "        high, low = [model(x + step) for step in (1e-3, -1e-3)]\n        seen.append((high - low) / 2e-3)"
    assert "nearly the same inputs" in twins(CURVE, cell, exact=False, tolerance=0.01).reasons


@pytest.mark.parametrize("trains", [True, False])
def test_finite_differences_that_begin_in_mid_run(twins, trains):
    cell = f"""
    torch.set_grad_enabled({trains})
    for step in range(50):
        out = model(torch.rand_like(X))
        if step >= 40:
            out = (model(X + 1e-3) - model(X - 1e-3)) / 2e-3
            seen.append(out.detach())
        if out.requires_grad: torch.autograd.grad(out.sum(), model[0].bias)
    torch.set_grad_enabled(True)
    """
    result = twins(CURVE, cell, exact=False, tolerance=0.01)
    assert HALF in result.names and "nearly the same inputs" in result.reasons


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("pair", ["model(x + h), model(x - h)", "[model(x + each) for each in (h, -h)]"])
def test_finite_differences_whose_step_shrinks(twins, trains, pair):
    cell = f"""
    torch.set_grad_enabled({trains})
    for step in range(50):
        x, h = torch.rand_like(X), 0.05 * 0.9 ** max(0, step - 20)
        high, low = {pair}
        seen += [(high - low).detach() / (2 * h)] * (h < 0.003)
        if high.requires_grad: torch.autograd.grad((high - low).sum(), model[0].bias)
    torch.set_grad_enabled(True)
    """
    result = twins(CURVE, cell, exact=False, tolerance=0.01)
    assert HALF in result.names and "nearly the same inputs" in result.reasons


def test_a_sampler_keeps_16_bits(twins):
    cell = "x = X.clone()\nwith torch.no_grad():\n    for _ in range(40): x += 0.01 * model(x)\nseen.append(x)"
    assert HALF in twins(CURVE, cell, exact=False).names


def test_channels_last_stays(twins):
    before = (
        "model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh()).to(device); X = torch.randn(4, 3, 8, 8, device=device)"
    )
    result = twins(before, "for _ in range(20): (model(X + 1e-3) - model(X)).sum().backward()", exact=False)
    assert "channels_last" in result.names and HALF not in result.names


@pytest.mark.parametrize(
    "extra", ["torch.rand(4).to(device, torch.float8_e4m3fn)", "torch.rand(2**18).to(device).expand(2**18, -1)"]
)
def test_any_argument_can_be_compared(twins, extra):
    before = "Net.forward = lambda self, x, extra: self.head(self.body(x))"
    result = twins(
        before, f"for _ in range(2): seen.append(model(data.x.to(device), {extra}).sum().item())", exact=False
    )
    assert not result.reasons


@pytest.mark.parametrize(
    ("after", "compares"),
    [("plan.step(loss)", True), ("if has_settled(loss): break", True), ("if step % 10 == 0: print(step)", False)],
)
def test_a_loop_that_compares_its_losses_on_one_batch(twins, after, compares):
    before = (
        CURVE + "plan = torch.optim.lr_scheduler.ReduceLROnPlateau(opt)\ndef has_settled(loss): return loss > seen[0]"
    )
    cell = f"for step in range(30):\n    seen.append(loss := opt.step(closure).item())\n    {after}"
    result = twins(before, cell, exact=False, tolerance=1e-3 if compares else None)
    assert (HALF not in result.names) == ("losses on one batch" in result.reasons) == compares


def test_comparing_losses_of_changing_batches_keeps_16_bits(twins):
    assert HALF in twins("", twins.loop(step=twins.step + "if loss < 0: break\n"), exact=False).names
