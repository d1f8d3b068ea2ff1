"""Gives source its meaning."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tc.ir.arguments import ArrayArgument, NumberArgument
from tc.ir.program import Program
from tc.sema.definitions import Definition, Module
from tc.syntax.tree import Parameter

__all__ = ["Checked", "Definition", "Module", "NeedsValue", "Parameter", "check", "define", "standard_library"]


@dataclass(frozen=True)
class Checked:
    program: Program
    constants: frozenset[str]  # the numbers whose values are in `program`, and so are not among its parameters


class NeedsValue(Exception):
    """An integer array of rank 0 decides a shape. Read it, and ask again with a `NumberArgument`."""

    def __init__(self, parameter: str) -> None:
        super().__init__(parameter)
        self.parameter = parameter


def define(text: str, filename: str, imports: Sequence[Module] = ()) -> Module:
    raise NotImplementedError


def standard_library() -> Module:
    raise NotImplementedError


def check(definition: Definition, arguments: Mapping[str, ArrayArgument | NumberArgument | Definition | str]) -> Checked:
    raise NotImplementedError
