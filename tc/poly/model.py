"""Expressions as isl sets and piecewise affine functions."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import islpy as isl

from tc.ir import build, walk
from tc.ir.dtypes import BOOL, I64
from tc.ir.expr import COMPARISONS, Cast, Check, Const, Expr, Load, Op, Select, Var
from tc.ir.program import Range

_MOST_PIECES = 32  # past this a value is taken as opaque, since isl's time grows with the product of the pieces


def _is_affine(node: Expr) -> bool:
    """Whether the node's own operation is one that isl can follow."""
    if node.dtype.is_float or any(child.dtype.is_float for child in node.children):
        return False
    # Sums in int64 are subscripts, which the language says never overflow.
    if node.wraps and not (isinstance(node, Op) and node.dtype is I64):
        return isinstance(node, Cast) and node.dtype is BOOL
    match node:
        case Select(condition, Load(), Const()) if condition.checked:
            return False  # a checked read is data, and following its subscripts would double the pieces at each level
        case Op("mul", (a, b)):
            return isinstance(a, Const) or isinstance(b, Const)
        case Op("div" | "mod", (_, b)):
            return bool(build.known(b))
        case Op("and" | "or" | "xor"):
            return node.dtype is BOOL
        case Op(name):
            return name in COMPARISONS or name in ("add", "sub", "neg", "min", "max", "abs", "not")
    return isinstance(node, Const | Cast | Select | Check)


def _followed(node: Expr) -> Sequence[Expr]:
    if isinstance(node, Select) and node.then is node.otherwise:
        return (node.then,) if _is_affine(node) else ()
    return node.children if _is_affine(node) else ()


def _integer(value: int) -> isl.Val:
    return isl.Val(str(value))


def _constant(value: int) -> isl.PwAff:
    return isl.PwAff(f"{{ [({value})] }}")


