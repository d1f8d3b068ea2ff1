"""Finds the errors and warnings that need no shapes, by checking each def on made-up arguments.

An error is reported only if every choice of types, ranks and lengths gives the very same message. Errors about
lengths are not reported at all, and nothing is proved about bounds.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tc.diagnostics import CompileError
from tc.ir.dtypes import BOOL, F16, F32, F64, I32, I64, U8, U32, DType
from tc.sema.bodies import check_body
from tc.sema.context import Inconclusive, Mismatch, NeedsConstant, ScalarType, Session, Signature, TensorType
from tc.sema.definitions import Definition
from tc.sema.graph import Use
from tc.sema.nodes import Read
from tc.syntax import tree

_LENGTHS = ((24, 2), (840, 3))  # of every size, and of every integer parameter
_RANKS = (1, 0, 2, 3, 4)  # of `...`
_TYPES = (F32, I32, F64, F16, I64, U8, U32, BOOL)
_MOST_VARIED = 2  # type variables


def _signature(definition: Definition, types: Mapping[str, DType], rank: int, length: int, number: int) -> Signature:
    body = definition.body
    parameters: list[tuple[str, TensorType | ScalarType]] = []
    for parameter in (p for p in body.parameters if p.type):
        assert parameter.type is not None
        dtype = parameter.type.dtype or types[parameter.type.element.id]
        shape: list[int] = []
        for dimension in parameter.type.dimensions:
            match dimension:
                case tree.Dots():
                    shape += [length] * rank
                case tree.Literal(value=int(value)) if value >= 0:
                    shape.append(value)
                case _:
                    shape.append(number if isinstance(dimension, Read) and dimension.name not in body.sizes else length)
        scalar = ScalarType(dtype, dtype, None if dtype.is_float else 1 if dtype is BOOL else number)
        parameters.append((parameter.name, TensorType(dtype, tuple(shape)) if shape or parameter.inout else scalar))
    sizes = tuple((size, length) for size in sorted(body.sizes))
    return Signature(Use(definition), tuple(parameters), tuple(types.items()), sizes, (length,) * rank)


def _signatures(definition: Definition) -> Iterator[Signature]:
    variables = [variable.id for variable in definition.syntax.type_variables]
    dimensions = [d for parameter in definition.parameters if parameter.type for d in parameter.type.dimensions]
    ranks = _RANKS if any(isinstance(dimension, tree.Dots) for dimension in dimensions) else (0,)
    for dtypes in itertools.product(_TYPES, repeat=len(variables)):
        for rank, lengths in itertools.product(ranks, _LENGTHS):
            yield _signature(definition, dict(zip(variables, dtypes)), rank, *lengths)


def _verdict(session: Session, signature: Signature) -> CompileError | None:
    try:
        session.instantiate(signature)
    except (Inconclusive, Mismatch, NeedsConstant):
        return None
    except CompileError as error:
        return error
    return None


def probe(definitions: Sequence[Definition]) -> list[str]:
    """Raises the first error, or gives the warnings."""
    session = Session(check_body, probing=True)
    for definition in definitions:
        signatures = _signatures(definition)
        error = _verdict(session, next(signatures))
        if error and len(definition.syntax.type_variables) <= _MOST_VARIED:
            others = replace(session, instances={}, notices={})
            if all(str(_verdict(others, signature)) == str(error) for signature in signatures):
                raise error
    sources = {definition.syntax.span.source for definition in definitions}
    return [notice for (span, _), notice in session.notices.items() if span.source in sources]
