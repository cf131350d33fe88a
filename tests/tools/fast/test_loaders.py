"""Cells that tempt a cache or a worker into other batches than the loader's own."""

import functools
import multiprocessing
import os
import random
import signal
import textwrap
import threading
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch

from nbperf.hardware import machine
from nbperf.sandbox.stand_ins import Rewinding
from nbperf.speedups.data import finishing, sample_guard
from nbperf.speedups.data.cache import ColumnCache
from nbperf.speedups.data.fetch import Fetcher
from nbperf.speedups.data.pipelines import Images
from nbperf.speedups.data.pool import Pool
from nbperf.speedups.data.stored_images import StoredImages
from nbperf.tools.fast import loader_pass

CACHE, WORKERS = "sample cache", "loader workers"


def cell(epoch="pass", step="pass"):
    seen = "seen.append([each.double().sum().item() if torch.is_tensor(each) else len(repr(each)) for each in leaves(batch)])"
    shown = "print(type(batch), [(type(each), each.dtype, each.shape, each.device) for each in leaves(batch) if torch.is_tensor(each)])"
    return f"from torch.utils._pytree import tree_leaves as leaves\nfor epoch in range(6):\n    {epoch}\n    for batch in loader:\n        {seen}; {shown}\n        {step}"


def item(*lines):
    return "def get(self, i):\n" + "".join(f"    {line}\n" for line in lines) + "Points.__getitem__ = get\n"


