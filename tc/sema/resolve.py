"""Resolves the names of one def, and reports what is wrong with it whatever its types and shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tc.diagnostics import MAX_NESTING, MAX_STATEMENTS, CompileError, Origin, Span
from tc.ir.words import BUILT_INS, CONSTANTS, DISCARD, DRAWS, ELEMENTS, PI
from tc.sema import matching
from tc.sema.builtins import check_arity
from tc.sema.definitions import Body, Constant, Definition, Scope
from tc.sema.names import WRITABLE, Kind, Names, check_rank
from tc.sema.nodes import TK_CALL, Access, Builtin, Callee, Conversion, DefParameter, Index, Read
from tc.sema.wording import quoted, suggestion
from tc.syntax import tree
from tc.syntax.lexer import TOO_DEEP

_error = CompileError.at


def resolve(definition: tree.Def, scope: Scope) -> Body:
    """The body of a def, with its names resolved."""
    return _Resolver(definition, scope).body()


class _Resolver:
    def __init__(self, definition: tree.Def, scope: Scope) -> None:
        self.definition = definition
        self.scope = scope
        self.names = Names(definition, lambda name: self.constant(name) is not None)
        self.kinds = self.names.kinds
        self.declared = {result.name for result in definition.results if result.type}
        self.existing = {name for name, kind in self.kinds.items() if kind not in (Kind.RESULT, Kind.TEMPORARY)}
        self.existing |= self.declared
        self.written: set[str] = set()
        self.uses: dict[Definition, tree.Node] = {}
        self.notices: dict[str, None] = {}
        # Of the statement in hand:
        self.lets: dict[str, tree.Node] = {}
        self.expanded: dict[str, tree.Node | None] = {}  # None while it is being resolved
        self.ranged: set[str] = set()
        self.whole: tuple[tree.Node, int] | None = None  # the right-hand side, and the number of targets
        self.places: list[tree.Node] = []  # the subscripts and `in` clauses that have been met
        self.pis: list[tree.Node] = []  # the uses of `pi` as the constant
        self.pi_is_index = False

    def body(self) -> Body:
        parameters = tuple(self.parameter(parameter) for parameter in self.definition.parameters)
        for statement in self.definition.body:  # a result's dimension may use a size that the body names
            match statement:
                case tree.Assignment(_, (tree.Target(_, tree.Name(_, name), None),), "=", value, ()):
                    if self.kinds.get(name) is not Kind.INOUT and self.names.writes[name] == 1:
                        self.lets[name] = value
        results = tuple(replace(result, type=self.type(result.type)) for result in self.definition.results)
        statements = self.block(self.definition.body)
        for result in results:
            if result.name not in self.written:
                near = suggestion(result.name, self.written).replace("did you mean", "was it meant by")
                raise _error(result.span, f"the result `{result.name}` is never written{near}")
            self.require_existing(result.name, result.span)
        sizes = frozenset(name for name, kind in self.kinds.items() if kind is Kind.SIZE)
        once = frozenset(name for name, writes in self.names.writes.items() if writes == 1)
        return Body(sizes, parameters, results, statements, once, self.uses, tuple(self.notices))

    def parameter(self, parameter: tree.Parameter) -> tree.Parameter:
        type_ = self.type(parameter.type)
        if type_ is None or parameter.default is None:
            return replace(parameter, type=type_)
        if parameter.inout or not all(isinstance(dimension, tree.Dots) for dimension in type_.dimensions):
            raise _error(parameter.span, f"`{parameter.name}` cannot have a default: only an immutable scalar can")
        for node in tree.walk(parameter.default):
            is_variable = isinstance(node, tree.Name) and node.id not in (*CONSTANTS, PI) and not self.constant(node.id)
            if isinstance(node, tree.AxisLength) or is_variable:
                raise _error(node.span, f"a default is a constant, so it cannot use {quoted(node.span)}")
        default = self.expression(parameter.default, 0)
        for node in tree.walk(default):
            if isinstance(node, TK_CALL | Access | Read | Index):
                raise _error(node.span, f"a default is a constant, so it cannot use `{node.name}`")
        return replace(parameter, type=type_, default=default)

    def type(self, type_: tree.Type | None) -> tree.Type | None:
        if type_ is None:
            return None
        dimensions = self.items(type_.dimensions, 0)
        for node in tree.walk(*dimensions):
            if isinstance(node, Index):
                sizes = [name for name, kind in self.kinds.items() if kind in (Kind.SIZE, Kind.PARAMETER)]
                problem = f"the size `{node.name}` does not appear bare in any parameter, so nothing decides it"
                raise _error(node.span, problem + suggestion(node.name, sizes))
            if isinstance(node, TK_CALL | Access | tree.Star | tree.Slice):
                raise _error(node.span, f"a dimension is a size name or a size expression, not {quoted(node.span)}")
        return replace(type_, dimensions=dimensions)

    def begin_statement(self) -> None:
        self.lets, self.expanded, self.ranged, self.whole = {}, {}, set(), None
        self.places, self.pis, self.pi_is_index = [], [], False

    def block(self, statements: Sequence[tree.Statement]) -> tuple[tree.Statement, ...]:
        resolved: list[tree.Statement] = []
        for statement in statements:
            self.begin_statement()
            if isinstance(statement, tree.Require):
                resolved.append(replace(statement, condition=self.expression(statement.condition, 0)))
            elif isinstance(statement, tree.For):
                resolved.append(self.loop(statement))
            else:
                resolved.append(self.assignment(statement))
        return tuple(resolved)

    def loop(self, loop: tree.For) -> tree.For:
        lo, hi = self.expression(loop.lo, 0), self.expression(loop.hi, 0)
        step = loop.step and self.expression(loop.step, 0)
        self.names.declare(loop.variable.id, Kind.LOOP, loop.variable.span)
        outside = self.existing
        self.existing = outside | {loop.variable.id}
        condition = loop.condition and self.expression(loop.condition, 0)
        body = self.block(loop.body)
        self.existing = outside
        del self.kinds[loop.variable.id]
        return replace(loop, lo=lo, hi=hi, body=body, step=step, condition=condition)

    def assignment(self, statement: tree.Assignment) -> tree.Assignment:
        for clause in statement.clauses:
            if not isinstance(clause, tree.Exists):
                name = clause.name.id
                self.names.check_free(name, Kind.WHERE, clause.name.span)
                if name in self.lets or name in self.ranged:
                    raise _error(clause.span, f"this statement has two `where` clauses for `{name}`")
                if isinstance(clause, tree.In):
                    self.ranged.add(name)
                else:
                    self.lets[name] = clause.value
        whole = self.unwrapped(statement.value)
        self.whole = whole, len(statement.targets)
        for name, named in self.lets.items():
            self.let(name, named.span)
        value = self.expression(statement.value, 0)
        if len(statement.targets) != 1 and not isinstance(value, TK_CALL):
            advice = "several targets need a call of a def with as many results"
            raise _error(value.span, advice if statement.targets else f"{quoted(value.span)} needs `=` and a value")
        targets = tuple(self.target(target, statement.op) for target in statement.targets)
        clauses = tuple(self.clause(clause) for clause in statement.clauses if not isinstance(clause, tree.Named))
        if self.pis and (PI in self.ranged or not set(self.pis).isdisjoint(tree.walk(*self.places))):
            self.begin_statement()
            self.pi_is_index = True
            return self.assignment(statement)
        names = [target.name.id for target in targets if target.name.id in self.kinds]
        for target in targets:
            if names.count(target.name.id) > 1 and (target.items is None or target.name.id not in self.existing):
                raise _error(target.span, f"`{target.name.id}` is the target of two results")
        self.written.update(names, self.updated(value))
        self.existing.update(names)
        return replace(statement, targets=targets, value=value, clauses=clauses)

    def updated(self, call: tree.Node) -> list[str]:
        """The tensors that a call may write through `inout` parameters."""
        if not isinstance(call, TK_CALL):
            return []
        arguments = [item.value if isinstance(item, tree.Named) else item for item in call.items]
        if isinstance(call.callee, DefParameter):
            return [a.name for a in arguments if isinstance(a, Read | Access) and a.name in self.declared]
        given = matching.match(call.callee, call.span, call.items, _error)
        arguments = [given[parameter.name] for parameter in call.callee.parameters if parameter.inout]
        names = [a.name for a in arguments if isinstance(a, Read | Access) and self.kinds[a.name] in WRITABLE]
        self.names.writes.update(names)
        return names

    def target(self, target: tree.Target, op: str) -> tree.Target:
        name = target.name.id
        if name in self.kinds and op != "=" and not op.endswith("!"):
            if name not in self.existing:
                message = f"`{name}` has no value yet, so `{op}` starts from the identity; write `{op}!` to say so"
                self.notices[Origin(target.span).describe(message)] = None
            elif op != "+=" and name in self.declared and name not in self.written:
                problem = f"`{op}` would continue from the zeros that the declared result `{name}` starts as"
                raise _error(target.span, f"{problem}; write `{op}!`, or give `{name}` a value first")
        if target.items is None:
            return target
        check_rank(target.items, target.span)
        return replace(target, items=self.items(target.items, 0))

    def clause(self, clause: tree.In | tree.Exists) -> tree.In | tree.Exists:
        if isinstance(clause, tree.Exists):
            return replace(clause, access=self.expression(clause.access, 0))
        lo, hi = self.expression(clause.lo, 0), self.expression(clause.hi, 0)
        self.places += [lo, hi]
        return replace(clause, lo=lo, hi=hi)

    def unwrapped(self, node: tree.Node) -> tree.Node:
        """What is written in place of parentheses and `where` names."""
        followed = set()
        while True:
            if isinstance(node, tree.Parenthesised):
                node = node.inner
            elif isinstance(node, tree.Name) and node.id in self.lets and node.id not in followed:
                followed.add(node.id)
                node = self.lets[node.id]
            else:
                return node

    def let(self, name: str, span: Span) -> tree.Node:
        """Every use of a `where` name is the same node, so a chain of them takes linear time."""
        if name not in self.expanded:
            if len(self.expanded) >= MAX_STATEMENTS:
                raise _error(span, f"this statement has more than {MAX_STATEMENTS:,} `where` clauses")
            self.expanded[name] = None
            self.expanded[name] = self.expression(self.lets[name], 0)
        expansion = self.expanded[name]
        if expansion is None:
            raise _error(span, f"`{name}` is defined in terms of itself")
        return expansion

    def items(self, items: Sequence[tree.Node], depth: int) -> tuple[tree.Node, ...]:
        """Subscripts or dimensions."""
        dots = [item for item in items if isinstance(item, tree.Dots)]
        if dots and not self.names.has_dots:
            raise _error(dots[0].span, f"no parameter of {self.definition.name.id} has `...`, so it stands for nothing")
        if len(dots) > 1:
            raise _error(dots[1].span, "`...` can appear only once in a list")
        resolved: list[tree.Node] = []
        for item in items:
            if isinstance(item, tree.Named):
                raise _error(item.span, "only the arguments of a def can be named")
            if isinstance(item, tree.Slice):
                resolved.append(replace(item, lo=self.expression(item.lo, depth), hi=self.expression(item.hi, depth)))
            else:
                resolved.append(item if isinstance(item, tree.Star | tree.Dots) else self.expression(item, depth))
        self.places += resolved
        return tuple(resolved)

    def expression(self, node: tree.Node, depth: int) -> tree.Node:
        if depth > MAX_NESTING:
            raise _error(node.span, TOO_DEEP)
        match node:
            case tree.Name():
                return self.name(node)
            case tree.Apply():
                return self.apply(node, depth)
            case tree.Parenthesised(inner=inner):
                return self.expression(inner, depth + 1)
            case tree.Infix(operands=operands):
                return replace(node, operands=tuple([self.expression(operand, depth) for operand in operands]))
            case tree.Unary(op="-", operand=tree.Literal(value=int(value))) if value <= 1 << 63:
                return tree.Literal(node.span, -value)  # so that the least int32 is an int32
            case tree.Unary(operand=operand):
                return replace(node, operand=self.expression(operand, depth + isinstance(operand, tree.Unary)))
            case tree.Conditional():
                parts = [self.expression(part, depth + isinstance(part, tree.Conditional)) for part in node.children]
                return tree.Conditional(node.span, *parts)
            case tree.Subscripted(call=call, items=items):
                return tree.Subscripted(node.span, self.expression(call, depth), self.subscripts(items, depth))
            case tree.AxisLength(tensor=tensor):
                if self.kinds.get(tensor.id) not in (*WRITABLE, Kind.PARAMETER):
                    raise _error(tensor.span, f"`{tensor.id}` is not a tensor{suggestion(tensor.id, self.existing)}")
                self.require_existing(tensor.id, tensor.span)
                return node
            case tree.Literal():
                return node
        raise _error(node.span, f"{quoted(node.span)} is not a value; it belongs among subscripts, as in `X(*, 0:2)`")

    def subscripts(self, items: Sequence[tree.Node], depth: int) -> tuple[tree.Node, ...]:
        nested = any(item.children for item in items) or any(self.unwrapped(item) is not item for item in items)
        return self.items(items, depth + nested)

    def require_existing(self, name: str, span: Span) -> None:
        if name in self.existing:
            return
        if name in self.written:
            problem = "is first written inside a loop, so it belongs to one iteration; write it before the loop"
        else:
            problem = "is read before any statement has written it"
            if name in BUILT_INS:
                problem += f"; a tensor of that name hides the built-in throughout {self.definition.name.id}"
        raise _error(span, f"`{name}` {problem}")

    def constant(self, name: str) -> Constant | None:
        found = self.scope.get(name)
        return found if isinstance(found, Constant) else None

    def function(self, name: str) -> Callee | None:
        """The def or built-in that a name means here, unless one of the def's own names hides it."""
        kind = self.kinds.get(name)
        if kind is Kind.FUNCTION:
            return DefParameter(name)
        if kind is None or (kind in (Kind.RESULT, Kind.TEMPORARY) and name not in self.written):
            if name in self.scope:
                return found if isinstance(found := self.scope[name], Definition) else None
            if kind is None and name in BUILT_INS:
                return name
        return None

    def name(self, node: tree.Name) -> tree.Node:
        name, kind = node.id, self.kinds.get(node.id)
        if name in self.lets:
            return self.let(name, node.span)
        if kind is Kind.TYPE:
            raise _error(node.span, f"`{name}` is a type variable, not a value; `{name}(x)` is a cast")
        if kind is None and name in CONSTANTS and name not in self.ranged and name not in self.scope:
            return tree.Literal(node.span, CONSTANTS[name])
        if kind is None and name == PI and not self.pi_is_index and name not in self.scope:
            self.pis.append(tree.Literal(node.span, math.pi))
            return self.pis[-1]
        unwritten = name not in self.existing and name not in self.written
        if (kind is None or unwritten) and name not in self.ranged and (constant := self.constant(name)):
            assert constant.value is not None
            return replace(constant.value, span=node.span)
        if kind in (None, Kind.FUNCTION) or (unwritten and name in self.scope):
            return Index(node.span, name)
        self.require_existing(name, node.span)
        return Read(node.span, name)

    def apply(self, node: tree.Apply, depth: int) -> tree.Node:
        name, span = node.name.id, node.span
        if name in self.lets:
            named = self.unwrapped(node.name)
            if isinstance(named, tree.Name) and named.id not in self.lets:
                return self.apply(replace(node, name=named), depth)
            return tree.Subscripted(span, self.let(name, span), self.subscripts(node.items, depth))
        if (name in ELEMENTS and name not in self.kinds and name not in self.scope) or self.kinds.get(
            name
        ) is Kind.TYPE:
            if len(node.items) != 1:
                raise _error(span, f"the cast `{name}(x)` takes one value, not {len(node.items)}")
            return Conversion(span, name, (self.expression(node.items[0], depth + 1),))
        function = self.function(name)
        if isinstance(function, str):
            check_arity(name, node.items, span, _error)
            if name in DRAWS and not any(isinstance(item, tree.Star | tree.Slice) for item in node.items):
                return Builtin(span, name, self.items(node.items, depth + 1))
            return Builtin(span, name, tuple([self.expression(item, depth + 1) for item in node.items]))
        if function is not None:
            return self.call(node, function, depth + 1)
        kind = self.kinds.get(name)
        if kind is None and self.constant(name):
            raise _error(span, f"`{name}` is a constant, so it takes no subscripts; a product needs its `*`")
        if kind is None:
            known = [*self.kinds, *self.scope, *BUILT_INS, *ELEMENTS]
            problem = "discards a result and cannot be read" if name == DISCARD else "is not a tensor, def or built-in"
            raise _error(node.name.span, f"`{name}` {problem}{suggestion(name, known)}")
        if kind in (Kind.SIZE, Kind.LOOP):
            raise _error(span, f"`{name}` is {kind.value}, so it takes no subscripts; a product needs its `*`")
        self.require_existing(name, node.name.span)
        return Access(span, name, self.subscripts(node.items, depth))

    def call(self, node: tree.Apply, callee: Definition | DefParameter, depth: int) -> TK_CALL:
        wanted: dict[tree.Node, str] = {}  # the arguments of `def` parameters
        if isinstance(callee, Definition):
            self.uses.setdefault(callee, node)
            given = matching.match(callee, node.span, node.items, _error)
            wanted = {given[p.name]: p.name for p in callee.parameters if p.is_def}
            targets = self.whole[1] if self.whole and self.whole[0] is node else None
            matching.check_results(callee, node.span, targets, _error)
        items = []
        for item in node.items:
            value = item.value if isinstance(item, tree.Named) else item
            if value in wanted:
                argument = self.def_argument(value, f"the parameter `{wanted[value]}` of {node.name.id}")
            else:
                argument = self.expression(value, depth)
                if isinstance(argument, Index) and isinstance(callee, DefParameter):
                    argument = replace(argument, function=self.function(argument.name))
            items.append(replace(item, value=argument) if isinstance(item, tree.Named) else argument)
        return TK_CALL(node.span, node.name.id, tuple(items), callee)

    def def_argument(self, node: tree.Node, parameter: str) -> tree.Node:
        named = self.unwrapped(node)
        name = named.id if isinstance(named, tree.Name) else ""
        function = self.function(name)
        if function is None:
            problem = f"{parameter} takes the name of a def or a built-in, and {quoted(node.span)} is neither"
            raise _error(node.span, problem + suggestion(name, [*self.scope, *BUILT_INS]))
        if isinstance(function, Definition):
            self.uses.setdefault(function, node)
        return Index(node.span, name, function)
