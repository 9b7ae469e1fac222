"""Altered copies of the small checkpoints."""

import json
import shutil

from tests.support.daemons import CHECKPOINTS


def altered(folder, checkpoint="mixtral", files=None, **config):
    """Keywords go into config.json. `files` maps a name to its new bytes, to JSON, or to None to delete it."""
    shutil.copytree(CHECKPOINTS / checkpoint, folder, copy_function=shutil.copyfile)
    changed = {"config.json": json.loads((folder / "config.json").read_text()) | config} | (files or {})
    for name, content in changed.items():
        if content is None:
            (folder / name).unlink()
        else:
            (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder
