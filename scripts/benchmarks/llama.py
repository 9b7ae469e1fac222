"""The peers on the CPU: llama.cpp, built for this processor, its converter and quantiser, and any `llama-server`."""

import os
import socket
import subprocess
import sys
from collections.abc import Collection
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
        options = ["-DGGML_NATIVE=ON", "-DGGML_RPC=ON", "-DCMAKE_BUILD_TYPE=Release"]
        options += [f"-DLLAMA_{name}=OFF" for name in unneeded]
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


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _launch(command: list[object], cores: Collection[int], folder: Path | None = None) -> subprocess.Popen:
    pinned = ["taskset", "-c", ",".join(map(str, cores)), *map(str, command)]
    return subprocess.Popen(pinned, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd=folder)


class RpcServer:
    """A running `ggml-rpc-server`, which computes on one core for a `llama-server`."""

    def __init__(self, program: Path, core: int) -> None:
        port = _free_port()
        self.address = f"127.0.0.1:{port}"
        self._process = _launch([program, "--host", "127.0.0.1", "--port", port, "-t", 1], [core])
        wait_for(lambda: self._listens(port))

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _listens(self, port: int) -> bool:
        assert self._process.poll() is None, f"this ended at once: {' '.join(self._process.args)}"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0


class Server:
    """A running `llama-server`, with room for so many `streams` of `context` tokens each."""

    def __init__(
        self, program: Path, weights: Path, context: int, streams: int, options: list[str], cores: Collection[int] = ()
    ) -> None:
        port, cores = _free_port(), cores or os.sched_getaffinity(0)
        sizes = ["-t", len(cores), "-c", context * streams, "-np", streams, "--cache-ram", 0]
        command = [program.resolve(), "-m", weights, "--host", "127.0.0.1", "--port", port, *sizes, *options]
        self._process = _launch(command, cores, weights.parent)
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
