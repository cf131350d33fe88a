"""Installed outside the checkout, the three magics run."""

import os
import subprocess
import sys

import pytest
from support import MLP, QUICK_BENCH, ROOT, STEP

pytestmark = pytest.mark.full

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


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_copy(tmp_path, source):
    if source == "wheel":
        python("-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
    elif not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    package = next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}")
    python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", package)
    python("-c", SCRIPT, tmp_path / "site", cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(tmp_path / "site")})
    assert sorted(page.stem for page in tmp_path.glob("*.html")) == ["compile_bench", "profile_fit", "tc_check"]