LARGE = "data.x = np.random.rand(68, 5000).astype('f4')\n"
FILES = "os.makedirs('d', exist_ok=True)\nfor i in range(68): np.save(f'd/{i}.npy', np.full(3, i))\n"
LISTING = "loader = DataLoader(data, 8, collate_fn=list)"
#: More set-up, what each epoch begins with, and what follows each batch.
KEPT = {
    "nothing special": ("", "pass", "pass"),
    "a batch changed in place": ("", "pass", "batch[0].mul_(0.5); batch[1].numpy()[:] = 0"),
    "a curriculum": (item("return self.x[i] * self.scale"), "data.scale = 1 + epoch // 3", "pass"),
    "a global": (item("return self.x[i] * scale") + "scale = 1", "pass", "if len(seen) == 31: scale = 2"),
    "a sample rewritten": ("", "pass", "if len(seen) == 31: data.x[17] = 30.0"),
    "a large array rewritten": (LARGE, "pass", "if len(seen) == 28: data.x[::3, 1] = 3000.0"),
    "a large array read across rows": (LARGE + "data.y = np.zeros(300_000)\n" + item("return self.x[i, 0] + self.y[i * 7]"), "pass", "if len(seen) == 28: data.y[::2] = 5"),
    "a large array read through an index": (LARGE + "order = list(range(68))[::-1]\n" + item("return self.x[order[i], :9]"), "pass", "if len(seen) == 28: data.x[5] = 3000.0"),
    "named tuples": ("import collections; Row = collections.namedtuple('Row', 'x n')\n" + item("return Row(self.x[i], i)"), "pass", "seen.append(batch.x.sum().item())"),
    "a label in a list": ("data.y = [0] * 68\n" + item("return self.x[i], self.y[i]"), "pass", "if len(seen) == 28: data.y[::2] = [1] * 34"),
    "a grown data set": ("", "if epoch == 3: data.x = torch.cat([data.x, data.x[:9] + 1])", "pass"),
    "a file rewritten": (FILES + item("return np.load(f'd/{i}.npy')"), "pass", "if len(seen) == 28: [np.save(f'd/{i}.npy', np.full(3, -i)) for i in range(30)]"),
    "dicts, numbers and strings": (item("return {'x': self.x[i].numpy(), 'n': i, 'f': i / 2, 'name': 'a' * i}"), "pass", "pass"),
    "an abandoned iterator": ("", "pass", "if len(seen) % 5 == 0: seen.append(next(iter(loader))[1].sum().item())"),
    "a subset, and a dropped last batch": ("loader = DataLoader(Subset(Subset(data, range(1, 68)), [*range(60), 3]), 8, True, drop_last=True)", "pass", "pass"),
    "repeated samples": ("loader = DataLoader(data, 8, sampler=torch.utils.data.WeightedRandomSampler(range(1, 69), 64))", "pass", "pass"),
    "a generator of its own": ("loader = DataLoader(data, 8, True, generator=torch.Generator().manual_seed(3))", "pass", "pass"),
    "a new loader for each pass": ("", "loader = DataLoader(data, 4 + epoch, True)", "pass"),
    "a collate function that changes its samples": (item("time.sleep(0.0002)", "return self.x[i, : 1 + i % 9].clone()") + "loader = DataLoader(data, 8, True, collate_fn=lambda rows: nn.utils.rnn.pad_sequence([row.add_(torch.rand(1)) for row in rows]))", "pass", "pass"),
    "a row changed through the batch": (item("time.sleep(0.0002)", "return self.x[i], self.x[i] + 1") + LISTING, "pass", "if epoch == 3: [each.mul_(2) for each in batch[0]]"),
    "an array's row changed through the batch": ("data.x = data.x.numpy().copy()\n" + item("time.sleep(0.0002)", "return torch.from_numpy(self.x[i]), self.x[i, :2]") + LISTING, "pass", "if epoch == 3: batch[0][0].mul_(2); batch[1][1][:] = 9"),
    "a label changed through the batch": ("data.y = [{'n': torch.zeros(1)} for _ in range(68)]\n" + item("time.sleep(0.0002)", "return self.y[i]") + LISTING, "pass", "if epoch == 3: batch[0]['n'] = torch.ones(1)"),
    "a new generator with a seed": (item("return self.x[i] + np.random.default_rng(i).normal() + random.Random(i).random()"), "pass", "pass"),
    "a sampler without a length": ("class Some(torch.utils.data.Sampler):\n    def __iter__(self): return iter(range(60))\nloader = DataLoader(data, 8, sampler=Some())", "pass", "pass"),
    "a sampler whose length draws": ("class Some:\n    def __iter__(self): return iter(np.random.permutation(64).reshape(8, 8).tolist())\n    def __len__(self): return len(list(iter(self)))\nloader = DataLoader(data, batch_sampler=Some())", "pass", "pass"),
    "a sampler that changes the data set": ("class Some:\n    def __iter__(self):\n        data.scale = 1 + epoch // 3\n        return iter(np.arange(68).reshape(17, 4).tolist())\ndata.scale = 1\n" + item("return self.x[i] * self.scale") + "loader = DataLoader(data, batch_sampler=Some(), num_workers=2)", "pass", "pass"),
    "a masked array": ("data.x = np.ma.array(data.x.numpy(), mask=False)\n" + item("return self.x[i].filled(0)"), "if epoch == 3: data.x[:30] = np.ma.masked", "pass"),
    "a masked array's filling": ("data.x = np.ma.array(data.x.numpy(), mask=data.x.numpy() > 1, fill_value=0)\n" + item("return self.x[i].filled()"), "if epoch == 3: data.x.fill_value = 5", "pass"),
    "new attributes that it does not read": ("", "pass", "setattr(data, f'loss_{len(seen)}', 1)"),
    "an attribute that only the sampler sets": ("class Some:\n    def __iter__(self):\n        data.scale = 1 + epoch // 3\n        return iter(np.arange(68).reshape(17, 4).tolist())\n" + item("return self.x[i] * self.scale") + "loader = DataLoader(data, batch_sampler=Some(), num_workers=1)", "pass", "pass"),
    "the default dtype": (item("return torch.tensor(0.1)"), "torch.set_default_dtype(torch.float64 if epoch == 4 else torch.float32)", "pass"),
    "samples that get gradients late": ("", "data.x.requires_grad_(epoch == 5)", "print(batch[0].requires_grad)"),
    "the user's workers": (item("return self.x[i] * self.scale") + "loader = DataLoader(data, 8, True, num_workers=2)", "data.scale = 1 + epoch // 3", "data.scale = 1 + epoch // 3"),
    "a batch size that changes in mid-pass": ("", "pass", "if len(seen) == 31: loader.batch_sampler.batch_size = 5"),
    "a sampler's indices that change in mid-pass": ("loader = DataLoader(data, 8, sampler=torch.utils.data.SubsetRandomSampler([*range(68)]))", "pass", "if len(seen) == 31: loader.sampler.indices.reverse()"),
    "a value that gets a draw late": (item("return self.x[i] + (random.random() if late else 0)"), "late = epoch > 3", "pass"),
}  # fmt: skip
#: With why nothing is kept.
DECLINED = {
    "a generator of its own": ("data.rng = np.random.default_rng(0)\n" + item("return self.x[i] + self.rng.normal()"), "`dataset.rng`"),
    "Python's random": (item("return self.x[i] + random.random()"), "draws random"),
    "a new NumPy generator": (item("return self.x[i] * (np.random.default_rng().random() < 2)"), "draws random"),
    "a new generator of Python's": (item("return self.x[i] * (random.Random().random() < 2)"), "draws random"),
    "a draw on the model's device": (item("return self.x[i].to(device) + torch.randn(16, device=device)"), "draws random"),
    "a rare draw": (item("return self.x[i] + (np.random.rand() if i == 40 else 0)"), "draws random"),
    "a draw in the user's workers": (item("return self.x[i] + torch.rand(1)") + "loader = DataLoader(data, 8, True, num_workers=2)", "draws random"),
    "a counter": ("data.n = 0\n" + item("self.n += 1", "return self.x[i] * self.n"), "changes `dataset.n`"),
    "a counter in the user's workers": ("data.n = 0\n" + item("self.n += 1", "return self.x[i] * self.n") + "loader = DataLoader(data, 8, True, num_workers=2)", "changes `dataset.n`"),
    "a large tensor changed through NumPy in workers": ("table, order = torch.ones(68, 5000), list(range(68))\n" + item("row = table[order[i]].numpy()", "row *= 0.5", "return row") + "loader = DataLoader(data, 8, num_workers=2)", "changes `table`"),
    "a rare print": (item("if i == 40: print('odd')", "return self.x[i]"), "`print`"),
    "a clock": (item("return self.x[i] * (time.time() > 0)"), "time.time"),
    "the gradient mode": (item("return self.x[i] * torch.is_grad_enabled()"), "`is_grad_enabled`"),
    "a log file": (item("with open('log', 'a') as file: print(i, file=file)", "return self.x[i]"), "`print`"),
}  # fmt: skip


@pytest.mark.parametrize("update", ["pass", "opt.step()"], ids=["in its turn", "ahead"])
@pytest.mark.parametrize("name", KEPT)
def test_kept_samples_are_the_loaders_own(twins, name, update):
    before, epoch, step = KEPT[name]
    assert CACHE in twins(before, cell(epoch, f"{update}\n        {step}")).names
    assert not multiprocessing.active_children()


