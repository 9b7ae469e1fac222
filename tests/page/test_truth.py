"""What the page shows is true, and can be read, after things have gone wrong or changed under it."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.cluster import ALL, EXPERTS, MODEL, QUICK, WHOLE, Pool
from tests.support.daemons import wait_for

pytestmark = pytest.mark.slow
PHONE = {"width": 390, "height": 600}


def colour_of(tab, worker):
    return tab("#workers tr", worker).locator(".swatch").evaluate("i => getComputedStyle(i).backgroundColor")


def test_a_healed_pool_looks_whole_and_one_that_cannot_heal_looks_down(daemons, visit):
    pool = Pool(daemons, **QUICK)
    tab = visit(pool.controller, viewport=PHONE)
    expect(tab("#models code")).to_have_text(re.compile(r"^gpud deploy [\w-]+/[\w.-]+$"))
    (first,) = pool.join(first=ALL)
    (head,) = pool.join(head=WHOLE)
    pool.deploy(expert_copies=2)
    first.kill()
    expect(tab("#map-legend")).to_contain_text(f"{EXPERTS} copies lost or failed")
    pool.join(spare=ALL)
    pool.wait_copies(2, without="first")
    expect(tab("#map-legend > *")).to_have_text([re.compile(f"^(head|spare) {EXPERTS}$")] * 2)
    wait_for(lambda: tab.pixels("series-1") and tab.pixels("series-2"))
    assert tab.pixels("loss") == 0

    expect(tab("#workers tr", "first")).to_contain_text(pool.controller.record("workers", "first")["address"])
    expect(tab("#workers tr", "first").locator(".caption")).to_contain_text(re.compile(r"\u2013 / [\d.]+ kB"))
    for scheme in ("light", "dark"):
        tab.page.emulate_media(color_scheme=scheme)
        ratio, text = tab.worst_contrast()
        assert ratio >= 4.5, text
    assert tab.fits() and tab("main [title]").count() == 0

    colours = [colour_of(tab, name) for name in ("head", "spare")]
    pool.controller.call("DELETE", "/api/v1/workers/first")
    expect(tab("#workers tbody tr")).to_have_count(2)
    assert [colour_of(tab, name) for name in ("head", "spare")] == colours
    tab.page.reload()
    assert [colour_of(tab, name) for name in ("head", "spare")] == colours

    head.kill()
    pool.wait_model("pending")
    expect(tab("#models .state .badge[data-tone=bad]")).to_have_text("down")
    expect(tab("#summary div", "Models serving").locator("b")).to_have_attribute("data-tone", "bad")
    expect(tab.page).to_have_title("1 model down · gpud")
    expect(tab("#event-list li:has(.faint:text-is('model')) .badge").first).to_have_attribute("data-tone", "bad")

    pool.controller.kill()
    tab.say("Hello")
    expect(tab("#transcript .problem")).to_have_text("no answer from the daemon")
    expect(tab("#connection")).to_contain_text("no answer from the daemon")
    assert tab.page.evaluate("scrollY") > 0
    expect(tab("#connection")).to_be_in_viewport()
    assert tab.worst_contrast()[0] >= 4.5
    tab.forgive("net::ERR_")


def test_a_conversation_goes_to_another_model_only_by_choice(guarded, visit):
    def answer(route):
        asked.append(route.request.post_data_json["model"])
        route.fulfill(body='data: {"choices": [{"delta": {"content": "Hi"}}]}\n\ndata: [DONE]\n\n')

    guarded.deploy("olmoe")
    asked, tab = [], visit(guarded).sign_in()
    tab.page.route("**/v1/chat/completions", answer)
    tab("#chat-model").select_option("olmoe")
    tab.say("one")
    expect(tab(".answer")).to_have_text("Hi")
    guarded.call("DELETE", "/api/v1/models/olmoe")
    expect(tab("#chat-notice")).to_contain_text("olmoe was removed")
    tab.say("two")
    expect(tab("#chat-model")).to_be_focused()
    expect(tab("#message")).to_have_value("two")
    assert asked == ["olmoe"]
    tab("#chat-model").select_option(MODEL)
    tab("#send").click()
    expect(tab(".answer")).to_have_text(["Hi", "Hi"])
    expect(tab("#chat-notice")).to_be_empty()
    assert asked == ["olmoe", MODEL]


def test_a_double_click_sends_once_and_a_full_context_points_to_clear(guarded, visit):
    held, tab = [], visit(guarded).sign_in()
    tab.page.route("**/v1/chat/completions", lambda route: held.append(route), times=1)
    tab("#message").fill("Hello")
    tab("#send").dblclick()
    wait_for(lambda: tab("#send").text_content() and held)
    expect(tab("#send")).to_have_text("Stop")
    held[0].fulfill(body='data: {"choices": [{"delta": {"content": "Hi"}}]}\n\ndata: [DONE]\n\n')
    expect(tab(".answer")).to_have_text(["Hi"])
    expect(tab("#send")).to_have_text("Send")

    tab.say("long " * 100)
    expect(tab("#transcript .problem")).to_contain_text("Press Clear")
    expect(tab("#message")).to_have_value("long " * 100)
    tab.forgive("400")


def test_a_stored_token_that_is_too_long_brings_the_prompt_back(guarded, visit):
    tab = visit(guarded)
    tab.page.evaluate("sessionStorage.setItem('gpud-token', 'x'.repeat(300_000))")
    tab.page.route("**/guard.json", lambda route: route.fulfill(status=431), times=1)
    tab.page.reload()
    expect(tab("#refusal")).to_contain_text("too long")
    expect(tab.sign_in()("#connection")).to_have_text("live")
    tab.forgive("431")


def test_the_charts_follow_new_and_deleted_runs_however_the_table_is_sorted(guarded, visit):
    def run(name):
        load = {"input_tokens": 4, "output_tokens": 2, "total_requests": 1}
        guarded.call("POST", "/api/v1/benchmarks", {"name": name, "model": MODEL, **load})
        guarded.wait_state("benchmarks", name, "completed")

    run("b")
    run("c")
    tab = visit(guarded, viewport=PHONE).sign_in()
    charted, listed = tab("#charts .legend button"), tab("#benchmarks label")
    expect(listed).to_have_text(["c", "b"])
    tab("#benchmarks thead button", "Name").press("Enter")
    expect(listed).to_have_text(["b", "c"])
    run("a")
    guarded.call("DELETE", "/api/v1/benchmarks/b")
    expect(charted).to_have_text(["c", "a"])
    tab("#charts summary").press("Enter")
    expect(tab("#charts caption").first).to_be_visible()
    assert tab.fits()

    charted.last.press("Enter")
    expect(charted).to_have_text(["c"])
    expect(tab("#benchmarks")).to_be_focused()
    guarded.call("DELETE", "/api/v1/benchmarks/c")
    expect(listed).to_have_text(["a"])
    expect(charted).to_have_count(0)
