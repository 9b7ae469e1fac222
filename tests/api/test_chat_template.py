"""A model's `chat_template` replaces its checkpoint's."""

import pytest

from tests.support.daemons import CHECKPOINTS, wait_for

PATH = "/api/v1/models/mixtral"


def test_it_is_given_changed_and_taken_back(daemon, tmp_path):
    def prompt_tokens():
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        return daemon.call("POST", "/v1/chat/completions", body)["usage"]["prompt_tokens"]

    (file := tmp_path / "own.jinja").write_text(template := "é{{ messages[0].content }}")
    assert daemon.cli("deploy", CHECKPOINTS / "mixtral", "--chat-template", file).returncode == 0
    assert daemon.call("GET", PATH)["chat_template"] == template
    assert prompt_tokens() == len("éHi".encode())
    assert daemon.request("PATCH", PATH, {"chat_template": "{{ messages"}).status_code == 400
    daemon.call("PATCH", PATH, {"chat_template": None})
    wait_for(lambda: prompt_tokens() > len("éHi".encode()))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"chat_template": "{% for m in messages %}"}, "the chat template"),
        ({"chat_template": "/srv/own.jinja"}, "not a file's name"),
        ({"chat_template": "{{ messages }}", "backend": "experts"}, "takes no chat_template"),
    ],
)
def test_a_useless_one_is_refused(daemon, fields, cause):
    reply = daemon.post("/api/v1/models", {"source": str(CHECKPOINTS / "olmoe"), **fields})
    assert reply.status_code == 400 and cause in reply.text
