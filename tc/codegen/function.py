"""What printing a nest as a function has in common between C and CUDA."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from tc.codegen.expressions import C_TYPES, SUM, ExpressionPrinter, element_type, machine_type
from tc.codegen.names import Names
from tc.ir.expr import Check
from tc.loops import (
    Array,
    Comment,
    Declare,
    For,
    If,
    Instruction,
    Invoke,
    Let,
    Nest,
    Signature,
    Store,
)


class FunctionPrinter(ABC):
    """Prints one nest. A dialect adds the function's head, and the instructions that differ."""

    expression_printer = ExpressionPrinter

    def __init__(self, nest: Nest, signature: Signature, names: Names, number_check: Callable[[Check], int]) -> None:
        self.nest, self.signature, self.names = nest, signature, names
        self.expressions = self.expression_printer(names, number_check)
        self.expressions.held.update({scalar: scalar.dtype for scalar in signature.scalars})
        self.shared_bytes = 0
        self.lines: list[str] = []
        self.comments = True
        self._indent = 0

    @abstractmethod
    def function(self, name: str) -> str:
        """The whole definition."""

    @abstractmethod
    def unroll_pragma(self, loop: For) -> str:
        """For a loop that asks for it."""

    def line(self, text: str) -> None:
        self._indent -= text.startswith("}")
        self.lines.append("  " * self._indent + text)
        self._indent += text.endswith("{") and not text.startswith("//")

    def comment(self, text: str) -> None:
        # The author's text must not end the comment, or continue it onto the next line by a backslash or a trigraph.
        if self.comments:
            printable = "".join(c if c.isprintable() and c != "\\" else " " for c in text)
            self.line(f"// {printable.replace('??/', '?? /')}".rstrip())

    def body(self, body: Iterable[Instruction]) -> None:
        for instruction in body:
            self.instruction(instruction)

    def allocate_shared(self, array: Array) -> int:
        """Its offset in bytes."""
        offset = -(-self.shared_bytes // array.alignment) * array.alignment
        self.shared_bytes = offset + array.size * array.dtype.bytes
        return offset

    def instruction(self, instruction: Instruction) -> None:
        """Prints the instructions that need no dialect."""
        printer = self.expressions
        match instruction:
            case Comment(text):
                self.comment(text)
            case Let(var, value):
                dtype = machine_type(var.dtype, var.bounds)
                self.line(f"const {C_TYPES[dtype]} {printer.text(var)} = {printer.typed(value, dtype).text};")
            case Declare(array) if array.size == 1:
                self.line(f"{element_type(array)} {printer.array(array)};")
            case Declare(array):
                aligned = f"__attribute__((aligned({array.alignment})))"
                self.line(f"{element_type(array)} {printer.array(array)}[{array.size}] {aligned};")
            case Store(array, offset, value, None):
                self.line(f"{printer.element(array, offset)} = {printer.text(value)};")
            case Invoke(primitive, args):
                printer.headers[primitive.header] = None
                self.line(f"{primitive.name}({', '.join(map(printer.text, args))});")
            case If(condition, then, otherwise):
                self.line(f"if ({printer.text(condition)}) {{")
                self.body(then)
                if otherwise:
                    self.line("} else {")
                    self.body(otherwise)
                self.line("}")
            case For():
                self.loop(instruction)
            case _:
                raise AssertionError(f"{type(self).__name__} cannot print {type(instruction).__name__}")

    def loop(self, loop: For) -> None:
        dtype, index, lo, hi = self.loop_parts(loop)
        with self.iterating(loop, f"{dtype} {index} = {lo}", hi):
            self.body(loop.body)

    def loop_parts(self, loop: For) -> tuple[str, str, str, str]:
        """The type of its index, the index, and its two bounds."""
        printer = self.expressions
        # The index passes its bound by up to a step.
        dtype = machine_type(loop.var.dtype, loop.lo.bounds, (loop.hi.bounds[0], loop.hi.bounds[1] + loop.step))
        printer.held[loop.var] = dtype
        return C_TYPES[dtype], printer.text(loop.var), printer.text(loop.lo), printer.typed(loop.hi, dtype).at(SUM)

    @contextmanager
    def iterating(self, loop: For, start: str, end: str) -> Iterator[None]:
        index = self.expressions.text(loop.var)
        if loop.unroll is not None:
            self.line(self.unroll_pragma(loop))
        step = f"++{index}" if loop.step == 1 else f"{index} += {loop.step}"
        self.line(f"for ({start}; {index} < {end}; {step}) {{")
        yield
        if loop.going:
            self.line(f"if (!{self.expressions.text(loop.going)}) break;")
        self.line("}")
