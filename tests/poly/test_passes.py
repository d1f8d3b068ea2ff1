"""The statements of a row share loops only where every element is made before it is read."""

import random

from tc.diagnostics import Origin, Source, Span
from tc.ir import build, walk
from tc.ir.dtypes import F32
from tc.ir.expr import Tensor, axis
from tc.ir.program import Map, Range, Reduce, domain
from tc.poly.passes import Nested, passes
from tests.poly.enumeration import evaluate, points

ORIGIN = Origin(Span(Source("row", ""), 0, 0))
X = Tensor("X", F32, (4,))


def statement(name, reduces, sources, mirrored=None, length=4):
    n = axis("n", length)
    value = build.add(*(build.load(t, [build.sub(3, n) if t is mirrored else n] * len(t.shape)) for t in sources))
    if reduces:
        return Reduce(Tensor(name, F32, ()), (), "add", (Range.of(n),), value, ORIGIN)
    return Map(Tensor(name, F32, (length,)), (n,), value, ORIGIN)


def loops_of(members):
    return passes([Nested(member, domain(member)) for member in members])


def test_a_softmax_takes_three_loops():
    top = statement("top", True, [X])
    weights = statement("E", False, [X, top.target])
    total = statement("total", True, [weights.target])
    found = loops_of([top, weights, total, statement("Y", False, [weights.target, total.target])])
    assert [[member.target.name for member in loop] for loop in found] == [["top"], ["E", "total"], ["Y"]]


def test_each_element_is_made_before_it_is_read():
    for rng in map(random.Random, range(40)):
        members, tensors = [], [X]
        for n in range(rng.randint(2, 6)):
            sources, reduces = rng.sample(tensors, min(2, len(tensors))), rng.random() < 0.4
            mirrored = sources[0] if rng.random() < 0.2 else None
            members.append(statement(f"T{n}", reduces, sources, mirrored, rng.choice([3, 4, 4]) if reduces else 4))
            tensors.append(members[-1].target)
        made, loops = {(X, n) for n in range(4)}, loops_of(members)
        for loop in loops:
            assert len({domain(member) for member in loop}) == 1
            for point in points(domain(loop[0])):
                for member in loop:
                    for load in walk.loads(member.value):
                        assert (load.tensor, *(evaluate(s, point) for s in load.subscripts)) in made
                    if isinstance(member, Map):
                        made.add((member.target, *point.values()))
            made.update((member.target,) for member in loop if isinstance(member, Reduce))
        assert sorted(member.target.name for loop in loops for member in loop) == [t.name for t in tensors[1:]]
