import os
import re
import shutil

import pytest

#: The lightest first.
BROWSERS = ["chromium-headless-shell", "chromium", "google-chrome"]
FLAGS = ["--disable-gpu", "--renderer-process-limit=1", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("NBPERF_BROWSER") or next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH, or NBPERF_BROWSER")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=path, args=FLAGS)
        # One context has one cache and, while a page is open, one process. Starting either takes longer than most tests.
        context = launched.new_context(reduced_motion="reduce")
        context.new_page()
        yield context
        launched.close()


@pytest.fixture
def open_page(browser):
    """Opens a page in place of the last. A console error, a dialog, or a request to another machine fails the test."""
    problems, opened = [], []

    def open_one(width=1100, expected=None, color_scheme="light", stubbed=None, **options):
        """``expected`` is the text of a console error that is no fault, and ``stubbed`` a site that gives empty files."""
        while opened:
            opened.pop().close()
        page = (browser.browser if options else browser).new_page(**options)
        opened.append(page)
        page.set_viewport_size({"width": width, "height": 1400})
        page.emulate_media(color_scheme=color_scheme)
        if stubbed:
            page.route(f"{stubbed}/**", lambda route: route.fulfill(body="", content_type="text/javascript"))

        def hear(message):
            if message.type == "error" and not (expected and expected in message.text):
                problems.append(f"{message.text} {message.location}")

        def see(request):
            if re.match(r"https?://(?!127\.0\.0\.1:)", request.url) and not request.url.startswith(stubbed or " "):
                problems.append(f"request to {request.url}")

        page.on("console", hear)
        page.on("request", see)
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on(
            "dialog", lambda dialog: (dialog.type == "beforeunload" or problems.append(dialog.message), dialog.accept())
        )
        return page

    yield open_one
    found = list(problems)
    for page in opened:
        page.close()
    assert found == []
