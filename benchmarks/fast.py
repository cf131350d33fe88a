"""Whole training cells, as written and under %%fast, each in a new process and with everything included in the time.

    python benchmarks/fast.py [NOTEBOOK ...] [--seeds N] [--jobs N] [--options '--exact'] [--gpu-gb N] [--by-hand]

The notebooks are in benchmarks/everyday. Processes set up side by side, and each trains alone. LENGTH=10 in the
environment trains ten times as long.
"""

import argparse
import contextlib
import fcntl
import io
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from harness import ON_GPU, finish, result, run, shell

FOLDER = Path(__file__).resolve().with_name("everyday")
#: The least gain: of all twelve's geometric mean on a GPU, and of each notebook anywhere.
MEAN, EACH = 3.0, 1.0 if ON_GPU else 0.95
#: The estimate has to be this close, for this share of the notebooks.
CLOSE, CLOSE_SHARE = 0.25, 10 / 12
BY_HAND = """
model.forward = torch.autocast(device, torch.bfloat16)(model.forward)
model.compile()
optimizer = torch.optim.AdamW(model.parameters(), optimizer.defaults["lr"], fused=True)
"""

parser = argparse.ArgumentParser()
parser.add_argument("names", nargs="*", default=sorted({path.stem for path in FOLDER.glob("*.py")} - {"standins"}))
parser.add_argument("--seeds", type=int, default=1)
parser.add_argument("--jobs", type=int, default=24 if ON_GPU else 1)
parser.add_argument("--options", default="", help="For the magic.")
parser.add_argument("--gpu-gb", type=float, default=0, help="A cap on the GPU's memory.")
parser.add_argument("--by-hand", action="store_true", help="Also with the usual edits, for a plain loop with AdamW.")
parser.add_argument("--rows", default=os.devnull, help="A file that gets each run's figures as a line of JSON.")
parser.add_argument("--one", choices=["plain", "fast", "by hand"], help=argparse.SUPPRESS)
options = parser.parse_args()


def measure(name, under):
    setup, train, score = re.split(r"^# %% \w+\n", (FOLDER / f"{name}.py").read_text(), flags=re.M)[1:]
    sys.path.insert(0, str(FOLDER))
    os.chdir(tempfile.mkdtemp())
    # Neither side pays for loading cuDNN, cuBLAS and the optimizers.
    device = "cuda" if ON_GPU else "cpu"
    if options.gpu_gb:
        torch.cuda.set_per_process_memory_fraction(1e9 * options.gpu_gb / torch.cuda.mem_get_info()[1])
    warm = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3), torch.nn.Flatten(), torch.nn.Linear(32, 8)).to(device)
    warm(torch.ones(8, 8, 4, 4, device=device)).sum().backward()
    torch.optim.Adam(warm.parameters()).step()
    with contextlib.redirect_stdout(io.StringIO()):
        run(setup)
        fcntl.flock(sys.stdin, fcntl.LOCK_EX)
        seconds = run({"plain": "", "fast": f"%%fast -o report {options.options}\n", "by hand": BY_HAND}[under] + train)
        run(score)
        fcntl.flock(sys.stdin, fcntl.LOCK_UN)  # Forked workers would keep it.
    report = shell.user_ns.get("report")
    return {"seconds": seconds, "score": float(shell.user_ns["score"]), "estimate": report and report.speedup}


def spawn(job):
    name, under, seed = job
    command = [sys.executable, __file__, name, "--one", under, f"--options={options.options}"]
    command.append(f"--gpu-gb={options.gpu_gb}")
    with tempfile.TemporaryDirectory() as cache, open(Path(tempfile.gettempdir(), "nbperf-fast.lock"), "w+") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)  # The process shares it while it sets up, and has it alone while it trains.
        env = os.environ | {"SEED": str(seed), "TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        done = subprocess.run(command, stdin=lock, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{name} failed {under}:\n{done.stderr[-2000:]}")
    row = {"name": name, "under": under, "seed": seed, **json.loads(done.stdout.splitlines()[-1])}
    with open(options.rows, "a") as file:
        print(json.dumps(row), file=file)
    return row


if options.one:
    print("\n" + json.dumps(measure(options.names[0], options.one)))
    sys.exit()
sides = ["plain", "fast", *["by hand"] * options.by_hand]
jobs = [(name, under, seed) for seed in range(options.seeds) for name in options.names for under in sides]
with ThreadPoolExecutor(options.jobs) as pool:
    rows = list(pool.map(spawn, jobs))
gains, close = [], 0
for name in options.names:
    plain, fast, *by_hand = ([row for row in rows if (row["name"], row["under"]) == (name, under)] for under in sides)
    before, after = (statistics.median(row["seconds"] for row in side) for side in (plain, fast))
    gain, estimate = before / after, statistics.median(row["estimate"] or 1.0 for row in fast)
    gains.append(gain)
    close += abs(estimate / gain - 1) <= CLOSE
    result(name, f"{gain:.2f}x ({before:.2f} to {after:.2f} s; it estimated {estimate:.2f}x)", f"{EACH}x", gain >= EACH)
    for side in by_hand:
        seconds = statistics.median(row["seconds"] for row in side)
        result(f"{name}, by hand", f"{before / seconds:.2f}x ({seconds:.2f} s)")
    if options.seeds == 1:
        result(f"{name}, score", f"{plain[0]['score']:.4f} as written, {fast[0]['score']:.4f} fast")
    else:
        old, new = ([row["score"] for row in side] for side in (plain, fast))
        shift, spread = statistics.fmean(new) - statistics.fmean(old), max(old) - min(old)
        value = f"{statistics.fmean(old):.4f}, moved by {shift:+.4f}"
        result(f"{name}, score", value, f"the seeds' own range, {spread:.4f}", abs(shift) <= spread)
mean = statistics.geometric_mean(gains)
has_target = ON_GPU and sorted(options.names) == parser.get_default("names")
result("geometric mean", f"{mean:.2f}x", f"{MEAN}x" * has_target, mean >= MEAN or not has_target)
result(
    f"estimates within {CLOSE:.0%}", f"{close} of {len(gains)}", "10 of 12", close >= CLOSE_SHARE * len(gains) - 1e-9
)
finish()
