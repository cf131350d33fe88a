"""A training step with one more line, under a tool that rolls back. Nothing may differ afterwards."""

import gc
import http.server
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support import QUICK_BENCH, flat, loop, need_shell_output, process_state

SETUP = """
import csv, glob, gzip, io, itertools, json, logging, os, pathlib, pickle, queue, shelve, shutil, sqlite3, subprocess
import tarfile, tempfile, threading, zipfile, array, ctypes, functools, multiprocessing
import numpy as np
from concurrent.futures import ThreadPoolExecutor
from torch.utils.data import DataLoader
model = nn.Linear(4, 4)
optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(2, 4)
def write(path="old.txt"):
    pathlib.Path(path).write_text("new")
"""
STEP = "optimizer.zero_grad()\nmodel(x).sum().backward()\noptimizer.step()\n"
OLD = "from last week"
#: A cell that runs before, the line, and an expression that must keep its value.
FILES = {
    "overwritten": ("", "write(); assert open('old.txt').read() == 'new'", "0"),
    "appended to": ("", f"print('!', file=open('old.txt', 'a'), flush=True); assert '{OLD}!' in open('old.txt').read()", "0"),
    "truncated": ("", "os.truncate('old.txt', 1); os.chmod('old.txt', 0o600)", "os.stat('old.txt').st_mode"),
    "touched": ("", "pathlib.Path('old.txt').touch()", "os.stat('old.txt').st_mtime_ns"),
    "raw": ("", "io.FileIO('old.txt', 'w').close(); os.close(os.open('runs/a.json', os.O_WRONLY | os.O_TRUNC))", "0"),
    "removed": ("", "os.remove('old.txt'); assert os.listdir() == ['runs'] and not glob.glob('*.txt')", "0"),
    "removed by an early name": ("from os import remove as rm; drop = functools.partial(os.unlink)", "rm('old.txt'); drop('runs/a.json')", "rm is os.remove"),
    "folder cleared": ("", "shutil.rmtree('runs'); os.makedirs('runs/new'); assert os.listdir('runs') == ['new']", "0"),
    "folder moved": ("", f"shutil.move('runs', 'kept'); assert open('kept/a.json').read() == '{OLD}'", "0"),
    "folder copied": ("", "write('runs/b'); shutil.copytree('runs', 'copy'); assert len(os.listdir('copy')) == 2", "0"),
    "folder entered": ("", "os.makedirs('new'); os.chdir('new'); write('../old.txt'); write('inner')", "os.getcwd()"),
    "replaced": ("", "with tempfile.NamedTemporaryFile(dir='.', delete=False) as f: os.replace(f.name, 'old.txt')", "0"),
    "temporary": ("", "with tempfile.TemporaryDirectory() as d, tempfile.NamedTemporaryFile() as f: torch.save(x, d + '/x')", "0"),
    "linked": ("", "os.symlink('old.txt', 'soft'); os.link('runs/a.json', 'hard'); write('soft'); write('hard')", "0"),
    "through a link": ("os.symlink('runs', 'link')", "write('link/a.json'); assert open('runs/a.json').read() == 'new'", "0"),
    "torch.save": ("", "torch.save(x, 'old.txt'); assert torch.load('old.txt', mmap=True).equal(x)", "0"),
    "TorchScript": ("scripted = torch.jit.script(nn.Linear(4, 4))", "scripted.save('old.txt'); torch.jit.load('old.txt')", "0"),
    "NumPy": ("", "np.savez('w', a=x); np.load('w.npz')['a']; np.ones(2).tofile('old.txt'); np.savetxt('runs/a.json', x)", "0"),
    "newly mapped": ("", "np.memmap('old.txt', 'u1', 'r+')[:] = 0; torch.from_file('runs/a.json', True, 2).zero_()", "0"),
    "archives": ("", "tarfile.open('old.txt', 'w:gz').close(); zipfile.ZipFile('runs/a.json', 'w').close()", "0"),
    "shelf": ("", "with shelve.open('shelf') as shelf: shelf['a'] = 1", "0"),
    "new database": ("sqlite3.connect('a.db').execute('create table t(x)')", "sqlite3.connect('a.db', isolation_level=None).execute('insert into t values (1)')", "0"),
    "new thread": ("", "threading.Thread(target=lambda: (time.sleep(0.01), write())).start()", "0"),
    "earlier pool": ("pool = ThreadPoolExecutor(1); pool.submit(int).result()", "pool.submit(lambda: (time.sleep(0.005), write()))", "0"),
    "earlier worker": (
        "jobs = queue.Queue()\ndef work():\n    while jobs.get(): write()\nthreading.Thread(target=work, daemon=True).start()",
        "jobs.put(1)", "0",
    ),
    "forked process": ("", "p = multiprocessing.get_context('fork').Process(target=write); p.start(); p.join()", "0"),
    "open file": ("log = open('old.txt', 'a'); rows = csv.writer(log)", "rows.writerow([1]); log.close()", "log.tell()"),
    "open gzip file": ("log = gzip.open('a.gz', 'wb'); log.flush()", "log.write(b'step'); log.flush()", "log.tell()"),
    "log handler": ("logging.getLogger('mine').handlers = [logging.FileHandler('old.txt')]", "logging.getLogger('mine').error('step')", "0"),
}  # fmt: skip
MEMORY = {
    "long list": ("rows = [{'n': [0]} for _ in range(5000)]", "rows[7]['n'][0] += 1; rows[8].clear()", "repr(rows)"),
    "many objects": ("class Row: pass\nrows = [Row() for _ in range(5000)]", "rows[7].seen = 1", "dict(vars(rows[7]))"),
    "many tensors": ("rows = [(torch.zeros(1), np.zeros(1)) for _ in range(2100)]", "rows[7][0].add_(1); rows[7][1][0] = 1", "repr(rows[7])"),
    "array of objects": ("rows = np.array([{}, None])", "rows[0]['a'] = 1; rows[1] = 2", "repr(rows)"),
    "buffers": ("text, codes, n = io.StringIO(), array.array('i'), multiprocessing.Value('i')", "text.write('a'); codes.append(1); n.value += 1", "text.getvalue(), len(codes), n.value"),
    "queue": ("found = queue.Queue()", "found.put(1)", "found.qsize()"),
    "file being read": ("source = open('old.txt')", "source.read(1)", "source.tell()"),
    "class": ("class Config: pass", "Config.seen = 1", "hasattr(Config, 'seen')"),
    "environment": ("", "os.environ['MY_RUN'] = '1'; sys_path = __import__('sys').path.append('x')", "os.environ.get('MY_RUN'), list(__import__('sys').path)"),
    "scripted buffers": ("norm = torch.jit.script(nn.BatchNorm1d(4))", "norm.forward(x)", "norm.running_mean.tolist()"),
}  # fmt: skip
#: The same, with the package that each needs.
LIBRARIES = {
    "data frame": ("pandas", "frame = pandas.DataFrame({'n': [0], 'm': [[]]})", "frame.loc[0, 'n'] += 1; frame['new'] = 1; frame.m[0].append(1); frame.to_csv('old.txt')", "repr(frame)"),
    "series": ("pandas", "losses = pandas.Series([0.0])", "losses[len(losses)] = 1.0", "losses.to_dict()"),
    "safetensors": ("safetensors.torch", "", "safetensors.torch.save_file({'x': x}, 'old.txt'); safetensors.torch.load_file('old.txt')", "0"),
    "HDF5": ("h5py", "h5py.File('a.h5', 'w').close()", "with h5py.File('a.h5', 'a') as f: f['a'] = 1", "0"),
    "HDF5 being read": ("h5py", "with h5py.File('a.h5', 'w') as f: f['a'] = [1]\nf = h5py.File('a.h5')", "assert f['a'][0] == 1", "0"),
    "RDKit": ("rdkit.Chem", "from rdkit import Chem", "Chem.MolToMolFile(Chem.MolFromSmiles('CC.O'), 'old.txt'); Chem.SDWriter('runs/a.json').close()", "0"),
    "axes": ("matplotlib.figure", "figure = matplotlib.figure.Figure(); ax = figure.subplots()", "ax.plot([1]); ax.set_title('a')", "len(ax.lines), ax.get_title()"),
}  # fmt: skip
#: What cannot happen in a trial, and a word of the note about it.
LEFT_OUT = {
    "shell": ("", "!rm old.txt", "0", "shell command"),
    "shell's output": ("", "names = !rm -v old.txt\nprint(names)", "0", "needs `names`"),
    "os.system": ("", "os.system('rm old.txt')", "0", "shell command"),
    "subprocess": ("", "code = subprocess.Popen(['rm', 'old.txt']).wait()", "0", "shell command"),
    "database": ("db = sqlite3.connect(':memory:'); db.execute('create table t(x)')", "db.execute('insert into t values (1)'); db.commit()", "db.execute('select * from t').fetchall()", "uses `db`"),
    "cursor": ("run = sqlite3.connect('a.db', isolation_level=None).cursor().execute", "run('create table t(x)')", "0", "cannot be rolled back"),
    "mapped file": ("mapped = np.memmap('old.txt', 'u1')", "mapped[0] += 1", "mapped.flags.writeable", "changes `mapped`"),
    "mapped tensor": ("mapped = torch.from_numpy(np.memmap('old.txt', 'u1'))", "mapped.add_(1)", "0", "changes `mapped`"),
    "hidden function": ("import weakref; hidden = weakref.ref(os.remove)", "hidden()('old.txt')", "0", "cannot be diverted"),
    "ctypes": ("", "ctypes.CDLL(None).unlink(b'old.txt')", "0", "ctypes"),
    "earlier ctypes": ("libc = ctypes.CDLL(None)", "libc.unlink(b'old.txt')", "0", "uses `libc`"),
    "spawned process": ("", "multiprocessing.get_context('spawn').Process(target=os.remove, args=['old.txt']).start()", "0", "another process"),
}  # fmt: skip


