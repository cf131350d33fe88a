"""A T4 has float16 alone, which needs a loss scale that the cell must never see."""

import pytest

HALF = "float16 autocast"
STEP = "opt.zero_grad()\nloss = F.mse_loss(model(x.to(device)), y.to(device))\n(factor * loss).backward()\n"
UPDATE = "for w in model.parameters(): w.grad /= factor\nopt.step()\n"


@pytest.fixture
def on_t4(twins, graphs):
    def run(before, cell):
        result = twins(before, cell, exact=False, options="--gpu T4")
        assert HALF in result.names
        return result

    return run


@pytest.mark.parametrize("factor", ["1.0", "1e-7", "1e6 if epoch >= 3 else 1.0"], ids=["usual", "tiny", "overflowing"])
def test_gradients_are_those_of_float32_and_no_step_is_skipped(twins, on_t4, factor):
    result = on_t4("", twins.loop(f"factor = {factor}", STEP + UPDATE + "seen.append(model.head.bias.grad.tolist())\n"))
    assert not result.reasons


def test_a_forward_pass_that_overflows_is_made_in_float32(twins, on_t4):
    cell = twins.loop("factor = 1.0", "x = x * (1e6 if len(seen) == 40 else 1)\n" + STEP + UPDATE)
    assert "not finite" in on_t4("", cell).reasons


def test_a_loss_that_is_not_finite_stays_so(twins, on_t4):
    lost = "if len(seen) == 40:\n    (model(x.to(device)).sum() * torch.inf).backward()\n    print(model.head.bias.grad.isfinite().any())\n"
    on_t4("", twins.loop("factor = 1.0", lost + STEP + UPDATE))


def pooling(expression):
    """One batch is constant, which gives a spread of 0."""
    return f"model.body[1] = nn.Identity()\nNet.hidden = lambda self, h: h + {expression}.sqrt()"


def test_a_gradient_that_is_lost_in_float16_alone_is_found_in_float32(twins, on_t4):
    cell = twins.loop("factor = 1.0", "x = x * (len(seen) != 30)\n" + STEP + UPDATE)
    assert "gradients were not finite" in on_t4(pooling("(h.var(0) + 1e-8)"), cell).reasons


def test_training_goes_on_after_a_gradient_that_no_precision_can_give(twins, on_t4):
    skipping = "if (norm := nn.utils.clip_grad_norm_(model.parameters(), 99)).isfinite(): opt.step()\n"
    cell = twins.loop("factor = 1.0", f"x = x * (len(seen) != 60)\n{STEP}{skipping}seen.append(norm.nan_to_num(-1).item())\n")  # fmt: skip
    assert not on_t4(pooling("(h - h[:1]).float().square().mean()"), cell).reasons
    assert twins.notebook["seen"].count(-1) == 1


def test_two_calls_and_two_backward_passes(twins, on_t4):
    step = STEP.replace("model(x.to(device))", "model(x.to(device)) - model(-x.to(device))")
    on_t4("", twins.loop("factor = 1.0", step.replace("(factor", "loss.backward(retain_graph=True)\n(factor") + UPDATE))
