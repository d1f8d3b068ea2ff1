"""Positions in source, the errors that cite them, and the stated limits."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

MAX_SOURCE_BYTES = 1 << 20
MAX_NESTING = 200
MAX_CALL_DEPTH = 200
MAX_STATEMENTS = 20_000
MAX_RANK = 16

_EXCERPT_WIDTH = 120


@dataclass(frozen=True, eq=False)
class Source:
    name: str
    text: str = field(repr=False)


@dataclass(frozen=True)
class Span:
    """Characters `start:end` of a source. Lines and columns count from 1."""

    source: Source
    start: int
    end: int

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"

    def excerpt(self) -> str:
        """The line, cut down if it is long, over a caret."""
        text = self.source.text
        first = max(self.start - self.column + 1, self.start - _EXCERPT_WIDTH // 2)
        line = text[first : first + _EXCERPT_WIDTH].partition("\n")[0].replace("\t", " ").rstrip()
        width = max(1, min(self.end - first, len(line)) - (self.start - first))
        return f"    {line}\n    {' ' * (self.start - first)}^{'~' * (width - 1)}"


@dataclass(frozen=True)
class CallSite:
    caller: str
    callee: str
    span: Span
    ordinal: int = 1  # which of the caller's calls to this callee it is


@dataclass(frozen=True)
class Origin:
    """The source that a piece of IR came from, and the calls that led there, outermost first."""

    span: Span
    calls: tuple[CallSite, ...] = ()
    name: str = ""  # the tensor written, if this completes one of the author's statements

    def called_from(self, *sites: CallSite) -> Origin:
        return replace(self, calls=(*sites, *self.calls))

    def describe(self, message: str) -> str:
        chain = [f"  in {site.callee}, called from {site.caller} at {site.span}" for site in reversed(self.calls)]
        return "\n".join([f"{self.span}: {message}", self.span.excerpt(), *chain])


class Error(Exception):
    """The base of every error that tc raises."""


class CompileError(Error):
    """The program is wrong, perhaps only for these shapes."""

    def __init__(self, message: str, line: int | None = None, column: int | None = None) -> None:
        super().__init__(message)
        self.line = line
        self.column = column

    @classmethod
    def at(cls, where: Span | Origin, message: str) -> CompileError:
        origin = where if isinstance(where, Origin) else Origin(where)
        return cls(origin.describe(message), origin.span.line, origin.span.column)


class ArgumentError(Error):
    """The Python arguments do not fit the signature."""


class BoundsError(Error, IndexError):
    """A subscript that could only be checked at run time left its tensor."""


class BackendError(Error):
    """Something outside the compiler is missing or failed."""


class InternalError(Error):
    """A bug in tc."""


class NeedsExactSizes(Error):
    """A program cannot be compiled for a class of sizes. No user sees this: it is compiled for each size instead."""


class TCWarning(UserWarning):
    """A statement that is legal, and probably not what its author meant."""
