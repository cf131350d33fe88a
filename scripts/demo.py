"""Run a notebook, print each output as it comes, and write an HTML copy."""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbconvert import HTMLExporter


def print_outputs(cell: nbformat.NotebookNode, **_: object) -> None:
    for output in cell.outputs:
        if text := output.get("text") or output.get("data", {}).get("text/plain"):
            print(text.rstrip(), end="\n\n", flush=True)


def main(source: Path, target: Path) -> None:
    notebook = nbformat.read(source, as_version=4)
    print(f"Running {source}. Compiling takes up to a minute the first time.\n", flush=True)
    NotebookClient(notebook, timeout=900, store_widget_state=False, on_cell_executed=print_outputs).execute()
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(HTMLExporter().from_notebook_node(notebook)[0], encoding="utf-8")
    print(f"The HTML copy is {target.resolve()}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]))
