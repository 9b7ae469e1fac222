"""`gpud`, with a channel that waits as a link of 1 Gbit/s and 0.2 ms each way would."""

import time
from collections.abc import Callable

from gpud.cli import main
from gpud.experts.channel.server import ChannelServer

Carry = Callable[[ChannelServer, bytes, bytes], None]


def delayed(carry: Carry) -> Carry:
    def slowly(server: ChannelServer, peer: bytes, frame: bytes) -> None:
        time.sleep(0.2e-3 + 8 * len(frame) / 1e9)
        carry(server, peer, frame)

    return slowly


if __name__ == "__main__":
    ChannelServer._receive, ChannelServer._send = delayed(ChannelServer._receive), delayed(ChannelServer._send)
    main()
