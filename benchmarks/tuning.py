"""What %%tune hands back, pasted into a fresh process and timed beside the original and the best recipe by hand.

    python benchmarks/tuning.py [WORKLOAD ...] [--budget SECONDS] [--gpu NAME] [--keep FOLDER]

Each workload is tuned in a process of its own. On a CPU there is no recipe by hand, and the target is no loss.
"""

import argparse
import contextlib
import io
import re
import statistics
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import harness
import torch
from harness import ON_GPU, finish, magic, repeated, result, run, shell

import nbperf
from nbperf._compat.flags import Flags

BY_HAND = """
torch.set_float32_matmul_precision("high")
torch.backends.cudnn.benchmark = True
if x.dim() == 4:
    model, x = model.to(memory_format=torch.channels_last), x.contiguous(memory_format=torch.channels_last)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True, capturable=True)
model = torch.compile(model)
def whole_step():
{step}
side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    for _ in range(3):
        whole_step()
torch.cuda.current_stream().wait_stream(side)
with torch.cuda.graph(graph):
    whole_step()
"""
SLOW_DATASET = """
import time
class Slow(torch.utils.data.Dataset):
    def __len__(self): return 1024
    def __getitem__(self, index): return time.sleep(0.001) or (images[index % 128], labels[index % 128])
images, labels, loader = x.cpu(), y.cpu(), torch.utils.data.DataLoader(Slow(), 32, shuffle=True)
"""
parser = argparse.ArgumentParser()
parser.add_argument(
    "names", nargs="*", default=["mlp", "embedding", "cifar_loop", "resnet50", "vit", "gpt2", "slow_dataset"]
)
parser.add_argument("--budget", default="180")
parser.add_argument("--gpu")
parser.add_argument("--keep", help="A folder for the reports.")
parser.add_argument("--stage", choices=["tune", "time"], help="Only that, in this process. Needs --keep.")
options = parser.parse_args()


def workload(name):
    if name != "slow_dataset":
        return harness.workload(name)
    setup, step = harness.workload("mlp")
    return setup + SLOW_DATASET, "for x, y in loader:\n" + textwrap.indent(
        "x, y = x.to(device), y.to(device)\n" + step, "    "
    )


class Contestant:
    """A namespace and switches of its own, so that contestants can take turns."""

    def __init__(self, setup, step):
        self.names, self.step, before = {"__name__": "__main__"}, compile(step, "<step>", "exec"), Flags()
        path = Path(tempfile.mkdtemp(), "setup.py")
        path.write_text(setup)
        exec(compile(setup, str(path), "exec"), self.names)
        self.flags = Flags()
        before.restore()

    def run(self, times=1):
        """Seconds a run, and what the runs printed."""
        before, shell.user_ns["contestant"] = Flags(), self
        self.flags.restore()
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            seconds = run(repeated("exec(contestant.step, contestant.names)", times)) / times
        before.restore()
        return seconds, printed.getvalue()


def medians(contestants, warm_runs):
    repeats = {}
    for name, each in contestants.items():
        each.run(warm_runs)
        repeats[name] = max(1, round(0.3 / each.run(warm_runs)[0]))
    rounds = [
        {name: each.run(repeats[name])[0] for name, each in contestants.items()}
        for _ in range(5 if warm_runs > 1 else 3)
    ]
    return [statistics.median(each[name] for each in rounds) for name in contestants]


def single_step(name, report):
    setup, step = workload(name)
    contestants = {
        "original": Contestant(setup, step),
        "tuned": Contestant(setup + report.setup_code, report.step_code),
    }
    if name == "slow_dataset":
        result(f"{name}, moves", ", ".join(report.moves), "workers", "loader workers" in report.moves)
    elif ON_GPU:
        mixed = step.replace("loss = ", 'with torch.autocast("cuda", torch.bfloat16, cache_enabled=False): loss = ')
        contestants["by hand"] = Contestant(
            setup + BY_HAND.format(step=textwrap.indent(mixed, "    ")), "graph.replay()"
        )
    original, tuned, *by_hand = medians(contestants, 8 if ON_GPU else 2)
    value = f"{original / tuned:.2f}x ({1e3 * original:.3f} to {1e3 * tuned:.3f} ms; it stated {report.speedup:.2f}x)"
    if by_hand:
        close = by_hand[0] / tuned >= 0.95 or tuned - by_hand[0] <= 30e-6
        result(
            name,
            f"{value}; {by_hand[0] / tuned:.1%} of the speed by hand ({1e3 * by_hand[0]:.3f} ms)",
            "95%, or within 30 us",
            close,
        )
    else:
        result(name, value, "no slower", not report.moves or tuned <= original)


