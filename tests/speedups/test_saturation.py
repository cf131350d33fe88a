"""Both ways to follow a sigmoid: through the operators as they run, and through the autograd graph."""

import pytest
import torch
from torch.nn import functional as F

from nbperf.speedups import saturation
from nbperf.speedups.graphs.audit import Audit

HARMFUL = [
    "y.sigmoid()",
    "y.sigmoid() * w",
    "y.sigmoid() * (x > 0.5)",
    "y.clone().sigmoid_().squeeze(0).clamp(1e-7, 1 - 1e-7)",
    "torch.cat([y.sigmoid() * 0.5, y @ w])",
    "(1 - y.sigmoid()).log().mean() * w",
    "(x * y.sigmoid() + 9).log() @ w",
    "F.binary_cross_entropy(y.sigmoid(), x)",
    "torch.log1p(-y.tanh().square())",
]
HARMLESS = [
    "y",
    "y.tanh()",
    "y * y.sigmoid() + x",
    "y.sigmoid() @ w",
    "F.linear(y.sigmoid(), w).exp().log()",
    "F.logsigmoid(y)",
    "y + (y.sigmoid() > 0.5)",
    "F.binary_cross_entropy_with_logits(y, x)",
]


@pytest.mark.parametrize("expression", HARMFUL + HARMLESS)
def test_what_would_round_to_one(expression):
    x, w, followed = torch.rand(4, 4), torch.rand(4, 4, requires_grad=True), saturation.Saturation()
    audit = Audit(whole_step=False, listeners=[followed.note])
    output = audit.run(lambda: eval(expression, {"torch": torch, "F": F, "x": x, "w": w, "y": x @ w}))
    assert followed.harms([output]) == saturation.harms_behind([output]) == (expression in HARMFUL)
