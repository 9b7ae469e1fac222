"""The status page: its routes, and then the page itself in Chromium."""

# ruff: noqa: RUF001  (the page has real multiplication signs and dashes)

import json
import re

import ml_dtypes
import numpy as np
import pytest
from playwright.sync_api import expect
from safetensors.numpy import load_file, save

from gpud.api.page.overview import CORE_SHARE, SharedReplies
from tests.support.checkpoints import altered
from tests.support.cluster import ALL, EXPERTS, HEAD, MODEL, Pool, fault
from tests.support.daemons import CHECKPOINTS, expected, wait_for

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>&amp;"


def test_the_files_are_public_and_the_data_is_not(guarded):
    def anonymous(path):
        return guarded.get(path, headers={"Authorization": ""})

    for path, kind in {"/": "text/html", "/static/main.js": "text/javascript", "/static/page.css": "text/css"}.items():
        reply = anonymous(path)
        assert reply.ok and reply.headers["Content-Type"] == f"{kind}; charset=utf-8"
        assert reply.headers["Content-Security-Policy"].startswith("default-src 'none'; script-src 'self';")
    assert "MIT License" in anonymous("/static/chart.LICENSE.md").text
    assert anonymous("/static/guard.json").json() == {"guarded": True}
    for path in ("/api/v1/overview", f"/api/v1/models/{MODEL}/map", "/static/..%2Fpage.py"):
        assert anonymous(path).status_code == 401
    for path in ("/static/absent.js", "/static/..%2Fpage.py", "/static/%00", "/api/v1/models/absent/map"):
        assert guarded.get(path).status_code == 404


def test_an_overview_is_sent_only_when_it_has_changed(guarded):
    def since(reply):
        return guarded.get("/api/v1/overview", headers={"If-None-Match": reply.headers["ETag"]})

    first = guarded.get("/api/v1/overview")
    assert first.headers["Content-Encoding"] == "gzip"
    assert first.json()["models"] == guarded.items("models")
    beat = guarded.record("workers", "solo")["heartbeat_at"]
    wait_for(lambda: guarded.record("workers", "solo")["heartbeat_at"] != beat)
    assert since(first).status_code == 304
    guarded.call("PATCH", "/api/v1/workers/solo", {"labels": {"rack": "7"}})
    wait_for(lambda: since(first).status_code == 200)
    plain = guarded.get("/api/v1/overview", headers={"Accept-Encoding": "identity"})
    assert "Content-Encoding" not in plain.headers and plain.json()["workers"][0]["labels"] == {"rack": "7"}