def contents():
    found = (path for path in Path().rglob("*") if ".ipython" not in path.parts)
    return {str(path): path.is_symlink() or path.is_dir() or path.read_bytes() for path in found}


@pytest.fixture
def unharmed(notebook, tmp_path, monkeypatch):
    (tmp_path / "work" / "runs").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")
    for name in ("old.txt", "runs/a.json"):
        Path(name).write_text(OLD)

    def run(before, cell, watched, magic=QUICK_BENCH):
        if "= !" in cell:
            need_shell_output()
        notebook.run(f"{SETUP}{before}\npass")
        had, value, state = contents(), notebook.run(watched), process_state()
        try:
            return notebook.magic(magic, cell)
        finally:
            assert (contents(), notebook.run(watched), process_state()) == (had, value, state)

    return run


@pytest.mark.parametrize("name", [*FILES, *MEMORY])
@pytest.mark.slow
def test_the_line_runs_and_leaves_nothing(unharmed, name):
    before, line, watched = (FILES | MEMORY)[name]
    if name == "NumPy":
        gc.unfreeze()  # Its table of ways to open a file is found by the collector.
    report = unharmed(before, STEP + line, watched, QUICK_BENCH.replace("bench", "bench model"))
    assert report.variants["default"].status == "ok" and "Left out" not in flat(report), report


