"""Results on standard output. Text is never read as markup, and never cut to fit."""

from collections.abc import Iterable, Sequence
from typing import Any


def _console() -> Any:
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False, width=10_000)


def show(text: str, *, bold: bool = False) -> None:
    from advprob_jax.runtime.tables import printable

    _console().print(printable(text), style="bold" if bold else None)


def show_table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich import box
    from rich.table import Column, Table

    from advprob_jax.runtime.tables import printable

    numbers = (Column(title, justify="right") for title in titles[1:])
    table = Table(titles[0], *numbers, box=box.SIMPLE_HEAD, collapse_padding=True)
    for row in rows:
        table.add_row(*map(printable, row))
    _console().print(table)
