"""Checks a `TK_CALL`: the form of each argument, the callee for their types, and the form of its results."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tc.diagnostics import CallSite, Origin
from tc.ir import build
from tc.ir.expr import Expr, Tensor, Var, axis
from tc.ir.program import Call, Map, View
from tc.sema import binding, builtins, hoisting, inout, labels, matching, operators
from tc.sema.accesses import Guard
from tc.sema.context import Fault, Frame, Inconclusive, Instance, Mismatch, NeedsConstant, ScalarType, TensorType
from tc.sema.definitions import Definition, Function
from tc.sema.expressions import Evaluator, Memo
from tc.sema.graph import Use
from tc.sema.nodes import TK_CALL, Access, Builtin, Conversion, DefParameter, Index, bound
from tc.sema.ranges import warn_of_lengths
from tc.sema.spaces import Domain, Space, Survey
from tc.sema.values import DATA, Array, Axis, Scalar, Tie, Value, shifted, union
from tc.sema.wording import count, listed, quoted, shown
from tc.syntax import tree


def evaluator(frame: Frame, space: Space, memo: Memo) -> Evaluator:
    return Evaluator(frame, space, memo, results)


def results(ev: Evaluator, node: TK_CALL, guard: Guard) -> list[Value]:
    """The results of a call. They are labelled if any argument is."""
    if (node, guard) not in ev.memo.results:
        callee = _function(ev.frame, node)
        if isinstance(callee, str):
            ev.memo.results[node, guard] = [ev.value(_builtin(ev, node, callee), guard)]
        else:
            call = _Call(ev, node, callee, guard)
            ev.memo.results[node, guard] = call.run(ev, call.arguments())
    return ev.memo.results[node, guard]


def _function(frame: Frame, node: TK_CALL) -> Function:
    function = bound(node.callee, frame.functions)
    if function is None:
        raise Inconclusive
    return function


def _targets(ev: Evaluator, node: TK_CALL) -> int | None:
    statement = ev.memo.statement
    return len(statement.targets) if statement and statement.value is node else None


def _builtin(ev: Evaluator, node: TK_CALL, name: str) -> Builtin:
    """A call of a `def` parameter that stands for a built-in."""
    builtins.check_arity(name, node.items, node.span, ev.frame.error)
    if _targets(ev, node) not in (None, 1):
        raise ev.frame.error(node.span, f"`{node.name}` is the built-in `{name}` here, which has one result")
    return Builtin(node.span, name, node.items)


def labelled(ev: Evaluator, node: tree.Node, guard: Guard) -> Array | None:
    """The argument as a whole tensor with labels, if it has that form."""
    if isinstance(node, Access | tree.Subscripted):
        names = labels.bare_indices(ev.spelt_out(node.items))
        base = None if names is None else ev.base(node, guard)
        if not names or not isinstance(base, Array):
            return None
        ev.expanded(node.items, base.name, len(base.axes), node.span)
        return replace(base, labels=names)
    if isinstance(node, TK_CALL):
        callee = _function(ev.frame, node)
        if isinstance(callee, str):
            return labelled(ev, _builtin(ev, node, callee), guard)
        call = _Call(ev, node, callee, guard)
        if ev.frame.session.graph.is_pointwise(call.use):
            return _pointwise(ev, node, call, guard)
        result = results(ev, node, guard)[0]
        return result if isinstance(result, Array) and result.labels else None
    return _pointwise(ev, node, None, guard) if isinstance(node, Builtin | Conversion) else None


def _pointwise(ev: Evaluator, node: TK_CALL | Builtin | Conversion, call: _Call | None, guard: Guard) -> Array | None:
    """A pointwise call over accesses with the same labels is itself such an access."""
    nodes = call.data() if call else {str(n): item for n, item in enumerate(ev.spelt_out(node.items))}
    operands = {name: labelled(ev, item, guard) or ev.value(item, guard) for name, item in nodes.items()}
    arrays = [value for value in operands.values() if isinstance(value, Array)]
    varying = any(isinstance(value, Scalar) and value.uses.indices for value in operands.values())
    if not arrays or varying or not arrays[0].labels or any(array.labels != arrays[0].labels for array in arrays):
        return None
    axes = tuple(_shared_axis(ev.frame, node, arrays, n) for n in range(len(arrays[0].axes)))
    elements = {
        name: value.element([shifted(a.var, a.start - own.start) for a, own in zip(axes, value.axes)])
        if isinstance(value, Array)
        else value
        for name, value in operands.items()
    }
    domain = ev.space if isinstance(ev.space, Domain) else None
    if call:
        value = ev.settled(call.run(ev.within(domain.with_axes(axes)) if domain else ev, elements)[0], node.span, guard)
    else:
        assert not isinstance(node, TK_CALL)
        value = ev.apply(node, list(elements.values()))
    if isinstance(value, Array):
        return None
    tensor, cover = Tensor(node.name, value.dtype, tuple(a.extent for a in axes)), hoisting.NO_COVER
    if domain:
        cover, predicate = hoisting.hoist(domain, [value.to(value.dtype)], guard, False, node.span)
        tensor = cover.tensor(tensor)
        predicate = predicate if tensor.size else build.FALSE
        element = build.select(predicate, cover.moved(value.to(value.dtype))[0], build.const(0, value.dtype))
        ev.frame.body.append(Map(tensor, (*cover.axes, *(a.var for a in axes)), element, Origin(node.span)))
    return replace(cover.array(f"{node.name}(...)", tensor, axes, value.uses), labels=arrays[0].labels)


def _shared_axis(frame: Frame, node: tree.Node, arrays: Sequence[Array], number: int) -> Axis:
    label = shown((arrays[0].labels or ())[number])
    own = [array.axes[number] for array in arrays]
    lo, hi = max(a.start for a in own), min(a.start + a.extent for a in own)
    if hi < lo:
        raise frame.misfit(node.span, f"the range of `{label}`, {lo}:{hi}, ends before it starts")
    for array, a in zip(arrays, own):
        own[0].tie.join(a.tie)
        if a.start == own[0].start and a.extent != own[0].extent:
            warn_of_lengths(frame, node.span, label, [(arrays[0].name, own[0].extent), (array.name, a.extent)], lo, hi)
    return Axis(axis(label.replace("...", "d"), hi - lo), lo, own[0].tie)


class _Call:
    def __init__(self, ev: Evaluator, node: TK_CALL, callee: Definition, guard: Guard) -> None:
        self.ev, self.frame, self.node, self.callee, self.guard = ev, ev.frame, node, callee, guard
        self.given = matching.match(callee, node.span, node.items, self.frame.error)
        self.parameters = {parameter.name: parameter for parameter in callee.parameters}
        self.written = [parameter.name for parameter in callee.parameters if parameter.inout]
        if isinstance(node.callee, DefParameter):
            matching.check_results(callee, node.span, _targets(ev, node), self.frame.error)
        for name, argument in self.given.items():
            if self.parameters[name].is_def and not (isinstance(argument, Index) and argument.function):
                problem = f"the parameter `{name}` of {callee.name} takes the name of a def or a built-in"
                raise self.frame.error(argument.span, f"{problem}, and {quoted(argument.span)} is neither")
        self.use = Use.of(callee, self.given, self.frame.functions)
        if len(self.use.functions) < sum(parameter.is_def for parameter in callee.parameters):
            raise Inconclusive

    def data(self) -> dict[str, tree.Node]:
        return {name: node for name, node in self.given.items() if not self.parameters[name].is_def}

    def arguments(self) -> dict[str, Value]:
        values = {name: self.argument(self.parameters[name], node) for name, node in self.data().items()}
        if self.written:
            inout.check_arguments(self.frame, self.node, self.given, values, self.written)
        return values

    def argument(self, parameter: tree.Parameter, node: tree.Node) -> Value:
        ev, graph, type_ = self.ev, self.frame.session.graph, parameter.type
        assert type_ is not None
        if parameter.inout:
            whole = inout.writable(self.frame, node, binding.declaration(self.callee.name, parameter))
            is_view = isinstance(node, Access)
            return ev.view(whole, ev.selections(whole, node.children, node.span, self.guard)) if is_view else whole
        if not parameter.is_scalar and not graph.is_pointwise(self.use) and (array := labelled(ev, node, self.guard)):
            if not binding.fits_rank(type_, len(array.axes)):
                raise self.batched(parameter, type_, array, node)
            return array
        value = ev.value(node, self.guard)
        is_mapped = isinstance(value, Scalar) and value.uses.indices
        if is_mapped and not binding.fits_rank(type_, 0):
            problem = f"{binding.declaration(self.callee.name, parameter)} has {binding.rank_in_words(type_)}"
            forms = "pass a tensor, a view such as `X(0, *)`, or an access whose subscripts are distinct bare indices"
            raise self.frame.error(node.span, f"{problem}, but {quoted(node.span)} is a scalar; {forms}")
        if is_mapped and not parameter.is_scalar and binding.fits_rank(type_, 0) and graph.reduces_dots(self.use):
            does = "reduces over `...` or draws random numbers along it"
            problem = f"{self.callee.name} {does}, and would see one element of {quoted(node.span)} at a time"
            raise self.frame.error(node.span, f"{problem}; store the values in a tensor, and pass that or a view of it")
        return value

    def batched(self, parameter: tree.Parameter, type_: tree.Type, array: Array, node: tree.Node) -> Exception:
        described, rank = binding.declaration(self.callee.name, parameter), len(type_.dimensions)
        found = f"{quoted(node.span)} has {count(len(array.axes), 'label')}"
        problem = f"{described} has {binding.rank_in_words(type_)}, but {found}"
        if len(array.axes) > rank:
            items = [*dict.fromkeys(map(shown, (array.labels or ())[:-rank])), *"*" * rank]
            problem += f"; labels do not batch a call, but a view does: `{array.name}({listed(items)})`"
        return self.frame.error(node.span, problem)

    def instantiate(self, values: Mapping[str, Value], site: CallSite) -> tuple[Instance, dict[str, ScalarType]]:
        frame, session = self.frame, self.frame.session
        shapes = {name: TensorType(v.dtype, v.shape) if isinstance(v, Array) else v for name, v in values.items()}
        try:
            signature = binding.bind(self.use, shapes, frame.loose, session.probing)
            instance = session.instantiate(signature, (*frame.calls, site))
        except Mismatch as mismatch:
            span = self.given[mismatch.parameter].span if mismatch.parameter in self.given else self.node.span
            raise (frame.misfit if mismatch.of_lengths else frame.error)(span, str(mismatch)) from None
        except NeedsConstant as need:
            raise self.pass_on(need, values) from None
        for name, value in values.items():
            if value.uses.is_size and not value.uses.loops and name in instance.wanted:
                frame.wanted |= value.uses.launch
            if value.uses.is_size and name in instance.counts:
                frame.counts |= value.uses.launch
        return instance, {name: type_ for name, type_ in signature.parameters if isinstance(type_, ScalarType)}

    def pass_on(self, need: NeedsConstant, values: Mapping[str, Value]) -> Exception:
        """What the callee needs to know, the caller needs to know in turn, if it can."""
        for name in sorted(need.names):
            uses, span = values[name].uses, self.given[name].span
            if uses.indices:
                cause = f"depends on the index `{shown(min(uses.indices))}`, which maps the call"
            elif uses.loops:
                cause = f"depends on the loop variable `{min(uses.loops)}`"
            elif uses.opaque or not uses.launch:
                cause = "is not a size expression"
            else:
                continue
            decides = f"`{name}` decides {need.purpose.rstrip(',')} at {need.origin.span}"
            return self.frame.error(span, f"in {self.callee.name}, {decides}, but its argument {quoted(span)} {cause}")
        return NeedsConstant(union(values[name].uses for name in need.names).launch, need.origin, need.purpose)

    def run(self, ev: Evaluator, values: Mapping[str, Value]) -> list[Value]:
        frame, node, name = self.frame, self.node, self.callee.name
        site = CallSite(frame.definition.name, name, node.span, frame.ordinals[name] + 1)
        instance, scalars = self.instantiate(values, site)
        arrays = {parameter: value for parameter, value in values.items() if isinstance(value, Array)}
        converted = {
            p: operators.as_float(frame, v, scalars[p].passed_as) for p, v in values.items() if isinstance(v, Scalar)
        }
        uses = union(value.uses for value in values.values()) | DATA
        tensors, cover = [result.tensor for result in instance.results], hoisting.NO_COVER
        if isinstance(ev.space, Domain):
            frame.ordinals[name] += 1
            domain = ev.space.only(()) if self.written else ev.space
            if not arrays and not all(r.constant for r in hoisting.ranges_used(domain, list(converted.values()))):
                # No axis need bound such an index, and the range may be far shorter than the axis that does.
                ordered = [converted[parameter.name] for parameter in instance.program.parameters]
                if (expressions := hoisting.as_expressions(instance.program, ordered)) is not None:
                    return [Scalar(expr, expr.dtype, uses) for expr in expressions]
            given: dict[Expr, Expr] = {p: converted[p.name] for p in instance.program.parameters if isinstance(p, Var)}
            integers = union(v.uses for v in values.values() if isinstance(v, Scalar) and not v.dtype.is_float)
            for doubt in instance.doubts:
                domain.inherit(doubt, given, integers, self.guard, site)
            tensors, cover = self.emit(domain, instance, arrays, converted, site)
        ties: defaultdict[Tie, Tie] = defaultdict(Tie)
        for parameter, array in arrays.items():
            for number, (own, formal) in enumerate(zip(array.axes, instance.parameters[parameter].axes)):
                ties[formal.tie.root].join(own.tie)
                if array.labels:
                    ev.memo.ties[array.labels[number]].join(own.tie)
        made = [
            cover.array(
                f"{node.name}(...)",
                tensor,
                tuple(Axis(axis(a.var.name, a.extent), 0, ties[a.tie.root]) for a in result.axes),
                uses,
            )
            for tensor, result in zip(tensors, instance.results)
        ]
        if any(array.labels for array in arrays.values()):
            made, consumed = labels.label_results(frame, node, instance, arrays, made)
            if isinstance(ev.space, Survey):
                ev.space.consumed.update(
                    dict.fromkeys(consumed, (labels.whole_form(node, arrays, instance), node.span))
                )
        return list(made)

    def emit(
        self,
        domain: Domain,
        instance: Instance,
        arrays: Mapping[str, Array],
        scalars: Mapping[str, Expr],
        site: CallSite,
    ) -> tuple[list[Tensor], hoisting.Cover]:
        frame, program, origin = self.frame, instance.program, Origin(site.span)
        valid = build.both(*[array.valid for array in arrays.values()])
        roots = [valid, *[build.load(array.tensor, array.subscripts) for array in arrays.values()]]
        roots += [scalars[p.name] for p in program.parameters if isinstance(p, Var)]
        cover, predicate = hoisting.hoist(domain, roots, self.guard, instance.has_checks, site.span)
        frame.has_checks |= instance.has_checks
        if instance.fault and not frame.fault and domain.is_reached(self.guard):
            frame.fault = Fault(instance.fault.origin.called_from(site), instance.fault.message)
        arguments: list[View | Expr] = []
        for parameter in program.parameters:
            if array := arrays.get(parameter.name):
                subscripts = tuple(build.subscript(s) for s in cover.moved(*array.subscripts))
                arguments.append(View(array.tensor, array.variables, subscripts))
            else:
                arguments += cover.moved(scalars[parameter.name])
        tensors = [cover.tensor(result.tensor) for result in instance.results]
        views = [arrays[name] for name in self.written]
        updates = [replace(view.tensor) for view in views]
        predicate = build.both(predicate, *cover.moved(valid))
        frame.body.append(Call(program, cover.axes, predicate, tuple(arguments), tuple(tensors), tuple(updates), site))
        self.ev.memo.updates += inout.new_values(frame, views, updates, origin)
        return tensors, cover
