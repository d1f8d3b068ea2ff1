"""Checks a def for one signature: its parameters, its declared results, and its statements in order."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tc.diagnostics import Origin
from tc.ir import build, trips
from tc.ir.dtypes import C128, F32, F64, DType
from tc.ir.expr import Expr, Tensor, Var
from tc.ir.program import Carry, Loop, Map, Program, reads
from tc.ir.words import DISCARD
from tc.sema import binding, calls, loops, operators
from tc.sema.accesses import ALWAYS
from tc.sema.context import Frame, Inconclusive, Instance, Mismatch, ScalarType, TensorType
from tc.sema.expressions import Evaluator, Memo
from tc.sema.names import assignments
from tc.sema.nodes import Access, Index, Read
from tc.sema.spaces import Survey
from tc.sema.statements import assign
from tc.sema.values import DATA, Array, Scalar, Uses
from tc.sema.wording import listed, quoted
from tc.syntax import tree


def check_body(frame: Frame) -> Instance:
    definition, body = frame.definition, frame.definition.body
    elements = [p.type.dtype or frame.types.get(p.type.element.id) for p in body.parameters if p.type]
    frame.loose = F64 if F64 in elements or C128 in elements else F32
    frame.scalars.update({name: Scalar.integer(length) for name, length in frame.signature.sizes})
    parameters = _bind_parameters(frame)
    initial = dict(frame.tensors)
    if not frame.session.probing:
        _check_dimensions(frame)
    zeros = [_declare(frame, result, result.type) for result in body.results if result.type]
    _block(frame, body.statements)
    if frame.unknown:
        raise Inconclusive

    results = tuple(frame.tensors[name] for name in definition.results)
    needed = {tensor for node in frame.body for tensor in reads(node)} if zeros else set()
    needed.update(result.tensor for result in results)
    program = Program(
        definition.name,
        parameters,
        (*(start for start in zeros if start.target in needed), *frame.body),
        tuple((result.name, result.tensor) for result in results),
        tuple((initial[p.name].tensor, frame.tensors[p.name].tensor) for p in body.parameters if p.inout),
        Origin(definition.syntax.name.span),
    )
    wanted, counts, doubts = frozenset(frame.wanted), frozenset(frame.counts), tuple(frame.doubts)
    return Instance(program, initial, results, wanted, counts, frame.fault, doubts, frame.has_checks)


def _evaluator(frame: Frame) -> Evaluator:
    """An evaluator for expressions that may have no indices and emit nothing."""
    return calls.evaluator(frame, Survey(), Memo())


def _scalar_parameter(name: str, dtype: DType, expr: Expr) -> Scalar:
    if dtype.is_float:
        return Scalar(expr, dtype, DATA)
    if (constant := build.known(expr)) is not None:
        return Scalar.integer(constant, dtype, Uses(shifted=True))
    return Scalar(expr, dtype, Uses(launch=frozenset({name}), shifted=True))


def _bind_parameters(frame: Frame) -> tuple[Tensor | Var, ...]:
    given = dict(frame.signature.parameters)
    symbols: list[Tensor | Var] = []
    for parameter in frame.definition.body.parameters:
        name = parameter.name
        match given.get(name):
            case TensorType(dtype, shape):
                symbols.append(tensor := frame.tensor(name, dtype, shape, parameter.span))
                frame.tensors[name] = Array.whole(name, tensor)
                frame.declared.add(name)
                if not shape and not parameter.inout:
                    frame.scalars[name] = _scalar_parameter(name, dtype, build.load(tensor, ()))
            case ScalarType(dtype, passed_as, None):
                symbols.append(var := Var(name, passed_as))
                frame.scalars[name] = _scalar_parameter(name, dtype, var)
            case ScalarType(dtype, _, int(constant)):
                frame.scalars[name] = _scalar_parameter(name, dtype, build.const(constant, dtype))
            case None if parameter.type and parameter.default:
                frame.scalars[name] = _default(frame, parameter, parameter.type, parameter.default)
    return tuple(symbols)


def _default(frame: Frame, parameter: tree.Parameter, type_: tree.Type, default: tree.Node) -> Scalar:
    value = _evaluator(frame).scalar(default, ALWAYS, "a default")
    dtype = type_.dtype or frame.types.setdefault(type_.element.id, value.dtype)
    try:
        passed = binding.scalar_type(value, dtype, frame.definition.name, parameter)
    except Mismatch as mismatch:
        raise frame.error(default.span, str(mismatch).replace("its argument", "its default")) from None
    expr = operators.as_float(frame, value, passed.passed_as)
    is_size = dtype.is_float or build.known(expr) is not None
    return _scalar_parameter(parameter.name, dtype, expr) if is_size else Scalar(expr, dtype, DATA)


def _size(frame: Frame, node: tree.Node, user: str) -> Scalar:
    value = _evaluator(frame).integer(node, ALWAYS, user)
    _check_size(frame, value, node, user)
    return value


def _check_size(frame: Frame, value: Scalar, node: tree.Node, user: str) -> None:
    for index in (part for part in tree.walk(node) if isinstance(part, Index)):
        problem = f"{user} must be a size expression, and `{index.name}` is not a size or an integer scalar"
        raise frame.error(index.span, problem + frame.suggest(index.name))
    if not value.uses.is_size:
        kinds = "integer arithmetic on literals, sizes, integer parameters and loop variables"
        raise frame.error(node.span, f"{user} must be a size expression ({kinds}), and {quoted(node.span)} is not")


def _values(frame: Frame, node: tree.Node) -> str:
    """`D = 13, H = 4`"""
    parts = [part for part in tree.walk(node) if isinstance(part, Read | tree.AxisLength)]
    known = {part.span.text: _evaluator(frame).scalar(part, ALWAYS, "").constant for part in parts}
    return listed(f"{name} = {value}" for name, value in known.items() if value is not None)


def _length(frame: Frame, dimension: tree.Node, name: str) -> int:
    return frame.constant(_size(frame, dimension, "a dimension"), dimension.span, f"the shape of `{name}`")


def _check_dimensions(frame: Frame) -> None:
    for parameter in frame.definition.body.parameters:
        if parameter.type is None or parameter.name not in frame.tensors:
            continue
        shape = frame.tensors[parameter.name].shape
        for dimension, lengths in binding.dimensions(parameter.type, shape):
            if (
                not isinstance(dimension, tree.Dots)
                and (wanted := _length(frame, dimension, parameter.name)) != lengths[0]
            ):
                values = _values(frame, dimension)
                needs = f"needs {quoted(dimension.span)}" + (f", which is {wanted} as {values}," if values else "")
                problem = f"{binding.declaration(frame.definition.name, parameter)} {needs} where its argument has"
                raise Mismatch(
                    parameter.name, f"{problem} {lengths[0]}: its shape is ({listed(shape)})", of_lengths=True
                )


def _declare(frame: Frame, result: tree.Result, type_: tree.Type) -> Map:
    shape: list[int] = []
    for dimension in type_.dimensions:
        if isinstance(dimension, tree.Dots):
            shape += frame.signature.dots
            continue
        shape.append(_length(frame, dimension, result.name))
        if shape[-1] < 0:
            values = _values(frame, dimension)
            problem = f"this dimension of `{result.name}` is {shape[-1]}, and a length cannot be negative"
            raise frame.misfit(dimension.span, f"{problem}: {values}" if values else problem)
    tensor = frame.tensor(result.name, frame.element_type(type_.element.id), tuple(shape), result.span)
    array = frame.tensors[result.name] = Array.whole(result.name, tensor)
    frame.declared.add(result.name)
    frame.zeros.add(tensor)
    return Map(tensor, array.variables, build.const(0, tensor.dtype), Origin(result.span))


def _block(frame: Frame, statements: Sequence[tree.Statement]) -> None:
    for statement in statements:
        try:
            _statement(frame, statement)
        except Inconclusive:  # a probe goes on with the statements that do not depend on this one
            frame.unknown.update(target.name.id for each in assignments([statement]) for target in each.targets)
            frame.unknown.add(DISCARD)  # so that one with no targets counts


def _statement(frame: Frame, statement: tree.Statement) -> None:
    if frame.unknown and frame.unknown.intersection(_mentioned(statement)):
        raise Inconclusive
    if isinstance(statement, tree.For):
        _loop(frame, statement)
    elif isinstance(statement, tree.Require):
        _require(frame, statement.condition)
    else:
        assign(frame, statement)


def _mentioned(statement: tree.Statement) -> Iterator[str]:
    roots = statement.head if isinstance(statement, tree.For) else (statement,)
    for node in tree.walk(*roots):
        match node:
            case Read(name=name) | Access(name=name):
                yield name
            case tree.Target(name=tensor) | tree.AxisLength(tensor=tensor):
                yield tensor.id


def _require(frame: Frame, condition: tree.Node) -> None:
    value = _evaluator(frame).scalar(condition, ALWAYS, "`require`")
    _check_size(frame, value, condition, "the condition of `require`")
    if not frame.constant(value, condition.span, "a `require`") and not frame.session.probing:
        values = _values(frame, condition)
        problem = f"{frame.definition.name} requires {quoted(condition.span)}, which is false"
        raise frame.error(condition.span, f"{problem}: {values}" if values else problem)


def _written(frame: Frame, statements: Sequence[tree.Statement]) -> list[str]:
    names = []
    for statement in assignments(statements):
        names += [target.name.id for target in statement.targets]
        for _, callee, given in frame.signature.use.calls(statement.value):
            arguments = [given[parameter.name] for parameter in callee.definition.parameters if parameter.inout]
            names += [argument.name for argument in arguments if isinstance(argument, Read | Access)]
    return list(dict.fromkeys(names))


def _loop(frame: Frame, loop: tree.For) -> None:
    name = loop.variable.id
    lo, hi = [_size(frame, end, "the bound of a loop") for end in (loop.lo, loop.hi)]
    step = frame.constant(_size(frame, loop.step, "a step"), loop.step.span, "a loop's step") if loop.step else 1
    if loop.step and not 0 < abs(step) < 1 << 60:
        values = _values(frame, loop.step)
        problem = f"a loop's step cannot be {step}" + (f": {values}" if values else "")
        raise (frame.misfit if values else frame.error)(loop.step.span, problem)
    frame.counts |= lo.uses.launch | hi.uses.launch
    steps, variable = loops.counted(name, lo, hi, step)
    if not trips.linear_limit(build.sub(steps.hi, steps.lo), lambda _: True):
        frame.wanted |= lo.uses.launch | hi.uses.launch  # a plan can count repeats only linearly
    before = {written: frame.tensors[written] for written in _written(frame, loop.body) if written in frame.tensors}
    current = {written: replace(array, tensor=replace(array.tensor)) for written, array in before.items()}
    scalars = {key: value for key, value in frame.scalars.items() if key not in before}
    tensors, body, carried, depth = frame.tensors, frame.body, frame.carried, len(frame.assumed)

    frame.tensors, frame.scalars = tensors | current, scalars | {name: variable}
    frame.body, frame.carried = [], frozenset(before)
    frame.loops.append(steps)
    condition = None
    with contextlib.suppress(Inconclusive):  # a probe goes on with the body
        condition = loops.test(frame, loop.condition) if loop.condition else None
    _block(frame, loop.body)
    frame.loops.pop()
    del frame.assumed[depth:]

    if steps.lo.bounds[0] < steps.hi.bounds[1]:
        carries = {
            key: Carry(array.tensor, current[key].tensor, frame.tensors[key].tensor, replace(array.tensor))
            for key, array in before.items()
        }
        body.append(Loop(steps, tuple(carries.values()), tuple(frame.body), Origin(loop.span), condition=condition))
        tensors.update({key: replace(before[key], tensor=carry.final) for key, carry in carries.items()})
    frame.tensors, frame.scalars, frame.body, frame.carried = tensors, scalars, body, carried
