"""gpud logs"""

import click


@click.command()
def logs() -> None:
    """Print what an outside engine has written."""
