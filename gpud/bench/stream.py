"""One streamed completion, as the client sees it."""

from collections.abc import Callable
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from gpud.bench.records import RequestRecord
from gpud.errors import describe, message_in

ERROR_CHARACTERS = 200


class _Choice(Struct):
    text: str | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Event(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode


class TimedStream:
    """Fills in a request's record."""

    def __init__(self, record: RequestRecord, prompt: str | list[int], clock: Callable[[], float]) -> None:
        self.record = record
        self._prompt, self._clock = prompt, clock
        self._finished = False
        self._usage: _Usage | None = None
        self._first_event_at: float | None = None
        self._last_event_at: float | None = None

    @property
    def heard_at(self) -> float:
        """Comments that only keep the connection open do not count."""
        return self.record.ended_at or self._last_event_at or 0.0

    async def run(self, session: aiohttp.ClientSession, body: bytes) -> None:
        record, begun = self.record, False
        record.sent_at = self._clock()
        try:
            async with session.post("/v1/completions", data=body, allow_redirects=False) as reply:
                if reply.status != 200:
                    return self._fail(f"HTTP {reply.status}: {message_in(await reply.read())}")
                if reply.content_type != "text/event-stream":
                    return self._fail(f"the reply is {reply.content_type}, not a stream of events")
                begun = True
                await self._read(reply.content)
        except msgspec.DecodeError as error:
            self._fail(f"the stream holds a malformed event: {error}")
        except (aiohttp.ClientError, OSError) as error:
            if begun:
                record.error = "the stream broke off"
            else:
                self._fail(describe(error))
        finally:
            record.ended_at = record.ended_at or self._clock()

    async def _read(self, content: aiohttp.StreamReader) -> None:
        rest = b""
        async for data in content.iter_any():
            now = self._clock()
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                field, _, value = line.partition(b":")
                if field == b"data" and value.strip() == b"[DONE]":
                    self.record.ended_at = now
                    return self._conclude()
                if field == b"error":  # llama.cpp's
                    return self._fail(message_in(value))
                if field == b"data" and value.strip():
                    if (event := _decode_event(value)).error:
                        return self._fail(message_in(value))
                    self._note(event, now)
        self._conclude()

    def _note(self, event: _Event, now: float) -> None:
        record, self._usage = self.record, event.usage or self._usage
        for choice in event.choices or ():
            self._first_event_at, self._last_event_at = self._first_event_at or now, now
            self._finished |= bool(choice.finish_reason)
            if choice.text or choice.token_ids:
                record.first_token_at, record.last_token_at = record.first_token_at or now, now

    def _conclude(self) -> None:
        record, usage = self.record, self._usage
        if not (self._finished or (usage and usage.completion_tokens == record.max_tokens)):
            record.error = "the stream ended before the answer did"
        elif usage is None:
            self._fail("the stream has no `usage`, so its tokens cannot be counted")
        elif not (usage.completion_tokens and self._first_event_at):
            self._fail("the answer has no tokens")
        else:
            if record.first_token_at is None:  # none of its tokens has any text
                record.first_token_at, record.last_token_at = self._first_event_at, self._last_event_at
            record.status, record.input_tokens = "successful", usage.prompt_tokens
            record.output_tokens = usage.completion_tokens
            record.cached_tokens = (usage.prompt_tokens_details or _Details()).cached_tokens or 0

    def _fail(self, message: str) -> None:
        """The message reaches events and logs, so it is cut where it starts to quote the prompt."""
        if isinstance(self._prompt, str):
            message = message.partition(self._prompt.strip().partition("\n")[0][:24])[0]
        self.record.status, self.record.error = "errored", " ".join(message.split())[:ERROR_CHARACTERS]
