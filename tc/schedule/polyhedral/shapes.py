"""The sizes of tiles. The figures come from counts on the GPU and from timings on the CPU."""

from __future__ import annotations

import math

from tc.analysis.costs import expression_work, likely_volume
from tc.ir.kernel import Kernel
from tc.ir.program import Map, domain, statements
from tc.options import Cpu, Gpu
from tc.poly.footprints import MOST_REGISTERS, Wishes
from tc.poly.region import Piece, written
from tc.poly.scheduler import Member, Stage
from tc.poly.scop import Scop
from tc.poly.tiling import Shape, fastest_first, heaviest
from tc.schedule.cpu.tiles import TASK_WORK
from tc.schedule.gpu.warps import WARP
from tc.schedule.polyhedral.lowering import terms
from tc.schedule.rounding import ceiling

_SHARED_BYTES = 44 << 10  # so that several blocks share a multiprocessor
_CACHED_BYTES = 256 << 10
_SHORTEST_FRONT = 8  # points
_WIDEST_FRONT = 1024
_NARROW = 16  # elements of a point's own that are too few to share among threads or lanes
_BLOCK = 256  # points
_UNKNOWN_LENGTH = 1 << 12


def wishes(target: Gpu | Cpu, cut: Shape) -> Wishes:
    if isinstance(target, Gpu):
        return Wishes(0 if cut.whole_points else _SHARED_BYTES, 20 << 10)
    return Wishes(_CACHED_BYTES, 64 << 10, reads_hull=True)


def has_light_points(kernel: Kernel, target: Gpu | Cpu) -> bool:
    """Whether each outer point is best run from start to end by one thread or lane, with its state in registers."""
    own = ([r for r in domain(s) if r.index not in kernel.outer] for s in statements(kernel.phases[-1:]))
    widest = max(map(likely_volume, own))
    enough = 128 * target.multiprocessors if isinstance(target, Gpu) else target.vector_bytes // 4
    return widest < _NARROW or (widest <= MOST_REGISTERS and kernel.points >= enough)


def piece_work(piece: Piece) -> int:
    """At one of its points."""
    return sum(
        likely_volume(() if isinstance(s, Map) else s.ranges) * (1 + expression_work(*s.expressions))
        for s in statements(piece.actions)
    )


def _length(member: Member) -> int:
    return member.length or _UNKNOWN_LENGTH


def batch(stage: Stage) -> int:
    return math.prod(_length(member) for member in stage.members if member.is_parallel)


def _has_boxes(stage: Stage) -> bool:
    """Whether a step of the source order has parallel points, beyond the stage's own."""
    return likely_volume(heaviest(stage.pieces).box) >= _SHORTEST_FRONT * batch(stage)


def _rereads(stage: Stage) -> bool:
    """Whether a tile is a cube that goes over the same few squares again and again, as in a factorisation."""
    ordered, main = [member for member in stage.members if not member.is_parallel], heaviest(stage.pieces)
    rank = max(sum(n > 1 for n in w.tensor.shape) for w in written(main.actions))
    return len(ordered) > 2 and rank < len(stage.members) and not any(member.is_skewed for member in stage.members)


def _state_bytes(stage: Stage, most_elements: float = math.inf) -> float:
    """What one point of the batch writes, of which a tile has so many elements of a tensor at most."""
    tensors = {w.tensor for piece in stage.pieces for w in written(piece.actions) if w.tensor not in piece.private}
    return sum(min(tensor.size / batch(stage), most_elements) * tensor.dtype.bytes for tensor in tensors)


def wants_wavefront(scop: Scop, stage: Stage, target: Gpu | Cpu) -> bool:
    """It finds parallel points where the source has none, or it keeps a tile of a large box in fast memory."""
    if scop.region.flags:  # only in the source order can a loop end early
        return False
    ordered = [m for m in stage.members if not m.is_parallel and _length(m) >= _SHORTEST_FRONT]
    if not _has_boxes(stage):
        # A skewed member is long even if the loop that it adds is short.
        long = sum(terms(over) >= _SHORTEST_FRONT for over in heaviest(stage.pieces).ranges)
        parallel = sum(m.is_parallel and _length(m) >= _SHORTEST_FRONT for m in stage.members)
        return len(ordered) > 1 and long > 1 + parallel
    large = _state_bytes(stage) > (_SHARED_BYTES if isinstance(target, Gpu) else _CACHED_BYTES)
    return _rereads(stage) and large and scop.region.fresh.isdisjoint(scop.region.written)


def shape(scop: Scop, stage: Stage, target: Gpu | Cpu) -> Shape:
    if not wants_wavefront(scop, stage, target):
        light = has_light_points(scop.region.kernel, target)
        sizes = _batch_sizes(scop, stage, target, light)
        return Shape(tuple(sizes.get(n) for n in range(len(stage.members))), skewed_members=0, whole_points=light)
    ordered = [member for member in stage.members if not member.is_parallel]
    cut = _gpu_tile(stage, ordered) if isinstance(target, Gpu) else _cpu_tile(stage, ordered)
    # A CPU has few lanes to fill, and a reduction fills them by itself.
    skewed = len(ordered) if isinstance(target, Gpu) else 0 if heaviest(stage.pieces).reductions else 2
    return Shape((*[1] * (len(stage.members) - len(ordered)), *cut), skewed)


def _gpu_tile(stage: Stage, ordered: list[Member]) -> list[int | None]:
    count, spare = len(ordered), 1 + any(member.is_skewed for member in ordered)
    if heaviest(stage.pieces).reductions:
        return [16 if count == 2 else 8] * count  # a team of threads for each point
    if count > 2:
        return [32 if _rereads(stage) else 16 if count == 3 else 8] * count
    if min(map(_length, ordered)) <= _WIDEST_FRONT and _state_bytes(stage) <= _SHARED_BYTES // 2:
        return [None] * count
    fitting = (size for size in (256, 128, 64) if _state_bytes(stage, spare * (size + 2) ** 2) <= _SHARED_BYTES)
    return [next(fitting, WARP)] * count


def _cpu_tile(stage: Stage, ordered: list[Member]) -> list[int | None]:
    count = len(ordered)
    if _rereads(stage) or heaviest(stage.pieces).reductions:
        return [64] * count
    if not stage.is_uniform:
        return [32] * count  # most tiles then lie off the diagonals
    if count == 2 and _state_bytes(stage) <= _CACHED_BYTES:
        return [512, 512]
    return [*[8] * (count - 2), *((32, 256) if count == 2 else (32, 64))]  # a front is some vectors long


def _batch_sizes(scop: Scop, stage: Stage, target: Gpu | Cpu, light: bool) -> dict[int, int]:
    """For each parallel member, by its position."""
    points = batch(stage)
    inner = max(
        1, max(likely_volume(piece.box) for piece in [p for p in stage.pieces if p.depth] or stage.pieces) // points
    )
    inner = 1 if light else inner
    if isinstance(target, Gpu):
        fewest = WARP // 4 if heaviest(stage.pieces).reductions and not light else WARP  # teams fill the rest of a warp
        room = max(min(_BLOCK // inner, points // (2 * target.multiprocessors)), fewest // inner, 1)
    else:
        work = sum(likely_volume(piece.ranges) * piece_work(piece) for piece in stage.pieces)
        room = max(ceiling(TASK_WORK * points, max(1, work)), 64 if inner < _SHORTEST_FRONT else 1)
    sizes = {}
    for position in fastest_first(scop, stage):
        sizes[position] = 1 << max(0, min(room, 2 * _length(stage.members[position]) - 1).bit_length() - 1)
        room = max(1, room // sizes[position])
    return sizes
