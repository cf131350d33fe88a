"""The structure and the docs stay true."""

import ast
import graphlib
import re

from support import ROOT

import nbperf

#: A part imports only from those after it.
LAYERS = ["__init__", "__main__", "lightning", "profiler_utils", "frontends", "api", "files", "integrations", "tools"]
LAYERS += [
    "profiles",
    "allocations",
    "speedups",
    "sandbox",
    "observe",
    "trace",
    "measure",
    "hardware",
    "report",
    "_compat",
    "errors",
]
LAYERS += ["_version"]
SOURCES = {path: ast.parse(path.read_text(encoding="utf-8")) for path in (ROOT / "nbperf").rglob("*.py")}
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts): tree for path, tree in SOURCES.items()}


def imports():
    """Each module with each name that it imports, also inside functions."""
    for own, tree in MODULES.items():
        for node in ast.walk(tree):
            for alias in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else ():
                yield own, alias.name if isinstance(node, ast.Import) else f"{node.module}.{alias.name}"


EDGES = {
    (own, name if name in MODULES else name.rpartition(".")[0]) for own, name in imports() if name.startswith("nbperf.")
}
EDGES = {(own, other) for own, other in EDGES if other != "nbperf"}


def test_imports_run_one_way():
    parts = {(own.split(".")[1], other.split(".")[1]) for own, other in EDGES}
    assert not {(own, other) for own, other in parts if LAYERS.index(other) < LAYERS.index(own)}


def test_no_modules_import_each_other_in_a_circle():
    order = graphlib.TopologicalSorter({own: {b for a, b in EDGES if a == own} for own in MODULES}).static_order()
    assert set(order) >= set(MODULES)


def test_no_tool_imports_another():
    tools = {(a.split(".")[2], b.split(".")[2]) for a, b in EDGES if a.split(".")[1] == b.split(".")[1] == "tools"}
    assert {(own, other) for own, other in tools if own != other} == set()


def test_only_the_front_end_knows_ipython():
    knowing = {own for own, name in imports() if name.startswith("IPython")} - {"nbperf._compat.widgets"}
    assert {own.split(".")[1] for own in knowing} == {"frontends"}


def test_the_tests_mirror_the_package():
    def folders(top):
        return {path.parent.relative_to(ROOT / top).as_posix() for path in (ROOT / top).rglob("*.py")}

    assert folders("tests") - folders("nbperf") == {"project", "startup", "frontends/browser"}
    assert {each for each in folders("nbperf") if "/" not in each or each.startswith("tools/")} <= folders("tests")


def test_every_finding_code_is_documented():
    codes = {
        node.value
        for path, tree in SOURCES.items()
        if any(map(path.match, ("rules.py", "straggler.py", "rules/*.py", "optimize/run.py", "allocations/view.py")))
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant)
        and re.fullmatch(r"[a-z0-9]+(-[a-z]+)+|recompile|straggler|depthwise|mis(match|aligned)", str(node.value))
    }
    assert codes == set(
        re.findall(r"^\| `([a-z0-9-]+)` \|", (ROOT / "docs" / "findings.md").read_text(encoding="utf-8"), re.M)
    )


def test_every_public_name_can_be_imported():
    assert all(getattr(nbperf, name) for name in nbperf.__all__)


def test_each_file_that_the_architecture_names_exists():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"))
    files = [path for top in ("nbperf", "tests") for path in (ROOT / top).rglob("*.py")]
    assert named and not [name for name in named if not any(path.match(name) for path in files)]
