import contextlib
import random
import socket
import threading
from types import SimpleNamespace

import pytest
from waitress.adjustments import Adjustments
from waitress.channel import ClientDisconnected

from gpud.api.http.reply_buffers import DirectChannel


@pytest.fixture
def ends():
    ours, theirs = socket.socketpair()
    server = SimpleNamespace(active_channels={}, woken=threading.Event())
    server.pull_trigger = server.woken.set
    with ours, theirs:
        yield DirectChannel(server, ours, None, Adjustments(), map={}), theirs


def test_what_the_socket_takes_is_not_buffered_and_wakes_nobody(ends):
    channel, reader = ends
    assert channel.write_soon(b"token") == 5
    assert (reader.recv(99), channel.current_outbuf_count, channel.server.woken.is_set()) == (b"token", 0, False)


def test_a_reader_that_falls_behind_and_catches_up_gets_every_byte_in_order(ends):
    (channel, reader), rng = ends, random.Random(0)
    written, read, buffered = bytearray(), bytearray(), set()
    for _ in range(60):
        written += (chunk := rng.randbytes(rng.choice((1, 5000, 400_000))))
        assert channel.write_soon(chunk) == len(chunk)
        buffered.add(bool(channel.total_outbufs_len))
        goal = rng.choice((len(read), len(read) + 1, len(written)))
        while len(read) < goal:
            read += reader.recv(2**20)
            if len(read) < goal:
                channel.handle_write()
    while len(read) < len(written):
        channel.handle_write()
        read += reader.recv(2**20)
    assert (read == written, buffered) == (True, {False, True})


def test_a_reader_that_has_left_ends_the_reply(ends):
    channel, reader = ends
    reader.close()
    channel.write_soon(b"token")
    assert channel.server.woken.is_set()
    channel.handle_write()
    with pytest.raises(ClientDisconnected):
        channel.write_soon(b"token")


def test_a_reply_that_is_not_read_waits_in_its_thread_and_not_in_a_buffer(ends):
    (channel, reader), read = ends, 0
    channel.adj.outbuf_high_watermark = 2**16
    writer = threading.Thread(target=channel.write_soon, args=[bytes(2**22)], daemon=True)
    writer.start()
    channel.server.woken.wait()
    channel.requests = ["one that is being answered"]
    reader.setblocking(False)
    while read < 2**22:
        assert channel.total_outbufs_len <= 2**17
        channel.handle_write()
        with contextlib.suppress(BlockingIOError):
            read += len(reader.recv(2**20))
    writer.join()
