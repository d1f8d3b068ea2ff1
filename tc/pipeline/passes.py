"""The one list of the passes between inlining and mapping. Each is verified, and most can be switched off."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tc import fuse
from tc.ir.kernel import Kernel
from tc.ir.program import Program
from tc.options import Gpu
from tc.pipeline.guards import disabled, verify, verify_kernels
from tc.rewrite.blocked_summation import blocked_summation
from tc.rewrite.compact_scatters import compact_scatters
from tc.rewrite.contraction_order import order_contractions
from tc.rewrite.demand import demand
from tc.rewrite.device import Device
from tc.rewrite.divided_ranges import split_divided_ranges
from tc.rewrite.fold_storage import fold_storage
from tc.rewrite.groups import gather_groups
from tc.rewrite.hoist_invariants import hoist_invariants
from tc.rewrite.keys import stream_keys
from tc.rewrite.lags import carry_lags
from tc.rewrite.live_ranges import live_ranges
from tc.rewrite.narrow_operands import narrow_operands
from tc.rewrite.online_reductions import online_reductions
from tc.rewrite.pairs import stream_pairs
from tc.rewrite.parallel_loops import parallel_loops
from tc.rewrite.prefixes import scan_prefixes
from tc.rewrite.recurrent_products import recurrent_products
from tc.rewrite.repack_operands import repack_operands
from tc.rewrite.row_totals import row_totals
from tc.rewrite.short_axes import unroll_short_axes
from tc.rewrite.short_outputs import unroll_outputs
from tc.rewrite.split_reductions import split_reductions
from tc.rewrite.stream_columns import stream_columns
from tc.rewrite.tile_totals import tile_totals
from tc.rewrite.time_tiles import tile_time
from tc.rewrite.two_buffers import two_buffers

ProgramPass = Callable[[Program, Device], Program]
KernelPass = Callable[[Kernel, Device], Sequence[Kernel]]


def _anywhere(transform: Callable[[Program], Program]) -> ProgramPass:
    return lambda program, device: transform(program)


def _parallel_loops(program: Program, device: Device) -> Program:
    """A stencil that was written as loops over its points can have its time steps tiled only now."""
    boxed = parallel_loops(program, device)
    tiled = tile_time(boxed, device) if boxed is not program and _is_on("tile_time", device) else boxed
    return boxed if tiled is boxed else fuse.make_in_place(tiled)


def _tile_totals(program: Program, device: Device) -> Program:
    """The maps that reshape a loop's values are then inlined. A CPU's launches are cheap."""
    tiled = tile_totals(program) if isinstance(device.target, Gpu) else program
    return program if tiled is program or not _is_on("inline_producers", device) else fuse.inline_producers(tiled)


# Before statements are grouped into kernels.
PROGRAM_PASSES: dict[str, ProgramPass] = {
    "gather_groups": gather_groups,
    "spread_scatters": lambda program, device: fuse.spread_scatters(program, isinstance(device.target, Gpu)),
    "simplify": _anywhere(fuse.simplify),
    "alias_outputs": _anywhere(fuse.alias_outputs),
    "compact_scatters": _anywhere(compact_scatters),
    "scan_prefixes": _anywhere(scan_prefixes),
    "inline_producers": _anywhere(fuse.inline_producers),
    "tile_totals": _tile_totals,
    "stream_pairs": stream_pairs,
    "hoist_invariants": hoist_invariants,
    "order_contractions": _anywhere(order_contractions),
    "unroll_short_axes": _anywhere(unroll_short_axes),
    "split_divided_ranges": _anywhere(split_divided_ranges),
    "narrow_operands": narrow_operands,
    "carry_lags": _anywhere(carry_lags),
    "tile_time": tile_time,
    "recurrent_products": recurrent_products,
    "two_buffers": two_buffers,
    "align_reshapes": _anywhere(fuse.align_reshapes),
    "live_ranges": live_ranges,
    "demand": demand,
}
# Not for a class of sizes, whose pieces would be those of its capacity.
EXACT_PASSES: dict[str, ProgramPass] = {"stream_keys": stream_keys}
# These decide what shares memory. They are run again if `in_pieces` has to bound the scratch.
STORAGE_PASSES: dict[str, ProgramPass] = {
    "make_in_place": _anywhere(fuse.make_in_place),
    "row_totals": row_totals,
    "parallel_loops": _parallel_loops,
    "fold_storage": fold_storage,
}
# On each kernel, before it is mapped.
KERNEL_PASSES: dict[str, KernelPass] = {
    "unroll_outputs": unroll_outputs,
    "blocked_summation": blocked_summation,
    "online_reductions": online_reductions,
    "repack_operands": repack_operands,
    "stream_columns": stream_columns,
    "split_reductions": split_reductions,
}
# While kernels are mapped, since it depends on layouts: one sweep serves a kernel of rows and the sums of its columns.
COLUMN_SUMS = "column_sums"
# After a first grouping, since it depends on what that stores: readers of a large product compute it again.
RECOMPUTE = "recompute_products"

_REQUIRED = ("simplify", "alias_outputs", "make_in_place")  # later stages rely on what these promise
_FUSING = ("inline_producers", "stream_pairs", "unroll_short_axes")  # which `Options(fuse=False)` switches off
OPTIONAL = tuple(
    name
    for name in (*PROGRAM_PASSES, *EXACT_PASSES, *STORAGE_PASSES, *KERNEL_PASSES, COLUMN_SUMS, RECOMPUTE)
    if name not in _REQUIRED
)


def _is_on(name: str, device: Device) -> bool:
    return name in _REQUIRED or (name not in disabled() and (device.options.fuse or name not in _FUSING))


def rewrite_program(program: Program, device: Device, listed: dict[str, ProgramPass] = PROGRAM_PASSES) -> Program:
    for name, transform in listed.items():
        if _is_on(name, device):
            program = transform(program, device)
            verify(program)
    return program


def rewrite_kernel(kernel: Kernel, device: Device) -> list[Kernel]:
    """The kernels to run in its place, in order."""
    kernels = [kernel]
    verify_kernels(kernels, kernel)
    for name, transform in KERNEL_PASSES.items():
        if _is_on(name, device):
            kernels = [new for old in kernels for new in transform(old, device)]
            verify_kernels(kernels, kernel)
    return kernels
