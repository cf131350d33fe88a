"""How long two candidates are raced, on a simulated clock."""

import functools
import itertools
import types

import pytest

from nbperf.measure import rounds
from nbperf.tools.tune import trial

ROUND_S = 0.5


@pytest.mark.parametrize(
    ("gain", "disturbed", "decided", "least_s", "most_s"),
    [(2, 0, True, 0, 3), (2, 12, True, 7, 30), (1.08, 12, False, 6, 7), (1, 0, False, 0, 3), (2, 1000, False, 29, 30)],
)
def test_only_a_large_gain_is_timed_until_the_noise_has_passed(monkeypatch, gain, disturbed, decided, least_s, most_s):
    now, count = [0.0], itertools.count()

    def new():
        """In the first ``disturbed`` rounds, every third sample is held up."""
        now[0] += ROUND_S
        done = next(count)
        return 1 / gain + 2 * (done < disturbed and done % 3 == 0)

    monkeypatch.setattr(trial, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(rounds, "run_rounds", functools.partial(rounds.run_rounds, clock=lambda: now[0]))
    original = types.SimpleNamespace(sample=lambda: 1.0, run_s=0.01)
    runner = types.SimpleNamespace(_original=original, _context=types.SimpleNamespace(budget_s=180))
    timing = trial.TrialRunner.race(runner, original, types.SimpleNamespace(sample=new), left_s=100)
    assert (timing.speedup.low > 1) is decided and least_s <= now[0] <= most_s
