"""The search, on a made-up machine whose step times and clock are known."""

from dataclasses import dataclass

import msgspec
import pytest
import torch

from nbperf.hardware import machine
from nbperf.measure import stats
from nbperf.measure.agreement import Agreement
from nbperf.report.progress import silent
from nbperf.tools.tune.data import Sameness, Trial, TuneData
from nbperf.tools.tune.moves import GRAPH, Move
from nbperf.tools.tune.report import TuneReport
from nbperf.tools.tune.search import Search
from nbperf.tools.tune.trial import Rejected, Timing

TF32, BF16, LAYOUT, NOTHING = (
    Move("tf32", stake=0.6),
    Move("bf16", stake=0.5),
    Move("layout", stake=0.4),
    Move("nothing"),
)
COMPILE, OWN_GRAPHS = (
    Move("compile", stake=0.9, slot="c", compile_cost=1),
    Move("own graphs", slot="c", compile_cost=0.7, excludes=(GRAPH,)),
)


@dataclass
class Candidate:
    moves: tuple
    one_time_s: float = 0.0
    released: bool = False

    def release(self):
        self.released = True


class Machine:
    """A step takes as long as the slower of the host and the GPU."""

    first_trial_s, reference_s = 3.0, 0.0

    def __init__(self, host_s, gpu_s, rejects=()):
        self.host_s, self.gpu_s, self.rejects, self.now, self.built = host_s, gpu_s, rejects, 0.0, []

    def step_s(self, candidate):
        names = {move.name for move in candidate.moves}
        gpu_s = self.gpu_s / (4 if "bf16" in names else 2 if "tf32" in names else 1) / (2 if "compile" in names else 1)
        return max(0 if GRAPH in names else self.host_s, gpu_s / (1.5 if {"bf16", "layout"} <= names else 1))

    def build(self, recipe):
        if any(move in self.rejects for move in recipe):
            raise Rejected("it differs")
        cold = COMPILE in recipe and not any(COMPILE in each.moves for each in self.built)
        self.now += 40 * cold + 1
        self.built.append(Candidate(tuple(recipe), 40.0 * cold))
        return self.built[-1], None

    def race(self, old, new, left_s):
        self.now += 2
        ratio = self.step_s(old) / self.step_s(new)
        return Timing(((self.step_s(old),), (self.step_s(new),)), stats.Speedup(ratio, 0.995 * ratio, 1.005 * ratio))

    def search(self, offered, deadline=180, compile_s=45, grace_s=0):
        limits = {"deadline": deadline, "compile_s": compile_s, "grace_s": grace_s}
        search = Search(self, Candidate(()), offered, **limits, progress=silent, clock=lambda: self.now)
        search.run()
        assert [each for each in self.built if not each.released] == [search.best.candidate][
            : len(search.best.candidate.moves)
        ]
        assert search.best.speedup.ratio == pytest.approx(
            self.step_s(Candidate(())) / self.step_s(search.best.candidate)
        )
        return search, [move.name for move in search.best.candidate.moves]


def shown(trials):
    data = TuneData("", "", "", tuple(trials), 1.0, "finished", 10.0, 1.0)
    return str(TuneReport(data, (), machine.environment(torch.device("cpu")), ()))


def test_moves_that_only_pay_together_are_found_and_those_that_add_nothing_are_dropped():
    search, winner = Machine(host_s=8, gpu_s=8).search([TF32, BF16, LAYOUT, NOTHING, Move(GRAPH, stake=0.9)])
    assert winner == ["bf16", "layout", GRAPH]
    assert [search.gains[name].speedup for name in winner] == pytest.approx([6, 1.5, 6])


def test_a_gain_names_no_move_that_was_dropped():
    class Slow(Machine):
        def race(self, old, new, left_s):
            self.now += 5
            return super().race(old, new, left_s)

    # All three come in together, and the budget ends after the first has gone again.
    search, winner = Slow(8, 8).search([NOTHING, BF16, Move(GRAPH, stake=0.9)], deadline=41)
    assert winner == ["bf16", GRAPH] and {search.gains[name].move for name in winner} == {f"bf16 + {GRAPH}"}


