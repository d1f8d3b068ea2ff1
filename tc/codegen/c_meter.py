"""Decides where a task counts its work, so that a long one can be interrupted and a short one pays nothing.

Work is in simple instructions. A task takes it from its thread's `tc_meter`, and when it finds that empty, asks
`kernels/cpu/pool.c` whether to go on. Asking is a call, so it is kept out of innermost loops, and comes only between
iterations: a loop that might have been long, but runs once, does not even look.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from tc.ir import build, walk
from tc.ir.dtypes import I64
from tc.ir.expr import Check, Expr, Op
from tc.ir.words import MATH
from tc.loops import For, If, Instruction, operands

# The most work between two looks at the meter. It takes a few tenths of a second at worst.
_PIECE = 1 << 26
_SLOW = 64  # for each lane of what may be a call to the C library, a division or a miss in the cache
_ITERATED = ("erfinv", "erfcinv", "normcdfinv", "cyl_bessel_i0", "cyl_bessel_i1")  # see `kernels/host_math.h`
# A loop whose length varies is counted at its longest up to this. Past it, the meter would run out needlessly often.
_LARGEST_GUESS = 1 << 13


@dataclass(frozen=True, kw_only=True)
class Counted(For):
    """It counts all its work beforehand; or that of each piece, and looks between them; or that of each iteration."""

    when: Literal["beforehand", "pieces", "iterations"]
    each: int  # the work of an iteration, without what its inner loops count

    @property
    def piece(self) -> int:
        """In iterations."""
        return max(_PIECE // self.each, 1)


class Metered(NamedTuple):
    body: tuple[Instruction, ...]
    most: int
    uncounted: int  # the most that its loops do not count for themselves
    exact: bool = True  # that much is always done


def metered(task: tuple[Instruction, ...]) -> Metered:
    """A task that cannot be long is left as it is."""
    found = _body(task, 1)
    return found if found.most > _PIECE else Metered(task, found.most, found.most)


def _body(body: Iterable[Instruction], lanes: int) -> Metered:
    parts = [Metered((), 1, 1)]
    for instruction in body:
        own = sum(_cost(node, lanes) for node in walk.nodes(*operands(instruction)))
        parts += [Metered((), own, own), _instruction(instruction, lanes)]
    bodies, most, uncounted, exact = zip(*parts)
    return Metered(tuple(itertools.chain(*bodies)), sum(most), sum(uncounted), all(exact))


def _cost(e: Expr, lanes: int) -> int:
    name = e.name if isinstance(e, Op) else None
    if name in _ITERATED:
        return 16 * _SLOW * lanes
    slow = name in ("div", "mod") or (name in MATH and name != "fma") or isinstance(e, Check)
    return _SLOW * lanes if slow else 1


def _instruction(instruction: Instruction, lanes: int) -> Metered:
    """Without its own expressions."""
    match instruction:
        case If(condition):
            yes, no = _body(instruction.then, lanes), _body(instruction.otherwise, lanes)
            branch = If(condition, yes.body, no.body)
            return Metered((branch,), yes.most + no.most, yes.uncounted + no.uncounted, yes.exact and no.exact)
        case For() if instruction.lanes:
            inside = _body(instruction.body, instruction.var.extent)
            return inside._replace(body=(replace(instruction, body=inside.body),))
        case For():
            return _loop(instruction, _body(instruction.body, lanes))
    return Metered((instruction,), 0, 0)


def _loop(loop: For, inside: Metered) -> Metered:
    distance = build.sub(build.cast(loop.hi, I64), build.cast(loop.lo, I64))
    fewest, trips = (max(0, -(-end // loop.step)) for end in distance.bounds)
    trips = min(trips, loop.most or trips)
    most, each, exact = trips * inside.most, inside.uncounted, inside.exact and fewest == trips and not loop.going
    loop = replace(loop, body=inside.body)
    counted = functools.partial(Counted, **vars(loop), each=each)
    if most > _PIECE and (each < inside.most or loop.going):  # its last iteration is left to whatever holds it
        return Metered((counted(when="iterations"),), most, each, False)
    if most > _PIECE or (not exact and trips * each > _LARGEST_GUESS):
        return Metered((counted(when="pieces" if most > _PIECE else "beforehand"),), most, 0)
    return Metered((loop,), most, trips * each, exact)
