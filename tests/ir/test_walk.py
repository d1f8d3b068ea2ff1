"""What nodes remember is what a plain traversal finds, in its order, and costs little on a long sum."""

import gc
import random
import tracemalloc
import weakref

from tc.ir import build, walk
from tc.ir.dtypes import F32, I64
from tc.ir.expr import Load, Op, Tensor, Var, axis


def postorder(node, found):
    if node not in found:
        for child in node.children:
            postorder(child, found)
        found[node] = None


def test_variables_and_loads_come_operands_first_and_from_the_left():
    rng, table = random.Random(0), Tensor("X", I64, (9, 9))
    pool = [axis("i", 9) for _ in range(150)]
    for _ in range(1200):
        parts = rng.choice(pool), rng.choice(pool[-40:])
        pool.append(Load(table, parts) if rng.random() < 0.4 else Op("max", parts))
        roots, expected = [rng.choice(pool) for _ in range(rng.randrange(3))], {}
        if rng.random() < 0.2:
            for root in roots:
                postorder(root, expected)
            assert list(walk.nodes(*roots)) == list(expected)
            assert walk.variables(*roots) == [node for node in expected if isinstance(node, Var)]
            assert walk.loads(*roots) == [node for node in expected if isinstance(node, Load)]
    assert min(len(walk.variables(pool[-1])), len(walk.loads(pool[-1]))) > 64


def test_a_long_sum_takes_linear_memory():
    def bytes_for(length):
        i = axis("i", 9)
        terms = [Load(Tensor("X", F32, (9,)), (i,)) for _ in range(length)]
        total = build.add(*terms)
        tracemalloc.start()
        assert walk.loads(total) == terms and walk.variables(total) == [i]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert bytes_for(4000) < 8 * bytes_for(1000)


def test_a_node_that_remembers_is_freed_without_the_collector():
    gc.disable()
    try:
        i = axis("i", 9)
        load = Load(Tensor("X", F32, (9,)), (Op("mul", (i, i)),))
        assert walk.loads(load) == [load] and walk.variables(load) == [i]
        assert build.linear(load.subscripts[0]).terms == {load.subscripts[0]: 1}
        alive = weakref.ref(i)
        del i, load
        assert alive() is None
    finally:
        gc.enable()
