"""An optimizer under fast ends with the state and the settings that it would have had."""

import pytest
import torch

from nbperf.tools.fast import clipping

OPTIMIZERS = {
    "Adam(weights, weight_decay=0.1, amsgrad=True)": "fused",
    "AdamW(weights, maximize=True)": "fused",
    "AdamW([{'params': weights[:2], 'lr': 0.01}, {'params': weights[2:], 'weight_decay': 0}])": "fused",
    "SGD(weights, 0.01)": "fused",
    "SGD(weights, 0.01, 0.9, 0.1, 0.01)": "fused",
    "SGD(weights, 0.01, 0.9, weight_decay=0.01, nesterov=True)": "fused",
    "SGD(weights, 0.01, 0.9, nesterov=True)": "" if torch.cuda.is_available() else "fused",
    "Adadelta(weights)": "graphed",
    "RMSprop(weights, 1e-3, momentum=0.5, centered=True)": "graphed",
    "Adam(weights, fused=True)": "",
    "Adam(weights + weights[:2], foreach=False)": "",
    "NAdam(weights)": "",
}


@pytest.mark.filterwarnings("ignore:.*duplicate parameters")
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_each_optimizer_under_a_schedule_for_each_epoch(twins, optimizer):
    before = f"weights = list(model.parameters()); opt = torch.optim.{optimizer}; decay = torch.optim.lr_scheduler.StepLR(opt, 2, 0.5)"
    result = twins(before, twins.loop("if epoch: decay.step()"))
    assert {name.split()[0] for name in result.names if "optimizer" in name} == set(OPTIMIZERS[optimizer].split())


@pytest.mark.parametrize("optimizer", ["Adam", "SGD", "RMSprop"])
def test_one_cycle_changes_the_rate_and_the_momentum_in_every_step(twins, optimizer):
    before = f"opt = torch.optim.{optimizer}(model.parameters()); cycle = torch.optim.lr_scheduler.OneCycleLR(opt, 0.002, total_steps=60)"
    assert ("fused optimizer" in twins(before, twins.loop("pass", twins.step + "cycle.step()\n")).names) is (
        optimizer != "RMSprop"
    )


def test_a_rate_that_is_an_array(twins):
    twins("opt = torch.optim.Adam(model.parameters())", twins.loop("opt.param_groups[0]['lr'] = np.array(0.01)"))


def test_weights_whose_steps_differ_in_number(twins):
    step = twins.step.replace("opt.step", "if len(seen) % 4 == 0: model.head.bias.grad = None\nopt.step")
    assert (
        "fused optimizer" in twins("opt = torch.optim.Adam(model.parameters(), 0.01)", twins.loop("pass", step)).names
    )


def test_a_gradient_in_another_layout(twins):
    step = twins.step.replace(
        "opt.step", "if epoch == 4: model.head.weight.grad = model.head.weight.grad.t().contiguous().t()\nopt.step"
    )
    twins("opt = torch.optim.Adam(model.parameters(), 0.01)", twins.loop("pass", step))


def test_counters_that_are_loaded_or_set_in_the_loop(twins):
    epoch = "if epoch == 2: saved = copy.deepcopy(opt.state_dict())\nif epoch == 4: opt.load_state_dict(saved)\n"
    epoch += "if epoch == 5: opt.state[model.head.bias]['step'].fill_(1)"
    assert "fused optimizer" in twins("opt = torch.optim.Adam(model.parameters(), 0.01)", twins.loop(epoch)).names


@pytest.mark.parametrize("setting", ["", "profile_all_threads=True"][: 1 + (torch.__version__ >= "2.9")])
def test_a_profiler_in_the_cell_sees_the_optimizers_labels(twins, setting):
    cell = f"config = torch._C._profiler._ExperimentalConfig({setting})\n"
    cell += "with torch.profiler.profile(experimental_config=config) as p: opt.step()\n"
    twins("", cell + "seen.append(sum('SGD.step' in each.name for each in p.events()))\nassert seen == [1]")


@pytest.mark.parametrize(
    ("arguments", "in_one_piece"),
    [
        ("model.parameters(), 0.1", True),
        ("model.parameters(), 0.01, 'inf'", True),
        ("list(model.parameters())[1:], 0.1", False),
        ("[*model.parameters(), model.head.bias], 0.1", False),
    ],
)
def test_clipping_gives_the_same_norm_and_gradients(twins, monkeypatch, arguments, in_one_piece):
    monkeypatch.setattr(clipping, "_FEWEST", 2)
    step = twins.step.replace("opt.step", f"seen.append(nn.utils.clip_grad_norm_({arguments}).item())\nopt.step")
    step += "seen.append(all(each.grad._version for each in model.head.parameters()))\n"
    assert (clipping.CLIPPING in twins("", twins.loop("pass", step)).names) is in_one_piece
