"""tune's figure for the whole cell. The cells sleep, and a planted move shortens their sleep."""

import time

import pytest
from support import MLP, STEP, flat, loop

from nbperf.measure import rounds
from nbperf.tools.tune import moves, run, search, trial
from nbperf.tools.tune.whole_cell import time_cell

pytestmark = pytest.mark.slow

SETUP = MLP + "pause = 0.02\ndef evaluate(): model(x); sleep(0.1)\n"
SLOW_STEP = STEP + "sleep(pause)\n"
EPOCH = loop(5, SLOW_STEP) + "\nevaluate()"


@pytest.fixture
def tune(notebook, monkeypatch):
    """On a clock that only the cell's sleep moves, so that every figure is known and no load changes it."""
    now = [time.perf_counter()]

    def sleep(seconds):
        now[0] += seconds

    def clock():
        return sleep(1e-7) or now[0]

    notebook.shell.user_ns["sleep"] = sleep
    monkeypatch.setattr(time, "perf_counter", clock)
    for function in (rounds.run_rounds, search.Search.__init__):
        monkeypatch.setitem(function.__kwdefaults__, "clock", clock)

    def tuned(cell, *lines, budget=120):
        planted = [moves.Move(line, lambda draft, line=line: draft.setup.append(line)) for line in lines]
        monkeypatch.setattr(moves, "MOVES", (lambda context: iter(planted),))
        monkeypatch.setattr(run, "_MOST_WHOLE_RUNS", 2)
        monkeypatch.setattr(trial, "_ENOUGH_ROUNDS", 3)
        notebook.run(SETUP)
        return notebook.magic(f"tune --budget {budget}", cell)

    return tuned


def test_evaluation_and_one_time_costs_are_in_the_headline(tune):
    report = tune(loop(2, EPOCH).replace("for i", "for epoch", 1), "pause = 0.005; sleep(0.03)")
    data = report._data
    assert data.cell_ran_whole and report.headline.startswith("The tuned cell is about"), report
    assert (data.cell_s, data.tuned_cell_s, report.cell_speedup) == pytest.approx((0.4, 0.28, 0.4 / 0.28), rel=0.02)
    assert report.cell_speedup < report.speedup


def test_code_that_makes_the_cell_slower_is_not_handed_back(tune):
    cell = loop(10, SLOW_STEP) + "\n"
    report = tune(cell, "pause = 0.01; sleep(1)")
    assert (report.code, report.cell_speedup) == (cell, 1) and "costs more than it saves" in report.headline


@pytest.mark.parametrize("late", ["sleep(1)", "1 / 0"])
def test_a_move_that_harms_what_comes_after_the_steps_gives_way_to_the_one_before(tune, late):
    cell = "for _ in range(1):\n" + "\n".join(
        "    " + line for line in (loop(25, SLOW_STEP) + "\nevaluate()").split("\n")
    )
    report = tune(cell, "pause = 0.014", f"pause = 0.007; evaluate = lambda: {late}")
    assert report.moves == ("pause = 0.014",) and "Rejected pause = 0.007" in flat(report), report


@pytest.mark.parametrize(
    "cell", [SLOW_STEP, "while True:\n" + loop(5, SLOW_STEP).partition("\n")[2]], ids=["one step", "endless"]
)
def test_without_a_length_the_break_even_leads(tune, cell):
    report = tune(cell, "pause = 0.005; sleep(0.1)", budget=25)
    assert report.cell_speedup is None and "The tuned cell pays after" in report.headline, report


def test_nothing_is_claimed_where_nothing_was_tried(tune):
    assert tune(SLOW_STEP).headline.startswith("Nothing was tried, since no move fits")
    assert tune(SLOW_STEP, "pause = 0", budget=0.01).headline.startswith("Nothing was tried, since the budget")


FUNCTION = (
    "def train(epochs):\n    for epoch, _ in enumerate(range(1, epochs + 1)):\n        for _ in range(5): step()\n"
)
LIGHTNING = """
import lightning as L
class Lit(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = model
    def training_step(self, batch):
        return self.net(x).sum()
    def configure_optimizers(self):
        return optimizer
lit = Lit()
"""


@pytest.mark.parametrize(
    ("before", "cell", "steps"),
    [
        ("", "for i in range(10**6): step()\nevaluate()", 10**6),
        (FUNCTION, "train(10**5)", 5 * 10**5),
        ("rows = [(i, -i) for i in range(10**5)]", "for a, b in rows:\n    step(); step()", 2 * 10**5),
        ("", "for i in range(10**6):\n    step()\n    if i < 0: break", None),
        ("", "for i in iter(range(10**6)): step()", None),
        pytest.param(LIGHTNING, "L.Trainer(max_epochs=10**4, accelerator='cpu').fit(lit, torch.utils.data.DataLoader(range(7)))", 7 * 10**4, marks=pytest.mark.full),
    ],
)  # fmt: skip
def test_a_long_loop_shows_its_length(tune, notebook, monkeypatch, before, cell, steps):
    found = []
    monkeypatch.setattr(run, "time_cell", lambda *args: found.append(time_cell(*args)))
    notebook.run(SETUP + before + "\ndef step(): optimizer.zero_grad(); model(x).sum().backward(); optimizer.step()")
    notebook.run("model.register_forward_hook(lambda *_: sleep(0.003))")
    monkeypatch.setattr(moves, "MOVES", ())
    notebook.magic("tune --budget 8", cell)
    assert (found[0] and found[0].steps) == (steps and pytest.approx(steps, rel=0.01))
