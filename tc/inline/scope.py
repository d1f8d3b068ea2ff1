"""What a callee's symbols stand for in the flat program.

Where a call's guard is false its statements still run, on zeros and with their checks silenced. So the guard lands
on reads rather than around whole statements, just as if they had been written out, and a product stays a product.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from tc.diagnostics import CallSite, Origin
from tc.ir import build, walk
from tc.ir.expr import Check, Expr, Load, Site, Tensor, Var, axes_for, axis
from tc.ir.program import Node, Range, View, is_whole


def fresh(axes: Iterable[Var]) -> tuple[Var, ...]:
    return tuple(axis(a.name, a.extent) for a in axes)


@dataclass(frozen=True)
class Window:
    """A tensor of the callee. Its element `axes` is `tensor(*mapped, *subscripts)`, or 0 where `mask` is false."""

    tensor: Tensor
    mapped: tuple[Var, ...]  # those of the axes that map the enclosing calls which `tensor` has
    axes: tuple[Var, ...]
    subscripts: tuple[Expr, ...]
    mask: Expr = build.TRUE

    @classmethod
    def whole(cls, tensor: Tensor, mapped: tuple[Var, ...] = (), axes: tuple[Var, ...] | None = None) -> Window:
        axes = axes_for(tensor.shape[len(mapped) :]) if axes is None else axes
        return cls(tensor, mapped, axes, axes)

    @property
    def is_whole(self) -> bool:
        return self.mask is build.TRUE and is_whole(self.tensor.shape[len(self.mapped) :], self.axes, self.subscripts)

    @property
    def expressions(self) -> list[Expr]:
        return [*self.mapped, *self.subscripts, self.mask]

    def narrowed(self, axes: tuple[Var, ...], subscripts: Sequence[Expr]) -> Window:
        """The window whose element `axes` is this one's element `subscripts`."""
        mask, *composed = walk.rewrite_all([self.mask, *self.subscripts], None, dict(zip(self.axes, subscripts)))
        return replace(self, axes=axes, subscripts=tuple(composed), mask=mask)


@dataclass(frozen=True)
class Scope:
    """The symbol table for inlining one call, or the body of one loop in it."""

    body: list[Node]  # where its statements go
    calls: tuple[CallSite, ...] = ()
    mapped: tuple[Var, ...] = ()  # the axes that map this call and those around it, outermost first
    guard: Expr = build.TRUE
    windows: dict[Tensor, Window] = field(default_factory=dict)
    scalars: dict[Expr, Expr] = field(default_factory=dict)
    in_place: frozenset[Tensor] = frozenset()  # the values of `inout` parameters that updates alone lead through
    names: dict[Tensor, str] = field(default_factory=dict)  # what the caller binds a result to
    sites: dict[Site, Site] = field(default_factory=dict)

    def origin(self, origin: Origin) -> Origin:
        return origin.called_from(*self.calls) if self.calls else origin

    def mapped_in(self, *roots: Expr) -> tuple[Var, ...]:
        """The mapped axes that these flat expressions depend on."""
        used = set(walk.variables(*roots)) if self.mapped else ()
        return tuple(a for a in self.mapped if a in used)

    def guarded(self, value: Expr) -> Expr:
        return build.select(self.guard, value, build.const(0, value.dtype))

    def read(self, window: Window, subscripts: Sequence[Expr]) -> Expr:
        element = window.narrowed((), subscripts)
        value = build.load(window.tensor, (*element.mapped, *element.subscripts))
        safe = build.in_bounds(value.children, window.tensor.shape)
        return build.select(element.mask, value if safe else self.guarded(value), build.const(0, value.dtype))

    def flat(self, roots: Sequence[Expr], indices: dict[Expr, Expr]) -> list[Expr]:
        """The callee's expressions in the flat program's terms, given what their indices have become."""
        done: dict[Expr, Expr] = {}
        for node in walk.nodes(*roots):
            children = [done[child] for child in node.children]
            match node:
                case Var():
                    done[node] = indices[node] if node in indices else self.scalars[node]
                case Load(tensor):
                    done[node] = self.read(self.windows[tensor], children)
                case Check(_, extent, site):
                    check = build.check(children[0], extent, self.site(site))
                    done[node] = check if check is build.TRUE else build.both(self.guard, check)
                case _:
                    done[node] = build.remake(node, children)
        return [done[root] for root in roots]

    def site(self, site: Site) -> Site:
        if site not in self.sites:
            self.sites[site] = replace(site, origin=self.origin(site.origin))
        return self.sites[site]

    def view(self, view: View, indices: dict[Expr, Expr]) -> Window:
        axes = fresh(view.axes)
        subscripts = self.flat(view.subscripts, indices | dict(zip(view.axes, axes)))
        return self.windows[view.tensor].narrowed(axes, subscripts)

    def ranges(self, ranges: Sequence[Range], indices: dict[Expr, Expr]) -> tuple[Range, ...]:
        """New ranges, whose indices are added to `indices`. One that varies is empty where the guard is false."""
        made = []
        for old in ranges:
            lo, hi = self.flat([old.lo, old.hi], indices)
            first, last = build.known(lo), build.known(hi)
            if first is None or last is None:
                # A failed check ends the call in an error, so only a real condition has to empty the range.
                conditional = not all(isinstance(part, Check) for part in build.conjuncts(self.guard))
                made.append(Range.between(old.index.name, lo, build.select(self.guard, hi, lo) if conditional else hi))
                indices[old.index] = made[-1].index
            else:
                made.append(Range.of(axis(old.index.name, max(0, last - first))))
                indices[old.index] = build.add(made[-1].index, first) if first else made[-1].index
        return tuple(made)
