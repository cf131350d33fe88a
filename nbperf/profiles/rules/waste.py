"""Findings on work that need not be done."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator

from nbperf.profiles.facts import Site
from nbperf.profiles.known_calls import cure_for
from nbperf.profiles.rules.run import LARGE, LEAST_S, MOST, NOTABLE, Run, inside
from nbperf.report import units
from nbperf.report.findings import Finding, Where

#: The share of a step outside the model from which its slowest line is looked at.
_SLOW_LINE = 0.25
#: A framework's own code counts from this share of the run on, once that is this long.
_FRAMEWORK_SHARE, _FRAMEWORK_S = 0.4, 0.5
#: Its progress bar is named from this share of that on.
_OUTPUT_SHARE = 0.3


def _slow_line(run: Run) -> Finding | None:
    site, line = run.facts.slowest_other_line, run.facts.hot_other_line
    if (
        run.facts.framework
        and line is not None
        and (site is None or site.seconds < run.data.phases["other"] * line.share)
    ):
        site = Site(line.where, seconds=run.data.phases["other"] * line.share)
        line = dataclasses.replace(line, share=1.0)
    if site is None or min(run.share("other"), run.idle) < _SLOW_LINE:
        return None
    if site.seconds < max(LARGE * run.data.wall_s, 5 * LEAST_S):
        return None
    took = f"takes {units.seconds(site.seconds)}, {units.percent(site.seconds / run.data.wall_s)} of the run."
    if line is None:
        return Finding("slow-line", f"One line outside the model {took}", site.where, "", site.seconds)
    if line.where == site.where:
        message = f"{f'`{line.call}`' if line.call else 'One line'} {took}"
    else:
        message = f"`{site.where.text.replace('`', '')}` {took} {inside(line)}"
    cure = cure_for(line)
    return Finding(
        "slow-line", f"{message} {cure.advice}" if cure else message, line.where, cure.fix if cure else "", site.seconds
    )


def slow_line(run: Run) -> Iterator[Finding]:
    """The slowest line outside the model or, if there is none, the overhead of a framework's loop."""
    seconds, (function, share) = run.data.phases["other"], run.facts.framework_function
    if found := _slow_line(run):
        yield found
    elif run.facts.framework and min(run.share("other"), run.idle) >= _FRAMEWORK_SHARE and seconds >= _FRAMEWORK_S:
        where = f" The most, {units.percent(share)}, is in `{function}`." if share >= NOTABLE else ""
        draws = run.facts.output_share >= _OUTPUT_SHARE
        if draws:
            where = f" {units.percent(run.facts.output_share)} of that is its progress bar and other output."
        message = (
            f"{run.facts.framework}'s own code takes {units.percent(seconds / run.data.wall_s)} of the run, about "
            f"{units.seconds(run.data.step_phases['other'])} a step, whatever the batch's size.{where}"
        )
        fix = run.facts.quiet_fix * draws
        yield Finding("slow-framework", message, Where(), fix, run.over_run(min(run.share("other"), run.idle)))


def slow_evaluation(run: Run) -> Iterator[Finding]:
    seconds = run.data.phases["evaluation"]
    if seconds >= max(MOST * run.data.wall_s, 5 * LEAST_S) and not run.facts.evaluation_with_gradients:
        message = (
            f"Evaluation takes {units.percent(seconds / run.data.wall_s)} of the run, more than the training. "
            "Evaluate less often, or on a fixed part of the data."
        )
        yield Finding("slow-evaluation", message, run.facts.evaluation, "", seconds)


def unused_gradients(run: Run) -> Iterator[Finding]:
    found = run.facts.unused_gradients
    if found is not None and (stake := run.over_run(run.share("backward")) * found.share) >= LEAST_S:
        message = (
            f"{units.listing([f'`{name}`' for name in found.names])} get{'s' * (len(found.names) == 1)} "
            "gradients that no "
            f"optimizer uses: {units.percent(found.share)} of the weights. Freeze them, and the backward "
            "pass has less to do."
        )
        fix = "\n".join(f"{name}.requires_grad_(False)" for name in found.names)
        yield Finding("unused-gradients", message, Where(layer=found.names[0]), fix, stake)


def dense_embedding(run: Run) -> Iterator[Finding]:
    table, share = run.facts.dense_table, run.share("backward", "optimizer", "gpu_wait")
    if table is None or share < MOST or run.over_run(share) < LEAST_S:
        return
    message = (
        f"A step uses {table.rows_used:,} of the {table.rows:,} rows of the embedding `{table.layer}`, but "
        "its gradient "
        f"and its update cover them all. Backward and update take {units.percent(share)} of a step. Make "
        "the gradient sparse."
    )
    fix = f"{table.layer}.sparse = True"
    if not table.takes_sparse:
        message += " A row is then updated only in the steps that use it, with no weight decay."
        fix += f"\ntable_optimizer = torch.optim.SparseAdam([{table.layer}.weight], ...)  # step and clear it too"
        rest = f"[each for each in {table.model}.parameters() if each is not {table.layer}.weight]"
        fix += f"\noptimizer = torch.optim.{table.optimizer}({rest}, ...)" * (not table.is_only_weight)
    yield Finding("dense-embedding", message, Where(layer=table.layer), fix, run.over_run(share))


def no_cache(run: Run) -> Iterator[Finding]:
    found = run.facts.generation
    if found is None or found.cached or (seconds := found.decoded[0][1] or found.decoded[1][1]) < LEAST_S:
        return
    message = (
        f"The model generates without a key-value cache: for each new token it reads the whole text again, up to "
        f"{found.longest:,} tokens. With a cache it reads only the new one."
    )
    fix = "# Keep each attention layer's keys and values between calls, and pass only the newest token."
    if re.search(r"use_cache *= *False", found.where.text):
        fix = re.sub(r"use_cache *= *False", "use_cache=True", found.where.text)
    elif found.takes_cache:
        fix = f"{found.model}.generate(..., use_cache=True)"
    yield Finding("no-cache", message, found.where, fix, seconds)


def evaluation_with_gradients(run: Run) -> Iterator[Finding]:
    site = run.facts.evaluation_with_gradients
    if site is not None:
        seconds = run.data.phases["evaluation" if run.data.step_kind != "call" else "forward"]
        message = (
            "The model is evaluated with gradients on, so it keeps activations for a backward pass that never comes. "
            f"That costs memory, and part of the evaluation's {units.seconds(seconds)}."
        )
        yield Finding("eval-with-grad", message, site.where, "with torch.no_grad():\n    ...", seconds)


def anomaly_mode(run: Run) -> Iterator[Finding]:
    if run.facts.anomaly_mode is not None:
        stake = run.over_run(run.share("forward", "backward"))
        message = (
            "Anomaly detection is on. It records a stack for every operator and checks every gradient for NaN, "
            f"which slows forward and backward ({units.seconds(stake)} here)."
        )
        yield Finding(
            "anomaly-mode", message, run.facts.anomaly_mode, "torch.autograd.set_detect_anomaly(False)", stake
        )
