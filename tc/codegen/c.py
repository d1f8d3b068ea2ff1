"""Prints a nest as a C function that runs one task."""

from __future__ import annotations

import platform

from tc.codegen.c_lanes import Lanes
from tc.codegen.c_meter import Counted, metered
from tc.codegen.c_scalars import ScalarPrinter
from tc.codegen.c_vectors import Mask, VectorPrinter
from tc.codegen.expressions import ATOM, C_TYPES, STATUS_NAME, UNARY, Code, element_type, machine_type
from tc.codegen.function import FunctionPrinter
from tc.ir import build
from tc.ir.dtypes import BOOL
from tc.ir.expr import Op, Var
from tc.loops import Array, Declare, Element, For, If, Instruction, Invoke, Let, Store, instructions, operands
from tc.options import Options

HEADERS = ("cpu/base.h", "host_math.h", "scalar.h", "cpu/common.h")
_ENTRY_PARAMETERS = "const tc_argument* tc_arguments, int tc_task, unsigned char* tc_memory, tc_meter* tc_work"


def compiler_options(options: Options) -> tuple[str, ...]:
    native = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
    # A multiply-add that the compiler formed would give two copies of one expression different values.
    floats = ("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math")
    # The loops that are left scalar gain nothing from a vectoriser, and gcc 12's crashes on some.
    vectors = ("-fno-tree-vectorize", "-ftree-slp-vectorize")
    return "-std=gnu11", "-O2", native, *floats, *vectors, "-w", "-lm"


