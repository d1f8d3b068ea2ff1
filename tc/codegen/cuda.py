"""Prints a nest as a CUDA kernel."""

from __future__ import annotations

from tc.codegen.expressions import ATOM, C_TYPES, STATUS_NAME, Code, ExpressionPrinter, element_type
from tc.codegen.function import FunctionPrinter
from tc.ir.dtypes import I32
from tc.ir.expr import Expr, Op, Var
from tc.loops import Address, Barrier, Copy, Declare, For, Instruction, Store
from tc.options import Options

HEADERS = ("scalar.h", "cuda/base.cuh")
_ATOMICS = "cuda/atomics.cuh"


def compiler_options(options: Options) -> tuple[str, ...]:
    """A multiply-add that the compiler formed would give two copies of one expression different values."""
    return ("--std=c++17", *(["--use_fast_math"] if options.fast_math else []), "--fmad=false")


class _CudaExpressions(ExpressionPrinter):
    def code(self, e: Expr) -> Code:
        if isinstance(e, Op) and e.name == "mul" and e.dtype is I32 and all(_is_narrow(arg) for arg in e.args):
            return Code(f"tc_multiply({', '.join(map(self.text, e.args))})", ATOM, I32)
        return super().code(e)


def _is_narrow(e: Expr) -> bool:
    return all(abs(end) < 1 << 16 for end in e.bounds)


class CudaPrinter(FunctionPrinter):
    expression_printer = _CudaExpressions

    def function(self, name: str) -> str:
        nest = self.nest
        if self.signature.checks:
            self.expressions.headers[_ATOMICS] = None
        self.comment(nest.mapping)
        # Warpgroups can trade registers only if the assembler is told how many blocks share a multiprocessor.
        bounds = f"{nest.thread.extent}, {nest.resident_blocks}" if nest.resident_blocks else nest.thread.extent
        self.line(f'extern "C" __global__ void __launch_bounds__({bounds})')
        self.line(f"{name}({', '.join(self._parameters())}) {{")
        for var, builtin in ((nest.block, "blockIdx.x"), (nest.thread, "threadIdx.x")):
            self.line(f"[[maybe_unused]] const int {self.expressions.text(var)} = {builtin};")
        self.body(nest.body)
        self.line("}")
        return "\n".join(self.lines) + "\n"

    def _parameters(self) -> list[str]:
        signature, printer = self.signature, self.expressions
        parameters = [
            f"{'' if written else 'const '}{element_type(array)}* __restrict__ {printer.array(array)}"
            for array, written in signature.arrays.items()
        ]
        parameters += [f"const __grid_constant__ tc_tensor_map {printer.text(d)[1:]}" for d in signature.descriptors]
        parameters += [f"{C_TYPES[scalar.dtype]} {printer.text(scalar)}" for scalar in signature.scalars]
        return parameters + [f"unsigned long long* {STATUS_NAME}"] * bool(signature.checks)

    def unroll_pragma(self, loop: For) -> str:
        return f"#pragma unroll {loop.unroll or ''}".rstrip()

    def instruction(self, instruction: Instruction) -> None:
        printer = self.expressions
        match instruction:
            case Barrier():
                self.line("__syncthreads();")
            case Declare(array) if array.space == "shared":
                pointer, offset = f"{element_type(array)}*", self.allocate_shared(array)
                self.line(f"{pointer} const {printer.array(array)} = ({pointer})(tc_shared_memory() + {offset});")
            case Copy(target, target_offset, source, source_offset, count):
                to, of = Address(target, target_offset, True), Address(source, source_offset, False)
                self.line(f"tc_copy<{count * target.dtype.bytes}>({printer.text(to)}, {printer.text(of)});")
            case Store(op=op) if op:
                self._atomic(instruction, op)
            case _:
                super().instruction(instruction)

    def _atomic(self, store: Store, op: str) -> None:
        printer, dtype = self.expressions, store.array.dtype
        printer.headers[_ATOMICS] = None
        at, value = printer.text(Address(store.array, store.offset, True)), printer.typed(store.value, dtype).text
        if op == "add":
            self.line(f"tc_atomic_add({at}, {value});")
            return
        old, new = Var("old", dtype), Var("value", dtype)
        self.line(f"const {C_TYPES[dtype]} {printer.text(new)} = {value};")
        combined = printer.text(Op(op, (old, new)))
        self.line(f"tc_atomic_update({at}, [=]({C_TYPES[dtype]} {printer.text(old)}) {{ return {combined}; }});")
