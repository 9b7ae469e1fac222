"""gpud bench"""

import csv
import io
import json
import os
import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from gpud.bench.profiles import PROFILES
from gpud.bench.records import ACTIVE, RESULTS, Benchmark
from gpud.cli.bench_tables import print_benchmark, print_comparison, print_list
from gpud.cli.connection import list_all, with_client
from gpud.cli.output import json_option, print_json, progress_bar
from gpud.errors import GpudError, Invalid
from gpud.files import user_path
from gpud.http import Client, Unreachable, path_of

OUTAGE_SECONDS = 60.0
"""A run on another worker goes on while its controller restarts, so the wait for it does too."""


@click.group()
def bench() -> None:
    """Run benchmarks, and read their results."""


@bench.command()
@click.argument("model", required=False)
@click.option("--model", "model_option", hidden=True)
@click.option("--name", help="[default: the model's name and the time]")
@click.option("--description")
@click.option("--profile", help=f"{', '.join(PROFILES)}. It fills in what is left out.  [default: custom]")
@click.option("--dataset", type=click.Choice(["random", "sharegpt"]), help="[default: random]")
@click.option("--dataset-path", help="A ShareGPT file in the controller's datasets folder.")
@click.option("--input-tokens", type=int, help="Of each prompt; with sharegpt, the most.  [default: 128]")
@click.option("--output-tokens", type=int, help="Of each answer.  [default: 128, or as in the dataset]")
@click.option("--request-rate", type=float, help="Requests a second.  [default: 10]")
@click.option("--arrival", type=click.Choice(["even", "poisson"]), help="[default: even]")
@click.option("--max-concurrency", type=int, help="Of open requests.  [default: no limit]")
@click.option("--total-requests", type=int, help="[default: 100]")
@click.option("--seed", type=int, help="[default: 0]")
@click.option(
    "--timeout-seconds", type=float, help="Of silence from the model.  [default: 60, and more for long prompts]"
)
@click.option("--instance", help="[default: one that runs]")
@click.option("--worker", help="Use the instance on this worker.")
@click.option("--no-wait", is_flag=True, help="Return once it is created.")
@json_option
@with_client
def run(client: Client, model_option: str | None, no_wait: bool, as_json: bool, **fields: Any) -> None:
    """Benchmark MODEL, or the only one served, and print the results. Ctrl-C stops the benchmark."""
    fields["model"] = fields["model"] or model_option or _only_model(client)
    fields["name"] = fields["name"] or f"{fields['model'][:100]}-{datetime.now():%Y%m%d-%H%M%S}-{os.urandom(2).hex()}"
    benchmark = client.call("POST", "/api/v1/benchmarks", fields)
    if not no_wait:
        try:
            benchmark = _wait(client, benchmark["name"])
        except KeyboardInterrupt:
            benchmark = client.call("POST", path_of("benchmarks", benchmark["name"], "stop"))
    if as_json:
        print_json(benchmark)
    elif benchmark["state"] in ("completed", *ACTIVE):
        print_benchmark(benchmark)
    if benchmark["state"] in ("stopped", "error"):
        raise GpudError(f"benchmark {benchmark['name']} has no results: {benchmark['state_message']}")


def _only_model(client: Client) -> str:
    names: list[str] = [model["id"] for model in client.call("GET", "/v1/models")["data"]]
    if len(names) != 1:
        raise Invalid(f"name the model; these are served: {', '.join(names) or 'none'}")
    return names[0]


def _wait(client: Client, name: str) -> dict[str, Any]:
    heard_at = time.monotonic()
    with progress_bar() as bar:
        task = bar.add_task(name, total=1)
        while True:
            try:
                benchmark = _fetch(client, name)
            except Unreachable:
                if time.monotonic() - heard_at > OUTAGE_SECONDS:
                    raise
            else:
                if benchmark["state"] not in ACTIVE:
                    return benchmark
                heard_at, words = time.monotonic(), benchmark["state_message"] or benchmark["state"]
                bar.update(task, completed=benchmark["progress"], description=f"{name}: {words}")
            time.sleep(0.5)