@pytest.mark.full
@pytest.mark.parametrize("name", LIBRARIES)
def test_a_library_writes_to_a_copy(unharmed, name):
    package, before, line, watched = LIBRARIES[name]
    report = unharmed(f"import {package}\n{before}", STEP + line, watched)
    assert report.variants["default"].status == "ok" and "Left out" not in flat(report), report


@pytest.mark.parametrize("name", LEFT_OUT)
@pytest.mark.slow
def test_what_cannot_be_undone_is_left_out_and_named(unharmed, name):
    before, line, watched, words = LEFT_OUT[name]
    text = flat(unharmed(before, STEP + line, watched))
    assert "Left out of the trials: line 5, which" in text and words in text


@pytest.mark.parametrize(
    "name", ["folder cleared", "removed", "torch.save", "open file", "long list", "shell's output"]
)
@pytest.mark.slow
def test_tune_does_the_same(unharmed, name):
    before, line, watched, *_ = (FILES | MEMORY | LEFT_OUT)[name]
    report = unharmed(before, STEP + line, watched, "tune --budget 2")
    assert report.trials and all(trial.status != "failed" for trial in report.trials), report


def test_so_does_the_python_api(unharmed, notebook):
    step = "def step():\n    model(x); write(); os.system('rm -r runs')"
    notebook.run(SETUP + step)
    had = contents()
    notebook.run("nbperf.compile_bench(step, backend='eager', budget=0.1); nbperf.tune(step, budget=1);")
    assert contents() == had


def test_a_call_inside_the_loop_is_left_out_alone(unharmed):
    before = "db = sqlite3.connect(':memory:')"
    text = flat(unharmed(before, loop(3, STEP + "!rm old.txt\ndb.execute('create table t(x)')"), "db.total_changes"))
    assert "line 6, which runs a shell command" in text and "line 7, which uses `db`" in text


def test_a_step_that_needs_what_cannot_run_is_stopped_before_it(unharmed):
    with pytest.raises(Exception, match="Stopped before line 6, which runs a shell command"):
        unharmed("", loop(3, STEP + "code = os.system('rm old.txt')"), "model.weight.tolist()")


def test_the_set_up_writes_for_all_trials_and_for_nobody_else(unharmed):
    cell = f"write('settings'); log = open('log', 'w')\nmodel = nn.Linear(4, 4)\nopen('settings').close(); log.write('a')\n{STEP}"
    assert unharmed("", cell, "id(model)").variants["default"].status == "ok"


