"""A file's characters, however it was saved, and errors that point into them."""

from __future__ import annotations

import bisect
import codecs
import re
from functools import cached_property
from typing import NoReturn

from attnc.errors import InputError, UnsupportedError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_TEXT = {
    b"ML\xefR": "MLIR bytecode; print it as text with iree-opt or mlir-opt",
    b"PK\x03\x04": "a zip archive or a .vmfb; give the MLIR text",
    b"\x1f\x8b": "compressed; unpack it with gunzip",
}


class Text:
    def __init__(self, name: str, data: bytes) -> None:
        self.name = name
        for magic, what in _NOT_TEXT.items():
            if data.startswith(magic):
                raise InputError(f"{name}:1:1: The file is {what}.")
        # Bytes of another encoding do no harm in a comment, and the lexer refuses them elsewhere.
        characters = data.decode(_encoding(data), errors="replace")
        self.characters = re.sub("\r\r?\n|\r", "\n", characters) if b"\r" in data else characters

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self.characters))]

    def line(self, at: int) -> int:
        return bisect.bisect_right(self._line_starts, at)

    def place(self, at: int) -> str:
        line = self.line(at)
        return f"{self.name}:{line}:{at - self._line_starts[line - 1] + 1}"

    def fail(self, at: int, cause: str) -> NoReturn:
        raise InputError(f"{self.place(at)}: {cause}")

    def refuse(self, at: int, cause: str) -> NoReturn:
        raise UnsupportedError(f"{self.place(at)}: {cause}")


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    head = data[:64]
    if head.count(0) * 3 > len(head):  # UTF-16 with no mark: every other byte of ASCII is zero
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    return "utf-8"
