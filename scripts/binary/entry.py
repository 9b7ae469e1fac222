"""The single executable's first code. It stands in for `gpud`, and for the Python that starts gpud's children."""

import runpy
import subprocess
import sys
from pathlib import Path

from scripts.binary import bootloader, kernel_cache


def run_child(arguments: list[str]) -> None:
    """`python [-P] -m gpud.MODULE ...`, or the same with that module's file."""
    arguments = arguments[arguments[0] == "-P" :]
    match arguments:
        case ["-m", module, *rest] if module.startswith(("gpud.", "scripts.binary.check_")) or module == "gpud":
            pass
        case [file, *rest] if Path(file).is_relative_to(bootloader.UNPACKED / "gpud"):
            module = ".".join(Path(file).relative_to(bootloader.UNPACKED).with_suffix("").parts)
        case _:
            sys.exit("This executable runs only gpud's own modules: -m gpud.MODULE")
    sys.argv[1:] = rest
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def run_command() -> None:
    import click

    from gpud.cli import main

    @main.command(add_help_option=False, context_settings={"ignore_unknown_options": True})
    @click.argument("options", nargs=-1, type=click.UNPROCESSED)
    def install(options: tuple[str, ...]) -> None:
        """Set this executable up as a systemd service."""
        script = bootloader.UNPACKED / "scripts" / "install"
        sys.exit(subprocess.call(["/bin/bash", script, "--binary", sys.executable, *options]))

    main(prog_name="gpud")


bootloader.settle_in()
kernel_cache.keep_between_runs()
if sys.argv[1:2] in (["-P"], ["-m"]):
    run_child(sys.argv[1:])
else:
    run_command()
