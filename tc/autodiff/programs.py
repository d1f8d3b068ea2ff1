"""Whole programs: a gradient that starts from the arguments, or a forward and a backward half."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from tc.autodiff import flow, tapes
from tc.autodiff.adjoint import Writer
from tc.autodiff.linearize import linearize
from tc.autodiff.statements import Region
from tc.autodiff.sweep import sweep
from tc.ir import build, walk
from tc.ir.dtypes import DType
from tc.ir.expr import Check, Expr, Site, Tensor, Var
from tc.ir.program import Loop, Map, Node, Program, Reduce, Statement, Update, reads, statements, writes
from tc.plan import OWN_BUFFERS

Parameter = Tensor | Var

_MOST_GROWTH = 8  # a result this many times the size of its operands, like attention's scores, is made again


def gradient(program: Program, wrt: Mapping[str, Parameter], cotangents: Mapping[int, Parameter]) -> Program:
    """Takes the program's parameters and then `cotangents`, which are keyed by the position of their result.

    It gives the gradients of `wrt`, under its keys.
    """
    reverse = _Reverse(program, wrt.values())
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

    def __init__(self, program: Program, wrt: Sequence[Tensor]) -> None:
        self._reverse = reverse = _Reverse(program, wrt)
        results = [tensor for _, tensor in program.results]
        varied = flow.active(reverse.forward, wrt, results)
        self.differentiable = [n for n, tensor in enumerate(results) if tensor in varied]
        backward, gradients = reverse.backward({n: replace(results[n]) for n in self.differentiable})
        body = flow.needed([*reverse.forward, *backward], gradients)
        self._saved = _worth_saving(body, {tensor for node in reverse.forward for tensor in writes(node)})
        extra = [tensor for tensor in self._saved if tensor not in results]
        self._outputs = [*results, *extra]
        checked = [s.target for s in statements(program.body) if any(_sites([s]))]
        self.forward = replace(
            program,
            body=tuple(flow.needed(reverse.forward, [*self._outputs, *checked])),
            results=(*program.results, *((f"saved {n}", tensor) for n, tensor in enumerate(extra))),
        )

    def backward(self, seeded: Iterable[int], afresh: bool = False) -> tuple[Program, list[int]]:
        """The program that takes cotangents for the results at the positions `seeded`, after the values that it needs.

        Also the positions of those values, among the forward program's parameters and then its results.
        `afresh`, it takes only parameters.
        """
        program = self._reverse.program
        cotangents = {n: replace(self._outputs[n], name=f"d{program.results[n][0]}") for n in seeded}
        backward, gradients = self._reverse.backward(cotangents)
        saved = [] if afresh else self._saved
        body = flow.needed([*self._reverse.forward, *backward], gradients, saved)
        used: set[Parameter] = {tensor for node in body for tensor in reads(node)}
        used.update(walk.variables(*_expressions(body)))
        available = [*program.parameters, *self._outputs]
        inputs = [value for value in (*program.parameters, *saved) if value in used]
        results = tuple((f"d{parameter.name}", tensor) for parameter, tensor in zip(self._reverse.wrt, gradients))
        # The forward program has made the checks.
        body = list(_rewritten(body, walk.unchecked))
        made = Program(
            f"{program.name}_backward", (*inputs, *cotangents.values()), tuple(body), results, (), program.origin
        )
        return _with_distinct_names(made), [available.index(value) for value in inputs]


class _Reverse:
    def __init__(self, program: Program, wrt: Iterable[Parameter]) -> None:
        assert not program.updates, "a def with an inout parameter is refused before it is checked"
        self.program, self.wrt = program, list(wrt)
        start = Writer(program.origin)
        self.inputs, self.body = _with_tensors(start, program, self.wrt)
        self.recording = tapes.recorded(self.body)
        self.forward = [*start.body, *self.recording.body]

    def backward(self, cotangents: Mapping[int, Parameter]) -> tuple[list[Node], list[Tensor]]:
        results = [self.program.results[n][1] for n in cotangents]
        region = Region(Writer(self.program.origin), flow.active(self.body, self.inputs, results))
        for result, cotangent in zip(results, cotangents.values()):
            if result in region.active:
                region.adjoint(result).absorb(_as_tensor(region.writer, cotangent), dense=True)
        sweep(region, self.body, self.recording.tapes)
        return region.writer.body, [region.adjoint(tensor).total(tensor.dtype) for tensor in self.inputs]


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
    body = tuple(tapes.copied(program.body, renamed, {}))
    results = tuple((claim(name), renamed[tensor]) for name, tensor in program.results)
    return replace(program, parameters=parameters, body=body, results=results)
