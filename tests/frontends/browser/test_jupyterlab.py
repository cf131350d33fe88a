"""Real JupyterLab, started by `make lab`: run, interact, stop, save, reopen and export."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import traces
from support import MLP, QUICK_BENCH, ROOT, STEP, loop

pytestmark = pytest.mark.full
expect = pytest.importorskip("playwright.sync_api").expect
nbformat = pytest.importorskip("nbformat")

LONG = 240_000
SETUP = f"%load_ext nbperf\nimport time, torch, torch.nn as nn, torch.nn.functional as F{MLP}torch.set_num_threads(1)"
CELLS = [
    SETUP,
    f"%%profile_fit --memory -o profile\n{loop(60, STEP + 'time.sleep(0.1)  # $a$ <b>bold</b>')}",
    f"%%tc_check{STEP}",
    f"%%{QUICK_BENCH}{STEP}",
    f"%%fast{STEP}",
    "%memory",
    "%nbperf",
]
OWN = """\
import numpy as np, torch
class Signals(torch.utils.data.Dataset):
    def __len__(self): return 256
    def __getitem__(self, index): return np.sort(np.sin(np.arange(40_000) * index))[::5000].astype("f")
def train(model, loader, epochs):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(epochs):
        for x in loader:
            optimizer.zero_grad(); model(x).square().mean().backward(); optimizer.step()
