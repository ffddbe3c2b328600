"""Reading a user's CSV file into rows that know their line numbers."""

import csv
import io
import os
import re
import statistics
from collections.abc import Iterator

from mldev.errors import ValidationError

# How headings spell each unit of time.
UNIT_WORDS = {
    "s": "s|secs?|seconds?",
    "ms": "ms|msecs?|millis|millisec(?:ond)?s?",
    "us": "[uμ]s|[uμ]secs?|micros|microsec(?:ond)?s?",
    "ns": "ns|nsecs?|nanos|nanosec(?:ond)?s?",
}

_SAMPLE_LINES = 50
# A comma before a digit or a space may be part of a number or a sentence.
_SEPARATOR = re.compile(r"[;\t|]|,(?![\d ])")
# "#" alone heads a column of row numbers, and "#N/A" or "#REF!" is a spreadsheet's failed cell.
_COMMENT = re.compile(r"#(?!$|N/A$|[A-Z/0]+[!?]$)")


def read_text(path: str | os.PathLike[str], max_bytes: int) -> str:
    """The text of a UTF-8 file of at most `max_bytes`, with every line ending as "\\n"."""
    with open(path, "rb") as stream:
        data = stream.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise ValidationError(f"{path}: the file is above the limit of {max_bytes >> 20} MiB")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ValidationError(f"{path}: expected UTF-8 text; save it as CSV UTF-8") from error
    if "\0" in text:
        raise ValidationError(f"{path}: expected UTF-8 text, got NUL bytes; save it as CSV UTF-8")
    return text


def split_rows(text: str, source: str | os.PathLike[str]) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and stripped cells of each row but empty ones and `#` comments.

    Titles and headers are rows like any other. `source` names the file in messages.
    """
    reader = csv.reader(io.StringIO(text), delimiter=_separator(text), skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and cells != ["#"] and not _COMMENT.match(cells[0]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise ValidationError(f"{source}, line {reader.line_num}: {error}") from error


def _separator(text: str) -> str:
    # csv.Sniffer takes the decimal commas of "1;0,5" for separators, and a title defeats it.
    # The last rows are data. Each votes for its first separator, since text may hold the others.
    lines = [line.strip(" ") for line in text[-65536:].split("\n") if not line.startswith("#")]
    sample = [line for line in lines if line.strip()][-_SAMPLE_LINES:]
    firsts = (_SEPARATOR.search(re.sub(r'"[^"]*"', "x", line)) for line in sample)
    return statistics.mode([first[0] if first else "," for first in firsts] or ",")
