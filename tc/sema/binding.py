"""Binds a def's type variables, sizes and `...` to its arguments, whether they come from Python or from TC."""

from __future__ import annotations

from collections.abc import Mapping

from tc.ir import build
from tc.ir.dtypes import BF16, BOOL, F16, F32, DType
from tc.sema import types
from tc.sema.context import Mismatch, ScalarType, Signature, TensorType
from tc.sema.graph import Use
from tc.sema.nodes import Read
from tc.sema.operators import common_type, loose_type
from tc.sema.values import Scalar
from tc.sema.wording import count, listed, typed
from tc.syntax import tree


def declaration(definition_name: str, parameter: tree.Parameter) -> str:
    assert parameter.type is not None
    return f"`{' '.join(parameter.type.span.text.split())} {parameter.name}` of {definition_name}"


def dimensions(type_: tree.Type, shape: tuple[int, ...]) -> list[tuple[tree.Node, tuple[int, ...]]]:
    """Each dimension with the lengths that it stands for: one, unless it is `...`."""
    spare = len(shape) - len(type_.dimensions) + 1
    paired, at = [], 0
    for dimension in type_.dimensions:
        width = spare if isinstance(dimension, tree.Dots) else 1
        paired.append((dimension, shape[at : at + width]))
        at += width
    return paired


def _least_rank(type_: tree.Type) -> int:
    return sum(not isinstance(dimension, tree.Dots) for dimension in type_.dimensions)


def fits_rank(type_: tree.Type, rank: int) -> bool:
    fixed = _least_rank(type_)
    return rank == fixed or (rank > fixed and fixed < len(type_.dimensions))


def rank_in_words(type_: tree.Type) -> str:
    fixed = _least_rank(type_)
    return ("at least " if fixed < len(type_.dimensions) else "") + count(fixed, "axis")


def _widest(parameter: tree.Parameter, dtype: DType) -> DType:
    """What a scalar parameter of this type can take.

    A generic one with a default is a setting, such as an epsilon or a base. Its type follows the tensors' so that it
    can be `double`, and not so that it can be 16 bits.
    """
    assert parameter.type is not None
    is_setting = parameter.is_scalar and parameter.has_default and parameter.type.is_variable
    return dtype.wide if is_setting and dtype.is_float else dtype


def scalar_type(value: Scalar, dtype: DType, definition_name: str, parameter: tree.Parameter) -> ScalarType:
    described, widest = declaration(definition_name, parameter), _widest(parameter, dtype)
    if value.dtype.is_complex and not dtype.is_complex:
        raise Mismatch(parameter.name, f"{described} is {dtype}, and its argument is complex; {types.TO_REAL}")
    if value.dtype.is_float and not dtype.is_float:
        raise Mismatch(
            parameter.name, f"{described} takes an integer, and its argument is a float; cast it if that is meant"
        )
    if value.dtype.is_float and not value.is_loose and types.mixed(value.dtype, dtype) is not dtype:
        if types.mixed(value.dtype, widest) is widest:
            return ScalarType(dtype, widest)
        problem = f"{described} is {widest}, so its argument, a {value.dtype}, would lose precision"
        remedy = f"cast it with `{widest}(...)` if that is meant"
        if widest.bits < 32:
            kept = {F16: "3 digits, and is infinite past 65504", BF16: "2 digits"}.get(widest, "1 digit")
            remedy = f"declare the parameter `{value.dtype}`, or {remedy}: {widest} keeps about {kept}"
        raise Mismatch(parameter.name, f"{problem}; {remedy}")
    if not dtype.is_float:
        constant = None if value.constant is None else build.known(value.to(dtype))
        return ScalarType(
            dtype, dtype, int(bool(value.constant)) if dtype is BOOL and constant is not None else constant
        )
    # A setting such as `eps = 1e-12` would be lost in 16 bits.
    unrounded = dtype.bits < 32 and not value.uses.indices and value.expr.dtype is not dtype
    return ScalarType(dtype, F32 if unrounded else dtype)


