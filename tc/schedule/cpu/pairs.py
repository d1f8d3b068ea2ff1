"""Products of `bfloat16` or of 8-bit integers, on a processor that multiplies two at a time in each lane.

The operands are packed in 32 bits, as any are, and the panels then become words of two neighbours along the depth.
A block that has a float too small for the instruction is multiplied from the first panels.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tc.analysis.contraction import Contraction, unwidened
from tc.ir import build
from tc.ir.dtypes import BF16, BOOL, F32, I8, I32, U8
from tc.ir.expr import Expr, Load, Tensor, extent
from tc.loops import DOT_PAIRS, IN_REGISTER, Address, Element, Intrinsic, Invoke, Primitive
from tc.options import Cpu
from tc.schedule.cpu.vectors import VectorEmitter
from tc.schedule.rounding import ceiling, rounded_up

PAIRING_CYCLES = 0.1  # for an element
_LEAST_EXTENT = 8  # with less reuse, making the pairs costs more than they save
_PAIR_ROWS, _PAIR_COLUMNS = (Primitive(f"tc_pair_{name}", DOT_PAIRS.header) for name in ("rows", "columns"))


def applies(contraction: Contraction, target: Cpu, emitter: VectorEmitter) -> bool:
    c = contraction
    types = {unwidened(operand).dtype for operand in (*c.left, *c.right)}
    total = F32 if types == {BF16} and target.multiplies_pairs else I32 if types <= {I8, U8} else None
    return (
        target.vector_bytes >= (32 if total is I32 else 0)
        and 4 * emitter.lanes == emitter.vector_bytes
        and all(a.products and a.statement.target.dtype is total for a in c.accumulations)
        and min(map(extent, (c.rows, c.columns, c.depth))) >= _LEAST_EXTENT
    )


class Pairs:
    """The panels of words, for a task of these sizes."""

    def __init__(self, emitter: VectorEmitter, contraction: Contraction, rows: int, columns: int, depth: int) -> None:
        self.emitter, self.contraction, steps = emitter, contraction, ceiling(depth, 2)
        room = rounded_up(steps, emitter.lanes)
        self.left = {e: emitter.buffer("left_pairs", I32, [rows], [steps], room) for e in contraction.left}
        self.right = {e: emitter.buffer("right_pairs", I32, [steps], [columns]) for e in contraction.right}

    def fill(
        self, left: Mapping[Expr, Load], right: Mapping[Expr, Load], rows: Expr, columns: Expr, depth: Expr
    ) -> Expr:
        """Tells whether the pairs can be used. Each operand comes with the start of its panel's second row."""

        def paired(primitive: Primitive, words: Tensor, second: Load, *counts: Expr) -> Expr:
            to, floats, zero = self.emitter.place(words), self.emitter.place(second.tensor), build.const(0)
            target = Address(to.array, zero, True), build.const(to.strides[0])
            source = Address(floats.array, zero, False), floats.offset(second.subscripts).expr()
            arguments = *target, *source, *counts, build.const(second.dtype.is_float, BOOL)
            if second.dtype.is_float:
                return self.emitter.let(Intrinsic(primitive, arguments, BOOL), "is_paired")
            self.emitter.emit(Invoke(primitive, arguments))
            return build.TRUE

        made = [paired(_PAIR_COLUMNS, self.left[e], left[e], rows, depth) for e in left]
        return build.both(*made, *(paired(_PAIR_ROWS, self.right[e], right[e], depth, columns) for e in right))

    def accumulate(self, cells: Sequence[Sequence[Element]], rows: Sequence[Expr], column: Expr, depth: Expr) -> None:
        emitter = self.emitter
        with emitter.loop("pair", 0, build.div_up(depth, 2)) as step:
            vectors = {e: emitter.value(Load(words, (step, column))) for e, words in self.right.items()}
            right = {e: emitter.let(Intrinsic(IN_REGISTER, (v,), I32), "right") for e, v in vectors.items()}
            for row, totals in zip(rows, cells):
                left = {e: emitter.value(Load(words, (row, step))) for e, words in self.left.items()}
                for accumulation, total in zip(self.contraction.accumulations, totals):
                    for a, b in accumulation.products:
                        emitter.assign(total, Intrinsic(DOT_PAIRS, (left[a], right[b], total), total.dtype))
