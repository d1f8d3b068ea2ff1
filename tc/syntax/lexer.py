"""Splits source into tokens, and refuses what is plainly another language's or past a limit."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

from tc.diagnostics import MAX_NESTING, MAX_STATEMENTS, CompileError, Source, Span
from tc.ir.words import KEYWORDS, RESERVED_ELEMENTS

TOO_DEEP = f"this is nested more than {MAX_NESTING} levels deep; name some of its parts in statements of their own"

_TOKEN = re.compile(
    r"""(?:[\s\ufeff]++|\#[^\n]*+)*+
    (?: (?P<ASSIGN>(?:[+*]=|(?:argsort|(?:arg)?m(?:in|ax))=(?!=))!?)
      | (?P<NAME>[A-Za-z_\x80-\U0010ffff](?:\w++|[^\x00-\x7f\s\ufeff])*+)
      | (?P<NUMBER>0[xX][0-9a-fA-F]+|(?:[0-9]+\.(?!\.)[0-9]*|\.?[0-9]+)(?:[eE][-+]?[0-9]+)?[fFjJ]?)
      | (?P<FOREIGN>//|/\*|\*\*|(?:[-/%^]|&&?|\|\|?|<<|>>)=(?!=)|\.\.(?!\.))
      | (?P<SIGN><=>|->|\.\.\.)
      | (?P<BINARY><<|>>|[<>=!]=|&&|\|\||[/%&|^])
      | (?P<MARK>[-+*<>=!~?:;,(){}])
      | (?P<STRAY>.)
      | (?P<END>\Z)
    )""",
    re.VERBOSE,
)
_STATEMENT = re.compile(  # the second choice passes over `where t =` and named arguments
    r"\#[^\n]*|(?:\bwhere\b|[(,])\s*+\w++\s*+=|(?P<head>\bdef\b)|(?<![=<>!])(?P<assign>=)(?!=)"
)
_KINDS = dict.fromkeys(RESERVED_ELEMENTS, "ELEMENT") | {word: word for word in KEYWORDS}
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


def _scan(source: Source, first: int, last: int) -> Iterator[Token]:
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
        elif text.startswith("argsort=") and _is_a_target(source, previous, end):
            *before, previous = split_assign(Token(kind, text, start, end))
            yield from (*before, previous)
            continue
        previous = Token(kind, text, start, end)
        yield previous


def _is_a_target(source: Source, previous: Token, end: int) -> bool:
    """`argsort` is no reserved word, so a line after a call may start with `argsort=3` or `argsort=!flag`."""
    is_operator = source.text[end - 1] == "!" and source.text[end : end + 1].isspace()
    return "\n" in source.text[previous.end : end] and not is_operator


def _begins_statement(source: Source, tokens: list[Token], opened: int) -> bool:
    """Whether the tokens end in a bracketed list, from `opened`, that does not belong to what precedes it."""
    if not opened or tokens[-1].kind != ")":
        return False
    before, bracket = tokens[opened - 1], tokens[opened]
    return before.kind in ("{", "}", ";", ")", "NUMBER") or "\n" in source.text[before.end : bracket.start]


def _count_statements(source: Source, first: int, last: int) -> None:
    """Refuses a def that is too long before it is parsed, which would take more than a second."""
    statements = 0
    for match in _STATEMENT.finditer(source.text, first, last):
        statements = 0 if match.lastgroup == "head" else statements + (match.lastgroup == "assign")
        if statements > MAX_STATEMENTS:
            _refuse(source, *match.span(), f"this def has more than {MAX_STATEMENTS:,} statements; use a `for` loop")


def tokenize(source: Source, first: int, last: int) -> list[Token]:
    """Also marks each `(` that opens a list of targets, and refuses runaway nesting as soon as it is seen."""
    if source.text.count("=", first, last) > MAX_STATEMENTS:
        _count_statements(source, first, last)
    tokens: list[Token] = []
    brackets: list[int] = []
    opened = blocks = signs = 0
    in_head = False  # of a loop
    for token in _scan(source, first, last):
        kind = token.kind
        signs = signs + 1 if kind in _UNARY else 0
        in_head = kind == "for" or (in_head and kind != "{")
        if in_head and token.text == "while" and tokens[-1].kind in ("NAME", "NUMBER", "AXIS", ")"):
            token = token._replace(kind="while")  # anywhere else it is a name
        elif kind == "(":
            brackets.append(len(tokens))
        elif kind == ")" and brackets:
            opened = brackets.pop()
        elif kind in ("{", "}"):
            blocks += 1 if kind == "{" else -1
        elif kind in ("=", "ASSIGN") and not brackets and _begins_statement(source, tokens, opened):
            tokens[opened] = tokens[opened]._replace(kind="OPEN_TARGETS")
        if max(len(brackets), signs, blocks) > MAX_NESTING + 1:
            _refuse(source, token.start, token.end, TOO_DEEP)
        tokens.append(token)
    return tokens


def split_assign(token: Token) -> list[Token]:
    """`min=` where no target precedes it is a name and `=`, as in `clamp(x, min=0)`."""
    word, _, bang = token.text.partition("=")
    at = token.start + len(word)
    parts = [Token("NAME", word, token.start, at), Token("=", "=", at, at + 1), Token("!", "!", at + 1, at + 2)]
    return parts[: 2 + len(bang)]
