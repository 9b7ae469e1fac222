import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import sync_playwright

from tests.page.tab import Tab
from tests.support.cluster import MODEL
from tests.support.daemons import Daemons


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    with Daemons(tmp_path_factory.mktemp("guarded")) as made:
        daemon = made.start(require_token=True)
        daemon.token = (daemon.folder / "admin.token").read_text().strip()
        daemon.deploy(MODEL, max_context=256)
        yield daemon


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    """Opens tabs. Each must end with a clean console, and have asked only its daemon, with no token in a URL."""
    tabs = []

    def open_tab(daemon, **options):
        tabs.append(Tab(browser, daemon, **options))
        return tabs[-1]

    yield open_tab
    for tab in tabs:
        tab.page.context.close()
        assert tab.complaints == []
        assert {urlsplit(url).netloc for url in tab.requests} == {urlsplit(tab.daemon.url).netloc}
        assert not any(tab.daemon.token and tab.daemon.token in url for url in tab.requests)
