"""Checks a call from Python, and finds out which of its numbers must be constants."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tc.diagnostics import ArgumentError, CompileError
from tc.ir import build
from tc.ir.arguments import ArrayArgument, NumberArgument
from tc.ir.dtypes import F32, F64
from tc.ir.program import Program
from tc.ir.words import BUILT_INS
from tc.sema import binding
from tc.sema.bodies import check_body
from tc.sema.context import Instance, Mismatch, NeedsConstant, ScalarType, Session, Signature, TensorType
from tc.sema.definitions import Definition, Function
from tc.sema.graph import Use
from tc.sema.stack import deep_stack
from tc.sema.values import MOST_BITS, Scalar
from tc.sema.wording import listed, suggestion
from tc.syntax import tree

Argument = ArrayArgument | NumberArgument | Definition | str


@dataclass(frozen=True)
class Checked:
    program: Program
    constants: frozenset[str]  # the numbers whose values are in `program`, and so are not among its parameters
    warnings: tuple[str, ...] = ()  # of the callees too, and including those that `define` gave


class NeedsValue(Exception):
    """An integer array of rank 0 has to be known on the host. Read it, and ask again with a `NumberArgument`."""

    def __init__(self, parameter: str) -> None:
        super().__init__(parameter)
        self.parameter = parameter


def check(definition: Definition, arguments: Mapping[str, Argument]) -> Checked:
    """`arguments` are by parameter name; a `str` is a built-in's name, and defaults may be left out."""
    _check_names(definition, arguments)
    functions = tuple((p.name, _function(definition, p, arguments[p.name])) for p in definition.parameters if p.is_def)
    use = Use(definition, functions)
    with deep_stack():
        session = Session(check_body)
        session.graph.check(use)
        try:
            instance, constants = _settle(session, _signature(use, arguments), arguments)
        except Mismatch as mismatch:
            raise ArgumentError(str(mismatch).replace("cast it if that is meant", "pass an int")) from None
    if instance.fault:
        raise CompileError.at(instance.fault.origin, instance.fault.message)
    return Checked(instance.program, constants, tuple(session.notices.values()))


def _check_names(definition: Definition, arguments: Mapping[str, Argument]) -> None:
    names = [parameter.name for parameter in definition.parameters]
    for name in arguments.keys() - names:
        raise ArgumentError(f"{definition.name}({listed(names)}) has no parameter `{name}`{suggestion(name, names)}")
    missing = [f"`{p.name}`" for p in definition.parameters if p.name not in arguments and not p.has_default]
    if missing:
        raise ArgumentError(f"this call of {definition.name}({listed(names)}) has no argument for {listed(missing)}")


def _function(definition: Definition, parameter: tree.Parameter, argument: Argument) -> Function:
    if isinstance(argument, Definition) or (isinstance(argument, str) and argument in BUILT_INS):
        return argument
    takes = f"`def {parameter.name}` of {definition.name} takes a tc.Function or the name of a built-in"
    if isinstance(argument, str):
        raise ArgumentError(f"{takes}, and {argument!r} is not one{suggestion(argument, BUILT_INS)}")
    raise ArgumentError(f"{takes}, not an array or a number")


def _signature(use: Use, arguments: Mapping[str, Argument]) -> Signature:
    """The signature of the call, with every integer as a constant."""
    parameters = {p.name: p for p in use.definition.parameters if p.type and p.name in arguments}
    declared = [p.type.dtype for p in use.definition.parameters if p.type]
    arrays = [argument.dtype for argument in arguments.values() if isinstance(argument, ArrayArgument)]
    loose = F64 if any(dtype and dtype.real is F64 for dtype in (*declared, *arrays)) else F32
    given: dict[str, TensorType | Scalar] = {}
    for name, parameter in parameters.items():
        argument, described = arguments[name], binding.declaration(use.definition.name, parameter)
        if isinstance(argument, ArrayArgument):
            given[name] = TensorType(argument.dtype, argument.shape)
        elif not isinstance(argument, NumberArgument):
            raise ArgumentError(f"{described} takes an array or a number, not a function or a string")
        elif parameter.inout:
            raise ArgumentError(f"{described} is `inout`, so it takes a writable array, not a number")
        elif isinstance(argument.value, int) and argument.value.bit_length() > MOST_BITS:
            raise ArgumentError(f"the argument for {described} is too large for any type")
        else:
            given[name] = Scalar.literal(argument.value, loose)
    signature = binding.bind(use, given, loose)
    for name, type_ in signature.parameters:
        argument = arguments[name]
        if isinstance(type_, ScalarType) and isinstance(argument, NumberArgument) and not _fits(argument.value, type_):
            described = binding.declaration(use.definition.name, parameters[name])
            raise ArgumentError(f"{argument.value} does not fit {described}, which is {type_.dtype}")
    return signature


def _fits(value: complex, type_: ScalarType) -> bool:
    if type_.dtype.is_float:
        finite = filter(math.isfinite, (value.real, value.imag))
        return all(math.isfinite(build.const(part, type_.passed_as).value) for part in finite)
    return type_.dtype.holds(int(value.real), int(value.real))


def _settle(session: Session, known: Signature, arguments: Mapping[str, Argument]) -> tuple[Instance, frozenset[str]]:
    """Starts with every number passed at launch, and makes constants of those that turn out to be needed."""
    constants: frozenset[str] = frozenset()
    while True:
        parameters = tuple(
            (name, replace(type_, constant=None) if isinstance(type_, ScalarType) and name not in constants else type_)
            for name, type_ in known.parameters
        )
        try:
            instance = session.instantiate(replace(known, parameters=parameters))
            needed, on_host = instance.wanted, instance.wanted | instance.counts
        except NeedsConstant as need:
            needed = on_host = need.names
            assert needed - constants, "a constant was asked for twice"
        for name in sorted(on_host):
            if isinstance(arguments[name], ArrayArgument):
                raise NeedsValue(name)
        if not needed:
            return instance, constants
        constants |= needed