def test_a_kept_batch_is_taken_once_and_right_after_the_update(twins, notebook, monkeypatch):
    taken, get = [], ColumnCache.get
    monkeypatch.setattr(ColumnCache, "get", lambda *args: taken.append(notebook["phase"]) or get(*args))
    twins("", cell("phase = 'first'", "phase = 'update'; opt.step(); opt.step(); phase = 'after'"))
    assert taken[-27:] == (["first"] + ["update"] * 7 + ["after"]) * 3


@pytest.mark.parametrize("batches", ["zip(loader, loader)", "DataLoader(data, 8, True, drop_last=True)"])
def test_no_batch_is_finished_in_vain(twins, monkeypatch, batches):
    taken, get = [], ColumnCache.get
    monkeypatch.setattr(ColumnCache, "get", lambda cache, rows: taken.append(tuple(rows)) or get(cache, rows))
    twins("", cell("pass", "opt.step()").replace("in loader", f"in {batches}"))
    assert len(set(taken)) == len(taken) > 20 and {len(each) for each in taken} <= {8, 4 * ("zip" in batches)}


def test_a_data_set_may_grow_after_its_last_batch(twins):
    grow = "if len(seen) == 32: data.x = torch.cat([data.x, data.x[:8]])"
    assert CACHE in twins("data.x = data.x[:64]", cell("pass", f"opt.step()\n        {grow}")).names


def test_an_update_may_be_made_in_inference_mode(twins):
    step = twins.step.replace("opt.step()", "with torch.inference_mode(): opt.step()")
    assert CACHE in twins("opt = torch.optim.SGD(model.parameters(), 0.02)", twins.loop("pass", step)).names


def test_a_samplers_own_generator_is_not_asked_ahead(twins):
    before = "own = torch.Generator().manual_seed(3); loader = DataLoader(data, 17, True, generator=own)"
    twins(before, cell("pass", "opt.step(); seen.append(torch.rand(1, generator=own))"))


def test_a_file_that_another_pass_has_read_anew_is_not_served_as_it_was(twins):
    step = "opt.step()\n        if len(seen) == 30: [np.save(f'd/{i}.npy', np.full(3, -i)) for i in range(68)]; list(loader)"
    assert CACHE in twins(FILES + item("return np.load(f'd/{i}.npy')"), cell("pass", step)).names


@pytest.mark.parametrize("name", DECLINED)
def test_what_cannot_be_kept_is_loaded(twins, name):
    result = twins(DECLINED[name][0], cell())
    assert DECLINED[name][1] in result.reasons and (not result.names or name == "a rare draw")


def test_a_generator_that_another_thread_makes_is_no_draw(twins, monkeypatch):
    def load(self, indices, collate, original=Fetcher.load):
        def beside_a_thread(samples):
            (thread := threading.Thread(target=random.Random)).start()
            thread.join()
            return collate(samples)

        return original(self, indices, collate and beside_a_thread)

    monkeypatch.setattr(Fetcher, "load", load)
    assert CACHE in twins("", cell()).names


@pytest.mark.full(frameworks=False)
def test_noise_from_native_code_is_new_in_each_pass(twins, notebook):
    before = "from PIL import Image\n" + item("return np.array(Image.effect_noise((8, 8), 40))")
    passes = twins.outcome("%%fast -q -o report\n", before, "for _ in range(4): seen += torch.cat(list(loader))")[0][-1]
    assert len(torch.stack(passes).unique(dim=0)) == 4 * 68
    assert "other values each time" in notebook["report"].declined[0].reason


@pytest.mark.full
@pytest.mark.parametrize("change", ["frame.loc[::2, 'a'] = 7.0", "frame['a'] = frame['a'] + 1", "frame.sort_values('a', inplace=True)", "frame.loc[::2, 'text'] = 'longer'"])  # fmt: skip
def test_a_data_frame_is_followed(twins, change):
    before = "import pandas\nframe = pandas.DataFrame({'a': np.random.rand(68), 'n': range(68), 'text': 'a'})\n"
    row = item("row = frame.iloc[i]", "return row['a'], len(row.text)")
    assert CACHE in twins(before + row, cell("pass", f"if len(seen) == 28: {change}")).names


@pytest.mark.parametrize("workers", [0, 2])
def test_tensors_are_sliced(twins, workers):
    before = f"loader = DataLoader(torch.utils.data.random_split(TensorDataset(data.x, torch.arange(68)), [60, 8])[0], 8, True, num_workers={workers})"
    assert twins(before, cell("data.x[epoch] = 9", "batch[0].zero_()"), exact=not workers).names == {"sliced batches"}


def test_an_error_in_a_sample_is_the_users_own(twins):
    twins(item("return self.x[i] * (1 / (epoch - 4))"), cell(), error="ZeroDivisionError")


def test_an_iterator_goes_on_after_the_cell(twins, notebook):
    twins("loader = DataLoader(data, 8, num_workers=2)", "batches = iter(loader); next(batches)")
    assert multiprocessing.active_children()
    assert torch.equal(torch.cat([x for x, _ in notebook["batches"]]), notebook["data"].x[8:])
    assert not multiprocessing.active_children()


