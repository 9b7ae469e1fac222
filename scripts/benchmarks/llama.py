"""The peers on the CPU: llama.cpp, built for this processor, its converter and quantiser, and any `llama-server`."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import requests

from gpud.checkpoint.source import Repository, cached_folder
from tests.support.daemons import GRANITE, wait_for
from tests.support.llama_source import source


def build(folder: Path, name: str) -> Path:
    """One of its programs. The first call takes some minutes, and needs cmake and a C++ compiler."""
    tree = source(folder)
    if not (program := tree / "build" / "bin" / name).exists():
        unneeded = ("CURL", "OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_UI", "BUILD_WEBUI", "USE_PREBUILT_UI")
        options = ["-DGGML_NATIVE=ON", "-DCMAKE_BUILD_TYPE=Release", *(f"-DLLAMA_{name}=OFF" for name in unneeded)]
        subprocess.run(["cmake", "-B", "build", *options], cwd=tree, check=True)
        subprocess.run(["cmake", "--build", "build", "-j2", "--target", name], cwd=tree, check=True)
    return program


def granite(folder: Path, kind: str) -> Path:
    """The real model as a GGUF file, such as bf16 or Q4_K_M. gpud must have downloaded it."""
    if not (path := folder / f"granite-{kind}.gguf").exists():
        draft = path.with_suffix(".draft")
        if kind == "bf16":
            checkpoint, converter = cached_folder(Repository(GRANITE, None)), source(folder) / "convert_hf_to_gguf.py"
            subprocess.run([sys.executable, converter, checkpoint, "--outtype", kind, "--outfile", draft], check=True)
        else:
            subprocess.run([build(folder, "llama-quantize"), granite(folder, "bf16"), draft, kind], check=True)
        draft.replace(path)
    return path


class Server:
    """A running `llama-server`, with room for so many `streams` of `context` tokens each."""

    def __init__(self, program: Path, weights: Path, context: int, streams: int, options: list[str]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        sizes = ["-t", len(os.sched_getaffinity(0)), "-c", context * streams, "-np", streams, "--cache-ram", 0]
        command = [program.resolve(), "-m", weights, "--host", "127.0.0.1", "--port", port, *sizes, *options]
        self._process = subprocess.Popen(
            list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd=weights.parent
        )
        self._url, self._session = f"http://127.0.0.1:{port}", requests.Session()
        self._session.trust_env = False
        wait_for(self._is_ready)

    def post(self, path: str, body: dict[str, object], **options: bool) -> requests.Response:
        return self._session.post(self._url + path, json=body, headers={"Connection": "close"}, **options)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _is_ready(self) -> bool:
        assert self._process.poll() is None, f"this ended at once: {' '.join(self._process.args)}"
        try:
            return self._session.get(self._url + "/health").ok
        except requests.ConnectionError:
            return False
