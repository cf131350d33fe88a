"""The magics. Each parses its line, calls the API and displays the report."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import itertools
import keyword
import shlex
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, cast

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_cell_magic, line_magic, magics_class
from IPython.core.magic_arguments import argument, magic_arguments
from IPython.display import display

from nbperf._compat.interrupts import deferred
from nbperf.errors import NbperfError
from nbperf.frontends.always_fast import AlwaysFast
from nbperf.frontends.cell import MAGICS, Cell
from nbperf.frontends.output import Output
from nbperf.observe.usercode import without_our_frames

if TYPE_CHECKING:
    from nbperf.report.base import Report


def _common(magic: Any) -> Any:
    magic = argument("--save", metavar="PATH", help="Write the report to a .json or .html file.")(magic)
    magic = argument("-q", "--quiet", action="store_true", help="Show no report.")(magic)
    return argument("-o", "--output", metavar="NAME", help="Store the report under this name.")(magic)


def _split(line: str) -> list[str]:
    """Like a shell, but backslashes stay, as Windows paths need."""
    words = shlex.shlex(line, posix=True)
    words.whitespace_split, words.escape, words.commenters = True, "", ""
    found = []
    try:
        for word in words:
            if word.startswith("#"):
                break
            found.append(word)
    except ValueError as error:
        raise UsageError(f"{error}: {line}") from None
    return found


def _precious(value: object) -> str:
    """What a name holds, in words, unless that is a report or a plain value and so fair to replace."""
    reports = sys.modules.get("nbperf.report.base")
    empty = type(value) in (list, dict, tuple, set) and not value
    if (
        value is None
        or empty
        or isinstance(value, (int, float, complex, str, bytes, reports.Report if reports else ()))
    ):
        return ""
    return f"a value of type {type(value).__name__}"


def _without_traceback(line: str) -> KeyboardInterrupt:
    interrupt: Any = KeyboardInterrupt(line)
    interrupt._render_traceback_ = lambda: [line]  # IPython shows this in a traceback's place.
    return cast(KeyboardInterrupt, interrupt)


@magics_class
class NbperfMagics(Magics):
    shell: Any
    _always_fast: AlwaysFast | None = None

    def switch_fast(self, options: argparse.Namespace | None) -> None:
        """On with these options, or else off."""
        try:
            new = AlwaysFast(self.shell, exact=options.exact, gpu=options.gpu, quiet=options.quiet) if options else None
        except NbperfError as error:
            raise UsageError(str(error)) from None
        old, self._always_fast = self._always_fast, new
        if old is not None:
            old.close()

    def _parse(self, magic: Any, line: str) -> argparse.Namespace:
        magic.parser.allow_abbrev = False
        try:
            options: argparse.Namespace = magic.parser.parse_args(_split(line))
        except UsageError as error:
            raise UsageError(
                f"{error}. See {'%' * (1 + (magic.__name__ in MAGICS))}{magic.__name__}? for the options."
            ) from None
        if isinstance(getattr(options, "gpu", None), list):  # As in `--gpu RTX 3090`.
            options.gpu = " ".join(options.gpu)
        if options.output is not None and (not options.output.isidentifier() or keyword.iskeyword(options.output)):
            raise UsageError(f"-o needs a variable name, not {options.output!r}.")
        if options.output is not None and (holds := _precious(self.shell.user_ns.get(options.output))):
            raise UsageError(f"-o {options.output} would replace {holds}. Choose another name, or del it first.")
        return options

    @contextlib.contextmanager
    def _session(self, options: argparse.Namespace) -> Iterator[tuple[Output, Callable[[Report[Any]], None]]]:
        """Gives the progress display and the function that delivers a report."""
        from nbperf.report.base import report_destination

        def deliver(report: Report[Any]) -> None:
            if options.output:
                self._store(options.output, report)
            output.show(report)
            if options.save:
                report.save(target)

        try:
            target = report_destination(options.save) if options.save else ""
            with Output(self.shell, quiet=options.quiet) as output:
                yield output, deliver
        except NbperfError as error:
            raise UsageError(str(error)) from None

    def _store(self, name: str, report: Report[Any]) -> None:
        names = self.shell.user_ns
        if holds := _precious(names.get(name)):  # The cell has bound that name itself.
            taken, name = name, next(each for n in itertools.count(2) if (each := f"{name}_{n}") not in names)
            print(f"The cell has put {holds} in {taken}, so the report is in {name}.", file=sys.stderr)
        names[name] = report

    def _run_cell(self, options: argparse.Namespace, body: str, tool: Callable[..., None]) -> object:
        __tracebackhide__ = True
        cell = Cell(self.shell, body)
        try:
            with self._session(options) as (output, deliver):
                tool(cell.workload, output, deliver)
        except BaseException as error:
            # A bare raise would, on Python 3.10, put the old traceback back.
            raise error.with_traceback(without_our_frames(error.__traceback__))  # noqa: B904
        return cell.value

    def _run_trials(self, options: argparse.Namespace, body: str, tool: Callable[..., None], name: str) -> object:
        """Where a trial was stopped is of no use to anyone, so an interrupt shows one line. It still ends Run All."""
        __tracebackhide__ = True
        try:
            with deferred():  # Half an import of torch's compiler cannot be mended without a restart.
                importlib.import_module(f"nbperf.tools.{name}.run")
            return self._run_cell(options, body, tool)
        except KeyboardInterrupt as error:
            line = str(error) or "Interrupted. Nothing has changed."
        raise _without_traceback(line)

    @magic_arguments()
    @argument("switch", nargs="?", choices=["on", "off"], help="With one %%: do so for all later cells, or no longer.")
    @argument("--exact", action="store_true", help="Keep the precision and every random stream.")
    @argument("--gpu", nargs="+", metavar="NAME", help="Use only the precisions that this card has, such as T4.")
    @_common
    @line_cell_magic
    def fast(self, line: str, cell: str | None = None) -> object:
        """Make a cell end sooner. It runs once, and its effects stay.

        Example::

            %%fast
            history = train(model, train_loader, valid_loader, epochs=10)

        Or once, at the top of a notebook::

            %fast on
        """
        __tracebackhide__ = True
        options = self._parse(self.fast, line)
        if (cell is None) != bool(options.switch) or (options.switch and (options.output or options.save)):
            raise UsageError("Use %%fast above a cell, or %fast on and %fast off. Only %%fast takes -o and --save.")
        if cell is None:
            self.switch_fast(options if options.switch == "on" else None)
            return None

        def tool(workload: Any, output: Output, deliver: Any) -> None:
            from nbperf import api

            api.run_fast(workload, deliver, exact=options.exact, gpu=options.gpu, progress=output.progress)

        return self._run_cell(options, cell, tool)

    @magic_arguments()
    @argument("--steps", type=int, metavar="N", help="Stop the cell after N steps.")
    @argument("--wait", type=int, metavar="N", help="Steps that pass before the profiler starts (default 3).")
    @argument("--warmup", type=int, metavar="N", help="Steps that the profiler runs but discards (default 1).")
    @argument("--active", type=int, metavar="N", help="Steps that it records (default: 3, fewer if they are slow).")
    @argument("--memory", action="store_true", help="Also record peak memory by phase, and each operator's.")
    @_common
    @cell_magic
    def profile_fit(self, line: str, cell: str) -> object:
        """Show where a training cell spends its time. The cell runs once, and its effects stay.

        Example::

            %%profile_fit --steps 50 -o report
            for x, y in loader:
                optimizer.zero_grad()
                loss_fn(model(x), y).backward()
                optimizer.step()
        """
        __tracebackhide__ = True
        options = self._parse(self.profile_fit, line)

        def tool(workload: Any, output: Output, deliver: Any) -> None:
            from nbperf import api

            chosen = {name: getattr(options, name) for name in ("steps", "wait", "warmup", "active", "memory")}
            live = output.figures if output.is_live else None
            api.run_profile_fit(
                workload, deliver, progress=output.progress, preview=output.preview, live=live, **chosen
            )

        return self._run_cell(options, cell, tool)

    @magic_arguments()
    @argument("model", nargs="*", help="With one %%: an expression for a model, which is scanned and not run.")
    @argument("--gpu", metavar="NAME", help="Predict for this card, such as T4 or 'RTX 3090'.")
    @argument("--steps", type=int, metavar="N", help="Stop the cell after N steps.")
    @_common
    @line_cell_magic
    def tc_check(self, line: str, cell: str | None = None) -> object:
        """Show which matrix operators use Tensor Cores. The cell runs once, and its effects stay.

        Example::

            %%tc_check --gpu A100
            loss_fn(model(x), y).backward()

        Or scan a model without running it::

            %tc_check model
        """
        __tracebackhide__ = True
        expression = ""
        if cell is None:
            expression, line = _take_expression(line)
        options = self._parse(self.tc_check, line)
        if cell is not None:
            # An unquoted `--gpu RTX 3090` leaves its second word over.
            if options.model and not options.gpu:
                raise UsageError(f"%%tc_check takes no model: it runs the cell. Use %tc_check {options.model[0]}.")
            gpu = " ".join([options.gpu, *options.model]) if options.gpu else None

            def tool(workload: Any, output: Output, deliver: Any) -> None:
                from nbperf import api

                api.run_tc_check(
                    workload, deliver, gpu=gpu, steps=options.steps, progress=output.progress, preview=output.preview
                )

            return self._run_cell(options, cell, tool)
        words = options.model if expression else options.model[:-1]
        expression = expression or "".join(options.model[-1:])
        if not expression or options.steps is not None or (words and not options.gpu):
            raise UsageError("%tc_check takes one model, as in %tc_check model. To run a cell, use %%tc_check.")
        try:
            model = self.shell.ev(expression)
        except (NameError, SyntaxError, AttributeError, LookupError) as error:
            raise UsageError(f"Cannot evaluate {expression}: {error}") from None
        with self._session(options) as (_, deliver):
            from nbperf import api

            deliver(api.scan(model, gpu=" ".join([options.gpu, *words]) if options.gpu else None))
        return None

    @magic_arguments()
    @argument("names", nargs="*", metavar="NAME", help="Models or functions to compile (default: those called).")
    @argument("--mode", default="default", metavar="A,B", help="Compile modes to try, or 'all'.")
    @argument("--backend", default="inductor", metavar="B", help="The compiler backend (default inductor).")
    @argument("--dynamic", action="store_true", default=None, help="Compile for changing shapes from the start.")
    @argument("--fullgraph", action="store_true", help="Fail on a graph break.")
    @argument("--cold", action="store_true", help="Compile without torch's caches, which stay as they are.")
    @argument("--budget", type=float, default=10.0, metavar="SECONDS", help="Time for timing (default 10).")
    @_common
    @cell_magic
    def compile_bench(self, line: str, cell: str) -> object:
        """Show whether torch.compile pays for a cell. The cell runs many times, and is then rolled back.

        Example::

            %%compile_bench --mode default,reduce-overhead
            optimizer.zero_grad()
            loss_fn(model(x), y).backward()
            optimizer.step()
        """
        __tracebackhide__ = True
        options = self._parse(self.compile_bench, line)

        def tool(workload: Any, output: Output, deliver: Any) -> None:
            from nbperf import api

            names = ("names", "mode", "backend", "dynamic", "fullgraph", "cold", "budget")
            api.run_compile_bench(workload, deliver, output.progress, **{n: getattr(options, n) for n in names})

        return self._run_trials(options, cell, tool, "compile_bench")

    @magic_arguments()
    @argument("--budget", type=float, default=180.0, metavar="SECONDS", help="Time for all of it (default 180).")
    @argument("--exact", action="store_true", help="Allow no loss of precision.")
    @argument("--gpu", nargs="+", metavar="NAME", help="Use only what this card has, such as T4. Times are this GPU's.")
    @_common
    @cell_magic
    def tune(self, line: str, cell: str) -> object:
        """Hand back a faster cell that trains the same. The cell runs many times, and is then rolled back.

        Example::

            %%tune -o report
            for x, y in loader:
                optimizer.zero_grad()
                loss_fn(model(x), y).backward()
                optimizer.step()
        """
        __tracebackhide__ = True
        options = self._parse(self.tune, line)

        def tool(workload: Any, output: Output, deliver: Any) -> None:
            from nbperf import api

            api.run_tune(
                workload, deliver, output.progress, budget=options.budget, exact=options.exact, gpu=options.gpu
            )

        return self._run_trials(options, cell, tool, "tune")

    @magic_arguments()
    @argument("--free", action="store_true", help="First release the last traceback's frames and torch's caches.")
    @_common
    @line_magic
    def memory(self, line: str) -> None:
        """List what holds host and GPU memory now. No variable and no output is ever deleted.

        After an out-of-memory error, in place of restarting the kernel::

            %memory --free
        """
        options = self._parse(self.memory, line)
        with self._session(options) as (_, deliver):
            from nbperf import api

            deliver(api.run_memory(self.shell.user_ns, free=options.free))

    @line_magic
    def nbperf(self, line: str) -> None:
        """List the magics by the question that each answers, and check that this machine has what they need."""
        if _split(line):
            raise UsageError("%nbperf takes no arguments. For a magic's options, ask as in %%fast?")
        from nbperf import api

        display(api.run_setup_check())


def _take_expression(line: str) -> tuple[str, str]:
    """Split off a leading Python expression, which may hold spaces and quotes, from the options after it."""
    cuts = [index for index in range(len(line)) if line.startswith(" -", index)]
    for cut in [] if line.lstrip().startswith("-") else [*cuts, len(line)]:
        with contextlib.suppress(SyntaxError):
            compile(line[:cut].strip(), "<expression>", "eval")
            return line[:cut].strip(), line[cut:]
    return "", line


def load_ipython_extension(shell: Any) -> None:
    shell.register_magics(NbperfMagics)
    if "torch" in sys.modules:  # So that no cell under %%fast waits for imports or for the report's templates.
        for name in ("nbperf.api", "nbperf.tools.fast.run"):
            importlib.import_module(name)
        importlib.import_module("nbperf.report.html").prepare()


def unload_ipython_extension(shell: Any) -> None:
    manager = shell.magics_manager
    for table in manager.magics.values():
        for name in list(table):
            if type(getattr(table.get(name), "__self__", None)).__name__ == NbperfMagics.__name__:
                del table[name]
    if (magics := manager.registry.pop(NbperfMagics.__name__, None)) is not None:
        magics.switch_fast(None)
