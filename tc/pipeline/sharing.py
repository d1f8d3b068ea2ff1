"""Equal kernels are lowered once. The first one's nests serve the rest, whose launches pass other arrays to them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from tc.analysis.structure import Structure, renamed
from tc.ir.expr import Tensor
from tc.ir.kernel import Kernel
from tc.loops import Array, Instance, Nest, Symbol
from tc.options import Options
from tc.pipeline.guards import disabled
from tc.schedule.gpu import merging
from tc.schedule.memory import Memory

SWITCH = "share_kernels"


def _own(instance: Instance) -> Nest:
    """Its nest, over what it passes. Only the launch that a nest was made for has no actuals."""
    nest = instance.nest
    return renamed(nest, dict(zip(nest.signature.symbols, instance.symbols))) if instance.actuals else nest


class SharedNests:
    """The nests of one program, by the structure of what they were made from."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._made: dict[Hashable, tuple[list[Symbol], Sequence[Nest]]] = {}
        self._enabled = SWITCH not in disabled()

    def lowered(self, kernel: Kernel, options: Options, lower: Callable[[], Sequence[Nest]]) -> list[Instance]:
        """`lower` may depend on the kernel, the options, the target, and what memory knows of the kernel's tensors."""
        structure = Structure(replace(kernel, boundary="", order=()))
        for symbol in structure.symbols:  # the list grows by the tensors whose memory these share
            if isinstance(symbol, Tensor):
                structure.add(self._memory.facts(symbol))
        structure.add(options)
        return self._instances(structure, lower)

    def merged(self, a: Instance, b: Instance) -> Instance:
        structure = Structure(a.symbols, b.symbols)
        (both,) = self._instances(structure, lambda: [merging.merge(_own(a), _own(b))], a.nest, b.nest)
        moved, remarks = a.bytes_moved + b.bytes_moved, a.remarks + b.remarks
        both = replace(both, order=tuple(dict.fromkeys(a.order + b.order)))
        return replace(both, origins=a.origins + b.origins, bytes_moved=moved, boundary=b.boundary, remarks=remarks)

    def _instances(self, structure: Structure, make: Callable[[], Sequence[Nest]], *nests: Nest) -> list[Instance]:
        key = structure.key, *nests
        symbols = [symbol for symbol in structure.symbols if not isinstance(symbol, Tensor)]
        if key not in self._made or not self._enabled:
            made = make()
            if not any(nest.waves for nest in made):  # whose bounds are in this kernel's own scalars
                self._made[key] = symbols, made
            return [Instance(nest) for nest in made]
        formals, made = self._made[key]
        actuals = dict(zip(formals, symbols, strict=True))
        for symbol in (symbol for nest in made for symbol in nest.signature.symbols):
            if symbol not in actuals:  # scratch that the mapping made up, such as a split reduction's parts
                assert isinstance(symbol, Array) and symbol.buffer is None, f"the key misses {symbol}"
                actuals[symbol] = replace(symbol)
        return [Instance(nest, actuals) for nest in made]
