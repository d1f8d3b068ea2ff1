"""Runs the LALR parser over the tokens, and words its complaints."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import lark
from lark.lexer import Lexer

from tc.diagnostics import CompileError, Source, Span
from tc.ir.words import KEYWORDS
from tc.syntax import lexer, tree
from tc.syntax.builder import Builder, Word

_FROM_PYTHON = {
    "and": "write `&&`",
    "or": "write `||`",
    "not": "write `!`",
    "return": "results are named after `->` and written like any tensor",
    **dict.fromkeys(("if", "else"), "choose with `condition ? a : b`"),
}


class _Fed(Lexer):
    """lark's own lexer is not used: `parse` feeds it the tokens."""

    def __init__(self, configuration: Any) -> None:
        pass

    def lex(self, *state: Any) -> Iterator[lark.Token]:
        return iter(())


@functools.cache
def _parser() -> tuple[lark.Lark, dict[str, str]]:
    """The parser, and its name for each keyword and sign."""
    grammar = Path(__file__).with_name("grammar.lark").read_text(encoding="utf-8")
    parser = lark.Lark(grammar, parser="lalr", lexer=_Fed, transformer=Builder(), keep_all_tokens=True)
    return parser, {terminal.pattern.value: terminal.name for terminal in parser.terminals}


def _expectation(kinds: Collection[str]) -> str:
    if "NUMBER" in kinds:
        return "an expression"
    if "$END" in kinds:
        return "an operator, `def` or a constant" if "BINARY" in kinds else "`def` or a constant"
    if "require" in kinds:
        return "an operator, another statement or `}`" if "BINARY" in kinds else "a statement or `}`"
    words = {"NAME": "a name", "ELEMENT": "a type", "BINARY": "an operator", "ASSIGN": "a reduction such as `+=!`"}
    hidden = {"$END", "AXIS", "OPEN_TARGETS", *("+-*<>?(" if "BINARY" in kinds else "")}
    *first, last = sorted(words.get(kind, f"`{kind}`") for kind in kinds if kind not in hidden)
    return f"{', '.join(first)} or {last}" if first else last


def _advice(before: list[lexer.Token], found: lexer.Token, kinds: Collection[str]) -> str:
    for token in (found, *before[::-1]):
        if token.text in _FROM_PYTHON:
            return f"; TC has no `{token.text}`: {_FROM_PYTHON[token.text]}"
    last = before[-1] if before else found
    if last.kind == "NAME" and last.text == "while":
        return "; `while` belongs to a `for` loop, as in `for t in 0:limit while error > tolerance`"
    if last.kind == "ELEMENT" and "(" in kinds and "NAME" not in kinds:
        return f"; `{last.text}` is reserved, and cannot be a name"
    if "NAME" in kinds and (found.kind == "ELEMENT" or found.kind in KEYWORDS):
        return f"; `{found.text}` is reserved, and cannot be a name"
    if "ASSIGN" in kinds and found.text in ("+", "*", "min", "max", "argmin", "argmax", "argsort"):
        return f"; `{found.text}=` and `{found.text}=!` have no space inside"
    return ""


def _accepted(state: Any, names: dict[str, str]) -> list[str]:
    """The kinds of token that could come next. The table alone would also offer those of other contexts."""
    table = state.parse_conf.states
    kinds = {name: text for text, name in names.items()}
    accepted = []
    for terminal in (name for name in table[state.position] if name.isupper() and not name.startswith("__list")):
        stack = list(state.state_stack)
        while isinstance(rule := table[stack[-1]].get(terminal, (None, None))[1], lark.grammar.Rule):
            del stack[len(stack) - len(rule.expansion) :]
            stack.append(table[stack[-1]][rule.origin.name][1])
        if rule is not None or terminal == "$END":
            accepted.append(kinds.get(terminal, terminal))
    return accepted


def parse(source: Source, start: int = 0, end: int | None = None) -> tuple[tree.Def | tree.Named, ...]:
    """The defs and constants in `source.text[start:end]`."""
    tokens = lexer.tokenize(source, start, len(source.text) if end is None else end)
    last = tokens[-1].end if tokens else start
    tokens.append(lexer.Token("$END", "", last, last))
    parser, names = _parser()
    state: Any = parser.parse_interactive("").parser_state
    table = state.parse_conf.states
    for n, whole in enumerate(tokens):
        is_name = whole.kind == "ASSIGN" and whole.text[0].isalpha() and "ASSIGN" not in table[state.position]
        for token in lexer.split_assign(whole) if is_name else (whole,):
            word = Word(names.get(token.kind, token.kind), token.text, Span(source, token.start, token.end))
            try:
                definitions: tuple[tree.Def | tree.Named, ...] = state.feed_token(word, token.kind == "$END")
            except lark.UnexpectedToken:
                kinds = _accepted(state, names)
                found = f"`{token.text}`" if token.text else "the end of the source"
                advice = _advice(tokens[max(0, n - 2) : n], token, kinds)
                raise CompileError.at(word.span, f"expected {_expectation(kinds)}, not {found}{advice}") from None
    return definitions
