"""Nothing is rounded that could then leave a function's domain, or drown in its own mean."""

import pytest

HALF = "bfloat16 autocast"
COSINE = "F.linear(F.normalize(h), F.normalize(self.head.weight))"
COVARIANCE = "(half := self.head(h)[:, :, None]) @ half.mT + torch.eye(4, device=h.device)"
#: What the model returns, what the loop makes of that, and the function that could fail.
CASES = {
    "a margin on an angle": (f"(1 - {COSINE} ** 2).clamp(0, 1).sqrt()", "out", "sqrt"),
    "an angle of the cosines that it returns": (COSINE, "out.acos()", "acos"),
    "a root that is written as a power": (COSINE, "(1 - out**2) ** 0.5", "sqrt"),
    "a difference from a tensor": (f"F.relu(torch.ones(4, device=h.device) - {COSINE} ** 2).sqrt()", "out", "sqrt"),
    "a squashed action": ("self.head(h).tanh()", "torch.log(1 - out**2 + 1e-6)", "log"),
    "a covariance": (COVARIANCE, "torch.linalg.cholesky(out)", "cholesky"),
    "a cosine that the loop computes": ("self.head(h)", "(0.9 * F.normalize(out)).acos()", ""),
    "a probability that the loop computes": ("self.head(h)", "torch.log(1 - out.sigmoid())", ""),
    "the mean of a fixed normal": ("self.head(h)", "torch.distributions.MultivariateNormal(out, torch.eye(4, device=device)).log_prob(y.to(device)) / 5", ""),
    "a noise schedule": ("self.head(h) * (1 - self.head.bias.detach().abs()).sqrt()", "out", ""),
    "a logarithm of a distance": ("self.head(h)", "torch.log(1 + (y.to(device) - out).abs())", ""),
    "a root of a mean square": ("self.head(h)", "(out.square().mean() + 1).sqrt()", ""),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_16_bits_stay_away_from_the_edge_of_a_domain(twins, name):
    returned, used, function = CASES[name]
    before = f"def forward(self, x):\n    h = self.body(x)\n    return {returned}\nNet.forward = forward"
    step = f"opt.zero_grad()\nout = model(x.to(device))\nloss = ({used}).square().mean() / 10\nloss.backward()\nopt.step()\n"
    cell = twins.loop(step=step) + "with torch.no_grad():\n    for _ in range(12): model(data.x.to(device))"
    result = twins(before, cell, exact=False)
    assert (HALF not in result.names) == (f"could give `{function}`" in result.reasons) == bool(function)


def test_a_covariance_of_a_model_that_is_only_evaluated(twins):
    before = f"def forward(self, x):\n    h = self.body(x)\n    return {COVARIANCE}\nNet.forward = forward"
    cell = "with torch.no_grad():\n    for _ in range(20): seen.append(torch.linalg.cholesky(model(data.x.to(device))))"
    result = twins(before, cell, exact=False, tolerance=1e-3)
    assert "CUDA graphs" in result.names and HALF not in result.names and "`cholesky`" in result.reasons


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
@pytest.mark.parametrize(
    ("returned", "function"),
    [
        (CASES["a margin on an angle"][0], "sqrt"),
        (f"{COSINE}.mul_(0.99).t().neg().log1p()", "log1p"),
        (f"(1 - {COSINE} ** 2) ** 0.5", "sqrt"),
        (f"torch.logdet({COVARIANCE})", "logdet"),
        (CASES["a noise schedule"][0], ""),
        ("self.head(h * (h.square().mean(1, keepdim=True) + 1).rsqrt())", ""),
    ],
    ids=["a margin", "in place and through a view", "a power", "a determinant", "a noise schedule", "a norm"],
)
def test_an_edge_inside_a_model_that_is_only_evaluated(twins, mode, returned, function):
    before = f"def forward(self, x):\n    h = self.body(x)\n    return {returned}\nNet.forward = forward"
    result = twins(before, f"with torch.{mode}():\n    for _ in range(12): model(data.x.to(device))", exact=False)
    assert (HALF not in result.names) == (f"{function}` a value" in result.reasons) == bool(function)


def test_another_model_of_the_same_name_keeps_16_bits(twins):
    before = """
    def train(model, use):
        for x, y in [*loader] * 2: use(model(x.to(device))).mean().backward()
    first = nn.Sequential(Net(), nn.Tanh()).to(device)
    """
    assert HALF in twins(before, "train(first, torch.acos); train(model, torch.square)", exact=False).names


@pytest.mark.parametrize("first_step", [0, 20])
def test_each_target_is_judged_by_its_own_spread(twins, first_step):
    cell = f"with torch.no_grad():\n    for step in range(100):\n        if step == {first_step}: model.head.bias[:2] = means\n"
    cell += "        out = model(data.x.to(device))\nseen.append(out - model.head.bias.detach())"
    result = twins("means = torch.tensor([37.0, -122.0], device=device)", cell, exact=False)
    assert "its outputs were off" in result.reasons and (HALF in result.names) == bool(first_step)