def _fetch(client: Client, name: str) -> dict[str, Any]:
    benchmark: dict[str, Any] = client.call("GET", path_of("benchmarks", name))
    return benchmark


@bench.command("list")
@click.option("--model")
@click.option("--state")
@click.option("--dataset")
@click.option("--profile")
@click.option("--search", help="A part of the name.")
@click.option("--sort-by", metavar="FIELD,-FIELD", help="A leading - reverses one.  [default: id]")
@json_option
@with_client
def list_(client: Client, as_json: bool, **query: Any) -> None:
    """List benchmarks."""
    (print_json if as_json else print_list)(list_all(client, "benchmarks", **query))


@bench.command()
@click.argument("name")
@json_option
@with_client
def show(client: Client, name: str, as_json: bool) -> None:
    """Print a benchmark's load, hardware and results."""
    (print_json if as_json else print_benchmark)(_fetch(client, name))


@bench.command()
@click.argument("name")
@with_client
def stop(client: Client, name: str) -> None:
    """Stop a benchmark. It keeps no results."""
    client.call("POST", path_of("benchmarks", name, "stop"))
    click.echo(f"Stopped {name}.")


@bench.command()
@click.argument("name")
@with_client
def delete(client: Client, name: str) -> None:
    """Delete a benchmark and its results."""
    client.call("DELETE", path_of("benchmarks", name))
    click.echo(f"Deleted {name}.")


@bench.command()
@click.argument("names", nargs=-1, required=True)
@json_option
@with_client
def compare(client: Client, names: tuple[str, ...], as_json: bool) -> None:
    """Print benchmarks side by side, with each change from the first."""
    benchmarks = [_fetch(client, name) for name in names]
    if wrong := next((benchmark for benchmark in benchmarks if benchmark["state"] != "completed"), None):
        raise Invalid(f"benchmark {wrong['name']} has no results to compare: its state is {wrong['state']}")
    if as_json:
        print_json([{key: benchmark[key] for key in ("name", *RESULTS)} for benchmark in benchmarks])
    else:
        print_comparison(benchmarks)


@bench.command()
@click.argument("names", nargs=-1)
@click.option("--format", "form", type=click.Choice(["json", "csv"]), help="[default: by the file's name, else json]")
@click.option("--output", "-o", type=click.Path(dir_okay=False, path_type=Path), help="[default: standard output]")
@with_client
def export(client: Client, names: tuple[str, ...], form: str | None, output: Path | None) -> None:
    """Write the named benchmarks, or all. JSON has everything, and CSV a row for each."""
    if form == "csv" or (not form and output and output.suffix.lower() == ".csv"):
        text = _as_csv([_fetch(client, name) for name in names] or list_all(client, "benchmarks"))
        text = "\ufeff" * bool(output) + text  # without this mark, Excel opens a file in the system's code page
    else:
        names = names or tuple(benchmark["name"] for benchmark in list_all(client, "benchmarks"))
        text = json.dumps([_fetch(client, name) for name in names], indent=2, ensure_ascii=False) + "\n"
    if output is None:
        click.echo(text.encode(), nl=False)
        return
    try:
        user_path(str(output)).write_bytes(text.encode())
    except OSError as error:
        raise GpudError(f"cannot write {output}: {error.strerror}") from None


def _as_csv(benchmarks: Sequence[dict[str, Any]]) -> str:
    columns, text = [name for name in Benchmark.__struct_fields__ if name != "snapshot"], io.StringIO()
    # Quotes keep a text in one cell also where a spreadsheet splits at semicolons.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([columns, *([_as_text(benchmark[name]) for name in columns] for benchmark in benchmarks)])
    return text.getvalue()


def _as_text(cell: object) -> object:
    """A leading apostrophe stops a spreadsheet from running a text as a formula."""
    risky = isinstance(cell, str) and (cell.startswith(("\t", "\r", "\n")) or cell.lstrip().startswith(tuple("=+-@")))
    return f"'{cell}" if risky else cell
