"""Prints expressions for the CPU over the lanes of a vector, with the functions of `kernels/cpu/`.

What has no vector form is printed as a loop over the lanes, so any expression can be printed.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tc.codegen.c_lanes import Lanes, lane_stride, varies
from tc.codegen.c_scalars import BY_DOUBLES, OWN_MATH, ScalarPrinter, as_product, cubed_root_of, halves_of
from tc.codegen.expressions import AS_BITS, ATOM, BITWISE, INFIX, TERNARY, UNARY, Code, infix, machine_type
from tc.ir import build, draws, walk
from tc.ir.dtypes import BF16, BOOL, F16, F32, I8, I32, I64, U8, U16, U32, U64, DType
from tc.ir.expr import COMPARISONS, Cast, Check, Const, Expr, Op, Select, Var
from tc.loops import DOT_PAIRS, EXCHANGE, IN_REGISTER, Array, Element, Intrinsic

# Of floats and doubles.
_REGISTER_OPS = ("min", "max", "fmin", "fmax", "fabs", "copysign", "sqrt", "rsqrt", "fma", "nextafter")
_FAR = 1 << 30
_ROUNDINGS = ("trunc", "floor", "ceil", "round")


def _call(name: str, dtype: DType, *args: str) -> Code:
    return Code(f"{name}({', '.join(args)})", ATOM, dtype)


def _is_widened(e: Expr) -> bool:
    return isinstance(e, Cast) and e.dtype is I64 and e.value.dtype is I32


def _is_exact_integer(e: Expr) -> bool:
    """Whether it is a 16-bit float that holds a small integer exactly, as a quantised weight is."""
    largest = {F16: 2048, BF16: 256}.get(e.dtype, -1)
    return isinstance(e, Cast) and e.value.dtype.is_integer and max(map(abs, e.value.bounds)) <= largest


def _is_number(e: Expr) -> bool:
    return isinstance(e, Const) and not math.isnan(e.value)


@dataclass(frozen=True)
class Mask:
    """The lanes that are running."""

    name: str
    occupied: bool  # one at least is known to be


class VectorPrinter:
    """A `Code`'s type is that of one lane. Types narrower than 32 bits are held in 32, and a `bool` as a mask."""

    def __init__(self, scalars: ScalarPrinter, lanes: Lanes) -> None:
        self.scalars, self.lanes, self.width = scalars, lanes, lanes.lane.extent
        self.mask_type = I32 if 4 * self.width == scalars.vector_bytes else I64
        self.mask: Mask | None = None
        scalars.need_vectors()

    def varies(self, *roots: Expr) -> bool:
        return varies(self.lanes.varying, *roots)

    def stride(self, offset: Expr) -> int | None:
        return lane_stride(offset, self.lanes.lane, self.lanes.varying)

    def held(self, dtype: DType) -> DType:
        if dtype is BOOL:
            return self.mask_type
        return dtype if dtype.bits >= 32 else U32 if dtype.is_float else I32

    def type_name(self, dtype: DType) -> str:
        return f"tc_{dtype.value}x{self.width}"

    def fills_register(self, dtype: DType) -> bool:
        return dtype.bits == self.mask_type.bits

    def new_mask(self, occupied: bool) -> Mask:
        return Mask(self.scalars.names.of(object(), "mask"), occupied)

    def declare_mask(self, mask: Mask, lanes: str) -> str:
        """Of those lanes that are also running now."""
        value = f"{self.mask.name} & {lanes}" if self.mask else lanes
        return f"const {self.type_name(self.mask_type)} {mask.name} = {value};"

    @contextmanager
    def under(self, mask: Mask | None) -> Iterator[None]:
        before, self.mask = self.mask, mask
        yield
        self.mask = before

    def each_lane(self) -> str:
        """The head of a loop over the running lanes."""
        lane = self.scalars.text(self.lanes.lane)
        head = f"for (int {lane} = 0; {lane} < {self.width}; ++{lane})"
        return f"{head} if ({self.mask.name}[{lane}])" if self.mask else head

    def typed(self, e: Expr, dtype: DType) -> Code:
        dtype = self.held(dtype)
        if self.varies(e):
            return self.convert(self._code(e), dtype)
        value = self._uniform(e, I32 if e.dtype is BOOL else dtype)
        return _call("tc_splat", dtype, self.type_name(dtype), f"-{value.at(ATOM)}" if e.dtype is BOOL else value.text)

    def code(self, e: Expr) -> Code:
        return self.typed(e, machine_type(e.dtype, e.bounds))

    def convert(self, value: Code, dtype: DType) -> Code:
        if {value.dtype, dtype} == {U16, U32} and self.fills_register(U32):
            return _call("tc_widen" if dtype is U32 else "tc_narrow", dtype, value.text)
        return value if value.dtype is dtype else _call("tc_convert", dtype, self.type_name(dtype), value.text)

    def blend(self, mask: Code, then: Code, otherwise: Code) -> Code:
        dtype = then.dtype
        if self.fills_register(dtype):
            return _call("tc_blend", dtype, self.type_name(dtype), mask.text, then.text, otherwise.text)
        bits = I64 if dtype.bits == 64 else I32
        sides = (self._bits(side, bits).text for side in (then, otherwise))
        return self._bits(_call("tc_mix", bits, self.convert(mask, bits).text, *sides), dtype)

    def first_address(self, array: Array, offset: Expr) -> str:
        """Of lane 0, for an offset with a constant stride."""
        first = build.sub(offset, build.mul(self.lanes.lane, self.stride(offset) or 0))
        return f"&{self.scalars.array(array)}[{self._uniform(first, machine_type(I64, first.bounds)).text}]"

    def in_memory(self, array: Array, offset: Expr) -> Code:
        """Neighbouring elements as one vector, in the width that they are stored in."""
        stored = {BOOL: U8, **AS_BITS}.get(array.dtype, array.dtype)
        return Code(f"*({self.type_name(stored)}_at*){self.first_address(array, offset)}", UNARY, stored)

    def _bits(self, value: Code, dtype: DType) -> Code:
        return value if value.dtype is dtype else Code(f"({self.type_name(dtype)}){value.at(UNARY)}", UNARY, dtype)

    def _touches_memory(self, *roots: Expr) -> bool:
        nodes = list(walk.nodes(*roots))
        arrays = (node.array for node in nodes if isinstance(node, Element))
        return any(isinstance(node, Check) for node in nodes) or any(
            a.space != "register" or a.size > 1 for a in arrays
        )

    def _uniform(self, e: Expr, dtype: DType) -> Code:
        value = self.scalars.code(e).to(dtype) if e.dtype is not I64 else self.scalars.typed(e, dtype)
        if self.mask and not self.mask.occupied and self._touches_memory(e):
            return Code(f"tc_any((tc_ints){self.mask.name}) ? {value.at(UNARY)} : 0", TERNARY, dtype)
        return value

    def _code(self, e: Expr) -> Code:
        dtype = self.held(machine_type(e.dtype, e.bounds))
        found: Code | None = None
        match e:
            case Var() if e is self.lanes.lane:
                found = Code(f"(({self.type_name(dtype)}){{{', '.join(map(str, range(self.width)))}}})", ATOM, dtype)
            case Var(name):
                found = Code(self.scalars.names.of(e, name), ATOM, dtype)
            case Element(array, offset) if array in self.lanes.varying:
                found = None if self.varies(offset) else Code(self.scalars.element(array, offset), ATOM, dtype)
            case Element():
                found = self._load(e, dtype)
            case Select():
                found = self._select(e, dtype)
            case Intrinsic(primitive, (value, Const(distance))) if primitive == EXCHANGE:
                sources = (str(lane ^ int(distance)) for lane in range(self.width))
                found = _call(primitive.name, dtype, *[self.typed(value, dtype).text] * 2, *sources)
            case Intrinsic(primitive, (value,)) if primitive == IN_REGISTER:
                found = self.typed(value, dtype)
                found = _call(primitive.name, dtype, found.text) if self.fills_register(dtype) else found
            case Intrinsic(primitive, args) if primitive == DOT_PAIRS:
                self.scalars.need_vectors(primitive.header)
                words = (self.typed(arg, arg.dtype).text for arg in args)
                found = _call(f"{primitive.name}_{dtype.value}", dtype, *words)
            case Cast(value):
                found = self._cast(value, machine_type(e.dtype, e.bounds))
            case Op("uniform"):
                found = self._draw(e) if self.fills_register(F32) else None
            case Op():
                found = self._float_op(e) if e.args[0].dtype.is_float else self._integer_op(e)
        return found or self._by_lane(e, dtype)

    def _by_lane(self, e: Expr, dtype: DType) -> Code:
        scalars = self.scalars
        value = f"-(int)({scalars.text(e)})" if e.dtype is BOOL else scalars.text(e)
        unrolled = '_Pragma("GCC unroll 16") ' if isinstance(e, Element) and not self.mask else ""
        loop = f"{unrolled}{self.each_lane()} tc_each[{scalars.text(self.lanes.lane)}] = {value};"
        return Code(f"({{ {self.type_name(dtype)} tc_each = {{0}}; {loop} tc_each; }})", ATOM, dtype)

    def _load(self, e: Element, dtype: DType) -> Code | None:
        stride, whole = self.stride(e.offset), self.fills_register(e.dtype)
        masks = [f"(tc_ints){self.mask.name}"] if self.mask else []
        if whole and ((stride == 1 and masks) or (stride == 2 and e.dtype.bits == 32)):
            name = "tc_load" + "_alternate" * (stride == 2) + "_masked" * len(masks)
            return Code(
                f"({self.type_name(dtype)}){name}({', '.join([self.first_address(e.array, e.offset), *masks])})",
                UNARY,
                dtype,
            )
        if stride == 2 and e.dtype in (F16, BF16) and self.fills_register(F32) and not masks:
            return _call("tc_load_alternate_shorts", dtype, self.first_address(e.array, e.offset))
        if stride == -1 and whole and e.dtype.bits >= 32:
            return self._load_backwards(e, dtype)
        if stride != 1:
            return None
        stored = self.in_memory(e.array, e.offset)  # to gcc an unaligned vector is a type of its own
        text = stored.text
        if masks and stored.dtype.bits < 32 and self.fills_register(I32):
            text = f"tc_load_masked{stored.dtype.bits}({self.first_address(e.array, e.offset)}, {masks.pop()})"
        loaded = self.convert(Code(f"({self.type_name(stored.dtype)}){text}", UNARY, stored.dtype), dtype)
        if text == stored.text and stored.dtype in (I8, U8) and dtype is I32 and self.fills_register(I32):
            loaded = _call(f"tc_widen_{stored.dtype.value}", dtype, stored.text)
        loaded = self._compare("ne", loaded, Code("0", ATOM, dtype)) if e.dtype is BOOL else loaded
        if masks:
            return Code(f"tc_all({masks[0]}) ? {loaded.text} : {self._by_lane(e, dtype).text}", TERNARY, dtype)
        return loaded

    def _load_backwards(self, e: Element, dtype: DType) -> Code:
        last, kind = self.width - 1, self.type_name(dtype)
        address, order = f"{self.first_address(e.array, e.offset)} - {last}", ", ".join(map(str, range(last, -1, -1)))
        loaded = f"*({kind}_at*)({address})"
        if self.mask:
            loaded = f"tc_load_masked({address}, (tc_ints)tc_shuffle({self.mask.name}, {self.mask.name}, {order}))"
        return Code(
            f"({{ const {kind} tc_ahead = ({kind}){loaded}; tc_shuffle(tc_ahead, tc_ahead, {order}); }})", ATOM, dtype
        )

    def _select(self, e: Select, dtype: DType) -> Code:
        sides = (e.then, e.otherwise)
        if not self.varies(e.condition):
            then, otherwise = (self.typed(side, dtype).at(UNARY) for side in sides)
            return Code(f"{self._uniform(e.condition, BOOL).at(UNARY)} ? {then} : {otherwise}", TERNARY, dtype)
        condition = self.code(e.condition)
        if not self._touches_memory(*sides):
            if e.otherwise is build.FALSE:
                return infix("and", condition, self.code(e.then))
            return self.blend(condition, *(self.typed(side, dtype) for side in sides))
        yes, no = self.new_mask(False), self.new_mask(False)
        declarations = [self.declare_mask(yes, condition.at(UNARY)), self.declare_mask(no, f"~{yes.name}")]
        with self.under(yes):
            taken = self.typed(e.then, dtype)
        loaded = isinstance(e.then, Element) and e.then.array not in self.lanes.varying and self.varies(e.then)
        with self.under(no):  # a masked load gives 0 where it is off
            zero = loaded and e.otherwise is build.const(0, e.dtype)
            mask = Code(yes.name, ATOM, self.mask_type)
            blended = taken if zero else self.blend(mask, taken, self.typed(e.otherwise, dtype))
        return Code(f"({{ {' '.join(declarations)} {blended.text}; }})", ATOM, dtype)

    def _draw(self, e: Op) -> Code:
        """The blocks of Philox that all lanes share are computed once, and neighbours share the last."""
        seed, *coordinates = e.args
        *earlier, (first, last) = draws.pairs(coordinates, build.const(draws.ABSENT))
        self.scalars.need_vectors("random.h", "cpu/random.h")
        shared: list[tuple[Expr, Expr]] = []
        if self.varies(seed) or (self.mask and self._touches_memory(*e.args)):
            key = self.typed(seed, I64).text
        else:
            shared = list(itertools.takewhile(lambda pair: not self.varies(*pair), earlier))
            key = self.scalars.key(seed, shared).to(I64).text
            if shared == earlier and not self.varies(first) and self.stride(last) == 1:
                start = build.sub(last, self.lanes.lane)
                return _call("tc_uniform_run", F32, key, *map(self.scalars.text, (first, start)))
            key = _call("tc_splat", I64, self.type_name(I64), key).text
        for pair in earlier[len(shared) :]:
            key = _call("tc_vnext_key", I64, key, *(self.typed(x, I64).text for x in pair)).text
        return _call("tc_vuniform", F32, key, *(self.typed(x, I64).text for x in (first, last)))

    def _compare(self, name: str, a: Code, b: Code) -> Code:
        """To gcc the result is a type of its own, which `?:` refuses to mix with ours, so it is always cast."""
        text, level, _ = infix(name, a, b)
        bits = I64 if a.dtype.bits == 64 else I32
        return self.convert(self._bits(Code(text, level, BOOL), bits), self.mask_type)

    def _cast(self, value: Expr, dtype: DType) -> Code | None:
        source = value.dtype
        if dtype is F32 and _is_exact_integer(value):
            return self._cast(value.children[0], F32)
        if dtype in AS_BITS and source.is_integer and max(map(abs, value.bounds)) <= 1 << 24:
            return self._cast(Cast(value, F32), dtype)
        if source in AS_BITS or dtype in AS_BITS:
            if F32 not in (source, dtype) or not self.fills_register(F32):
                return None
            self.scalars.need_vectors(*["cpu/float8.h"] * (source.is_float8 or dtype.is_float8))
            return _call(f"tc_v{source}_to_{dtype}", self.held(dtype), self.code(value).text)
        if dtype is BOOL:
            code = self.code(value)
            return self._compare("ne", code, self.typed(build.const(0, source), code.dtype))
        if source.is_float and not dtype.is_float:
            if source is not F32 or not self.fills_register(F32) or (dtype is not I32 and dtype.bits >= 32):
                return None
            if dtype is not I32:
                value = Op(
                    "min", (Op("max", (value, build.const(dtype.limits[0], F32))), build.const(dtype.limits[1], F32))
                )
            return _call("tc_vfloat32_to_int32", I32, self.code(value).text)
        if dtype is I32 and machine_type(source, value.bounds) is I64 and self.stride(value) == 1:
            lane = self.lanes.lane
            return self.code(Op("add", (Cast(build.sub(value, lane), I32), Cast(lane, I32))))
        code = self.code(value)
        if source is BOOL:
            return self.convert(Code(f"-{code.at(ATOM)}", UNARY, code.dtype), self.held(dtype))
        if dtype.bits >= 32:
            return self.convert(code, dtype)
        spare = 32 - dtype.bits
        raised = self._bits(
            Code(f"{self.convert(code, U32).at(UNARY)} << {spare}", BITWISE, U32), I32 if dtype.is_signed else U32
        )
        return self._bits(Code(f"{raised.at(UNARY)} >> {spare}", BITWISE, raised.dtype), I32)

    def _float_op(self, e: Op) -> Code | None:
        dtype, name = e.args[0].dtype, {"abs": "fabs", "fdivide": "div"}.get(e.name, e.name)
        own = OWN_MATH.get((name, dtype), ())
        match name:
            case "detach":
                return self.code(e.args[0])
            case "pow" if x := cubed_root_of(e):
                return _call("tc_vrsqrt_cubed_float32", F32, self.code(x).text) if self.fills_register(F32) else None
            case "pow" if product := as_product(e):
                return self.code(product)
            case "pow" if (halves := halves_of(e)) is not None and self.fills_register(dtype):
                self.scalars.need_vectors(*BY_DOUBLES)
                return _call(f"tc_vpower_{dtype.value}", dtype, self.code(e.args[0]).text, str(halves))
            case "neg":
                return Code(f"-{self.code(e.args[0]).at(ATOM)}", UNARY, dtype)
            case "isnan":
                return self.code(Op("ne", e.args * 2))
            case "isinf":
                return self.code(Op("eq", (Op("fabs", e.args), build.const(math.inf, dtype))))
            case "fmin" | "fmax" if self.fills_register(dtype) and _is_number(e.args[1]):
                plain = "tc_smaller" if name == "fmin" else "tc_larger"
                return _call(f"{plain}_{dtype.value}", dtype, *(self.code(arg).text for arg in e.args))
            case _ if name in COMPARISONS:
                return self._compare(name, *map(self.code, e.args))
            case _ if name in INFIX and name != "mod":
                return infix(name, *map(self.code, e.args))
            case _ if (own or name in _REGISTER_OPS + _ROUNDINGS) and self.fills_register(dtype):
                self.scalars.need_vectors(*own)
                return _call(f"tc_v{name}_{dtype.value}", dtype, *(self.code(arg).text for arg in e.args))
        return None

    def _narrow_comparison(self, e: Op) -> Expr | None:
        """A test of an index in 32 bits. How far away the bound is matters only if it is near."""
        gap = build.sub(*e.args)
        stride = self.stride(gap)
        if not stride or abs(stride) * self.width >= _FAR or any(x.bounds == I64.limits for x in (gap, *e.args)):
            return None
        steps = build.mul(self.lanes.lane, stride)
        return Op(
            e.name, (steps, Op("max", (Op("min", (build.sub(steps, gap), build.const(_FAR))), build.const(-_FAR))))
        )

    def _integer_op(self, e: Op) -> Code | None:
        name, (a, b) = e.name, (e.args[0], e.args[-1])
        name = {"min": "and", "max": "or"}.get(name, name) if a.dtype is BOOL else name
        if a.dtype is BOOL and name not in ("not", "and", "or", "xor", "detach"):
            return None
        dtype = self.held(machine_type(a.dtype, *(x.bounds for x in (e, *e.args))))
        unsigned = U64 if dtype.bits == 64 else U32
        constant = build.known(b)
        match name:
            case "detach":
                return self.code(a)
            case "not" | "invert":
                return Code(f"~{self.typed(a, dtype).at(ATOM)}", UNARY, dtype)
            case "neg":
                return self._bits(Code(f"-{self.typed(a, unsigned).at(ATOM)}", UNARY, unsigned), dtype)
            case "add" | "sub" | "mul" if e.wraps:
                return self._bits(infix(name, self.typed(a, unsigned), self.typed(b, unsigned)), dtype)
            case "add" | "sub" | "mul" | "and" | "or" | "xor":
                return infix(name, self.typed(a, dtype), self.typed(b, dtype))
            case "lt" | "le" | "eq" | "ne" if all(map(_is_widened, e.args)):
                return self.code(Op(name, (a.children[0], b.children[0])))
            case "lt" | "le" | "eq" | "ne" if dtype is I64 and (narrow := self._narrow_comparison(e)):
                return self.code(narrow)
            case "lt" | "le" | "eq" | "ne":
                return self._compare(name, self.typed(a, dtype), self.typed(b, dtype))
            case "min" | "max" | "abs":
                other = Op("neg", (a,)) if name == "abs" else b
                x, y = (self.scalars.names.of(object(), "side") for _ in range(2))
                left, right = Code(x, ATOM, dtype), Code(y, ATOM, dtype)
                if name == "abs" and not a.dtype.is_signed:
                    return self.code(a)
                less = self._compare("lt", left, right)
                chosen = self.blend(less, left, right) if name == "min" else self.blend(less, right, left)
                named = f"{x} = {self.typed(a, dtype).text}, {y} = {self.typed(other, dtype).text}"
                return Code(f"({{ const {self.type_name(dtype)} {named}; {chosen.text}; }})", ATOM, dtype)
            case "shr" if constant is not None and 0 <= constant < dtype.bits:
                return Code(f"{self.typed(a, dtype).at(UNARY)} >> {constant}", BITWISE, dtype)
            case "shl" if constant is not None and 0 <= constant < dtype.bits:
                return self._bits(Code(f"{self.typed(a, unsigned).at(UNARY)} << {constant}", BITWISE, unsigned), dtype)
            case "div" if constant is not None and constant > 0 and constant.bit_count() == 1:
                return Code(f"{self.typed(a, dtype).at(UNARY)} >> {constant.bit_length() - 1}", BITWISE, dtype)
            case "mod" if constant is not None and constant > 0 and constant.bit_count() == 1:
                return infix("and", self.typed(a, dtype), self.typed(build.const(constant - 1, a.dtype), dtype))
            case "div" | "mod" if constant is not None and constant > 0 and a.bounds[0] >= 0:
                return self._bits(infix(name, self.typed(a, unsigned), self.typed(b, unsigned)), dtype)
        return None
