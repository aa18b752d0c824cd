"""Text and tables in which whatever came from a model stays text."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    rows = list(rows)
    drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(header):
        numeric = bool(rows) and any(isinstance(row[index], int | float) for row in rows)
        drawn.add_column(plain(title), justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        drawn.add_row(*(plain(_cell(each)) for each in row))
    return drawn


def show(*things: RenderableType, stderr: bool = False) -> None:
    """Print. Into a pipe, nothing is wrapped or coloured."""
    console = Console(stderr=stderr, highlight=False)
    if not console.is_terminal:
        console.width = 10_000
    for thing in things:
        console.print(thing)


def _cell(content: object) -> str:
    if isinstance(content, int | float):
        return f"{content:,}" if isinstance(content, int) else f"{content:,.2f}"
    return "" if content is None else str(content)