def test_the_map_agrees_with_the_list_of_experts(guarded):
    def unpacked():
        compact = guarded.call("GET", f"/api/v1/models/{MODEL}/map")
        width = len(compact["tokens"]) // len(compact["layers"])
        experts = [
            {"layer": compact["layers"][n // width], "expert": n % width, "tokens": tokens, "copies": []}
            for n, tokens in enumerate(compact["tokens"])
        ]
        for copy in compact["copies"]:
            edges = copy.pop("edges")
            for start, end in zip(edges[::2], edges[1::2], strict=True):
                for expert in experts[start:end]:
                    expert["copies"].append(copy)
        return experts

    guarded.check_forward(MODEL, expected(MODEL)["forward"])
    listed = guarded.call("GET", f"/api/v1/models/{MODEL}/experts")["experts"]
    assert any(expert["tokens"] for expert in listed) and all(expert["copies"] for expert in listed)
    wait_for(lambda: unpacked() == listed)


def test_a_reply_is_shared_for_a_time_that_grows_with_its_cost():
    now = cpu = builds = 0

    def build():
        nonlocal cpu, builds
        cpu, builds = cpu + 0.05, builds + 1
        return builds

    replies = SharedReplies(lambda: now, lambda: cpu)
    first = replies.get("a", build)
    now = 0.049 / CORE_SHARE
    assert replies.get("a", build) == first and replies.get("b", build).body == b"2\n"
    now = 0.051 / CORE_SHARE
    assert replies.get("a", build).body == b"3\n"


@pytest.mark.slow
def test_the_page_asks_for_the_admin_token(guarded, visit):
    tab = visit(guarded)
    expect(tab("#token")).to_be_focused()
    assert tab.complaints == [] and not tab("#pool").is_visible()
    scrape = (guarded.folder / "scrape.token").read_text()
    for token, refusal in (
        ("wrong", "not valid"),
        ("pâté ☃", "ASCII"),
        ("x" * 300_000, "too long"),
        (scrape, "needs the admin token"),
    ):
        tab.sign_in(token)
        expect(tab("#refusal")).to_contain_text(refusal)
    tab.forgive("401", "403")
    tab.sign_in(f" {guarded.token} ")
    expect(tab("#workers tr", "solo")).to_contain_text("ready")
    tab.page.reload()
    expect(tab("#models tr", MODEL)).to_contain_text("ready")
    tab("#sign-out").click()
    expect(tab("#token")).to_be_focused()
    assert tab.page.evaluate("sessionStorage.length + localStorage.length + document.cookie.length") == 0


@pytest.mark.slow
def test_loading_and_a_killed_worker_show(daemons, visit):
    pool = Pool(daemons)
    tab = visit(pool.controller)
    expect(tab("#workers")).to_contain_text("No worker has joined")
    _, shelf = pool.join(head=HEAD, shelf=ALL)
    with fault(shelf, "loads-hang"):
        pool.deploy("loading")
        expect(tab("#models [role=progressbar]")).to_be_visible()
    expect(tab("#models .state")).to_have_text("ready")
    expect(tab("#map-legend button")).to_have_text([f"shelf {EXPERTS}"])
    expect(tab("#workers tr", "shelf").get_by_role("meter")).to_have_attribute(
        "aria-valuenow", str(100 * EXPERTS // (EXPERTS + 1))
    )
    wait_for(lambda: tab.pixels("series-0") + tab.pixels("series-1"))
    assert tab.pixels("loss") == 0

    shelf.kill()
    expect(tab("#workers tbody tr").first).to_contain_text(re.compile("^shelf.*(not_ready|unreachable)"))
    expect(tab("#map-legend")).to_contain_text(f"{EXPERTS} experts with no live copy")
    expect(tab("#events li", "worker shelf").first).to_contain_text(re.compile("not_ready|unreachable"))
    expect(tab.page).to_have_title("1 model down · gpud")
    assert tab.pixels("loss") > 0

    pool.controller.kill()
    expect(tab("#connection")).to_contain_text("no answer from the daemon")
    pool.controller.start()
    shelf.start()
    expect(tab("#connection")).to_have_text("live")
    expect(tab("#events li", "worker shelf").first.locator(".badge")).to_have_text("ready")
    wait_for(lambda: tab.pixels("loss") == 0)
    tab.forgive("net::ERR_")


@pytest.mark.slow
def test_chat_streams_and_can_be_stopped(daemons, visit, tmp_path):
    endless = altered(tmp_path / "endless", MODEL, {"tokenizer_config.json": {"chat_template": "{{ messages }}"}},
                      eos_token_id=None, max_position_embeddings=100_000)  # fmt: skip
    daemon = daemons.start()
    daemon.deploy(endless, max_context=100_000)
    tab = visit(daemon)
    tab.say("Hello")
    answer = tab(".answer")
    begun = wait_for(answer.text_content)
    wait_for(lambda: len(answer.text_content()) > len(begun))
    expect(tab("#send")).to_have_text("Stop")
    tab("#send").click()
    expect(tab("#transcript .note")).to_have_text(re.compile(r"first token in [\d,.]+ ms · stopped"))
    assert answer.text_content().startswith(begun)


@pytest.mark.slow
def test_chat_keeps_its_history_and_shows_reasoning_and_errors(guarded, visit):
    tab = visit(guarded).sign_in()
    tab.say("long " * 100)
    expect(tab("#transcript .problem")).to_contain_text("256")
    tab.forgive("400")

    def answer(route):
        sent.append(route.request.post_data_json["messages"])
        route.fulfill(body="".join(f"data: {line}\r\n\r\n" for line in replies.pop(0)))

    deltas = [json.dumps({"choices": [{"delta": {field: MARKUP}}]}) for field in ("reasoning_content", "content")]
    sent, replies = [], [[*deltas, "[DONE]"], [deltas[1], json.dumps({"error": {"message": "it is lost"}})], deltas]
    tab.page.route("**/v1/chat/completions", answer)
    for question, problem in ((MARKUP, []), ("two", ["it is lost"]), ("three", ["the answer broke off"])):
        tab.say(question)
        expect(tab("#transcript article").last.locator(".question, .answer, .problem")).to_have_text(
            [question, MARKUP, *problem]
        )
        expect(tab("#send")).to_have_text("Send")
    expect(tab("#transcript details p")).to_have_text([MARKUP, MARKUP])
    assert [message["content"] for message in sent[1]] == [MARKUP, MARKUP, "two"]


@pytest.mark.slow
def test_markup_stays_text(guarded, visit, tmp_path):
    folder = altered(tmp_path / MARKUP.replace("/", ""), MODEL)
    guarded.call("PATCH", "/api/v1/workers/solo", {"labels": {MARKUP: MARKUP}})
    tab = visit(guarded, viewport={"width": 360, "height": 740}).sign_in()
    guarded.deploy(folder, "pending", name="marked", worker_selector={"rack": MARKUP})
    expect(tab("#workers tbody th .note").last).to_have_text(f"{MARKUP}={MARKUP}")
    expect(tab("#models th", "marked")).to_contain_text(str(folder))
    assert tab("main img").count() == tab("main b", "bold").count() == 0 and tab.fits()
    guarded.call("DELETE", "/api/v1/models/marked")
    expect(tab("#models tbody tr")).to_have_count(1)


@pytest.mark.slow
def test_a_hidden_tab_asks_for_nothing_and_then_catches_up(guarded, visit):
    tab = visit(guarded).sign_in()
    tab.page.clock.install()
    tab.page.reload()
    expect(tab("#events li").first).to_be_visible()
    tab.set_hidden(True)
    asked = len(tab.requests)
    guarded.deploy("olmoe")
    tab.page.clock.fast_forward("10:00")
    assert tab("#models tr", "olmoe").count() == 0 and len(tab.requests) == asked
    tab.set_hidden(False)
    expect(tab("#models tr", "olmoe")).to_contain_text("ready")
    expect(tab("#events li", "model olmoe").first).to_contain_text("ready")
    guarded.call("DELETE", "/api/v1/models/olmoe")
    expect(tab("#events li", "model olmoe").first).to_contain_text("deleted")


def many_experts(folder, layers=48, experts=128, width=16):
    """A small checkpoint's first layer, repeated, with random experts."""
    small = load_file(CHECKPOINTS / "qwen3_moe_fused" / "model.safetensors")
    tensors = {name: tensor for name, tensor in small.items() if ".layers." not in name}
    hidden, random = tensors["model.norm.weight"].size, np.random.default_rng(0)
    shapes = {
        "gate.weight": (hidden,),
        "experts.gate_up_proj": (2 * width, hidden),
        "experts.down_proj": (hidden, width),
    }
    for n in range(layers):
        tensors |= {name.replace(".0.", f".{n}."): tensor for name, tensor in small.items() if ".layers.0." in name}
        for name, shape in shapes.items():
            weights = random.normal(0, 0.05, (experts, *shape))
            tensors[f"model.layers.{n}.mlp.{name}"] = weights.astype(ml_dtypes.bfloat16)
    config = {"num_hidden_layers": layers, "num_local_experts": experts, "moe_intermediate_size": width}
    return altered(folder, "qwen3_moe_fused", {"model.safetensors": save(tensors)}, **config)


@pytest.mark.slow
def test_a_map_of_6144_experts_works_by_keyboard_and_on_a_phone(daemons, visit, tmp_path):
    daemon = daemons.start()
    daemon.deploy(many_experts(tmp_path / "many"), "degraded", backend="experts", expert_copies=2)
    tab = visit(daemon, viewport={"width": 360, "height": 740}, device_scale_factor=2)
    expect(tab("#map-readout")).to_have_text("48 layers × 128 experts, drawn once for each copy")
    assert tab.fits() and tab("#message").is_disabled()
    body = {"hidden_states": [[1.0] * 64] * 3, "topk_ids": [[126]] * 3, "topk_weights": [[1.0]] * 3}
    daemon.call("POST", "/api/v1/models/many/layers/47/forward", body)
    for key in ("PageDown", "End", "ArrowRight", "ArrowLeft"):
        tab("#map").press(key)
    expect(tab("#map-readout")).to_have_text("Layer 47, expert 126 · solo/cpu loaded · 3 tokens (128× even)")
    expect(tab("#map-cursor i")).to_have_count(2)
    all_cells = tab.pixels("series-0")
    tab("#map-modes button", "Traffic").press("Enter")
    expect(tab("#map-modes [aria-pressed=true]")).to_be_focused()
    assert tab.pixels("heat") == pytest.approx(all_cells / 6144, rel=0.3)
    tab.page.emulate_media(color_scheme="dark")
    wait_for(lambda: tab.pixels("heat"))


@pytest.mark.slow
def test_a_thousand_workers_are_paged_with_the_lost_ones_first(guarded, visit):
    overview = guarded.call("GET", "/api/v1/overview")
    (real,) = overview["workers"]
    gpu = real["devices"][0] | {"product": "H100", "used_bytes": 20 * 10**9, "budget_bytes": 80 * 10**9}
    gpus = [gpu | {"name": f"cuda:{n}"} for n in range(8)]
    gpus[3] |= {"state": "failed", "state_message": "it is missing"}
    overview["workers"] = [real | {"id": n, "name": f"w{n}", "labels": {}, "devices": gpus} for n in range(1000)]
    overview["workers"][777] |= {"name": MARKUP, "state": "not_ready", "state_message": MARKUP}
    tab = visit(guarded)
    tab.page.route("**/overview", lambda route: route.fulfill(json=overview))
    names = tab.sign_in()("#workers .name")
    expect(names).to_have_text([MARKUP, *(f"w{n}" for n in range(9))])
    expect(tab("#workers .state .note")).to_have_text(MARKUP)
    expect(tab(".devices").first).to_contain_text("– / 560.0 GB")
    expect(tab(".devices").last).to_have_text("7 × H100" + "140.0 / 560.0 GB" + "cuda:3 failed: it is missing")
    expect(tab("#summary dd").first).to_have_text("999 / 1,000")
    tab("#workers button", "Next").click()
    expect(tab("#workers .pager span")).to_have_text("11–20 of 1,000")
    tab("#worker-filter").fill("W12 ready")
    expect(tab("#workers .pager span")).to_have_text("1–10 of 11")
    tab("#workers button", "Next").press("Enter")
    expect(tab("#workers .pager span")).to_have_text("11–11 of 11")
    expect(tab("#workers button", "Next")).to_be_focused()
    tab("#workers summary", "Each device").press("Enter")
    expect(tab("#workers .more .note").last).to_have_text("cuda:7: 20.0 / 80.0 GB", use_inner_text=True)
    tab(".fleet [data-name=w500]").click()
    expect(names).to_have_count(1)


@pytest.mark.slow
def test_benchmarks_are_charted_with_their_stored_results(guarded, visit):
    def charted():
        return (
            tab("#charts canvas")
            .nth(1)
            .evaluate(
                "canvas => globalThis.Chart?.getChart(canvas)?.data.datasets.map(({ label, data }) => [label, data])"
            )
        )

    tab = visit(guarded).sign_in()
    expect(tab("#benchmarks")).to_contain_text("No benchmark yet")
    assert not any("chart.umd" in url for url in tab.requests)
    stored = []
    for name, tokens in (("short", 4), ("long", 32)):
        load = {"input_tokens": tokens, "output_tokens": tokens, "total_requests": 4}
        guarded.call("POST", "/api/v1/benchmarks", {"name": name, "model": MODEL, "description": MARKUP, **load})
        result = guarded.wait_state("benchmarks", name, "completed")
        stored.append([name, [result[f"time_to_first_token_{part}"] for part in ("mean", "p50", "p95", "p99")]])
    wait_for(lambda: charted() == stored, explain=charted)
    expect(tab("#benchmark-list tbody th").first).to_contain_text(MARKUP)
    tab("#benchmarks").get_by_role("checkbox", name="short").uncheck()
    wait_for(lambda: charted() == stored[1:], explain=charted)
    for order in (["long", "short"], ["short", "long"]):
        tab("#benchmarks thead button", "Name").click()
        expect(tab("#benchmarks label")).to_have_text(order)
    tab.page.set_viewport_size({"width": 360, "height": 740})
    wait_for(tab.fits)
