"""Splits source into tokens, and refuses what is plainly another language's or past a limit."""

from __future__ import annotations

import re
import unicodedata
from typing import NamedTuple, NoReturn

from tc.diagnostics import MAX_NESTING, MAX_STATEMENTS, CompileError, Source, Span
from tc.ir.dtypes import I32, U8, DType

ELEMENTS: dict[str, DType] = {spelling: t for t in DType for spelling in (str(t), t.value)} | {"int": I32, "byte": U8}
KEYWORDS = frozenset({"def", "where", "in", "exists", "for", "require", "inout"})
TOO_DEEP = f"this is nested more than {MAX_NESTING} levels deep; name some of its parts in statements of their own"

_TOKEN = re.compile(
    r"""(?:[\s\ufeff]++|\#[^\n]*+)*+
    (?: (?P<ASSIGN>(?:[+*]=|(?:arg)?m(?:in|ax)=(?!=))!?)
      | (?P<NAME>[A-Za-z_\x80-\U0010ffff](?:\w++|[^\x00-\x7f\s\ufeff])*+)
      | (?P<NUMBER>0[xX][0-9a-fA-F]+|(?:[0-9]+\.(?!\.)[0-9]*|\.?[0-9]+)(?:[eE][-+]?[0-9]+)?[fF]?)
      | (?P<FOREIGN>//|/\*|\*\*|(?:[-/%^]|&&?|\|\|?|<<|>>)=(?!=)|\.\.(?!\.))
      | (?P<SIGN><=>|->|\.\.\.)
      | (?P<BINARY><<|>>|[<>=!]=|&&|\|\||[/%&|^])
      | (?P<MARK>[-+*<>=!~?:;,(){}])
      | (?P<STRAY>.)
      | (?P<END>\Z)
    )""",
    re.VERBOSE,
)
_KINDS = dict.fromkeys(ELEMENTS, "ELEMENT") | {word: word for word in KEYWORDS}
_UNARY = frozenset("-+!~")
_ADVICE = {
    "//": "integer `/` already rounds down, so write `a / b`; a comment starts with `#`",
    "/*": "a comment starts with `#`",
    "**": "write `pow(a, b)`, or `a * a`",
    "-=": "write `O(i) += -x`, or `O(i) = O(i) - x`",
    "/=": "write `O(i) = O(i) / x`, or `O(i) *= 1.0 / x`",
    "&&=": "on conditions, `min=` is `and`",
    "||=": "on conditions, `max=` is `or`",
    "..": "write a range as `0:2`",
    "@": "write `matmul(A, B)`",
    ".": "the length of an axis is written `X.0`",
    **dict.fromkeys("[]", "subscripts go in parentheses, as in `X(i)`"),
    **dict.fromkeys("\"'", "TC has no strings, and a comment starts with `#`"),
}
_LOOKALIKES = {
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "write the ASCII minus `-`"),
    **dict.fromkeys("\u2018\u2019\u201c\u201d", "TC has no use for a curly quote, or for a straight one"),
    **dict.fromkeys("\u00d7\u2217\u22c5", "write `*`"),
    **{c: f"write `{plain}`" for c, plain in zip("÷≤≥≠→…", ("/", "<=", ">=", "!=", "->", "..."))},
}


class Token(NamedTuple):
    kind: str  # a terminal of the grammar, or else the text of a keyword or a sign
    text: str
    start: int
    end: int


def _refuse(source: Source, start: int, end: int, message: str) -> NoReturn:
    raise CompileError.at(Span(source, start, end), message)


def _refuse_character(source: Source, at: int) -> NoReturn:
    character = source.text[at]
    name = f"U+{ord(character):04X} {unicodedata.name(character, '')}".strip()
    shown = f"`{character}` ({name})" if character.isprintable() else name
    plain = unicodedata.normalize("NFKC", character)
    advice = _LOOKALIKES.get(character) or (f"write `{plain}`" if plain in set("(){},;:+-*/<>=!?") else "remove it")
    _refuse(source, at, at + 1, f"the character {shown} is not part of TC; {advice}")


