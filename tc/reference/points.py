"""Evaluates expressions at many points at once.

A mapped call runs its callee once, on a batch of argument sets. So every value has a leading batch axis, of length 1
if it is the same for the whole batch, and `MEMBER` is the index along it.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tc.diagnostics import BoundsError, CallSite, InternalError
from tc.ir import walk
from tc.ir.expr import Cast, Check, Const, Expr, Load, Op, Select, Tensor, Var
from tc.reference import operators
from tc.reference.operators import Array

MEMBER = Var("member")


@dataclass(frozen=True)
class Frame:
    """The state of a batch of calls."""

    size: int
    values: dict[Tensor | Var, Array]
    calls: tuple[CallSite, ...] = ()


@dataclass(frozen=True)
class Points:
    """The values of some indices, `MEMBER` among them, which broadcast to `shape`."""

    shape: tuple[int, ...]
    indices: dict[Var, Array]

    def spread(self, value: Array) -> Array:
        return np.broadcast_to(value, self.shape)

    def where(self, mask: Array) -> Points:
        """Those at which `mask` holds, as a list."""
        mask = self.spread(mask)
        return Points((int(mask.sum()),), {index: self.spread(at)[mask] for index, at in self.indices.items()})


def take(value: Array, members: Array) -> Array:
    """The part of a batched value that belongs to some members."""
    return value if len(value) == 1 else value[members]


@functools.lru_cache(maxsize=256)
def _schedule(roots: tuple[Expr, ...]) -> tuple[list[Expr], Counter[Expr]]:
    """The nodes in order, and how many readers each has. Conditions and checked values get one more, for `_audit`."""
    order = list(walk.nodes(*roots))
    readers = Counter([*roots, *(child for node in order for child in node.children)])
    readers.update(node.children[0] for node in order if isinstance(node, Select | Check))
    return order, readers


def values(roots: Sequence[Expr], frame: Frame, points: Points) -> list[Array]:
    """Each broadcasts to the points' shape.

    Nothing traps, so both sides of a select are computed everywhere, and faults count only where they were reached.
    """
    order, readers = _schedule(tuple(roots))
    unread = dict(readers)
    known: dict[Expr, Array] = {}
    faults: dict[Expr, Array] = {}
    with np.errstate(all="ignore"):
        for node in order:
            known[node], fault = _value(node, [known[child] for child in node.children], frame, points)
            if fault is not None and fault.any():
                faults[node] = fault
            for child in node.children:
                unread[child] -= 1
                if not unread[child]:
                    del known[child]
    if faults:
        _audit(roots, order, known, faults, frame)
    return [known[root] for root in roots]


def _value(node: Expr, operands: list[Array], frame: Frame, points: Points) -> tuple[Array, Array | None]:
    """The node's value, and where evaluating it would be a fault."""
    match node:
        case Const(value):
            return np.asarray(value, node.dtype.numpy), None
        case Var():
            return points.indices[node] if node in points.indices else _read(frame.values[node], [], points), None
        case Op(name):
            return operators.apply(name, operands, node.dtype), None
        case Cast(value):
            return operators.convert(operands[0], value.dtype, node.dtype), None
        case Select():
            return np.where(*operands), None
        case Check(_, extent):
            outside = _outside(operands[0], extent)
            return ~outside, outside
        case Load(tensor):
            return _load(frame.values[tensor], operands, points)
    raise InternalError(f"reference: cannot evaluate a {type(node).__name__}")


def _outside(subscript: Array, extent: int) -> Array:
    return np.asarray((subscript < 0) | (subscript >= extent))


def _read(array: Array, subscripts: Sequence[Array], points: Points) -> Array:
    return np.asarray(array[(points.indices[MEMBER] if len(array) > 1 else 0, *subscripts)])


def _load(array: Array, subscripts: list[Array], points: Points) -> tuple[Array, Array | None]:
    if not array.size:
        return np.zeros((), array.dtype), np.asarray(True)
    fault: Array | None = None
    for n, extent in enumerate(array.shape[1:]):
        outside = _outside(subscripts[n], extent)
        if outside.any():
            fault = outside if fault is None else fault | outside
            subscripts[n] = np.where(outside, 0, subscripts[n])
    return _read(array, subscripts, points), fault


def _audit(
    roots: Sequence[Expr], order: list[Expr], known: dict[Expr, Array], faults: dict[Expr, Array], frame: Frame
) -> None:
    """Raises for the first fault at a point where lazy evaluation would have reached it."""
    leading = set(faults)
    for node in order:
        if not leading.isdisjoint(node.children):
            leading.add(node)
    reached = {root: np.asarray(True) for root in roots}
    for node in reversed(order):
        if node not in leading:
            continue
        here = reached[node] if node in faults else reached.pop(node)
        for n, child in enumerate(node.children):
            if child in leading:
                taken = here & (known[node.condition] == (n == 1)) if isinstance(node, Select) and n else here
                reached[child] = reached[child] | taken if child in reached else taken
    for node, fault in faults.items():
        failed = fault & reached[node]
        if failed.any():
            raise _error(node, known, failed, frame)


def _error(node: Expr, known: dict[Expr, Array], failed: Array, frame: Frame) -> Exception:
    if isinstance(node, Load):
        return InternalError(f"reference: a read of {node.tensor.name} is out of bounds, and was not checked")
    assert isinstance(node, Check)
    value = int(np.broadcast_to(known[node.value], failed.shape)[failed][0])
    site = replace(node.site, origin=node.site.origin.called_from(*frame.calls))
    return BoundsError(str(value + site.start).join(site.message(node.extent)))
