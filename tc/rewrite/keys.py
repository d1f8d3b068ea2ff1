"""Keeps the keys of a top-k in cache when a kernel of their own must make them, as a contraction makes scores.

They are made, searched and gathered from for a piece of the rows at a time.
"""

from __future__ import annotations

from tc.ir import walk
from tc.ir.program import Program, Reduce, is_sort, statements, volume
from tc.options import Cpu, Gpu
from tc.rewrite.device import Device
from tc.rewrite.pieces import in_pieces

_PIECE = {Cpu: 4 << 20, Gpu: 16 << 20}  # bytes
_FEWEST_ROWS = 128  # in a piece, for a contraction to reuse its other operand


def stream_keys(program: Program, device: Device) -> Program:
    temporaries = {s.target for s in statements(program.body)}.difference(program.outputs)
    for sort in [s for s in statements(program.body) if isinstance(s, Reduce) and is_sort(s)]:
        length = volume(sort.ranges)
        keys = {t for t in walk.tensors(sort.value) if t in temporaries}
        piece = max(_PIECE[type(device.target)], _FEWEST_ROWS * length * sum(t.dtype.bytes for t in keys))
        if 8 * sort.axes[-1].extent <= length and sum(t.nbytes for t in keys) > 2 * piece:
            program = in_pieces(program, keys, 2 * piece)
    return program
