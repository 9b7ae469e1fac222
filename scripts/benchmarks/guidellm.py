"""gpud's benchmark beside GuideLLM 0.8, by turns, with the same load on the real Granite model."""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

from gpud.worker.hardware.hardware import usable_cores
from tests.support.daemons import DEVICE, GRANITE, Daemon, Daemons

MODEL = "granite"
LATENCIES = {
    "request_latency": "request_latency",
    "time_to_first_token": "time_to_first_token_ms",
    "time_per_output_token": "time_per_output_token_ms",
    "inter_token_latency": "inter_token_latency_ms",
}
MEANS = LATENCIES | {
    "requests_per_second": "requests_per_second",
    "tokens_per_second": "tokens_per_second",
    "input_tokens_per_second": "prompt_tokens_per_second",
    "output_tokens_per_second": "output_tokens_per_second",
    "request_concurrency": "request_concurrency",
}
"""Our names -> GuideLLM's."""


def ours(daemon: Daemon, options: argparse.Namespace, seed: int) -> dict[str, float]:
    load = {key: getattr(options, key) for key in ("input_tokens", "output_tokens", "request_rate", "total_requests")}
    finished = daemon.cli(
        "bench", "run", "--json", "--seed", seed, *(f"--{k}={v}".replace("_", "-") for k, v in load.items())
    )
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


def theirs(daemon: Daemon, options: argparse.Namespace, seed: int, tokenizer: str) -> dict[str, float]:
    report = daemon.folder / f"guidellm-{seed}.json"
    body = {"temperature": 0, "cache_salt": f"guidellm-{seed}"}
    parts = {
        "backend": {"kind": "openai_http", "target": daemon.url, "model": MODEL, "request_format": "/v1/completions"}
        | {"validate_backend": False, "extras": {"body": body}},
        "profile": {"kind": "constant", "rate": options.request_rate},
        "constraint": {"kind": "max_requests", "count": options.total_requests},
        "tokenizer": {"kind": "huggingface_auto", "model": tokenizer},
        "data": {
            "kind": "synthetic_text",
            "prompt_tokens": options.input_tokens,
            "output_tokens": options.output_tokens,
        },
        "seed": {"kind": "static", "value": seed},
        "output": {"kind": "json", "path": str(report)},
    }
    flags = [word for name, part in parts.items() for word in (f"--{name}", json.dumps(part))]
    subprocess.run([options.guidellm, "run", "--disable-console", *flags], check=True)
    metrics = json.loads(report.read_text())["benchmarks"][0]["metrics"]
    figures = {f"{name}_mean": metrics[other]["successful"]["mean"] for name, other in MEANS.items()}
    for name, other in LATENCIES.items():
        figures |= {f"{name}_{kind}": metrics[other]["successful"]["percentiles"][kind] for kind in ("p50", "p95")}
    return figures | {"request_successful": metrics["request_totals"]["successful"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--guidellm", default="guidellm", help="its executable, best from an environment of its own")
    parser.add_argument("--source", default=GRANITE)
    parser.add_argument("--input-tokens", type=int, default=64)
    parser.add_argument("--output-tokens", type=int, default=32)
    parser.add_argument("--request-rate", type=float, default=0.2, help="keep it below what the machine can serve")
    parser.add_argument("--total-requests", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Daemons(Path(folder)) as daemons:
        # A core is left free, so that neither client's own work slows the model.
        daemon = daemons.start(devices=DEVICE, cpu_threads=max(usable_cores() - 1, 1))
        daemon.deploy(options.source, name=MODEL, max_context=4096, speculation="off")
        warm = ours(daemon, argparse.Namespace(**vars(options) | {"total_requests": 2}), 0)
        tokenizer = warm["snapshot"]["instances"][0]["resolved_path"]
        rounds = [
            (ours(daemon, options, n), theirs(daemon, options, n, tokenizer)) for n in range(1, options.rounds + 1)
        ]
    print(f"{f'median of {options.rounds} rounds':32}{'gpud':>10}{'GuideLLM':>10}")
    for name in sorted(rounds[0][1]):
        own, other = (statistics.median(pair[side][name] for pair in rounds) for side in (0, 1))
        print(f"{name:32}{own:10.3f}{other:10.3f} {own / other - 1:+7.1%}")


if __name__ == "__main__":
    main()
