"""Decodes source, so that a file reads the same whichever editor saved it."""

import json
import os
import re
from pathlib import Path

from tc.diagnostics import MAX_SOURCE_BYTES, CompileError, Source, Span

_LINE_ENDS = re.compile("\r\n?|[\x85\u2028\u2029]")
_MOST_FILE_BYTES = 4 * (MAX_SOURCE_BYTES + 1)  # in UTF-32, with its mark


def _too_long(name: str) -> CompileError:
    return CompileError(f"{name}:1:1: the source is longer than the limit of 1 MiB; split it and use imports", 1, 1)


def _plain(text: str) -> str:
    return _LINE_ENDS.sub("\n", text.removeprefix("\ufeff"))


def read_source(path: str | os.PathLike[str]) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32, with no byte-order mark and with plain line ends."""
    with Path(path).open("rb") as file:
        data = file.read(_MOST_FILE_BYTES + 1)
    if len(data) > _MOST_FILE_BYTES:
        raise _too_long(os.fspath(path))
    encoding = json.detect_encoding(data).removesuffix("-sig")  # so that an error's offset counts the mark
    try:
        return _plain(data.decode(encoding))
    except UnicodeDecodeError as error:
        at = len(_plain(data[: error.start].decode(encoding, "replace")))
        span = Span(Source(os.fspath(path), _plain(data.decode(encoding, "replace"))), at, at + 1)
        message = f"byte 0x{data[error.start]:02x} is not valid {encoding.upper()}; save the file as UTF-8"
        raise CompileError.at(span, message) from None


def make_source(text: str, name: str) -> Source:
    if len(text) > MAX_SOURCE_BYTES or len(text.encode(errors="replace")) > MAX_SOURCE_BYTES:
        raise _too_long(name)
    return Source(name, _plain(text))
