"""The user's code as text that can be rewritten: the cell, and a function or a trainer from an earlier one."""

from __future__ import annotations

import ast
import contextlib
import inspect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from nbperf.observe.discovery import Discovery
from nbperf.observe.usercode import globals_in, is_notebook_file, nested_code
from nbperf.observe.workload import Workload
from nbperf.tools.tune import edits, syntax
from nbperf.tools.tune.collect import Site
from nbperf.tools.tune.edits import Keywords
from nbperf.tools.tune.step_edits import StepPlan, StepRewriter
from nbperf.tools.tune.syntax import Tree, Unfit


@dataclass
class Draft:
    """What the moves of a recipe ask for."""

    setup: list[str] = field(default_factory=list)
    step: StepPlan = field(default_factory=StepPlan)
    #: Each with the file of its line, or "" for a trainer's settings, wherever they are.
    keywords: list[tuple[str, Keywords]] = field(default_factory=list)
    unblock_copies: bool = False
    metrics_on_device: bool = False
    #: Arguments for the loader, as source code.
    loader: dict[str, str] = field(default_factory=dict)
    #: The class to build it with, and a function to pass it through.
    loader_class: str = "torch.utils.data.DataLoader"
    loader_wrapper: str = ""


@dataclass(frozen=True)
class Code:
    setup: str
    step: str
    #: The user's code from other cells that ``setup`` replaces.
    replaced: str = ""
    #: The name of the graphed function.
    graphed: str = ""


@dataclass(frozen=True)
class _Part:
    text: str
    filename: str
    first_line: int


def _split(source: str, statements: int) -> tuple[str, str]:
    """A cell's first statements, and the rest."""
    if not statements:
        return "", source
    nodes, lines = ast.parse(syntax.masked(source)[0]).body, source.splitlines(keepends=True)
    last, following = nodes[statements - 1], nodes[statements]
    end = last.end_lineno or last.lineno
    if following.lineno > end:
        return "".join(lines[:end]), "".join(lines[end:])
    shared = lines[end - 1].encode()
    head, rest = shared[: last.end_col_offset].decode(), shared[following.col_offset :].decode()
    return "".join([*lines[: end - 1], head, "\n"]), "".join([rest, *lines[end:]])


