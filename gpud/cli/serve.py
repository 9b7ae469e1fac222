"""gpud serve"""

import functools
import logging
import os
import signal
import sys
from typing import Any

import click

from gpud.config import DEFAULT_LISTEN, Settings, load_settings
from gpud.daemon import logs
from gpud.errors import GpudError


@click.command()
@click.option("--model", metavar="SOURCE", help="Deploy this folder or Hugging Face id, unless it is deployed already.")
@click.option(
    "--listen", metavar="HOST:PORT", help=f"Any address but loopback turns tokens on.  [default: {DEFAULT_LISTEN}]"
)
@click.option("--data-dir", metavar="DIR", help="[default: ~/.local/state/gpud-moe]")
@click.option("--config", metavar="FILE", envvar="GPUD_CONFIG", help="A TOML file like conf/gpud.toml.")
@click.option("--name", help="The worker's name.  [default: the host's]")
@click.option(
    "--device", "devices", metavar="NAME[=SIZE]", multiple=True, help="Such as cuda:0 or cpu=4GiB.  [default: all]"
)
@click.option("--no-worker", is_flag=True, help="Run the controller alone.")
@click.option("--etcd", metavar="URL[,URL]", help="Be one of several controllers, which share this etcd.")
@click.option("--join", metavar="URL[,URL]", help="Run a worker alone, for the controllers at these addresses.")
@click.option("--token-file", metavar="FILE", help="The controller's join.token, or with --etcd its admin.token.")
@click.option("--advertise", metavar="HOST", help="Where other machines reach this one.")
@click.option("--coordinator", metavar="URL", help="A request router to tell about the only model's instances.")
def serve(config: str | None, no_worker: bool, **flags: Any) -> None:
    """Run the daemon: a controller and a worker."""
    given = {name: value for name, value in flags.items() if value} | ({"worker": False} if no_worker else {})
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    read_settings = functools.partial(load_settings, config, dict(os.environ), given)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # gpud has kernels of its own
    logs.configure(Settings())  # a bad setting is a line of the log too, so that the journal knows it as an error

    status = 0
    try:
        logs.configure(settings := read_settings())
        from gpud.daemon import service

        service.serve(settings, read_settings)
    except GpudError as error:
        logging.getLogger("gpud").error("%s", error)
        status = 1
    # All that matters is on disk. A download, a compiler or a stuck read must not hold up the exit.
    sys.stderr.flush()
    os._exit(status)
