import pytest
from playwright.sync_api import expect

from tests.support.cluster import MODEL

pytestmark = pytest.mark.slow


def test_the_page_shows_who_used_how_much(guarded, visit):
    guarded.call("PATCH", f"/api/v1/models/{MODEL}", {"aliases": ["prod"]})
    key = {"X-Api-Key": guarded.call("POST", "/api/v1/keys", {"name": "team"})["key"], "Authorization": ""}
    body = {"model": "prod", "prompt": [1, 2, 3], "max_tokens": 2, "ignore_eos": True}
    assert guarded.post("/v1/completions", body, headers=key).ok
    tab = visit(guarded).sign_in()
    expect(tab("#usage tr", "team").locator("td")).to_have_text([MODEL, "1", "3", "2"])
    expect(tab("#models")).to_contain_text("also named prod")
