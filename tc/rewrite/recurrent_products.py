"""Makes each step of a recurrent layer one kernel: a product with the state, whose epilogue makes the next state.

Two things stand in the way. The gates are slices of one product, so an element of the state needs several of its
elements: the product is cut into siblings. And the state cannot be overwritten while other blocks still multiply by it:
the steps are written out in pairs, the first of which puts the state in a second buffer.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tc.analysis.contraction import is_contraction
from tc.ir import build, walk
from tc.ir.expr import Expr, Load, Tensor, axis
from tc.ir.program import (
    Loop,
    Map,
    Node,
    Program,
    Reduce,
    Statement,
    Step,
    Update,
    reads,
    statements,
    steps,
)
from tc.options import Gpu
from tc.rewrite.device import Device
from tc.rewrite.two_buffers import can_pair, in_pairs, replaced

_MOST_SLICES = 4
_LEAST_WEIGHTS = 1 << 16  # with fewer, a block for each sequence runs the whole loop


def recurrent_products(program: Program, device: Device) -> Program:
    pays = isinstance(device.target, Gpu) and device.options.fuse  # a CPU's launches cost next to nothing
    return replace(program, body=tuple(_region(program.body))) if pays else program


def _region(body: Iterable[Node]) -> Iterator[Step]:
    for step in steps(body):
        if not isinstance(step, Loop):
            yield step
        elif _is_recurrent(step):
            yield from in_pairs(step, _sliced(list(statements([step])), [carry.next for carry in step.carries]))
        else:
            yield replace(step, body=tuple(_region(step.body)))


def _is_recurrent(loop: Loop) -> bool:
    """Whether it has a known length, and its products are all of a state that each step replaces."""
    if not can_pair(loop):
        return False
    members, states = list(statements([loop])), replaced(loop)
    products = [s for s in members if isinstance(s, Reduce)]
    recurrent = all(s.op == "add" and is_contraction(s) and not states.isdisjoint(reads(s)) for s in products)
    large = sum(t.size for s in products for t in reads(s) if t not in states) >= _LEAST_WEIGHTS
    return recurrent and large


def _sliced(body: list[Statement], needed: Sequence[Tensor]) -> list[Statement]:
    """Cuts each value that is read only in slices, from the last back, so that the cuts reach the products."""
    for position in reversed(range(len(body))):
        s, later = body[position], body[position + 1 :]
        if (
            isinstance(s, Update)
            or s.target in needed
            or any(isinstance(u, Update) and u.base is s.target for u in later)
        ):
            continue
        loads = [load for reader in later for load in walk.loads(*reader.expressions) if load.tensor is s.target]
        for n in range(len(s.axes)):
            if loads and not walk.has_checks(*s.expressions) and (length := _slice_length(loads, n)):
                body[position:] = _cut(s, n, length, later)
                break
    return body


def _slice_length(loads: Sequence[Load], n: int) -> int | None:
    """If subscript `n` is always an axis of one length plus a multiple of that, and a few such make up the whole."""
    whole, forms = loads[0].tensor.shape[n], [build.linear(load.subscripts[n]) for load in loads]
    terms = {(term.bounds, factor) for form in forms for term, factor in form.terms.items()}
    if len(terms) != 1 or any(len(form.terms) != 1 for form in forms):
        return None
    (((least, most), factor),) = terms
    length = most + 1
    starts = {form.constant for form in forms}
    few = least == 0 and factor == 1 and 1 < length < whole <= _MOST_SLICES * length
    return length if few and whole % length == 0 and starts == set(range(0, whole, length)) else None


def _cut(s: Map | Reduce, n: int, length: int, later: Sequence[Statement]) -> list[Statement]:
    own, shape = axis(s.axes[n].name, length), (*s.target.shape[:n], length, *s.target.shape[n + 1 :])
    slices = [
        replace(
            s.rewritten(given={s.axes[n]: build.add(own, start)}),
            target=replace(s.target, shape=shape),
            axes=(*s.axes[:n], own, *s.axes[n + 1 :]),
        )
        for start in range(0, s.target.shape[n], length)
    ]

    def from_slice(node: Expr) -> Expr | None:
        if not isinstance(node, Load) or node.tensor is not s.target:
            return None
        at, start = list(node.subscripts), build.linear(node.subscripts[n]).constant
        at[n] = build.sub(at[n], start)
        return build.load(slices[start // length].target, at)

    return [*slices, *(reader.rewritten(from_slice) for reader in later)]
