"""Whole programs: a gradient that starts from the arguments, or a forward and a backward half."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from tc.autodiff import checkpoints, flow, shortcuts, tapes, versions
from tc.autodiff.adjoint import Writer
from tc.autodiff.first_writes import add_first_writes
from tc.autodiff.linearize import linearize
from tc.autodiff.statements import Region
from tc.autodiff.transpose import transpose
from tc.ir import build, walk
from tc.ir.dtypes import DType
from tc.ir.expr import COMPARISONS, Check, Expr, Op, Site, Tensor, Var
from tc.ir.program import Loop, Map, Node, Program, Reduce, Statement, Update, loops, reads, statements, writes
from tc.plan import OWN_BUFFERS

Parameter = Tensor | Var

_MOST_GROWTH = 4  # a result this many times the size of its operands, like attention's scores, is made again


def gradient(
    program: Program, wrt: Mapping[str, Parameter], cotangents: Mapping[int, Parameter], off: Container[str]
) -> Program:
    """Takes the program's parameters and then `cotangents`, which are keyed by the position of their result.

    It gives the gradients of `wrt`, under its keys. `off` names the shortcuts not to take.
    """
    reverse = _Reverse(program, wrt.values(), off)
    backward, gradients = reverse.backward(cotangents)
    return _derivative(program, cotangents.values(), [*reverse.forward, *backward], dict(zip(wrt, gradients)))


def tangent(program: Program, tangents: Mapping[Parameter, Parameter], results: Mapping[str, int]) -> Program:
    """Takes the program's parameters and then `tangents`, which are keyed by the parameter that each belongs to.

    It gives the tangents of the results at the positions `results`, under its keys.
    """
    writer = Writer(program.origin)
    inputs, body = _with_tensors(writer, program, list(tangents))
    seeds = {tensor: _as_tensor(writer, seed, tensor.dtype) for tensor, seed in zip(inputs, tangents.values())}
    outputs = [program.results[n][1] for n in results.values()]
    linear = linearize(body, seeds, outputs)
    writer.body += linear.body
    found = [linear.tangents.get(t) or writer.zeros(f"d{t.name}", t.dtype, t.shape) for t in outputs]
    return _derivative(program, tangents.values(), writer.body, dict(zip(results, found)))


def with_short_tapes(
    program: Program, wrt: Sequence[Parameter], value_of: Callable[[str], int], off: Container[str]
) -> tuple[Program, frozenset[str]]:
    """The same program, with checkpoints in the loops whose tapes would be large.

    Such a loop needs a constant length, so this also gives the names of the launch scalars whose values it has used.
    """
    limit, used = checkpoints.tape_limit(program), frozenset[str]()
    if all(tapes.capacity(loop) * sum(c.current.nbytes for c in loop.carries) <= limit for loop in loops(program.body)):
        return program, used
    sizes = _Reverse(program, wrt, off).tape_bytes()
    while heavy := {index for index, size in sizes.items() if size > limit}:
        if scalars := checkpoints.deciding_scalars(program.body, heavy):
            used |= {scalar.name for scalar in scalars}
            values: dict[Expr, Expr] = {scalar: build.const(value_of(scalar.name), scalar.dtype) for scalar in scalars}
            program = replace(program, body=tuple(checkpoints.with_lengths(program.body, values)))
            sizes = _Reverse(program, wrt, off).tape_bytes()
            continue
        if shortcuts.CHECKPOINTS in off:
            break
        cut = replace(program, body=tuple(checkpoints.segmented(program.body, heavy)))
        smaller = _Reverse(cut, wrt, off).tape_bytes()
        if 2 * smaller.total() > sizes.total():
            break
        program, sizes = cut, smaller
    return program, used


def _derivative(
    program: Program, seeds: Iterable[Parameter], body: Sequence[Node], results: Mapping[str, Tensor]
) -> Program:
    """The derivative of a call that would fail has to fail too, so a check that nothing repeats keeps its statement."""
    repeated = set(_sites(flow.needed(body, results.values())))
    checked = [s.target for s in statements(program.body) if not repeated.issuperset(_sites([s]))]
    kept = tuple(flow.needed(body, [*results.values(), *checked]))
    return Program(program.name, (*program.parameters, *seeds), kept, tuple(results.items()), (), program.origin)


class Split:
    """A forward program that also returns what would be costly to compute again, and backward ones that take it."""

    def __init__(self, program: Program, wrt: Sequence[Tensor], off: Container[str]) -> None:
        self._reverse = reverse = _Reverse(program, wrt, off)
        results = [tensor for _, tensor in program.results]
        self.differentiable = [n for n, tensor in enumerate(results) if tensor in reverse.tangents]
        self._transposes: dict[tuple[int, ...], tuple[list[Tensor], list[Node], list[Tensor]]] = {}
        _, backward, gradients = self._transposed(tuple(self.differentiable))
        body = flow.needed([*reverse.forward, *backward], gradients)
        self._saved = _worth_saving(body, _written(reverse.forward) - reverse.added)
        extra = [tensor for tensor in self._saved if tensor not in results]
        self._outputs = [*results, *extra]
        checked = [s.target for s in statements(program.body) if any(_sites([s]))]
        self.forward = replace(
            program,
            body=tuple(flow.needed(reverse.forward, [*self._outputs, *checked])),
            results=(*program.results, *((f"saved {n}", tensor) for n, tensor in enumerate(extra))),
        )

    def _transposed(self, seeded: tuple[int, ...]) -> tuple[list[Tensor], list[Node], list[Tensor]]:
        """The cotangents, the statements and the gradients."""
        if seeded not in self._transposes:
            results = self._reverse.program.results
            cotangents = {n: replace(results[n][1], name=f"d{results[n][0]}") for n in seeded}
            self._transposes[seeded] = list(cotangents.values()), *self._reverse.backward(cotangents)
        return self._transposes[seeded]

    def backward(self, seeded: Iterable[int], afresh: bool = False) -> tuple[Program, list[int]]:
        """The program that takes cotangents for the results at the positions `seeded`, after the values that it needs.

        Also the positions of those values, among the forward program's parameters and then its results.
        `afresh`, it takes only parameters.
        """
        program = self._reverse.program
        cotangents, backward, gradients = self._transposed(tuple(seeded))
        saved = [] if afresh else self._saved
        body = flow.needed([*self._reverse.forward, *backward], gradients, saved)
        used: set[Parameter] = {tensor for node in body for tensor in reads(node)}
        used.update(walk.variables(*_expressions(body)))
        available = [*program.parameters, *self._outputs]
        inputs = [value for value in (*program.parameters, *saved) if value in used]
        results = tuple((f"d{parameter.name}", tensor) for parameter, tensor in zip(self._reverse.wrt, gradients))
        # The forward program has made the checks.
        body = list(_rewritten(body, walk.unchecked))
        made = Program(f"{program.name}_backward", (*inputs, *cotangents), tuple(body), results, (), program.origin)
        return _with_distinct_names(made), [available.index(value) for value in inputs]


class _Reverse:
    """A linearized program. `forward` still has the linear statements, which nothing that is run depends on."""

    def __init__(self, program: Program, wrt: Iterable[Parameter], off: Container[str]) -> None:
        assert not program.updates, "a def with an inout parameter is refused before it is checked"
        self.program, self.wrt, self._off = program, list(wrt), off
        start = Writer(program.origin)
        inputs, body = _with_tensors(start, program, self.wrt)
        self._inputs = [replace(tensor, name=f"d{tensor.name}") for tensor in inputs]
        made = linearize(body, dict(zip(inputs, self._inputs)), program.outputs)
        self.tangents, self.added = made.tangents, _written(made.body) - _written(body)
        self._linear = flow.varied(made.body, self._inputs)
        self._body = made.body if shortcuts.FIRST_WRITES in off else add_first_writes(made.body, self._linear)
        self._recorder = tapes.Recorder(self._linear, shortcuts.SHORT_TAPES not in off)
        self.forward = [*start.body, *self._recorder.recorded(self._body)]

    def backward(self, cotangents: Mapping[int, Parameter]) -> tuple[list[Node], list[Tensor]]:
        seeds = [(self.tangents.get(self.program.results[n][1]), seed) for n, seed in cotangents.items()]
        active = flow.active(self._body, self._inputs, [tangent for tangent, _ in seeds if tangent])
        region = Region(Writer(self.program.origin), self._linear, active, self._off)
        for tangent, seed in seeds:
            if tangent and tangent in active:
                region.adjoint(tangent).absorb(_as_tensor(region.writer, seed), shortcuts.WHOLE_READS not in self._off)
        transpose(region, self._body, self._recorder)
        origin = self.program.origin
        gradients = [region.total(tensor, tensor.dtype, replace(origin, name=tensor.name)) for tensor in self._inputs]
        return region.finished(), gradients

    def tape_bytes(self) -> Counter[Var]:
        """How much the gradient stores for each loop, by the loop's variable."""
        results = [tensor for _, tensor in self.program.results]
        backward, gradients = self.backward({n: replace(t) for n, t in enumerate(results) if t in self.tangents})
        sizes: Counter[Var] = Counter()
        for statement in statements(flow.needed([*self.forward, *backward], gradients)):
            if index := self._recorder.owners.get(statement.target):
                sizes[index] += statement.target.nbytes
        return sizes


