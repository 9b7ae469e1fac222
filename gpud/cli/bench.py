"""gpud bench"""

import click


@click.group()
def bench() -> None:
    """Run benchmarks, and read their results."""