def test_samples_that_do_not_fit_come_from_workers_that_follow_the_data_set(twins, monkeypatch):
    monkeypatch.setattr(machine, "free_host_memory", lambda: 20_000)
    before = "data.scale = 1\n" + item("return self.x[i].repeat(9) * self.scale")
    result = twins(before, cell("pass", "if len(seen) in (22, 40): data.scale += 1"))
    assert result.names == {WORKERS} and "too much of the free memory" in result.reasons
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(("workers", "name"), [(0, WORKERS), (2, "lasting workers")])
def test_random_samples_come_from_workers_in_the_samplers_order(twins, notebook, workers, name):
    before = (
        item("return i, np.random.rand(), scale")
        + f"loader = DataLoader(data, 8, sampler=range(67, -1, -1), num_workers={workers})"
    )
    before = before.replace("range(67, -1, -1)", "torch.utils.data.RandomSampler(data, generator=torch.Generator())")
    loop = "for epoch in range(5):\n    scale = epoch // 3\n    seen.append([torch.cat(each).tolist() for each in zip(*loader)])"
    plain, fast = (twins.outcome(line, before, loop)[0][-1] for line in ("", "%%fast -q -o report\n"))
    assert [(order, scales) for order, _, scales in fast] == [(order, scales) for order, _, scales in plain]
    assert len({draw for _, draws, _ in fast for draw in draws}) == 5 * 68
    assert name in {each.name for each in notebook["report"].applied} and not multiprocessing.active_children()


NOISY = item("return self.x[i] + torch.randn(16)")


@pytest.mark.parametrize(
    "before",
    [
        "def no(self): raise NotImplementedError\nPoints.__len__ = no\nloader = DataLoader(data, 8, sampler=range(68))",
        LARGE + "loader = DataLoader(Subset(data, range(64)), batch_sampler=[(1, 2), (3, 4)], num_workers=2)",
    ],
    ids=["a data set without a length", "batches as tuples"],
)
def test_what_the_loader_takes_is_taken(twins, before):
    twins(before, cell())


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sampler_that_is_its_own_iterator_is_started_once(twins, workers):
    before = f"""
        class Batches:
            def __iter__(self):
                self.rest = iter(torch.arange(64).view(8, 8).tolist())
                return self
            def __next__(self):
                return next(self.rest)
        loader = DataLoader(data, batch_sampler=Batches(), num_workers={workers})
    """
    twins(before, cell().replace("batch in loader", "_, batch in zip(range(9), loader)"))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_evaluation_after_a_seed_repeats(twins, workers):
    twins(NOISY + f"loader = DataLoader(data, 8, num_workers={workers})", cell("torch.manual_seed(1)"), exact=False)


@pytest.mark.parametrize("module", ["np.random", "random"])
@pytest.mark.parametrize("draws", [1, 39], ids=["one draw", "a whole turn of the generator"])
def test_an_evaluation_after_another_generators_seed_repeats(twins, module, draws):
    before = item(f"return self.x[i] + sum({module}.random() for _ in range({draws}))") + "loader = DataLoader(data, 8)"
    twins(before, cell(f"{module}.seed(1)"), exact=False, tolerance=1e-6)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_numpy_may_have_another_bit_generator(twins, request):
    request.addfinalizer(functools.partial(np.random.set_bit_generator, np.random.get_bit_generator()))
    before = item("return self.x[i] + np.random.rand(), self.x[i, :4]") + "loader = DataLoader(data, 8)"
    result = twins(before + "; np.random.set_bit_generator(np.random.PCG64(0))")
    assert "draws random numbers" in result.reasons and "CUDA graphs" in result.names


SPLIT = "data.split = 0\n" + item("return self.x[i, 0] + 100 * self.split")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_data_set_that_is_switched_inside_a_pass_with_workers_stays_as_it_was_for_that(twins, workers):
    step = f"if len(seen) == 22: data.split = 1; list(DataLoader(data, 8, num_workers={workers})); data.split = 0"
    twins(SPLIT + "loader = DataLoader(data, 8, num_workers=2)", cell(step=step))


def test_workers_that_are_spared_would_not_have_seen_a_later_change(twins):
    before = SPLIT + "loader = DataLoader(data, 8, True, num_workers=2, drop_last=True)"
    twins(before, cell("data.split = 0", "data.split = int(epoch == 1)"))


def test_an_iterator_that_has_ended_takes_nothing_from_the_next(twins):
    loop = (
        "old = iter(loader); [next(old) for _ in range(9)]; new = iter(loader); seen += len(list(old)), len(list(new))"
    )
    assert twins.outcome("%%fast -q\n", NOISY + "loader = DataLoader(data, 8, num_workers=2)", loop)[0][-1] == [0, 9]


def test_a_look_at_one_batch_leaves_later_passes_their_speed(twins):
    before = "loader = DataLoader(TensorDataset(data.x), 8, True, num_workers=2)"
    assert "sliced batches" in twins(before, "next(first := iter(loader))\n" + cell(), exact=False).names


def test_a_path_in_a_batch_is_no_reason_against_workers(twins):
    before = "import pathlib; paths = [pathlib.Path('a')] * 68\n" + item("return torch.rand(1), paths[i]") + LISTING
    twins.outcome("%%fast -q -o report\n", before, "list(loader)")
    report = twins.notebook["report"]
    assert [each.name for each in report.applied] == [WORKERS] and WORKERS not in {e.name for e in report.declined}


def test_an_iterators_workers_can_be_shut_down(twins):
    loop = "next(it := iter(loader)); it._shutdown_workers(); import multiprocessing; seen += multiprocessing.active_children()"
    twins(NOISY + "loader = DataLoader(data, 8, num_workers=2)", loop)


def test_records_in_a_batch_are_the_data_sets_own(twins):
    before = "records = [{} for _ in range(68)]\n" + item("return torch.rand(1), records[i]") + LISTING
    loop = "for batch in loader:\n    for _, record in batch: record.update(done=1) if seen else 0\n"
    twins.outcome("%%fast -q -o report\n", before, f"for seen in ([], [], [1]):\n{textwrap.indent(loop, '    ')}")
    assert all(twins.notebook["records"]) and "a part of the data set" in str(twins.notebook["report"])


