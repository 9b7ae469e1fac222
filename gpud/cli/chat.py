"""gpud chat"""

import json
import sys
from collections.abc import Iterator
from typing import Any

import click
import requests

from gpud.cli.connection import with_client
from gpud.errors import GpudError, Invalid, message_in
from gpud.http import Client


@click.command()
@click.argument("words", nargs=-1, metavar="[MODEL] [MESSAGE]...")
@click.option("--model", help="[default: the first argument if that names a model, else the only model]")
@click.option("--system", help="A system message.")
@click.option("--temperature", type=float)
@click.option("--max-tokens", type=int)
@with_client
def chat(client: Client, words: tuple[str, ...], model: str | None, system: str | None, **sampling: Any) -> None:
    """Send a message to a model. Without one, read it from a pipe, or hold a conversation."""
    if not model and words and words[0] in (served["id"] for served in client.call("GET", "/v1/models")["data"]):
        model, words = words[0], words[1:]
    messages = [{"role": "system", "content": system}] if system else []
    for question in _questions(" ".join(words)):
        messages.append({"role": "user", "content": question})
        answer, thinking = "", False
        for delta in _stream(client, {"model": model, "messages": messages, "stream": True, **sampling}):
            # Reasoning goes to standard error, so that a pipe gets the answer alone.
            if reasoning := delta.get("reasoning_content") or delta.get("reasoning"):
                click.secho(reasoning, dim=True, nl=False, err=True)
                thinking = True
            if text := delta.get("content"):
                if thinking:
                    click.echo("\n", err=True)
                click.echo(text, nl=False)
                answer, thinking = answer + text, False
        click.echo()
        messages.append({"role": "assistant", "content": answer})


def _questions(given: str) -> Iterator[str]:
    if given or not sys.stdin.isatty():
        if not (question := given or sys.stdin.read().strip()):
            raise Invalid("there is no message to send")
        yield question
        return
    import readline  # noqa: F401  (gives input() line editing)

    while True:
        try:
            if question := input("> ").strip():
                yield question
        except EOFError:
            return


def _stream(client: Client, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    with client.send("POST", "/v1/chat/completions", json=body, stream=True, timeout=(3, None)) as response:
        try:
            for line in response.iter_lines(chunk_size=None):
                field, _, value = map(bytes.strip, line.partition(b":"))
                if field not in (b"data", b"error") or not value:  # outside engines also send comments and names
                    continue
                if value == b"[DONE]":
                    return
                if field == b"error" or (event := json.loads(value)).get("error"):
                    raise GpudError(message_in(value))
                yield from (choice.get("delta") or {} for choice in event.get("choices") or ())
        except requests.RequestException:
            pass
    raise GpudError("the daemon stopped in the middle of its answer")
