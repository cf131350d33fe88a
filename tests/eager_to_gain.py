"""Makes fast take every speed-up that is right, whatever it gains, so that no timing decides what a test covers."""

import torch

from nbperf.tools.fast import (
    batch_source,
    call_rate,
    candidates,
    chooser,
    ledger,
    optimizers,
    run,
    run_state,
    step_trials,
    steps,
    trials,
)


def install(monkeypatch, step_graphs=False):
    monkeypatch.setattr(steps, "_WATCHED_WITH_MODULES", 5 if step_graphs else 10**6)
    monkeypatch.setattr(steps, "_WATCHED", 4 if step_graphs else 10**6)
    for name, value in (
        ("_REPLAY_S", 0),
        ("_GAIN", 0),
        ("_SET_UP_S", -1e9),
        ("_MOST_WAIT", 1e9),
        ("_FEWEST_REPLAYS", 4),
    ):
        monkeypatch.setattr(steps, name, value)
    monkeypatch.setattr(step_trials, "_branches_may_pay", lambda *args: False)
    monkeypatch.setattr(step_trials, "_branches_gain", lambda *args: True)
    monkeypatch.setattr(ledger.Ledger, "affords", lambda *args, **options: True)
    for name in ("_GRAPH_GAIN", "_RECIPE_GAIN", "_HALF_GAIN", "_REPLAY_S", "_BRIEF_S"):
        monkeypatch.setattr(chooser, name, 0)
    monkeypatch.setattr(trials.Timing, "gpu_bound", False)
    monkeypatch.setattr(trials, "_LAG_S", 60)
    monkeypatch.setattr(call_rate.CallRate, "calls_left", 10**6)
    monkeypatch.setattr(run, "HISTORY", run_state.History())
    monkeypatch.setattr(candidates.Candidates, "is_due", lambda self, *times: bool(self))
    monkeypatch.setattr(candidates, "_COMPILING_S", 1e12)
    monkeypatch.setattr(
        chooser.Chooser,
        "worth_recording",
        lambda self, shape, _: self.store.shape_counts.share_to_come(shape) > 0 and self.store.can_record,
    )
    monkeypatch.setattr(batch_source.BatchSource, "_left_s", 100.0)
    monkeypatch.setattr(batch_source.BatchSource, "_worker_count", 2)
    monkeypatch.setattr(batch_source.BatchSource, "_worth_workers", lambda self: self._may_fork)
    monkeypatch.setattr(batch_source.BatchSource, "judge_cache", lambda *args: None)
    monkeypatch.setattr("nbperf.tools.fast.loader_pass._JUDGED_BATCHES", 0)
    monkeypatch.setattr("nbperf.tools.fast.loader_pass._WORTH_READY_S", 1e-9)
    monkeypatch.setattr("nbperf.speedups.data.fetch._QUICK_CHECK_S", 60)
    monkeypatch.setattr(optimizers, "_TIMED_STEPS", 10**9)
    if not torch.cuda.is_available():
        monkeypatch.setattr(
            run.Session, "_precisions", lambda self, _: (torch.float16 if self._gpu else torch.bfloat16, False)
        )
