"""What commands print. Users' text passes through `printable` and is never read as markup."""

import contextlib
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Annotated, Any, TypeAlias

import typer
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

JsonFlag: TypeAlias = Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")]

console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: object) -> str:
    """`text` with line breaks and terminal controls spelled out as escapes."""
    if (line := str(text)).isprintable():
        return line
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def shortened(name: str, width: int = 48) -> str:
    """For a table: converters join the names of fused layers into hundreds of characters."""
    return name if len(name) <= width else f"{name[: width - 3]}..."


def print_line(text: object = "", style: str | None = None) -> None:
    """Print one line on stdout, in a rich style such as "bold" or "red"."""
    if style:
        console.print(Text(printable(text), style))
    else:
        print(printable(text))


def print_error(message: str) -> None:
    """Print one line on stderr."""
    print("mldev:", printable(" ".join(message.splitlines())), file=sys.stderr)


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], *, title: str | None = None
) -> None:
    """Print rows under their headings. A heading that starts with ">" is aligned right."""
    # rich's Table takes a millisecond a row, which would double `mldev info` on a deep model.
    headings = [heading.removeprefix(">") for heading in columns]
    cells = [[printable(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(cell_len, column)) for column in zip_longest(*cells, fillvalue="")]
    if title is not None:
        print_line(title, "bold")
    for row in cells:
        padded = []
        for heading, width, cell in zip(columns, widths, row, strict=False):
            padding = " " * (width - cell_len(cell))
            padded.append(padding + cell if heading.startswith(">") else cell + padding)
        print_line("  ".join(padded).rstrip(), "bold" if row is cells[0] else None)


def print_json(document: object) -> None:
    """Print strict JSON on stdout: NaN and infinities become null."""
    print(json.dumps(_finite(document), indent=2, allow_nan=False))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def format_seconds(seconds: float) -> str:
    """A time in the unit that suits it, such as "1.25 ms"."""
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if abs(seconds) >= size:
            return f"{seconds / size:,.2f} {unit}"
    return f"{seconds * 1e6:.1f} us"


def format_rate(number: float) -> str:
    """Three digits at the least, such as "0.237" or "12,345"."""
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


@contextlib.contextmanager
def progress_bar(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Show a bar on stderr if that is a terminal. Yields `advance(amount)`."""
    errors = Console(stderr=True)
    if not errors.is_terminal:
        yield lambda amount: None
        return
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=errors, transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(escape(printable(description)), total=total)
        yield lambda amount: progress.advance(task, amount)
