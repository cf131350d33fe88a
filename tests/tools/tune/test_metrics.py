"""Metrics that stay on the device look the same to the code around the loop."""

import contextlib

import pytest
import torch

from nbperf.tools.tune import edits
from nbperf.tools.tune.syntax import Tree

LOOP = "for i in range(4):\n    loss, hit = torch.tensor(0.5), torch.ones(3) > 0\n"


def tuned(code):
    tree = Tree(code, 1)
    edits.keep_metrics_on_device(tree, {code[: code.index("loss, hit")].count("\n") + 1}, set())
    return tree.text()


def left(code, name):
    with contextlib.suppress(KeyboardInterrupt):
        exec(code, names := {"torch": torch})
    return repr(names[name])


@pytest.mark.parametrize(
    ("before", "inside", "is_changed"),
    [
        ("seen = []", "seen.append(loss.item())", True),
        ("seen, n = [], 0\n# A comment.", "seen.append(loss.item())\n    if i == 2: raise KeyboardInterrupt", True),
        ("kept, seen = [], []\nlog = dict(a=kept)", "kept.append(loss.item())\n    seen += log['a']", False),
        ("seen = 0", "seen += hit.sum().item()", False),
        ("seen = 0", "seen += hit.sum().item() / 3", True),
        ("seen = 0", "seen += (hit > 0).sum().item()", True),
        ("seen = 0", "seen += loss.item()", True),
        ("seen: list = []", "seen.append(loss.item())", True),
        ("total = 0", "total += loss.item()\nelse:\n    seen = total / 4", True),
    ],
    ids=["a list", "an interrupt", "an alias", "a count", "a share", "a known count", "a loss", "annotated", "else"],
)
def test_the_cell_leaves_the_same_numbers(before, inside, is_changed):
    code = f"{before}\n{LOOP}    {inside}\n"
    assert (tuned(code) != code) == is_changed and left(tuned(code), "seen") == left(code, "seen")
    assert tuned(code).count("#") == code.count("#")