def _identifier(source: Source, text: str, start: int) -> str:
    """Normalised as Python does it, so that a keyword argument finds its parameter."""
    if not text.isidentifier():
        bad = next(n for n, c in enumerate(text) if not ("_" * min(n, 1) + c).isidentifier())
        _refuse_character(source, start + bad)
    return unicodedata.normalize("NFKC", text)


def _refuse_foreign(source: Source, text: str, start: int) -> NoReturn:
    if text not in _ADVICE and len(text) == 1:
        _refuse_character(source, start)
    advice = _ADVICE.get(text, f"write `O(i) = O(i) {text[:-1]} x`")
    _refuse(source, start, start + len(text), f"`{text}` is not part of TC; {advice}")


def _scan(source: Source, first: int, last: int) -> list[Token]:
    tokens = []
    previous = Token("", "", -1, -1)
    for match in _TOKEN.finditer(source.text, first, last):
        kind = match.lastgroup or ""
        text, (start, end) = match[kind], match.span(kind)
        if kind in ("MARK", "SIGN"):
            kind = text
        elif kind == "NAME":
            text = text if text.isascii() else _identifier(source, text, start)
            kind = _KINDS.get(text, kind)
            if previous.kind == "NUMBER" and previous.end == start:
                written = source.text[previous.start : end]
                _refuse(source, previous.start, end, f"`{written}` is not a number; a product needs its `*`")
        elif kind == "NUMBER" and previous.kind == "NAME" and previous.end == start and text[1:].isdigit():
            kind = "AXIS"
        elif kind in ("FOREIGN", "STRAY"):
            _refuse_foreign(source, text, start)
        elif kind == "END":
            break
        previous = Token(kind, text, start, end)
        tokens.append(previous)
    return tokens


def _begins_statement(source: Source, before: Token, bracket: Token) -> bool:
    return before.kind in ("{", "}", ";", ")", "NUMBER") or "\n" in source.text[before.end : bracket.start]


def _structure(source: Source, tokens: list[Token]) -> None:
    """Marks each `(` that opens a list of targets, and applies the limits that need no parsing, which is slower."""
    brackets: list[int] = []
    closed = (0, -2)  # where the last outermost pair opened and closed
    blocks = signs = statements = 0
    for n, (kind, _, start, end) in enumerate(tokens):
        signs = signs + 1 if kind in _UNARY else 0
        if kind == "(":
            brackets.append(n)
        elif kind == ")" and brackets:
            closed = brackets.pop(), n
        elif kind in ("{", "}"):
            blocks += 1 if kind == "{" else -1
            statements = statements if blocks else 0
        elif kind in ("=", "ASSIGN") and not brackets:
            opened = closed[0]
            if closed[1] == n - 1 and _begins_statement(source, tokens[opened - 1], tokens[opened]):
                tokens[opened] = tokens[opened]._replace(kind="OPEN_TARGETS")
            statements += n < 2 or tokens[n - 2].kind not in ("where", ",")
        if len(brackets) > MAX_NESTING + 1 or signs > MAX_NESTING + 1 or blocks > MAX_NESTING + 1:
            _refuse(source, start, end, TOO_DEEP)
        if statements > MAX_STATEMENTS:
            _refuse(source, start, end, f"this def has more than {MAX_STATEMENTS:,} statements; use a `for` loop")


def tokenize(source: Source, first: int, last: int) -> list[Token]:
    tokens = _scan(source, first, last)
    _structure(source, tokens)
    return tokens


def split_assign(token: Token) -> list[Token]:
    """`min=` where no target precedes it is a name and `=`, as in `clamp(x, min=0)`."""
    word, _, bang = token.text.partition("=")
    at = token.start + len(word)
    parts = [Token("NAME", word, token.start, at), Token("=", "=", at, at + 1), Token("!", "!", at + 1, at + 2)]
    return parts[: 2 + len(bang)]