@pytest.mark.parametrize(
    "batches",
    ["[set(range(8)), [], [9]]", "[[], [1, 2]]", "type('S', (), {'__iter__': lambda s: (iter(each) for each in torch.randperm(64).view(8, 8).tolist())})()"],
    ids=["a set", "an empty one", "iterators, shuffled at the start"],
)  # fmt: skip
def test_batches_may_be_any_iterable(twins, batches):
    twins(f"loader = DataLoader(data, batch_sampler={batches}, collate_fn=list, num_workers=2)", cell())


def test_a_replaced_iterator_is_used(twins, monkeypatch):
    own = torch.utils.data.DataLoader.__iter__
    monkeypatch.setattr(torch.utils.data.DataLoader, "__iter__", lambda self: ((0 * x, y) for x, y in own(self)))
    twins("", cell())


@pytest.mark.parametrize("workers", [0, 2])
def test_two_loaders_with_one_seed_share_their_draws_only_as_ever(twins, workers):
    pair = f"[DataLoader(Subset(data, range(68)), 8, True, num_workers={workers}, generator=torch.Generator()) for _ in 'ab']"
    loop = "for epoch in range(3): seen += [torch.equal(a, b) for a, b in zip(*pair)]"
    assert twins.outcome("%%fast -q\n", f"{NOISY}pair = {pair}", loop)[0][-1] == [bool(workers)] * 27


@pytest.mark.parametrize("workers", [0, 2])
def test_workers_outlast_an_interrupt_that_the_cell_catches(twins, notebook, workers):
    def interrupt():
        for child in multiprocessing.active_children():
            os.kill(child.pid, signal.SIGINT)
            child.join(0.1)

    notebook.shell.user_ns["interrupt"] = interrupt
    loop = "for epoch in range(3): seen.append(len(torch.cat(list(loader)))); interrupt()"
    found = twins.outcome("%%fast -q -o report\n", NOISY + f"loader = DataLoader(data, 8, num_workers={workers})", loop)
    assert found[0][-1] == [68] * 3 and "failed" not in str(notebook["report"])


@pytest.mark.parametrize("fault", ["lambda: 0", "time.sleep(60 * (os.getpid() != own))"], ids=["no pickle", "a hang"])
def test_added_workers_that_fail_lose_no_batch(twins, notebook, monkeypatch, fault):
    monkeypatch.setattr(loader_pass, "_PATIENCE_S", 0.5)
    monkeypatch.setattr(loader_pass, "_PATIENCE_BATCHES", 0)
    monkeypatch.setattr(sample_guard, "_is_safe", lambda obj: True)
    before = NOISY + f"own = os.getpid(); loader = DataLoader(data, 8, collate_fn=lambda rows: (len(rows), {fault}))"
    assert sum(twins.outcome("%%fast -q -o report\n", before, "seen += [size for size, _ in loader]")[0][-1]) == 68
    assert "a worker failed" in notebook["report"].declined[-1].reason and not multiprocessing.active_children()


def test_batches_from_added_workers_are_not_in_shared_memory(twins, notebook):
    assert not any(twins.outcome("%%fast -q -o report\n", NOISY, "seen += [x.is_shared() for x in loader]")[0][-1])
    assert WORKERS in {each.name for each in notebook["report"].applied}


@pytest.mark.parametrize(("passes", "most"), [(1, 3), (2, 0)])
def test_a_folds_data_set_goes_with_its_loader(twins, passes, most):
    loop = f"""
    for fold in range(6):
        loader = DataLoader(Points(), 8); folds.append(weakref.ref(loader.dataset))
        for _ in range({passes}): list(loader)
    del loader; seen.append(sum(each() is not None for each in folds))
    """
    assert twins.outcome("%%fast -q\n", "folds = []", loop)[0][-1][0] <= most


def test_several_data_sets_with_a_new_loader_for_each_pass_are_kept(twins):
    loop = "for epoch in range(4):\n    for part in parts: seen += DataLoader(part, 4, True)"
    assert len(twins("parts = [Subset(data, range(30 + i)) for i in range(4)]", loop).applied) == 4


def test_a_seed_does_not_cost_persistent_workers_their_cache(twins):
    before = "loader = DataLoader(data, 8, num_workers=2, persistent_workers=True); torch.manual_seed(0)"
    assert CACHE in twins(before, cell() + "\ndel loader", exact=False).names


@pytest.mark.parametrize(
    ("before", "change"),
    [
        ("Points.__len__ = lambda self: 8 * self.gain", "Points.gain = 1 + epoch"),
        ("Points.__len__ = lambda self: 8 * self.gain", "data.gain = 1 + epoch"),
        (LARGE, "if epoch == 3: data.x[:] = data.x[::-1]; data.gain = 2"),
        ("data.gain = np.ones(1)", "data.gain += 1"),
        ("data = TensorDataset(data.x)", "data.tensors[0].add_(1)"),
        ("", "if epoch == 3: loader._iterator._shutdown_workers(); loader._iterator = None; data.gain = 2"),
    ],
    ids=["a class's attribute", "its own attribute", "a large array", "a small array", "sliced tensors", "new workers"],
)
def test_persistent_workers_keep_the_data_set_of_their_first_pass(twins, before, change):
    before = item("return torch.as_tensor(self.x[i] * self.gain)") + f"Points.gain = 1\n{before}\n"
    before += "loader = DataLoader(data, 8, num_workers=2, persistent_workers=True)"
    loop = cell(change) + "\nseen.append(repr(getattr(data, 'gain', None)))\ndel loader"
    assert twins.outcome("%%fast -q\n", before, loop)[0][3] == twins.outcome("", before, loop)[0][3]