class Model:
    """Each variable, and each node that is not affine (data, `i * j`, a float comparison), is an isl parameter.

    Equal nodes are one parameter. To relate two iterations, substitute other variables into one of them.
    A `Check` is the condition that it tests.
    """

    def __init__(self, opaque: Iterable[Expr] = ()) -> None:
        """The nodes in `opaque` are parameters too, though isl could follow them."""
        self._whole = set(opaque)
        self.symbols: dict[Expr, str] = {}
        self.context: isl.Set = isl.Set("{ : }")  # the bounds of every symbol met so far
        self._values: dict[Expr, isl.PwAff] = {}
        self._conditions: dict[Expr, isl.Set] = {}

    @property
    def opaque(self) -> list[Expr]:
        """The symbols that are not variables."""
        return [symbol for symbol in self.symbols if not isinstance(symbol, Var)]

    def value(self, e: Expr) -> isl.PwAff:
        """Of an integer or a `bool`."""
        self._translate(e)
        if e not in self._values:
            truth = self._conditions[e]
            ones, zeros = _constant(1).intersect_params(truth), _constant(0).intersect_params(truth.complement())
            self._values[e] = ones.union_add(zeros)
        return self._values[e]

    def condition(self, e: Expr) -> isl.Set:
        """Where `e` is true, or not 0."""
        self._translate(e)
        if e not in self._conditions:
            self._conditions[e] = self._values[e].non_zero_set()
        return self._conditions[e]

    def where(self, ranges: Iterable[Range] = (), conditions: Iterable[Expr] = ()) -> isl.Set:
        """The points of `ranges` at which all of `conditions` hold, within the bounds of the symbols met so far."""
        parts = [self.condition(c) for c in conditions]
        for r in ranges:
            index = self.value(r.index)
            parts += [self.value(r.lo).le_set(index), index.lt_set(self.value(r.hi))]
        return functools.reduce(isl.Set.intersect, parts, self.context)

    def witness(self, points: isl.Set) -> dict[Expr, int] | None:
        """The symbols' values at one point, or `None` if there is none."""
        points = points.intersect(self.context)
        if points.is_empty():
            return None
        point = points.sample_point()
        position = {name: n for name, (_, n) in points.get_var_dict().items()}
        return {
            symbol: int(point.get_coordinate_val(isl.dim_type.param, position[name]).to_str())
            for symbol, name in self.symbols.items()
        }

    def as_set(self, points: isl.Set, dims: Sequence[Var], name: str) -> isl.Set:
        """`points` with `dims` turned from parameters into the coordinates of the tuple `name`."""
        for var in dims:
            self.value(var)
        points = points.intersect(self.context).from_params()
        for n, var in enumerate(dims):
            at = points.find_dim_by_name(isl.dim_type.param, self.symbols[var])
            points = points.move_dims(isl.dim_type.set, n, isl.dim_type.param, at, 1)
        return points.set_tuple_name(name)

    def _translate(self, root: Expr) -> None:
        if root in self._values or root in self._conditions:
            return
        known = self._values.keys() | self._conditions.keys()
        for node in walk.nodes(root, stop=known, children=lambda n: () if n in self._whole else _followed(n)):
            result = self._apply(node) if self._sees_into(node) else None
            if isinstance(result, isl.Set) and result.n_basic_set() <= _MOST_PIECES:
                self._conditions[node] = result
            elif isinstance(result, isl.PwAff) and result.n_piece() <= _MOST_PIECES:
                self._values[node] = result
            else:
                self._values[node] = self._symbol(node)

    def _sees_into(self, node: Expr) -> bool:
        return _is_affine(node) and node not in self._whole

    def _symbol(self, node: Expr) -> isl.PwAff:
        name = self.symbols[node] = f"p{len(self.symbols)}"
        least, most = node.bounds
        self.context = self.context.intersect(isl.Set(f"[{name}] -> {{ : {least} <= {name} <= {most} }}"))
        return isl.PwAff(f"[{name}] -> {{ [({name})] }}")

    def _apply(self, node: Expr) -> isl.PwAff | isl.Set:
        match node:
            case Const(value):
                return _constant(int(value))
            case Cast(value, dtype):
                return self.condition(value) if dtype is BOOL else self.value(value)
            case Check(value, extent):
                return self.value(value).nonneg_set().intersect(self.value(value).lt_set(_constant(extent)))
            case Select(_, then, otherwise) if then is otherwise:  # it is there for the checks in its condition
                return self.value(then)
            case Select(condition, then, otherwise):
                yes = self.condition(condition)
                no = yes.complement()
                if node.dtype is BOOL:
                    return yes.intersect(self.condition(then)).union(no.intersect(self.condition(otherwise))).coalesce()
                return self.value(then).intersect_params(yes).union_add(self.value(otherwise).intersect_params(no))
            case Op("not", (a,)):
                return self.condition(a).complement()
            case Op("and" | "or" | "xor" as name, args):
                p, q = map(self.condition, args)
                every, some = p.intersect(q), p.union(q)
                return {"and": every, "or": some}[name] if name != "xor" else some.subtract(every)
        assert isinstance(node, Op)
        return self._arithmetic(node)

    def _arithmetic(self, node: Op) -> isl.PwAff | isl.Set:
        a, b = self.value(node.args[0]), self.value(node.args[-1])
        if node.name in ("div", "mod"):
            divisor = build.known(node.args[1]) or 1
            quotient = (a if divisor > 0 else a.neg()).scale_down_val(_integer(abs(divisor))).floor()
            return quotient if node.name == "div" else a.sub(quotient.scale_val(_integer(divisor)))
        if node.name in ("neg", "abs"):
            return a.neg() if node.name == "neg" else a.max(a.neg())
        result: isl.PwAff | isl.Set = getattr(a, f"{node.name}_set" if node.name in COMPARISONS else node.name)(b)
        return result


def follows(roots: Sequence[Expr], indices: Sequence[Var]) -> bool:
    """Whether all that isl cannot see into is the same for every value of the indices."""
    model = Model()
    for root in roots:
        model.value(root)
    return set(indices).isdisjoint(walk.variables(*model.opaque))


def is_affine(*roots: Expr) -> bool:
    """Whether isl can follow all of these expressions, which make no check."""
    return all(
        (isinstance(n, Var) and not n.dtype.is_float) or (_is_affine(n) and not n.checked) for n in walk.nodes(*roots)
    )