class CPrinter(FunctionPrinter):
    expression_printer = ScalarPrinter
    expressions: ScalarPrinter
    _vectors: VectorPrinter | None = None  # while a loop's iterations run side by side

    def function(self, name: str) -> str:
        """The task, and an entry point that unpacks its arguments. Compilers heed `restrict` only on parameters."""
        self.expressions.vector_bytes = self.nest.vector_bytes
        self._declared_under: dict[Array, Mask | None] = {}
        work = metered(self.nest.body)
        parameters = self._parameters()
        task = self.expressions.text(self.nest.block)
        self.comment(self.nest.mapping)
        parameters |= {f"const int {task}": "tc_task", "unsigned char* restrict tc_memory": "tc_memory"}
        if work.body is not self.nest.body:
            parameters["tc_meter* restrict tc_work"] = "tc_work"
        self.line(f"static void {name}_task({', '.join(parameters)}) {{")
        self.body(work.body)
        self.line("}")
        self.line(f"void {name}({_ENTRY_PARAMETERS}) {{")
        self.line(f"tc_work->left -= {work.uncounted};")
        self.line(f"{name}_task({', '.join(parameters.values())});")
        if self.nest.uncached:
            self.expressions.need_vectors("cpu/uncached.h")
            self.line("tc_fence_uncached();")
        self.line("}")
        return "\n".join(self.lines) + "\n"

    def _parameters(self) -> dict[str, str]:
        """Each declaration, and the value that it is given."""
        signature, printer = self.signature, self.expressions
        parameters: dict[str, str] = {}
        for array, written in signature.arrays.items():
            declaration = f"{'' if written else 'const '}{element_type(array)}* restrict {printer.array(array)}"
            parameters[declaration] = f"tc_arguments[{len(parameters)}].pointer"
        for scalar in signature.scalars:
            value = f"tc_arguments[{len(parameters)}].{'real' if scalar.dtype.is_float else 'integer'}"
            if scalar.dtype.is_float and scalar.dtype.bits == 16:
                value = f"tc_float_to_{scalar.dtype}(tc_double_to_odd_float({value}))"
            parameters[f"const {C_TYPES[scalar.dtype]} {printer.text(scalar)}"] = value
        if signature.checks:
            parameters[f"unsigned long long* {STATUS_NAME}"] = f"tc_arguments[{len(parameters)}].pointer"
        return parameters

    def unroll_pragma(self, loop: For) -> str:
        return f"#pragma GCC unroll {loop.unroll or 64}"

    def loop(self, loop: For) -> None:
        if not isinstance(loop, Counted):
            super().loop(loop)
            return
        dtype, index, lo, hi = self.loop_parts(loop)
        each = -(-loop.each // loop.step)  # for each unit of the index
        if loop.when == "pieces":
            end = self.names.of(object(), f"{loop.var.name}_end")
            self.line(f"for ({dtype} {index} = {lo}; {index} < {hi};) {{")
            self.line(f"const {dtype} {end} = {index} + tc_piece({index}, {hi}, {loop.piece * loop.step});")
            self.line(f"tc_count(tc_work, {index}, {end}, {each});")
            with self.iterating(loop, "", end):
                self.body(loop.body)
            self.line(f"if ({index} < {hi} && tc_interrupted(tc_work, 0)) return;")
            self.line("}")
            return
        if loop.when == "beforehand":
            self.line(f"tc_count(tc_work, {lo}, {hi}, {each});")
        with self.iterating(loop, f"{dtype} {index} = {lo}", hi):
            self.body(loop.body)
            if loop.when == "iterations":
                self.line(f"if ({index} + {loop.step} < {hi} && tc_interrupted(tc_work, {loop.each})) return;")

    def instruction(self, instruction: Instruction) -> None:
        printer = self.expressions
        match instruction:
            case Store(array, offset, value, op) if op:  # no two tasks or lanes combine into one element
                old = build.cast(Element(array, offset), array.dtype.wide)
                combined = Op(op, (old, build.cast(value, old.dtype)))
                self.instruction(Store(array, offset, build.cast(combined, array.dtype)))
            case For(lanes=lanes) if lanes:
                self._side_by_side(Lanes(instruction))
            case _ if self._vectors and self._varies(self._vectors, instruction):
                self._vector_instruction(self._vectors, instruction)
            case Declare(array) if array.space == "shared":
                pointer, start = f"{element_type(array)}*", self.allocate_shared(array)
                self.line(f"{pointer} const {printer.array(array)} = ({pointer})(tc_memory + {start});")
            case Store(array, offset, value) if printer.lanes and array in printer.lanes.varying:
                place = f"{printer.element(array, offset)}[{printer.text(printer.lanes.lane)}]"
                self.line(f"{place} = {'-(int)' * (array.dtype is BOOL)}{printer.code(value).at(UNARY)};")
            case Invoke():
                printer.need_vectors()
                super().instruction(instruction)
            case _:
                super().instruction(instruction)

    def _side_by_side(self, lanes: Lanes) -> None:
        self.expressions.lanes, self._vectors = lanes, VectorPrinter(self.expressions, lanes)
        self.line("{")
        self.body(lanes.body)
        self.line("}")
        self.expressions.lanes = self._vectors = None

    @staticmethod
    def _varies(vectors: VectorPrinter, instruction: Instruction) -> bool:
        match instruction:
            case Let(symbol) | Declare(symbol):
                return symbol in vectors.lanes.varying
        return vectors.varies(*operands(instruction))

    def _vector_instruction(self, vectors: VectorPrinter, instruction: Instruction) -> None:
        printer = self.expressions
        match instruction:
            case Let(var, value):
                code = vectors.typed(value, machine_type(var.dtype, var.bounds))
                self.line(f"const {vectors.type_name(code.dtype)} {printer.names.of(var, var.name)} = {code.text};")
            case Declare(array):
                self._declared_under[array] = vectors.mask
                shape = " = {0}" if array.size == 1 and array.space == "register" else f"[{array.size}]"
                self.line(f"{vectors.type_name(vectors.held(array.dtype))} {printer.array(array)}{shape};")
            case Store():
                self._vector_store(vectors, instruction)
            case If(condition, then, otherwise):
                yes, no = vectors.new_mask(True), vectors.new_mask(True)
                self.line(vectors.declare_mask(yes, vectors.code(condition).at(UNARY)))
                self._masked(vectors, yes, then)
                if otherwise:
                    self.line(vectors.declare_mask(no, f"~{yes.name}"))
                    self._masked(vectors, no, otherwise)
            case _:
                self._lane_by_lane(vectors, instruction)

    def _masked(self, vectors: VectorPrinter, mask: Mask, body: tuple[Instruction, ...]) -> None:
        self.line(f"if (tc_any((tc_ints){mask.name})) {{")
        with vectors.under(mask):
            self.body(body)
        self.line("}")

    def _vector_store(self, vectors: VectorPrinter, store: Store) -> None:
        array, offset, mask = store.array, store.offset, vectors.mask
        value = vectors.typed(store.value, array.dtype)
        if array in vectors.lanes.varying and not vectors.varies(offset):
            place = Code(self.expressions.element(array, offset), ATOM, value.dtype)
            if mask and mask is not self._declared_under[array]:
                value = vectors.blend(Code(mask.name, ATOM, vectors.mask_type), value, place)
            self.line(f"{place.text} = {value.text};")
            return
        contiguous = array not in vectors.lanes.varying and vectors.stride(offset) == 1
        if mask or not contiguous:
            new = Var(f"{array.name}_new", array.dtype)
            vectors.lanes.varying.add(new)
            self._vector_instruction(vectors, Let(new, store.value))
            value, store = vectors.code(new), Store(array, offset, new)
        if not contiguous:
            self._lane_by_lane(vectors, store)
            return
        place = vectors.in_memory(array, offset)
        narrow = Code(f"-{value.at(ATOM)}", UNARY, value.dtype) if array.dtype is BOOL else value
        whole = f"{place.text} = {vectors.convert(narrow, place.dtype).text};"
        if array in self.nest.uncached:
            whole = f"tc_store_uncached({vectors.first_address(array, offset)}, (tc_ints){value.at(UNARY)});"
        if mask is None:
            self.line(whole)
            return
        self.line(f"if (tc_all((tc_ints){mask.name})) {{")
        self.line(whole)
        self.line("} else {")
        if vectors.fills_register(array.dtype):
            address = vectors.first_address(array, offset)
            self.line(f"tc_store_masked({address}, (tc_ints){mask.name}, (tc_ints){value.text});")
        else:
            self._lane_by_lane(vectors, store)
        self.line("}")

    def _lane_by_lane(self, vectors: VectorPrinter, instruction: Instruction) -> None:
        """What is declared inside is an ordinary scalar."""
        inside = instructions([instruction])
        vectors.lanes.varying -= {
            i.var if isinstance(i, Let) else i.array for i in inside if isinstance(i, Let | Declare)
        }
        self.line(f"{vectors.each_lane()} {{")
        self._vectors = None
        self.instruction(instruction)
        self._vectors = vectors
        self.line("}")
