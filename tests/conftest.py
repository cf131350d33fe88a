import gc
import os
import sys
import types

import pytest
import taped_graphs
import torch
from hypothesis import settings
from IPython.core.interactiveshell import InteractiveShell
from support import Notebook
from traitlets.config import Config

from nbperf._compat.dynamo import remove_globals
from nbperf._compat.flags import Flags
from nbperf.sandbox import repeater

settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # Workers that each spin on every core slow each other down many times over.

if not torch.cuda.is_available():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Once Lightning is imported, torch looks for a driver at every update.

# After each compile, Dynamo would flush the processor's caches to time its guards for a log.
torch._dynamo.guards.profile_guard_manager = lambda *args: 0.0

# One for all shells, as in a kernel: Dynamo remembers the first __main__ that it meets.
MAIN = types.ModuleType("__main__")
#: These plant delays. While one worker sleeps through them, the others have a core each.
SLEEPING = {"test_profile_fit", "test_causes", "test_fixes", "test_recordings"}


@pytest.fixture(autouse=True)
def frozen_heap():
    """Trials collect garbage, in half a second with every framework imported. Walk only this test's objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def brief_samples(request, monkeypatch):
    """Most tests are about what a trial does, and need no steady time from it."""
    if not request.node.get_closest_marker("real_timing"):
        monkeypatch.setattr(repeater, "_BLOCK_S", 0.004)


@pytest.fixture
def kept_flags():
    flags = Flags()
    yield
    flags.restore()


@pytest.fixture
def graph_device(monkeypatch):
    """A real GPU where there is one, else the CPU with a tape in place of CUDA graphs."""
    if torch.cuda.is_available():
        return "cuda"
    taped_graphs.install(monkeypatch)
    return "cpu"


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    """A real IPython shell with the extension loaded, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / ".ipython"))
    main = sys.modules["__main__"]
    shell = InteractiveShell.instance(user_module=MAIN, config=Config({"HistoryManager": {"enabled": False}}))
    shell.run_line_magic("xmode", "Plain")
    shell.run_line_magic("colors", "nocolor")
    shell.run_line_magic("load_ext", "nbperf")
    notebook = Notebook(shell)
    notebook.run(
        "import nbperf, time, torch\nfrom torch import nn\nimport torch.nn.functional as F\ntorch.manual_seed(0);"
    )
    yield notebook
    torch._dynamo.reset()
    remove_globals(shell.user_ns, keep=set())
    shell.reset(new_session=False)
    InteractiveShell.clear_instance()
    sys.modules["__main__"] = main


def _group(item):
    """Tests that share something costly share a worker. Imported frameworks also slow each later trial down."""
    if item.path.suffix == ".ipynb":
        return ""
    if {"browser", "kernel", "wheel"} & set(item.fixturenames):
        return item.path.stem
    in_process = "notebook" in item.fixturenames or not item.get_closest_marker("slow")
    full = item.get_closest_marker("full")
    if full and full.kwargs.get("frameworks", True) and in_process:
        return "frameworks"
    return "sleeping" if item.path.stem in SLEEPING else ""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # The long groups begin first, so that no worker is left with one at the end.
    rank = {"sleeping": 0, "frameworks": 1, "": 3}
    items.sort(key=lambda item: 2 if item.path.suffix == ".ipynb" else rank.get(_group(item), 2))
    for item in items:
        if _group(item):
            item.add_marker(pytest.mark.xdist_group(_group(item)))
        if item.path.stem.endswith("_on_gpu"):
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"))
            item.add_marker(pytest.mark.real_timing)
            item.fixturenames.append("kept_flags")