def _written(body: Iterable[Node]) -> set[Tensor]:
    return {tensor for node in body for tensor in writes(node)}


def _with_tensors(writer: Writer, program: Program, wrt: Sequence[Parameter]) -> tuple[list[Tensor], list[Node]]:
    """A tensor for each of `wrt`, and a body that reads those in the place of scalars."""
    inputs = [_as_tensor(writer, parameter) for parameter in wrt]
    scalars: dict[Expr, Expr] = {p: build.load(t, ()) for p, t in zip(wrt, inputs) if isinstance(p, Var)}
    return inputs, list(_rewritten(program.body, given=scalars))


def _as_tensor(writer: Writer, parameter: Parameter, dtype: DType | None = None) -> Tensor:
    if isinstance(parameter, Tensor):
        return parameter
    return writer.map(parameter.name, (), build.cast(parameter, dtype or parameter.dtype))


def _rewritten(body: Iterable[Node], rule: walk.Rule | None = None, given: walk.Given | None = None) -> Iterator[Node]:
    for node in body:
        if isinstance(node, Loop):
            yield replace(node, body=tuple(_rewritten(node.body, rule, given)))
        elif isinstance(node, Statement):
            yield node.rewritten(rule, given)


def _expressions(body: Iterable[Node]) -> Iterator[Expr]:
    for node in body:
        if isinstance(node, Loop):
            yield from (node.range.lo, node.range.hi, *_expressions(node.body))
        elif isinstance(node, Statement):
            yield from node.expressions


