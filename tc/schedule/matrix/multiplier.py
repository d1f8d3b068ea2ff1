"""What the ways of multiplying two tiles have in common."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from tc.analysis.contraction import Accumulation
from tc.ir.dtypes import DType
from tc.ir.expr import Expr
from tc.loops import Array
from tc.schedule.emitter import Emitter, Point
from tc.schedule.matrix.tiles import Fragment, SharedTile, TileLayout

Source = SharedTile | Array  # an array of registers is a left operand that `Multiplier.as_left` made


@dataclass(frozen=True)
class Step:
    """The tiles of one step along the depth, by operand."""

    left: Mapping[Expr, Source]
    right: Mapping[Expr, Source]
    batch: Point
    depth: int
    tail: int = 0  # if not 0, the last step has only this many terms, and then zeros
    is_whole: Expr | None = None  # with a tail: whether this is an earlier step


class Multiplier(Protocol):
    """Spreads a tile of `rows` by `columns` over `threads`, and accumulates into it."""

    @property
    def rows(self) -> int: ...

    @property
    def columns(self) -> int: ...

    @property
    def threads(self) -> int: ...

    @property
    def operand_registers(self) -> int:
        """That a thread needs for one left and one right operand."""

    def cycles(self, products: int) -> float:
        """A guess at what one unit of depth costs a multiprocessor, to compare tile sizes by."""

    def stored(self, operand: Expr) -> Expr:
        """The operand as it is kept in shared memory."""

    def lay_out(self, length: int, depth: int, dtype: DType, along_depth: bool) -> TileLayout:
        """For an operand that memory has contiguous along the depth, or not."""

    def fragment(self, emitter: Emitter, thread: Expr) -> Fragment: ...

    def multiply(
        self, emitter: Emitter, thread: Expr, accumulations: Sequence[Accumulation], totals: Fragment, step: Step
    ) -> None: ...

    def as_left(self, emitter: Emitter, fragment: Fragment, values: Array) -> Source:
        """A tile of results, whose rows no two warps share, as the left operand of another product."""

    def left_bytes(self, dtype: DType) -> int:
        """The shared memory that `as_left` takes."""
