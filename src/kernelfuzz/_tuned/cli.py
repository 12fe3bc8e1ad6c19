"""`kernelfuzz tuned`. Like the other commands, these import their work late."""

import click


@click.group()
def tuned() -> None:
    """Work with tables of tuned GEMM configurations."""