def overflowed_step(name, report, tuned):
    """One more batch for the recorded step, too large for float16."""
    recipe = {"float16 autocast with loss scaling", "CUDA graph"}
    result(f"{name}, moves", ", ".join(report.moves), "float16 in a graph", recipe <= set(report.moves))
    if not recipe <= set(report.moves):
        return
    names = tuned.names
    step, scaler, weights = names["train_step"], names["scaler"], list(names["model"].parameters())
    x, y = (each.to(weights[0].device) for each in next(iter(names["loader"])))
    before, scale, replays = [each.clone() for each in weights], scaler.get_scale(), step.status.replays
    kept = Flags()
    tuned.flags.restore()
    step(x * 1e9, y)
    skipped, lowered = all(map(torch.equal, before, weights)), scaler.get_scale()
    step(x, y)
    kept.restore()
    goes_on = not torch.equal(before[0], weights[0]) and all(each.isfinite().all() for each in weights)
    replayed = step.status.replays - replays
    value = f"skipped: {skipped}; scale {scale:g} to {lowered:g}; the next trains: {goes_on}; {replayed} of 2 replayed"
    result(f"{name}, an overflowed step", value, "all", skipped and lowered == scale / 2 and goes_on and replayed == 2)


def whole_loop(name, report):
    setup, step = workload(name)
    setup += (
        "rates = []\nscheduler.step = lambda step=scheduler.step: (step(), "
        "rates.append(optimizer.param_groups[0]['lr']))\n"
    )

    def first_run(more, cell, seed=0):
        contestant = Contestant(setup + more, cell)
        for weight in contestant.names["model"].parameters() if seed else ():  # Rounded up or down, at random.
            jitter = torch.rand(weight.shape, generator=torch.Generator().manual_seed(seed)).to(weight.device) - 0.5
            weight.data.copy_((weight.data * (1 + jitter / 256)).bfloat16())
        numbers = [float(each) for each in re.findall(r"\d+\.\d+", contestant.run()[1])]
        return contestant, numbers, list(contestant.names["rates"])

    original, expected, rates = first_run("", step)
    tuned, printed, tuned_rates = first_run(report.setup_code, report.step_code)
    result(f"{name}, learning rates", f"{len(rates)} steps", "identical", rates == tuned_rates)
    disturbed = [first_run("", step, seed)[1] for seed in (1, 2, 3)]
    spreads = [max(each) - min(each) for each in zip(*disturbed, strict=True)]

    def within(numbers):
        return all(abs(a - b) <= 2 * spread + 1e-9 for a, b, spread in zip(numbers, expected, spreads, strict=True))

    result(
        f"{name}, printed metrics",
        f"{printed} against {expected}; spreads {[round(each, 3) for each in spreads]}",
        "within twice the spread",
        within(printed),
    )
    # Three runs say little of the spread, and no two runs on a GPU are alike. These tell chance from a shift.
    repeats = {"perturbed": range(4, 10)}
    if ON_GPU:
        repeats["unperturbed"] = [0] * 6
    for kind, seeds in repeats.items():
        controls = [first_run("", step, seed)[1] for seed in seeds]
        others = [first_run(report.setup_code, report.step_code, seed)[1] for seed in seeds]
        shifts = (torch.tensor(others).mean(0) - torch.tensor(controls).mean(0)).tolist()
        result(
            f"{name}, six more {kind} runs of each",
            f"within that: {sum(map(within, controls))} of the original, {sum(map(within, others))} tuned; "
            f"the means differ by {[round(each, 3) for each in shifts]}",
        )
    if options.gpu == "T4":  # Before the timing, by whose end the scheduler has left a rate too small to move a weight.
        overflowed_step(name, report, tuned)
    slow, fast = (seconds / len(rates) for seconds in medians({"original": original, "tuned": tuned}, 1))
    value = f"{slow / fast:.2f}x ({1e3 * slow:.2f} to {1e3 * fast:.2f} ms a step; it stated {report.speedup:.2f}x)"
    result(
        name,
        value,
        "3.5x" if ON_GPU else "no slower",
        slow / fast >= (3.5 if ON_GPU else 1) or not (ON_GPU or report.moves),
    )


if options.stage:
    (name,) = options.names
    path = Path(options.keep, f"{name}{'-' + options.gpu if options.gpu else ''}-tune.json")
    if options.stage == "tune":
        setup, step = workload(name)
        run(setup)
        report, seconds = magic(f"tune --budget {options.budget}" + f" --gpu {options.gpu}" * bool(options.gpu), step)
        report.save(path)
        result(
            f"{name}, tuning",
            f"{seconds:.0f} s: {', '.join(report.moves) or 'unchanged'}",
            f"{options.budget} s",
            seconds <= float(options.budget),
        )
    else:
        torch._dynamo.config.recompile_limit = 32
        (whole_loop if name == "cifar_loop" else single_step)(name, nbperf.load(path))
    finish()
shared = [
    "--budget",
    options.budget,
    "--keep",
    options.keep or tempfile.mkdtemp(),
    *(["--gpu", options.gpu] if options.gpu else []),
]
stages = [
    [sys.executable, __file__, name, "--stage", stage, *shared] for name in options.names for stage in ("tune", "time")
]
sys.exit(max(subprocess.run(command).returncode for command in stages))
