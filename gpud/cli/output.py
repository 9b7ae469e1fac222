"""Tables and progress bars. Names and messages are shown as they are, never as markup."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click

from gpud.sizes import format_size

if TYPE_CHECKING:  # rich is slow to import, and most commands do without it
    from rich.progress import Progress

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, ensure_ascii=False))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column.upper(), overflow="fold")
    for row in rows:
        table.add_row(*(Text("-" if cell is None else str(cell)) for cell in row))
    console = Console()
    lines = Console(width=10_000) if not console.is_terminal else console  # a pipe gets each row on one line
    lines.print(table)


def print_moves(reply: dict[str, Any]) -> None:
    if not reply["moves"]:
        click.echo("Nothing has to move.")
        return
    columns = ("model", "from", "to", "experts", "instances")
    print_table([*columns, "size"], ([*map(move.get, columns), format_size(move["bytes"])] for move in reply["moves"]))


def progress_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = (BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False))
    return Progress(*columns, console=Console(stderr=True), transient=True)
