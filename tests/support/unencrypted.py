"""`gpud` with TLS between daemons taken out, to show what a recording would find without it."""

from gpud.cli import main
from gpud.dialer import Dialer
from gpud.http import Client, ControllerClient


def take_out_tls():
    Dialer._pin = lambda *_: None
    ControllerClient.send = Client.send


if __name__ == "__main__":
    take_out_tls()
    main()
