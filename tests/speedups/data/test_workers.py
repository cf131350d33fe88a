import copy
import multiprocessing

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import nbperf
from nbperf.sandbox.stand_ins import Rewinding
from nbperf.speedups.data.workers import DatasetGuard


@pytest.fixture
def loader():
    loader = nbperf.keep_workers(DataLoader(TensorDataset(torch.arange(8)), 2, num_workers=1))
    yield loader
    loader._iterator = None
    assert not multiprocessing.active_children()


def firsts(batches):
    return [int(each[0][0]) for each in batches]


def test_workers_stay_until_the_data_set_changes(loader):
    next(iter(loader))
    workers = multiprocessing.active_children()
    assert firsts(loader) == firsts(loader) == [0, 2, 4, 6] and multiprocessing.active_children() == workers
    loader.dataset.tensors[0].add_(1)
    assert firsts(loader) == [1, 3, 5, 7]


def test_a_pass_inside_another_leaves_that_one_whole(loader):
    seen = [(int(x[0]), firsts(loader) if x[0] == 2 else None) for (x,) in loader]
    assert seen == [(0, None), (2, [0, 2, 4, 6]), (4, None), (6, None)]


def test_a_pass_that_is_over_stays_so(loader):
    assert len(firsts(old := iter(loader))) == len(old) == 4
    new = iter(loader)
    assert not firsts(old) and len(firsts(new)) == 4


def test_a_pass_that_has_given_its_last_batch_frees_the_workers(loader):
    old = iter(loader)
    assert len([next(old) for _ in range(4)]) == 4
    workers, new = multiprocessing.active_children(), iter(loader)
    assert multiprocessing.active_children() == workers and not firsts(old) and len(firsts(new)) == 4


def test_a_loader_that_is_built_from_its_settings_keeps_no_workers(loader):
    assert firsts(loader) and not loader.persistent_workers


def test_a_trial_can_rewind_a_pass(loader):
    next(held := iter(loader))
    assert firsts(Rewinding(held, "held")) == [0, 2, 4, 6] and firsts(held) == [2, 4, 6]


def test_kept_batches_hold_no_file_and_the_loader_can_be_copied(loader):
    assert not any(x.is_shared() for (x,) in loader)
    assert firsts(copy.deepcopy(loader)) == [0, 2, 4, 6]


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("bad.append(i)", "bad"),
        ("self.counts[i] += 1", "self.counts"),
        ("self.last = i", "self.last"),
        ("global count; count = 1", "count"),
        ("row = {}; row['a'] = 1; row.update(b=2)", ""),
        ("self.load(i)", "self.loaded"),
        ("i = self.counts.get(i, 0)", ""),
        ("global bad; i = len(bad)", ""),
        ("i = torch.load(i)", ""),
        ("Rare().load(i)", ""),
        ("torch.backends.cudnn.benchmark = False", ""),
    ],
)
def test_a_rare_line_that_changes_the_data_set_rules_workers_out(notebook, line, name):
    notebook.run(
        f"""
        bad = []
        class Rare(torch.utils.data.Dataset):
            def __init__(self): self.counts = {{}}
            def __setstate__(self, state): self.counts = state
            def load(self, i): self.loaded = i
            def __getitem__(self, i):
                if i == 77: {line}
                return i
        data = Rare()
        """
    )
    why = DatasetGuard(DataLoader(notebook["data"])).why_no_workers()
    assert f"may change `{name}`" in why if name else not why
