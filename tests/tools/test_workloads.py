"""The three magics on each benchmark workload. Its twin runs the same on CUDA, with Inductor."""

import pytest
from support import WORKLOADS, codes, flat, workload
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.full
#: The same kinds of layer, and fewer or narrower ones.
SMALLER = {
    '16_224"': '16_224", depth=1, mlp_ratio=1',
    "GPT2Config(": "GPT2Config(n_embd=32, n_head=2, ",
    "resnet18(": "ResNet(torchvision.models.resnet.Bottleneck, [1] * 4, width_per_group=8, ",
}
#: At the small sizes that the workloads have on a CPU.
FINDINGS = {
    "cifar_loop": ["too-small"],
    "embedding": ["no-matmul"],
    "gpt2": ["tf32-off", "too-small"],
    "mlp": ["tf32-off", "too-small"],
    "resnet50": ["too-small"],
    "vit": ["tf32-off"],
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_all_three_magics(notebook, name):
    setup, step = workload(name)
    for large, small in SMALLER.items():
        setup = setup.replace(large, small)
    notebook.run(setup)
    variant = notebook.magic("compile_bench --backend eager --budget 0.1", step).variants["default"]
    assert variant.status == "ok" and not notebook["optimizer"].state

    limit = " --steps 4" * (name == "cifar_loop")
    profile = notebook.magic("profile_fit" + limit, step)
    assert profile.steps == (4 if limit else 1) and sum(profile.phases.values()) == pytest.approx(profile.wall_s)
    assert min(profile.phases[phase] for phase in ("forward", "backward", "optimizer")) > 0 and profile.operators

    check = notebook.magic("tc_check" + limit, step)
    assert all(op.module for op in check.ops) and "failed" not in flat(check)
    assert codes(check) == FINDINGS[name]
    if name in ("mlp", "gpt2", "resnet50"):
        with FlopCounterMode(display=False) as counter:
            notebook.run(step)
        assert sum(op.flops for op in check.ops) == pytest.approx(counter.get_total_flops(), rel=1e-6)
