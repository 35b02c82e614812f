"""Layout for the commands that read dumps."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from html import escape
from typing import Any, TextIO

_WIDEST_PADDING = 200  # One very long cell must not lengthen every row.


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [min(max(map(len, column)), _WIDEST_PADDING) for column in zip(*rows, strict=True)]
    lines = ("  ".join(cell.ljust(w) for cell, w in zip(row, widths, strict=True)) for row in rows)
    return "\n".join(f"  {printable(line.rstrip())}" for line in lines)


def html_table(rows: Sequence[Sequence[str]], headings: Sequence[str] = ()) -> str:
    head = "".join(f"<th>{heading}" for heading in headings)
    body = "".join("<tr>" + "".join(f"<td>{escape(cell)}" for cell in row) for row in rows)
    return f"<table><tr>{head}{body}</table>"


def printable(text: str) -> str:
    """Replaces control characters, since a dump may come from anyone."""
    if text.isprintable():
        return text
    return text.translate({ord(char): "?" for char in set(text) if not char.isprintable()})


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


@contextlib.contextmanager
def printable_output() -> Iterator[None]:
    """Covers whatever prints a dump's text: reports, graphs, tracebacks and warnings."""
    out: Any = _PrintableStream(sys.stdout)
    errors: Any = _PrintableStream(sys.stderr)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
        yield


class _PrintableStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        code = self._stream.encoding or "utf-8"
        return self._stream.write(printable_lines(text).encode(code, "replace").decode(code))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def size_text(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.4g} GiB"