@pytest.mark.parametrize("change", ["pass", "data.x += 1"])
def test_a_later_cell_stands_in_for_persistent_workers_while_their_data_set_is_current(twins, notebook, change):
    before = "loader, first = DataLoader(data, 8, num_workers=1, persistent_workers=True), data.x.clone()"
    twins.outcome("%%fast -q\n", before, "next(iter(loader))")
    report = notebook.magic("fast", f"{change}\nfor _ in range(4): seen.append(torch.cat([x for x, _ in loader]))")
    assert all(torch.equal(each, notebook["first"]) for each in notebook["seen"])
    assert (CACHE in {each.name for each in report.applied}) == ("own copy" not in str(report)) == (change == "pass")
    notebook.run("del loader")
    assert not multiprocessing.active_children()


def test_a_trial_can_rewind_a_pass_that_has_outlived_its_cell(twins):
    twins.outcome("%%fast -q\n", "", "held = iter(loader); next(held)")
    held = twins.notebook["held"]
    assert isinstance(held, loader_pass.LoaderPass) and (len([*Rewinding(held, "held")]), len([*held])) == (9, 8)


def test_a_loader_that_keeps_its_workers_gets_no_idle_ones(twins):
    before = "import multiprocessing, nbperf\nloader = nbperf.keep_workers(DataLoader(data, 8, num_workers=1))"
    loop = cell("data.x += epoch == 3", "children = len(multiprocessing.active_children())")
    expected = twins.outcome("", before, loop)[0][3]
    twins.notebook.run("del loader")
    assert twins.outcome("%%fast -q\n", before, loop)[0][3] == expected and not twins.notebook["children"]


@pytest.mark.parametrize(
    ("sample", "change"),
    [
        ("int(frame.n.iloc[i])", "frame.loc[:30, 'n'] = 5"),
        ("len(texts[i])", "texts[:30] = 'abc'"),
        ("groups.get_group(i).a.values.copy()", "frame.loc[:30, 'a'] = 7.0"),
        ("frame.a.iloc[i] * frame.attrs['gain']", "frame.attrs['gain'] = 2"),
    ],
    ids=["a nullable column", "an array of texts", "groups", "attrs"],
)
def test_a_change_to_any_of_pandas_objects_is_seen(twins, sample, change):
    pytest.importorskip("pandas")
    before = (
        "import pandas as pd\nframe = pd.DataFrame({'a': np.arange(68.0), 'k': range(68), 'n': pd.array([1] * 68)})\n"
    )
    before += "frame['c'], frame['t'], frame.attrs['gain'] = pd.Categorical(frame.k), pd.Timestamp(0, tz='UTC'), 1\n"
    before += "groups, texts = frame.groupby('k'), pd.array(['a'] * 68)\n" + item(f"return torch.tensor({sample})")
    assert CACHE in twins(before, cell(f"if epoch == 4: {change}")).names


def test_a_data_set_that_is_shuffled_in_mid_pass_keeps_its_pairs(twins, monkeypatch):
    monkeypatch.setattr("nbperf.tools.fast.batch_source._ALMOST_ALL", 0.1)
    before = item("return self.x[i], self.y[i]") + "data.x, data.y = np.arange(68), np.arange(68)"
    loop = """
    loader = DataLoader(data, 8, num_workers=1)
    for x, y in itertools.islice(loader, 3): pass
    for x, y in loader:
        seen.append(torch.equal(x, y))
        if len(seen) == 2: data.x[:], data.y = data.x[::-1], data.y[::-1]
    """
    assert twins.outcome("%%fast -q\n", before, loop)[0][3] == [True] * 9


def test_workers_that_serve_no_step_are_not_reported_as_applied(twins):
    before = "records = [{} for _ in range(68)]\n" + item("return self.x[i] + np.random.rand(), records[i]")
    loop = "for epoch in range(3):\n    for batch in DataLoader(Points(), 8, collate_fn=list): model(data.x.to(device))"
    twins.outcome("%%fast -q -o report\n", before, loop)
    report = twins.notebook["report"]
    assert WORKERS in {each.name for each in report.declined} - {each.name for each in report.applied}


def test_an_interrupt_while_waiting_for_a_worker_loses_no_batch(twins, monkeypatch):
    def start(self, *args, original=Pool.start, **options):
        original(self, *args, **options)
        self._batches = mock.MagicMock(**{"__next__.side_effect": [next(self._batches), KeyboardInterrupt]})

    monkeypatch.setattr(Pool, "start", start)
    loop = "batches = iter(loader)\ntry:\n    for batch in batches: seen.append(batch)\nexcept KeyboardInterrupt: seen += batches"
    twins("loader = DataLoader(data, 8, num_workers=2)", loop)


def test_a_data_set_that_is_slower_to_check_than_to_load_is_left_alone(twins, monkeypatch):
    monkeypatch.setattr("nbperf.speedups.data.fetch._QUICK_CHECK_S", 0)
    monkeypatch.setattr("nbperf.speedups.data.fetch._CHECK_SHARE", 0)
    result = twins("", cell())
    assert "checking it for changes" in result.reasons and CACHE not in result.names


def test_batches_that_another_thread_takes_are_loaded_as_written(twins):
    loop = "for _ in range(3): seen += ThreadPoolExecutor(1).submit(list, iter(loader)).result()"
    assert "another thread" in twins("from concurrent.futures import ThreadPoolExecutor", loop).reasons


