"""Downloads a file that is too large for plain HTTP. The hub's library then uses Xet, which nothing can interrupt.

So it runs in a process of its own, and in a folder of its own, neither of which outlasts the download or the daemon.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from gpud.checkpoint.inventory import CheckpointUnavailable


def download(repository_id: str, commit: str, name: str, scratch: Path, target: Path, stop: threading.Event) -> None:
    with tempfile.TemporaryFile() as errors:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "gpud.checkpoint.xet", repository_id, commit, name, scratch],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
            stdin=subprocess.PIPE,
            stderr=errors,
            start_new_session=True,
        )
        try:
            with child:  # which closes its input, and so ends it
                while child.poll() is None and not stop.is_set():
                    stop.wait(0.2)
            if child.returncode:
                errors.seek(0)
                cause = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise CheckpointUnavailable(f"downloading {name} of {repository_id} failed: {cause or 'it was ended'}")
            (scratch / name).replace(target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def bytes_written(scratch: Path) -> int:
    """Xet may fill a file in any order."""
    total = 0
    for file in scratch.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            total += file.stat().st_blocks * 512 if file.is_file() else 0
    return total


def _main(repository_id: str, commit: str, name: str, scratch: str) -> None:
    def end_with_the_input() -> None:
        os.read(0, 1)
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(1)

    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to the daemon too, whose end closes the input
    threading.Thread(target=end_with_the_input, daemon=True).start()
    from huggingface_hub import hf_hub_download

    hf_hub_download(repository_id, name, revision=commit, local_dir=scratch)


if __name__ == "__main__":
    _main(*sys.argv[1:])
