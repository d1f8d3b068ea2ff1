"""From source files to syntax trees."""

from typing import TYPE_CHECKING, Any

from tc import forks
from tc.syntax.source import read_source

if TYPE_CHECKING:
    from tc.syntax.parser import parse

__all__ = ["parse", "read_source"]


def __getattr__(name: str) -> Any:
    """An executable that was exported runs without lark."""
    if name != "parse":
        raise AttributeError(f"module 'tc.syntax' has no attribute {name!r}")
    return forks.imported("tc.syntax.parser").parse
