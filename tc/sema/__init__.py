"""Gives source its meaning: names, types, ranges and bounds. The result is a `Program` for each def and signature.

`define` parses, resolves names (`resolve`), refuses recursion (`graph`) and reports what needs no shapes (`probe`).
`check` binds the arguments (`binding`) and goes through the def (`bodies`), one statement at a time (`statements`):
its expressions are evaluated (`expressions`, `calls`), its ranges inferred (`ranges`) and its value stored (`stores`).
"""

from tc.sema.definitions import Definition, Module
from tc.sema.entry import Checked, NeedsValue, check
from tc.sema.modules import define, standard_library
from tc.syntax.tree import Parameter

__all__ = ["Checked", "Definition", "Module", "NeedsValue", "Parameter", "check", "define", "standard_library"]
