"""Cut text into tokens and match its brackets, in one pass.

Comments and locations are dropped. A constant's data is one token, however long it is.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from attnc.frontends.mlir.text import Text

DEEPEST = 100
_CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">", "{-#": "#-}"}
_STRING = r'"(?:[^"\\\n]++|\\.)*+"'
_TOKEN = re.compile(
    rf"""[\s\ufeff\u200b\x1a]*+(?:
      (?P<comment>  //[^\n]*+ | \x1b\[[0-9;]*+m )
    | (?P<data>     dense\s*+<(?:[^<>/]++|//[^\n]*+)*+> | @?{_STRING} )
    | (?P<open>     \{{-\# | [(\[{{] | <(?!=) )
    | (?P<close>    \#-\}} | [)\]}}>] )
    | (?P<word>     -?[0-9]++\.[0-9]*+(?:[eE][-+]?[0-9]++)?
                  | -?[A-Za-z0-9_?][A-Za-z0-9_$.?]*+
                  | [%@\#!^](?:[A-Za-z0-9_$.]++|-(?!>))++(?:\#[0-9]++)?
                  | -> | => | [!\#-~] )
    | (?P<stray>    . )
    | \Z )""",
    re.VERBOSE,
)
_SPLIT = re.compile(r"//\s*(-----|\*\*\* IR Dump)")


class Token(NamedTuple):
    """If `text` is an opening bracket, `inside` is all that comes before its partner."""

    text: str
    at: int
    inside: Sequence[Token] = ()


Tokens: TypeAlias = Sequence[Token]


class Section(NamedTuple):
    """A file may hold several modules, or one module after each of several passes."""

    tokens: list[Token]
    is_dump: bool


def sections(text: Text) -> Iterator[Section]:
    tokens: list[Token] = []
    outer: list[list[Token]] = []  # each ends with a bracket that is still open
    is_dump = False
    for match in _TOKEN.finditer(text.characters):
        if (kind := match.lastgroup) is None:
            break
        word, at = match[kind], match.start(kind)
        if kind == "word":
            tokens.append(Token(sys.intern(word), at))
        elif kind == "open":
            if len(outer) == DEEPEST:
                text.fail(at, f"Brackets nest more than {DEEPEST} deep, which is the limit.")
            inside: list[Token] = []
            tokens.append(Token(word, at, inside))
            outer.append(tokens)
            tokens = inside
        elif kind == "close":
            opener = outer[-1][-1] if outer else None
            if opener and _CLOSERS[opener.text] == word:
                tokens = outer.pop()
                if word == ")" and len(tokens) > 1 and tokens[-2].text == "loc":
                    del tokens[-4 if first(tokens[-3:-2]) == "=" else -2 :]  # with its alias
            elif not text.characters.startswith(">=", at):  # as in an affine set
                what = f"the {_described(text, opener)} is still" if opener else "no bracket is"
                text.fail(at, f"Found {word!r}, but {what} open.")
        elif kind == "data":
            tokens.append(Token(word, at))
        elif kind == "stray":
            cause = "This string is never closed; the text may be truncated."
            text.fail(at, cause if word == '"' else f"The character {word!a} is not MLIR text.")
        elif not outer and _SPLIT.match(word):
            yield Section(tokens, is_dump)
            tokens, is_dump = [], "IR Dump" in word
    if outer:
        text.fail(
            len(text.characters.rstrip()),
            f"The text ends while the {_described(text, outer[-1][-1])} is still open; "
            "it may be truncated.",
        )
    yield Section(tokens, is_dump)


def _described(text: Text, opener: Token) -> str:
    return f"{opener.text!r} from line {text.line(opener.at)}"


def everything(tokens: Tokens) -> Iterator[Token]:
    """At any depth, in order."""
    for token in tokens:
        yield token
        if token.inside:
            yield from everything(token.inside)


def split(tokens: Tokens, separator: str = ",") -> list[Tokens]:
    parts: list[list[Token]] = [[]]
    for token in tokens:
        if token.text == separator:
            parts.append([])
        else:
            parts[-1].append(token)
    return [*parts] if tokens else []


def after(tokens: Tokens, word: str) -> Tokens:
    """What follows the first `word` at this depth; nothing if there is none."""
    return next((tokens[n + 1 :] for n, token in enumerate(tokens) if token.text == word), ())


def inside(tokens: Tokens, bracket: str) -> Tokens:
    """The contents of the first such bracket at this depth."""
    return next((token.inside for token in tokens if token.text == bracket), ())


def first(tokens: Tokens) -> str:
    return tokens[0].text if tokens else ""


def quoted(tokens: Tokens) -> str:
    """The start of `tokens`, for a message."""
    words = "".join(token.text[:60] + _CLOSERS.get(token.text, "") for token in tokens[:1])
    return repr(words) if words else "nothing"
