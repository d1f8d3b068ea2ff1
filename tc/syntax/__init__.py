"""From source files to syntax trees."""

from tc.syntax.source import read_source

__all__ = ["read_source"]