model, loader = torch.nn.Linear(8, 1), torch.utils.data.DataLoader(Signals(), 16)"""
SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}


class Lab:
    def __init__(self, folder, port):
        self.folder, self.port = folder, port

    def open(self, page, name, cells=None):
        """``cells`` makes the notebook first."""
        if cells is not None:
            cells = [nbformat.v4.new_code_cell(each) if isinstance(each, str) else each for each in cells]
            kernel = {"name": "python3", "display_name": "Python 3"}
            nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), self.folder / name)
        page.goto(f"http://127.0.0.1:{self.port}/doc/workspaces/{Path(name).stem}/tree/{name}?token=test")
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'", timeout=LONG
        )
        return page


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """On a copy of the tutorials, with this environment in place of the one that `make lab` would create."""
    home = tmp_path_factory.mktemp("lab")
    shutil.copytree(ROOT / "notebooks", home / "notebooks")
    for name, values in SETTINGS.items():
        path = home / "settings" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    config = {
        "ServerApp": {"open_browser": False, "allow_root": True, "ip": "127.0.0.1", "port": port},
        "IdentityProvider": {"token": "test"},
        "LabApp": {"expose_app_in_browser": True, "extension_manager": "readonly", "open_browser": False},
    }
    config["ServerApp"]["tornado_settings"] = {"page_config_data": {"buildCheck": False, "buildAvailable": False}}
    for name in ("server", "lab"):
        (home / f"jupyter_{name}_config.json").write_text(json.dumps(config))
    folders = {"LAB_SETTINGS": "settings", "LAB_WORKSPACES": "spaces", "_DATA": "data", "_CONFIG": "."}
    environment = {**os.environ, **{f"JUPYTER{name}_DIR": str(home / folder) for name, folder in folders.items()}}
    command = ["make", "-f", ROOT / "Makefile", "-o", ".venv/.notebooks", "lab", f"BIN={Path(sys.executable).parent}"]
    with open(home / "lab.log", "w") as log:
        server = subprocess.Popen(command, cwd=home, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        for _ in range(600):
            with socket.socket() as attempt:
                if attempt.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        yield Lab(home / "notebooks", port)
    finally:
        os.killpg(server.pid, signal.SIGTERM)
        server.wait(60)


def command(page, name):
    page.evaluate("name => { window.jupyterapp.commands.execute(name); }", name)


def saving(page):
    return page.expect_response(lambda response: response.request.method == "PUT" and ".ipynb" in response.url)


def sources(page):
    return page.evaluate("jupyterapp.shell.currentWidget.content.widgets.map(cell => cell.model.sharedModel.source)")


def interact(page):
    reports = page.locator(".jp-OutputArea .nbperf")
    expect(reports.last).to_contain_text("Loader workers", timeout=LONG)
    expect(reports).to_have_count(len(CELLS) - 1)
    profile = reports.first
    expect(profile.locator(".np-headline")).to_contain_text("60 steps")
    profile.get_by_role("tab", name="Source").click()
    expect(profile.get_by_role("cell", name="# $a$ <b>bold</b>")).to_be_visible()
    profile.get_by_role("tab", name="Operators").click()
    profile.get_by_role("searchbox").press_sequentially("addmm")  # a, dd and m are shortcuts of the notebook's.
    expect(profile.locator("tbody tr:visible").first).to_contain_text("addmm", ignore_case=True)
    expect(page.locator(".jp-CodeCell")).to_have_count(len(CELLS))
    reports.nth(1).get_by_role("button", name="Layer").click()
    expect(reports.nth(1).locator("th[aria-sort]")).to_have_count(1)
    reports.nth(2).get_by_role("tab", name="Same results?").click()
    expect(reports.nth(2).get_by_role("cell", name="gradients")).to_be_visible()
    expect(page.locator(".jupyter-widgets, [data-mime-type='application/vnd.jupyter.stderr']")).to_have_count(0)
    expect(page.get_by_text("model not found")).to_have_count(0)


def test_from_make_lab_to_a_faster_cell_of_ones_own(lab, open_page):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    load, magic = re.findall(r"^%load_ext \w+|^%%\w+", readme, re.M)[:2]
    page = lab.open(open_page(), "01-tour.ipynb")
    assert "make lab" in readme and next(each for each in sources(page) if each.startswith("%%")).startswith(magic)
    page = lab.open(open_page(), "own.ipynb", [""])
    for cell in (load, OWN, f"{magic}\ntrain(model, loader, epochs=12)"):
        page.locator(".jp-CodeCell .cm-content").last.click()
        page.keyboard.insert_text(cell)
        page.keyboard.press("Shift+Enter")
    report = page.locator(".jp-OutputArea .nbperf")
    expect(report.get_by_role("cell", name="sample cache")).to_be_visible(timeout=LONG)
    expect(report.locator(".np-headline")).to_contain_text("as fast")


def test_reports_go_live_and_survive_saving_reopening_and_export(lab, open_page):
    page = lab.open(open_page(), "demo.ipynb", CELLS)
    command(page, "notebook:run-all-cells")
    live = page.locator(".jupyter-widgets .nbperf")
    expect(live).to_contain_text(re.compile("Step time.*Host memory.*backward", re.S), timeout=LONG)
    expect(live.locator(".np-headline")).not_to_have_text(live.locator(".np-headline").inner_text())
    interact(page)

    tab, prompt = page.get_by_role("tab", name="Same results?"), page.locator(".jp-InputPrompt").nth(3)
    tab.click()
    page.keyboard.press("Shift+Enter")
    expect(prompt).to_have_text(f"[{len(CELLS) + 1}]:", timeout=LONG)
    tab.click()
    with saving(page):
        page.keyboard.press("Control+s")

    for entry in ("File", "Save and Export Notebook As", "HTML"):
        page.locator(".lm-MenuBar-itemLabel, .lm-Menu-itemLabel").get_by_text(re.compile(f"^{entry}…?$")).click()
    expect(page.get_by_label("Sanitize HTML output")).to_be_checked()
    with page.context.expect_event("request", lambda request: "/nbconvert/html/" in request.url) as asked:
        page.get_by_role("button", name="Ok").click()
    exported = page.request.get(asked.value.url + "&token=test").text()
    for popup in page.context.pages[2:]:
        popup.close()
    export = open_page(java_script_enabled=False)
    export.set_content(exported)
    texts = export.locator(".nbperf").all_inner_texts()
    assert len(texts) == len(CELLS) - 1 and "60 steps" in texts[0][:300]
    assert not re.search(r"</(?!b>)\w+>|base64|\.np-", "".join(texts))

    interact(lab.open(open_page(), "demo.ipynb"))

    saved = nbformat.read(lab.folder / "demo.ipynb", as_version=4)
    saved.cells[0].source += "\n# Edited outside Jupyter, and so no longer trusted."
    output = lab.open(open_page(), "untrusted.ipynb", saved.cells).locator(".jp-OutputArea .nbperf").first
    expect(output.get_by_role("cell", name="aten::addmm")).to_be_visible()
    assert "data:image/svg" in output.locator(".np-plot").evaluate("node => node.style.backgroundImage")
    assert output.get_by_role("tab").count() == 0 and not re.search(r"\.np-|querySelector", output.inner_text())


def test_stop_ends_run_all_and_tuned_code_runs_after_one_click(lab, open_page):
    """The optimizer sleeps unless it is fused, so that move gains however busy the machine is."""
    sleeps = "optimizer.register_step_post_hook(lambda own, *_: time.sleep(0.1 * (not own.defaults['fused'])));"
    cells = [f"{SETUP}\n{sleeps}", f"%%tune --exact -o tuned{STEP}", "print('queued')"]
    page = lab.open(open_page(), "tune.ipynb", cells)
    page.set_viewport_size({"width": 700, "height": 500})  # The new cell is far out of view.
    command(page, "notebook:run-all-cells")
    expect(page.locator(".jupyter-widgets").get_by_text(re.compile("compil", re.I))).to_be_visible(timeout=LONG)
    page.get_by_role("button", name="Interrupt the kernel").click()
    error = page.locator("[data-mime-type='application/vnd.jupyter.stderr']").last
    expect(error).to_have_text(re.compile(r"^Interrupted\. [^\n]* were put back\.\s*$"), timeout=LONG)
    expect(page.locator(".np-headline")).to_contain_text("Interrupted. The best cell so far")
    expect(page.locator(".jp-InputPrompt").nth(2)).to_have_text("[ ]:")

    page.get_by_role("button", name="Add as a new cell").click()
    expect(page.locator(".jp-CodeCell").nth(2)).to_contain_text("nbperf.fuse(optimizer)")
    page.keyboard.press("Shift+Enter")
    expect(page.locator(".jp-InputPrompt").nth(2)).to_have_text("[3]:", timeout=LONG)
    *old, new, last = sources(page)
    assert [*old, last] == cells
    page.locator(".jp-CodeCell .cm-content").last.fill(f"print(tuned.code.strip() == {new!r}, len(optimizer.state))")
    page.keyboard.press("Shift+Enter")
    expect(page.locator(".jp-OutputArea").nth(3)).to_have_text("True 6", timeout=LONG)


def test_the_explorer_follows_its_controls_and_outlasts_its_kernel(lab, open_page):
    (lab.folder / "job").mkdir()
    for rank in (0, 1):
        content = traces.trace(6, rank, 2, data=lambda step: 1000 * (step + 1))
        traces.write(lab.folder / "job" / f"{rank}.json", content)
    page = lab.open(open_page(), "explore.ipynb", ["import nbperf\nnbperf.load('job').explore()"])
    command(page, "notebook:run-all-cells")
    page.locator(".widget-dropdown select").last.select_option(label="Linear_1 (Linear)", timeout=LONG)
    page.locator(".noUi-handle-lower").press("ArrowRight")
    output = page.locator(".jp-OutputArea")
    seen = re.compile("Steps 2 to 6.*data .* 20.0 ms.*Operators of Linear_1,", re.S)
    expect(output).to_have_text(seen, use_inner_text=True, timeout=LONG)
    expect(output.get_by_text("as it was last seen")).to_be_hidden()
    expect(output.locator(".nbperf").last).to_have_text(seen)
    with saving(page):
        command(page, "docmanager:save")

    saved = nbformat.read(lab.folder / "explore.ipynb", as_version=4)
    for name, trusted in (("trusted.ipynb", True), ("shared.ipynb", False)):
        saved.cells[0].source += f"\n# {name}"
        nbformat.write(saved, lab.folder / name)
        page = open_page(expected="widget model not found")
        if trusted:
            page.request.post(f"http://127.0.0.1:{lab.port}/api/contents/{name}/trust?token=test")
        output = lab.open(page, name).locator(".jp-OutputArea")
        expect(output.get_by_text("model not found")).to_have_count(int(trusted), timeout=LONG)
        expect(output).to_have_text(seen, use_inner_text=True)
        assert "model not found" not in output.inner_text()
