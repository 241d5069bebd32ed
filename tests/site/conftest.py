"""The rendered book, in Chromium. `make test-site` renders it first."""

import functools
import http.server
import os
import shutil
import threading

import pytest
from playwright.sync_api import sync_playwright

from tools.build_book import BUILD

HTML = BUILD / "html"


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def site():
    """The address of the pages' folder."""
    assert (HTML / "index.html").exists(), "run `make pages` first"
    handler = functools.partial(Quiet, directory=HTML)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="session")
def browser():
    names = os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, "install Chromium, or set CHROMIUM to its path"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.fixture
def visit(browser, site):
    """Opens a page. The test fails if a script does, or a file is missing or on another site."""
    faults, contexts = [], []

    def keep_inside(route):
        if route.request.url.startswith((site, HTML.as_uri())):
            return route.continue_()
        faults.append(f"asked for {route.request.url}")
        route.abort()

    def open_page(name, width=1280, height=800, theme="light", served=True):
        size = {"width": width, "height": height}
        contexts.append(browser.new_context(viewport=size, color_scheme=theme))
        contexts[-1].route("**/*", keep_inside)
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("response", lambda x: x.status < 400 or faults.append(f"{x.status} for {x.url}"))
        page.goto(f"{site if served else HTML.as_uri() + '/'}book/{name}.html")
        page.evaluate("async () => { await window.MathJax?.startup?.promise }")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not faults