@pytest.mark.parametrize(
    ("low", "high", "said"),
    [(0.8, 0.9, "it is needed"), (0.8, 1.2, "stays: too noisy to tell"), (0.98, 0.995, "stays: it gains a little")],
)
def test_a_move_is_called_needed_only_on_a_clear_loss_without_it(low, high, said):
    trial = Trial((), (), ("bf16",), "no gain", speedup=low, speedup_interval=(low, high))
    assert said in shown([trial])


def test_a_graph_that_pays_only_after_compiling_comes_back():
    search, winner = Machine(host_s=2, gpu_s=10).search([BF16, Move(GRAPH), COMPILE, OWN_GRAPHS])
    assert winner == ["bf16", GRAPH, "compile"] and search.one_time_s == 40
    assert not any("own graphs" in trial.added for trial in search.trials)


@pytest.mark.parametrize(("host_s", "winner"), [(2, ["compile"]), (12, ["own graphs"])])
def test_compiled_code_that_no_graph_takes_is_tried_without(host_s, winner):
    class Apart(Machine):
        def step_s(self, candidate):
            own = OWN_GRAPHS in candidate.moves
            return super().step_s(Candidate((Move(GRAPH), COMPILE)) if own else candidate)

        def build(self, recipe):
            if {COMPILE, Move(GRAPH)} <= set(recipe):
                raise Rejected("it differs")
            return super().build(recipe)

    assert Apart(host_s, 10).search([Move(GRAPH), COMPILE, OWN_GRAPHS])[1] == winner


@pytest.mark.parametrize(
    ("broken", "tried"), [("padded", ["padded", "compile", "own graphs"]), ("compile", ["padded", "compile"])]
)
def test_only_a_failure_of_the_plain_compile_ends_compiling(broken, tried):
    class Broken(Machine):
        def build(self, recipe):
            if any(move.name == broken for move in recipe):
                raise RuntimeError("no compiler")
            return super().build(recipe)

    search, _ = Broken(1, 10).search([Move("padded", stake=0.95, slot="c", compile_cost=1), COMPILE, OWN_GRAPHS])
    assert [trial.added[0] for trial in search.trials] == tried


@pytest.mark.parametrize("deadline", range(55, 75, 2))
def test_tidying_up_never_costs_the_compile(deadline):
    machine = Machine(1, 10)
    _, winner = machine.search([TF32, BF16, COMPILE], deadline)
    assert {"bf16", "compile"} <= set(winner) and machine.now <= deadline


@pytest.mark.parametrize("deadline", range(52, 80, 4))
def test_tidying_up_leaves_room_for_a_compile_that_takes_longer_than_expected(deadline):
    machine = Machine(1, 10)
    _, winner = machine.search([TF32, BF16, LAYOUT, COMPILE], deadline, compile_s=26)
    assert "compile" in winner and machine.now <= deadline


@pytest.mark.parametrize(("grace_s", "winner", "said"), [(7, ["compile"], "kept"), (0, [], "too noisy to tell")])
def test_a_compile_that_ends_at_the_deadline_is_still_timed(grace_s, winner, said):
    class Hurried(Machine):
        def race(self, old, new, left_s):
            timing = super().race(old, new, left_s)
            return timing if left_s >= 2 else Timing(timing.samples, stats.Speedup(timing.speedup.ratio, 0.26, 4.8))

    search, found = Hurried(1, 10).search([COMPILE], deadline=40, compile_s=25, grace_s=grace_s)
    assert found == winner and said in shown(search.trials)


