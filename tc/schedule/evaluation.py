"""Orders the loads and arithmetic of some expressions, and names what they share."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from tc.ir import build, walk
from tc.ir.build import Linear
from tc.ir.expr import Check, Expr, Load, Select, Var
from tc.loops import Array, Element, If
from tc.schedule.builder import Builder

Known = dict[Expr, Expr]  # what stands for each node that has been evaluated

_DEEPEST = 6  # an expression nested deeper than this is given a name
_LARGEST_TERNARY = 24  # nodes in the sides of a guarded read that is written as ?: rather than as an if


class Evaluation:
    """One call of `Emitter.values`. Loads and guarded reads go out in waves, each as early as it can."""

    def __init__(self, builder: Builder, roots: Sequence[Expr], known: Known, keep: set[Expr]) -> None:
        self.builder, self.roots, self.keep = builder, roots, keep
        self.done = dict(known)
        self.offsets: dict[Expr, Linear] = {}
        self.depth: dict[Expr, int] = {}
        self.lazy = self._lazy_selects()
        self.order = list(walk.nodes(*roots, stop=known, children=self._needs))
        self.uses = Counter([*roots, *(child for node in self.order for child in self._needs(node))])

    def _lazy_selects(self) -> set[Expr]:
        """Those with a side that must not be evaluated unless it is taken."""
        risky: set[Expr] = set()
        lazy: set[Expr] = set()
        certain = set(walk.nodes(*self.roots, stop=self.done, children=walk.always_evaluated))
        for node in walk.nodes(*self.roots, stop=self.done):
            if isinstance(node, Select) and not risky.isdisjoint((node.then, node.otherwise)):
                lazy.add(node)
            unsafe = isinstance(node, Check) or (isinstance(node, Load) and not self.builder.may_speculate(node))
            if node not in certain and (unsafe or not risky.isdisjoint(node.children)):
                risky.add(node)
        return lazy

    def _offset(self, load: Load) -> Linear:
        if load not in self.offsets:
            self.offsets[load] = self.builder.place(load.tensor).offset(load.subscripts)
        return self.offsets[load]

    def _needs(self, node: Expr) -> Sequence[Expr]:
        if isinstance(node, Load):
            return list(self._offset(node).terms)
        return node.children[:1] if node in self.lazy else node.children

    def run(self) -> Known:
        wave: dict[Expr, int] = {}
        waves: dict[int, list[Expr]] = defaultdict(list)
        for node in self.order:
            waits = isinstance(node, Load) or node in self.lazy
            wave[node] = max((wave.get(child, 0) for child in self._needs(node)), default=0) + waits
            if waits:
                waves[wave[node]].append(node)
        for _, nodes in sorted(waves.items()):
            self._compute([child for node in nodes for child in self._needs(node)])
            self._load([node for node in nodes if isinstance(node, Load)])
            self._branch([node for node in nodes if isinstance(node, Select)])
        self._compute(self.roots)
        return self.done

    def _compute(self, roots: Sequence[Expr]) -> None:
        for node in list(walk.nodes(*roots, stop=self.done)):
            value = node.rebuilt([self.done[child] for child in node.children])
            self.depth[node] = 1 + max((self.depth.get(child, 0) for child in node.children), default=0)
            self._record(node, value)

    def _record(self, node: Expr, value: Expr) -> None:
        shared = self.uses[node] > 1 and not (isinstance(value, Element) and value.array.space == "register")
        if shared or node in self.keep or self.depth.get(node, 0) > _DEEPEST:
            value, self.depth[node] = self.builder.let(value), 0
        self.done[node] = value

    def _load(self, loads: Sequence[Load]) -> None:
        by_array: dict[Array, list[Load]] = defaultdict(list)
        for load in loads:
            by_array[self.builder.place(load.tensor).array].append(load)
        for array, group in by_array.items():
            offsets = self.builder.evaluate_offsets([self.offsets[load] for load in group], self.done)
            self.done.update(zip(group, self.builder.read(array, offsets)))

    def _branch(self, selects: Sequence[Select]) -> None:
        by_condition: dict[Expr, list[Select]] = defaultdict(list)
        for select in selects:
            by_condition[select.condition].append(select)
        for condition, group in by_condition.items():
            if len(group) == 1 and (sides := self._as_trees(group[0].children[1:])):
                self.done[group[0]] = self.builder.let(Select(self.done[condition], *sides))
                continue
            cells = [Element(self.builder.registers("chosen", select.dtype), build.const(0)) for select in group]
            sides_code = []
            for side in ([s.then for s in group], [s.otherwise for s in group]):
                with self.builder.block() as code:
                    done = Evaluation(self.builder, side, self._named(), set()).run()
                    for cell, root in zip(cells, side):
                        self.builder.assign(cell, done[root])
                sides_code.append(tuple(code))
            self.builder.emit(If(self.done[condition], *sides_code))
            self.done.update(zip(group, cells))

    def _named(self) -> Known:
        """What has been evaluated and is cheap to mention again."""
        return {node: value for node, value in self.done.items() if isinstance(value, Var | Element)}

    def _as_trees(self, sides: Sequence[Expr]) -> list[Expr] | None:
        """The sides with their loads in place, if they are small enough to write out with no names."""
        trees: Known = {}
        sizes: dict[Expr, int] = {}

        def parts(node: Expr) -> Sequence[Expr]:
            if isinstance(self.done.get(node), Var | Element):
                return ()
            return list(self._offset(node).terms) if isinstance(node, Load) else node.children

        for node in walk.nodes(*sides, children=parts):
            sizes[node] = 1 + sum(sizes[part] for part in parts(node))
            if sizes[node] > _LARGEST_TERNARY:
                return None
            if isinstance(self.done.get(node), Var | Element):
                trees[node] = self.done[node]
            elif isinstance(node, Load):
                (offset,) = self.builder.evaluate_offsets([self.offsets[node]], trees)
                trees[node] = Element(self.builder.place(node.tensor).array, offset.expr())
            else:
                trees[node] = node.rebuilt([trees[child] for child in node.children])
        return [trees[side] for side in sides]
