"""The value that each kind of statement makes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tc.diagnostics import InternalError
from tc.ir import build, walk
from tc.ir.dtypes import F32, F64, I64, DType
from tc.ir.expr import Op, Tensor, Var
from tc.ir.program import Map, Range, Reduce, Statement, Update, identity, reads
from tc.reference.domain import blocks, grid_axes
from tc.reference.operators import Array
from tc.reference.points import MEMBER, Frame, Points, values

_COMBINE: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def compute(statement: Statement, frame: Frame) -> Array:
    if frame.size > 1 and not _varies(statement, frame):
        frame = replace(frame, size=1)
    with np.errstate(all="ignore"):
        match statement:
            case Map():
                return _map(statement, frame)
            case Reduce(op="argsort"):
                return _order(statement, frame)
            case Reduce():
                return _reduce(statement, frame) if statement.op in _COMBINE else _position(statement, frame)
            case Update():
                return _update(statement, frame)


def _varies(statement: Statement, frame: Frame) -> bool:
    used: list[Tensor | Var] = [*reads(statement), *walk.variables(*statement.expressions)]
    return any(len(frame.values[symbol]) > 1 for symbol in used if symbol in frame.values)


def _place(axes: Sequence[Var], points: Points) -> tuple[Array, ...]:
    return tuple(points.indices[index] for index in (MEMBER, *axes))


def _accumulator(op: str | None, dtype: DType) -> np.dtype[Any]:
    """Sums carry spare digits, so that the order of their terms hardly matters."""
    if op == "add" and dtype.real in (F32, F64):
        return np.result_type(dtype.numpy, np.float64 if dtype.real is F32 else np.longdouble)
    return dtype.numpy


def _map(statement: Map, frame: Frame) -> Array:
    result = np.empty((frame.size, *statement.target.shape), statement.target.dtype.numpy)
    for points in blocks([Range.of(a) for a in statement.axes], frame):
        result[_place(statement.axes, points)] = values([statement.value], frame, points)[0]
    return result


def _reduce(statement: Reduce, frame: Frame) -> Array:
    op, value, target = statement.op, statement.value, statement.target
    wide = _accumulator(op, target.dtype)
    result = np.full((frame.size, *target.shape), identity(op, target.dtype).value, wide)
    ranges = [*map(Range.of, statement.axes), *statement.ranges]
    reduced = tuple(n for n, index in enumerate(grid_axes(ranges), 1) if index not in statement.axes)
    dense = all(r.constant for r in ranges)
    contraction = dense and op == "add" and isinstance(value, Op) and value.name == "mul" and value.dtype.is_float
    operands = value.children if contraction else (value,)
    footprints = [statement.axes, *map(walk.variables, operands)] if contraction else []
    for points in blocks(ranges, frame, footprints):
        terms = values(operands, frame, points)
        if contraction:
            partial = _contract(terms, points, reduced)
        else:
            partial = _COMBINE[op].reduce(points.spread(terms[0]), reduced, wide, keepdims=True)
        place = _place(statement.axes, points)
        if dense:
            result[place] = _COMBINE[op](result[place], partial)
        else:
            _COMBINE[op].at(result, place, partial)
    return result.astype(target.dtype.numpy)


def _contract(factors: list[Array], points: Points, reduced: tuple[int, ...]) -> Array:
    """Sums a product without forming it."""
    labelled: list[Any] = []
    spanned: set[int] = set()
    for factor in factors:
        labels = [n for n, length in enumerate(factor.shape) if length > 1]
        labelled += [factor.squeeze().astype(np.float64), labels]
        spanned.update(labels)
    kept = sorted(spanned.difference(reduced))
    repeats = np.prod([points.shape[n] for n in reduced if n not in spanned])
    total = np.einsum(*labelled, kept, optimize=True) * repeats
    return np.reshape(total, [length if n in kept else 1 for n, length in enumerate(points.shape)])


def _position(statement: Reduce, frame: Frame) -> Array:
    """Finds the extreme, and then the least index that has it."""
    value, never = statement.value, I64.limits[1]
    extreme = Tensor("extreme", value.dtype, statement.target.shape)
    found = _reduce(replace(statement, target=extreme, op="min" if statement.op == "argmin" else "max"), frame)
    hit = build.either(build.op("ne", value, value), build.eq(value, build.load(extreme, statement.axes)))
    search = replace(statement, op="min", value=build.select(hit, statement.ranges[0].index, never))
    first = _reduce(search, replace(frame, values=frame.values | {extreme: found}))
    return np.where(first == never, -1, first)


def _order(statement: Reduce, frame: Frame) -> Array:
    """Lists the keys of all the rows, and sorts them by row, key and index."""
    (*batch, places), (over,) = statement.axes, statement.ranges
    result = np.full((frame.size, *statement.target.shape), -1, np.int64)
    listed = []
    for points in blocks([*map(Range.of, batch), over], frame) if result.size else ():
        row = np.ravel_multi_index(_place(batch, points), result.shape[:-1])
        columns = points.indices[over.index], values([statement.value], frame, points)[0], row
        listed.append([points.spread(column).ravel() for column in columns])
    if listed:
        indices, keys, rows = map(np.concatenate, zip(*listed))
        order = np.lexsort((indices, keys, rows))
        rows = rows[order]
        place = np.arange(len(rows)) - np.searchsorted(rows, rows)
        wanted = place < places.extent
        result.reshape(-1, places.extent)[rows[wanted], place[wanted]] = indices[order[wanted]]
    return result


def _update(statement: Update, frame: Frame) -> Array:
    target = statement.target
    base = np.broadcast_to(frame.values[statement.base], (frame.size, *target.shape))
    result = base.astype(_accumulator(statement.op, target.dtype), order="C")
    for points in blocks(statement.ranges, frame):
        if statement.predicate is not build.TRUE:
            points = points.where(values([statement.predicate], frame, points)[0])
            if points.shape == (0,):
                continue
        value, *subscripts = values([statement.value, *statement.subscripts], frame, points)
        if any(at.min() < 0 or at.max() >= extent for at, extent in zip(subscripts, target.shape)):
            raise InternalError(statement.origin.describe("reference: a write is out of bounds, and was not checked"))
        place = (points.spread(points.indices[MEMBER]), *subscripts)
        if statement.op:
            _COMBINE[statement.op].at(result, place, value.astype(result.dtype))
        else:
            result[place] = value
    return result.astype(target.dtype.numpy, copy=False)
