"""How often compile_bench's trial runner is wrong, beside back-to-back timeit; and what a run costs.

python benchmarks/verdicts.py [same] [planted] [cost] [--budget SECONDS] [--runs N]
"""

import argparse
import gc
import statistics
import subprocess
import sys
import timeit

import psutil
import torch
from harness import finish, magic, result, run, workload

import nbperf

LOAD = """
import random, time
random.seed(0)
while True:
    until = time.time() + random.uniform(0.2, 2)
    while time.time() < until: pass
    time.sleep(random.uniform(0.2, 2))
"""
parser = argparse.ArgumentParser()
parser.add_argument("parts", nargs="*", default=["same", "planted", "cost"])
parser.add_argument("--budget", type=float, default=10.0)
parser.add_argument("--runs", type=int, default=100)
options = parser.parse_args()
# Entering a compiled function can take 0.25 ms. The work must be long enough to keep that well below 1% of it.
matrix = torch.randn(512, 512)


def work(units):
    for _ in range(units):
        matrix @ matrix


def ours(units):
    """Each variant calls a tiny model and then works: eager so many units, the compiled one 30.

    So the cost of entering compiled code counts against a planted difference, as it does against equality.
    """
    model, pending = torch.nn.Linear(1, 1), []

    def step():
        model(matrix[0, :1])
        work(pending.pop() if pending else units)

    def backend(graph, inputs):
        return lambda *args: (pending.append(30), graph(*args))[1]

    return nbperf.compile_bench(step, backend=backend, budget=options.budget).variants["default"].verdict


def back_to_back(units):
    """As people read %timeit: seven runs each, and a difference where mean ± deviation do not overlap."""
    first, second = (timeit.repeat(lambda n=n: work(n), number=4, repeat=7) for n in (units, 30))
    gap = statistics.mean(second) - statistics.mean(first)
    return (
        "unclear"
        if abs(gap) <= statistics.stdev(first) + statistics.stdev(second)
        else "slower"
        if gap > 0
        else "faster"
    )


def verdicts(units):
    return zip(*((ours(units), back_to_back(units)) for _ in range(options.runs)), strict=True)


if "same" in options.parts:
    with subprocess.Popen([sys.executable, "-c", LOAD]) as load:
        try:
            claims, timeit_claims = (options.runs - each.count("unclear") for each in verdicts(30))
        finally:
            load.kill()
    value = f"{claims} of {options.runs}; timeit {timeit_claims}"
    result("differences claimed where there is none, under load", value, "5%", claims <= 0.05 * options.runs)
if "planted" in options.parts:
    found, timeit_found = (each.count("faster") for each in verdicts(33))
    result(
        "a planted 10% found", f"{found} of {options.runs}; timeit {timeit_found}", "90%", found >= 0.9 * options.runs
    )
if "cost" in options.parts:
    setup, step = workload("mlp")
    run(setup)
    report, seconds = magic("compile_bench", step)
    seconds -= report.variants["default"].compile_s
    result("a default run on mlp, apart from compiling", f"{seconds:.1f} s", "10", seconds <= 10)
    sizes, compiled = [], 0
    for _ in range(20):
        variant = magic("compile_bench --budget 0.1", step)[0].variants["default"]
        compiled += variant.status == "ok" and not variant.partly_eager
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    growth = (statistics.median(sizes[-5:]) - statistics.median(sizes[2:7])) / 13
    result(
        "twenty runs in one kernel",
        f"{compiled} compiled; {growth:+.2f} MB a run",
        "20, and no growth",
        compiled == 20 and growth < 0.5,
    )
finish()
