"""Commands on models."""

import os
from pathlib import Path
from typing import Any

import click

from gpud.cli.connection import with_client
from gpud.cli.output import json_option, print_json, print_moves, print_table, progress_bar
from gpud.cli.waiting import wait_for_model
from gpud.errors import AlreadyExists, GpudError, Invalid, NoSuchFolder
from gpud.files import read_text
from gpud.http import Client, path_of
from gpud.sizes import format_size


@click.command()
@click.argument("source")
@click.option("--name", help="[default: the source's last part]")
@click.option("--replicas", type=int, help="Instances.  [default: 1]")
@click.option("--expert-copies", type=int, help="Of each expert, on distinct workers.  [default: 1]")
@click.option("--backend", help="builtin, experts for the pool alone, or an outside engine.  [default: builtin]")
@click.option(
    "--backend-parameter", "backend_parameters", metavar="FLAG[=VALUE]", multiple=True, help="For an outside engine."
)
@click.option("--env", "variables", metavar="NAME", multiple=True, help="Give it this variable, from your environment.")
@click.option("--cluster", help="[default: default]")
@click.option("--selector", "selectors", metavar="LABEL=VALUE", multiple=True, help="Use only workers with this label.")
@click.option("--max-context", type=int, help="In tokens.  [default: what fits]")
@click.option("--kv-cache-bytes", metavar="SIZE", help="For each instance.  [default: enough for one full context]")
@click.option(
    "--chat-template",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A Jinja file that replaces the checkpoint's template.",
)
@click.option("--speculation", metavar="auto|off", help="Check drafted tokens where that is faster.  [default: auto]")
@click.option("--dry-run", is_flag=True, help="Print the memory split and the expected speed, and deploy nothing.")
@json_option
@with_client
def deploy(
    client: Client, source: str, selectors: tuple[str, ...], variables: tuple[str, ...], as_json: bool, **fields: Any
) -> None:
    """Serve a folder or GGUF file on the controller's disk, or a Hugging Face id, and wait until it is ready."""
    if wrong := [selector for selector in selectors if "=" not in selector]:
        raise Invalid(f"--selector {wrong[0]!r} is not LABEL=VALUE")
    # By name alone, since other users can read a command's arguments.
    if unset := [name.partition("=")[0] for name in variables if name not in os.environ]:
        raise Invalid(f"--env takes the name of a variable that is set: run `export {unset[0]}=...` first")
    if template := fields["chat_template"]:
        try:
            fields["chat_template"] = read_text(template)
        except Invalid as error:
            raise Invalid(f"{template}: {error}") from None
    fields["env"] = {name: os.environ[name] for name in variables}
    if os.path.exists(folder := os.path.expanduser(source)) or os.path.exists(folder.rpartition(":")[0]):
        source = os.path.abspath(folder)  # the daemon has a working folder of its own
    selector = dict(selector.split("=", 1) for selector in selectors)
    try:
        reply = client.call("POST", "/api/v1/models", {"source": source, "worker_selector": selector, **fields})
    except AlreadyExists as error:
        raise GpudError(f"{error}. `gpud scale` changes it, and --name deploys another.") from None
    except NoSuchFolder as error:
        if not os.path.isdir(source):
            raise
        advice = "It may be on another machine, or a service with a /tmp of its own."
        raise GpudError(f"{error} for the controller. {advice}") from None
    if not fields["dry_run"]:
        reply = wait_for_model(client, reply)
    if as_json:
        print_json(reply)
    elif fields["dry_run"] and reply.get("builds"):
        print_table(("build", "size", "fits"), map(_build, reply["builds"]))
    elif fields["dry_run"]:
        print_table(
            ("worker", "device", "experts", "size", "instances", "size", "context"), map(_portion, reply["devices"])
        )
        _print_expected(reply.get("expected", []))
    else:
        _print_state(reply)


def _print_state(model: dict[str, Any]) -> None:
    click.echo(f"{model['name']} is {model['state']}" + (model["state_message"] and f": {model['state_message']}"))


def _print_expected(expected: list[dict[str, Any]]) -> None:
    if not expected:
        return
    click.echo()
    print_table(("expected for", "tokens a second", "bound by"), map(_expectation, expected))
    if not all(each["measured"] for each in expected):
        click.echo("These are rough: typical speeds stood in for ones that were not measured.")


def _expectation(expected: dict[str, Any]) -> list[object]:
    rate, bound = expected["tokens_per_second"], expected["bound"]
    place = f"{'to' if bound.startswith('link') else 'on'} {expected['bound_at']}"
    figure = f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
    return [expected["workload"], figure, f"{bound} ({expected['bound_share']:.0%} of a step), most of it {place}"]


def _build(build: dict[str, Any]) -> list[object]:
    return [build["file"], format_size(build["bytes"]), "yes" if build["fits"] else f"no: {build['reason']}"]


