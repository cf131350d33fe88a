"""profile_fit at scale: memory and report size over 100,000 steps, and analysing 500,000 events."""

import time

import psutil
import torch
from harness import finish, magic, repeated, result, run

from nbperf.trace import live
from nbperf.trace.analysis import Analysis
from nbperf.trace.events import Span

STEP = "optimizer.zero_grad()\nmodel(x).sum().backward()\noptimizer.step()"
run(
    "import torch\nmodel, x = torch.nn.Linear(4, 4), torch.ones(2, 4)\noptimizer = "
    "torch.optim.SGD(model.parameters(), lr=0)"
)
sizes = []
for steps in (1000, 100_000):
    report, _ = magic("profile_fit", repeated(STEP, steps))
    sizes.append(psutil.Process().memory_info().rss)
assert report.steps == 100_000
growth, page = (sizes[1] - sizes[0]) / 1e6, len(report._repr_html_().encode()) / 1e6
result("100,000 steps, memory", f"{growth:.1f} MB more than 1,000", "50", growth < 50)
result("100,000 steps, HTML", f"{page:.2f} MB", "1.5", page < 1.5)

with torch.autograd.profiler.profile(record_shapes=True) as profile:
    run(repeated(STEP, 12_000))
began = time.perf_counter()
table = live.read(profile.kineto_results)
Analysis(table, [Span("forward", int(table.rows["start"][0]), int(table.rows["start"][-1]))]).summary()
ours = time.perf_counter() - began
profile.key_averages()
theirs = time.perf_counter() - began - ours
value = f"{ours / theirs:.3f} of key_averages() ({ours:.1f} s against {theirs:.1f} s)"
result(f"analysing {len(table.rows):,} events", value, "0.2", ours <= theirs / 5 and len(table.rows) >= 500_000)
finish()