IMAGES = """
from PIL import Image
from torchvision import transforms as T
from torchvision.transforms import v2
pictures = [np.random.randint(0, 256, (12 + i % {sizes}, 14, 3), 'u1') for i in range(68)]
pipeline = {pipeline}
Points.__getitem__ = lambda self, i: ({sample}, i)
"""


def images(pipeline, sample="pipeline(Image.fromarray(pictures[i]))", sizes=1):
    return IMAGES.format(pipeline=pipeline, sample=sample, sizes=sizes)


@pytest.mark.full(frameworks=False)
@pytest.mark.parametrize(
    ("before", "batched"),
    [
        (images("T.ToTensor()"), True),
        (images("T.Compose([T.Resize(9), T.CenterCrop(8), T.ToTensor(), T.Normalize([0.4, 0.5, 0.6], [0.2] * 3)])", sizes=5), True),
        (images("v2.Compose([v2.Grayscale(), v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.2])])"), True),
        (images("T.ToTensor()", "pipeline(pictures[i])"), True),
        (images("T.ToTensor()", sizes=3) + "loader = DataLoader(data, 1)", True),
        (images("T.ToTensor()", "[pipeline(pictures[i])] * 2"), True),
        (images("T.ToTensor()", "pipeline(pictures[i]) * 2"), False),
        (images("T.ToTensor()", "[x * 2 if torch.is_tensor(x) else x for x in [pipeline(pictures[i])]]"), False),
        (images("T.Compose([T.ToTensor(), T.Lambda(lambda x: x.flatten())])"), False),
        (images("T.ToTensor()", "pipeline(Image.fromarray(pictures[i]).convert('RGBA'))"), False),
    ],
)  # fmt: skip
def test_a_pipeline_without_draws_gives_the_same_images(twins, before, batched):
    result = twins(before, cell())
    assert CACHE in result.names and ("batched transforms" in result.names) is batched


@pytest.mark.full(frameworks=False)
@pytest.mark.parametrize("most_bytes", [0, 2**21], ids=["kept unfinished", "kept finished"])
def test_each_part_of_a_data_set_keeps_its_own_pipeline(twins, monkeypatch, most_bytes):
    monkeypatch.setattr(finishing, "_MOST_FINISHED_BYTES", most_bytes)
    pipelines = "[T.Compose([T.ToTensor(), T.Normalize([mean], [0.2])]) for mean in (0.1, 0.9)]"
    before = images(pipelines, "pipeline[i >= 40](pictures[i])") + "loader = DataLoader(data, 8)"
    assert (CACHE in twins(before, cell("pass", "batch[0].zero_()")).names) is bool(most_bytes)


@pytest.mark.full(frameworks=False)
def test_a_pipeline_that_gets_a_flip_later_draws_it_each_time(twins):
    pipeline = "[T.Compose([T.RandomHorizontalFlip()] * flips + [T.ToTensor()]) for flips in (0, 1)]"
    before = images(pipeline, "pipeline[i >= 40](Image.fromarray(pictures[i]))") + "loader = DataLoader(data, 8)"
    epochs = twins.outcome("%%fast -q\n", before, "for _ in range(4): seen.append(torch.cat([x for x, _ in loader]))")[
        0
    ][-1]
    assert (
        all(torch.equal(each[:40], epochs[0][:40]) for each in epochs) and len(torch.stack(epochs).unique(dim=0)) == 4
    )


STORED = """
from torchvision import datasets, transforms as T
from torchvision.transforms import v2
def stored(kind, shape=(12, 14, 3), transform=T.ToTensor(), labels=list, **others):
    made = kind.__new__(kind)
    datasets.VisionDataset.__init__(made, '', transform=transform)
    made.data = np.random.randint(0, 256, (68, *shape), 'u1')
    made.data = torch.tensor(made.data) if issubclass(kind, datasets.MNIST) else np.asfortranarray(made.data)
    made.targets = made.labels = labels([i % 7 for i in range(68)])
    vars(made).update(others)
    return made
class Own(datasets.CIFAR10):
    def __getitem__(self, i): return super().__getitem__(i if i < 30 else 0)
data = {}
loader = DataLoader(data, 8, num_workers={})
"""
LATE = "lambda x: x.rotate(180) if x.getpixel((0, 0))[0] > 245 else x"


