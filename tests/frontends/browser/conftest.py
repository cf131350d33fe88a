import os
import re
import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("NBPERF_BROWSER") or shutil.which("chromium") or shutil.which("google-chrome")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH, or NBPERF_BROWSER")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-software-rasterizer"])
        yield launched
        launched.close()


@pytest.fixture
def open_page(browser):
    """Opens pages, and fails the test on a console error, a dialog, or a request that leaves this machine."""
    problems, contexts = [], []

    def route(request):
        problems.append(f"request to {request.request.url}")
        request.abort()

    def open_one(width=1100, expected=None, **options):
        """``expected`` is the text of a console error that is no fault."""
        contexts.append(browser.new_context(viewport={"width": width, "height": 1400}, reduced_motion="reduce", **options))
        contexts[-1].route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), route)
        page = contexts[-1].new_page()

        def hear(message):
            if message.type == "error" and not (expected and expected in message.text):
                problems.append(f"{message.text} {message.location}")

        page.on("console", hear)
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on(
            "dialog", lambda dialog: (dialog.type == "beforeunload" or problems.append(dialog.message), dialog.accept())
        )
        return page

    yield open_one
    found = list(problems)
    for context in contexts:
        context.close()
    assert found == []
