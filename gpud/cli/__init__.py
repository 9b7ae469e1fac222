"""The commands. All but `serve`, `inspect` and `restore` speak to a daemon over HTTP."""

from typing import Any

import click

from gpud import __version__
from gpud.cli import aliases, backup, bench, chat, keys, logs, models, serve, status, usage, workers
from gpud.errors import GpudError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except GpudError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Pool the GPU and host memory of bare-metal machines to serve Mixture-of-Experts models."""


for _command in (
    serve.serve,
    models.deploy,
    models.scale,
    models.remove,
    models.inspect,
    models.verify,
    models.rebalance,
    status.status,
    chat.chat,
    workers.drain,
    workers.resume,
    keys.keys,
    aliases.aliases,
    usage.usage,
    bench.bench,
    logs.logs,
    backup.backup,
    backup.restore,
):
    main.add_command(_command)
