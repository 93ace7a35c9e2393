"""The lines of a text file, as people save it: with or without a byte-order mark, CRLF or gzip.

Bundles carry this module, so it keeps to the standard library of Python 3.10.
"""

import codecs
import gzip
import os
import zlib
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import Any, BinaryIO

from nltsp.codec import parse_json
from nltsp.errors import InputError, byte_size

MAX_LINE_BYTES = 1 << 20
_GZIP, _UTF_16 = b"\x1f\x8b", (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_RECORD_START = b'{"format":'


class Line:
    def __init__(self, number: int, content: bytes, fault: str = "") -> None:
        self.number, self.content, self._fault = number, content, fault

    def value(self) -> Any:
        """Its JSON value. Raises `ValueError` with the reason if it has none."""
        if self._fault:
            raise ValueError(self._fault)
        try:
            return parse_json(self.content.decode())
        except UnicodeDecodeError:
            raise ValueError("it is not valid UTF-8") from None

    def mentions(self, word: bytes) -> bool:
        return word in self.content

    def parted(self) -> list["Line"]:
        """`cat` runs two records together where a file ends torn, or without a newline."""
        if self.content.find(_RECORD_START, 1) < 0:
            return [self]
        try:
            self.value()
        except ValueError:
            first, *rest = self.content.split(_RECORD_START)
            parts = [first, *(_RECORD_START + each for each in rest)]
            return [Line(self.number, p.removesuffix(codecs.BOM_UTF8)) for p in parts if p]
        return [self]


def lines_of(file: BufferedReader, path: Path, limit: int = MAX_LINE_BYTES) -> Iterator[Line]:
    """Those that are not blank. Of one past the limit, only the start is ever in memory."""
    text = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
    number = 0
    try:
        if text.peek(2).startswith(_UTF_16):
            raise InputError(f"{path} was saved as UTF-16. Save it as UTF-8, and run again.")
        while line := text.readline(limit + 1):
            first = number = number + 1
            if len(line) < 9 and line.removeprefix(codecs.BOM_UTF8).rstrip() == b"{":
                rest = _indented(text, limit)
                line, number = b"".join([line, *rest]), number + len(rest)
            if len(line) > limit:
                yield Line(first, b"", f"it is longer than {byte_size(limit)}")
                while line and not line.endswith(b"\n"):
                    line = text.readline(limit)
            elif content := line.removeprefix(codecs.BOM_UTF8).strip():
                yield from Line(first, content).parted()
    except (EOFError, zlib.error, gzip.BadGzipFile):
        yield Line(number + 1, b"", "the compressed file is damaged or cut short from here on")


def _indented(text: BufferedReader | gzip.GzipFile, limit: int) -> list[bytes]:
    """The rest of an object that jq or an editor has spread over lines, up to about the limit."""
    lines, size = list[bytes](), 0
    while size <= limit and text.peek(1)[:1] in (b" ", b"\t", b"}"):
        lines.append(text.readline(limit))
        size += len(lines[-1])
    return lines


def append_lines(file: BinaryIO, lines: bytes) -> None:
    """They start on a fresh line, even if the file's last one is torn."""
    if os.pread(file.fileno(), 2, 0) in (_GZIP, *_UTF_16):
        raise InputError(
            f"{file.name} is compressed or in UTF-16, so no record can be added to it. "
            "Save it as plain UTF-8, and run again."
        )
    size = file.seek(0, os.SEEK_END)
    torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
    file.write(b"\n" + lines if torn else lines)
