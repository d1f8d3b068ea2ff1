"""Plans for a unit and its arguments, kept on disk so that a warm start runs no pass at all."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from tc import resources, sema
from tc.ir.arguments import NumberArgument
from tc.ir.program import Layout, Program
from tc.options import Cpu, Gpu, Options
from tc.pipeline import front
from tc.pipeline.guards import disabled, running
from tc.plan import Plan
from tc.runtime import cache

Number = bool | int | float | complex


@dataclass(frozen=True)
class Signature:
    arguments: Mapping[str, front.Argument]  # defaults that were left out are not here
    layouts: Mapping[str, Layout]
    value_of: Callable[[str], Number]  # of a number, or an array of rank 0

    @property
    def described(self) -> list[tuple[str, object]]:
        """The arguments, as far as a program depends on them, its constants apart."""
        return [(name, _key(argument)) for name, argument in self.arguments.items()]

    def keeping(self, numbers: Iterable[str]) -> Signature:
        """With just these values. A call's own signature would keep its arrays alive."""
        return Signature(self.arguments, self.layouts, {name: self.value_of(name) for name in numbers}.__getitem__)


@dataclass(frozen=True)
class Specialised:
    """A program or its plan, good for any arguments of this signature that have these constants."""

    constants: frozenset[str]
    read: frozenset[str]  # the arrays of rank 0 that it takes as numbers
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Checked(Specialised):
    program: Program


@dataclass(frozen=True)
class Planned(Specialised):
    plan: Plan


Instead = Callable[[Signature, Checked, Program], Planned | None]  # the program is flat


def number_class(value: Number) -> Hashable:
    """All that the compiler may learn of a number that it does not make a constant."""
    if type(value) is not int:
        return type(value).__name__
    return "int32" if -(2**31) <= value < 2**31 else "int64" if -(2**63) <= value < 2**63 else ("huge", value > 0)


def check(unit: front.Unit, signature: Signature) -> Checked:
    read: dict[str, front.Argument] = {}
    while True:
        try:
            checked = unit.check({**signature.arguments, **read})
            return Checked(checked.constants, frozenset(read), checked.warnings, checked.program)
        except sema.NeedsValue as need:
            read[need.parameter] = NumberArgument(signature.value_of(need.parameter))


def plan(
    unit: front.Unit, signature: Signature, target: Gpu | Cpu, options: Options, instead: Instead | None = None
) -> Planned:
    """Which numbers are constants is known only after checking, so an entry may be just a list of more to ask with.

    Before it compiles, it asks `instead` for a plan that will do.
    """
    key = [compiler_digest(), unit.key, repr((signature.described, signature.layouts, target, options, disabled()))]
    checked = functools.cache(lambda: check(unit, signature))
    flattened = functools.cache(lambda: front.flatten(checked().program))
    asked: frozenset[str] = frozenset()

    def build() -> bytes:
        found = checked()
        if not found.constants <= asked:
            return pickle.dumps(found.constants)
        flat = flattened()
        with running("code generation", unit.name):
            from tc.pipeline import back  # the larger half of the compiler, which a warm start does not import

            made = back.compile_plan(flat, signature.layouts, target, options)
        return pickle.dumps(Planned(found.constants, found.read, found.warnings + made.warnings, made))

    while True:
        values = repr([(name, signature.value_of(name)) for name in sorted(asked)])
        content = cache.find([*key, values], ".plan")
        would_compile = content is None and checked().constants <= asked
        if would_compile and instead and (other := instead(signature, checked(), flattened())):
            return other
        entry = pickle.loads(content or cache.data([*key, values], ".plan", build))
        if isinstance(entry, Planned):
            return entry
        asked |= entry


def describe_schedule(unit: front.Unit, signature: Signature, target: Gpu | Cpu, options: Options) -> str:
    flat = front.flatten(check(unit, signature).program)
    with running("scheduling", unit.name):
        from tc.pipeline import back

        return back.describe_schedule(flat, signature.layouts, target, options)


def _key(argument: front.Argument) -> object:
    if isinstance(argument, NumberArgument):
        return number_class(argument.value)
    return ("def", argument.key) if isinstance(argument, front.Def) else argument


@functools.cache
def compiler_digest() -> str:
    package = Path(resources.__file__).parent
    sources = [cache.folder_digest(package, pattern) for pattern in ("*.py", "*.lark")]
    return cache.digest([*sources, *(cache.folder_digest(resources.folder(name)) for name in ("stdlib", "kernels"))])