class Rounding(Machine):
    """bfloat16 gains a fixed share, with the check that an H100 recorded for a ResNet-18 under it."""

    move = Move("bf16", stake=0.5, precision="bfloat16")
    measures = Agreement("losses", 0.0033, 0.02), Agreement("gradients", 0.37, 1.58), Agreement("updates", 0.47, 1.97)
    recorded = Sameness(measures, steps=10, in_float64=False, random=False, original_losses=(), tuned_losses=())

    def __init__(self, gain, **changes):
        super().__init__(0, 1)
        self.gain, self.check = gain, msgspec.structs.replace(self.recorded, **changes)

    def step_s(self, candidate):
        return (
            1
            / (self.gain if self.move in candidate.moves else 1)
            / (3 if Move(GRAPH, stake=0.9) in candidate.moves else 1)
            / (2 if COMPILE in candidate.moves else 1)
        )

    def build(self, recipe):
        return super().build(recipe)[0], self.check


@pytest.mark.parametrize("others", [[], [Move(GRAPH, stake=0.9)]])
def test_bfloat16_is_left_out_where_it_gains_little_and_changes_the_gradients_a_lot(others):
    search, winner = Rounding(1.05).search([Rounding.move, *others])
    assert winner == [move.name for move in others]
    said = shown(search.trials)
    assert "Left out bf16: it gains only 5%" in said and "Nothing made" not in said and "adds nothing" not in said


@pytest.mark.parametrize("others", [[], [Move(GRAPH, stake=0.9)]])
@pytest.mark.parametrize(
    ("gain", "changes"),
    [(1.5, {}), (1.05, {"measures": (Agreement("gradients", 0.01, 0.05),)}), (1.05, {"random": True})],
)
def test_bfloat16_stays_where_it_gains_much_or_its_rounding_is_not_in_doubt(gain, changes, others):
    assert "bf16" in Rounding(gain, **changes).search([Rounding.move, *others])[1]


@pytest.mark.parametrize(("gain", "winner"), [(1.05, ["tf32"]), (1.5, ["bf16"])])
def test_bfloat16_in_doubt_must_beat_tf32_and_not_only_float32(gain, winner):
    class Products(Rounding):
        def step_s(self, candidate):
            return super().step_s(candidate) / (2 if {TF32, self.move} & set(candidate.moves) else 1)

    assert Products(gain).search([TF32, Rounding.move])[1] == winner


@pytest.mark.parametrize("deadline", range(55, 100, 10))
def test_a_doubtful_bfloat16_is_judged_however_little_time_that_leaves_for_compiling(deadline):
    assert "bf16" not in Rounding(1.05).search([Rounding.move, Move(GRAPH, stake=0.9), COMPILE], deadline)[1]


@pytest.mark.parametrize("deadline", range(55, 100, 10))
def test_bfloat16_that_gained_much_by_itself_does_not_cost_the_compile(deadline):
    _, winner = Rounding(1.5).search([Rounding.move, Move(GRAPH, stake=0.9), COMPILE], deadline)
    assert winner == ["bf16", GRAPH, "compile"]


def test_a_rejected_move_is_in_no_later_trial():
    search, winner = Machine(1, 10, rejects=[BF16]).search([TF32, BF16, LAYOUT, NOTHING])
    assert winner == ["tf32"] and [trial.status for trial in search.trials if "bf16" in trial.moves] == ["rejected"]


@pytest.mark.parametrize("deadline", [0, 5, 30])
def test_the_deadline_is_kept_and_what_it_cost_is_named(deadline):
    machine = Machine(1, 10)
    search, _ = machine.search([TF32, BF16, LAYOUT, COMPILE], deadline)
    assert machine.now <= deadline and search.trials[-1].added == ("compile",) and search.trials[-1].status == "skipped"


def test_another_cards_precision_is_kept_whatever_it_gains_here():
    assert Machine(10, 1).search([Move("fp16", untimed=True), NOTHING, Move(GRAPH)])[1] == ["fp16", GRAPH]


def test_one_far_slower_candidate_does_not_make_the_others_look_costly():
    class Crowded(Machine):
        def step_s(self, candidate):
            return super().step_s(candidate) * (25 if threads in candidate.moves else 1)

        def race(self, old, new, left_s):
            self.now += 20 * (threads in new.moves)
            return super().race(old, new, left_s)

    threads = Move("threads", stake=0.9, slot="threads")
    assert Crowded(1, 10).search([threads, TF32], deadline=35)[1] == ["tf32"]