@pytest.mark.full(frameworks=False)
@pytest.mark.parametrize(
    ("dataset", "step", "direct"),
    [
        ("stored(datasets.FashionMNIST, (12, 14), labels=torch.tensor)", "pass", True),
        ("stored(datasets.MNIST, (12, 14), labels=torch.FloatTensor)", "pass", True),
        ("stored(datasets.MNIST, (12, 14), labels=np.float32)", "pass", True),
        ("stored(datasets.CIFAR100, transform=T.Compose([T.ToTensor(), T.Normalize([0.4, 0.5, 0.6], [0.2] * 3)]))", "pass", True),
        ("stored(datasets.CIFAR10, transform=v2.Compose([v2.ToImage()]), labels=np.int32)", "batch[0].zero_()", True),
        ("stored(datasets.CIFAR10, labels=lambda each: torch.eye(7)[each])", "batch[1].zero_()", True),
        ("stored(datasets.SVHN, (3, 12, 14), labels=np.uint8)", "pass", True),
        ("Subset(Subset(stored(datasets.CIFAR10), torch.randperm(68)), range(-1, -61, -1))", "pass", True),
        ("stored(datasets.CIFAR10)", "if len(seen) == 15: data.data[50:] = 0; data.targets[60] = 99", True),
        ("stored(datasets.CIFAR10)", "if len(seen) == 15: data.transform = T.PILToTensor()", True),
        ("stored(datasets.CIFAR10)", "if len(seen) == 15: data.target_transform = float", True),
        ("stored(datasets.CIFAR10, target_transform=lambda label: min(label, 9))", "pass", False),
        (f"stored(datasets.CIFAR10, transform=T.Compose([{LATE}, T.ToTensor()]))", "pass", False),
        ("stored(datasets.QMNIST, (12, 14), labels=torch.tensor, compat=False)", "pass", False),
        ("stored(Own)", "pass", False),
    ],
)  # fmt: skip
def test_images_are_taken_straight_from_torchvisions_array(twins, monkeypatch, dataset, step, direct):
    taken, batch = [], StoredImages.batch
    monkeypatch.setattr(StoredImages, "batch", lambda *args: taken.append(found := batch(*args)) or found)
    twins(STORED.format(dataset, 0), cell("pass", f"seen.append([each.clone() for each in batch])\n        {step}"))
    assert all(taken) and (len(taken) > 5 if direct else not taken)


@pytest.mark.full(frameworks=False)
def test_a_batch_of_stored_images_copies_only_its_own_rows(twins, notebook):
    notebook.run(f"import numpy as np; from torch.utils.data import *{STORED.format('stored(datasets.CIFAR10)', 0)}")
    data, (images, labels) = notebook["data"], next(iter(notebook["loader"]))
    stored = StoredImages.like(data, range(8), [Images((images * 255).round().byte(), [data.transform]), labels])
    tracemalloc.start()
    stored.batch([3, 5])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data.data.nbytes / 2


@pytest.mark.full(frameworks=False)
def test_workers_take_stored_images_too_and_a_missing_one_is_the_users_error(twins):
    assert CACHE in twins(STORED.format("stored(datasets.CIFAR10)", 2), cell("pass", "seen.append(batch)")).names
    twins(STORED.format("Subset(stored(datasets.CIFAR10), range(70))", 0), cell(), error="IndexError")


CROPPING = "T.Compose([T.RandomCrop(8), T.RandomHorizontalFlip(), T.ToTensor()])"
#: Each gives an input and a target with the same crop.
PAIRS = {
    "the image twice": ["x = pipeline(a)", "return x, x"],
    "twice, for late samples alone": ["x = pipeline(a if i > 40 else blank)", "return x, x if i > 40 else pipeline(blank)"],
    "a copy": ["x = pipeline(a)", "return x, copy.copy(x)"],
    "a state that is put back": ["state = torch.get_rng_state()", "x = pipeline(a)", "torch.set_rng_state(state)", "return x, pipeline(a)"],
    "a forked stream": ["with torch.random.fork_rng([]): x = pipeline(a)", "return x, pipeline(a)"],
    "a seed": ["torch.manual_seed(seed := random.randrange(9999))", "x = pipeline(a)", "torch.manual_seed(seed)", "return x, pipeline(a)"],
    "an error that is caught": ["x = pipeline(a)", "try: return x, x * 1", "except Exception: return x, torch.zeros(3, 8, 8)"],
    "a late error that is caught": ["x = pipeline(a if i > 40 else blank)", "try: return x, x.clone() if i > 40 else pipeline(blank)", "except Exception: return x, pipeline(blank)"],
    "a loop until it works": ["while True:", "    try: return (x := pipeline(a)), x * 1", "    except TypeError: pass"],
    "a cache of its own, partly filled": ["if i not in self.kept: self.kept[i] = pipeline(blank)", "return self.kept[i], torch.zeros(3, 8, 8)"],
}  # fmt: skip


@pytest.mark.full(frameworks=False)
@pytest.mark.parametrize("name", PAIRS)
def test_an_input_and_its_target_keep_their_common_draw(twins, name):
    before = images(CROPPING) + item("a, blank = Image.fromarray(pictures[i]), Image.new('RGB', (9, 9))", *PAIRS[name])
    before += "data.kept = {16: torch.zeros(3, 8, 8)}; loader = DataLoader(data, 8)"
    loop = "for epoch in range(3): seen += [torch.equal(x, y) for x, y in loader]"
    assert twins.outcome("%%fast -q\n", before, loop)[0][-1] == [True] * 27


@pytest.mark.full(frameworks=False)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("sizes", [1, 4])
def test_each_view_of_each_image_gets_a_draw_of_its_own(twins, notebook, workers, sizes):
    pipeline = "T.Compose([T.RandomResizedCrop(8), T.RandomHorizontalFlip(), T.ColorJitter(0.4, 0.4), T.ToTensor()])"
    views = images(pipeline, "[pipeline(Image.fromarray(pictures[i])) for _ in 'ab']", sizes)
    before = views + f"loader = DataLoader(data, 8, True, num_workers={workers})"
    loop = "for epoch in range(4):\n    for views, _ in loader: seen += torch.cat(views)"
    plain, fast = (torch.stack(twins.outcome(line, before, loop)[0][-1]) for line in ("", "%%fast -q -o report\n"))
    assert fast.shape == plain.shape and len(fast.unique(dim=0)) == len(fast) and fast.is_cpu
    assert abs(fast.mean() - plain.mean()) < 0.02 and abs(fast.std() - plain.std()) < 0.02
    assert {each.name for each in notebook["report"].applied} == {CACHE, "batched transforms"}
    assert not twins(before, cell()).names