ITERATORS = {
    "loader": "iter(DataLoader(torch.arange(40.0).view(10, 4), 2))",
    "generator": "(lambda loader: (yield from itertools.chain(*[loader] * 99)))(DataLoader(torch.arange(40.0).view(10, 4), 2))",
    "expression": "(row[None] for row in torch.arange(40.0).view(10, 4))",
    "list": "iter(list(torch.arange(40.0).view(5, 2, 4)))",
    "cycle": "itertools.cycle(DataLoader(torch.arange(40.0).view(10, 4), 2))",
}


@pytest.mark.parametrize("name", ITERATORS)
def test_an_iterator_stays_where_it_was(unharmed, notebook, name):
    report = unharmed(f"batches = {ITERATORS[name]}", "x = next(batches)\n" + STEP, "id(batches)")
    assert report.variants["default"].status == "ok" and next(notebook["batches"])[0].tolist() == [0, 1, 2, 3]


def test_a_loaders_own_workers_are_not_used(unharmed, notebook):
    before = """
class Counting(torch.utils.data.Dataset):
    calls = 0
    def __len__(self): return 1
    def __getitem__(self, i):
        self.calls += 1
        return torch.full((4,), float(self.calls))
loader = DataLoader(Counting(), num_workers=1, persistent_workers=True, multiprocessing_context="fork"); list(loader)"""
    unharmed(before, "for x in loader: model(x)", "0")
    assert notebook.run("[x[0, 0].item() for x in loader]") == [2]


@pytest.mark.slow
def test_a_worker_that_is_not_forked_is_kept_from_files_too(unharmed, monkeypatch, tmp_path):
    (tmp_path / "caching.py").write_text(
        "import torch\ndef collate(rows):\n    open('old.txt', 'w').close()\n    return torch.ones(4)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    sys.modules["__main__"].__spec__ = None  # As in a kernel.
    before = "import caching\nloader = DataLoader([0], num_workers=1, collate_fn=caching.collate, multiprocessing_context='spawn')"
    with pytest.raises(ZeroDivisionError):  # One start of a worker is enough.
        unharmed(before, "for x in loader: model(x)\n1 / 0", "0")


@pytest.mark.slow
def test_a_thread_that_would_write_later_never_does(unharmed, notebook):
    unharmed("timers = set()", STEP + "if not timers: timers.add(t := threading.Timer(1.5, write)); t.start()", "0")
    for timer in [each for each in threading.enumerate() if isinstance(each, threading.Timer) and each.interval == 1.5]:
        timer.join()
    assert Path("old.txt").read_text() == OLD


def test_an_unrelated_thread_keeps_what_it_writes(notebook):
    notebook.run(f"""{SETUP}
def monitor(log=open("monitor.log", "w"), stop=(stop := threading.Event())):
    for n in itertools.count():
        print(n, file=log, flush=True)
        if stop.wait(0.01): return
thread = threading.Thread(target=monitor); thread.start()""")
    notebook.magic(QUICK_BENCH, STEP)
    notebook.run("stop.set(); thread.join()")
    lines = Path("monitor.log").read_text().split()
    assert len(lines) > 10 and lines == [str(n) for n in range(len(lines))]


def test_a_server_can_be_read_from_and_not_sent_to(unharmed):
    heard = set()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            heard.add(self.command)
            self.send_response(204)
            self.end_headers()

        do_POST = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.timeout, ready = 0.05, threading.Thread(target=server.serve_forever)
        ready.start()
        try:
            before = f"import urllib.request as web\nurl = 'http://127.0.0.1:{server.server_port}'"
            report = unharmed(before, STEP + "web.urlopen(url)\nweb.urlopen(url, b'loss=1')", "0")
        finally:
            server.shutdown()
    assert heard == {"GET"} and "line 6, which sends data to a server" in flat(report)


@pytest.mark.slow
def test_a_kill_in_mid_trial_loses_nothing(tmp_path):
    (tmp_path / "work" / "runs").mkdir(parents=True)
    (tmp_path / "work" / "runs" / "best.pt").write_text(OLD)
    script = """
import nbperf, shutil, sys, time, torch
model, log = torch.nn.Linear(1, 1), open("runs/best.pt", "a")
def step():
    model(torch.ones(1)); print("step", file=log, flush=True); torch.save(1, "runs/best.pt"); shutil.rmtree("runs")
    print("in a trial", flush=True); time.sleep(100)
nbperf.compile_bench(step)
"""
    (tmp_path / "train.py").write_text(script)
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "../train.py"], cwd=tmp_path / "work", stdout=subprocess.PIPE, env=environment
    ) as child:
        assert child.stdout.readline() == b"in a trial\n"
        child.send_signal(signal.SIGKILL)
    assert [path.read_text() for path in (tmp_path / "work").rglob("*.*")] == [OLD]
