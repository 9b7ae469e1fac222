"""gpud backup"""

import io
import os
import tarfile
import time

import click

from gpud.cli.connection import with_client
from gpud.errors import GpudError
from gpud.files import user_path
from gpud.http import Client
from gpud.sizes import format_size
from gpud.tokens import ADMIN, write_private


@click.command()
@click.argument("file", required=False)
@with_client
def backup(client: Client, file: str | None) -> None:
    """Save the controller's database and tokens while it serves, as a tar archive.

    FILE must be new, and is by default named after the time. - is standard output.
    """
    path = user_path(file or ".")
    if os.path.isdir(path):
        path /= time.strftime("gpud-%Y%m%dT%H%M%SZ.tar", time.gmtime())
    if file != "-" and os.path.lexists(path):
        raise GpudError(f"{path} exists; name a new file")
    data = client.send("GET", "/api/v1/backup").content
    if file == "-":
        click.echo(data, nl=False)
        return
    try:
        write_private(path, data)
    except OSError as error:
        raise GpudError(f"cannot write {path}: {error.strerror}") from None
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:  # while tokens are off, a wrong one is not refused
        whole = f"{ADMIN}.token" in archive.getnames()
    tokens = "with the tokens" if whole else "without the tokens, as no admin token was given"
    click.echo(f"Saved {path} ({format_size(len(data))}), {tokens}. Keep it private.")
