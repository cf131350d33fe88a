"""Installed outside the checkout, the three magics run."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support import MLP, QUICK_BENCH, ROOT, STEP

pytestmark = [pytest.mark.full, pytest.mark.slow]

SCRIPT = f"""
import sys
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
shell.run_cell("%load_ext nbperf\\nimport torch, torch.nn as nn, torch.nn.functional as F" + {MLP!r}).raise_error()
assert sys.modules["nbperf"].__file__.startswith(sys.argv[1])
for magic in ("profile_fit", "tc_check", {QUICK_BENCH!r}):
    shell.run_cell(f"%%{{magic}} --save {{magic.split()[0]}}.html" + {STEP!r}).raise_error()
"""


def python(*arguments, **options):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    python("-m", "build", "--wheel", "--outdir", folder := tmp_path_factory.mktemp("dist"), ROOT)
    return next(folder.glob("*.whl"))


def test_an_install_from_git_has_each_committed_file(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    python("-m", "pip", "install", "--no-deps", "--no-compile", "--target", tmp_path, f"git+{ROOT.as_uri()}")
    committed = subprocess.check_output(["git", "ls-tree", "-r", "--name-only", "HEAD", "nbperf"], cwd=ROOT, text=True)
    installed = {each.relative_to(tmp_path).as_posix() for each in tmp_path.glob("nbperf/**/*") if each.is_file()}
    assert installed == set(committed.splitlines())


def test_installed_copy(tmp_path, wheel):
    python("-m", "pip", "install", "--no-deps", "--no-compile", "--target", tmp_path / "site", wheel)
    path = os.pathsep.join([str(tmp_path / "site"), str(ROOT / "tests" / "startup")])
    python("-c", SCRIPT, tmp_path / "site", cwd=tmp_path, env=os.environ | {"PYTHONPATH": path})
    assert sorted(page.stem for page in tmp_path.glob("*.html")) == ["compile_bench", "profile_fit", "tc_check"]


def test_a_notebooks_first_cell_installs_an_uploaded_wheel_only_where_nbperf_is_missing(tmp_path, wheel):
    """In an environment that has this one's libraries, but not nbperf: those of an editable install come by .pth."""
    cell = "".join(json.loads((ROOT / "notebooks/01-tour.ipynb").read_text(encoding="utf-8"))["cells"][1]["source"])
    if "git+" in cell:
        pytest.skip("the notebooks install from the project's address")
    python("-m", "venv", "--without-pip", tmp_path / "env")
    site, libraries = next(tmp_path.glob("env/lib/*/site-packages")), tmp_path / "libraries"
    libraries.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "nbperf" not in entry.name:
            (libraries / entry.name).symlink_to(entry)
    (site / "libraries.pth").write_text(str(libraries))

    def run():
        command = [
            tmp_path / "env/bin/python",
            "-m",
            "IPython",
            "-c",
            f"{cell}\nprint(__import__('nbperf').example('tune'))",
        ]
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout

    assert "Upload nbperf's wheel" in run()
    shutil.copy(wheel, tmp_path)
    assert "recorded example" in run()
    assert [each.name.partition("-")[0] for each in site.glob("*.dist-info")] == ["nbperf"]
    again = run()
    assert "recorded example" in again and "restart the kernel" not in again
