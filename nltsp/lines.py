"""Read and append JSON Lines in UTF-8. A file that is read may be gzipped.

Bundles carry this module, so it keeps to the standard library of Python 3.10.
"""

import gzip
import os
import zlib
from collections.abc import Iterator
from io import BufferedReader
from typing import Any, BinaryIO

from nltsp.codec import parse_json
from nltsp.errors import InputError, byte_size

MAX_LINE_BYTES = 1 << 20
_GZIP = b"\x1f\x8b"
_RECORD_START = b'{"format":'


class Line:
    """One line of a file. It stays in bytes, so that a damaged line spoils no other."""

    def __init__(self, number: int, content: bytes, fault: str = "") -> None:
        self.number, self.content, self._fault = number, content, fault

    def value(self) -> Any:
        """The line's JSON value. Raises `ValueError` with the reason if it has none."""
        if self._fault:
            raise ValueError(self._fault)
        try:
            return parse_json(self.content.decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise ValueError("it is not valid UTF-8. Save the file as UTF-8") from None

    def mentions(self, word: bytes) -> bool:
        return word in self.content

    def parted(self) -> list["Line"]:
        """The line split into records, because `cat` joins two if a file has no last newline."""
        if self.content.find(_RECORD_START, 1) < 0:
            return [self]
        try:
            self.value()
        except ValueError:
            first, *rest = self.content.split(_RECORD_START)
            parts = [first, *(_RECORD_START + each for each in rest)]
            # A record ends at its last brace. What follows that belongs to the next file.
            return [Line(self.number, p[: p.rfind(b"}") + 1] or p) for p in parts if _text(p)]
        return [self]


def lines_of(file: BufferedReader, limit: int = MAX_LINE_BYTES) -> Iterator[Line]:
    """The lines that are not blank. A line past the limit is never in memory whole."""
    stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
    number = 0
    try:
        while line := stream.readline(limit + 1):
            first = number = number + 1
            if (start := _text(line)) == "{":
                rest = _indented(stream, limit)
                line, number = b"".join([line, *rest]), number + len(rest)
            if len(line) > limit:
                yield Line(first, b"", f"it is longer than {byte_size(limit)}")
                while line and not line.endswith(b"\n"):
                    line = stream.readline(limit)
            elif start:
                yield from Line(first, line.strip()).parted()
    except (EOFError, zlib.error, gzip.BadGzipFile):
        yield Line(number + 1, b"", "the compressed file is damaged or cut short from here on")


def _text(line: bytes) -> str:
    return line.decode("utf-8-sig", errors="replace").rstrip()


def _indented(stream: BufferedReader | gzip.GzipFile, limit: int) -> list[bytes]:
    """The rest of an object that jq or an editor has spread over lines, up to about the limit."""
    lines, size = list[bytes](), 0
    while size <= limit and stream.peek(1)[:1] in (b" ", b"\t", b"}"):
        lines.append(stream.readline(limit))
        size += len(lines[-1])
    return lines


def append_lines(file: BinaryIO, lines: bytes) -> None:
    """Append the lines, starting on a fresh line even if the file's last one is torn."""
    if os.pread(file.fileno(), 2, 0) == _GZIP:
        raise InputError(
            f"{file.name} is compressed, so no record can be added to it. Unpack it, and run again."
        )
    size = file.seek(0, os.SEEK_END)
    torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
    file.write(b"\n" + lines if torn else lines)
