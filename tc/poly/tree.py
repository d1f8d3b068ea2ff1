"""A schedule as loops with roles, and no isl objects: what the polyhedral mapping lowers for either device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from tc.ir.expr import Expr, Tensor, Var
from tc.loops import Waves
from tc.poly.region import Action

Role = Literal["wavefront", "tiles", "steps", "points", "serial"]


@dataclass(frozen=True)
class Line:
    """`lo <= index < hi`, if `guard` holds. These may use the indices of the lines before."""

    index: Var
    lo: Expr
    hi: Expr
    guard: Expr
    width: int | None  # at least `hi - lo`; `None` if a launch scalar sets it


@dataclass(frozen=True)
class Band:
    role: Role
    lines: tuple[Line, ...]
    body: tuple[Tree, ...]
    flag: Tensor | None = None  # it ends after a step in which no `Run` sets an element of this

    @property
    def is_copy(self) -> bool:
        return all(isinstance(node, Run) and node.is_copy for node in self.body)


@dataclass(frozen=True)
class When:
    condition: Expr
    body: tuple[Tree, ...]


@dataclass(frozen=True)
class Local:
    """These tensors belong to one tile or one point: shared memory or cache for the first, registers for the second."""

    owner: Role
    tensors: tuple[Tensor, ...]
    body: tuple[Tree, ...]


@dataclass(frozen=True)
class Run:
    """One point of a piece, if `guard` holds."""

    actions: tuple[Action, ...]
    private: tuple[Tensor, ...]
    point: Mapping[Expr, Expr]
    guard: Expr
    is_copy: bool = False  # of a footprint
    flags: tuple[tuple[Tensor, Expr], ...] = ()  # each loop's flag that it writes, and a read of that element


Tree = Band | When | Local | Run


@dataclass(frozen=True)
class Launch:
    body: tuple[Tree, ...]
    waves: Waves | None
    written: tuple[Tensor, ...]  # by it or by the other launches of its nest
    description: str  # the schedule tree


def nodes(body: Iterable[Tree]) -> Iterator[Tree]:
    for node in body:
        yield node
        if not isinstance(node, Run):
            yield from nodes(node.body)