def _sites(body: Iterable[Node]) -> Iterator[Site]:
    return (node.site for node in walk.nodes(*_expressions(body)) if isinstance(node, Check))


def _worth_saving(body: Sequence[Node], forward: set[Tensor]) -> list[Tensor]:
    """The results of the reductions, scatters and loops that the backward statements of `body` depend on."""
    producers = {tensor: node for node in body for tensor in writes(node)}
    graph = {tensor: reads(node) for tensor, node in producers.items()}
    costly = {tensor for tensor, node in producers.items() if tensor in forward and _is_costly(node)}
    costly -= _tied_to_a_new_sum(body, forward, costly)
    live = flow.reach(graph, [tensor for tensor in producers if tensor not in forward], costly)
    readers = flow.inverted({tensor: graph[tensor] for tensor in producers if tensor in live and tensor not in costly})

    def finished(tensor: Tensor) -> Tensor:
        """Follows a value through its epilogue, for as long as nothing else needs it."""
        while len(readers[tensor]) == 1 and (after := readers[tensor][0]) in forward:
            if isinstance(producers[after], Reduce | Loop) or after.nbytes > tensor.nbytes:
                break
            tensor = after
        return tensor

    return list(dict.fromkeys(finished(tensor) for tensor in producers if tensor in costly and tensor in live))


def _tied_to_a_new_sum(body: Sequence[Node], forward: set[Tensor], costly: set[Tensor]) -> set[Tensor]:
    """A sum that is made again may differ in its last bits, so an extreme that it is compared with is found again."""
    again, extremes = set[Tensor](), set[Tensor]()
    for s in (node for node in body if isinstance(node, Map | Reduce) and node.target in forward):
        is_extreme = isinstance(s, Reduce) and s.op in ("min", "max") and not again.isdisjoint(reads(s))
        extremes.update([s.target] if is_extreme else [])
        if s.target not in costly and (isinstance(s, Reduce) or not again.isdisjoint(reads(s))):
            again.add(s.target)
    tied = extremes.intersection(_compared(body)) if extremes else extremes
    # What the tests themselves lead to, such as the number of ties, goes with them.
    return tied | {
        t for node in body for t in writes(node) if tied and t in costly and tied.intersection(_compared([node]))
    }


def _compared(body: Iterable[Node]) -> list[Tensor]:
    return walk.tensors(*(e for e in walk.nodes(*_expressions(body)) if isinstance(e, Op) and e.name in COMPARISONS))


def _is_costly(node: Node) -> bool:
    if isinstance(node, Reduce):
        return node.target.size <= _MOST_GROWTH * sum(tensor.size for tensor in reads(node))
    return node.op is not None if isinstance(node, Update) else not isinstance(node, Map)


def _with_distinct_names(program: Program) -> Program:
    """Values that were inside a program may share a name, and parameters and results may not."""
    taken = {*OWN_BUFFERS, *(parameter.name for parameter in program.parameters if isinstance(parameter, Var))}

    def claim(name: str) -> str:
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    renamed = {p: replace(p, name=claim(p.name)) for p in program.parameters if isinstance(p, Tensor)}
    parameters = tuple(renamed[p] if isinstance(p, Tensor) else p for p in program.parameters)
    body = tuple(versions.copied(program.body, renamed, {}))
    results = tuple((claim(name), renamed[tensor]) for name, tensor in program.results)
    return replace(program, parameters=parameters, body=body, results=results)
