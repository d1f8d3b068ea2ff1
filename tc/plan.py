"""A launch plan: everything a host needs to run a compiled program. Every executor reads this and nothing else."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

FORMAT = 1
STATUS = "__status"
SCRATCH = "__scratch"
OWN_BUFFERS = (STATUS, SCRATCH)  # no parameter or result may have their names
SCRATCH_ALIGNMENT = 256  # of each temporary

Role = Literal["input", "inout", "output", "scratch"]


@dataclass(frozen=True)
class Buffer:
    """Types are NumPy's names. Only inputs and inouts can have `strides` (in elements) or a `misalignment`."""

    name: str
    role: Role
    dtype: str
    shape: tuple[int, ...]
    zeroed: bool = False
    strides: tuple[int, ...] | None = None
    misalignment: int = 0


@dataclass(frozen=True)
class Pointer:
    """`offset` bytes past the buffer's first element."""

    buffer: str
    offset: int = 0


@dataclass(frozen=True)
class Scalar:
    """A scalar parameter, or the variable of an enclosing `Repeat`."""

    scalar: str
    dtype: str


@dataclass(frozen=True)
class TensorMap:
    """A tiled `CUtensorMap` with zero fill, passed by value. Axes are innermost first, and `strides` in bytes."""

    buffer: str
    offset: int
    dtype: str
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int


Argument = Pointer | Scalar | TensorMap
Bound = int | dict[str, int]  # a sum over scalars and outer variables, with the constant under "1"


def evaluated(bound: Bound, scalars: Mapping[str, int | float]) -> int:
    if isinstance(bound, int):
        return bound
    return sum(factor * (1 if name == "1" else int(scalars[name])) for name, factor in bound.items())


def size_name(number: int) -> str:
    """Of a scalar that the plan for a class of sizes takes."""
    return f"__size{number}"


def is_size_name(name: str) -> bool:
    return name.startswith("__size")


def stride_name(buffer: str, axis: int | Literal["start"]) -> str:
    """Of the scalar that gives such a plan a stride, or the misalignment of the start."""
    return f"__stride {axis} {buffer}"


@dataclass(frozen=True)
class Launch:
    """No dimension is 0. On the CPU, `grid[0]` counts tasks that may run in any order."""

    kernel: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int  # dynamic
    args: tuple[Argument, ...]


@dataclass(frozen=True)
class Repeat:
    """Only every `period`-th iteration has any effect. The JSON omits that: running them all is right too.

    Once the byte at `flag` is 0 the loop is over. On a GPU its launches then do nothing, so a host need not look.
    """

    variable: str
    start: Bound
    stop: Bound
    launches: tuple[Launch | Repeat, ...]
    period: int = 1
    flag: Pointer | None = None


@dataclass(frozen=True)
class BoundsCheck:
    message: tuple[str, str]  # the text on either side of the offending coordinate
    start: int  # what to add to the reported value to get that coordinate


@dataclass(frozen=True)
class Explanation:
    """What a person is told about one launch."""

    kernel: str
    mapping: str
    statements: tuple[str, ...]
    bytes_moved: int  # the least: each tensor that it reads or writes, once
    boundary: str  # why the next statement was not fused
    slow_paths: tuple[str, ...] = ()  # a statement, and what kept it from a better mapping
    order: tuple[str, ...] = ()  # for each loop, the dependence that keeps it in order
    numbers: tuple[int, ...] = ()  # by which `Options.kernels` names what it runs


@dataclass(frozen=True)
class Plan:
    """`buffers` has the tensor parameters in order, then the results, then `SCRATCH` and `STATUS` if they are needed.

    `STATUS` is one zeroed `uint64`. A failed check raises it to `(1 + its number) << 32 | value`, where the value is
    the subscript clamped to an `int32`.
    """

    arch: str  # "sm_90" and the like, or "cpu"
    prelude: str
    kernels: tuple[tuple[str, str], ...]  # name and source; each compiles alone after the prelude
    options: tuple[str, ...]  # for the compiler
    buffers: tuple[Buffer, ...]
    scalars: tuple[Scalar, ...]  # the parameters passed at launch, in order
    launches: tuple[Launch | Repeat, ...]
    checks: tuple[BoundsCheck, ...] = ()
    explanations: tuple[Explanation, ...] = ()  # one for each of `launches_of(launches)`
    temporaries: tuple[tuple[str, int], ...] = ()  # name and bytes of what lies in `SCRATCH`
    purposes: tuple[str, ...] = ()  # why each of those is stored
    warnings: tuple[str, ...] = ()  # of large kernels on few threads, and of too much scratch
    regions: tuple[tuple[int, tuple[Bound, ...]], ...] = ()  # of each temporary: its offset, and factors of its bytes
    values: Mapping[str, int | float] = field(default_factory=dict)  # of the last `scalars`, which are sizes
    images: Mapping[str, bytes] = field(
        default_factory=dict, repr=False
    )  # each kernel's machine code, if it was exported

    @property
    def source(self) -> str:
        return "\n".join([self.prelude, *(text for _, text in self.kernels)])

    def failure(self, status: int) -> str:
        """The message for a `STATUS` that is not 0."""
        check = self.checks[(status >> 32) - 1]
        value = (status + (1 << 31)) % (1 << 32) - (1 << 31)
        clamped = " or beyond" if value in (-(1 << 31), (1 << 31) - 1) else ""
        return f"{value + check.start}{clamped}".join(check.message)

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "arch": self.arch,
            "source": self.source,
            "options": list(self.options),
            "buffers": [_buffer_json(buffer) for buffer in self.buffers],
            "scalars": [_json(scalar) for scalar in self.scalars if scalar.scalar not in self.values],
            "launches": [_launch_json(entry, self.values) for entry in self.launches],
            "checks": [{"message": "{value}".join(check.message), "start": check.start} for check in self.checks],
        }


def launches_of(entries: Sequence[Launch | Repeat]) -> Iterator[Launch]:
    """Each launch once, however often it is repeated."""
    for entry in entries:
        yield from launches_of(entry.launches) if isinstance(entry, Repeat) else (entry,)


def _json(record: Any) -> dict[str, Any]:
    return {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(record).items()}


def _buffer_json(buffer: Buffer) -> dict[str, Any]:
    return {key: value for key, value in _json(buffer).items() if key not in ("strides", "misalignment") or value}


def _bound_json(bound: Bound, values: Mapping[str, int | float]) -> Bound:
    if isinstance(bound, int):
        return bound
    left = {name: factor for name, factor in bound.items() if name not in values and name != "1"}
    constant = evaluated({name: factor for name, factor in bound.items() if name not in left}, values)
    return {**left, "1": constant} if left else constant


def _argument_json(argument: Argument, values: Mapping[str, int | float]) -> dict[str, Any]:
    if isinstance(argument, Scalar) and argument.scalar in values:
        return {"value": values[argument.scalar], "dtype": argument.dtype}
    return {"tensor_map": _json(argument)} if isinstance(argument, TensorMap) else _json(argument)


def _launch_json(entry: Launch | Repeat, values: Mapping[str, int | float]) -> dict[str, Any]:
    if isinstance(entry, Repeat):
        inner = [_launch_json(launch, values) for launch in entry.launches]
        start, stop = (_bound_json(bound, values) for bound in (entry.start, entry.stop))
        flag = {"while": _json(entry.flag)} if entry.flag else {}
        return {"repeat": entry.variable, "from": start, "to": stop, **flag, "launches": inner}
    return {**_json(entry), "args": [_argument_json(argument, values) for argument in entry.args]}
