"""Turns loop nests into source text and a launch plan."""

from tc.codegen.assemble import Dialect, assemble

__all__ = ["Dialect", "assemble"]
