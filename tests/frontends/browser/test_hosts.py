"""Reports outside JupyterLab: alone in a sandboxed frame, as Colab shows an output, and in nbconvert's HTML."""

import html
import re

import pytest
from support import DATA

import nbperf

pytestmark = pytest.mark.full
expect = pytest.importorskip("playwright.sync_api").expect
nbformat = pytest.importorskip("nbformat")
SAVED = sorted((DATA / "format-1").glob("*.json"))


def exported(open_page, **options):
    """Every saved report, in nbconvert's page."""
    from nbconvert import HTMLExporter

    outputs = [nbformat.v4.new_output("display_data", {"text/html": nbperf.load(path)._repr_html_()}) for path in SAVED]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(outputs=[each]) for each in outputs])
    # The page's own template asks for MathJax, RequireJS and Mermaid. The reports must do without.
    page = open_page(stubbed="https://cdnjs.cloudflare.com")
    page.set_content(HTMLExporter(**options).from_notebook_node(notebook)[0])
    expect(page.locator(".nbperf")).to_have_count(len(SAVED))
    return page.locator(".nbperf").all()


def go_through_by_keyboard(report):
    expect(report.locator(".np-headline")).to_be_visible()
    assert report.evaluate("node => getComputedStyle(node).borderRadius") == "8px"
    assert report.locator(".np-panel:not([role=tabpanel]), .np-head td, .np-bare:visible").count() == 0
    tabs = report.get_by_role("tab").all()
    for index, tab in enumerate(tabs):
        tabs[index - 1].press("ArrowRight") if index else tab.press("Enter")
        expect(tab).to_have_attribute("aria-selected", "true")
        panel = report.locator(".np-panel:visible")
        assert panel.bounding_box()["height"] > 30
        assert panel.locator("[data-view]").count() == panel.locator("canvas").count()


@pytest.mark.parametrize("path", SAVED, ids=lambda path: path.stem)
def test_a_report_works_alone_in_a_sandboxed_frame(open_page, path):
    page, fragment = open_page(), html.escape(nbperf.load(path)._repr_html_())
    page.set_content(f'<iframe sandbox="allow-scripts" width=700 height=1300 srcdoc="{fragment}"></iframe>')
    go_through_by_keyboard(page.frame_locator("iframe").locator(".nbperf"))


def test_reports_survive_nbconvert(open_page):
    for report in exported(open_page, theme="dark"):
        go_through_by_keyboard(report)


def test_a_sanitised_export_is_readable(open_page):
    for path, report in zip(SAVED, exported(open_page, sanitize_html=True), strict=True):
        text = report.inner_text()
        assert nbperf.load(path).headline.replace("`", "") in text[:700]
        assert not re.search(r"</\w+>|<(img|style|script)|base64|\.np-", text) and len(text) < 20_000
        assert len(report.text_content()) < 300 + len(
            re.sub(r"<template.*|<[^>]*>", "", nbperf.load(path)._repr_html_(), flags=re.S)
        )