class _Binder:
    def __init__(self, use: Use) -> None:
        self.name = use.definition.name
        self.sizes = use.definition.body.sizes
        self.lengths: dict[str, tuple[tuple[int, ...], str]] = {}  # of each size and `...`, and who decided them
        self.types: dict[str, tuple[DType, str]] = {}

    def shape(self, parameter: tree.Parameter, type_: tree.Type, shape: tuple[int, ...], shown: str) -> None:
        described = declaration(self.name, parameter)
        if not fits_rank(type_, len(shape)):
            found = count(len(shape), "axis") if shape else "none: it is a scalar"
            raise Mismatch(
                parameter.name, f"{described} has {rank_in_words(type_)}, but its argument{shown} has {found}"
            )
        for dimension, lengths in dimensions(type_, shape):
            if isinstance(dimension, tree.Dots) or (isinstance(dimension, Read) and dimension.name in self.sizes):
                size = dimension.name if isinstance(dimension, Read) else "..."
                earlier, source = self.lengths.setdefault(size, (lengths, parameter.name))
                if earlier != lengths:
                    a, b = (f"({listed(x)})" if size == "..." else x[0] for x in (earlier, lengths))
                    problem = f"`{size}` is {a} in `{source}`, but {b} in {described}, whose argument has shape"
                    raise Mismatch(parameter.name, f"{problem} ({listed(shape)}); nothing broadcasts", of_lengths=True)

    def element(self, parameter: tree.Parameter, type_: tree.Type, dtype: DType) -> None:
        element = type_.element.id
        wanted, source = (type_.dtype, "") if type_.dtype else self.types.setdefault(element, (dtype, parameter.name))
        if dtype not in (wanted, _widest(parameter, wanted)):
            because = f", as `{element}` is in `{source}`," if source else ""
            problem = f"{declaration(self.name, parameter)} must be {wanted}{because} but its argument is {dtype}"
            alias = f" ({dtype.value})" if str(dtype) != dtype.value else ""
            raise Mismatch(parameter.name, f"{problem}{alias}; a tensor is never converted for you")


def bind(use: Use, arguments: Mapping[str, TensorType | Scalar], loose: DType, probing: bool = False) -> Signature:
    """`loose` is the type of a float argument with no width, where nothing else decides it."""
    binder = _Binder(use)
    typed_parameters = [(p, p.type) for p in use.definition.body.parameters if p.type]
    scalars: dict[str, list[Scalar]] = {}
    for parameter, type_ in typed_parameters:
        argument = arguments.get(parameter.name)
        if isinstance(argument, TensorType):
            shown = "" if probing else f", {typed(argument.dtype, argument.shape)},"
            binder.shape(parameter, type_, argument.shape, shown)
            binder.element(parameter, type_, argument.dtype)
        else:
            binder.shape(parameter, type_, (), "")
            if argument and type_.is_variable:
                scalars.setdefault(type_.element.id, []).append(argument)
    variables = {name: common_type(values) or loose_type(values, loose) for name, values in scalars.items()}
    variables |= {name: dtype for name, (dtype, _) in binder.types.items()}
    bound: list[tuple[str, TensorType | ScalarType]] = []
    for parameter, type_ in typed_parameters:
        name, argument = parameter.name, arguments.get(parameter.name)
        if isinstance(argument, Scalar):
            dtype = type_.dtype or variables[type_.element.id]
            bound.append((name, scalar_type(argument, dtype, binder.name, parameter)))
        elif argument:
            bound.append((name, argument))
    dots = binder.lengths.pop("...", ((), ""))[0]
    sizes = tuple((size, lengths[0]) for size, (lengths, _) in binder.lengths.items())
    return Signature(use, tuple(bound), tuple(sorted(variables.items(), key=lambda item: item[0])), sizes, dots)
