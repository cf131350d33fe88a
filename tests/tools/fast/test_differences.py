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
FIELD = CURVE + "model[0], model[-1], X = nn.Linear(16, 64), nn.Linear(64, 16), torch.rand(256, 16, device=device)\n"
FIELD += "model.to(device)\n"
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
    result = twins(FIELD, cell, exact=False, tolerance=0.01)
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
    result = twins(FIELD, cell, exact=False, tolerance=0.01)
    assert HALF in result.names and "nearly the same inputs" in result.reasons


def test_a_sampler_keeps_16_bits(twins):
    cell = "x = X.clone()\nwith torch.no_grad():\n    for _ in range(40): x += 0.01 * model(x)\nseen.append(x)"
    assert HALF in twins(FIELD, cell, exact=False).names


@pytest.mark.parametrize(
    "slope",
    ["torch.diff(u[:, 0])[1:] / h", "F.conv1d(u.T, torch.tensor([[[-0.5, 0, 0.5]]], device=device))[0] / h"],
    ids=["neighbours", "a stencil"],
)
def test_differences_on_a_grid(twins, graphs, slope):
    cell = f"""
    t, h = torch.linspace(0, 2, 1001, device=device)[:, None], 0.002
    for _ in range(40):
        u = model(t)
        loss = ({slope} + u[1:-1, 0]).square().mean() + (u[0] - 1).square().sum()
        opt.zero_grad(); loss.backward(); opt.step()
    seen.append(loss.item())
    """
    assert "too much of the loss" in twins(CURVE, cell, exact=False, tolerance=0.02).reasons


@pytest.mark.parametrize(("noise", "is_close"), [(1e-4, True), (0.1, False)])
def test_16_bits_end_once_a_regression_is_as_close_as_their_rounding(twins, noise, is_close):
    cell = f"""
    for step in range(150):
        x = torch.rand_like(X)
        y = F.linear(x, *model.parameters()).detach() + (1 if step < 100 else {noise}) * torch.randn_like(x)
        opt.zero_grad(); loss = F.mse_loss(model(x), y); loss.backward()
    seen.append(loss.log().item())
    """
    result = twins(
        FIELD + "model = nn.Sequential(nn.Linear(16, 16)).to(device); opt = torch.optim.SGD(model.parameters())",
        cell,
        exact=False,
        tolerance=0.01,
    )
    assert HALF in result.names and ("too much of the loss" in result.reasons) == is_close


@pytest.mark.parametrize(("shift", "is_near"), [(1e-3, True), (0, False), (0.3, False)])
def test_differences_within_one_batch_without_gradients(twins, shift, is_near):
    cell = "with torch.no_grad():\n    for _ in range(20):\n        x = torch.rand_like(X)\n"
    cell += f"        high, low = model(torch.cat([x + {shift}, x - {shift}])).chunk(2)\n"
    result = twins(FIELD, cell + f"seen.append((high - low) / {shift or 1})", exact=False)
    assert (HALF not in result.names) == ("same rows of a batch" in result.reasons) == is_near


@pytest.mark.parametrize(
    ("weights", "value", "is_declined"),
    [
        ("model[2].weight.data", "torch.no_grad()(model)(X).sum()", True),
        ("model[2].weight.detach()[0, :1]", "torch.no_grad()(model)(X).sum()", True),
        ("model[2].weight.data", "torch.autograd.grad(model(X).sum(), model[0].bias)[0]", True),
        ("torch.zeros(1)", "torch.no_grad()(model)(X).sum()", False),
        ("model[2].weight.data", "model(X).sum().backward() or 0", False),
    ],
    ids=["of losses", "in one value", "of gradients", "a timing loop", "gradients that are only added"],
)
def test_finite_differences_in_the_weights(twins, weights, value, is_declined):
    cell = f"for _ in range(12):\n    w = {weights}\n    w += 1e-3; high = {value}\n    w -= 1e-3; low = {value}\n"
    cell += f"    seen += [(high - low) / 1e-3] * {is_declined}\nmodel.zero_grad()"
    result = twins(FIELD, cell, exact=False)
    assert (HALF not in result.names) == ("nearly the same weights" in result.reasons) == is_declined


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
