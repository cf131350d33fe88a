"""tune's figure for the whole cell. The cells sleep, and a planted move shortens their sleep."""

import pytest
from support import MLP, STEP, flat, loop

from nbperf.tools.tune import moves, run, trial
from nbperf.tools.tune.whole_cell import time_cell

pytestmark = pytest.mark.slow

SETUP = MLP + "pause = 0.02\ndef evaluate(): model(x); time.sleep(0.1)\n"
SLOW_STEP = STEP + "time.sleep(pause)\n"
EPOCH = loop(5, SLOW_STEP) + "\nevaluate()"


@pytest.fixture
def tune(notebook, monkeypatch):
    def tuned(cell, *lines, budget=120):
        planted = [moves.Move(line, lambda draft, line=line: draft.setup.append(line)) for line in lines]
        monkeypatch.setattr(moves, "MOVES", (lambda context: iter(planted),))
        monkeypatch.setattr(run, "_MOST_WHOLE_RUNS", 2)
        monkeypatch.setattr(trial, "_ENOUGH_ROUNDS", 6)
        monkeypatch.setattr(trial, "_PRECISE_WIDTH", 1.3)
        notebook.run(SETUP)
        return notebook.magic(f"tune --budget {budget}", cell)

    return tuned


def test_evaluation_and_one_time_costs_are_in_the_headline(tune):
    report = tune(loop(2, EPOCH).replace("for i", "for epoch", 1), "pause = 0.005; time.sleep(0.03)")
    data = report._data
    assert data.cell_ran_whole and 1 < report.cell_speedup < report.speedup, report
    assert data.cell_s > 0.4 and data.tuned_cell_s > 0.25 and report.headline.startswith("The tuned cell is about")


def test_code_that_makes_the_cell_slower_is_not_handed_back(tune):
    cell = loop(10, SLOW_STEP) + "\n"
    report = tune(cell, "pause = 0.01; time.sleep(1)")
    assert (report.code, report.cell_speedup) == (cell, 1) and "costs more than it saves" in report.headline


@pytest.mark.parametrize("late", ["time.sleep(1)", "1 / 0"])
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
    report = tune(cell, "pause = 0.005; time.sleep(0.1)", budget=25)
    assert report.cell_speedup is None and "The tuned cell pays after" in report.headline, report


def test_nothing_is_claimed_where_nothing_was_tried(tune):
    assert tune(STEP).headline.startswith("Nothing was tried, since no move fits")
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
    monkeypatch.setattr(moves, "MOVES", ())
    notebook.magic("tune --budget 8", cell)
    assert (found[0] and found[0].steps) == (steps and pytest.approx(steps, rel=0.01))
