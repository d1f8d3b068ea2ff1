"""Prints a nest as a C function that runs one task."""

from __future__ import annotations

import platform

from tc.codegen.expressions import C_TYPES, STATUS_NAME
from tc.codegen.function import FunctionPrinter
from tc.ir import build
from tc.ir.expr import Op
from tc.loops import Declare, Element, For, Instruction, Store
from tc.options import Options

HEADERS = ("cpu/base.h", "host_math.h", "scalar.h")


def compiler_options(options: Options) -> tuple[str, ...]:
    """A multiply-add that the compiler formed would give two copies of one expression different values."""
    native = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
    return "-std=gnu11", "-O2", native, "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-w", "-lm"


class CPrinter(FunctionPrinter):
    def function(self, name: str) -> str:
        """The task, and an entry point that unpacks its arguments. Compilers heed `restrict` only on parameters."""
        parameters = self._parameters()
        task = self.expressions.text(self.nest.block)
        self.comment(self.nest.mapping)
        declared = ", ".join([*parameters, f"const int {task}", "unsigned char* restrict tc_memory"])
        self.line(f"static void {name}_task({declared}) {{")
        self.body(self.nest.body)
        self.line("}")
        self.line(f"void {name}(const tc_argument* tc_arguments, int tc_task, unsigned char* tc_memory) {{")
        self.line(f"{name}_task({', '.join([*parameters.values(), 'tc_task', 'tc_memory'])});")
        self.line("}")
        return "\n".join(self.lines) + "\n"

    def _parameters(self) -> dict[str, str]:
        """Each declaration, and the value that it is given."""
        signature, printer = self.signature, self.expressions
        parameters: dict[str, str] = {}
        for array, written in signature.arrays.items():
            declaration = f"{'' if written else 'const '}{C_TYPES[array.dtype]}* restrict {printer.array(array)}"
            parameters[declaration] = f"tc_arguments[{len(parameters)}].pointer"
        for scalar in signature.scalars:
            value = f"tc_arguments[{len(parameters)}].{'real' if scalar.dtype.is_float else 'integer'}"
            if scalar.dtype.is_float and scalar.dtype.bits == 16:
                value = f"tc_float_to_{scalar.dtype}(tc_double_to_odd_float({value}))"
            parameters[f"const {C_TYPES[scalar.dtype]} {printer.text(scalar)}"] = value
        if signature.checks:
            printer.headers["cpu/check.h"] = None
            parameters[f"unsigned long long* {STATUS_NAME}"] = f"tc_arguments[{len(parameters)}].pointer"
        return parameters

    def unroll_pragma(self, loop: For) -> str:
        return f"#pragma GCC unroll {loop.unroll or 64}"

    def instruction(self, instruction: Instruction) -> None:
        match instruction:
            case Declare(array) if array.space == "shared":
                pointer, offset = f"{C_TYPES[array.dtype]}*", self.allocate_shared(array)
                self.line(f"{pointer} const {self.expressions.array(array)} = ({pointer})(tc_memory + {offset});")
            case Store(array, offset, value, op) if op:  # no two tasks combine into one element
                old = build.cast(Element(array, offset), array.dtype.wide)
                combined = Op(op, (old, build.cast(value, old.dtype)))
                self.instruction(Store(array, offset, build.cast(combined, array.dtype)))
            case _:
                super().instruction(instruction)
