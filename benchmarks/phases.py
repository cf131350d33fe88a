"""How far profile_fit's phases are from known delays: sleeps on the host or, with a GPU, kernels that spin."""

import contextlib
import io
import sys

from harness import ON_GPU, finish, magic, result, run, shell

import delays  # isort: skip

for name in sys.argv[1:] or delays.LOOPS:
    setup, cell = delays.cells(name, steps=16 if ON_GPU else 60, gpu=ON_GPU)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        run(setup)
        report, _ = magic("profile_fit", cell)
    if ON_GPU:
        truth = {phase: seconds * len(report.recorded_steps) for phase, seconds in shell.user_ns["DELAYS"].items()}
        errors = delays.errors(report.gpu_phases, truth, sum(truth.values()))
    else:
        errors = delays.errors(report.phases, shell.user_ns["truth"], report.wall_s)
    worst = max(errors, key=errors.get)
    result(name, f"{100 * errors[worst]:.2f} points off at worst, in {worst}", "2", errors[worst] <= 0.02)
finish()
