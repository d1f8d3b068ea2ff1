"""What `define` makes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tc.syntax.tree import Parameter


@dataclass(frozen=True, eq=False)
class Definition:
    name: str
    doc: str  # the comment block above the def
    text: str
    parameters: tuple[Parameter, ...]
    results: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Module:
    definitions: Mapping[str, Definition]