def _portion(portion: dict[str, Any]) -> list[object]:
    experts = [portion["experts"], format_size(portion["expert_bytes"])]
    instances = [portion["instances"], format_size(portion["instance_bytes"]), portion["max_context"]]
    return [portion["worker"], portion["device"], *experts, *instances]


@click.command()
@click.argument("model")
@click.option("--replicas", type=int, help="Instances. 0 stops the model and frees its memory.")
@click.option("--expert-copies", type=int, help="Of each expert, on distinct workers.")
@with_client
def scale(client: Client, model: str, **counts: int | None) -> None:
    """Change a model's replicas or expert copies, and wait for what that adds. It serves meanwhile."""
    if all(count is None for count in counts.values()):
        raise Invalid("give --replicas, --expert-copies or both")
    changed = client.call("PATCH", path_of("models", model), counts)
    _print_state(wait_for_model(client, changed))


@click.command()
@click.argument("model")
@with_client
def remove(client: Client, model: str) -> None:
    """Stop serving a model and free its memory. Its files stay."""
    client.call("DELETE", path_of("models", model))
    click.echo(f"Removed {model}.")


@click.command()
@click.argument("source")
@json_option
def inspect(source: str, as_json: bool) -> None:
    """Describe a checkpoint, or say why it is unsupported. Needs no daemon, and downloads no weights."""
    from gpud.checkpoint.external.source import parse_external_source
    from gpud.checkpoint.families import FAMILIES
    from gpud.checkpoint.manifest import read_manifest
    from gpud.checkpoint.remote import RemoteCheckpoint, cached_manifest

    origin, choice = parse_external_source(source)
    manifest = read_manifest(origin, choice) if isinstance(origin, Path) else cached_manifest(origin, choice)
    if manifest is None:
        assert not isinstance(origin, Path)
        remote = RemoteCheckpoint(origin)
        if not choice and len(remote.builds()) > 1:
            _print_builds(source, remote.builds(), as_json)
            return
        manifest = remote.manifest(choice)
    spec = manifest.spec
    facts = {
        "family": spec.family,
        "layout": manifest.layout.name,
        "dtype": manifest.dtype,
        "parameters": manifest.parameters,
        "layers": spec.layers,
        "expert_layers": len(spec.moe_layers),
        "experts_per_layer": spec.experts,
        "experts_per_token": spec.top_k,
        "experts": spec.expert_count,
        "bytes_per_expert": spec.largest_expert,
        "expert_bytes": manifest.expert_bytes,
        "dense_bytes": manifest.dense_bytes,
        "max_context": spec.max_context,
        "backends": manifest.backends,
    }
    if head := manifest.layout.mtp_weights:
        facts["mtp_bytes"] = sum(weight.size for weight in head.values())
    if spec.refusal:
        facts["note"] = spec.refusal
    elif manifest.layout.mtp_refusal:
        facts["note"] = f"it goes without its multi-token head: {manifest.layout.mtp_refusal}"
    if as_json:
        print_json(facts)
        return
    facts["family"] = f"{spec.family} ({FAMILIES[spec.family].title})"
    facts["backends"] = ", ".join(manifest.backends)
    for key, value in facts.items():
        size = f" ({format_size(value)})" if "bytes" in key and isinstance(value, int) else ""
        click.echo(f"{key.replace('_', ' '):19}{value}{size}")


def _print_builds(source: str, sizes: dict[str, int], as_json: bool) -> None:
    if as_json:
        print_json({"builds": [{"file": file, "bytes": size} for file, size in sizes.items()]})
        return
    print_table(("build", "size"), ([file, format_size(size)] for file, size in sizes.items()))
    click.echo(f"Name one as {source}:BUILD. `gpud deploy {source} --dry-run` shows which fit the pool.")


@click.command()
@click.argument("model")
@with_client
def verify(client: Client, model: str) -> None:
    """Compare every resident copy of a model's experts with the checkpoint."""
    layers = client.call("GET", path_of("models", model))["expert_layers"]
    with progress_bar() as bar:
        verdicts = [
            client.send("POST", path_of("models", model, "layers", layer, "verify"), timeout=(3, None)).json()
            for layer in bar.track(layers or [0], description=f"verifying {model}")
        ]
    checked = sum(verdict["checked"] for verdict in verdicts)
    if faults := [fault for verdict in verdicts for fault in verdict["faults"]]:
        raise GpudError("\n".join([f"{len(faults)} faults, in {checked} copies checked:", *faults]))
    if not layers:
        click.echo(f"{model} has no experts. Its files match the recorded hashes.")
    elif checked:
        click.echo(f"All {checked} resident copies match the checkpoint.")
    else:
        raise GpudError(f"{model} has no resident copy to verify")


@click.command()
@click.argument("model")
@click.option("--dry-run", is_flag=True, help="Print the moves, and make none.")
@with_client
def rebalance(client: Client, model: str, dry_run: bool) -> None:
    """Spread a model's experts if that is faster, or even them out by traffic or bytes. It serves meanwhile."""
    print_moves(client.call("POST", path_of("models", model, "rebalance"), {"dry_run": dry_run}))
