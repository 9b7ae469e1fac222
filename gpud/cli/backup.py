"""gpud backup, restore"""

import io
import os
import tarfile
import time
from typing import BinaryIO

import click

from gpud.cli.connection import with_client
from gpud.config import load_settings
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


@click.command()
@click.argument("file", type=click.File("rb"))
@click.option("--data-dir", metavar="DIR", help="[default: ~/.local/state/gpud-moe]")
@click.option("--config", metavar="FILE", envvar="GPUD_CONFIG", help="The daemon's own, for its data_dir.")
def restore(file: BinaryIO, data_dir: str | None, config: str | None) -> None:
    """Put a backup into the data folder of a stopped controller. - is standard input.

    API keys that were revoked since, and workers that were deleted, stay so if the folder's database can be read.
    """
    from gpud.control.restore import restore as put_back
    from gpud.daemon.daemon import lock_folder

    folder = load_settings(config, os.environ, {"data_dir": data_dir} if data_dir else {}).folder
    try:
        if os.geteuid() == 0 and folder.exists() and (owner := folder.stat()).st_uid:
            os.setgroups([])  # become its owner, or the daemon could not read the new files
            os.setgid(owner.st_gid)
            os.setuid(owner.st_uid)
        with lock_folder(folder):
            lines = put_back(file.read(), folder)
    except OSError as error:
        raise GpudError(f"cannot restore into {folder}: {error.strerror}") from None
    click.echo("\n".join([f"Restored into {folder}.", *lines]))