class Program:
    def __init__(self, workload: Workload, setup_statements: int, sites: Sequence[Site]) -> None:
        self._workload = workload
        #: The cell's own set-up, which stays as it is.
        self.head, text = _split(workload.source, setup_statements)
        # The magic is line 1.
        self._cell = _Part(text, workload.filename, 2 + workload.source.count("\n") - text.count("\n"))
        self._function: _Part | None = None
        self.site = next((site for site in sites if self._adopt(site)), None)
        self.text = workload.source + (self._function.text if self._function else "")

    def _adopt(self, site: Site) -> bool:
        """Whether the source of a site can be rewritten."""
        code = site.code
        if code.co_filename == self._cell.filename and min(site.calls, default=0) >= self._cell.first_line:
            return not code.co_freevars
        named = self._workload.namespace.get(code.co_name)
        if not (is_notebook_file(code.co_filename) and inspect.isfunction(named) and self._workload.function is None):
            return False
        with contextlib.suppress(OSError):
            lines, first = inspect.getsourcelines(code)
            if getattr(inspect.unwrap(named), "__code__", None) is code and not lines[0][:1].isspace():
                self._function = _Part("".join(lines), code.co_filename, first)
        return self._function is not None

    @property
    def unchanged(self) -> Code:
        return Code("", self._cell.text)

    def holds(self, filename: str, line: int) -> bool:
        """Whether a line is in the code that can be rewritten."""
        parts = filter(None, (self._cell, self._function))
        return any(each.filename == filename and 0 <= line - each.first_line <= each.text.count("\n") for each in parts)

    def fresh_names(self) -> set[str]:
        """The names that new code must avoid."""
        return {*re.findall(r"\w+", self.text), *self._workload.namespace}

    def _variables(self, tree: Tree, site: Site) -> set[str]:
        if site.code.co_name != "<module>":
            return {*site.code.co_varnames, *site.code.co_cellvars}
        read, bound = syntax.flow(tree.module.body)
        namespace = self._workload.namespace
        # A cell without a loop is given its batch by name.
        has_loop = bool(tree.loops_around(site.calls))
        batch = [name for name in read if type(namespace.get(name)) is torch.Tensor and not has_loop]
        return {*bound, *(name for name in batch if not namespace[name].requires_grad)}

    def _read_by_helpers(self, site: Site) -> set[str]:
        """The globals that other functions than the step's own may read, such as one that plots the losses."""
        codes = [each.__code__ for each in Discovery(self._workload).functions.values()]
        defined = (
            each for statement in self._workload.statements if statement.code for each in nested_code(statement.code)
        )
        codes += (each for each in defined if each.co_name[0] != "<")
        return {name for code in codes if code is not site.code for name in globals_in(code)} - {*site.code.co_varnames}

    def _assignments(self) -> Iterator[tuple[str, str, set[str]]]:
        """Each earlier top-level ``name = call(...)``, latest first: the name, its source and the names in it."""
        for cell in (self.head, *self._workload.earlier()):
            with contextlib.suppress(Unfit):
                text = syntax.masked(cell)[0]
                for node in reversed(ast.parse(text).body):
                    match node:
                        case ast.Assign([ast.Name(name)], ast.Call(function)):
                            value = self._workload.namespace.get(name)
                            if ast.unparse(function).rpartition(".")[2] == type(value).__name__:
                                used = {each.id for each in ast.walk(node.value) if isinstance(each, ast.Name)}
                                yield name, f"{ast.get_source_segment(text, node)}\n", used

    def _trainer_from_earlier(self, callee: str) -> str:
        """The statements that built the cell's trainer, from its settings on."""
        latest = {name: (source, used) for name, source, used in reversed(list(self._assignments()))}

        def chain(name: str, depth: int) -> list[str]:
            source, used = latest.get(name, ("", set()))
            if re.search(rf"\b{callee}\(", source):
                return [source]
            found = (chain(each, depth - 1) for each in sorted(used) if depth)
            return next(([*earlier, source] for earlier in found if earlier), [])

        mentioned = dict.fromkeys(re.findall(r"\w+", self._cell.text))
        return "".join(next(filter(None, (chain(name, 1) for name in mentioned)), []))

    def write(self, draft: Draft) -> Code:
        """Raises ``Unfit`` where the code cannot take a change."""
        taken = self.fresh_names() | {draft.step.scaler}

        def fresh(name: str) -> str:
            taken.add(found := fresh_name(name, taken))
            return found

        parts = {part: Tree(part.text, part.first_line) for part in filter(None, (self._function, self._cell))}
        trainer = ""
        rebuilt: Tree | None = None
        for filename, keywords in draft.keywords:
            trees = [tree for part, tree in parts.items() if filename in ("", part.filename)]
            if not [tree for tree in trees if edits.set_keywords(tree, keywords)]:
                trainer = trainer or ("" if filename else self._trainer_from_earlier(keywords.callee))
                rebuilt = rebuilt or Tree(trainer, 1)
                if not edits.set_keywords(rebuilt, keywords):
                    raise Unfit("the call that takes this setting was not found in the notebook")
        tree, definitions = parts[self._function or self._cell], []
        if self.site is not None:
            if draft.unblock_copies:
                edits.unblock_copies(tree, self.site.calls)
            if draft.metrics_on_device:
                edits.keep_metrics_on_device(tree, self.site.calls, self._read_by_helpers(self.site))
            if draft.step != StepPlan():
                definitions = StepRewriter(tree, self.site, self._variables(tree, self.site), fresh).rewrite(draft.step)
        function = self._function.text if self._function and tree.text() != self._function.text else ""
        step = parts[self._cell].text()
        blocks = [
            "\n".join(draft.setup),
            *definitions,
            tree.text() if function else "",
            rebuilt.text() if rebuilt else "",
        ]
        new = "\n".join([*blocks, step if step != self._cell.text else ""])
        imports = [f"import {name}\n" for name in ("nbperf", "torch") if re.search(rf"(?<![\w.]){name}\.", new)]
        setup = "".join(imports) + "\n".join(block.rstrip("\n") + "\n" for block in blocks if block)
        graphed = re.search(r"@nbperf\.graphed\ndef (\w+)", setup)
        return Code(setup, step, function + trainer, graphed[1] if graphed else "")


def fresh_name(name: str, taken: set[str]) -> str:
    return next(each for each in (name, *(f"{name}_{number}" for number in range(2, 1000))) if each not in taken)
