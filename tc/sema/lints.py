"""Warnings about statements that are legal, and probably not what their author meant."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from tc.ir import build, walk
from tc.ir.expr import Expr
from tc.sema.accesses import ALWAYS
from tc.sema.expressions import Evaluator, Selection
from tc.sema.nodes import Access, Index, Read
from tc.sema.stores import Store
from tc.sema.values import Scalar
from tc.sema.wording import one_slip, quoted, shown
from tc.syntax import tree


def check(ev: Evaluator, store: Store, selections: Sequence[Selection]) -> None:
    reduced = {r.index.name for r in store.reduced}
    if reduced:
        _misspelt_index(store, reduced)
    if reduced and store.combiner == "add":
        _repeated_term(ev, store)
    if selections:
        _scan(ev, store, selections)


def _terms(root: tree.Node) -> Iterator[tree.Node]:
    def is_sum(node: tree.Node) -> bool:
        return isinstance(node, tree.Infix) and node.ops[0] in "+-"

    pending, seen = [root], set()
    while pending and is_sum(root):
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            if is_sum(node):
                pending += reversed(node.children)
            else:
                yield node


def _repeated_term(ev: Evaluator, store: Store) -> None:
    left = store.domain.ranges.keys()
    uses = {term: ev.value(term, ALWAYS).uses for term in _terms(store.statement.value)}
    summed = sorted({index for use in uses.values() for index in use.indices - left})
    for term, use in uses.items():
        if summed and use.reads and use.indices <= left:
            index = shown(summed[0])
            problem = f"{quoted(term.span)} has no reduction index, so it is added once for every value of `{index}`"
            remedy = "add it in a statement of its own, times the number of values if that is meant"
            store.frame.warn(term.span, "term", f"{problem}; {remedy}")
            return


def _scan(ev: Evaluator, store: Store, selections: Sequence[Selection]) -> None:
    tensor = store.frame.tensors[store.name].tensor
    indices = {r.index for r in store.domain.ranges.values()}
    window = {r.index for r in store.reduced if r.constant}

    def step(read: Expr, written: Expr) -> int | None:
        """How much later than this point the element that is read gets written; only its sign matters."""
        factors = [factor for term, factor in build.linear(written).terms.items() if term in indices]
        difference = build.sub(read, written)
        offset = build.known(difference)
        if offset is None:  # a window, as in `h(t - k)`, counts by its latest element
            is_window = factors in ([1], [-1]) and window.issuperset(build.linear(difference).terms)
            return build.mul(difference, factors[0]).bounds[1] if is_window else None
        if offset and (len(factors) != 1 or offset % factors[0]):
            return None
        return offset and offset // factors[0]

    # From the accesses, not the value: the arguments of a call are no longer part of that.
    own = [v for (node, _), v in ev.memo.values.items() if isinstance(node, Access | Read) and node.name == store.name]
    elements = [value.expr if isinstance(value, Scalar) else value.element(value.variables).expr for value in own]
    reads = [load for load in walk.loads(*elements) if load.tensor is tensor]
    steps = [[step(read, s.position) for read, s in zip(load.subscripts, selections)] for load in reads]
    fixed = [n for n, selection in enumerate(selections) if not selection.uses.indices and not selection.kept]
    steps = [row for row in steps if all(row[n] == 0 for n in fixed)]  # the others read what this never writes
    steps = [row for row in steps if any(s != 0 for s in row)]  # the element itself is neither earlier nor later
    along_one = any(all(s is not None and s < 0 for s in column) for column in zip(*steps))
    along_several = all(all(s is not None and s <= 0 for s in row) for row in steps)
    if steps and (along_one or along_several):
        problem = f"this reads `{store.name}` as it was before the statement, not the elements that it has just written"
        remedy = f"for a scan use a `for` loop; for a shift, read from a copy of `{store.name}` under another name"
        store.frame.warn(store.target.span, "scan", f"{problem}; {remedy}")


def _misspelt_index(store: Store, reduced: set[str]) -> None:
    nodes = list(tree.walk(store.statement))
    mentions = [node for node in nodes if isinstance(node, Index)]
    counts = Counter([*(m.name for m in mentions), *(node.name.id for node in nodes if isinstance(node, tree.In))])
    for mention in (m for m in mentions if m.name in reduced and counts[m.name] == 1):
        near = [other for other in counts if len(other) >= 3 and one_slip(mention.name, other)]
        if not near:
            continue
        accesses = [list(tree.walk(*node.items)) for node in nodes if isinstance(node, Access | tree.Subscripted)]
        innermost = min((inside for inside in accesses if mention in inside), key=len, default=[])
        beside = {node.name for node in innermost if isinstance(node, Index)}
        for other in (other for other in near if other not in beside):
            problem = f"the index `{mention.name}` appears only here, so it is reduced over; did you mean `{other}`?"
            store.frame.warn(mention.span, "spelling", f"{problem} If not, give it a name less like that one")
