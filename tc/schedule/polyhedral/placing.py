"""Decides whether a loop runs inside a kernel or repeats its launches, and says what keeps it in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tc.analysis import costs
from tc.analysis.contraction import is_contraction
from tc.ir.kernel import Kernel, Ruling
from tc.ir.program import Range, loops
from tc.options import Cpu, Gpu
from tc.poly import scheduler
from tc.poly.budget import TooHard, bounded
from tc.poly.region import Piece, Region, levels
from tc.poly.scheduler import Stage
from tc.poly.scop import Scop
from tc.schedule.gpu.warps import WARP
from tc.schedule.polyhedral import shapes

# On a GPU, in cycles.
_LAUNCH = 4000
_STEP = 100  # a barrier, and the latency of what comes before it
_LATENCY = 2  # of an operation that waits for the one before, on average
_OPERATIONS = 64  # that a multiprocessor does in one
_TUNED = 4  # what the tuned mapping of a contraction gains over a thread for each element
# On a CPU, in operations.
_CALL = 512  # a box that is less work than this is not worth a launch of its own
_CACHED_STEP = 1 << 18
_FEWEST_TASKS = 4

_LONG_NEST = 256  # iterations, which take one thread longer than a launch


def rule(kernel: Kernel, target: Gpu | Cpu) -> Ruling:
    """`kernel` is one loop."""
    scop, reasons, ordered = Scop(Region(kernel)), [], []
    light = shapes.has_light_points(kernel, target)
    try:
        with bounded():
            for level in levels(scop.region.body):
                found = scop.carried(level)
                ordered += [level.range] if found else []
                if level.range in scop.region.loops:
                    reasons.append(f"{level.range.index.name} " + (f"is in order: {found}" if found else "is parallel"))
            stages = scheduler.stages(scop) if _may_gain(scop) else []
    except TooHard as reason:
        inside = light or _mean(scop.region.pieces, _work) <= costs.LIGHT_ITERATION * kernel.points
        return Ruling(inside, inside, (*reasons, f"the source order is kept, since {reason}"))
    kept = [f"the source order is kept, since {stage.obstacle}" for stage in stages if stage.obstacle]
    if any(shapes.wants_wavefront(scop, stage, target) for stage in stages):
        return Ruling(True, False, tuple(reasons))
    inside = not _is_better_nested(scop, stages) and (light or _fits(scop, stages, ordered, target))
    return Ruling(inside, inside, (*(reasons if inside else reasons[:1]), *kept))


def _may_gain(scop: Scop) -> bool:
    """One loop can be tiled only with its boxes, if they are updated in place."""
    region = scop.region
    in_place = region.fresh.isdisjoint(region.written) and any(len(piece.axes) > 1 for piece in region.pieces)
    return len(list(loops(region.kernel.phases))) > 1 or in_place


def _is_better_nested(scop: Scop, stages: Sequence[Stage]) -> bool:
    """Whether the inner loops are long, and have a parallel schedule that only launches of their own can use."""
    inner = (p for stage in stages if stage.has_inner_band and len(stage.members) < 2 for p in stage.pieces)
    return any(p.depth > 2 and not p.box and costs.likely_volume(p.loops[1:]) > _LONG_NEST for p in inner)


def _mean(pieces: Sequence[Piece], each: Callable[[Piece], float]) -> float:
    """Over the executions of the boxes."""
    executions = [costs.likely_volume(piece.loops[: piece.depth]) for piece in pieces]
    return sum(n * each(piece) for n, piece in zip(executions, pieces)) / max(1, sum(executions))


def _work(piece: Piece) -> int:
    return costs.likely_volume(piece.box) * shapes.piece_work(piece)


def _chain(piece: Piece, ordered: Sequence[Range]) -> float:
    """The cycles that a block needs for a box, however many threads it has. A scatter's collisions are steps."""
    shared = piece.reductions and not any(r.gives_position for r in piece.reductions)
    team = (WARP if piece.box else WARP**2) if shared else 1
    return costs.likely_volume(r for r in piece.box if r in ordered) * (
        _STEP + _LATENCY * shapes.piece_work(piece) / team
    )


def _fits(scop: Scop, stages: Sequence[Stage], ordered: Sequence[Range], target: Gpu | Cpu) -> bool:
    """Whether a block or a task for each independent point does a step sooner than the whole device would."""
    kernel, work = scop.region.kernel, _mean(scop.region.pieces, _work)
    batch = max(kernel.points, min(map(shapes.batch, stages), default=1))
    is_product = any(r.op == "add" and is_contraction(r) for r in kernel.reductions)
    if isinstance(target, Cpu):
        most = costs.LIGHT_ITERATION if is_product else _CACHED_STEP
        return work <= _CALL or (batch >= _FEWEST_TASKS and work <= most * batch)
    chain = _mean(scop.region.pieces, lambda piece: _chain(piece, ordered))
    in_blocks = chain + work / (_OPERATIONS * min(batch, target.multiprocessors))
    return in_blocks <= _LAUNCH + work / (_OPERATIONS * target.multiprocessors * (_TUNED if is_product else 1))
